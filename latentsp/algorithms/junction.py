"""Exact inference on any narrow graph: variable elimination, one clique a step.

`graphs.cliques` defines the words.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms.bound import ROUNDINGS
from latentsp.algorithms.recursion import Recursion, Sums
from latentsp.algorithms.rounding import best_state
from latentsp.core import loops
from latentsp.core.arrays import SKIP_PADDING, at_step, resize, rows_at, set_at, take
from latentsp.core.axes import Axes, Entries, PerNode, PerState, Scalar
from latentsp.core.semirings import LogDomain, Semiring, finite, peak
from latentsp.graphs.skeleton import Cliques, Inputs
from latentsp.model.model import Model, Scores

Faces = Array  # (steps * faces, entries of a face)


def _cliques(model: Model) -> Cliques:
    assert model.skeleton.cliques is not None
    return model.skeleton.cliques


def _row(cliques: Cliques, source: Inputs) -> Array:
    """Of the faces; -1 for an input that goes nowhere."""
    return jnp.where(source.step >= 0, source.step * cliques.num_faces + source.face, -1)


def _states(shape: Axes, axes: Array) -> Array:
    """(entries of a face, positions): the state of each of an input's variables; 0 for none."""
    face = shape[:-1]
    digits = [lax.broadcasted_iota(jnp.int32, face, axis).ravel() for axis in range(len(face))]
    return take(jnp.stack(digits), axes).T


def _places(shape: Axes, axes: Array) -> Array:
    """(entries of a face,): which entry of a message each takes."""
    strides = np.array([math.prod(shape[a + 2 :]) for a in range(len(shape) - 1)], np.int32)
    along = set_at(jnp.zeros(len(strides), jnp.int32), axes, strides)
    terms = (along[a] * lax.broadcasted_iota(jnp.int32, shape[:-1], a) for a in range(len(strides)))
    return functools.reduce(jnp.add, terms).ravel()


def _with_factors(model: Model, rows: tuple[Entries, ...]) -> Faces:
    cliques = _cliques(model)
    size = len(cliques.variables) * cliques.num_faces, math.prod(cliques.shape[:-1])
    faces = jnp.zeros(size, model.nodes.dtype)
    for kind, entries, inputs in zip(model.kinds, rows, cliques.factors, strict=True):

        @jax.checkpoint
        def add(
            faces: Faces, row: tuple, kind: Any = kind, entries: Array = entries
        ) -> tuple[Faces, None]:
            source, *own = row
            scores = own[0] if own else entries[0]
            places = kind._entry_of(_states(cliques.shape, source.axes), len(scores))
            return faces.at[_row(cliques, source)].add(
                rows_at(scores, places), **SKIP_PADDING
            ), None

        faces = loops.scan(add, faces, (inputs, *[entries] * (len(entries) > 1)), like=entries)[0]
    return faces


def _along(values: Array, axis: int, shape: Axes) -> Array:
    return lax.broadcast_in_dim(values[: shape[axis]], shape, [axis])


class _Step(NamedTuple):
    number: Scalar
    variables: Array  # (axes,)
    nodes: Array  # (axes, states) their scores; an axis with no variable allows state 0 alone
    message: Inputs


def _steps(model: Model) -> _Step:
    cliques, (size, states) = _cliques(model), model.nodes.shape
    idle = np.where(np.arange(states) == 0, 0, -np.inf).astype(model.nodes.dtype)[None, None]
    nodes = jnp.where(
        cliques.variables[..., None] >= 0, rows_at(model.nodes, cliques.variables), idle
    )
    return _Step(jnp.arange(size, dtype=jnp.int32), cliques.variables, nodes, cliques.messages)


def _joint(shape: Axes, nodes: Array, faces: Array) -> tuple[Array, Array]:
    """A clique's scores as (states, joint states of the neighbours); and which of the latter are
    allowed, as 0 or -inf.
    """
    joint = _along(nodes[0], 0, shape)
    for number, face in enumerate(faces):
        kept = [axis for axis in range(len(shape)) if axis != len(shape) - 1 - number]
        own = resize(face.reshape(shape[:-1]), [shape[axis] for axis in kept])
        joint += lax.broadcast_in_dim(own, shape, kept)
    masks = jnp.where(nodes[1:] > -jnp.inf, 0, lax.stop_gradient(nodes[1:]))
    allowed = (_along(mask, axis, shape[1:]) for axis, mask in enumerate(masks))
    return joint.reshape(shape[0], -1), functools.reduce(jnp.add, allowed).ravel()


def _message(shape: Axes, ring: Semiring, step: _Step, faces: Array) -> tuple[Array, Scalar]:
    """What a clique adds to its parent's face, peaking at 0; and its term of the value."""
    joint, allowed = _joint(shape, step.nodes, faces)
    sent = ring.total(joint[None], 1)[0] + allowed
    top = peak(sent[None])[0, 0]
    term = jnp.where(step.message.step < 0, sent[0], top)
    return rows_at(sent - top, _places(shape, step.message.axes)), term


def _upward(model: Model, ring: Semiring, factors: Faces) -> tuple[Faces, Array]:
    """Every clique's inputs, and terms that sum to the value."""
    cliques = _cliques(model)

    @jax.checkpoint
    def message(step: _Step, faces: Array) -> tuple[Array, Scalar]:
        return _message(cliques.shape, ring, step, faces)

    def climb(faces: Faces, step: _Step) -> tuple[Faces, Scalar]:
        sent, term = message(step, _faces_of(cliques, faces, step.number))
        return faces.at[_row(cliques, step.message)].add(sent, **SKIP_PADDING), term

    return loops.scan(climb, factors, _steps(model))


def _downward(model: Model, ring: Semiring, faces: Faces) -> tuple[Faces, PerState]:
    """The beliefs of the faces and of the nodes. They flow down, so they agree even under ties."""
    cliques = _cliques(model)

    @jax.checkpoint
    def pull(step: _Step, own: Array, above: Array) -> tuple[Array, Array]:
        def message(nodes: Array, own: Array) -> tuple[Array, Scalar]:
            return _message(cliques.shape, ring, step._replace(nodes=nodes), own)

        return jax.vjp(message, step.nodes, own)[1]((above, jnp.ones((), above.dtype)))

    def descend(beliefs: Faces, step: _Step) -> tuple[Faces, Array]:
        above = take(beliefs, _row(cliques, step.message))
        nodes, own = pull(step, _faces_of(cliques, faces, step.number), above)
        return _with_faces(beliefs, own, step.number), nodes[0]

    beliefs, nodes = loops.scan(descend, jnp.zeros_like(faces), _steps(model), reverse=True)
    return beliefs, set_at(jnp.zeros_like(nodes), cliques.variables[:, 0], nodes)


def _with_faces(faces: Faces, own: Array, step: Scalar) -> Faces:
    return lax.dynamic_update_slice_in_dim(faces, own, step * len(own), 0)


def _faces_of(cliques: Cliques, faces: Faces, step: Scalar) -> Array:
    return at_step(faces.reshape(-1, cliques.num_faces, faces.shape[1]), step)


def _total_by_place(ring: Semiring, values: Array, places: Array, size: int) -> Array:
    """The transpose of gathering a message, in the semiring."""
    empty = jnp.full(size, -jnp.inf, values.dtype)
    tops = empty.at[places].max(lax.stop_gradient(values), mode="drop")
    if not isinstance(ring, LogDomain):
        return tops
    t, is_possible = ring.temperature[0], values > -jnp.inf
    gaps = jnp.where(is_possible, values - finite(rows_at(tops, places)), 0)
    mass = (
        jnp.zeros_like(empty)
        .at[places]
        .add(jnp.where(is_possible, jnp.exp(gaps / t), 0), mode="drop")
    )
    return tops + t * jnp.log(jnp.where(mass > 0, mass, 1))


def _size(model: Model, scores: Scalar) -> Scalar:
    """`Sums.size`, given the cliques' scores. No input is positive, so no partial sum is larger."""
    return abs(scores) * (ROUNDINGS + model.degrees().max() + len(_cliques(model).shape))


@dataclass(frozen=True)
class JunctionTree(Recursion):
    def for_every_belief(self, model: Model) -> Model:
        return model.with_every_row()

    def sum_out(self, model: Model) -> tuple[Sums, Scores]:
        ring = LogDomain(model.temperature[None])
        factors, pull = jax.vjp(functools.partial(_with_factors, model), model.scores.entries)
        faces, terms = _upward(model, ring, factors)
        of_faces, nodes = _downward(model, ring, faces)
        scores = (of_faces * finite(faces)).sum() + (nodes * finite(model.nodes)).sum()
        beliefs = Scores(nodes, pull(of_faces)[0], jnp.ones_like(scores))
        return Sums(terms, _size(model, scores)), beliefs

    def totals(self, model: Model, ring: Semiring) -> PerState:
        cliques, shape = _cliques(model), _cliques(model).shape
        faces, _ = _upward(model, ring, _with_factors(model, model.scores.entries))

        def descend(wholes: Faces, step: _Step) -> tuple[Faces, Array]:
            joint, allowed = _joint(shape, step.nodes, _faces_of(cliques, faces, step.number))
            parent, places = (
                take(wholes, _row(cliques, step.message)),
                _places(shape, step.message.axes),
            )
            above = _total_by_place(ring, parent, places, len(allowed)) + allowed
            whole = joint + (above - finite(ring.total(joint[None], 1)[0]))[None]
            whole -= peak(whole.reshape(1, -1))
            lacking = range(len(shape) - 1, 0, -1)[: cliques.num_faces]
            parts = (ring.total(whole.reshape(1, *shape), axis + 1)[0] for axis in lacking)
            own = jnp.stack([resize(part, shape[:-1], -jnp.inf).ravel() for part in parts])
            return _with_faces(wholes, own, step.number), ring.total(whole, 1)

        by_step = loops.scan(descend, jnp.zeros_like(faces), _steps(model), reverse=True)[1]
        by_step = resize(by_step - peak(by_step), model.nodes.shape, -jnp.inf)
        return set_at(jnp.zeros_like(model.nodes), cliques.variables[:, 0], by_step)

    def backtrack(self, model: Model, ring: Semiring, noise: PerState) -> tuple[PerNode, Sums]:
        cliques = _cliques(model)
        faces, terms = _upward(model, ring, _with_factors(model, model.scores.entries))

        def descend(labels: PerNode, step: _Step) -> tuple[PerNode, Scalar]:
            joint, _ = _joint(cliques.shape, step.nodes, _faces_of(cliques, faces, step.number))
            variables = step.variables
            known = tuple(take(labels, variables[1:]))
            scores = joint[:, jnp.ravel_multi_index(known, cliques.shape[1:], mode="clip")]
            state = best_state((scores + at_step(noise, variables[0])[: len(scores)])[None])[0]
            return labels.at[variables[0]].set(state), finite(scores[state])

        start = jnp.zeros(len(model.nodes), jnp.int32)
        labels, scores = loops.scan(descend, start, _steps(model), reverse=True)
        return labels, Sums(terms, _size(model, scores.sum()))
