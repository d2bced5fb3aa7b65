"""Rows of features as users have them: arrays, frames, sparse matrices, or CRFsuite-style dicts."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from latentsp.core.containers import by_position, listed, unmasked
from latentsp.estimators.names import Vocabulary, from_names


class Rows(NamedTuple):
    """The rows of all the examples, one example after another."""

    matrix: Any  # (rows, features) float32, dense or CSR
    ends: np.ndarray  # (examples + 1,) from 0

    @property
    def sizes(self) -> list[int]:
        return np.diff(self.ends).tolist()

    def split(self, values: Any = None) -> list:
        """Each example's part of the matrix, or of other values for each row."""
        values = self.matrix if values is None else values
        return [values[a:b] for a, b in itertools.pairwise(self.ends.tolist())]

    def widened(self, width: int) -> "Rows":
        """With empty columns added to a sparse matrix."""
        x = self.matrix
        if width == x.shape[1]:
            return self
        return Rows(sparse.csr_array((x.data, x.indices, x.indptr), (x.shape[0], width)), self.ends)


def is_named(rows: Any) -> bool:
    """Whether an example's rows are dicts or lists of names."""
    if not isinstance(rows, Sequence) or not rows:
        return False
    if isinstance(rows[0], list | tuple | set | frozenset):
        first = next((row for row in rows if not isinstance(row, Sequence) or row), ())
        return isinstance(first, Iterable) and any(isinstance(name, str) for name in first)
    return isinstance(rows[0], Mapping)


def check_rows(index: int, rows: Any) -> Any:
    """Name the usual slips: one example in place of a list of them, and tokens as rows."""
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


def examples_of(X: Any) -> list:
    if hasattr(X, "columns") or sparse.issparse(X):
        raise ValueError(
            "X is one table, but must be a list with a table for each example; for one example, "
            "pass [example]"
        )
    return listed(X, "X")


def as_numbers(table: Any, what: str, **options: Any) -> Any:
    """A float32 array or CSR matrix, by scikit-learn's `check_array`."""
    try:
        with np.errstate(over="ignore"):
            return check_array(unmasked(table, what), "csr", dtype=np.float32, **options)
    except (TypeError, ValueError) as error:
        for name in getattr(table, "columns", ()):
            if np.asarray(table[name]).dtype.kind in "OUSMm":
                raise ValueError(
                    f"{what}: column {name!r} holds text, dates or missing values; encode it, or "
                    'give the rows as dicts, with `.to_dict("records")`'
                ) from None
        error.add_note(f"in {what}")
        raise


def _numeric(index: int, rows: Any) -> Any:
    if type(rows) is np.ndarray and rows.dtype.kind in "biuf":
        with np.errstate(over="ignore"):
            return rows.astype(np.float32, copy=False)
    if isinstance(rows, list | tuple) and rows and sparse.issparse(rows[0]):
        rows = sparse.vstack(rows)
    options = {"ensure_2d": False, "allow_nd": True, "ensure_all_finite": False}
    return as_numbers(
        rows, f"example {index}", ensure_min_samples=0, ensure_min_features=0, **options
    )


def _stacked(examples: Sequence, width: int | None, owner: str) -> tuple[Any, list[int]]:
    if any(map(is_named, examples)):
        raise ValueError("the estimator was fitted on numeric features, but these are named")
    matrices = [_numeric(index, rows) for index, rows in enumerate(examples)]
    expected = width or next((x.shape[-1] for x in matrices if x.ndim == 2), None)
    matrices = [x.reshape(0, expected or 1) if x.shape == (0,) else x for x in matrices]
    for index, x in enumerate(matrices):
        if x.ndim == 2 and width and x.shape[1] != width:
            raise ValueError(
                f"X has {x.shape[1]} features, but {owner} is expecting {width} features as input"
            )
        if x.ndim != 2 or x.shape[1] != expected:
            raise ValueError(
                f"example {index}: expected features of shape (rows, {expected or 'features'}); "
                f"got {x.shape}"
            )
    sizes = [x.shape[0] for x in matrices]
    if any(map(sparse.issparse, matrices)):
        return sparse.vstack(list(map(sparse.csr_array, matrices)), "csr"), sizes
    return matrices[0] if len(matrices) == 1 else np.concatenate(matrices), sizes


def encode_rows(
    examples: Sequence,
    vocabulary: Vocabulary | None = None,
    width: int | None = None,
    grow: bool = False,
    owner: str = "the estimator",
) -> Rows:
    """With a vocabulary, the rows are named; unknown names join it if `grow`."""
    if vocabulary is None:
        matrix, sizes = _stacked(examples, width, owner)
    elif others := [
        i for i, x in enumerate(examples) if not isinstance(x, Sequence) and np.size(x)
    ]:
        raise ValueError(f"example {others[0]} is a table, but the features are named, in dicts")
    else:
        matrix = from_names(list(itertools.chain.from_iterable(examples)), vocabulary, grow)
        sizes = list(map(len, examples))
    ends, is_sparse = np.cumsum([0, *sizes]), sparse.issparse(matrix)
    if not (is_finite := np.isfinite(matrix.data if is_sparse else matrix)).all():
        first = is_finite.argmin()
        row = (
            matrix.indptr.searchsorted(first, "right") - 1
            if is_sparse
            else first // matrix.shape[1]
        )
        raise ValueError(
            f"example {ends.searchsorted(row, 'right') - 1}: the features hold NaN or inf, or a "
            "number beyond float32"
        )
    return Rows(matrix, ends)


def largest_values(matrix: Any) -> np.ndarray:
    """(features,) magnitudes."""
    if not sparse.issparse(matrix):
        return abs(matrix).max(0, initial=0)
    largest = np.zeros(matrix.shape[1])
    np.maximum.at(largest, matrix.indices, abs(matrix.data))
    return largest
