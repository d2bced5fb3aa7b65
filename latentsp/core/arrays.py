"""Array operations that work in NumPy or in JAX, whichever their arguments are in.

Outside `jit`, JAX compiles every operation for each new shape, which takes far longer than doing a
small one in NumPy. So work on the host stays in NumPy. An index of -1 marks padding.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from latentsp.core.axes import HostOrDevice

T = TypeVar("T")

# Options for `x.at[indices]` when every index is known to be valid, which spares the checks.
IN_BOUNDS: dict = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
# Options for `x.at[indices]` that treat -1 as out of range, and not as the last row.
SKIP_PADDING: dict = {"mode": "drop", "wrap_negative_indices": False}


def is_concrete(*trees: object) -> bool:
    """Whether the values can be read, because no leaf is a tracer."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_outermost(*trees: object) -> bool:
    """Whether the trees are concrete, and the caller is not being traced by `jit` either."""
    # While a function is traced for compilation, even placing a constant gives a tracer.
    return is_concrete(trees, jax.device_put(np.int32(0)))


def namespace(*trees: object) -> ModuleType:
    """`jax.numpy` if any leaf is a JAX array or a tracer, and otherwise `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def constant(tree: T) -> T:
    """`lax.stop_gradient`, except that a tree of NumPy arrays stays in NumPy."""
    return jax.lax.stop_gradient(tree) if namespace(tree) is jnp else tree


def is_random_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(tree: T) -> T:
    """Convert every leaf but random keys to NumPy. A tree that holds a tracer is left alone."""
    if not is_concrete(tree):
        return tree
    return jax.tree.map(lambda leaf: leaf if is_random_key(leaf) else np.asarray(leaf), tree)


def as_array(value: object, dtype: DTypeLike | None = None) -> HostOrDevice:
    """Convert to an array without compiling anything: in NumPy, unless the value is traced.

    A JAX array that needs no conversion stays on its device. `dtype` is read as JAX would read it,
    so that `float` means float32 unless 64-bit types are enabled.
    """
    dtype = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    if not is_concrete(value):
        return jnp.asarray(value, dtype)
    if isinstance(value, jax.Array) and (dtype is None or dtype == value.dtype):
        return value
    with np.errstate(over="ignore"):  # a score too large for float32 quietly becomes infinite
        return np.asarray(value, dtype)


def full(shape: int | Sequence[int], value: float, dtype: DTypeLike = float) -> HostOrDevice:
    """`np.full` in the type that JAX would use: 32 bits, unless 64-bit types are enabled."""
    return np.full(shape, value, jax.dtypes.canonicalize_dtype(dtype))


def per_row(values: HostOrDevice, like: HostOrDevice) -> HostOrDevice:
    """Insert axes of size 1 after the first, so that `values` broadcasts against `like`."""
    return values.reshape(values.shape[:1] + (1,) * (like.ndim - values.ndim) + values.shape[1:])


def resize(x: HostOrDevice, shape: Sequence[int], fill: float = 0) -> HostOrDevice:
    """Crop the leading axes to `shape`, or pad them at the end with `fill`."""
    shape = (*shape, *x.shape[len(shape) :])
    if x.shape == shape:
        return x
    if isinstance(x, jax.Array):
        # `lax.pad` crops where the amount of padding is negative.
        changes = [(0, new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
        return jax.lax.pad(x, np.asarray(fill, x.dtype), changes)
    resized = np.full(shape, fill, x.dtype)
    common = tuple(slice(min(new, old)) for new, old in zip(shape, x.shape, strict=True))
    resized[common] = x[common]
    return resized


def at_step(tree: T, step: Array) -> T:
    """`leaf[step]` for every leaf, where `step` is a traced index that is not negative."""
    return jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, step, 0, False, allow_negative_indices=False),
        tree,
    )


def rows_at(x: Array, rows: Array) -> Array:
    """`x[rows]`, where -1 reads row 0. This is quicker than `take` if padding may hold anything."""
    return jnp.asarray(x).at[rows].get(mode="clip", wrap_negative_indices=False)


def at_slots(x: Array, rows: Array, positions: Array) -> Array:
    """`x[rows, positions]` for x of shape (factors or 1, positions, ...).

    If x has one row, all factors read that row. A row of -1 is padding, and reads any valid value.
    """
    flat = positions if len(x) == 1 else rows * x.shape[1] + positions
    return rows_at(x.reshape(len(x) * x.shape[1], *x.shape[2:]), flat)


def take(x: HostOrDevice, rows: HostOrDevice, fill: float = 0) -> HostOrDevice:
    """`x[rows]`, with `fill` where a row is -1."""
    xp = namespace(x, rows)
    if not len(x):
        return xp.full(rows.shape + x.shape[1:], fill, x.dtype)
    if xp is jnp:
        return jnp.asarray(x).at[rows].get(fill_value=fill, **SKIP_PADDING)
    return resize(x, [len(x) + 1], fill)[rows]  # NumPy's index -1 reads the extra row


def add_at(x: HostOrDevice, rows: HostOrDevice, values: HostOrDevice) -> HostOrDevice:
    """`x` with `values` added at `rows`, except where a row is -1."""
    if namespace(x, rows, values) is jnp:
        return jnp.asarray(x).at[rows].add(values, **SKIP_PADDING)
    total = resize(x, [len(x) + 1])  # a copy, with an extra row that the index -1 writes to
    np.add.at(total, rows, values)
    return total[:-1]


def set_at(x: HostOrDevice, rows: HostOrDevice, values: HostOrDevice) -> HostOrDevice:
    """`x` with `values` at `rows`, except where a row is -1."""
    if namespace(x, rows, values) is jnp:
        return jnp.asarray(x).at[rows].set(values, **SKIP_PADDING)
    changed = resize(x, [len(x) + 1])  # a copy, with an extra row that the index -1 writes to
    changed[rows] = values
    return changed[:-1]
