"""How a data set holds its examples.

A *batch* holds examples whose inputs have one shape; the model is mapped over each. A *bucket*
holds batches whose graphs are padded to one shape; inference is mapped over each.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from latentsp.core.axes import Axes, HostOrDevice
from latentsp.core.pytree import pytree, static
from latentsp.graphs.graph import Graph


@pytree
class Batch:
    """Every array has a leading axis of examples."""

    inputs: Any
    labels: HostOrDevice | None
    weights: HostOrDevice
    ids: HostOrDevice  # each example's place in the data set
    graph_ids: HostOrDevice  # and its graph's place in the bucket
    shapes: tuple[tuple[str, Axes], ...] = static()  # of the potentials that the model returns
    is_padded: bool = static(default=False)  # by the caller, so the potentials may be smaller

    def __len__(self) -> int:
        return len(self.ids)


@pytree
class Bucket:
    graphs: Graph  # one graph, or with `is_stacked` a leading axis of distinct graphs
    sizes: HostOrDevice  # the variables in each of them, before the bucket padded it
    batches: tuple[Batch, ...]
    is_stacked: bool = static()
    is_complete: bool = static()  # every variable has a single label

    def graph(self, index: Any) -> Graph:
        if not self.is_stacked:
            return self.graphs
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

    def __len__(self) -> int:
        return sum(len(batch) for bucket in self.buckets for batch in bucket.batches)

    def __repr__(self) -> str:
        return f"Dataset(examples={len(self)}, buckets={len(self.buckets)})"


def check_dataset(data: Any) -> None:
    if not isinstance(data, Dataset):
        raise TypeError(f"expected a data set made by latentsp.dataset; got {type(data).__name__}")


def map_batches(function: Callable[..., Any], data: Dataset, *trees: Any) -> tuple[tuple, ...]:
    """`function(bucket, batch, ...)` for each batch, nested like the data set, as `trees` are."""
    return tuple(
        tuple(function(bucket, *items) for items in zip(bucket.batches, *own, strict=True))
        for bucket, *own in zip(data.buckets, *trees, strict=True)
    )


def with_batches(
    data: Dataset, batches: tuple[tuple, ...], graphs: Callable = lambda g: g
) -> Dataset:
    pairs = zip(data.buckets, batches, strict=True)
    return Dataset(
        tuple(
            replace(bucket, graphs=graphs(bucket.graphs), sizes=graphs(bucket.sizes), batches=own)
            for bucket, own in pairs
        )
    )
