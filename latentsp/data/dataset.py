"""Check examples as users give them, and make a data set of them.

A data set stacks examples whose inputs have one shape into a *batch*, and holds batches whose
graphs are padded to one shape in a *bucket*.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from latentsp.core.arrays import is_concrete
from latentsp.core.axes import HostOrDevice
from latentsp.core.containers import by_position, check_range, common_columns, unmasked
from latentsp.core.pytree import signature
from latentsp.data.batches import Batch, Bucket, Dataset, ModelInputs
from latentsp.data.bucketing import CheckedExample, into_buckets
from latentsp.data.overall import check_overall_shares
from latentsp.data.sparse import row_width, sparse_rows
from latentsp.graphs.graph import Graph
from latentsp.model.evidence import (
    GivenLabel,
    as_labels,
    check_evidence,
    check_example_label,
    clipped_to,
    is_plain,
)
from latentsp.model.potentials import grid_shape
from latentsp.model.shares import Shares, in_one_form

NOT_NUMBERS = "OUSMm"  # NumPy's dtype kinds for objects, text, bytes, dates and durations


def dataset(
    graphs: Graph | Sequence[Graph],
    inputs: ModelInputs = None,
    labels: GivenLabel = None,
    weights: Any = None,
    *,
    pad_inputs: bool = False,
    shares: Shares | None = None,
) -> Dataset:
    """Check examples and stack them for training or prediction.

    Args:
        graphs: one graph for all, or one for each example.
        inputs: a list with any pytree of arrays for each example, which may be ragged; or an array
            or dict of arrays with a leading axis of examples. SciPy sparse matrices stay sparse:
            the model can multiply them, as `x @ weights`. With None the model gets None, and the
            labels, graphs or weights count the examples; if none of them does, there is one.
        labels: for each example, (N,) states with -1 for unknown, an (N, K) mask of the allowed
            states, `Shares`, a `Likelihood`, or None if nothing is known.
        weights: (examples,) non-negative; an example with weight 2 counts twice.
        pad_inputs: pad inputs with zeros to the largest shape in their bucket, so that the model
            compiles a few times, not once for each shape. Only for a model that computes each row
            of its potentials from the same row of its inputs.
        shares: `Shares` that bound each state's expected share of all the variables together, in
            training. Its `sizes`, if any, are a list with an (N,) array for each example. `train`
            refuses it with `batch_size`, with several processes, and at temperature 0.

    Returns:
        A `Dataset`.

    Raises:
        ValueError: if there is no example, the lengths differ, a label does not fit its graph, a
            weight is negative or not finite, or an input is beyond JAX's 32-bit types; and if the
            labels cannot meet `shares`.
        TypeError: if one of `graphs` is not a `Graph`, or `shares` is not `Shares`.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> graphs, inputs = [lsp.chain(3, 2), lsp.chain(2, 2)], [np.ones((3, 4)), np.ones((2, 4))]
    >>> len(lsp.dataset(graphs, inputs, [[0, -1, 1], [1, 1]]))
    2
    """
    # Iterators and pandas objects become lists or arrays, which are indexed by position.
    graphs, inputs, labels, weights = map(by_position, (graphs, inputs, labels, weights))
    size = check_lengths(graphs, inputs, labels, weights)
    weights = check_weights(weights, size)
    is_listed = isinstance(inputs, list | tuple)
    if shares is not None and labels is None:  # the bounds alone are something to train on
        labels = [None] * size
    is_traced = not is_concrete(inputs, labels)
    if isinstance(graphs, Graph) and not is_listed and is_traced and shares is None:
        return _traced(graphs, inputs, labels, weights)
    examples = _examples(_distinct(graphs, size), inputs, labels)
    _check_ranges({f"inputs of example {e.id}": e.inputs for e in examples})
    if pad_inputs:
        _check_image_widths(examples)
    if shares is not None:
        examples, shares = check_overall_shares(shares, examples, weights)
    return Dataset(into_buckets(_with_sparse_rows(examples), weights, pad_inputs), shares)


def _traced(
    graph: Graph, inputs: ModelInputs, labels: GivenLabel, weights: HostOrDevice
) -> Dataset:
    """A data set of traced arrays on one graph. They are stacked already, and form one batch."""
    _check_ranges({"inputs": inputs})
    if labels is not None:
        labels = as_labels(labels) if is_plain(labels) else labels
        labels = jax.tree.map(clipped_to, labels)  # or `vmap` could wrap 64-bit integers round
        labels = jax.vmap(lambda label: check_evidence(graph, label, "labels"))(labels)
    ids = np.arange(len(weights), dtype=np.int32)
    # A batch also holds each example's index, its graph's index (0), and the potentials' shapes.
    batch = Batch(inputs, labels, weights, ids, np.zeros_like(ids), tuple(graph.shapes.items()))
    sizes = np.array([graph.num_variables])
    # `is_stacked` is for several graphs, and `is_complete` for labels known to fix every variable.
    return Dataset((Bucket(graph, sizes, (batch,), is_stacked=False, is_complete=False),))


def _count_inputs(inputs: ModelInputs) -> int:
    """The number of examples in a list, or in a pytree of arrays with a leading axis of them."""
    if isinstance(inputs, Sequence):
        sizes = {len(inputs)}
    else:
        sizes = {np.shape(leaf)[0] if np.ndim(leaf) else -1 for leaf in jax.tree.leaves(inputs)}
    if len(sizes) != 1 or min(sizes) < 1:
        raise ValueError(
            "inputs must be a non-empty list of examples, arrays that share a leading axis of "
            "examples, or None"
        )
    return sizes.pop()


def check_lengths(
    graphs: Graph | Sequence[Graph], inputs: ModelInputs, labels: GivenLabel, weights: Any
) -> int:
    """The number of examples, on which all the arguments that list examples must agree."""
    counts = [] if inputs is None else [(_count_inputs(inputs), "inputs")]
    for name, values in {"graphs": graphs, "labels": labels, "weights": weights}.items():
        # `is_plain` makes each argument one leaf, except a `Label` such as `Shares`, whose fields
        # each list the examples.
        for listed in jax.tree.leaves(values, is_leaf=is_plain):
            if not (listed is None or isinstance(listed, Graph)):
                counts.append((len(listed), name))
    size, first = counts[0] if counts else (1, "graph")
    for count, name in counts:
        if count != size:
            raise ValueError(f"there are {size} {first} but {count} {name}")
    if not size:
        raise ValueError(f"there are no {first}; a data set needs at least one example")
    return size


def example_input(inputs: ModelInputs, index: int) -> ModelInputs:
    """One example's inputs, from a list, an array, or a pytree of arrays and data frames."""
    if isinstance(inputs, Sequence) or hasattr(inputs, "dtype"):
        return inputs[index]
    return jax.tree.map(lambda x: x.iloc[index] if hasattr(x, "iloc") else x[index], inputs)


def example_labels(labels: GivenLabel, index: int) -> GivenLabel:
    """One example's label, from a list, an array, or a `Label` with a leading axis of examples."""
    return jax.tree.map(lambda x: None if x is None else x[index], labels, is_leaf=is_plain)


def check_weights(weights: Any, size: int) -> HostOrDevice:
    """The weights of `size` examples as floats, by default 1. Traced weights are not checked."""
    if not is_concrete(weights):
        return jnp.asarray(weights, float)
    weights = np.ones(size) if weights is None else unmasked(by_position(weights), "weights")
    is_list = isinstance(weights, list | tuple)  # which may be ragged, and so not an array
    if any(map(np.ndim, weights)) if is_list else np.asarray(weights).ndim > 1:
        raise ValueError(
            f"weights must have shape ({size},): one number for each example, not for each variable"
        )
    weights = np.asarray(weights, float)
    if weights.shape != (size,):
        raise ValueError(f"weights must have shape ({size},); got {weights.shape}")
    if (bad := np.flatnonzero(~((weights >= 0) & (weights < np.inf)))).size:
        raise ValueError(
            f"example {bad[0]} has weight {weights[bad[0]]}; weights must be finite and not "
            "negative"
        )
    check_range(weights, "weights")  # refuses values that would overflow JAX's floating type
    return weights


def _distinct(graphs: Graph | Sequence[Graph], size: int) -> list[Graph]:
    """A graph for each example. Equal graphs become one object, which is then stored only once."""
    graphs = [graphs] * size if isinstance(graphs, Graph) else list(graphs)
    by_id: dict[int, Graph] = {}
    by_content: dict[Hashable, Graph] = {}
    for index, graph in enumerate(graphs):
        if not isinstance(graph, Graph):
            raise TypeError(f"graph {index} is a {type(graph).__name__}, not a Graph")
        if id(graph) not in by_id and is_concrete(graph):
            arrays = jax.tree.leaves((graph.num_states, graph.groups))
            # The graph's pytree structure and shapes, and then the values that define it.
            content = signature(graph), *(np.asarray(x).tobytes() for x in arrays)
            by_id[id(graph)] = by_content.setdefault(content, graph)
    return [by_id.get(id(graph), graph) for graph in graphs]


def _as_numbers(leaf: ModelInputs) -> ModelInputs:
    """One leaf of the inputs as a NumPy array of numbers, unless it is sparse or traced."""
    if sparse.issparse(leaf):
        return leaf.tocsr()
    if not is_concrete(leaf):
        return leaf
    array = np.asarray(unmasked(leaf, "inputs"))
    if array.dtype.kind not in NOT_NUMBERS:
        return array
    if array.dtype == object and array.ndim == 1 and all(map(np.ndim, array)):
        return array  # it holds an array for each example, and each is converted later
    array = np.array(array.tolist())  # the objects may all be numbers, as in a mixed data frame
    if array.dtype.kind in NOT_NUMBERS:
        raise ValueError(
            "inputs must hold numbers, and these hold text, dates, missing values or integers "
            "beyond 64 bits"
        )
    return array


def _is_nested_list(node: object) -> bool:
    """Whether this is an array written as lists of scalars, and so is one leaf of the inputs."""
    return isinstance(node, list) and all(np.isscalar(x) or _is_nested_list(x) for x in node)


def _examples(graphs: list[Graph], inputs: ModelInputs, labels: GivenLabel) -> list[CheckedExample]:
    """Split the inputs and labels by example, check them, and make the labels alike to stack."""
    if not isinstance(inputs, Sequence):
        inputs = jax.tree.map(_as_numbers, inputs)
    else:  # where the examples hold data frames, their columns must agree
        for leaves in itertools.zip_longest(*map(jax.tree.leaves, inputs)):
            common_columns(leaves, "inputs")
    labels = _as_numbers(labels) if isinstance(labels, jax.Array) else labels
    examples = []
    for index, graph in enumerate(graphs):
        arrays = jax.tree.map(_as_numbers, example_input(inputs, index), is_leaf=_is_nested_list)
        label = None
        if labels is not None:
            label = example_labels(labels, index)
            label = np.full(graph.num_variables, -1) if label is None else label
            label = check_example_label(graph, label, f"labels of example {index}")
        examples.append(CheckedExample(index, graph, arrays, label))
    if labels is None:
        return examples
    alike = in_one_form(graphs, [example.labels for example in examples])
    return [example._replace(labels=label) for example, label in zip(examples, alike, strict=True)]


def _check_ranges(inputs: dict[str, ModelInputs]) -> None:
    """Refuse values that would wrap or overflow in JAX's types. The keys name inputs in errors."""
    leaves = [
        (name, path, leaf)
        for name, tree in inputs.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
        if isinstance(leaf, np.ndarray) or sparse.issparse(leaf)
    ]
    # Unsigned integers become signed if they are stacked with another example's signed ones.
    signed = {path for _, path, leaf in leaves if leaf.dtype.kind == "i"}
    for name, path, leaf in leaves:
        if sparse.issparse(leaf):
            check_range(leaf.data, name, float)
        else:
            check_range(leaf, name, int if leaf.dtype.kind == "u" and path in signed else None)


def _check_image_widths(examples: list[CheckedExample]) -> None:
    """Refuse to pad inputs that have the shape of their example's grid, if the widths differ.

    A grid numbers its variables row by row, so padding an image on the right would move its pixels
    away from their variables.
    """
    graphs = {id(example.graph): example.graph for example in examples}
    grids = {key: grid_shape(graph.shapes) for key, graph in graphs.items()}  # () if not a grid
    widths = {
        grid[1:]
        for example in examples
        if (grid := grids[id(example.graph)])
        for leaf in jax.tree.leaves(example.inputs)
        if any(leaf.shape[axis : axis + len(grid)] == grid for axis in range(leaf.ndim))
    }
    if len(widths) > 1:
        raise ValueError(
            "pad_inputs cannot pad images of different widths; flatten each to (pixels, features), "
            "or leave pad_inputs out"
        )


def _with_sparse_rows(examples: list[CheckedExample]) -> list[CheckedExample]:
    """Pad every row of a sparse input to the most values that any stores, so that they stack."""

    def width(*leaves: ModelInputs) -> int:
        """The most stored values in a row of this input, over all examples; 0 if it is dense."""
        if len(kinds := set(map(sparse.issparse, leaves))) > 1:
            raise ValueError("an input is sparse in some examples and dense in others")
        return max(map(row_width, leaves)) if kinds.pop() else 0

    inputs = [example.inputs for example in examples]
    if not any(map(sparse.issparse, jax.tree.leaves(inputs))):
        return examples
    widths = jax.tree.map(width, *inputs)

    def packed(tree: ModelInputs) -> ModelInputs:
        return jax.tree.map(lambda leaf, w: sparse_rows(leaf, w) if w else leaf, tree, widths)

    return [example._replace(inputs=packed(example.inputs)) for example in examples]
