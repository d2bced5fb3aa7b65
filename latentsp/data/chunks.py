"""Data sets that are read a piece at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentsp.core.containers import by_position
from latentsp.core.pytree import signature
from latentsp.data.batches import Dataset, map_batches, with_batches
from latentsp.data.dataset import (
    check_lengths,
    check_weights,
    dataset,
    example_input,
    example_labels,
)
from latentsp.graphs.graph import Graph


@dataclass(frozen=True)
class Chunked:
    """A data set that is never in memory at once. Build one with `chunked`."""

    graphs: Graph | Sequence[Graph]
    inputs: Any
    labels: Any
    weights: np.ndarray
    max_bytes: int
    groups: list[np.ndarray]  # the examples of each shape

    def __len__(self) -> int:
        return len(self.weights)

    def load(self, ids: np.ndarray, size: int) -> Dataset:
        """These examples, filled up to `size` with weightless repeats to keep one compilation."""
        filled = np.pad(ids, (0, size - len(ids)), "edge").tolist()
        graphs = self.graphs if isinstance(self.graphs, Graph) else [self.graphs[i] for i in filled]
        inputs = [example_input(self.inputs, i) for i in filled]
        weights = np.pad(self.weights[ids], (0, size - len(ids)))
        try:
            data = dataset(
                graphs, inputs, [example_labels(self.labels, i) for i in filled], weights
            )
        except ValueError as error:
            raise ValueError(
                f"in the chunk that starts at example {ids[0]}, counting examples of its shape: "
                f"{error}"
            ) from None
        # With its own number, an example gets the random keys that it would get in memory.
        numbers = np.array(filled, np.int32)
        return with_batches(data, map_batches(lambda _, x: replace(x, ids=numbers[x.ids]), data))

    def plan(self, bytes_needed: Callable[[Dataset], int]) -> list[int]:
        """The chunk size for each shape, from what the compiler says that a chunk needs."""
        aim = self.max_bytes / 4  # freed memory does not return to the system at once
        sizes = []
        for ids in self.groups:
            size = min(len(ids), 4)
            for attempt in range(8):
                needed = bytes_needed(self.load(ids[:size], size))
                fitting = min(len(ids), math.floor(size * aim / needed))
                if needed <= 1.2 * aim and (attempt or fitting <= size):
                    break
                if size == 1 and needed > self.max_bytes:
                    raise ValueError(
                        f"example {ids[0]} alone needs {needed:,} bytes; max_bytes is "
                        f"{self.max_bytes:,}"
                    )
                size = max(1, fitting)
            sizes.append(size)
        return sizes

    def read(self, sizes: list[int]) -> Iterator[Dataset]:
        for ids, size in zip(self.groups, sizes, strict=True):
            for start in range(0, len(ids), size):
                yield self.load(ids[start : start + size], size)


def chunked(
    graphs: Graph | Sequence[Graph],
    inputs: Any,
    labels: Any,
    weights: Any = None,
    *,
    max_bytes: int,
) -> Chunked:
    """A training set too large for memory: `train` sums the full gradient over chunks of it.

    Messages start afresh at each visit, and examples are checked when they are read.

    Args:
        graphs, inputs, labels, weights: as for `dataset`. The first three are only indexed, so they
            can be memory maps, or any `Sequence` that loads an example on demand.
        max_bytes: for a chunk's data, messages and intermediate values.

    Returns:
        An object to pass to `train` in place of a data set; `len` counts its examples.

    Raises:
        ValueError: if the lengths differ, a weight is bad, or `max_bytes` is not positive. `train`
            raises one if a single example needs more than `max_bytes`.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> np.save("inputs.npy", np.zeros((100, 3, 4)))
    >>> inputs, labels = np.load("inputs.npy", mmap_mode="r"), np.zeros((100, 3), int)
    >>> len(lsp.chunked(lsp.chain(3, 2), inputs, labels, max_bytes=10**8))
    100
    """
    graphs, inputs, labels, weights = map(by_position, (graphs, inputs, labels, weights))
    size = check_lengths(graphs, inputs, labels, weights)
    if not max_bytes > 0:
        raise ValueError(f"max_bytes must be positive; got {max_bytes}")
    groups: dict[Any, Any] = {}
    if isinstance(graphs, Graph) and not isinstance(inputs, Sequence):
        groups[None] = range(size)
    else:
        for index in range(size):
            graph = graphs if isinstance(graphs, Graph) else graphs[index]
            shapes = tuple(graph.shapes.items()), signature(example_input(inputs, index))
            groups.setdefault(shapes, []).append(index)
    members = [np.array(ids) for ids in groups.values()]
    return Chunked(graphs, inputs, labels, check_weights(weights, size), max_bytes, members)
