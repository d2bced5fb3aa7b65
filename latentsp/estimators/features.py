"""Rows of features as users have them: arrays, sparse matrices, or CRFsuite-style dicts."""

import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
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


def check_examples(examples: list) -> list:
    """Name the usual slips: one example in place of a list of them, and tokens as rows."""
    for index, rows in enumerate(examples):
        if isinstance(rows, Mapping | str) or not isinstance(rows, Iterable):
            raise ValueError(
                f"X is a list of examples, each with rows of features, but example {index} is a "
                f"{type(rows).__name__}; for one example, pass [example]"
            )
        if isinstance(rows, list | tuple) and rows and isinstance(rows[0], str):
            raise ValueError(
                f"example {index}, row 0 is the string {rows[0]!r}; give each row's features, "
                f"such as {{'word': {rows[0]!r}}}, and for one example pass [example]"
            )
    return examples


def _add_attributes(row: Any, prefix: str, names: list[str], values: list[float]) -> None:
    if not isinstance(row, dict | Mapping):
        if not isinstance(row, list | tuple | set | frozenset):
            raise TypeError(f"with named features, a row is a dict or a list of names; got {row!r}")
        names += [f"{prefix}{name}" for name in row]
        values += [1.0] * len(row)
        return
    for key, value in row.items():
        if isinstance(value, str):
            names.append(f"{prefix}{key}:{value}")
            values.append(1.0)
        elif isinstance(value, float | int | numbers.Real | np.bool_):
            names.append(f"{prefix}{key}")
            values.append(float(value))
        elif isinstance(value, Mapping | list | tuple | set | frozenset):
            _add_attributes(value, f"{prefix}{key}:", names, values)
        else:
            raise TypeError(
                f"feature {key!r} is {value!r}; give a string, a boolean or a number, or leave "
                "the key out"
            )


def _from_names(rows: Sequence, vocabulary: Vocabulary, grow: bool) -> tuple[np.ndarray, ...]:
    """The three arrays of a CSR matrix."""
    names: list[str] = []
    values: list[float] = []
    ends = [0]
    for row in rows:
        _add_attributes(row, "", names, values)
        ends.append(len(names))
    if grow:
        columns = np.array([vocabulary.setdefault(n, len(vocabulary)) for n in names], np.int32)
    else:
        columns = np.fromiter(map(vocabulary.get, names, itertools.repeat(-1)), np.int32)
    known = columns >= 0
    kept = np.append(0, np.cumsum(known)).astype(np.int32)
    return np.array(values, np.float32)[known], columns[known], kept[ends]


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
        matrices = [sparse.csr_array(part, (len(part[2]) - 1, width)) for part in parts]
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


def largest_values(matrices: list) -> np.ndarray:
    """(features,) magnitudes, over the rows of encoded examples."""
    if not sparse.issparse(matrices[0]):
        return np.max([abs(x).max(0, initial=0) for x in matrices], 0)
    rows, largest = sparse.vstack(matrices, "csr"), np.zeros(matrices[0].shape[1])
    np.maximum.at(largest, rows.indices, abs(rows.data))
    return largest
