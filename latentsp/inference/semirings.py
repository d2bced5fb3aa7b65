"""The three arithmetics of a message, and numerics that keep -inf harmless.

Arrays here are (rows, *states, *lanes): see `batching` for the optional last axis.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.inference.elementary import largest, negative_exp, summed

# Temperature 0 is computed as this one: a maximum whose gradient is shared evenly among ties.
NEARLY_ZERO = 1e-18
UNDERFLOW = -800.0  # its exponential is exactly 0 in float64 too


def finite(x: Array) -> Array:
    """`x` with -inf replaced by 0, for use where it is masked or has probability 0."""
    return jnp.where(x == -jnp.inf, 0, x)


def peak(x: Array, axis: int = 1) -> Array:
    """The maximum as a constant to normalise by: 0 if everything is forbidden."""
    return finite(largest(x, axis))


def per_row(values: Array, like: Array) -> Array:
    """Give (rows, *lanes) the state axes of `like`."""
    return jnp.expand_dims(values, tuple(range(1, 1 + like.ndim - values.ndim)))


def _usable(temperature: Array, like: Array) -> Array:
    return per_row(jnp.where(temperature > 0, temperature, NEARLY_ZERO), like)


def _weights(x: Array, top: Array, t: Array) -> Array:
    """exp((x - top) / t), whose derivative in t is finite at x = -inf."""
    # XLA may round x differently here than in `top`. A tiny t must not blow that difference up.
    rounding = 4 * jnp.finfo(x.dtype).eps * (abs(top) + 1)
    floor = UNDERFLOW * t - 2 * rounding
    gap = jnp.where(x - top > floor, x - top, floor)
    is_tie = gap > jnp.where(t < rounding / 16, -rounding, 0)
    return negative_exp((gap - lax.stop_gradient(jnp.where(is_tie, gap, 0))) * (1 / t))


def _score_of(mass: Array, top: Array, t: Array) -> Array:
    return jnp.where(mass == 0, -jnp.inf, top + t * jnp.log(jnp.where(mass == 0, 1, mass)))


@functools.partial(jax.jit, static_argnums=2)  # traced once for each shape
def soft_maximum(x: Array, temperature: Array, axis: int = 1) -> Array:
    """t · logsumexp(x / t) for t ≥ 0, keeping the axis, with finite gradients throughout."""
    top, t = peak(x, axis), _usable(temperature, x)
    return _score_of(summed(_weights(x, top, t), axis), top, t)


def through_weights(linear: Callable[[Array], Array], x: Array, temperature: Array) -> Array:
    """t · log linear(exp(x / t)), with one shift for all states, so small results underflow."""
    top, t = peak(x), _usable(temperature, x)
    return _score_of(linear(_weights(x, top, t)), top, t)


def softmax(x: Array, temperature: Array) -> Array:
    """Probabilities ∝ exp(x / t) over axis 1; all 0 if everything is forbidden."""
    weights = _weights(x, peak(x), _usable(temperature, x))
    mass = summed(weights)
    return weights * (1 / jnp.where(mass > 0, mass, 1))


def entropy(p: Array) -> Array:
    return -summed(p * jnp.log(jnp.where(p > 0, p, 1)))[:, 0]


class Probabilities:
    """Sum-product on exponentiated scores: fastest, but of limited range."""

    zero, one = 0.0, 1.0
    times = staticmethod(jnp.multiply)

    def total(self, x: Array, axis: int) -> Array:
        return summed(x, axis).squeeze(axis)

    def plus(self, *terms: Array) -> Array:
        return functools.reduce(jnp.add, terms)


class MaxPlus:
    """Max-product on scores: temperature 0."""

    zero, one = -jnp.inf, 0.0
    times = staticmethod(jnp.add)

    def total(self, x: Array, axis: int) -> Array:
        return largest(x, axis).squeeze(axis)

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
        top = finite(lax.stop_gradient(functools.reduce(jnp.maximum, terms)))
        t = _usable(self.temperature, top)
        return _score_of(functools.reduce(jnp.add, (_weights(x, top, t) for x in terms)), top, t)


Semiring = Probabilities | MaxPlus | LogDomain
