"""Data sets: examples stacked by shape, and padded in buckets of similar size.

A *batch* holds examples whose inputs have one shape; the model is mapped over each. A *bucket*
holds batches whose graphs are padded to one shape; inference is mapped over each.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from latentsp.graphs.arrays import corner
from latentsp.graphs.graph import UNARY, Axes, Graph, Index
from latentsp.graphs.padding import pad_graphs
from latentsp.inference.evidence import as_mask, check_evidence
from latentsp.inference.status import is_concrete
from latentsp.learning.sparse import row_width, sparse_rows
from latentsp.pytree import pytree, static

# Compiling one more bucket takes about as long as training on this many table entries of padding.
BUCKET_COST = 20_000_000


@pytree
class Batch:
    """Every array has a leading axis of examples."""

    inputs: Any
    labels: Index | None
    weights: Index
    ids: Index  # each example's place in the data set
    graph_ids: Index  # and its graph's place in the bucket
    shapes: tuple[tuple[str, Axes], ...] = static()  # of the potentials that the model returns

    def __len__(self) -> int:
        return len(self.ids)


@pytree
class Bucket:
    graphs: Graph  # one graph, or with `is_stacked` a leading axis of distinct graphs
    sizes: Index  # the variables in each of them, before the bucket padded it
    batches: tuple[Batch, ...]
    is_stacked: bool = static()
    is_complete: bool = static()  # every variable has a single label

    def graph(self, index: Any) -> Graph:
        if not self.is_stacked:
            return self.graphs
        return jax.tree.map(
            lambda x: (x if isinstance(index, int) else jnp.asarray(x))[index], self.graphs
        )


@pytree
class Dataset:
    """Examples ready for `train` and `predict`. Build one with `dataset`; `len` counts them."""

    buckets: tuple[Bucket, ...]

    def __len__(self) -> int:
        return sum(len(batch) for bucket in self.buckets for batch in bucket.batches)

    def __repr__(self) -> str:
        return f"Dataset(examples={len(self)}, buckets={len(self.buckets)})"


class _Example(NamedTuple):
    id: int
    graph: Graph
    inputs: Any
    labels: Any


def dataset(
    graphs: Graph | Sequence[Graph],
    inputs: Any,
    labels: Any = None,
    weights: Any = None,
    *,
    pad_inputs: bool = False,
) -> Dataset:
    """Check examples and stack them for training or prediction.

    Args:
        graphs: one graph for all, or one for each example.
        inputs: a list with any pytree of arrays for each example, which may be ragged; or an array
            or dict of arrays with a leading axis of examples. SciPy sparse matrices stay sparse:
            the model can multiply them, as `x @ weights`.
        labels: for each example, (N,) states with -1 for unknown, or an (N, K) mask of the
            allowed states.
        weights: (examples,) non-negative; an example with weight 2 counts twice.
        pad_inputs: pad inputs with zeros to the largest shape in their bucket, so that the model
            compiles a few times, not once for each shape. Only for a model that computes each row
            of its potentials from the same row of its inputs.
    """
    size = check_lengths(graphs, inputs, labels, weights)
    weights = check_weights(weights, size)
    if (
        isinstance(graphs, Graph)
        and not isinstance(inputs, list | tuple)
        and not is_concrete(inputs, labels)
    ):
        labels = (
            None
            if labels is None
            else jax.vmap(lambda y: check_evidence(graphs, y, "labels"))(jnp.asarray(labels))
        )
        batch = Batch(
            inputs,
            labels,
            weights,
            np.arange(size, dtype=np.int32),
            np.zeros(size, np.int32),
            tuple(graphs.shapes.items()),
        )
        return Dataset((Bucket(graphs, np.array([graphs.num_variables]), (batch,), False, False),))

    kinds: dict[Any, dict[Any, list[_Example]]] = {}
    shapes_of: dict[int, Any] = {}
    for example in _examples(_distinct(graphs, size), inputs, labels):
        if id(graph := example.graph) not in shapes_of:
            kind = graph.max_states, tuple((k, g.arity) for k, g in graph.groups.items())
            flags = graph.is_chain, graph.is_forest, graph.is_region_graph
            shapes_of[id(graph)] = (kind, flags), tuple(graph.shapes.items())
        kind, shapes = shapes_of[id(graph)]
        kinds.setdefault(kind, {}).setdefault((shapes, signature(example.inputs)), []).append(
            example
        )
    parts = [part for by_shape in kinds.values() for part in _partition(list(by_shape.values()))]
    return Dataset(tuple(_bucket(part, weights, pad_inputs) for part in parts))


def check_lengths(graphs: Any, inputs: Any, labels: Any, weights: Any) -> int:
    """The number of examples."""
    if isinstance(inputs, Sequence) or getattr(inputs, "dtype", None) == np.dtype(object):
        sizes = {len(inputs)}
    else:
        sizes = {np.shape(leaf)[0] if np.ndim(leaf) else -1 for leaf in jax.tree.leaves(inputs)}
    if len(sizes) != 1 or min(sizes) < 1:
        raise ValueError(
            "inputs must be a non-empty list of examples, or arrays that share a leading axis of "
            "examples"
        )
    size = sizes.pop()
    for name, values in {"graphs": graphs, "labels": labels, "weights": weights}.items():
        if not (values is None or isinstance(values, Graph)) and len(values) != size:
            raise ValueError(f"there are {size} inputs but {len(values)} {name}")
    return size


def example_input(inputs: Any, index: int) -> Any:
    if isinstance(inputs, Sequence) or hasattr(inputs, "dtype"):
        return inputs[index]
    return jax.tree.map(lambda leaf: leaf[index], inputs)


def check_weights(weights: Any, size: int) -> Index:
    if not is_concrete(weights):
        return jnp.asarray(weights, float)
    weights = np.ones(size) if weights is None else np.asarray(weights, float)
    if weights.shape != (size,):
        raise ValueError(f"weights must have shape ({size},); got {weights.shape}")
    if (bad := np.flatnonzero(~((weights >= 0) & (weights < np.inf)))).size:
        raise ValueError(
            f"example {bad[0]} has weight {weights[bad[0]]}; weights must be finite and not "
            "negative"
        )
    return weights


def signature(tree: Any) -> tuple:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(np.shape(leaf) for leaf in leaves)


def _distinct(graphs: Graph | Sequence[Graph], size: int) -> list[Graph]:
    """A graph for each example, with equal graphs replaced by one object."""
    graphs = [graphs] * size if isinstance(graphs, Graph) else list(graphs)
    by_id: dict[int, Graph] = {}
    by_content: dict[Any, Graph] = {}
    for index, graph in enumerate(graphs):
        if not isinstance(graph, Graph):
            raise TypeError(f"graph {index} is a {type(graph).__name__}, not a Graph")
        if id(graph) not in by_id and is_concrete(graph):
            content = (
                np.asarray(x).tobytes() for x in jax.tree.leaves((graph.num_states, graph.groups))
            )
            by_id[id(graph)] = by_content.setdefault((signature(graph), *content), graph)
    return [by_id.get(id(graph), graph) for graph in graphs]


def _examples(graphs: list[Graph], inputs: Any, labels: Any) -> list[_Example]:
    def host(leaf: Any) -> Any:
        if sparse.issparse(leaf):
            return leaf.tocsr()
        return np.asarray(leaf) if is_concrete(leaf) else leaf

    def is_nested_list(node: Any) -> bool:
        return isinstance(node, list) and all(np.isscalar(x) or is_nested_list(x) for x in node)

    if not isinstance(inputs, Sequence):
        inputs = jax.tree.map(host, inputs)
    labels = host(labels) if isinstance(labels, jax.Array) else labels
    examples = []
    for index, graph in enumerate(graphs):
        own = jax.tree.map(host, example_input(inputs, index), is_leaf=is_nested_list)
        given = None
        if labels is not None:
            given = np.full(graph.num_variables, -1) if labels[index] is None else labels[index]
            given = check_evidence(graph, given, f"labels of example {index}")
        examples.append(_Example(index, graph, own, given))
    if any(e.labels is not None and e.labels.ndim == 2 for e in examples):
        examples = [e._replace(labels=as_mask(e.labels, e.graph.max_states)) for e in examples]
    if any(sparse.issparse(leaf) for leaf in jax.tree.leaves(examples[0].inputs)):
        per_example = (
            jax.tree.map(lambda x: row_width(x) if sparse.issparse(x) else 0, e.inputs)
            for e in examples
        )
        widths = jax.tree.map(lambda *all_widths: max(all_widths), *per_example)
        examples = [
            e._replace(
                inputs=jax.tree.map(lambda x, w: sparse_rows(x, w) if w else x, e.inputs, widths)
            )
            for e in examples
        ]
    return examples


def _partition(groups: list[list[_Example]]) -> list[list[list[_Example]]]:
    """Cut the groups, sorted by size, into the buckets cheapest to pad and compile."""

    def work(group: list[_Example]) -> int:
        return min(sum(map(math.prod, group[0].graph.shapes.values())), 2**40)

    groups = sorted(groups, key=work)
    before = np.cumsum([0, *map(len, groups)])
    costs, starts = np.zeros(len(groups) + 1), [0]
    for end, group in enumerate(groups, 1):
        options = costs[:end] + BUCKET_COST + float(work(group)) * (before[end] - before[:end])
        costs[end] = options.min()
        starts.append(int(options.argmin()))
    parts, end = [], len(groups)
    while end:
        parts.append(groups[starts[end] : end])
        end = starts[end]
    return parts[::-1]


def stack_padded(arrays: Sequence[Index], fill: Any = 0, shape: Axes | None = None) -> Index:
    """Stack arrays of one rank, padded to `shape` or else to the largest size on each axis."""
    if len({array.ndim for array in arrays}) > 1:
        raise ValueError("the examples' inputs differ in their number of axes")
    shape = shape or tuple(map(max, zip(*(array.shape for array in arrays), strict=True)))
    if not is_concrete(arrays):
        pads = ([(0, size - own) for size, own in zip(shape, x.shape, strict=True)] for x in arrays)
        return jnp.stack(
            [jnp.pad(x, pad, constant_values=fill) for x, pad in zip(arrays, pads, strict=True)]
        )
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(*{array.dtype for array in arrays}))
    stacked = np.full((len(arrays), *shape), fill, dtype)
    for index, array in enumerate(arrays):
        stacked[corner(index, array.shape)] = array
    return stacked


def stack_labels(labels: Sequence[Index], shapes: dict[str, Axes]) -> Index:
    is_mask = labels[0].ndim == 2
    return (
        stack_padded(labels, True, shapes[UNARY])
        if is_mask
        else stack_padded(labels, -1, shapes[UNARY][:1])
    )


def _is_complete(example: _Example) -> bool:
    if example.labels is None or not is_concrete(example.labels, example.graph.num_states):
        return False
    single = example.labels >= 0 if example.labels.ndim == 1 else example.labels.sum(1) == 1
    return bool(np.all(single | (example.graph.num_states == 0)))


def _bucket(groups: list[list[_Example]], weights: Index, pad_inputs: bool) -> Bucket:
    everyone = [example for group in groups for example in group]
    distinct = {id(example.graph): example.graph for example in everyone}
    place = {key: index for index, key in enumerate(distinct)}
    padded = pad_graphs(distinct.values())
    batches = []
    for group in [everyone] if pad_inputs else groups:
        shapes = (padded[0] if pad_inputs else group[0].graph).shapes
        ids = np.array([example.id for example in group], np.int32)
        inputs = jax.tree.map(lambda *x: stack_padded(x), *(example.inputs for example in group))
        labels = (
            None if group[0].labels is None else stack_labels([e.labels for e in group], shapes)
        )
        graph_ids = np.array([place[id(example.graph)] for example in group], np.int32)
        batches.append(Batch(inputs, labels, weights[ids], ids, graph_ids, tuple(shapes.items())))
    # Rounding the number of graphs up lets similar data sets share a compilation.
    spare = min(len(everyone), 1 << (len(padded) - 1).bit_length()) - len(padded)
    graphs = (
        jax.tree.map(lambda *x: np.stack(x + x[:1] * spare), *padded)
        if len(padded) > 1
        else padded[0]
    )
    sizes = np.array([graph.num_variables for graph in distinct.values()] + [0] * spare, np.int32)
    return Bucket(graphs, sizes, tuple(batches), len(padded) > 1, all(map(_is_complete, everyone)))
