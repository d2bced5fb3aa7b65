"""Floating-point arithmetic that is quicker, or more accurate, than the plain JAX operation.

Quicker: reductions over short axes, such as a variable's states, and exp and log. On a CPU,
`jnp.sum` and `jnp.max` go to a library that is five to twenty times slower on such axes than a
plain loop, and `jnp.exp` and `jnp.log` often fail to vectorise. Other platforms get JAX's versions.
The replacements are accurate to rounding, and are jitted so that each is traced once for a shape.

More accurate: sums of very many terms, or of huge terms beside ordinary ones. These split each term
into coarse parts, which add up exactly, and a small remainder.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial

from latentsp.core.arrays import constant, namespace
from latentsp.core.axes import HostOrDevice, Scalar

# A reduction over an axis up to this long is unrolled into elementwise operations on its slices.
# Unrolled code runs faster and takes longer to compile.
MAX_UNROLLED = 4
# The same limit in `sum_of_exponentials` and `over_first`, which unroll longer axes.
MAX_SLICES = 64
# A running sum of up to this many terms is accurate enough without `split_for_long_sum`.
MAX_PLAIN_TERMS = 256
# The size from which an array counts as large. XLA spreads `_exp_by_ratio` over threads, unlike its
# built-in exp, and on a smaller array waking the threads costs more than it saves.
MIN_SIZE_FOR_THREADS = 2**15
# The bits after the point in the middle part of `split_for_long_sum`. More bits leave a smaller
# remainder, but fewer terms can then be added exactly.
FRACTION_BITS = 11

_f32 = np.float32
_MANTISSA_BITS = np.int32(23)  # a float32 keeps its exponent above this many bits
_EXPONENT_BIAS = 127  # a float32 stores its exponent plus this
_LEAST_EXP_ARGUMENT = -86  # a little below this, exp is no longer a normal float32
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# The coefficients, highest power first, of a polynomial for ln(1 + f) / f on √½ ≤ 1 + f < √2.
_LOG_SERIES = (
    Chebyshev.interpolate(lambda f: np.log1p(f) / f, 8, [0.5**0.5 - 1, 2**0.5 - 1])
    .convert(kind=Polynomial)
    .coef[::-1]
    .astype(np.float32)
)


def epsilon(like: Array) -> float:
    """The relative spacing of floats of this array's type."""
    return float(np.finfo(like.dtype).eps)


def _by_slices(x: Array, axis: int, operation: Callable) -> Array:
    """Reduce an axis, which is kept, by applying `operation` to its slices one after another."""
    return functools.reduce(operation, (lax.index_in_dim(x, i, axis) for i in range(x.shape[axis])))


def _reduce(x: Array, axis: int, plain: Callable, on_cpu: Callable, identity: float) -> Array:
    """Reduce an axis, which is kept, by the binary operation `plain`.

    `on_cpu` is the same operation written so that XLA does not recognise it. XLA then emits a
    simple loop, and does not call the library that is slow on short axes.
    """
    if 0 < x.shape[axis] <= MAX_UNROLLED:
        return _by_slices(x, axis, plain)

    def by(operation: Callable) -> Callable[[Array], Array]:
        return lambda x: lax.reduce(x, np.array(identity, x.dtype), operation, (axis,))

    return lax.expand_dims(lax.platform_dependent(x, cpu=by(on_cpu), default=by(plain)), [axis])


@functools.partial(jax.jit, static_argnums=1)
def largest(x: Array, axis: int = 1) -> Array:
    """The maximum over a short axis, which is kept. No gradient flows through the result."""
    x = lax.stop_gradient(x)
    return _reduce(x, axis, lax.max, lambda a, b: lax.select(a > b, a, b), -math.inf)


@functools.partial(jax.jit, static_argnums=1)
def _summed(x: Array, axis: int) -> Array:
    return _reduce(x, axis, lax.add, lambda a, b: lax.select(b == 0, a, a + b), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def summed(x: Array, axis: int = 1) -> Array:
    """The sum over a short axis, which is kept."""
    return _summed(x, axis)


@summed.defjvp
def _summed_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The derivative of an ordinary sum, in place of that of the disguised addition on a CPU."""
    (x,), (dx,) = primals, tangents
    return summed(x, axis), dx.sum(axis, keepdims=True)


def sum_of_exponentials(weights: Array, axis: int) -> Array:
    """`summed`, for `weights` that come straight from an exp and are used for nothing else.

    XLA would compute such an exp inside the reduction, one number at a time, which is five times
    slower. Summing slice by slice makes XLA compute the exp first. That takes longer to compile, so
    it is done only for large arrays.
    """
    is_short = weights.shape[axis] <= MAX_SLICES and axis < weights.ndim - 1
    if not is_short or weights.size < MIN_SIZE_FOR_THREADS:
        return summed(weights, axis)
    return _by_slices(weights, axis, lax.add)


def over_first(operation: Callable, x: Array) -> Array:
    """Reduce and drop a short first axis by `lax.add` or `lax.max`, in one pass over long rows."""
    if len(x) > MAX_SLICES:
        return (summed(x, 0) if operation is lax.add else largest(x, 0))[0]
    return functools.reduce(operation, jnp.unstack(x))


def _coarse_part(x: HostOrDevice, size: HostOrDevice) -> HostOrDevice:
    """Round x so coarsely that any sum of the results up to `size` in magnitude is exact.

    Adding a large number and subtracting it again rounds away the low bits (Rump, Ogita and Oishi,
    2008). The result has no gradient, and is 0 where x or the size is infinite.
    """
    x, large = constant((x, 2 * size))
    return namespace(x, large).where(abs(x) + large < np.inf, (x + large) - large, 0)


@jax.custom_jvp
def _sum_in_two_parts(x: Array) -> Scalar:
    """Sum a vector's coarse parts, which is exact, apart from its small remainders."""
    coarse = _coarse_part(x, abs(x).sum())
    return jnp.stack([coarse, x - coarse]).sum(1).sum()


_sum_in_two_parts.defjvps(lambda tangent, _, __: tangent.sum())


def accurate_sum(x: HostOrDevice) -> Scalar:
    """The sum of a long vector, with about the rounding error of a single addition."""
    return _sum_in_two_parts(x) if isinstance(x, Array) else x.sum(dtype=float).astype(x.dtype)


def in_three_parts(x: HostOrDevice, size: HostOrDevice, count: HostOrDevice) -> HostOrDevice:
    """Split x into a coarse part, a fine part and a remainder, stacked on a new first axis.

    The caller will add up `count` of the numbers, whose magnitudes total `size`. The coarse parts
    then add up exactly, and so do the fine parts. Those two take all the bits of a huge number, so
    it cannot round away the ordinary numbers in the remainder. Only the remainder has a gradient.
    """
    coarse = _coarse_part(x, size)
    # Each x - coarse is at most 2 · epsilon · size in magnitude, and there are `count` of them.
    fine = _coarse_part(x - coarse, 2 * epsilon(x) * count * size)
    return namespace(x, size).stack([coarse, fine, x - coarse - fine])


def sum_in_three_parts(x: HostOrDevice) -> HostOrDevice:
    """Three numbers that add up to the sum of a vector, even if huge terms in it cancel."""
    return in_three_parts(x, abs(x).sum(), len(x)).sum(1)


def cancelling_sum(x: HostOrDevice) -> Scalar:
    """The sum of a vector, accurate even if huge terms cancel and leave only ordinary ones."""
    coarse, fine, rest = sum_in_three_parts(x)
    return (coarse + fine) + rest


def two_sum(a: HostOrDevice, b: HostOrDevice) -> tuple[HostOrDevice, HostOrDevice]:
    """The rounded a + b, and its exact rounding error, by Knuth's TwoSum.

    The error has no gradient, and is 0 where the sum is infinite.
    """
    total = a + b
    a, b, rounded = constant((a, b, total))
    b_as_added = rounded - a
    a_as_added = rounded - b_as_added
    error = (a - a_as_added) + (b - b_as_added)
    return total, namespace(total).where(abs(error) < np.inf, error, 0)


def truncated(x: Array, bits: int) -> Array:
    """Round towards 0, keeping this many bits of the mantissa after its leading one."""
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    mask = np.array(-(2 ** (np.finfo(x.dtype).nmant - bits)), integer)  # ones, then low zeros
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, integer) & mask, x.dtype)


def split_for_long_sum(x: Array) -> Array:
    """Split (rows, ...) scores into (rows, 3, ...) parts, for a running sum of very many terms.

    A plain running sum grows until each addition rounds. The parts are the nearest whole number,
    the next `FRACTION_BITS` bits, and the remainder. The first two add up exactly, and the sum of
    the remainders stays small. `join_long_sum` turns a sum of such parts back into scores.
    """
    whole = jnp.round(lax.stop_gradient(x))
    rest = jnp.where(whole > -jnp.inf, x - whole, 0)
    fine = jnp.round(lax.stop_gradient(rest) * 2**FRACTION_BITS) / 2**FRACTION_BITS
    return jnp.stack([whole, fine, rest - fine], 1)


def join_long_sum(parts: Array, axis: int = 1) -> tuple[Array, Array]:
    """Join a sum of `split_for_long_sum`: scores that peak at 0, and the amount taken off.

    `axis` holds the three parts, and the next axis holds the states, over which the maximum is
    taken. It is subtracted from the whole numbers first, so that they do not round the fractions.
    """
    whole, *rest = jnp.moveaxis(parts, axis, 0)
    top = largest(sum(rest, whole), axis)
    top = jnp.where(top > -jnp.inf, top, 0)
    return sum(rest, whole - top), top


# The next two functions call `lax` directly, which traces several times faster than operators do.
def _log_by_series(x: Array, halvings: int) -> Array:
    """ln(x / 2^halvings) in float32, from operations that XLA vectorises.

    Write x = (1 + f) · 2^e with √½ ≤ 1 + f < √2. Then ln x = e ln 2 + ln(1 + f), and a polynomial
    gives the last term.
    """
    # Subtracting the bits of √½ leaves e in the exponent's place, and 1 + f follows from the rest.
    bits_of_root_half, mantissa_mask = np.int32(0x3F3504F3), np.int32(0x7FFFFF)
    bits = lax.sub(lax.bitcast_convert_type(x, np.int32), bits_of_root_half)
    mantissa = lax.add(lax.bitwise_and(bits, mantissa_mask), bits_of_root_half)
    f = lax.sub(lax.bitcast_convert_type(mantissa, np.float32), _f32(1))
    series: HostOrDevice = _LOG_SERIES[0]
    for coefficient in _LOG_SERIES[1:]:  # Horner's rule
        series = lax.add(lax.mul(series, f), coefficient)
    e = lax.sub(lax.shift_right_arithmetic(bits, _MANTISSA_BITS), np.int32(halvings))
    return lax.add(lax.mul(e.astype(np.float32), _f32(math.log(2))), lax.mul(f, series))


def _exp_by_ratio(x: Array, doublings: int, floor: float | None) -> Array:
    """2^doublings · exp(x) in float32, from operations that XLA vectorises.

    Write x = n ln 2 + r with a whole number n. Then exp x = 2ⁿ exp r, where 2ⁿ is built from its
    bits, and exp r is a ratio of polynomials. With a `floor`, a lower finite x is raised to it and
    only -inf gives 0. Without one, any x whose exp would underflow gives 0.
    """
    is_zero = lax.lt(x, _f32(_LEAST_EXP_ARGUMENT)) if floor is None else lax.eq(x, _f32(-np.inf))
    x = lax.max(x, _f32(floor or _LEAST_EXP_ARGUMENT))
    # Floats near 1.5 · 2²³ are 1 apart, so adding it rounds x / ln 2 and leaves n in the low bits.
    rounder, bits_of_rounder = _f32(1.5 * 2**23), np.int32(0x4B400000)
    rounded = lax.add(lax.mul(x, _f32(1 / math.log(2))), rounder)
    n = lax.sub(lax.bitcast_convert_type(rounded, np.int32), bits_of_rounder)
    whole = lax.convert_element_type(n, np.float32)
    r = lax.sub(lax.sub(x, lax.mul(whole, _f32(_LN2_HIGH))), lax.mul(whole, _f32(_LN2_LOW)))
    # The float whose exponent is n + doublings and whose mantissa is 0 is that power of two.
    bits = lax.shift_left(lax.add(n, np.int32(_EXPONENT_BIAS + doublings)), _MANTISSA_BITS)
    power = lax.select(is_zero, lax.full_like(x, 0), lax.bitcast_convert_type(bits, np.float32))
    # The Padé approximant exp r ≈ (even + odd) / (even - odd). Ending on a division also stops XLA
    # from recomputing the result for each operation that reads it.
    square = lax.mul(r, r)
    even = lax.add(lax.mul(square, _f32(1 / 10)), _f32(1))
    odd = lax.mul(r, lax.add(lax.mul(square, _f32(1 / 120)), _f32(1 / 2)))
    return lax.div(lax.mul(power, lax.add(even, odd)), lax.sub(even, odd))


@functools.partial(jax.jit, static_argnums=1)
def positive_log(x: Array, halvings: int = 0) -> Array:
    """ln(x / 2^halvings), for x that is positive and not subnormal. Do not differentiate it."""

    def plain(x: Array) -> Array:
        return jnp.log(x) - halvings * math.log(2)

    if x.dtype != jnp.float32:
        return plain(x)
    return lax.platform_dependent(x, cpu=lambda x: _log_by_series(x, halvings), default=plain)


@functools.partial(jax.jit, static_argnums=(1, 2))
def scaled_exp(x: Array, doublings: int, floor: float | None) -> Array:
    """2^doublings · exp(x), for results that do not overflow. Do not differentiate it.

    If there is a `floor`, any lower finite x counts as the floor, so that only -inf gives 0.
    """

    def plain(x: Array) -> Array:
        x = x if floor is None else jnp.where(x > -jnp.inf, jnp.maximum(x, floor), x)
        return jnp.exp(x) * 2.0**doublings

    has_long_rows = math.prod(x.shape[1:]) > MAX_UNROLLED
    is_builtin_quicker = has_long_rows and x.size < MIN_SIZE_FOR_THREADS
    if x.dtype != jnp.float32 or is_builtin_quicker:
        return plain(x)
    return lax.platform_dependent(
        x, cpu=lambda x: _exp_by_ratio(x, doublings, floor), default=plain
    )


@jax.custom_jvp
def quick_exp(x: Array) -> Array:
    """A differentiable exp(x) that is quick on a CPU, for results that do not overflow."""
    return scaled_exp(x, 0, None)


quick_exp.defjvps(lambda tangent, result, _: tangent * result)
