"""The k best labellings, from an exact algorithm.

Keep a partition of all labellings, with each part's best one found and its runner-up's score known.
The next labelling is the best runner-up, and its part is split to set it apart.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms.recursion import Recursion
from latentsp.core import loops
from latentsp.core.axes import PerNode, Scalar
from latentsp.core.semirings import MaxPlus
from latentsp.model.evidence import as_mask
from latentsp.model.model import Model


class _Parts(NamedTuple):
    allowed: Array  # (k, nodes, states)
    labels: Array  # (k, nodes)
    exists: Array  # (k,)
    runner_up: Array  # (k,) its score
    difference: Array  # (k,) a node and a state that it has, as an index into (nodes, states)


def _within(model: Model, allowed: Array) -> Model:
    return model.with_nodes(jnp.where(allowed, model.nodes, -jnp.inf))


def _best(algorithm: Recursion, model: Model) -> PerNode:
    return algorithm.backtrack(model, MaxPlus(), jnp.zeros_like(model.nodes))[0]


def _runner_up(
    algorithm: Recursion, model: Model, allowed: Array, labels: PerNode
) -> tuple[Scalar, Scalar]:
    model = _within(model, allowed)
    regrets = algorithm.totals(model, MaxPlus())
    regrets = jnp.where(as_mask(labels, regrets.shape[1]), -jnp.inf, regrets).ravel()
    score = model.score(labels)
    return score + regrets.max(), lax.argmax(regrets, 0, jnp.int32)


def best_labellings(algorithm: Recursion, model: Model, k: int) -> tuple[Array, Array]:
    """(k, nodes) labels, best first, and whether each of them exists."""
    size, states = model.nodes.shape
    model = replace(model, scores=replace(model.scores, constant=jnp.zeros_like(model.temperature)))
    runner_up = functools.partial(_runner_up, algorithm, model)

    def split(new: Scalar, parts: _Parts) -> _Parts:
        old = lax.argmax(parts.runner_up, 0, jnp.int32)
        node, state = jnp.divmod(parts.difference[old], states)
        with_state = parts.allowed[old].at[node].set(as_mask(state, states))
        allowed = parts.allowed.at[new].set(with_state).at[old, node, state].set(False)
        labels = parts.labels.at[new].set(_best(algorithm, _within(model, with_state)))
        exists, both = parts.runner_up[old] > -jnp.inf, jnp.stack([old, new])
        scores, places = jax.vmap(runner_up)(allowed[both], labels[both])
        return _Parts(
            allowed,
            labels,
            parts.exists.at[new].set(exists),
            parts.runner_up.at[both].set(jnp.where(exists, scores, -jnp.inf)),
            parts.difference.at[both].set(places),
        )

    allowed, first, exists = (
        jnp.ones((k, size, states), bool),
        _best(algorithm, model),
        jnp.arange(k) == 0,
    )
    if not size:
        return jnp.tile(first, (k, 1)), exists
    score, place = runner_up(allowed[0], first)
    scores = jnp.where(exists, score, -jnp.inf)
    parts = _Parts(allowed, jnp.tile(first, (k, 1)), exists, scores, jnp.full(k, place))
    parts = loops.fori_loop(jnp.int32(1), jnp.int32(k), split, parts)
    return parts.labels, parts.exists
