"""SciPy sparse features, in a form that can be stacked, padded and jitted.

Every row stores the same number of (column, value) pairs, its *width*: this is the ELLPACK format.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from latentsp.core.arrays import IN_BOUNDS, per_row, take
from latentsp.core.axes import HostOrDevice
from latentsp.core.pytree import pytree, static

UNROLL = 5  # entries of a row per iteration of the product's loop; more take longer to compile


@pytree
class SparseRows:
    """What a model sees in place of a sparse matrix. It supports `rows @ weights`."""

    columns: HostOrDevice  # (rows, width), padded with column 0
    values: HostOrDevice  # (rows, width), padded with 0
    num_columns: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.columns.shape[-2], self.num_columns

    def __matmul__(self, weights: Array) -> Array:
        if len(weights) != self.num_columns:
            raise ValueError(
                f"sparse features have {self.num_columns} columns, but the weights have "
                f"{len(weights)} rows"
            )
        return _product(self.columns, self.values, jnp.asarray(weights))


def _entry_by_entry(columns: Array, values: Array, rows_at: Callable, unroll: int) -> Array:
    """For each sparse row, Σ value × `rows_at(column)`, where `rows_at` looks up rows of weights.

    The loop runs over the width. One gather would store a row of weights for every entry.
    """

    def term(place: Array) -> Array:
        column, value = (
            lax.dynamic_index_in_dim(x, place, 1, False, allow_negative_indices=False)
            for x in (columns, values)
        )
        rows = rows_at(column)
        return rows * per_row(value, rows)  # `per_row` adds axes to broadcast along each row

    places = jnp.arange(columns.shape[1])
    zeros = jnp.zeros_like(jax.eval_shape(term, places[0]))
    return lax.scan(lambda total, i: (total + term(i), None), zeros, places, unroll=unroll)[0]


@jax.custom_jvp
def _product(columns: Array, values: Array, weights: Array) -> Array:
    """The sparse rows times a dense array of weights."""
    # Even padding has a valid column, so the gather can skip its bounds checks.
    return _entry_by_entry(columns, values, lambda i: weights.at[i].get(**IN_BOUNDS), UNROLL)


def _along_values(tangent: Array, _: Array, columns: Array, __: Array, weights: Array) -> Array:
    """The product's derivative in the stored values, in which it is linear."""
    return _product(columns, tangent, weights)


def _along_weights(tangent: Array, _: Array, columns: Array, values: Array, __: Array) -> Array:
    """The product's derivative in the weights, which JAX transposes into the gradient's scatter.

    `take` reads zeros at column -1, so marking padding with it lets that scatter skip it. A loop
    that is not unrolled updates the gradient in place.
    """
    columns = jnp.where(values != 0, columns, -1)
    return _entry_by_entry(columns, values, lambda i: take(tangent, i), unroll=1)


_product.defjvps(None, _along_values, _along_weights)  # the integer columns have no derivative


def row_width(matrix: sparse.csr_array) -> int:
    """The most values that any row stores, and at least 1."""
    return int(np.diff(matrix.indptr).max(initial=1))


def sparse_rows(matrix: sparse.csr_array, width: int) -> SparseRows:
    """Pad the rows of a CSR matrix to `width` stored values each, as floats."""
    used = np.arange(width) < np.diff(matrix.indptr)[:, None]
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(matrix.dtype, np.float32))
    columns, values = np.zeros(used.shape, np.int32), np.zeros(used.shape, dtype)
    columns[used], values[used] = matrix.indices, matrix.data
    return SparseRows(columns, values, matrix.shape[1])
