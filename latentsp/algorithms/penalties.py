"""Tell penalties, such as -1e9 for "never", from ordinary scores.

A *gap* is how far a score lies below the best of its node or factor. The loop *prunes* a gap that
all the ordinary scores together could not make up: it solves with -inf in its place. If the value
then shows that a penalty may have to be paid, it prunes less and solves again. Arrays have lanes.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from latentsp.core.axes import PerLane, Scalar
from latentsp.core.lanes import lane_max, lane_sum
from latentsp.core.numerics import largest
from latentsp.core.semirings import finite
from latentsp.graphs.skeleton import Skeleton
from latentsp.model.model import Scores

ORDINARY = 100  # a gap of up to this many typical ones is no penalty
REACH = 8  # the typical gaps that each node and each factor is taken to be able to make up
SAMPLED = 2**13  # entries of each array, which is enough to judge by


class Levels(NamedTuple):
    ordinary: PerLane  # the largest gap that is no penalty
    cut: Scalar  # gaps beyond this are pruned, in every lane so that lanes can share tables


def _sample(rows: Array) -> Array:
    """The gaps of about `SAMPLED` entries, with 0 for -inf."""
    return -finite(rows[:: len(rows) * rows.shape[1] // SAMPLED | 1])


def _means(parts: list[Array], weights: list[Array]) -> PerLane:
    """Σ part × weight / Σ weight over everything but the lanes; or 1 if there is no weight."""
    total = sum(lane_sum(x * weight) for x, weight in zip(parts, weights, strict=True))
    count = sum(map(lane_sum, weights))
    return jnp.where(count > 0, total / count, 1)


def _cut(skeleton: Skeleton, typical: PerLane) -> Scalar:
    return typical.max() * (ORDINARY + REACH * skeleton.num_regions.astype(typical.dtype))


def first_levels(skeleton: Skeleton, scores: Scores, temperature: PerLane) -> Levels:
    """The typical gap is a mean, of at least 1, in which penalties have next to no weight."""
    gaps = [1 + _sample(rows) for rows in (scores.nodes, *scores.entries)]
    weights = [jnp.where(gap > 1, 1 / gap, 0) for gap in gaps]
    typical = _means(list(map(jnp.sqrt, gaps)), weights) ** 2
    typical += temperature * math.log(1 + scores.nodes.shape[1])
    return Levels(ORDINARY * typical, _cut(skeleton, typical))


def least_pruned(scores: Scores, levels: Levels) -> PerLane:
    """The smallest gap that is pruned; inf if there is none."""
    rows = scores.nodes, *scores.entries
    inverses = (lane_max(jnp.where(x < -levels.cut, -levels.cut / x, 0)) for x in rows)
    return levels.cut / functools.reduce(jnp.maximum, inverses)


def levels_above(skeleton: Skeleton, levels: Levels, unavoidable: PerLane) -> Levels:
    """Levels at which these gaps, one for each lane or else 0, are ordinary."""
    ordinary = jnp.maximum(levels.ordinary, ORDINARY * unavoidable)
    return Levels(ordinary, jnp.maximum(levels.cut, _cut(skeleton, unavoidable)))


def pruned(scores: Scores, cut: Scalar) -> Scores:
    nodes, *entries = (jnp.where(x < -cut, -jnp.inf, x) for x in (scores.nodes, *scores.entries))
    return replace(scores, nodes=nodes, entries=tuple(entries))


def mean_span(scores: Scores, levels: Levels) -> PerLane:
    """The mean over the factors of their largest ordinary gap, where they have one; or else 1."""
    gaps = map(_sample, scores.entries)
    spans = [largest(jnp.where(gap > levels.ordinary.max(), 0, gap)) for gap in gaps]
    return _means(spans, list(map(jnp.sign, spans))) if spans else jnp.ones_like(levels.ordinary)
