"""Check X as users hold it, and keep its features consistent between `fit` and `predict`.

X is either a list of examples that each have several rows of features, or one table with a single
row for each example. `GivenRows` are rows as the user gave them: an array, a frame, a sparse matrix
or dicts. `FeatureRows` is one matrix of all the rows, with the row at which each example starts.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from latentsp.core.containers import by_position, common_columns, listed
from latentsp.estimators.features.rows import (
    FeatureRows,
    GivenRows,
    as_numbers,
    is_named,
    stack_rows,
)

ListedX = Any  # X once it is checked: a list with an item for each example, or a `FeatureTable`


@dataclass(frozen=True)
class FeatureTable:
    """An X that has one row for each example, as most of scikit-learn's estimators take it."""

    original: GivenRows  # X before conversion, which still has a frame's column names
    rows: GivenRows  # a float32 matrix, or a list of dicts

    @classmethod
    def of(cls, X: Any) -> "FeatureTable":
        """Check and convert X. `by_position` makes an iterator or a Series indexable from 0."""
        X = X if hasattr(X, "columns") or getattr(X, "ndim", 1) > 1 else by_position(X)
        if isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
            return cls(X, X)
        if isinstance(X, list | tuple) and X and sparse.issparse(X[0]):
            X = sparse.vstack([row.reshape(1, -1) for row in X])
        # NaN is refused later, after the check of the columns, since wrong columns often cause it.
        return cls(X, as_numbers(X, "X", ensure_all_finite=False))

    def __len__(self) -> int:
        return len(self.rows) if isinstance(self.rows, list | tuple) else self.rows.shape[0]


def list_examples(X: Any) -> list:
    """X as a list with an item for each example. A single table is refused."""
    if hasattr(X, "columns") or sparse.issparse(X):
        raise ValueError(
            "X is one table, but must be a list with a table for each example; for one example, "
            "pass [example]"
        )
    return listed(X, "X")  # This refuses dicts, sets and strings.


def check_rows(index: int, rows: GivenRows) -> GivenRows:
    """The rows of example `index`, as a frame or in a container that is indexed by position.

    The errors explain the usual slips: one example in place of a list of examples, and bare tokens
    in place of their features.
    """
    if isinstance(rows, Mapping | str) or not isinstance(rows, Iterable):
        raise ValueError(
            f"X is a list of examples, each with rows of features, but example {index} is a "
            f"{type(rows).__name__}; for one example, pass [example]"
        )
    if isinstance(rows, set | frozenset):
        raise ValueError(f"example {index} is a set, so its rows have no order")
    rows = rows if hasattr(rows, "columns") else by_position(rows)
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], str):
        raise ValueError(
            f"example {index}, row 0 is the string {rows[0]!r}; give each row's features, "
            f"such as {{'word': {rows[0]!r}}}, and for one example pass [example]"
        )
    return rows


def check_columns(estimator: BaseEstimator, name: str, tables: Iterable, is_training: bool) -> None:
    """Check that any frames among `tables` have the same columns as in training.

    `name` says which input the tables are, such as "y" or "edge features". In training, their
    columns are recorded under that name in `estimator._columns`.
    """
    columns = common_columns(tables, name)  # None if no table is a frame
    if columns is None:
        return
    seen = estimator._columns
    if seen.get(name, columns) != columns:
        raise ValueError(f"{name}: the columns are {columns}, and in training were {seen[name]}")
    if is_training:
        estimator._columns = seen | {name: columns}


def read_features(
    estimator: BaseEstimator, X: list[GivenRows] | FeatureTable, is_first: bool, grow: bool
) -> FeatureRows:
    """Stack the examples' rows, and check their features against those seen in training.

    Like scikit-learn's `validate_data`, this records what it sees on the estimator: in
    `vocabulary_`, `n_features_in_`, `feature_names_in_` and `_columns`.

    Args:
        estimator: holds that record.
        X: each example's rows, or a table with one row for each example.
        is_first: start a new record, as a fit from scratch does.
        grow: add new feature names to the record, as every fit does.
    """
    if isinstance(X, FeatureTable):
        examples, originals = [X.rows], [X.original]
    else:
        examples = originals = X
    columns = common_columns(originals, "X")
    has_text_columns = columns is not None and all(isinstance(name, str) for name in columns)
    if has_text_columns or hasattr(estimator, "feature_names_in_"):
        frame = next((x for x in originals if hasattr(x, "columns")), originals[0])
        validate_data(estimator, frame, reset=is_first, skip_check_array=True, ensure_2d=False)

    if is_first:
        # Features that are named, as in dicts, need a vocabulary that gives each name a column.
        estimator.vocabulary_ = {} if any(map(is_named, examples)) else None
        estimator._columns = {}
    elif grow and estimator.vocabulary_ is not None:
        # Grow a copy, so that a fit that fails can go back to the old vocabulary.
        estimator.vocabulary_ = dict(estimator.vocabulary_)
    if columns is not None and not has_text_columns:  # scikit-learn checks only names that are text
        check_columns(estimator, "X", originals, is_first)

    width = None if is_first else estimator.n_features_in_
    rows = stack_rows(examples, estimator.vocabulary_, width, grow, type(estimator).__name__)
    if grow:
        estimator.n_features_in_ = rows.matrix.shape[1]
    if isinstance(X, FeatureTable):  # It was stacked as one example, but each row is an example.
        return FeatureRows(rows.matrix, np.arange(len(X) + 1))
    return rows
