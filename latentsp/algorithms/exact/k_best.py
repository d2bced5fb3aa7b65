"""The k best labellings, from any exact algorithm.

All labellings are divided into *subsets*, each defined by a mask of allowed states. The best
labelling of each subset is in the result already, and its runner-up's score is known. The next
labelling to add is the best of the runners-up. Its subset is split in two, on a state that the
runner-up has and the subset's best lacks, so that each is the best of its half.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms.exact.recursion import Recursion
from latentsp.core import loops
from latentsp.core.axes import PerNode, Scalar
from latentsp.core.semirings import MaxPlus
from latentsp.model.evidence import as_mask
from latentsp.model.model import Model


class _Subsets(NamedTuple):
    """A partition of all labellings, with a row for each of up to k subsets."""

    allowed: Array  # (k, nodes, states) the mask that defines each
    labels: Array  # (k, nodes) its best labelling
    exists: Array  # (k,) False for a row that is not filled yet, or once the labellings run out
    runner_up: Array  # (k,) the score of its second best labelling
    difference: Array  # (k,) a flat (node, state) that the second best has and the best lacks


def _restricted(model: Model, allowed: Array) -> Model:
    """The model with a unary score of -inf for each state outside the (nodes, states) mask."""
    return model.with_nodes(jnp.where(allowed, model.nodes, -jnp.inf))


def _best(algorithm: Recursion, model: Model) -> PerNode:
    """The best labelling: max-product and backtracking, with no noise added to the choices."""
    return algorithm.backtrack(model, MaxPlus(), jnp.zeros_like(model.nodes))[0]


def _runner_up(
    algorithm: Recursion, model: Model, allowed: Array, labels: PerNode
) -> tuple[Scalar, Scalar]:
    """The second best score in a subset whose best is `labels`, and where the two differ.

    Max-marginals, which peak at 0, say how much is lost by forcing each state. The runner-up has
    the state that loses least, among those that `labels` lacks. Its flat index is returned.
    """
    model = _restricted(model, allowed)
    max_marginals = algorithm.totals(model, MaxPlus())
    is_in_best = as_mask(labels, max_marginals.shape[1])  # one-hot
    others = jnp.where(is_in_best, -jnp.inf, max_marginals).ravel()
    return model.score(labels) + others.max(), lax.argmax(others, 0, jnp.int32)


def best_labellings(algorithm: Recursion, model: Model, k: int) -> tuple[Array, Array]:
    """(k, nodes) labels, best first, and whether each of them exists."""
    size, states = model.nodes.shape
    # The constant does not change the order, and a large one would round the differences away.
    model = replace(model, scores=replace(model.scores, constant=jnp.zeros_like(model.temperature)))
    runner_up = functools.partial(_runner_up, algorithm, model)

    def split(new: Scalar, subsets: _Subsets) -> _Subsets:
        """Split the subset with the best runner-up, and put the runner-up's half in row `new`."""
        old = lax.argmax(subsets.runner_up, 0, jnp.int32)
        node, state = jnp.divmod(subsets.difference[old], states)
        # The new subset requires this state of the node, and the old one forbids it.
        with_state = subsets.allowed[old].at[node].set(as_mask(state, states))
        allowed = subsets.allowed.at[new].set(with_state).at[old, node, state].set(False)
        labels = subsets.labels.at[new].set(_best(algorithm, _restricted(model, with_state)))
        exists, both = subsets.runner_up[old] > -jnp.inf, jnp.stack([old, new])
        scores, differences = jax.vmap(runner_up)(allowed[both], labels[both])
        return _Subsets(
            allowed,
            labels,
            subsets.exists.at[new].set(exists),
            subsets.runner_up.at[both].set(jnp.where(exists, scores, -jnp.inf)),
            subsets.difference.at[both].set(differences),
        )

    # At first there is one subset, which allows everything.
    allowed = jnp.ones((k, size, states), bool)
    best = _best(algorithm, model)
    exists = jnp.arange(k) == 0
    if not size:  # a model with no variables has one labelling, which is empty
        return jnp.tile(best, (k, 1)), exists
    score, difference = runner_up(allowed[0], best)
    scores = jnp.where(exists, score, -jnp.inf)
    subsets = _Subsets(allowed, jnp.tile(best, (k, 1)), exists, scores, jnp.full(k, difference))
    subsets = loops.fori_loop(jnp.int32(1), jnp.int32(k), split, subsets)
    return subsets.labels, subsets.exists
