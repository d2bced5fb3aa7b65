"""Inputs with one row for each example, checked as scikit-learn checks them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils import assert_all_finite, check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets


def table_rows(X: Any) -> list:
    """Each example as a matrix, or a list of dicts, with one row."""
    if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
        return [[row] for row in X]
    table = check_array(X, accept_sparse="csr", dtype=np.float32)
    return [table[i : i + 1] for i in range(table.shape[0])]


def table_targets(y: Any) -> Any:
    """One label for each example. Arrays of numbers must look like classes."""
    if isinstance(y, list | tuple):
        return y
    y = column_or_1d(np.asarray(y), warn=True)
    if y.dtype != object:
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
    return y
