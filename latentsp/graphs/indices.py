"""Small operations on arrays of indices, in NumPy, that take the place of Python loops."""

from collections.abc import Iterable

import numpy as np


def join(parts: Iterable[np.ndarray | np.generic]) -> np.ndarray:
    """Flatten and concatenate integer arrays, of which there may be none."""
    return np.concatenate([np.zeros(0, np.int32), *(part.ravel() for part in parts)])


def row_keys(rows: np.ndarray) -> np.ndarray:
    """One integer for each row of non-negative integers. Keys compare as their rows do."""
    base = int(rows.max(initial=0)) + 1
    # A row is read as the digits of one number, unless that number could overflow.
    if base ** rows.shape[1] >= 2**63:
        return np.unique(rows, axis=0, return_inverse=True)[1].ravel()
    keys = np.zeros(len(rows), np.int64)
    for column in rows.T:
        keys = keys * base + column
    return keys


def rank_within(labels: np.ndarray) -> np.ndarray:
    """For each element, the number of earlier elements with the same non-negative label.

    >>> rank_within(np.array([5, 2, 5, 5, 2])).tolist()
    [0, 0, 1, 2, 1]
    """
    counts = np.bincount(labels)
    # NumPy sorts the smallest integer types by radix sort, which is quicker.
    order = np.argsort(labels.astype(np.min_scalar_type(len(counts))), kind="stable")
    rank = np.empty(len(labels), np.int32)
    rank[order] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return rank


def corner(row: int, shape: Iterable[int]) -> tuple:
    """The index that cuts a table of `shape` out of `tables[row]`, where the tables are padded."""
    return row, *map(slice, shape)
