"""Give a narrow graph that many examples share a bucket of its own, for exact training.

A *narrow* graph is one that is solved exactly, and a *bucket* holds examples whose graphs are
padded to one shape. Variable elimination on examples that share a graph is several times quicker
than on a stack of different graphs, which is also padded to its largest junction tree.

A bucket that `is_stacked` holds several graphs. Its examples are in *batches*, one for each shape
of input, whose `graph_ids` say which of the graphs each example has.
"""

from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np

from latentsp.core.arrays import to_host
from latentsp.data.batches import Batch, Bucket, Dataset
from latentsp.graphs.cliques import with_cliques

# A graph gets a bucket if the junction trees of all its examples have this many entries together.
# With fewer, compiling the bucket costs more than it saves.
LEAST_ENTRIES = 2**21


def _examples_of(bucket: Bucket, graph_ids: np.ndarray) -> Iterator[Batch]:
    """The bucket's batches, cut down to the examples that have one of these graphs."""
    for batch in bucket.batches:
        if (rows := np.flatnonzero(np.isin(batch.graph_ids, graph_ids))).size:
            yield jax.tree.map(lambda x, rows=rows: x[rows], batch)


def _split(bucket: Bucket) -> Iterator[Bucket]:
    """A bucket for each graph that is common enough, and then one for the remaining examples."""
    # `cliques` is the junction trees. It is None for forests, and for graphs that are not narrow.
    if not bucket.is_stacked or (cliques := bucket.graphs.skeleton.cliques) is None:
        yield bucket
        return
    bucket = to_host(bucket)
    counts = np.bincount(np.concatenate([batch.graph_ids for batch in bucket.batches]))
    is_common = (counts > 1) & (counts * cliques.num_entries >= LEAST_ENTRIES)
    for index in np.flatnonzero(is_common).tolist():
        (graph,) = with_cliques([bucket.graph(index)])  # a junction tree for this graph alone
        selected = _examples_of(bucket, np.array(index))
        # The new bucket has only graph 0. It keeps that graph's unpadded number of variables, and
        # the flag `is_complete`, which says that every variable has a single label.
        batches = tuple(replace(batch, graph_ids=0 * batch.graph_ids) for batch in selected)
        sizes = bucket.sizes[index, None]
        yield Bucket(graph, sizes, batches, is_stacked=False, is_complete=bucket.is_complete)
    if not is_common.any():
        yield bucket
    elif rest := tuple(_examples_of(bucket, np.flatnonzero(~is_common))):
        yield replace(bucket, batches=rest)


def by_shared_graph(data: Dataset) -> Dataset:
    """The same examples, with a separate bucket for each narrow graph that many of them share."""
    return replace(data, buckets=tuple(new for bucket in data.buckets for new in _split(bucket)))
