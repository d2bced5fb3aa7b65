"""Shrink huge penalties to moderate ones, so that paying one does not round other scores away.

A *penalty* is a huge finite negative score, such as -1e9 for a soft constraint. The model must be
centred, which means that the best score of every node and factor is 0.

Write each score as -n·u + r, where the *unit* u is the size of a penalty, n is a whole number and
the rest r is of ordinary size. If u exceeds all that the r of a whole model can add up to, only
the labellings with the least Σ n have any probability. Every other unit that exceeds it gives the
same distribution, so a far smaller one serves, and the value is corrected afterwards by the
difference times Σ n. The r are split in the same way once more, for penalties of two sizes.

`model.arrays` holds the scores of the nodes and then of each *family*, an array of factors. For
each of these, `model.lost` holds what rounding took from the scores, which beside a penalty can be
a whole ordinary score. It is None if the model has no penalty left to shrink.
"""

import math
from dataclasses import replace
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.core import loops
from latentsp.core.axes import Scalar
from latentsp.core.numerics import epsilon, largest, truncated
from latentsp.core.semirings import finite  # replaces -inf by 0
from latentsp.model.model import LEAST_PENALTY, Model

MAX_MULTIPLE = 128  # penalties that differ by up to this factor are counted in one unit
NEGLIGIBLE = 40  # a score this many temperatures below a log-sum-exp is lost in its rounding
ACCURACY = 1e-3  # the largest error that rounding may cause in a marginal whose status is OK
# A shrunk unit keeps this many bits after its leading one. Its multiples are then exact, and
# similar examples get the same unit.
SIZE_BITS = 2
# A shrunk unit is this multiple of all that the smaller scores can add up to. Cutting it to
# SIZE_BITS leaves at least twice as much, so that Σ n can be read off a total by rounding.
SIZE_MARGIN = 2.5


def _like(number: Array, x: Array) -> Array:
    """Give a scalar, or a vector along the last axis of x, as many axes as x has."""
    return lax.expand_dims(number, range(x.ndim - number.ndim))


def _halves(x: Array) -> tuple[Array, Array]:
    """Two numbers that add up to x, and whose products with small whole numbers are exact."""
    high = truncated(x, np.finfo(x.dtype).nmant // 2)  # keeps the leading half of the bits
    return high, x - high


def _split(x: Array, unit: Array) -> tuple[Array, Array]:
    """n and r, without rounding, such that x = -n·unit + r. A unit of 0 gives n = 0."""
    unit = _like(unit, x)
    high, low = _halves(unit)
    # Testing x makes the divisor an array. XLA would replace division by a scalar with its
    # reciprocal, which underflows for the largest floats.
    count = jnp.round(-x / jnp.where((unit > 0) & (x != 0), unit, jnp.inf))
    return count, (x + count * high) + count * low


def _unit_of(arrays: list[Array]) -> Scalar:
    """The least penalty that is comparable to the largest, or 0 if there is no penalty.

    The result can depend on the order of the comparisons. That is safe, because a poor unit leaves
    large rests, and the model is then not shrunk.
    """

    def of_two(a: Scalar, b: Scalar) -> Scalar:
        low, high = lax.min(a, b), lax.max(a, b)
        return lax.select(low * MAX_MULTIPLE >= high, low, high)

    sizes = abs(jnp.concatenate([x.ravel() for x in arrays]))
    sizes = jnp.where(sizes >= LEAST_PENALTY, sizes, 0)  # a smaller score is ordinary
    return lax.reduce(sizes, np.zeros((), sizes.dtype), of_two, (0,))


def _span_of(model: Model, arrays: list[Array]) -> Scalar:
    """The most by which two labellings can differ under `arrays`, in place of the model's scores.

    That is the sum, over nodes and factors, of the highest score less the lowest. Padding adds 0.
    """
    assert model.lost is not None
    masks, ranges = [True, *(family.is_real for family in model.skeleton.families)], []
    for x, lost, is_real in zip(arrays, model.lost, masks, strict=True):
        ranges.append(jnp.where(is_real, (largest(x + lost) + largest(-x - lost))[:, 0], 0))
    return jnp.concatenate(ranges).sum()


def _vector(*scalars: Scalar) -> Array:
    """`jnp.stack`, in a form that XLA fuses with the computation of the scalars."""
    places = np.arange(len(scalars), dtype=np.int32)
    return lax.select_n(places, *(jnp.broadcast_to(x, places.shape) for x in scalars))


class Shrinkage(NamedTuple):
    """Two units of penalty, the larger first, and the sizes that they are shrunk to.

    Both numbers are 0 for a unit that the model does not have, or that cannot be shrunk.
    """

    units: Array  # (2,)
    sizes: Array  # (2,)

    @classmethod
    def none(cls, like: Scalar) -> Self:
        """The shrinkage that changes nothing, in the floating type of `like`."""
        return cls(*jnp.zeros((2, 2), like.dtype))

    @classmethod
    def of(cls, model: Model) -> Self:
        """Find the units of a centred model's penalties, and the sizes that can replace them."""
        if model.lost is None or not model.nodes.size:
            return cls.none(model.temperature)
        model = lax.stop_gradient(model)
        # In temperatures: the most that entropy can add to a value, plus a margin.
        entropy = model.skeleton.num_nodes * math.log(model.nodes.shape[1]) + NEGLIGIBLE

        def one_pass(number: Scalar, found: Array) -> Array:
            """Take the units found so far out of the scores, and measure the rests.

            Pass 0 finds the larger unit and pass 1 the smaller. After either, `found` holds the
            larger unit, the smaller one or 0, and that pass's span, repeated only to fill the
            vector. Pass 2 sees only ordinary scores, and returns both units and then both sizes.
            """
            larger, smaller, previous_span = found[0], found[1], found[2]
            rests = [_split(_split(finite(x), larger)[1], smaller)[1] for x in model.arrays]
            unit, span = _unit_of(rests), _span_of(model, rests)
            # The smaller unit must outweigh the ordinary scores and the entropy.
            ordinary = span + jnp.maximum(model.temperature, 1) * entropy
            small_size = truncated(SIZE_MARGIN * ordinary, SIZE_BITS)
            # The factor by which the smaller penalties shrink; 1 if there is nothing to shrink.
            ratio = jnp.where(small_size < smaller, small_size / smaller, 1)
            # The larger unit must also outweigh all the smaller penalties, once those are shrunk.
            # They are pass 1's rests less pass 2's, so their span is at most the sum of those two.
            smaller_penalties = jnp.where(smaller > 0, previous_span + span, 0) * ratio
            large_size = truncated(SIZE_MARGIN * (ordinary + smaller_penalties), SIZE_BITS)
            result = _vector(larger, smaller, large_size, small_size)
            # The true larger unit must outweigh the true smaller penalties too, which holds if it
            # exceeds large_size / ratio. If it does not, nothing is shrunk. If the ratio is 1, only
            # the larger unit is shrunk.
            is_of_larger = np.arange(4) % 2 == 0  # where `result` has the larger unit and its size
            is_shrunk = (large_size < larger * ratio) & ((ratio < 1) | is_of_larger)
            so_far = _vector(
                jnp.where(number > 0, larger, unit), jnp.where(number > 0, unit, 0), span, span
            )
            return jnp.where(number < 2, so_far, jnp.where(is_shrunk, result, 0))

        # The passes are a loop so that they are compiled once. Under `shard_map`, the loop's
        # state must vary over the same devices as the model.
        start = loops.varying_like(model)(jnp.zeros(4, model.nodes.dtype))
        found = loops.fori_loop(np.int32(0), np.int32(3), one_pass, start)
        return cls(found[:2], found[2:])

    def of_scores(self, scores: Array, lost: Array) -> Array:
        """Shrink the penalties in an array, and put back what rounding had `lost` beside them."""
        plain = lax.stop_gradient(finite(scores))
        num_larger, rest = _split(plain, self.units[0])
        num_smaller, rest = _split(rest, self.units[1])
        paid = num_larger * _like(self.sizes[0], rest) + num_smaller * _like(self.sizes[1], rest)
        # `scores - plain` is 0, and carries the derivative.
        return jnp.where(paid != 0, (rest + lost - paid) + (scores - plain), scores)

    def of_model(self, model: Model) -> Model:
        """The model with shrunk penalties and the same derivatives. It is never shrunk twice."""
        if model.lost is None:
            return model
        nodes, *entries = map(lax.stop_gradient(self).of_scores, model.arrays, model.lost)
        scores = replace(model.scores, nodes=nodes, entries=tuple(entries))
        return replace(model, scores=scores, lost=None)

    def owed(self, total: Array) -> list[Array]:
        """Terms, each without rounding, that turn a total of shrunk scores into the true one."""
        terms, rest = [], lax.stop_gradient(finite(total))
        for unit, size in zip(*lax.stop_gradient(self), strict=True):
            # Count the penalties paid. Refund them at the shrunk size, and charge the true one.
            count, rest = _split(rest, size)
            terms += [count * size, *(-count * half for half in _halves(unit))]
        return terms

    def restored(self, total: Array) -> Array:
        """Turn a total of shrunk scores, without the model's constant, into the true total.

        The map is monotonic, so it turns an upper bound into an upper bound.
        """
        return sum(self.owed(total), total)


def is_resolved(size: Scalar, temperature: Scalar) -> Scalar:
    """Whether rounding a sum of scores of this size leaves the probabilities within ACCURACY.

    A probability moves by at most a quarter of the change in its score.
    """
    return ~(epsilon(size) * size / 4 > ACCURACY * jnp.maximum(temperature, 1))
