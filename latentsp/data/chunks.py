"""Data sets that are too large for memory, and are read in *chunks* of examples of one shape."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentsp.core.containers import by_position
from latentsp.core.pytree import signature
from latentsp.data.batches import Dataset, ModelInputs, replace_batches
from latentsp.data.dataset import (
    check_lengths,
    check_weights,
    dataset,
    example_input,
    example_labels,
)
from latentsp.graphs.graph import Graph
from latentsp.model.evidence import GivenLabel

# A chunk aims at this fraction of `max_bytes`, because memory that earlier chunks have freed does
# not return to the system at once.
TARGET_FRACTION = 1 / 4
TOLERATED_EXCESS = 1.2  # a chunk may need this multiple of the target, to spare another trial
FIRST_TRIAL_SIZE = 4  # examples; few, since the trial is loaded before its cost is known
MAX_TRIALS = 8  # of a chunk size for one shape, each of which costs a compilation


@dataclass(frozen=True)
class Chunked:
    """A data set that is never in memory at once. Build one with `chunked`."""

    graphs: Graph | Sequence[Graph]
    inputs: ModelInputs  # of all the examples, unread and unchecked
    labels: GivenLabel  # of all the examples, unread and unchecked
    weights: np.ndarray
    max_bytes: int
    groups: list[np.ndarray]  # for each shape of example, the indices of the examples that have it

    def __len__(self) -> int:
        return len(self.weights)

    def load(self, ids: np.ndarray, size: int) -> Dataset:
        """Read the examples `ids` as a data set of `size` examples.

        The last one is repeated with weight 0, so that a short chunk needs no new compilation.
        """
        filled = np.pad(ids, (0, size - len(ids)), "edge").tolist()
        graphs = self.graphs if isinstance(self.graphs, Graph) else [self.graphs[i] for i in filled]
        inputs = [example_input(self.inputs, i) for i in filled]
        weights = np.pad(self.weights[ids], (0, size - len(ids)))
        try:
            labels = [example_labels(self.labels, i) for i in filled]
            data = dataset(graphs, inputs, labels, weights)
        except ValueError as error:
            raise ValueError(
                f"in the chunk that starts at example {ids[0]}, counting examples of its shape: "
                f"{error}"
            ) from None
        # Random keys are derived from an example's id. With its index in the whole data set as
        # that id, an example gets the keys that it would get if all were in memory. The ids are
        # held by the data set's batches, which are its stacks of examples.
        indices = np.array(filled, np.int32)
        return replace_batches(lambda _, x: replace(x, ids=indices[x.ids]), data)

    def plan(self, bytes_needed: Callable[[Dataset], int]) -> list[int]:
        """The number of examples in a chunk, for each shape of example.

        `bytes_needed` asks the compiler about a trial chunk, whose size is then scaled to fit.
        """
        target = self.max_bytes * TARGET_FRACTION
        sizes = []
        for ids in self.groups:
            size = min(len(ids), FIRST_TRIAL_SIZE)
            for trial in range(MAX_TRIALS):
                needed = bytes_needed(self.load(ids[:size], size))
                fitting = min(len(ids), math.floor(size * target / needed))
                # The first trial is small, and is kept only if no more examples would fit.
                if needed <= TOLERATED_EXCESS * target and (trial > 0 or fitting <= size):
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
        """Load every chunk in turn, with the sizes that `plan` chose."""
        for ids, size in zip(self.groups, sizes, strict=True):
            for start in range(0, len(ids), size):
                yield self.load(ids[start : start + size], size)


def chunked(
    graphs: Graph | Sequence[Graph],
    inputs: ModelInputs,
    labels: GivenLabel,
    weights: Any = None,
    *,
    max_bytes: int,
) -> Chunked:
    """A training set too large for memory: `train` sums the full gradient over chunks of it.

    Messages start afresh each time a chunk is read, and examples are checked only then.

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
    # Iterators and pandas objects become lists or arrays, which are indexed by position.
    graphs, inputs, labels, weights = map(by_position, (graphs, inputs, labels, weights))
    size = check_lengths(graphs, inputs, labels, weights)
    if not max_bytes > 0:
        raise ValueError(f"max_bytes must be positive; got {max_bytes}")
    by_shape: dict[Hashable, list[int]] = {}
    if isinstance(graphs, Graph) and not isinstance(inputs, Sequence):
        members = [np.arange(size)]  # the rows of arrays have one shape, so none need be read
    else:
        for index in range(size):
            graph = graphs if isinstance(graphs, Graph) else graphs[index]
            # The shapes of the example's potentials, and the structure and shapes of its inputs.
            shapes = tuple(graph.shapes.items()), signature(example_input(inputs, index))
            by_shape.setdefault(shapes, []).append(index)
        members = [np.array(ids) for ids in by_shape.values()]
    return Chunked(graphs, inputs, labels, check_weights(weights, size), max_bytes, members)
