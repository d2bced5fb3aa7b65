"""Sort examples into buckets of similar size, and pad and stack them.

A *bucket* holds examples whose graphs are padded to one shape, and costs one compilation of
inference. Within it, a *batch* stacks the examples whose inputs have one shape.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from latentsp.core.arrays import is_concrete, resize
from latentsp.core.axes import Axes, HostOrDevice
from latentsp.core.pytree import signature
from latentsp.core.sizes import power_of_two
from latentsp.data.batches import Batch, Bucket, ModelInputs
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.indices import corner
from latentsp.graphs.padding import pad_tightly
from latentsp.model.evidence import CheckedLabel, is_plain, pad_labels

# Compiling one more bucket takes about as long as training on this many table entries of padding.
BUCKET_COST = 20_000_000
# A cap on one example's table entries. The tables of high-arity factors, which are never written
# out, could otherwise count for more than a float can hold.
MAX_WORK = 2**40


class CheckedExample(NamedTuple):
    """One example of a data set, before it is padded and stacked."""

    id: int  # its index in the data set
    graph: Graph
    inputs: ModelInputs
    labels: CheckedLabel
    sizes: HostOrDevice | None = None  # each variable's weight in the data set's state fractions


SameShape = list[CheckedExample]  # examples whose graphs and inputs agree in their shapes


def into_buckets(
    examples: list[CheckedExample], weights: HostOrDevice, pad_inputs: bool
) -> tuple[Bucket, ...]:
    """Sort examples by their kind of graph and then by shape, and make buckets of each kind.

    Graphs are of one kind if they agree in their states, in the names and arities of their groups
    of factors, and in the properties that decide which algorithm solves them.
    """
    kinds: dict[Hashable, dict[Hashable, SameShape]] = {}
    described: dict[int, tuple] = {}  # each graph's kind and shapes, computed once
    for example in examples:
        if id(graph := example.graph) not in described:
            arities = tuple((name, group.arity) for name, group in graph.groups.items())
            flags = graph.is_chain, graph.is_forest, graph.is_region_graph, graph.is_junction_tree
            kind = graph.max_states, arities, flags, graph.is_narrow  # narrow: it is solved exactly
            described[id(graph)] = kind, tuple(graph.shapes.items())
        kind, shapes = described[id(graph)]
        by_shape = kinds.setdefault(kind, {})
        # The `signature` of the inputs is their pytree structure and the shapes of their leaves.
        by_shape.setdefault((shapes, signature(example.inputs)), []).append(example)
    parts = [part for by_shape in kinds.values() for part in _partition(list(by_shape.values()))]
    return tuple(_bucket(part, weights, pad_inputs) for part in parts)


def _partition(by_shape: list[SameShape]) -> list[list[SameShape]]:
    """Sort the shapes by size, and cut that list into buckets by dynamic programming.

    A bucket costs one compilation, plus the work of its largest shape for each of its examples.
    """

    def work(examples: SameShape) -> int:
        """The table entries of one of these examples."""
        graph = examples[0].graph
        # A graph that is always solved by its junction tree costs the tables of its cliques.
        if graph.is_junction_tree and (cliques := graph.skeleton.cliques) is not None:
            return cliques.num_entries
        return min(sum(map(math.prod, graph.shapes.values())), MAX_WORK)

    by_shape = sorted(by_shape, key=work)
    num_before = np.cumsum([0, *map(len, by_shape)])
    # The best cut of the first `end` shapes has `costs[end]`, and a last bucket from `starts[end]`.
    costs, starts = np.zeros(len(by_shape) + 1), [0]
    for end, largest in enumerate(by_shape, 1):
        num_examples = num_before[end] - num_before[:end]  # in the last bucket, for each start
        options = costs[:end] + BUCKET_COST + float(work(largest)) * num_examples
        costs[end] = options.min()
        starts.append(int(options.argmin()))
    parts, end = [], len(by_shape)
    while end:
        parts.append(by_shape[starts[end] : end])
        end = starts[end]
    return parts[::-1]


def _stack(arrays: Sequence[HostOrDevice]) -> HostOrDevice:
    """Stack arrays of one rank, padded with zeros to the largest size on each axis."""
    if len({array.ndim for array in arrays}) > 1:
        raise ValueError("the examples' inputs differ in their number of axes")
    shape = tuple(map(max, zip(*(array.shape for array in arrays), strict=True)))
    if not is_concrete(arrays):
        return jnp.stack([resize(array, shape) for array in arrays])
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*{array.dtype for array in arrays}))
    stacked = np.zeros((len(arrays), *shape), dtype)  # filled in place: this may be most of memory
    for index, array in enumerate(arrays):
        stacked[corner(index, array.shape)] = array  # the start of each axis of row `index`
    return stacked


def _is_complete(example: CheckedExample) -> bool:
    """Whether it is known that states or a mask give every variable exactly one state."""
    if example.labels is None or not is_concrete(example.labels, example.graph.num_states):
        return False
    if not is_plain(example.labels):  # it is some other kind of label, such as a soft one
        return False
    single = example.labels >= 0 if example.labels.ndim == 1 else example.labels.sum(1) == 1
    return bool(np.all(single | (example.graph.num_states == 0)))  # padding needs no label


def _batch(
    examples: list[CheckedExample],
    shapes: dict[str, Axes],
    weights: HostOrDevice,
    graph_index: dict[int, int],
) -> Batch:
    """Stack examples, with their labels padded to a graph that has these `shapes`.

    `weights` are the whole data set's. `graph_index` maps `id(graph)` to its index in the bucket.
    """
    ids = np.array([example.id for example in examples], np.int32)
    inputs = jax.tree.map(lambda *x: _stack(x), *(example.inputs for example in examples))
    labels = None
    if examples[0].labels is not None:
        padded_labels = (pad_labels(example.labels, shapes) for example in examples)
        labels = jax.tree.map(lambda *x: _stack(x), *padded_labels)
    graph_ids = np.array([graph_index[id(example.graph)] for example in examples], np.int32)
    is_padded = any(example.graph.is_one_of_many for example in examples)  # by the user
    sizes = None
    if examples[0].sizes is not None:
        sizes = _stack([resize(example.sizes, shapes[UNARY][:1]) for example in examples])
    items = tuple(shapes.items())
    return Batch(inputs, labels, weights[ids], ids, graph_ids, items, is_padded, sizes)


def _bucket(by_shape: list[SameShape], weights: HostOrDevice, pad_inputs: bool) -> Bucket:
    """Pad the graphs to one shape. Each shape is a batch; with `pad_inputs` they are all one."""
    examples = [example for same in by_shape for example in same]
    distinct = {id(example.graph): example.graph for example in examples}
    graph_index = {key: index for index, key in enumerate(distinct)}
    is_stacked = len(distinct) > 1
    padded = pad_tightly(list(distinct.values())) if is_stacked else [examples[0].graph]
    if pad_inputs:
        batches = [_batch(examples, padded[0].shapes, weights, graph_index)]
    else:
        batches = [_batch(same, same[0].graph.shapes, weights, graph_index) for same in by_shape]
    # Unused copies of the first graph round the number of graphs up to a power of two, which lets
    # similar data sets share a compilation.
    spare = min(len(examples), power_of_two(len(padded))) - len(padded)
    graphs = padded[0]
    if is_stacked:
        graphs = jax.tree.map(lambda *x: np.stack(x + x[:1] * spare), *padded)
    sizes = np.array([graph.num_variables for graph in distinct.values()] + [0] * spare, np.int32)
    return Bucket(graphs, sizes, tuple(batches), is_stacked, all(map(_is_complete, examples)))
