"""Bound the memory of a function by giving it a slice of its rows, or of its batch, at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from latentsp.core import loops
from latentsp.core.axes import PyTree

# The size of one slice of the largest argument. The function's temporaries are a few times that.
MAX_SLICE_ENTRIES = 2**20
# The total size of the working arrays of the examples that `vmap_in_slices` computes together.
MAX_BATCH_ENTRIES = 2**22

OfTwoTrees = Callable[[PyTree, PyTree], PyTree]


def map_in_slices(function: Callable, *trees: PyTree) -> PyTree:
    """`function(*trees)`, computed on one slice of the first axis at a time if the arrays are big.

    Each row of the result must depend only on the same row of the arguments. An argument with one
    row is given whole to every slice.
    """
    leaves = jax.tree.leaves(trees)
    rows, entries = max(map(len, leaves)), max(leaf.size for leaf in leaves)
    if entries <= 2 * MAX_SLICE_ENTRIES:
        return function(*trees)
    slice_rows = max(1, rows * MAX_SLICE_ENTRIES // entries)

    def compute_slice(start: Array) -> PyTree:
        def cut(x: Array) -> Array:
            return x if len(x) == 1 else lax.dynamic_slice_in_dim(x, start, slice_rows)

        return function(*jax.tree.map(cut, trees))

    def write_slice(result: PyTree, start: Array) -> tuple[PyTree, None]:
        def put(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, start, 0)

        return jax.tree.map(put, result, compute_slice(start)), None

    # All slices must have one size, so the last is moved back to overlap the one before it.
    starts = np.minimum(np.arange(0, rows, slice_rows, dtype=np.int32), rows - slice_rows)
    shapes = jax.eval_shape(compute_slice, starts[0])
    # The result's first contents are all overwritten. Taking them from the last argument stops XLA
    # from allocating the result long before it is needed.
    filling = lax.stop_gradient(leaves[-1].ravel()[0])
    empty = jax.tree.map(lambda x: jnp.full((rows, *x.shape[1:]), filling, x.dtype), shapes)
    return loops.scan(write_slice, empty, jnp.asarray(starts))[0]


def vmap_in_slices(function: OfTwoTrees, entries: int) -> OfTwoTrees:
    """Wrap `function(first, second)` so that `vmap` runs a large batch one slice after another.

    `entries` is the size of the working arrays that the function needs for each value of `first`.
    Batching only `second` is taken to need no more memory. Like any `custom_vmap`, the wrapper has
    no reverse-mode derivative.
    """
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, batched: list, *arguments: PyTree) -> tuple[PyTree, PyTree]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        mapped = jax.vmap(function, axes)
        per_example = entries if any(jax.tree.leaves(batched[0])) else 0
        num_slices = min(size, -(-size * per_example // MAX_BATCH_ENTRIES))  # rounded up
        # Either way `mapped` is wrapped in turn, so that an outer `vmap` is sliced too.
        if num_slices <= 1:
            result = vmap_in_slices(mapped, max(size * per_example, entries))(*arguments)
        else:
            # List the examples of each slice. The last example is repeated to fill the last slice.
            slice_size = -(-size // num_slices)
            padded = -(-size // slice_size) * slice_size
            slices = jnp.minimum(jnp.arange(padded), size - 1).reshape(-1, slice_size)

            def compute_slice(examples: Array) -> PyTree:
                def choose(x: Array, is_batched: bool) -> Array:
                    return x[examples] if is_batched else x

                chosen = jax.tree.map(choose, arguments, tuple(batched))
                return vmap_in_slices(mapped, slice_size * per_example)(*chosen)

            stacked = lax.map(compute_slice, slices)
            result = jax.tree.map(lambda x: x.reshape(padded, *x.shape[2:])[:size], stacked)
        return result, jax.tree.map(lambda _: True, result)  # every result has a batch axis

    return wrapped
