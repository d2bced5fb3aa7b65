"""Rows of features as users have them: arrays, sparse matrices, or CRFsuite-style dicts."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

Vocabulary = dict[str, int]


def is_named(rows: Any) -> bool:
    """Whether an example's rows are dicts or lists of names."""
    if sparse.issparse(rows) or not len(rows):
        return False
    first = next(iter(rows))
    if isinstance(first, list | tuple | set):
        return any(isinstance(name, str) for row in rows for name in row)
    return isinstance(first, Mapping)


def _attributes(row: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(row, list | tuple | set | frozenset):
        yield from ((f"{prefix}{name}", 1.0) for name in row)
        return
    if not isinstance(row, Mapping):
        raise TypeError(f"a row of features must be a dict or a list of names; got {row!r}")
    for key, value in row.items():
        if isinstance(value, str):
            yield f"{prefix}{key}:{value}", 1.0
        elif isinstance(value, numbers.Real | np.bool_):
            yield f"{prefix}{key}", float(value)
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            yield from _attributes(value, f"{prefix}{key}:")
        else:
            raise TypeError(
                f"feature {key!r} is {value!r}; expected a string, a boolean or a number"
            )


def _from_names(rows: Sequence, vocabulary: Vocabulary, grow: bool) -> tuple[list, list, list]:
    values, columns, ends = [], [], [0]
    for row in rows:
        for name, value in _attributes(row):
            column = vocabulary.setdefault(name, len(vocabulary)) if grow else vocabulary.get(name)
            if column is not None:
                values.append(value)
                columns.append(column)
        ends.append(len(values))
    return values, columns, ends


def encode_rows(
    examples: Sequence, vocabulary: Vocabulary | None, width: int | None, grow: bool
) -> list:
    """A float32 matrix for each example: all dense or all CSR, and all of one width.

    With a vocabulary, the rows are named; unknown names join it if `grow`, and else are ignored.
    """
    matrices: list = []
    if vocabulary is not None:
        parts = [_from_names(rows, vocabulary, grow) for rows in examples]
        width = max(len(vocabulary), 1)
        for values, columns, ends in parts:
            arrays = (
                np.array(values, np.float32),
                np.array(columns, np.int32),
                np.array(ends, np.int32),
            )
            matrices.append(sparse.csr_array(arrays, (len(ends) - 1, width)))
    elif any(map(is_named, examples)):
        raise ValueError("the estimator was fitted on numeric features, but these are named")
    else:
        matrices = [
            sparse.csr_array(x, dtype=np.float32)
            if sparse.issparse(x)
            else np.asarray(x, np.float32)
            for x in examples
        ]
        width = width or next((x.shape[-1] for x in matrices if x.ndim == 2), None)
        matrices = [x.reshape(0, width or 1) if x.shape == (0,) else x for x in matrices]
    for index, matrix in enumerate(matrices):
        if matrix.ndim != 2 or matrix.shape[1] != width:
            raise ValueError(
                f"example {index}: expected features of shape (rows, {width or 'features'}); got "
                f"{matrix.shape}"
            )
        if not np.isfinite(matrix.data if sparse.issparse(matrix) else matrix).all():
            raise ValueError(f"example {index}: the features hold NaN or inf")
    if vocabulary is None and any(map(sparse.issparse, matrices)):
        return [sparse.csr_array(matrix) for matrix in matrices]
    return matrices
