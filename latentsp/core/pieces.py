"""Bound the memory of a function that treats each row of its arrays alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.core import loops

MAX_PIECE_ENTRIES = 2**20  # of the largest array; the function's temporaries are a few times that


def in_pieces(function: Callable, *trees: Any) -> Any:
    """`function(*trees)`, a piece of the rows at a time. An array with one row stands for all."""
    leaves = jax.tree.leaves(trees)
    rows, entries = max(map(len, leaves)), max(leaf.size for leaf in leaves)
    if entries <= 2 * MAX_PIECE_ENTRIES:
        return function(*trees)
    size = max(1, rows * MAX_PIECE_ENTRIES // entries)

    def piece(start: Array) -> Any:
        def cut(x: Array) -> Array:
            return x if len(x) == 1 else lax.dynamic_slice_in_dim(x, start, size)

        return function(*jax.tree.map(cut, trees))

    def add_piece(whole: Any, start: Array) -> tuple[Any, None]:
        def put(x: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(x, part, start, 0)

        return jax.tree.map(put, whole, piece(start)), None

    starts = np.minimum(np.arange(0, rows, size, dtype=np.int32), rows - size)  # the last overlaps
    shapes = jax.eval_shape(piece, starts[0])
    # Any filling will do. One that depends on the last input is not allocated long before its use.
    filling = lax.stop_gradient(leaves[-1].ravel()[0])
    empty = jax.tree.map(lambda x: jnp.full((rows, *x.shape[1:]), filling, x.dtype), shapes)
    return loops.scan(add_piece, empty, jnp.asarray(starts))[0]
