"""Tell penalties, such as -1e9 for "never", from ordinary scores.

A *gap* is how far a score lies below the best of its node or factor. Models here are centred, with
each best score at 0, so a gap is minus the score. Message passing *prunes* a gap that all the
ordinary scores together could not make up: it solves with -inf in its place. Whether the hard
constraints that result can be met shows only in the value. If they cannot, the example is solved
again with its penalties *shrunk*: replaced by moderate ones that give the same distribution.

`model.arrays` are the nodes' scores and then the factors' (their `entries`), with a row for each
node or factor. `namespace` gives NumPy or JAX to suit its arguments, so NumPy input needs no XLA.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from latentsp.core import loops
from latentsp.core.arrays import constant, namespace
from latentsp.core.axes import HostOrDevice, Scalar
from latentsp.core.lanes import any_in_batch
from latentsp.core.semirings import finite, float_limits
from latentsp.model.model import Model, Scores

ORDINARY_RATIO = 100  # a gap of up to this many typical ones is no penalty
# The typical gaps that each node and each factor is taken to be able to make up. A larger number
# prunes less: fewer examples are solved twice, but more penalties are left among the scores.
RECOVERABLE_GAPS = 8
SAMPLE_SIZE = 2**13  # entries of each array, from which the typical gap is estimated
PRUNED = 0  # the row of `GapScales` for solving with the penalties pruned
SHRUNK = 1  # the row for solving with them shrunk


class GapScales(NamedTuple):
    """The sizes of one example's gaps. `gap_scales` gives each a first axis: PRUNED and SHRUNK."""

    ordinary_limit: HostOrDevice  # the largest gap that is not taken for a penalty
    span: HostOrDevice  # the mean over the factors of each one's largest ordinary gap
    least_pruned: HostOrDevice  # the smallest gap that is pruned; inf if there is none
    least_pruned_in_factors: HostOrDevice  # the same among the factors' entries alone


def _sampled_gaps(rows: HostOrDevice) -> HostOrDevice:
    """The gaps in evenly spaced rows, about `SAMPLE_SIZE` in all, with 0 for a score of -inf."""
    odd_stride = (rows.size // SAMPLE_SIZE) | 1  # odd, so as not to see only every other row
    return -finite(rows[::odd_stride])


def _weighted_mean(
    values: list[HostOrDevice], weights: list[HostOrDevice], like: Scalar
) -> HostOrDevice:
    """The mean over several arrays, in the type of `like`. It is 1 if all the weights are 0."""
    total = sum(((x * w).sum() for x, w in zip(values, weights, strict=True)), 0 * like)
    total_weight = sum((w.sum() for w in weights), 0 * like)
    return namespace(total_weight).where(total_weight > 0, total / total_weight, 1)


def typical_gap(model: Model) -> HostOrDevice:
    """A robust mean of 1 plus each positive gap, in which penalties have next to no weight."""
    xp, gaps = namespace(model), list(map(_sampled_gaps, model.arrays))
    # A gap adds 1 / √(1 + gap) to the weighted sum, which vanishes for a huge one.
    weights = [xp.where(gap > 0, 1 / (1 + gap), 0) for gap in gaps]
    return _weighted_mean([xp.sqrt(1 + gap) for gap in gaps], weights, model.temperature) ** 2


def _least_gap_beyond(arrays: tuple[HostOrDevice, ...], threshold: Scalar) -> Scalar:
    """The smallest finite gap in these arrays of scores that exceeds the threshold, or inf."""
    xp = namespace(arrays, threshold)
    infinity = xp.full_like(threshold, np.inf)

    def search() -> Scalar:
        gaps = (-xp.where(x < -threshold, x, -np.inf).max(initial=-np.inf) for x in arrays)
        return functools.reduce(xp.minimum, gaps, infinity)

    if xp is np or not arrays:
        return search()
    # Under `vmap` the search reads a shared table once for each example's threshold. This test
    # reads it once in all, and skips the search for a batch without penalties.
    lowest = jnp.stack([finite(x).min(initial=0) for x in arrays]).min()
    return loops.cond(any_in_batch(lowest < -threshold), search, lambda: infinity)


def gap_scales(model: Model) -> GapScales:
    """Measure a centred model's gaps. No other example of a batch affects the result."""
    xp, model = namespace(model), constant(model)  # `constant` stops gradients
    entries, temperature = model.scores.entries, model.temperature
    # Entropy can make up for a gap too, by about ε log(states) in each region.
    typical = typical_gap(model) + temperature * math.log(1 + model.nodes.shape[1])
    regions = model.skeleton.num_regions.astype(temperature.dtype)  # the variables and factors
    infinity = xp.full_like(temperature, np.inf)
    # Arithmetic on a score below `lowest` could overflow, so such a gap is always pruned.
    overflowing_gap = xp.full_like(temperature, -float_limits(temperature).lowest)
    threshold = xp.minimum(typical * (ORDINARY_RATIO + RECOVERABLE_GAPS * regions), overflowing_gap)

    least_in_factors = _least_gap_beyond(entries, threshold)
    least_in_nodes = -xp.where(model.nodes < -threshold, model.nodes, -np.inf).max(initial=-np.inf)
    least = xp.minimum(least_in_nodes, least_in_factors)

    def span(ordinary_limit: HostOrDevice) -> HostOrDevice:
        """The mean of the factors' largest ordinary gaps, leaving out factors that have none."""
        sampled = map(_sampled_gaps, entries)
        spans = [xp.where(gaps > ordinary_limit, 0, gaps).max(1) for gaps in sampled]
        return _weighted_mean(spans, list(map(xp.sign, spans)), temperature)

    # If the penalties are shrunk, nothing is pruned, and the smallest penalty is a typical gap.
    limit_if_pruned = ORDINARY_RATIO * typical
    limit_if_shrunk = ORDINARY_RATIO * xp.where(least < overflowing_gap, least, typical)
    if_pruned = GapScales(limit_if_pruned, span(limit_if_pruned), least, least_in_factors)
    if_shrunk = GapScales(limit_if_shrunk, span(limit_if_shrunk), infinity, infinity)
    return GapScales(*map(xp.stack, zip(if_pruned, if_shrunk, strict=True)))


def pruned(scores: Scores, least: Scalar, least_in_factors: Scalar | None = None) -> Scores:
    """The scores with -inf for each gap of at least `least`, and for any that could overflow.

    If `least_in_factors` is given, it takes the place of `least` for the factors' entries.
    """

    def prune(x: HostOrDevice, gap: Scalar) -> HostOrDevice:
        gap = jnp.minimum(gap, -float_limits(x).lowest)
        return jnp.where(x <= -lax.expand_dims(gap, range(x.ndim - gap.ndim)), -jnp.inf, x)

    factor_gap = least if least_in_factors is None else least_in_factors
    entries = (prune(x, factor_gap) for x in scores.entries)
    return replace(scores, nodes=prune(scores.nodes, least), entries=tuple(entries))
