"""Exact inference on a forest: one pass up from the leaves, and one down from the roots."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.graphs.graph import UNARY, Graph
from latentsp.inference.evidence import one_hot_scores
from latentsp.inference.scores import Scores, take_rows
from latentsp.inference.semirings import LogDomain, MaxPlus, Semiring, finite, peak, softmax
from latentsp.inference.structured import Factors
from latentsp.inference.tables import layout_of


class _Step(NamedTuple):
    """Factors of one group and one depth. Padding points past the last variable."""

    variables: Array  # (W, arity)
    is_parent: Array  # (W, arity, 1)
    parent: Array  # (W,)


def _step(graph: Graph, name: str, rows: Array) -> _Step:
    group = graph.groups[name]
    variables = jnp.where(rows[:, None] >= 0, jnp.asarray(group.scopes)[rows], graph.num_variables)
    position = jnp.asarray(group.rooted)[rows].argmax(1)
    parent = jnp.take_along_axis(variables, position[:, None], 1)[:, 0]
    return _Step(variables, (position[:, None] == jnp.arange(group.arity))[..., None], parent)


def _to_parent(
    graph: Graph, name: str, ring: Semiring, step: _Step, factors: Factors, below: Array
) -> Array:
    incoming = {UNARY: jnp.where(step.is_parent, 0, below)}
    mu = factors.messages(ring, incoming, layout_of(graph, name))
    return jnp.take_along_axis(mu, step.is_parent.argmax(1)[:, None], 1)[:, 0]


def _is_root(graph: Graph) -> Array:
    return jnp.asarray(graph.depth)[:, None] == 0


def upward(graph: Graph, scores: Scores, ring: Semiring) -> tuple[Array, Array]:
    """Each variable's scores for its whole subtree, up to a constant, and the model's total."""

    def climb(totals: Array, rows_by_group: dict[str, Array]) -> tuple[Array, Array]:
        removed = jnp.zeros((), totals.dtype)
        for name, rows in rows_by_group.items():
            step, factors = _step(graph, name, rows), take_rows(scores.factors[name], rows)
            mu = _to_parent(graph, name, ring, step, factors, totals[step.variables])
            usable = jnp.where(totals[step.parent] > -jnp.inf, mu, -jnp.inf)
            totals = totals.at[step.parent].add(mu - peak(usable), mode="drop")
            removed += jnp.where(rows >= 0, peak(usable)[:, 0], 0).sum()
        return totals, removed

    totals, value = scores.unary - peak(scores.unary), scores.constant + peak(scores.unary).sum()
    if graph.factors:
        totals, removed = lax.scan(climb, totals, graph.descent, reverse=True)
        value += removed.sum()
    return totals, value + jnp.where(_is_root(graph)[:, 0], ring.total(totals, 1), 0).sum()


def beliefs(graph: Graph, scores: Scores, temperature: Array) -> tuple[Array, Scores]:
    """The value, and its gradient in the shape of the scores with a row for every factor.

    Beliefs flow down as probabilities, so they agree with each other even under ties.
    """
    ring = LogDomain(temperature[None])
    totals, value = upward(graph, scores, ring)

    def descend(marginals: Array, rows_by_group: dict[str, Array]) -> tuple[Array, dict]:
        gradients = {}
        for name, rows in rows_by_group.items():
            step, factors = _step(graph, name, rows), take_rows(scores.factors[name], rows)
            values = jnp.broadcast_to(factors.values, (len(rows), *factors.values.shape[1:]))
            _, pull = jax.vjp(
                lambda *inputs, name=name, step=step: _to_parent(graph, name, ring, step, *inputs),
                replace(factors, values=values),
                totals[step.variables],
            )
            gradients[name], children = pull(marginals[step.parent])
            marginals = marginals.at[step.variables].add(children, mode="drop")
        return marginals, gradients

    marginals, factors = jnp.where(_is_root(graph), softmax(totals, ring.temperature), 0), {}
    if graph.factors:
        marginals, stepped = lax.scan(descend, marginals, graph.descent)
        for name, part in stepped.items():
            rows = jnp.zeros((graph.groups[name].size, *part.values.shape[2:]), totals.dtype)
            rows = rows.at[graph.descent[name]].set(
                part.values, mode="drop", wrap_negative_indices=False
            )
            factors[name] = replace(part, values=rows)
    return value, Scores({UNARY: marginals}, factors, jnp.ones_like(value))


def backtrack(graph: Graph, scores: Scores, totals: Array, ring: Semiring, noise: Array) -> Array:
    """Fix the variables from the roots down, each at its best state given those already fixed.

    With (N, K) Gumbel `noise` times the ring's temperature, that draws an exact sample.
    """

    def descend(labels: Array, rows_by_group: dict[str, Array]) -> tuple[Array, None]:
        for name, rows in rows_by_group.items():
            step, factors = _step(graph, name, rows), take_rows(scores.factors[name], rows)

            def fix(
                j: Array,
                states: Array,
                name: str = name,
                step: _Step = step,
                factors: Factors = factors,
            ) -> Array:
                free = jnp.where(states[..., None] < 0, totals[step.variables], 0)
                incoming = free + one_hot_scores(states, totals)
                mu = factors.messages(ring, {UNARY: incoming}, layout_of(graph, name))
                best = (mu + incoming + noise[step.variables])[:, j].argmax(1).astype(states.dtype)
                return states.at[:, j].set(jnp.where(states[:, j] < 0, best, states[:, j]))

            states = jnp.where(step.is_parent[..., 0], labels[step.variables], -1)
            states = lax.fori_loop(0, graph.groups[name].arity, fix, states)
            labels = labels.at[step.variables].set(states, mode="drop")
        return labels, None

    labels = (totals + noise).argmax(1).astype(jnp.int32)
    return lax.scan(descend, labels, graph.descent)[0] if graph.factors else labels


def best_labelling(graph: Graph, scores: Scores) -> Array:
    totals, _ = upward(graph, scores, MaxPlus())
    return backtrack(graph, scores, totals, MaxPlus(), jnp.zeros_like(totals))


def max_marginals(graph: Graph, scores: Scores) -> Array:
    """(N, K): the best score with each variable in each state, less the best score of all."""
    totals, _ = upward(graph, scores, MaxPlus())

    def descend(full: Array, rows_by_group: dict[str, Array]) -> tuple[Array, None]:
        for name, rows in rows_by_group.items():
            step, factors = _step(graph, name, rows), take_rows(scores.factors[name], rows)
            below = totals[step.variables]
            above = full[step.parent] - finite(
                _to_parent(graph, name, MaxPlus(), step, factors, below)
            )
            incoming = jnp.where(step.is_parent, above[:, None], below)
            best = incoming + factors.messages(MaxPlus(), {UNARY: incoming}, layout_of(graph, name))
            children = jnp.where(step.is_parent[..., 0], graph.num_variables, step.variables)
            full = full.at[children].set(best - peak(best, 2), mode="drop")
        return full, None

    full = totals - peak(totals)
    return lax.scan(descend, full, graph.descent)[0] if graph.factors else full
