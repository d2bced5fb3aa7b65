"""`predict` and `predict_marginals`, which run inference on every example of a data set.

A data set holds its examples in buckets, whose graphs are padded to one shape, and within those in
batches, whose inputs have one shape. This file undoes that grouping and padding for the caller.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from latentsp.algorithms.settings import Settings, check_settings
from latentsp.algorithms.solver import DEFAULT_SOLVER, Solver
from latentsp.core.arrays import is_concrete, resize
from latentsp.core.containers import by_position
from latentsp.core.meshes import without_ambient_mesh
from latentsp.core.status import report, worst
from latentsp.data import sharding
from latentsp.data.batches import Batch, Bucket, Dataset, check_dataset
from latentsp.data.mapping import BATCH, ModelFunction, call_model
from latentsp.graphs.graph import UNARY, Graph
from latentsp.learning.answers import (
    Hidden,
    PredictionBucket,
    Predictions,
    best_labellings,
    likeliest_states,
    marginals,
)
from latentsp.learning.criteria.base import Labels
from latentsp.learning.evaluation.examples import Params
from latentsp.learning.fit import Fit
from latentsp.model.counting import CountingArgument, default_counting
from latentsp.model.evidence import (
    allowed_states,
    at_padded_size,
    check_example_label,
    check_hidden,
    is_plain,
    pad_labels,
    refuse_shares,
)
from latentsp.model.shares import in_one_form


class _PredictionOptions(NamedTuple):
    """The options of inference, with their defaults filled in."""

    temperature: ArrayLike
    counting: CountingArgument
    solver: Solver
    allows_exact: bool  # with `counting=None`, a loopy graph may be solved exactly

    @classmethod
    def of(
        cls,
        params: Fit | Params,
        temperature: ArrayLike | None,
        counting: CountingArgument,
        solver: Solver | None,
    ) -> "_PredictionOptions":
        """What the caller gave; else what a `Fit` was trained with; else the defaults."""
        allows_exact = True
        if isinstance(params, Fit):
            temperature = params.temperature if temperature is None else temperature
            counting = params.counting if counting is None else counting
            solver = params.solver if solver is None else solver
            allows_exact = params.allows_exact
        temperature = 1.0 if temperature is None else temperature
        solver = DEFAULT_SOLVER if solver is None else solver
        return cls(temperature, counting, solver, allows_exact)

    def settings(self, graph: Graph) -> Settings:
        """The options checked against a graph, with the algorithm that they choose for it."""
        counting = self.counting
        if counting is None and not self.allows_exact:
            counting = default_counting(graph)  # naming counting numbers asks for message passing
        return check_settings(graph, self.temperature, counting, self.solver)


def predict(
    model: ModelFunction,
    params: Fit | Params,
    data: Dataset,
    *,
    joint: bool = False,
    evidence: Sequence[Labels] | None = None,
    hidden: Sequence[Hidden] | None = None,
    temperature: ArrayLike | None = None,
    counting: CountingArgument = None,
    solver: Solver | None = None,
    mesh: Mesh | None = None,
) -> list[np.ndarray]:
    """For each example, each variable's likeliest state.

    If those states together would break a hard constraint, take a huge negative score that stands
    for one, or miss the bounds of `Shares`, that example gets its best labelling instead.

    Args:
        model, mesh: as for `train`.
        params: a `Fit`, to predict as it was trained; or the parameters alone.
        data: from `dataset`. Its labels are ignored.
        joint: give every example's best labelling. Temperature 0 implies it.
        evidence: known labels for each example, in the form of `dataset`'s.
        hidden: for each example, an (N,) mask of variables to sum out; implies `joint`.
        temperature, counting, solver: as for `infer`. By default those of the `Fit`, or else
            `infer`'s own.

    Returns:
        A list of (N,) states in the order of the examples; -1 for padding and for variables that
        were summed out. If any example's status is not OK, there is a `StatusWarning`. Under `jit`,
        an example for which no labelling within the hard constraints was found is -1 throughout.

    Raises:
        ValueError: as for `infer`, and if `evidence` or `hidden` is not one for each example.
        TypeError: if `data` is not a `Dataset`, or `hidden` meets `Shares`.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]})
    >>> params = {"unary": np.array([[1.0, 0], [0, 1], [0, 1]]), "edges": np.zeros((2, 2))}
    >>> lsp.predict(lsp.linear, params, data)[0].tolist()
    [0, 1, 1]
    """
    options = _PredictionOptions.of(params, temperature, counting, solver)
    is_at_zero = is_concrete(options.temperature) and np.asarray(options.temperature) == 0
    if joint or hidden is not None or is_at_zero:
        # The best labelling needs no temperature, but any hidden variables are summed out at 1.
        options = options._replace(temperature=1.0)
        return _predict(model, params, data, best_labellings, evidence, hidden, options, mesh)
    return _predict(model, params, data, likeliest_states, evidence, None, options, mesh)


def predict_marginals(
    model: ModelFunction,
    params: Fit | Params,
    data: Dataset,
    *,
    evidence: Sequence[Labels] | None = None,
    temperature: ArrayLike | None = None,
    counting: CountingArgument = None,
    solver: Solver | None = None,
    mesh: Mesh | None = None,
) -> list[np.ndarray]:
    """For each example, its variables' marginals.

    Args:
        model, params, data, evidence, temperature, counting, solver, mesh: as for `predict`.

    Returns:
        A list of (N, K) arrays in the order of the examples; 0 for padding.

    Raises:
        ValueError, TypeError: as for `predict`.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]}, [[0, -1, 1]])
    >>> params = {"unary": np.zeros((3, 2)), "edges": np.zeros((2, 2))}
    >>> lsp.predict_marginals(lsp.linear, params, data)[0].round(2).tolist()
    [[0.5, 0.5], [0.5, 0.5], [0.5, 0.5]]
    """
    options = _PredictionOptions.of(params, temperature, counting, solver)
    return _predict(model, params, data, marginals, evidence, None, options, mesh)


def _graph_sizes(bucket: Bucket, batch: Batch) -> np.ndarray:
    """The number of variables in each example's graph, before the data set padded it."""
    return np.asarray(bucket.sizes)[np.asarray(batch.graph_ids)]


def _output_sizes(model: ModelFunction, params: Params, bucket: Bucket, batch: Batch) -> np.ndarray:
    """How many variables to return for each example of a batch.

    Padding that the data set added is always cut off. Padding that the caller added to a graph is
    kept only if the inputs are padded too, as the size of the model's unary scores shows.
    """
    sizes = _graph_sizes(bucket, batch)
    if not (batch.is_padded and is_concrete(bucket.graphs.num_states)):
        return sizes

    def unary(inputs: Any) -> jax.Array | None:
        # The first result is the potentials; the second is any running statistics.
        return call_model(model, params, inputs, key=None)[0].get(UNARY)

    # The axis is named because a network's BatchNorm may refer to it.
    scores = jax.eval_shape(jax.vmap(unary, axis_name=BATCH, axis_size=len(batch)), batch.inputs)
    if scores is None or scores.shape[1] == sizes.max():
        return sizes
    # Variables that are padding come last, and have no states.
    num_states = np.atleast_2d(bucket.graphs.num_states)[np.asarray(batch.graph_ids)]
    return np.array([len(np.trim_zeros(row, "b")) for row in num_states])


def _stack_masks(
    bucket: Bucket, evidence: Sequence[Labels] | None, hidden: Sequence[Hidden] | None
) -> list[tuple[Labels, Hidden]]:
    """For each batch, its examples' evidence and hidden variables: checked, padded and stacked.

    The arguments have one entry for each example of the whole data set.
    """
    shapes, batches = bucket.graph(0).shapes, bucket.batches
    if evidence is None and hidden is None:
        # A mask that allows every state lets calls with and without evidence share a program.
        return [
            (np.ones((len(batch), *shapes[UNARY]), bool) if is_concrete(batch) else None, None)
            for batch in batches
        ]
    graphs, labels, hidden_masks = [], [], []
    for batch in batches:
        distinct = {i: bucket.graph(i) for i in np.unique(batch.graph_ids).tolist()}
        ids = batch.ids.tolist(), batch.graph_ids.tolist()
        for index, graph_id, size in zip(*ids, _graph_sizes(bucket, batch), strict=True):
            # Check against the graph at the size that the caller gave it. `is_one_of_many` says
            # that the caller padded it, so that evidence may also come at its unpadded size.
            counts = distinct[graph_id].num_states[:size]
            graph = replace(distinct[graph_id], num_states=counts, is_one_of_many=batch.is_padded)
            given = None if evidence is None else evidence[index]
            given = check_example_label(graph, given, f"evidence of example {index}")
            mask = None
            if hidden is not None:
                refuse_shares(given, "marginal MAP")  # raises for bounds on states' frequencies
                mask = check_hidden(graph, at_padded_size(graph, hidden[index], fill=False))
                mask = resize(np.zeros(0, bool) if mask is None else mask, shapes[UNARY][:1])
            graphs.append(graph)
            # States and masks become (N, K) masks; soft labels and bounds stay as they are.
            labels.append(allowed_states(graph, given) if is_plain(given) else given)
            hidden_masks.append(mask)
    # Evidence of different kinds is converted to one kind, so that it can be stacked.
    padded = (pad_labels(x, shapes) for x in in_one_form(graphs, labels))
    rows = zip(padded, hidden_masks, strict=True)  # each batch takes the next rows in turn
    return [
        jax.tree.map(lambda *x: np.stack(x), *itertools.islice(rows, len(batch)))
        for batch in batches
    ]


@without_ambient_mesh  # ignores any `jax.set_mesh`, since this places its arrays itself
def _predict(
    model: ModelFunction,
    params: Fit | Params,
    data: Dataset,
    predict_bucket: Callable[[PredictionBucket], Predictions],
    evidence: Sequence[Labels] | None,
    hidden: Sequence[Hidden] | None,
    options: _PredictionOptions,
    mesh: Mesh | None,
) -> list[np.ndarray]:
    """Run `predict_bucket` on every bucket, and return the results in the examples' order."""
    check_dataset(data)
    params = params.params if isinstance(params, Fit) else params
    evidence, hidden = by_position(evidence), by_position(hidden)  # ignore any pandas index
    for name, values in {"evidence": evidence, "hidden": hidden}.items():
        if values is not None and len(values) != len(data):
            raise ValueError(
                f"{name} must have one entry for each of the {len(data)} examples; got "
                f"{len(values)}"
            )
    # Spread the examples and their masks over the devices, and copy the parameters to each.
    mesh = sharding.local_mesh(mesh)
    masks = [
        tuple(
            sharding.shard_round_robin(of_batch, mesh)
            for of_batch in _stack_masks(bucket, evidence, hidden)
        )
        for bucket in data.buckets
    ]
    sharded_data, params = sharding.shard_dataset(data, mesh), sharding.replicate(params, mesh)
    results: list = [None] * len(data)
    statuses = []
    for bucket, sharded, its_masks in zip(data.buckets, sharded_data.buckets, masks, strict=True):
        settings = options.settings(bucket.graph(0))
        part = PredictionBucket(model, params, bucket, sharded, its_masks, settings, mesh)
        for batch, (values, status, _) in zip(bucket.batches, predict_bucket(part), strict=True):
            statuses.append(status.max())
            sizes = _output_sizes(model, params, bucket, batch)
            for index, row, size in zip(np.asarray(batch.ids), values, sizes, strict=True):
                results[index] = row[:size]
    report(worst(*statuses), "predict")  # raises for bad input, and warns of other failures
    return results
