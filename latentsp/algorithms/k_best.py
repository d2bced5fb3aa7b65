"""The k best labellings of a forest.

Keep a partition of all labellings, with each part's best one found and its runner-up's score known.
The next labelling is the best runner-up, and its part is split to set it apart.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms import forest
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


def _best(model: Model) -> PerNode:
    subtrees, _ = forest.upward(model, MaxPlus())
    return forest.backtrack(model, MaxPlus(), subtrees, jnp.zeros_like(subtrees))


def _runner_up(model: Model, allowed: Array, labels: PerNode) -> tuple[Scalar, Scalar]:
    model = _within(model, allowed)
    regrets = forest.downward(model, MaxPlus(), forest.upward(model, MaxPlus())[0])
    regrets = jnp.where(as_mask(labels, regrets.shape[1]), -jnp.inf, regrets).ravel()
    score = model.score(labels)
    return score + regrets.max(), lax.argmax(regrets, 0, jnp.int32)


def best_labellings(model: Model, k: int) -> tuple[Array, Array]:
    """(k, nodes) labels, best first, and whether each of them exists."""
    size, states = model.nodes.shape
    model = replace(model, scores=replace(model.scores, constant=jnp.zeros_like(model.temperature)))

    def split(new: Scalar, parts: _Parts) -> _Parts:
        old = lax.argmax(parts.runner_up, 0, jnp.int32)
        node, state = jnp.divmod(parts.difference[old], states)
        with_state = parts.allowed[old].at[node].set(as_mask(state, states))
        allowed = parts.allowed.at[new].set(with_state).at[old, node, state].set(False)
        labels = parts.labels.at[new].set(_best(_within(model, with_state)))
        exists, both = parts.runner_up[old] > -jnp.inf, jnp.stack([old, new])
        scores, places = jax.vmap(functools.partial(_runner_up, model))(allowed[both], labels[both])
        return _Parts(
            allowed,
            labels,
            parts.exists.at[new].set(exists),
            parts.runner_up.at[both].set(jnp.where(exists, scores, -jnp.inf)),
            parts.difference.at[both].set(places),
        )

    allowed, first, exists = jnp.ones((k, size, states), bool), _best(model), jnp.arange(k) == 0
    if not size:
        return jnp.tile(first, (k, 1)), exists
    score, place = _runner_up(model, allowed[0], first)
    scores = jnp.where(exists, score, -jnp.inf)
    parts = _Parts(allowed, jnp.tile(first, (k, 1)), exists, scores, jnp.full(k, place))
    parts = lax.fori_loop(jnp.int32(1), jnp.int32(k), split, parts)
    return parts.labels, parts.exists
