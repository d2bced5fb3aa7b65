"""Turn named features into a sparse matrix. As in CRFsuite, a row is a dict or a list of names.

The row {"word": "cat", "length": 3} has the feature "word:cat" with value 1, and the feature
"length" with value 3. A vocabulary gives each such name its column in the matrix.
"""

import functools
import itertools
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from latentsp.core.status import warn

Vocabulary = dict[str, int]
# The value and the column of every feature, row after row, and the number of features in each row.
ParsedRows = tuple[np.ndarray, np.ndarray, np.ndarray]
ROWS_PER_BATCH = 128  # The general parser holds the names of only this many rows in memory at once.


@functools.lru_cache(maxsize=256)
def _element_names(name: str, length: int) -> list[str]:
    return [f"{name}[{index}]" for index in range(length)]


@dataclass
class _FeatureCollector:
    """Flattens rows, which may hold nested dicts, lists and vectors, into names and values."""

    names: list[str] = field(default_factory=list)  # of all the features so far, row after row
    values: dict[int, float] = field(default_factory=dict)  # by index in `names`; 1 if absent
    vector_lengths: dict[str, int] = field(default_factory=dict)  # by the name of the vector

    def add_row(self, row: object) -> None:
        if isinstance(row, dict | Mapping):
            self._add_dict(row, "")
        elif isinstance(row, list | tuple | set | frozenset):
            self._add_names(row, "")
        else:
            raise TypeError(f"with named features, a row is a dict or a list of names; got {row!r}")

    def _add_dict(self, row: Mapping, prefix: str) -> None:
        """Add a dict's features. `prefix` holds the keys of the dicts that it is nested in."""
        names = self.names
        for key, value in row.items():
            if isinstance(value, str):
                names.append(f"{prefix}{key}:{value}")
            elif isinstance(value, float | int | numbers.Real | np.bool_):
                if value != value:
                    raise ValueError(
                        f"feature {prefix}{key!r} is NaN, as a missing value or `shift()` leaves "
                        "it; fill it in, or leave the key out"
                    )
                self.values[len(names)] = float(value)
                names.append(f"{prefix}{key}")
            elif isinstance(value, Mapping):
                self._add_dict(value, f"{prefix}{key}:")
            elif isinstance(value, list | tuple | set | frozenset) or hasattr(value, "__array__"):
                self._add_collection(value, f"{prefix}{key}")
            else:
                raise TypeError(
                    f"feature {key!r} is {value!r}; give a string, a boolean or a number, or "
                    "leave the key out"
                )

    def _add_names(self, items: Collection, prefix: str) -> None:
        """Add each item as a feature with value 1."""
        if any(isinstance(item, float | np.floating) for item in items):
            raise ValueError(
                f"{items!r} has numbers where names should be; give each number a key in a dict"
            )
        # A set's order varies between processes, and the vocabulary's order must not.
        order: Callable = sorted if isinstance(items, set | frozenset) else list
        self.names += order(f"{prefix}{item}" for item in items)

    def _add_collection(self, items: Any, name: str) -> None:
        """Add the list, set or array under the key `name`, either as names or as a vector."""
        is_array = hasattr(items, "__array__")
        if isinstance(items, set | frozenset) or (
            not is_array and any(isinstance(item, str | tuple) for item in items)
        ):
            return self._add_names(items, f"{name}:")
        # A ragged list would make NumPy raise. As an array of objects it gets the error below.
        vector = np.asarray(items, None if is_array or all(map(np.isscalar, items)) else object)
        if all(isinstance(item, str) for item in vector.flat) and vector.ndim < 2:
            return self._add_names(vector.ravel().tolist(), f"{name}:")
        if vector.dtype.kind in "biu" and not is_array:
            warn(
                f"feature {name!r} is a list of integers, which is read as a list of names; give "
                "strings for names, and floats or an array for a vector"
            )
            return self._add_names(items, f"{name}:")
        if vector.dtype.kind not in "biuf" or vector.ndim > 1:
            raise ValueError(
                f"feature {name!r} must be a vector of numbers, or names; got {items!r}"
            )
        length = self.vector_lengths.setdefault(name, vector.size)
        if length != vector.size:
            raise ValueError(f"feature {name!r} has vectors of lengths {length} and {vector.size}")
        self.values.update(enumerate(vector.ravel().tolist(), len(self.names)))
        self.names += _element_names(name, length) if vector.ndim else [name]
        return None


def _check_vector_lengths(lengths: dict[str, int], vocabulary: Vocabulary) -> None:
    """Refuse a vector feature that the vocabulary already holds with another length."""
    for name, length in lengths.items():
        is_known = f"{name}[0]" in vocabulary
        was_longer = f"{name}[{length}]" in vocabulary
        was_shorter = f"{name}[{length - 1}]" not in vocabulary
        if is_known and (was_longer or was_shorter):
            raise ValueError(f"feature {name!r} has length {length}, and had another in training")


def _columns(names: Iterable[str], vocabulary: Vocabulary, grow: bool) -> np.ndarray:
    """The column of each name. An unknown name gets a new column if `grow`, and otherwise -1."""
    if grow:
        # `map` is lazy, so the vocabulary's length is read anew for each name.
        next_free_column = map(len, itertools.repeat(vocabulary))
        columns: Iterable = map(vocabulary.setdefault, names, next_free_column)
    else:
        columns = map(vocabulary.get, names, itertools.repeat(-1))
    return np.fromiter(columns, np.int32)


def _parse_text_rows(rows: Sequence, vocabulary: Vocabulary, grow: bool) -> ParsedRows:
    """Parse dicts from strings to strings, twice as fast as `_parse_any_rows` does.

    No Python code runs for each feature. Any other row, key or value raises a TypeError.
    """
    names = map(":".join, itertools.chain.from_iterable(map(dict.items, rows)))
    columns = _columns(names, vocabulary, grow)
    return np.ones(len(columns), np.float32), columns, np.fromiter(map(len, rows), int)


def _parse_any_rows(rows: Sequence, vocabulary: Vocabulary, grow: bool) -> ParsedRows:
    """Parse rows of any form, in Python. `grow` adds unknown names to the vocabulary."""
    collector, row_starts = _FeatureCollector(), [0]
    for row in rows:
        collector.add_row(row)
        row_starts.append(len(collector.names))
    _check_vector_lengths(collector.vector_lengths, vocabulary)
    values = np.ones(len(collector.names), np.float32)
    with np.errstate(over="ignore"):  # A value beyond float32 becomes inf, which is refused later.
        values[list(collector.values)] = list(collector.values.values())
    return values, _columns(collector.names, vocabulary, grow), np.diff(row_starts)


def named_rows_to_matrix(rows: Sequence, vocabulary: Vocabulary, grow: bool) -> sparse.csr_array:
    """The (rows, features) matrix. Unknown names join the vocabulary if `grow`, or are ignored."""
    # Asking first whether every key and value is a string would take a second pass over all the
    # features, whereas `str.join` makes that check for free. A failed attempt does no harm: the
    # names that it added to the vocabulary are those that the general parser adds first.
    try:
        values, columns, row_sizes = _parse_text_rows(rows, vocabulary, grow)
    except TypeError:
        batches = [
            _parse_any_rows(rows[first : first + ROWS_PER_BATCH], vocabulary, grow)
            for first in range(0, len(rows), ROWS_PER_BATCH)
        ]
        values, columns, row_sizes = map(np.concatenate, zip(*batches, strict=True))
    # An unknown name becomes an explicit zero in column 0, which `eliminate_zeros` then drops.
    is_unknown = columns < 0
    values[is_unknown] = columns[is_unknown] = 0
    row_starts = np.pad(row_sizes, (1, 0)).cumsum(dtype=np.int32)
    matrix = sparse.csr_array((values, columns, row_starts), (len(rows), max(len(vocabulary), 1)))
    matrix.eliminate_zeros()
    return matrix
