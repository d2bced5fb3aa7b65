"""Tell penalties, such as -1e9 for "never", from ordinary scores.

A *gap* is how far a score lies below the best of its node or factor. The loop *prunes* a gap that
all the ordinary scores together could not make up: it solves with -inf in its place. If the value
then shows that a penalty may have to be paid, it solves again and prunes only what could overflow.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from latentsp.core.arrays import namespace
from latentsp.core.axes import HostOrDevice, Scalar
from latentsp.core.lanes import max_in_batch
from latentsp.core.semirings import finite, range_of
from latentsp.model.model import Model, Scores

ORDINARY = 100  # a gap of up to this many typical ones is no penalty
REACH = 8  # the typical gaps that each node and each factor is taken to be able to make up
SAMPLED = 2**13  # entries of each array, which is enough to judge by


class Levels(NamedTuple):
    """Those of one attempt; or, with a first axis of 2, of both."""

    ordinary: HostOrDevice  # the largest gap that is no penalty
    span: HostOrDevice  # the mean of the factors' largest ordinary gaps
    cut: HostOrDevice  # gaps beyond this are pruned
    least: HostOrDevice  # the smallest of those; inf if there is none


def _sample(rows: HostOrDevice) -> HostOrDevice:
    """The gaps of about `SAMPLED` entries, with 0 for -inf."""
    return -finite(rows[:: rows.size // SAMPLED | 1])


def _mean(values: list[HostOrDevice], weights: list[HostOrDevice], like: Scalar) -> HostOrDevice:
    """Weighted, and 1 if there is no weight."""
    total = sum(((x * w).sum() for x, w in zip(values, weights, strict=True)), 0 * like)
    count = sum((w.sum() for w in weights), 0 * like)
    return namespace(count).where(count > 0, total / count, 1)


def typical_gap(model: Model) -> HostOrDevice:
    """A mean, of at least 1, in which penalties have next to no weight."""
    xp, gaps = namespace(model), list(map(_sample, (model.nodes, *model.scores.entries)))
    weights = [xp.where(x > 0, 1 / (1 + x), 0) for x in gaps]
    return _mean([xp.sqrt(1 + x) for x in gaps], weights, model.temperature) ** 2


def levels_of(model: Model) -> Levels:
    """For both attempts at a centred model. A batch has one cut, so that it can share tables."""
    xp = namespace(model)
    model = model if xp is np else lax.stop_gradient(model)
    rows, t = (model.nodes, *model.scores.entries), model.temperature
    typical = typical_gap(model) + t * math.log(1 + model.nodes.shape[1])
    regions = model.skeleton.num_regions.astype(t.dtype)
    typical, cut = (max_in_batch(typical * x) for x in (1, ORDINARY + REACH * regions))
    least = -functools.reduce(
        xp.maximum, (xp.where(x < -cut, x, -np.inf).max(initial=-np.inf) for x in rows)
    )

    def span(ordinary: HostOrDevice) -> HostOrDevice:
        spans = [xp.where(x > ordinary, 0, x).max(1) for x in map(_sample, rows[1:])]
        return _mean(spans, list(map(xp.sign, spans)), t)

    ordinary = ORDINARY * typical, ORDINARY * max_in_batch(xp.where(least < np.inf, least, typical))
    never, farthest = (xp.full_like(cut, x) for x in (np.inf, -range_of(cut).lowest))
    both = (
        ordinary,
        tuple(map(span, ordinary)),
        (xp.minimum(cut, farthest), farthest),
        (least, never),
    )
    return Levels(*map(xp.stack, both))


def pruned(scores: Scores, cut: Scalar) -> Scores:
    nodes, *entries = (jnp.where(x < -cut, -jnp.inf, x) for x in (scores.nodes, *scores.entries))
    return replace(scores, nodes=nodes, entries=tuple(entries))
