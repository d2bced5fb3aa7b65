"""Reductions, exp and log, in the forms that XLA compiles well when axes are short.

On a CPU, `jnp.sum` and `jnp.max` go to a library that is five to twenty times slower on such axes
than a plain loop, and `jnp.exp` and `jnp.log` often fail to vectorise. All of these are accurate to
rounding.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial

MAX_UNROLLED = 32
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
# ln(1 + f) / f for √½ ≤ 1 + f < √2, highest power first
_LOG_SERIES = (
    Chebyshev.interpolate(lambda f: np.log1p(f) / f, 8, [0.5**0.5 - 1, 2**0.5 - 1])
    .convert(kind=Polynomial)
    .coef[::-1]
    .tolist()
)


def _reduce(x: Array, axis: int, plain: Callable, disguised: Callable, identity: float) -> Array:
    """Reduce by slices if a later axis can be vectorised, and otherwise by an unrecognised loop."""
    if 0 < x.shape[axis] <= MAX_UNROLLED and math.prod(x.shape[axis + 1 :]) > 1:
        return functools.reduce(plain, (lax.index_in_dim(x, i, axis) for i in range(x.shape[axis])))
    return jnp.expand_dims(lax.reduce(x, jnp.array(identity, x.dtype), disguised, (axis,)), axis)


def largest(x: Array, axis: int = 1) -> Array:
    """The maximum over an axis, which is kept. It is a constant to differentiation."""
    x = lax.stop_gradient(x)
    return _reduce(x, axis, jnp.maximum, lambda a, b: lax.select(a > b, a, b), -math.inf)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def summed(x: Array, axis: int = 1) -> Array:
    """The sum over a short axis, which is kept."""
    return _reduce(x, axis, jnp.add, lambda a, b: lax.select(b == 0, a, a + b), 0)


summed.defjvp(lambda axis, x, dx: (summed(x[0], axis), dx[0].sum(axis, keepdims=True)))


@jax.custom_jvp
def positive_log(x: Array) -> Array:
    """log of positive, normal numbers."""
    if x.dtype != jnp.float32:
        return jnp.log(x)
    root_half = 0x3F3504F3  # write x = (1 + f) · 2^e with √½ ≤ 1 + f < √2
    bits = lax.bitcast_convert_type(x, jnp.int32) - root_half
    f = lax.bitcast_convert_type((bits & 0x7FFFFF) + root_half, jnp.float32) - 1
    series = functools.reduce(lambda total, c: total * f + c, _LOG_SERIES)
    return (bits >> 23).astype(jnp.float32) * math.log(2) + f * series


@jax.custom_jvp
def negative_exp(x: Array) -> Array:
    """exp of numbers from -inf to about 0."""
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    # Adding 1.5 · 2²³ rounds to an integer n, and leaves n in the low bits: exp x = 2ⁿ exp r.
    safe = jnp.maximum(x, -86)
    n = lax.bitcast_convert_type(safe * (1 / math.log(2)) + 1.5 * 2**23, jnp.int32) - 0x4B400000
    r = safe - n.astype(jnp.float32) * _LN2_HIGH - n.astype(jnp.float32) * _LN2_LOW
    power = jnp.where(x < -86, 0, lax.bitcast_convert_type((n + 127) << 23, jnp.float32))
    # A Padé approximant. Ending on a division also stops XLA from recomputing it for each reader.
    even, odd = 1 + r * r * (1 / 10), r * (1 / 2 + r * r * (1 / 120))
    return power * (even + odd) / (even - odd)


positive_log.defjvps(lambda tangent, _, x: tangent / x)
negative_exp.defjvps(lambda tangent, result, _: tangent * result)
