"""The three arithmetics of a message, and numerics that keep -inf harmless.

Arrays here are (rows, *states, *lanes): see `batching` for the optional last axis.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

MAX_UNROLLED = 32
# Temperature 0 is computed as this one: a maximum whose gradient is shared evenly among ties.
NEARLY_ZERO = 1e-18
UNDERFLOW = -800.0  # its exponential is exactly 0 in float64 too

_REDUCTIONS: dict[Callable, Callable] = {jnp.add: jnp.sum, jnp.maximum: jnp.max}


def fold(op: Callable, x: Array, axis: int = 1) -> Array:
    """Sum or maximise over an axis, keeping it. XLA reduces short axes far slower than slices."""
    if x.shape[axis] > MAX_UNROLLED:
        return _REDUCTIONS[op](x, axis=axis, keepdims=True)
    return functools.reduce(op, (lax.index_in_dim(x, i, axis) for i in range(x.shape[axis])))


def finite(x: Array) -> Array:
    """`x` with -inf replaced by 0, for use where it is masked or has probability 0."""
    return jnp.where(x == -jnp.inf, 0, x)


def peak(x: Array, axis: int = 1) -> Array:
    """The maximum as a constant to normalise by: 0 if everything is forbidden."""
    return finite(fold(jnp.maximum, lax.stop_gradient(x), axis))


def per_row(values: Array, like: Array) -> Array:
    """Give (rows, *lanes) the state axes of `like`."""
    return jnp.expand_dims(values, tuple(range(1, 1 + like.ndim - values.ndim)))


def _weights(x: Array, temperature: Array, axis: int) -> tuple[Array, Array, Array]:
    """The peak, the temperature as used, and (x - peak) / temperature."""
    top = peak(x, axis)
    t = per_row(jnp.where(temperature > 0, temperature, NEARLY_ZERO), x)
    return top, t, jnp.where(x - top > UNDERFLOW * t, x - top, UNDERFLOW * t) * (1 / t)


def soft_maximum(x: Array, temperature: Array, axis: int = 1) -> Array:
    """t · logsumexp(x / t) for t ≥ 0, keeping the axis, with finite gradients throughout."""
    top, t, scaled = _weights(x, temperature, axis)
    mass = fold(jnp.add, jnp.exp(scaled), axis)
    return jnp.where(mass > 0, top + t * jnp.log(jnp.where(mass > 0, mass, 1)), -jnp.inf)


def softmax(x: Array, temperature: Array) -> Array:
    """Probabilities ∝ exp(x / t) over axis 1; all 0 if everything is forbidden."""
    weights = jnp.exp(_weights(x, temperature, 1)[2])
    mass = fold(jnp.add, weights)
    return weights * (1 / jnp.where(mass > 0, mass, 1))


def entropy(p: Array) -> Array:
    return -fold(jnp.add, p * jnp.log(jnp.where(p > 0, p, 1)))[:, 0]


@jax.custom_jvp
def positive_log(x: Array) -> Array:
    """The logarithm of positive, normal numbers. Skipping the special cases halves its cost."""
    if x.dtype != jnp.float32:
        return jnp.log(x)
    root_half = 0x3F3504F3  # write x = m · 2^e with √½ ≤ m < √2; then ln m = 2 artanh s
    bits = lax.bitcast_convert_type(x, jnp.int32) - root_half
    m = lax.bitcast_convert_type((bits & 0x7FFFFF) + root_half, jnp.float32)
    s = (m - 1) / (m + 1)
    z = s * s
    series = s * (2 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7))))
    return (bits >> 23).astype(jnp.float32) * 0.6931471805599453 + series


positive_log.defjvps(lambda tangent, _, x: tangent / x)


class Probabilities:
    """Sum-product on exponentiated scores: fastest, but of limited range."""

    zero, one = 0.0, 1.0
    times = staticmethod(jnp.multiply)

    def total(self, x: Array, axis: int) -> Array:
        return fold(jnp.add, x, axis).squeeze(axis)

    def plus(self, *terms: Array) -> Array:
        return functools.reduce(jnp.add, terms)


class MaxPlus:
    """Max-product on scores: temperature 0."""

    zero, one = -jnp.inf, 0.0
    times = staticmethod(jnp.add)

    def total(self, x: Array, axis: int) -> Array:
        return fold(jnp.maximum, x, axis).squeeze(axis)

    def plus(self, *terms: Array) -> Array:
        return functools.reduce(jnp.maximum, terms)


@dataclass(frozen=True)
class LogDomain:
    """Sum-product on scores, at any temperature from 0 up."""

    temperature: Array  # (rows or 1, *lanes)

    zero, one = -jnp.inf, 0.0
    times = staticmethod(jnp.add)

    def total(self, x: Array, axis: int) -> Array:
        return soft_maximum(x, self.temperature, axis).squeeze(axis)

    def plus(self, *terms: Array) -> Array:
        return self.total(jnp.stack(jnp.broadcast_arrays(*terms), 1), 1)


Semiring = Probabilities | MaxPlus | LogDomain
