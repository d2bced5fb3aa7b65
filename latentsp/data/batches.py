"""How a data set holds its examples.

A data set is a tuple of buckets. A *bucket* holds examples whose graphs are padded to one shape, so
that one `vmap` runs inference on them all. Within a bucket, a *batch* holds the examples whose
inputs have one shape, so that one `vmap` runs the user's model on them all.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from latentsp.core.axes import Axes, HostOrDevice
from latentsp.core.pytree import pytree, static  # a `static()` field is not a pytree leaf
from latentsp.graphs.graph import Graph
from latentsp.model.evidence import CheckedLabel  # states, a mask of states, or a `Label`
from latentsp.model.shares import Shares

ModelInputs = Any  # a pytree of arrays for the user's model, of one example or of several


@pytree
class Batch:
    """Examples of one shape, stacked. Every array has a leading axis of examples."""

    inputs: ModelInputs
    labels: CheckedLabel  # None in a data set without labels
    weights: HostOrDevice  # how much each example counts in the objective
    ids: HostOrDevice  # each example's index in the data set
    graph_ids: HostOrDevice  # the index of each example's graph in the bucket
    shapes: tuple[tuple[str, Axes], ...] = static()  # by key, of one example's potentials
    # Whether the user padded the graphs. The model may then return less than `shapes`.
    is_padded: bool = static(default=False)
    sizes: HostOrDevice | None = None  # how much each variable counts in `Dataset.shares`

    def __len__(self) -> int:
        return len(self.ids)


@pytree
class Bucket:
    """Batches whose graphs are padded to one shape."""

    graphs: Graph  # one graph, or with `is_stacked` a leading axis of distinct graphs
    sizes: HostOrDevice  # each graph's number of variables, before the bucket padded it
    batches: tuple[Batch, ...]
    is_stacked: bool = static()
    is_complete: bool = static()  # whether every variable of every example has a single label

    def graph(self, index: int | HostOrDevice) -> Graph:
        """The padded graph of the examples whose `graph_ids` is `index`."""
        if not self.is_stacked:
            return self.graphs
        # A traced index cannot index NumPy arrays.
        graphs = self.graphs if isinstance(index, int) else jax.tree.map(jnp.asarray, self.graphs)
        return jax.tree.map(lambda x: x[index], graphs)


@pytree
class Dataset:
    """Examples ready for `train` and `predict`. Build one with `dataset`; `len` counts them.

    It is a pytree with no public attributes, and can be an argument of a jitted function.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> len(lsp.dataset(lsp.chain(3, 2), np.zeros((10, 3, 4))))
    10
    """

    buckets: tuple[Bucket, ...]
    # Bounds on the fraction of all the examples' variables in each state. Only `at_least` and
    # `at_most` are set; the variables' sizes are in the batches.
    shares: Shares | None = None

    def __len__(self) -> int:
        return sum(len(batch) for bucket in self.buckets for batch in bucket.batches)

    def __repr__(self) -> str:
        return f"Dataset(examples={len(self)}, buckets={len(self.buckets)})"


def check_dataset(data: object) -> None:
    if not isinstance(data, Dataset):
        raise TypeError(f"expected a data set made by latentsp.dataset; got {type(data).__name__}")


def map_batches(function: Callable[..., Any], data: Dataset, *trees: Any) -> tuple[tuple, ...]:
    """Call `function(bucket, batch, *items)` for each batch, with its item from each of `trees`.

    The trees and the result are nested like the data set: `tree[bucket index][batch index]`.
    """
    return tuple(
        tuple(function(bucket, *items) for items in zip(bucket.batches, *subtrees, strict=True))
        for bucket, *subtrees in zip(data.buckets, *trees, strict=True)
    )


def replace_batches(
    function: Callable[..., Any], data: Dataset, *trees: Any, common: Callable = lambda x: x
) -> Dataset:
    """The data set with each batch replaced by the result of `function`, as in `map_batches`.

    `common` is applied to the parts that have no axis of examples: graphs, their sizes and bounds.
    """
    pairs = zip(data.buckets, map_batches(function, data, *trees), strict=True)
    buckets = (
        replace(bucket, graphs=common(bucket.graphs), sizes=common(bucket.sizes), batches=new)
        for bucket, new in pairs
    )
    return Dataset(tuple(buckets), data.shares and common(data.shares))
