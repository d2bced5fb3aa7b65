"""Bring one labelling within bounds on its shares, which multipliers meet only in expectation.

A state's *share* is the fraction of the variables that take it, each weighted by its size. `Bounds`
holds those `sizes`, and each share's `at_least` and `at_most`. A state's *violation* is how far its
share lies outside them.
"""

import functools

import jax.numpy as jnp
from jax import Array

from latentsp.algorithms.rounding import independent_sets
from latentsp.algorithms.shares.multipliers import Bounds
from latentsp.core import loops
from latentsp.core.axes import PerNode, Scalar
from latentsp.model.model import Model
from latentsp.model.shares import SLACK

# A move must lessen the violations by this fraction of the variable's size. With no such margin,
# rounding could keep the loop going.
MIN_PROGRESS = 1e-3
# Of the moves that would meet the bounds, one in this many is made at once. Each move changes what
# its neighbours' moves cost, so smaller batches lose less score, and take more turns of the loop.
BATCH_DIVISOR = 8


def _shares_of(bounds: Bounds, labels: PerNode) -> Array:
    states = jnp.arange(len(bounds.at_least), dtype=labels.dtype)
    return bounds.shares((labels[:, None] == states[None]).astype(bounds.sizes.dtype))


def _violation(shares: Array, low: Array, high: Array) -> Array:
    """How far each share lies outside its bounds, beyond a small slack for rounding."""
    return jnp.maximum(jnp.maximum(low - shares, shares - high) - SLACK, 0)


def _violation_change(bounds: Bounds, shares: Array, state: Array, amount: Array) -> Array:
    """The change in a state's violation, if its share grows by `amount`."""
    low, high = bounds.at_least[state], bounds.at_most[state]
    return _violation(shares[state] + amount, low, high) - _violation(shares[state], low, high)


def misses_bounds(bounds: Bounds, labels: PerNode) -> Scalar:
    """Whether some state's share of the labelling lies outside its bounds."""
    violations = _violation(_shares_of(bounds, labels), bounds.at_least, bounds.at_most)
    return violations.any() & bounds.sizes.any()


def moved_within_bounds(model: Model, bounds: Bounds, labels: PerNode) -> PerNode:
    """Relabel the variables that lose the least score for their size, while violations shrink.

    No move breaks a hard constraint, so the result may still miss the bounds.
    """
    colours, sizes = independent_sets(model), bounds.sizes / bounds.total
    states = jnp.arange(model.nodes.shape[1], dtype=jnp.int32)

    def move_some(carry: tuple[PerNode, Scalar]) -> tuple[PerNode, Scalar]:
        """Give new labels, and whether to go on."""
        labels = carry[0]
        change_if = functools.partial(_violation_change, bounds, _shares_of(bounds, labels))

        # For each variable and each new state: the score lost, and the change in the violations.
        scores = model.conditionals(labels)  # of each state, with the other variables as they are
        losses = jnp.take_along_axis(scores, labels[:, None], 1, mode="clip") - scores
        changes = change_if(labels, -sizes)[:, None] + change_if(states[None], sizes[:, None])
        helps = (changes < -MIN_PROGRESS * sizes[:, None]) & (states[None] != labels[:, None])
        costs = jnp.where(helps & (losses < jnp.inf), losses / sizes[:, None], jnp.inf)
        cheapest, new_state = jnp.divmod(costs.argmin().astype(jnp.int32), len(states))

        # Variables of one colour share no factor, so those in the cheapest one's state can make its
        # move at once. Rank them by cost, and find how many would leave the least violation.
        is_alike = (labels == labels[cheapest]) & (colours == colours[cheapest])
        alike_costs = jnp.where(is_alike, costs[:, new_state], jnp.inf)
        order = jnp.argsort(alike_costs)
        amounts = jnp.cumsum(jnp.where(alike_costs < jnp.inf, sizes, 0)[order])
        best_rank = (change_if(labels[cheapest], -amounts) + change_if(new_state, amounts)).argmin()
        moves = (jnp.argsort(order) <= best_rank // BATCH_DIVISOR) & (alike_costs < jnp.inf)
        labels = jnp.where(moves, new_state, labels)
        return labels, moves.any() & misses_bounds(bounds, labels)

    start = labels, misses_bounds(bounds, labels)
    # Inside a caller's `shard_map`, `like=` says over which devices the carry varies.
    return loops.while_loop(lambda c: c[1], move_some, start, like=(model.scores, bounds))[0]
