"""Stack the feature rows of all the examples into one float32 matrix.

A row holds the features of one token, node or pixel. An example's rows may be numeric (an array, a
frame or a sparse matrix) or named (a list of dicts, or a list of lists of names).
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from latentsp.core.containers import unmasked
from latentsp.estimators.features.names import Vocabulary, named_rows_to_matrix

Matrix = Any  # (rows, features): a NumPy array or a SciPy CSR matrix
GivenRows = Any  # one example's rows as the user gave them, numeric or named


class FeatureRows(NamedTuple):
    """The rows of all the examples, one example after another."""

    matrix: Matrix
    starts: np.ndarray  # (examples + 1,): example i has the rows from starts[i] to starts[i + 1]

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each example."""
        return np.diff(self.starts).tolist()

    def split(self, values: np.ndarray | None = None) -> list:
        """Split the matrix by example, or split `values`, which has an item for each row."""
        whole = self.matrix if values is None else values
        return [whole[start:stop] for start, stop in itertools.pairwise(self.starts.tolist())]

    def end_flags(self) -> np.ndarray:
        """(rows, 2): whether each row is the first of its example, and whether it is the last."""
        rows = np.arange(self.starts[-1])
        return np.stack([np.isin(rows, self.starts), np.isin(rows + 1, self.starts)], 1)

    def widened(self, width: int) -> "FeatureRows":
        """Add empty columns up to `width`. Only a sparse matrix can be widened."""
        old = self.matrix
        if width == old.shape[1]:
            return self
        wider = sparse.csr_array((old.data, old.indices, old.indptr), (old.shape[0], width))
        return FeatureRows(wider, self.starts)


def is_named(rows: GivenRows) -> bool:
    """Whether an example's rows are dicts or lists of names, rather than numbers."""
    if not isinstance(rows, Sequence) or not rows:
        return False
    if isinstance(rows[0], list | tuple | set | frozenset):
        # An empty list could be of either kind, so the first row that is not one decides.
        first = next((row for row in rows if not isinstance(row, Sequence) or row), ())
        return isinstance(first, Iterable) and any(isinstance(name, str) for name in first)
    return isinstance(rows[0], Mapping)


def as_numbers(table: GivenRows, what: str, **options: Any) -> Matrix:
    """Convert to float32 by scikit-learn's `check_array`. Errors call the table `what`."""
    try:
        # Overflow gives inf, which is refused later. `unmasked` raises if any entry is masked.
        with np.errstate(over="ignore"):
            return check_array(unmasked(table, what), "csr", dtype=np.float32, **options)
    except (TypeError, ValueError) as error:
        for name in getattr(table, "columns", ()):
            if np.asarray(table[name]).dtype.kind in "OUSMm":  # objects, text, dates or durations
                raise ValueError(
                    f"{what}: column {name!r} holds text, dates or missing values; encode it, or "
                    'give the rows as dicts, with `.to_dict("records")`'
                ) from None
        error.add_note(f"in {what}")
        raise


def _as_float32(index: int, rows: GivenRows) -> Matrix:
    """Convert the numeric rows of example `index`. The caller checks the shape and the values."""
    if type(rows) is np.ndarray and rows.dtype.kind in "biuf":  # It needs no `check_array`.
        with np.errstate(over="ignore"):
            return rows.astype(np.float32, copy=False)
    if isinstance(rows, list | tuple) and rows and sparse.issparse(rows[0]):
        rows = sparse.vstack(rows)
    options = {"ensure_2d": False, "allow_nd": True, "ensure_all_finite": False}
    return as_numbers(
        rows, f"example {index}", ensure_min_samples=0, ensure_min_features=0, **options
    )


def _stack_numeric(
    examples: Sequence[GivenRows], width: int | None, owner: str
) -> tuple[Matrix, list[int]]:
    """One matrix, which is sparse if any example is, and the number of rows in each example.

    `width` is the number of features in training, if known. Errors say that `owner` expects it.
    """
    if any(map(is_named, examples)):
        raise ValueError("the estimator was fitted on numeric features, but these are named")
    matrices = [_as_float32(index, rows) for index, rows in enumerate(examples)]
    expected = width or next((x.shape[-1] for x in matrices if x.ndim == 2), None)
    # An example that was given as [] has no axis of features yet.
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


def _check_finite(rows: FeatureRows) -> None:
    """Refuse NaN and inf, with the number of the first example that holds one."""
    matrix, is_sparse = rows.matrix, sparse.issparse(rows.matrix)
    is_finite = np.isfinite(matrix.data if is_sparse else matrix)
    if is_finite.all():
        return
    entry = is_finite.argmin()
    row = matrix.indptr.searchsorted(entry, "right") - 1 if is_sparse else entry // matrix.shape[1]
    example = rows.starts.searchsorted(row, "right") - 1
    raise ValueError(f"example {example}: the features hold NaN or inf, or a number beyond float32")


def stack_rows(
    examples: Sequence[GivenRows],
    vocabulary: Vocabulary | None = None,
    width: int | None = None,
    grow: bool = False,
    owner: str = "the estimator",
) -> FeatureRows:
    """Check the examples' rows and stack them.

    Args:
        examples: each example's rows.
        vocabulary: the column of each feature name, or None if the rows are numeric.
        width: the number of features that numeric rows must have, if that is already fixed.
        grow: add unknown names to the vocabulary, instead of ignoring them.
        owner: who expects that width, for the error message.
    """
    if vocabulary is None:
        matrix, sizes = _stack_numeric(examples, width, owner)
    else:
        for index, given in enumerate(examples):
            if not isinstance(given, Sequence) and np.size(given):
                raise ValueError(
                    f"example {index} is a table, but the features are named, in dicts"
                )
        all_rows = list(itertools.chain.from_iterable(examples))
        matrix, sizes = named_rows_to_matrix(all_rows, vocabulary, grow), list(map(len, examples))
    rows = FeatureRows(matrix, np.cumsum([0, *sizes]))
    _check_finite(rows)
    return rows
