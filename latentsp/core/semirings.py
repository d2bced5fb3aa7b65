"""The three semirings in which messages are computed, and softmax functions that allow -inf.

A score of -inf forbids a state, and must not turn a value or a gradient into NaN. A *weight* is
exp(score / t), at a temperature t ≥ 0. Arrays have a first axis of rows (nodes, factors or
messages), then their states, and perhaps a last axis of lanes (problems that are solved side by
side). A temperature has the shape (rows or 1,), or (rows or 1, lanes).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from latentsp.core.arrays import namespace, per_row
from latentsp.core.axes import HostOrDevice
from latentsp.core.numerics import (
    epsilon,
    largest,
    over_first,
    quick_exp,
    scaled_exp,
    sum_of_exponentials,
    summed,
)

# Temperature 0 is replaced by this one, which gives a maximum whose gradient is split evenly among
# ties.
NEARLY_ZERO = 1e-18
# With more states than this, max-product on a chain is quicker vectorised along the states, one
# example at a time, than along a last axis of examples.
MAX_STATES_IN_LANES = 32
# An exponent whose exp is exactly 0, even in float64. Lower ones are raised to it.
UNDERFLOW = -800.0


class FloatLimits(NamedTuple):
    """The limits of one floating type, for weights exp(score / t) whose largest is 1.

    Attributes:
        floor: the lowest ln weight. A lower finite one is raised to this, so as not to underflow.
        lowest_reliable: the lowest ln of a sum beside which weights at the floor are negligible.
        doublings: weights are scaled by 2^doublings, so that the product of any two is in range.
        least_total: the smallest sum of weights that can be divided by twice without overflow.
        lowest: a score below this, relative to its factor's best, counts as -inf, because
            arithmetic on it could overflow.
    """

    floor: float
    lowest_reliable: float
    doublings: int
    least_total: float
    lowest: float


def float_limits(like: Array) -> FloatLimits:
    """The limits for this array's type: float32, or else float64."""
    if like.dtype.itemsize == 4:
        return FloatLimits(
            floor=-79.0, lowest_reliable=-60.0, doublings=52, least_total=1e-17, lowest=-1e32
        )
    return FloatLimits(
        floor=-690.0, lowest_reliable=-640.0, doublings=490, least_total=1e-150, lowest=-1e290
    )


def finite(x: Array) -> Array:
    """`x` with -inf replaced by 0, for use where it is masked or has probability 0."""
    return namespace(x).where(x == -jnp.inf, 0, x)


def peak(x: HostOrDevice, axis: int = 1) -> HostOrDevice:
    """The maximum over an axis, which is kept, with no gradient. It is 0 if all scores are -inf."""
    return finite(largest(x, axis) if isinstance(x, Array) else x.max(axis, keepdims=True))


def _positive_temperature(temperature: Array, like: Array) -> Array:
    """The temperature with `NEARLY_ZERO` in place of 0, shaped to broadcast against `like`."""
    return per_row(jnp.where(temperature > 0, temperature, NEARLY_ZERO), like)


def _exponents(x: Array, top: Array, t: Array, least: float = -jnp.inf) -> Array:
    """(x - top) / t, where `top` is the maximum of x and t is positive.

    Results below about `least` are raised to it, so that the derivative in t is finite at x = -inf.
    """
    # XLA may compute x twice, and round it differently here than it did for `top`. This bounds the
    # difference, which dividing by a tiny t would blow up.
    rounding = 4 * epsilon(x) * (abs(top) + 1)
    floor = least * t - 2 * rounding  # low enough never to be taken for a tie
    gap = jnp.where(x - top > floor, x - top, floor) if least > -jnp.inf else x - top
    # A score ties with the top if it is above it or, at a tiny t, within rounding of it. A tie's
    # gap becomes exactly 0, but keeps its gradient.
    is_tie = gap > jnp.where(t < rounding / 16, -rounding, 0)
    return (gap - lax.stop_gradient(jnp.where(is_tie, gap, 0))) * (1 / t)


def _weights(x: Array, top: Array, t: Array) -> Array:
    """exp((x - top) / t), where `top` is the maximum of x."""
    return quick_exp(_exponents(x, top, t, UNDERFLOW))


def _score_of(mass: Array, top: Array, t: Array) -> Array:
    """top + t · ln mass, which undoes `_weights`. A mass of 0 gives -inf with a gradient of 0."""
    return jnp.where(mass == 0, -jnp.inf, top + t * jnp.log(jnp.where(mass == 0, 1, mass)))


@functools.partial(jax.jit, static_argnums=2)  # traced once for each shape
def softmax(x: Array, temperature: Array, axis: int = 1) -> tuple[Array, Array]:
    """Probabilities ∝ exp(x / t) along an axis, and t · logsumexp(x / t) with that axis kept.

    Where every score is -inf, the probabilities are all 0.
    """
    top, t = peak(x, axis), _positive_temperature(temperature, x)
    weights = _weights(x, top, t)
    mass = summed(weights, axis)
    return weights * (1 / jnp.where(mass > 0, mass, 1)), _score_of(mass, top, t)


def softmax_over_first(x: Array, temperature: Array) -> tuple[Array, Array]:
    """`softmax` over the first axis, which the second result drops. Do not differentiate it.

    The temperature broadcasts against `x[0]`.
    """
    top = finite(over_first(lax.max, x))
    t = jnp.where(temperature > 0, temperature, NEARLY_ZERO)
    weights = scaled_exp(_exponents(x, top[None], t[None]), 0, None)
    mass = over_first(lax.add, weights)
    return weights * (1 / jnp.where(mass > 0, mass, 1))[None], _score_of(mass, top, t)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
@functools.partial(jax.jit, static_argnums=2)
def soft_maximum(x: Array, temperature: Array, axis: int = 1) -> Array:
    """t · logsumexp(x / t) for t ≥ 0, keeping the axis, with finite gradients throughout."""
    top, t = peak(x, axis), _positive_temperature(temperature, x)
    return _score_of(sum_of_exponentials(_weights(x, top, t), axis), top, t)


@functools.partial(soft_maximum.defjvp, symbolic_zeros=True)
def _soft_maximum_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The derivative in x is the softmax p, and the derivative in a positive t is p's entropy."""
    (x, t), (dx, dt) = primals, tangents
    p, value = softmax(x, t, axis)
    tangent = None
    if not isinstance(dx, SymbolicZero):
        tangent = (p * dx).sum(axis, keepdims=True)
    if not isinstance(dt, SymbolicZero):
        entropy_of_p = -summed(p * jnp.log(jnp.where(p > 0, p, 1)), axis)
        from_t = entropy_of_p * per_row(jnp.where(t > 0, dt, 0), x)
        tangent = from_t if tangent is None else tangent + from_t
    assert tangent is not None
    return value, tangent


def through_weights(linear: Callable[[Array], Array], x: Array, temperature: Array) -> Array:
    """t · ln linear(exp(x / t)), for a linear map of the weights along axis 1.

    Each row is shifted by its maximum alone, so a result far below that underflows to -inf.
    """
    top, t = peak(x), _positive_temperature(temperature, x)
    return _score_of(linear(_weights(x, top, t)), top, t)


@jax.jit
def softmax_and_log(x: Array, temperature: Array) -> tuple[Array, Array]:
    """Probabilities ∝ exp(x / t) on axis 1, and their ln, which is finite where they underflow."""
    top, t, is_possible = peak(x), _positive_temperature(temperature, x), x > -jnp.inf
    exponents = _exponents(jnp.where(is_possible, x, top), top, t)
    # The derivative of a very low exponent may overflow, and must not reach the other states.
    weights = quick_exp(jnp.where(is_possible & (exponents > UNDERFLOW), exponents, -jnp.inf))
    mass = summed(weights)
    mass = jnp.where(mass > 0, mass, 1)
    return weights * (1 / mass), jnp.where(is_possible, exponents - jnp.log(mass), -jnp.inf)


def log_softmax(x: Array, temperature: Array) -> Array:
    """ln of the probabilities ∝ exp(x / t) on axis 1. It is finite even where they underflow."""
    return softmax_and_log(x, temperature)[1]


def entropy(log_p: Array) -> Array:
    """-Σ p ln p over axis 1, which is dropped. A state with p = 0 adds nothing."""
    return -summed(quick_exp(log_p) * finite(log_p))[:, 0]


class Semiring:
    """How values combine: by `times` within one labelling, and by `plus` across labellings.

    Code that uses only these operations computes sums in one semiring and maxima in another.
    `zero` is the value of a forbidden state, and `one` leaves a product unchanged. This base class
    has the operations for scores, which multiply by being added.
    """

    zero, one = -jnp.inf, 0.0

    def times(self, a: Array, b: Array) -> Array:
        return a + b

    def plus(self, *terms: Array) -> Array:
        """The semiring's sum of the arrays, element by element."""
        raise NotImplementedError

    def total(self, x: Array, axis: int) -> Array:
        """The semiring's sum along an axis, which is dropped. `axis` must be 1 or more."""
        raise NotImplementedError

    def over(self, a: Array, b: Array) -> Array:
        """a divided by b: the inverse of `times`, provided that b is not `zero`."""
        return a - finite(b)

    def through(self, vector: Array, matrix: Array) -> Array:
        """In each lane, a (states, lanes) vector times a (states, states, lanes) matrix."""
        return self.total(self.times(vector[:, None], matrix)[None], 1)[0]


class Probabilities(Semiring):
    """Sum-product on exponentiated scores. It is the fastest, but its values can underflow."""

    zero, one = 0.0, 1.0

    def times(self, a: Array, b: Array) -> Array:
        return a * b

    def plus(self, *terms: Array) -> Array:
        return functools.reduce(jnp.add, terms)

    def total(self, x: Array, axis: int) -> Array:
        return summed(x, axis).squeeze(axis)

    def over(self, a: Array, b: Array) -> Array:
        return a * (1 / b)

    def through(self, vector: Array, matrix: Array) -> Array:
        if matrix.shape[-1] > 1:
            return super().through(vector, matrix)
        # One matrix serves every lane, so this is an ordinary matrix product.
        return jnp.dot(matrix[..., 0].T, vector, precision="highest")


class MaxPlus(Semiring):
    """Max-product on scores, which is the limit at temperature 0. The sum is a maximum."""

    def plus(self, *terms: Array) -> Array:
        return functools.reduce(jnp.maximum, terms)

    def total(self, x: Array, axis: int) -> Array:
        return largest(x, axis).squeeze(axis)

    def through(self, vector: Array, matrix: Array) -> Array:
        if len(vector) <= MAX_STATES_IN_LANES:
            return super().through(vector, matrix)
        # With this many states, callers must pass a single lane.
        return (vector[:, None, 0] + matrix[..., 0]).max(0)[:, None]


@dataclass(frozen=True)
class LogDomain(Semiring):
    """Sum-product on scores, at any temperature t ≥ 0. The sum is t · logsumexp(x / t)."""

    temperature: Array  # (rows or 1,) or (rows or 1, lanes); operands have their rows on axis 0

    def plus(self, *terms: Array) -> Array:
        top = finite(lax.stop_gradient(functools.reduce(jnp.maximum, terms)))
        t = _positive_temperature(self.temperature, top)
        mass = functools.reduce(jnp.add, (_weights(x, top, t) for x in terms))
        return _score_of(mass, top, t)

    def total(self, x: Array, axis: int) -> Array:
        return soft_maximum(x, self.temperature, axis).squeeze(axis)


def shifted(ring: Semiring, x: Array, by: int) -> Array:
    """Shift x along axis 1, so that index k holds x[:, k - by], or `ring.zero` if out of range."""
    by = max(-x.shape[1], min(by, x.shape[1]))
    # Pad one end of axis 1, and crop the other by as much.
    changes = [(0, 0, 0), (by, -by, 0), *[(0, 0, 0)] * (x.ndim - 2)]
    return lax.pad(x, jnp.array(ring.zero, x.dtype), changes)
