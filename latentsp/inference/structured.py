"""Factors with few parameters, whose messages cost far less than their tables would."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from latentsp.graphs.graph import UNARY, Axes
from latentsp.inference.batching import any_in_batch
from latentsp.inference.elementary import largest
from latentsp.inference.semirings import MaxPlus, Probabilities, Semiring, through_weights
from latentsp.inference.tables import Child, Incoming, Layout, Table
from latentsp.pytree import pytree, static

MAX_MULTIPLIED = 64  # up to this many states, a matrix product beats a scan


@pytree
class Potts:
    """Potentials for a group of pairs: `weight` where the two states are equal, otherwise 0.

    `weight` is a scalar or (F,), of either sign.
    """

    weight: ArrayLike


@pytree
class TruncatedLinear:
    """Potentials for a group of pairs: `-weight * min(|a - b|, cutoff)` for states a and b.

    `weight` is a scalar or (F,), of either sign; `cutoff` is a fixed positive integer. A message
    costs states × cutoff.
    """

    weight: ArrayLike
    cutoff: int = static()


@pytree
class Cardinality:
    """Potentials that depend only on how many of a factor's variables are not in state 0.

    `scores` is (M + 1,) or (F, M + 1): the score of each count, where the last entry stands for M
    or more. All of a factor's messages together cost arity × M.
    """

    scores: ArrayLike

    @classmethod
    def at_most_one(cls) -> "Cardinality":
        return cls(np.array([0, 0, -np.inf], np.float32))

    @classmethod
    def exactly_one(cls) -> "Cardinality":
        return cls(np.array([-np.inf, 0, -np.inf], np.float32))

    @classmethod
    def at_least_one(cls) -> "Cardinality":
        """Logical OR."""
        return cls(np.array([-np.inf, 0], np.float32))


Structured = Potts | TruncatedLinear | Cardinality


def _shift(x: Array, by: int, fill: float) -> Array:
    """Entry k along axis 1 becomes x[k - by]."""
    by = max(-x.shape[1], min(by, x.shape[1]))
    config = [(0, 0, 0), (by, -by, 0), *[(0, 0, 0)] * (x.ndim - 2)]
    return lax.pad(x, jnp.array(fill, x.dtype), config)


def _total(factor: "Banded | Counts", ring: Semiring, incoming: Incoming, layout: Layout) -> Array:
    own, others = incoming[UNARY][:, 0], {UNARY: incoming[UNARY][:, 1:]}
    return ring.total(ring.times(own, factor.message(ring, others, layout, layout[UNARY][0])), 1)


def _far_by_scans(ring: Semiring, cutoff: int, x: Array) -> Array:
    """For each state, the total of those at least `cutoff` away, from running totals."""

    def accumulate(total: Array, entry: Array) -> tuple[Array, Array]:
        total = ring.plus(total, entry[:, None])
        return total, total[:, 0]

    start, by_state = jnp.full_like(x[:, :1], ring.zero), jnp.moveaxis(x, 1, 0)
    below, above = (
        jnp.moveaxis(lax.scan(accumulate, start, by_state, reverse=reverse)[1], 0, 1)
        for reverse in (False, True)
    )
    return ring.plus(_shift(below, cutoff, ring.zero), _shift(above, -cutoff, ring.zero))


def _far_quickly(ring: Semiring, cutoff: int, x: Array) -> Array:
    """`_far_by_scans`. On scores it errs, but harmlessly if near is never worse than far."""
    if isinstance(ring, MaxPlus):
        return jnp.broadcast_to(largest(x), x.shape)
    a, b = np.indices((x.shape[1],) * 2)
    is_far = (abs(a - b) >= cutoff).astype(x.dtype)

    def total(weights: Array) -> Array:
        return jnp.dot(weights.swapaxes(1, -1), is_far, precision="highest").swapaxes(1, -1)

    return (
        total(x) if isinstance(ring, Probabilities) else through_weights(total, x, ring.temperature)
    )


@pytree
class Banded:
    """Pairs scored by the distance between their states."""

    values: Array  # (rows or 1, cutoff + 1, *lanes); the last entry holds for all greater distances

    def message(self, ring: Semiring, others: Incoming, layout: Layout, target: Child) -> Array:
        x, cutoff = others[UNARY][:, 0], self.values.shape[1] - 1
        if x.shape[1] > MAX_MULTIPLIED and not isinstance(ring, MaxPlus):
            far = _far_by_scans(ring, cutoff, x)
        elif isinstance(ring, Probabilities):
            far = _far_quickly(ring, cutoff, x)
        else:
            repels = any_in_batch(self.values < self.values[:, -1:])
            exact, quick = (
                functools.partial(f, ring, cutoff) for f in (_far_by_scans, _far_quickly)
            )
            far = lax.cond(repels, jax.checkpoint(exact), jax.checkpoint(quick), x)
        near = (
            ring.times(_shift(x, d, ring.zero), self.values[:, abs(d), None])
            for d in range(1 - cutoff, cutoff)
        )
        return ring.plus(*near, ring.times(far, self.values[:, -1:]))

    def messages(self, ring: Semiring, incoming: Incoming, layout: Layout) -> Array:
        ends = ({UNARY: incoming[UNARY][:, j, None]} for j in (1, 0))
        return jnp.stack([self.message(ring, end, layout, layout[UNARY][0]) for end in ends], 1)

    total = _total

    def mirror(self) -> "Banded":
        return self

    def dense(self, shape: Axes) -> Array:
        a, b = np.indices(shape)
        return self.values[:, np.minimum(abs(a - b), self.values.shape[1] - 1)]


@pytree
class Counts:
    """Factors scored by how many of their variables are not in state 0."""

    values: Array  # (rows or 1, M + 1, *lanes); the last entry holds for all greater counts

    def _sweeps(self, ring: Semiring, x: Array) -> tuple[Array, Array]:
        """For each variable, totals by count: of the variables before it, and of those after."""
        off = jnp.moveaxis(x[:, :, :1], 1, 0)
        rest = x[:, :, 1:] if x.shape[2] > 1 else jnp.full_like(x, ring.zero)
        on = jnp.moveaxis(ring.total(rest, 2)[:, :, None], 1, 0)
        last = ring.plus(ring.times(self.values, off[0]))
        last = jnp.broadcast_to(self.values, last.shape)
        first = jnp.full_like(last, ring.zero).at[:, 0].set(ring.one)

        def forward(before: Array, scores: tuple[Array, Array]) -> tuple[Array, Array]:
            capped = jnp.full_like(before, ring.zero).at[:, -1].set(before[:, -1])
            raised = (ring.times(y, scores[1]) for y in (_shift(before, 1, ring.zero), capped))
            return ring.plus(ring.times(before, scores[0]), *raised), before

        def backward(after: Array, scores: tuple[Array, Array]) -> tuple[Array, Array]:
            raised = ring.times(_next_count(after), scores[1])
            return ring.plus(ring.times(after, scores[0]), raised), after

        before = lax.scan(forward, first, (off, on))[1]
        after = lax.scan(backward, last, (off, on), reverse=True)[1]
        return jnp.moveaxis(before, 0, 1), jnp.moveaxis(after, 0, 1)

    def messages(self, ring: Semiring, incoming: Incoming, layout: Layout) -> Array:
        x = incoming[UNARY]
        before, after = self._sweeps(ring, x)
        off = ring.total(ring.times(before, after), 2)
        on = ring.total(ring.times(before, _next_count(after, axis=2)), 2)
        return jnp.stack([off] + [on] * (x.shape[2] - 1), 2)

    def message(self, ring: Semiring, others: Incoming, layout: Layout, target: Child) -> Array:
        x = others[UNARY]  # a message does not depend on its own position's input, so any will do
        return self.messages(ring, {UNARY: jnp.concatenate([x[:, :1], x], 1)}, layout)[:, 0]

    total = _total

    def mirror(self) -> "Counts":
        return self

    def dense(self, shape: Axes) -> Array:
        on = (np.minimum(states, 1) for states in np.indices(shape, sparse=True))
        count = functools.reduce(np.add, on, np.zeros((), int))
        return self.values[:, np.minimum(count, self.values.shape[1] - 1)]


def _next_count(x: Array, axis: int = 1) -> Array:
    return jnp.take(x, np.minimum(np.arange(x.shape[axis]) + 1, x.shape[axis] - 1), axis)


Factors = Table | Banded | Counts


def parameters(potential: Structured) -> Array:
    """The one array that a structured potential holds."""
    return jnp.asarray(potential.scores if isinstance(potential, Cardinality) else potential.weight)


def as_factors(potential: Structured, values: Array) -> Banded | Counts:
    """The engine's form of a structured potential, given its parameters with a row axis."""
    if isinstance(potential, Cardinality):
        return Counts(values)
    same = jnp.zeros_like(values)
    if isinstance(potential, Potts):
        return Banded(jnp.stack([values, same], 1))
    return Banded(jnp.stack([same, *(-d * values for d in range(1, potential.cutoff + 1))], 1))
