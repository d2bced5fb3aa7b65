"""`HiddenCRF`, which gives one class to a whole sequence or graph.

Each class has several hidden states, and each variable takes one state. Edges forbid neighbours to
take states of different classes, so all the variables of an example have the same class. The
example's label is therefore put on its first variable, and the prediction is read from there.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from latentsp.core.axes import HostOrDevice
from latentsp.core.containers import by_position
from latentsp.data.mapping import ModelFunction
from latentsp.estimators.base import BaseCRF, GraphsAndInputs, with_shared_docs
from latentsp.estimators.features.reading import FeatureTable, ListedX
from latentsp.estimators.features.rows import FeatureRows, GivenRows
from latentsp.estimators.graph import list_graph_examples, pairwise_graph, read_graphs
from latentsp.estimators.labels.values import VariableLabel, as_label_list
from latentsp.estimators.labels.votes import Votes
from latentsp.estimators.linear import Inputs, Weights, pairwise_model
from latentsp.estimators.scorers import label_hits, weighted_accuracy
from latentsp.estimators.sequences import SequenceCRF
from latentsp.estimators.training.preparation import Targets, TrainingSetup
from latentsp.graphs.graph import Graph


def _block_diagonal(class_tables: HostOrDevice, fill: float) -> Array:
    """Lay (..., classes, S, S) tables along the diagonal of a (..., classes × S, classes × S) one.

    The entries for two states of different classes are `fill`.
    """
    *leading, num_classes, per_class, _ = class_tables.shape
    # The result is built with the axes (..., first class, its state, second class, its state).
    is_same_class = jnp.eye(num_classes, dtype=bool)[(None,) * len(leading)][..., None, :, None]
    table = jnp.where(is_same_class, class_tables[..., None, :], fill)
    return table.reshape(*leading, num_classes * per_class, num_classes * per_class)


def hidden_model(params: Weights, x: Inputs) -> dict:
    """One example's linear potentials, in which no edge may join states of different classes.

    `params["edges"]` is (..., classes, S, S), for S states in each class. `pairwise_model` takes
    tables over all the states, and adds "forbidden" to each of them.
    """
    class_tables = params["edges"]
    forbidden = _block_diagonal(jnp.zeros(class_tables.shape[-3:]), -jnp.inf)
    tables = _block_diagonal(class_tables, 0)
    return pairwise_model(params | {"edges": tables, "forbidden": forbidden}, x)


def _is_graph(example: object) -> bool:
    """Whether an example is a tuple (node features, edges, ...), and not a sequence of rows."""
    if not isinstance(example, tuple) or len(example) not in (2, 3):
        return False
    edges = example[1]  # In a sequence, this would be one row of features.
    return isinstance(edges, Iterator) or np.ndim(edges) == 2 or np.shape(edges) == (0,)


def _is_table(X: Any) -> bool:
    """Whether each example of X is one row of features, and not a sequence or a graph."""
    if not isinstance(X, list | tuple):  # An array of sequences has three axes.
        return sparse.issparse(X) or np.asarray(X).ndim != 3
    if not X or isinstance(X[0], Iterator) or _is_graph(X[0]):
        return False
    first = X[0]
    if hasattr(first, "shape"):
        return len(first.shape) < 2
    if isinstance(first, Mapping) or np.isscalar(first):
        return True
    return len(first) > 0 and np.isscalar(first[0])


def _has_graphs(X: ListedX) -> bool:
    """Whether a checked X holds graphs. A `FeatureTable` has one row for each example instead."""
    return not isinstance(X, FeatureTable) and _is_graph(X[0])


def _read_example_classes(y: Any) -> list[VariableLabel]:
    """One label for each example. As in scikit-learn, an array of floats must look like classes."""
    y = by_position(y)  # A Series becomes an array or a list, and an iterator a list.
    if not isinstance(y, list | tuple | np.ma.MaskedArray | Mapping | set):
        y = column_or_1d(np.asarray(y), warn=True)
        if y.dtype.kind == "f":
            check_classification_targets(y[np.isfinite(y)])
    # `Votes` holds the labels that several noisy sources gave to one example.
    if isinstance(y, list | tuple | np.ndarray) and any(isinstance(label, Votes) for label in y):
        raise ValueError("HiddenCRF cannot take Votes; give each example a dict of probabilities")
    return as_label_list(y)


@with_shared_docs
@dataclass(eq=False, repr=False, kw_only=True)
class HiddenCRF(ClassifierMixin, SequenceCRF):
    """A classifier whose classes each have hidden states, by default 3, on a sequence or a graph.

    Each example of X is a sequence as for `ChainCRF`, or a tuple as for `GraphCRF`. X may also be
    a plain (examples, features) table. y has one label for each example.

    >>> from latentsp.estimators import HiddenCRF
    >>> X = [[[-1.0], [0.0], [1.0]], [[1.0], [0.0], [-1.0]]]
    >>> HiddenCRF(regularization=0.01).fit(X, ["rise", "fall"]).predict(X).tolist()
    ['rise', 'fall']
    """

    states_per_label: int = 3

    # The private methods override hooks that `BaseCRF` calls when it fits and predicts. Through
    # `super()` they reach `SequenceCRF`, which handles examples that are sequences.

    @property
    def _model(self) -> ModelFunction:
        """The function from the weights and one example's inputs to its potentials."""
        return hidden_model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def _listed(self, X: Any) -> ListedX:
        """Check X, which holds graphs, sequences, or single rows (sequences of length 1)."""
        X = X if getattr(X, "ndim", 1) > 1 or hasattr(X, "columns") else by_position(X)
        if _is_table(X):
            return FeatureTable.of(X)  # This wraps a float32 matrix, or a list of dicts.
        return list_graph_examples(X) if len(X) and _is_graph(X[0]) else super()._listed(X)

    def _node_features(self, X: list) -> list[GivenRows]:
        """Each example's rows of node features, as the user gave them."""
        return [example[0] for example in X] if _has_graphs(X) else X

    def _read(self, X: ListedX, *, is_first: bool = False, grow: bool = False) -> FeatureRows:
        """Stack all the node features in one matrix, and refuse an example that has no rows."""
        rows = super()._read(X, is_first=is_first, grow=grow)
        if 0 in rows.sizes:
            raise ValueError(f"example {rows.sizes.index(0)} is empty, so it has no class")
        return rows

    def _read_labels(self, X: ListedX, y: Any, is_training: bool) -> list[list[VariableLabel]]:
        """Put each example's label on its first variable. The edges pass it on to the others."""
        labels = _read_example_classes(y)
        if len(labels) != len(X):
            raise ValueError(f"X has {len(X)} examples and y has {len(labels)}")
        sizes = [1] * len(X)
        if not isinstance(X, FeatureTable):
            sizes = [x.shape[0] if sparse.issparse(x) else len(x) for x in self._node_features(X)]
        return [[label] + [None] * (size - 1) for label, size in zip(labels, sizes, strict=True)]

    def _offset(self, odds: np.ndarray) -> np.ndarray:
        """Return zeros, and keep the (classes,) `odds` from `class_weight` for prediction.

        Other estimators apply class weights by this offset to the unary scores in training. It
        would count once for each variable, but here a class weight counts once per example.
        """
        self._odds = odds
        return np.zeros(self._num_states)

    def _refuse_unlearnable(self, masks: list[np.ndarray]) -> None:
        """Skip the check for mostly unknown labels, since only first variables ever have one."""

    def _training_setup(self, X: ListedX, rows: FeatureRows, targets: Targets) -> TrainingSetup:
        """The model and data set to train on. Only sequences are packed end to end on chains."""
        if targets.shares is not None:
            raise ValueError("HiddenCRF labels whole examples, and cannot take class_shares")
        if _has_graphs(X):
            return BaseCRF._training_setup(self, X, rows, targets)
        return super()._training_setup(X, rows, targets)

    def _examples(self, X: ListedX, rows: FeatureRows, is_training: bool) -> GraphsAndInputs:
        """Each example's chain or connected graph, and its features as inputs for the model."""
        # The weights of the edges are (classes, states, states) after a fit on sequences. After a
        # fit on graphs, they also have a first axis of edge features.
        if not _has_graphs(X):
            if not is_training and self.params_["edges"].ndim > 3:
                raise ValueError("the estimator was fitted on graphs, but these are sequences")
            return super()._examples(X, rows, is_training)
        if not is_training and self.params_["edges"].ndim == 3:
            raise ValueError("the estimator was fitted on sequences, but these are graphs")

        # Edge features must keep the number that they had in training.
        must_match_training = not is_training and len(X[0]) == 3
        expected_shape = self.params_["edges"].shape[:1] if must_match_training else None
        graphs, inputs = read_graphs(self, X, rows, is_training, expected_shape)

        # Link each graph's connected components by edges whose features are 0. Such an edge scores
        # nothing, but still makes its two ends take the same class.
        for i, (size, x) in enumerate(zip(rows.sizes, inputs, strict=True)):
            # Without given features, every edge has the single feature 1.
            x.setdefault("edges", np.ones((graphs[i].groups["edges"].size, 1)))
            # `depth` is the distance from the root of a search, and each component has one root.
            roots = np.flatnonzero(graphs[i].depth == 0)
            links = np.stack([roots[:-1], roots[1:]], 1)
            if len(links):
                edges = np.concatenate([graphs[i].scopes["edges"], links])  # (edges, 2) indices
                graphs[i] = pairwise_graph(i, size, edges, self._num_states)
            x["edges"] = np.pad(x["edges"], ((0, len(links)), (0, 0)))
        return graphs, inputs

    def _zero_params(self, graph: Graph, inputs: Inputs) -> Weights:
        """Zero weights, in which the edges have one small table for the states of each class."""
        params, per_class = super()._zero_params(graph, inputs), self.states_per_label_
        edge_feature_shape = params["edges"].shape[:-2]
        shape = (*edge_feature_shape, len(self.classes_), per_class, per_class)
        return params | {"edges": np.zeros(shape)}

    def _transitions(self) -> np.ndarray:
        """The (states, states) table of an edge whose features are all 1; 0 between classes."""
        weights = self.params_["edges"]
        class_tables = weights.reshape(-1, *weights.shape[-3:]).sum(0)
        return np.asarray(_block_diagonal(class_tables, 0))

    def _class_probabilities(self, X: Any, known: Any) -> np.ndarray:
        """(examples, classes) probabilities, given the `known` labels or None."""
        marginals = super().predict_proba(X, known=known)  # (variables, classes) for each example
        # All the variables of an example have the same class, so the first one speaks for them.
        of_first = np.reshape([example[0] for example in marginals], (-1, len(self.classes_)))
        weighted = of_first.astype(float) * self._odds  # This applies `class_weight`.
        return weighted / weighted.sum(1, keepdims=True)

    def predict_proba(self, X: Any) -> Any:  # type: ignore[override]
        """(examples, classes) probabilities for X, in the order of `classes_`."""
        return self._class_probabilities(X, known=None)

    def predict(self, X: Any) -> Any:  # type: ignore[override]
        """(examples,) classes for X."""
        return self.predict_labels(X, None)

    def predict_labels(self, X: Any, y: Any) -> Any:
        """(examples,) classes, given X and whatever y says: a set, probabilities or nothing."""
        check_is_fitted(self)
        if self.temperature_ == 0:  # There are no probabilities, so use the best labelling.
            labellings = self._predict_indices(self._listed(X), known=y, joint=True)
            return self.classes_[[indices[0] for indices in labellings]]
        return self.classes_[self._class_probabilities(X, known=y).argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The fraction of X's labelled examples that get their class in y, by `sample_weight`."""
        predicted, labels = self.predict(X).tolist(), _read_example_classes(y)
        # Each example is scored as one variable. A guess is right if it is the label, is in its
        # set, or is likeliest in its probabilities.
        hits = label_hits([[guess] for guess in predicted], [[label] for label in labels])
        return weighted_accuracy(hits, sample_weight)
