"""SciPy sparse features, in a form that can be stacked, padded and jitted."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from latentsp.inference.elementary import summed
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
        rows = (
            jnp.asarray(weights)
            .at[self.columns]
            .get(mode="promise_in_bounds", wrap_negative_indices=False)
        )
        products = rows * jnp.expand_dims(self.values, tuple(range(2, rows.ndim)))
        return summed(products)[:, 0]


def row_width(matrix: Any) -> int:
    return int(np.diff(matrix.indptr).max(initial=1))


def sparse_rows(matrix: sparse.csr_array, width: int) -> SparseRows:
    used = np.arange(width) < np.diff(matrix.indptr)[:, None]
    columns, values = np.zeros(used.shape, np.int32), np.zeros(used.shape, np.float32)
    columns[used], values[used] = matrix.indices, matrix.data
    return SparseRows(columns, values, matrix.shape[1])
