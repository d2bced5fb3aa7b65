"""Inputs with one row for each example, checked as scikit-learn checks them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from latentsp.core.containers import by_position
from latentsp.estimators.features import as_numbers
from latentsp.estimators.labels import as_list


@dataclass(frozen=True)
class Table:
    given: Any  # for its column names
    rows: Any  # a matrix, or a list of dicts

    @classmethod
    def of(cls, X: Any) -> "Table":
        X = X if hasattr(X, "columns") or getattr(X, "ndim", 1) > 1 else by_position(X)
        if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
            return cls(X, X)
        if isinstance(X, list | tuple) and X and sparse.issparse(X[0]):
            X = sparse.vstack([row.reshape(1, -1) for row in X])
        # NaN is refused later: a frame with the wrong columns is the likelier cause.
        return cls(X, as_numbers(X, "X", ensure_all_finite=False))

    def __len__(self) -> int:
        return len(self.rows) if isinstance(self.rows, list | tuple) else self.rows.shape[0]


def table_targets(y: Any) -> list:
    """One label for each example. Arrays of numbers must look like classes."""
    if not isinstance(y := by_position(y), list | tuple | np.ma.MaskedArray | Mapping | set):
        y = column_or_1d(np.asarray(y), warn=True)
        if y.dtype.kind == "f":
            check_classification_targets(y[np.isfinite(y)])
    return as_list(y)
