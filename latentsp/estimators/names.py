"""Features by name, as CRFsuite takes them: a row is a dict, or a list of names."""

import functools
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from latentsp.core.status import warn

Vocabulary = dict[str, int]
Entries = tuple[np.ndarray, np.ndarray, np.ndarray]  # values, columns, and their count in each row
BLOCK = 128  # rows whose names are in memory at once


@functools.lru_cache(maxsize=256)
def _entries(name: str, size: int) -> list[str]:
    return [f"{name}[{index}]" for index in range(size)]


@dataclass
class _Reader:
    """Collects the features of rows. A value is 1 unless `values` has one for its place."""

    names: list[str] = field(default_factory=list)
    values: dict[int, float] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=dict)  # of the vectors

    def add_row(self, row: Any) -> None:
        if isinstance(row, dict | Mapping):
            self._add_dict(row, "")
        elif isinstance(row, list | tuple | set | frozenset):
            self._add_names(row, "")
        else:
            raise TypeError(f"with named features, a row is a dict or a list of names; got {row!r}")

    def _add_dict(self, row: Mapping, prefix: str) -> None:
        names = self.names
        for key, value in row.items():
            if isinstance(value, str):
                names.append(f"{prefix}{key}:{value}")
            elif isinstance(value, float | int | numbers.Real | np.bool_):
                self.values[len(names)] = float(value)
                names.append(f"{prefix}{key}")
            elif isinstance(value, Mapping):
                self._add_dict(value, f"{prefix}{key}:")
            elif isinstance(value, list | tuple | set | frozenset) or hasattr(value, "__array__"):
                self._add_many(value, f"{prefix}{key}")
            else:
                raise TypeError(
                    f"feature {key!r} is {value!r}; give a string, a boolean or a number, or "
                    "leave the key out"
                )

    def _add_names(self, items: Any, prefix: str) -> None:
        if any(isinstance(item, float | np.floating) for item in items):
            raise ValueError(
                f"{items!r} has numbers where names should be; give each number a key in a dict"
            )
        # A set's order varies between processes, and the vocabulary's must not.
        order: Any = sorted if isinstance(items, set | frozenset) else list
        self.names += order(f"{prefix}{item}" for item in items)

    def _add_many(self, items: Any, name: str) -> None:
        is_array = hasattr(items, "__array__")
        if (
            isinstance(items, set | frozenset)
            or not is_array
            and any(isinstance(x, str | tuple) for x in items)
        ):
            return self._add_names(items, f"{name}:")
        if (vector := np.asarray(items)).dtype.kind == "U" or not vector.size:
            return self._add_names(vector.tolist(), f"{name}:")
        if vector.dtype.kind in "biu" and not is_array:
            warn(
                f"feature {name!r} is a list of integers, which is read as a list of names; give "
                "strings for names, and floats or an array for a vector"
            )
            return self._add_names(items, f"{name}:")
        if vector.dtype.kind not in "biuf" or vector.ndim > 1:
            raise ValueError(f"feature {name!r} must be a vector of numbers; got {items!r}")
        if (size := self.lengths.setdefault(name, vector.size)) != vector.size:
            raise ValueError(f"feature {name!r} has vectors of lengths {size} and {vector.size}")
        self.values.update(enumerate(vector.ravel().tolist(), len(self.names)))
        self.names += _entries(name, size) if vector.ndim else [name]
        return None


def _check_lengths(lengths: dict[str, int], vocabulary: Vocabulary) -> None:
    for name, size in lengths.items():
        has_last, has_more = (f"{name}[{index}]" in vocabulary for index in (size - 1, size))
        if f"{name}[0]" in vocabulary and (has_more or not has_last):
            raise ValueError(f"feature {name!r} has length {size}, and had another in training")


def _columns(names: Iterable[str], vocabulary: Vocabulary, grow: bool) -> np.ndarray:
    """-1 for a name that is unknown and may not join."""
    if grow:
        found: Iterable = map(vocabulary.setdefault, names, map(len, itertools.repeat(vocabulary)))
    else:
        found = map(vocabulary.get, names, itertools.repeat(-1))
    return np.fromiter(found, np.int32)


def _of_text(rows: Sequence, vocabulary: Vocabulary, grow: bool) -> Entries:
    """Twice as quick as `_of_anything`. A TypeError unless the rows are dicts of strings."""
    names = map(":".join, itertools.chain.from_iterable(map(dict.items, rows)))
    columns = _columns(names, vocabulary, grow)
    return np.ones(len(columns), np.float32), columns, np.fromiter(map(len, rows), int)


def _of_anything(rows: Sequence, vocabulary: Vocabulary, grow: bool) -> Entries:
    reader, ends = _Reader(), [0]
    for row in rows:
        reader.add_row(row)
        ends.append(len(reader.names))
    _check_lengths(reader.lengths, vocabulary)
    values = np.ones(len(reader.names), np.float32)
    with np.errstate(over="ignore"):  # the caller refuses what is infinite
        values[list(reader.values)] = list(reader.values.values())
    return values, _columns(reader.names, vocabulary, grow), np.diff(ends)


def from_names(rows: Sequence, vocabulary: Vocabulary, grow: bool) -> sparse.csr_array:
    """Unknown names join the vocabulary if `grow`, and else are ignored."""
    try:
        values, columns, sizes = _of_text(rows, vocabulary, grow)
    except TypeError:
        blocks = (rows[first : first + BLOCK] for first in range(0, len(rows), BLOCK))
        parts = [_of_anything(block, vocabulary, grow) for block in blocks]
        values, columns, sizes = map(np.concatenate, zip(*parts, strict=True))
    is_unknown, ends = columns < 0, np.append(0, sizes).cumsum(dtype=np.int32)
    values[is_unknown] = columns[is_unknown] = 0
    matrix = sparse.csr_array((values, columns, ends), (len(rows), max(len(vocabulary), 1)))
    matrix.eliminate_zeros()
    return matrix
