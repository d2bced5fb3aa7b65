"""What an estimator trains on: its targets, and a data set of a padded size.

JAX compiles a program for each shape. Small training sets are therefore padded, in their numbers of
examples, features and states, so that fits on folds of the same data reuse one compiled program.
"""

from typing import NamedTuple

import numpy as np

from latentsp.core.arrays import resize
from latentsp.core.sizes import padded_size
from latentsp.data.batches import Dataset
from latentsp.data.dataset import dataset
from latentsp.data.mapping import ModelFunction
from latentsp.estimators.labels.encoding import EncodedLabels
from latentsp.estimators.linear import Inputs, Weights
from latentsp.graphs.builders import factor_graph
from latentsp.graphs.graph import Graph
from latentsp.model.shares import Shares

# Work is a rough count of the array entries that one training step handles. Beyond this much,
# training on padding costs more than compiling again does.
MAX_PADDED_WORK = 2**21
LOOPY_WORK_FACTOR = 16  # A training step is about this many times dearer on a loopy graph.


def padded_if_cheap(size: int, work_per_item: int) -> int:
    """Round `size` up to one of a few standard sizes, unless a training step then costs much."""
    padded = padded_size(size)
    return padded if padded * work_per_item <= MAX_PADDED_WORK else size


class Targets(NamedTuple):
    """What the model is to be fitted to."""

    labels: list[EncodedLabels]  # for each example: allowed states, log-likelihoods or bounds
    weights: np.ndarray  # (examples,) sample weights
    offset: np.ndarray  # (states,) added to the unary scores in training only, for class weights
    shares: Shares | None  # bounds on the fraction of the whole training set in each class


class TrainingSetup(NamedTuple):
    """A model and a data set that are ready for `train`, and how they were padded."""

    model: ModelFunction  # (weights, one example's inputs) -> potentials
    data: Dataset
    zero_params: Weights  # zeros in the shapes of the estimator's weights, without padding
    edge_features: dict[str, list[np.ndarray]]  # for each group of edges, each example's features
    spare_states: int = 0  # unused states that were added as padding
    has_separator: bool = False  # whether one more state separates sequences that lie end to end
    fixed_edges: Weights | None = None  # the edges' weights, if `data` leaves the edges out


def refuse_unlearnable(
    classes: np.ndarray, masks: list[np.ndarray], lacks_outside_tag: bool = False
) -> None:
    """Raise if most labels are unknown and some class is never named, as it would not be predicted.

    Args:
        classes: the classes that were found in the labels.
        masks: each example's (variables, classes) allowed classes.
        lacks_outside_tag: the classes are entity tags, and "O" is not even among them.
    """
    allowed = np.concatenate(masks)
    is_known = ~allowed.all(1)
    # With a single class every label looks unknown, and the real unknowns must be another class.
    has_one_class = len(classes) == 1
    # Pass if most labels are known. Also pass if none is, which training itself refuses.
    if is_known.mean() > 0.5 or not (is_known.any() or has_one_class):
        return
    unnamed = classes[~allowed[is_known].any(0)].tolist() if is_known.any() else []
    if unnamed or has_one_class or lacks_outside_tag:
        name = unnamed[0] if unnamed else "O"
        raise ValueError(
            f"most labels are unknown, and none says where the class {name!r} is, so it would "
            f"never be predicted. Give its share of all the labels, as class_shares="
            f"{{{name!r}: 0.8}}, or label some of it"
        )


def without_edges(graphs: list[Graph], inputs: list[Inputs]) -> tuple[list[Graph], list[Inputs]]:
    """Remove every edge and its features. Each group of edges keeps its name, but is empty."""
    bare_graphs, bare_inputs = [], []
    for graph, x in zip(graphs, inputs, strict=True):
        # A group is a set of edges with the same weights, and `scopes` has their node indices.
        no_edges = {group: edges[:0] for group, edges in graph.scopes.items()}
        bare_graphs.append(factor_graph(graph.num_states, no_edges))
        bare_inputs.append(x | {group: x[group][:0] for group in graph.groups if group in x})
    return bare_graphs, bare_inputs


def padded_training_set(
    graphs: list[Graph], inputs: list[Inputs], targets: Targets, max_unary_entries: int
) -> Dataset:
    """The examples as a data set. A small one is padded with copies of its last, of weight 0.

    `max_unary_entries` is the largest example's number of variables times the number of states.
    """
    size = padded_if_cheap(len(graphs), LOOPY_WORK_FACTOR * max_unary_entries)

    def padded(items: list) -> list:
        return items + items[-1:] * (size - len(items))

    return dataset(
        padded(graphs),
        padded([x | {"offset": targets.offset} for x in inputs]),
        padded(targets.labels),
        resize(targets.weights, [size]),
        pad_inputs=True,  # Examples of different sizes get their features padded with zeros.
        shares=targets.shares,
    )
