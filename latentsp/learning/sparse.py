"""SciPy sparse features, in a form that can be stacked, padded and jitted."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from latentsp.inference.elementary import MAX_UNROLLED
from latentsp.pytree import pytree, static


@pytree
class SparseRows:
    """What a model sees in place of a sparse matrix. It supports `rows @ weights`."""

    columns: Any  # (rows, width), padded with column 0
    values: Any  # (rows, width), padded with 0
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


def _scaled_rows(columns: Array, values: Array, weights: Array) -> Array:
    rows = weights.at[columns].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return rows * jnp.expand_dims(values, tuple(range(values.ndim, rows.ndim)))


@jax.custom_jvp
def _product(columns: Array, values: Array, weights: Array) -> Array:
    """Entry by entry, which XLA fuses into one pass that never stores the gathered rows."""
    if columns.shape[1] > MAX_UNROLLED:
        return _scaled_rows(columns, values, weights).sum(1)
    entries = zip(columns.T, values.T, strict=True)
    return functools.reduce(jnp.add, (_scaled_rows(*entry, weights) for entry in entries))


# All entries at once, so that the gradient is one scatter.
_product.defjvps(
    None,
    lambda tangent, _, columns, values, weights: _scaled_rows(columns, tangent, weights).sum(1),
    lambda tangent, _, columns, values, weights: _scaled_rows(columns, values, tangent).sum(1),
)


def row_width(matrix: Any) -> int:
    return int(np.diff(matrix.indptr).max(initial=1))


def sparse_rows(matrix: sparse.csr_array, width: int) -> SparseRows:
    used = np.arange(width) < np.diff(matrix.indptr)[:, None]
    columns, values = np.zeros(used.shape, np.int32), np.zeros(used.shape, np.float32)
    columns[used], values[used] = matrix.indices, matrix.data
    return SparseRows(columns, values, matrix.shape[1])
