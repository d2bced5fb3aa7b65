"""`MultiLabelCRF`, which predicts several binary labels for each row of features.

Each label is a variable with the classes 0 and 1, and an edge joins every two labels. Each class is
split into `states_per_label` hidden states, so a variable has `_num_states` = 2 × that many. Its
first state scores 0, so only its other states, called free states here, have weights.
"""

import itertools
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from latentsp.core.containers import by_position
from latentsp.data.mapping import ModelFunction
from latentsp.estimators.base import BaseCRF, GraphsAndInputs, with_shared_docs
from latentsp.estimators.features.reading import FeatureTable, ListedX, check_columns
from latentsp.estimators.features.rows import FeatureRows
from latentsp.estimators.labels.costs import read_class_weight
from latentsp.estimators.labels.encoding import ExampleLabels
from latentsp.estimators.labels.shares import is_example_level
from latentsp.estimators.labels.values import VariableLabel, as_label_list, candidates
from latentsp.estimators.labels.votes import Votes
from latentsp.estimators.linear import Inputs, Weights, strongest
from latentsp.estimators.scorers import weighted_accuracy
from latentsp.graphs.builders import factor_graph
from latentsp.graphs.graph import UNARY, Graph
from latentsp.learning.models import product
from latentsp.model.evidence import as_mask

NOT_BINARY = "y must be (examples, labels) of 0 and 1, with None or NaN for unknown"


def multilabel_model(params: Weights, x: Inputs) -> dict:
    """One example's potentials, from its single row of features.

    The first state of each label scores 0, so with two states a positive weight speaks for a 1.
    `x[UNARY]` is that (1, features) row. `x["offset"]` is (states,) or (labels, states), and is
    added to the unary scores to apply class weights in training. `product` is a matrix product.
    """
    offset = jnp.atleast_2d(x["offset"])
    num_free_states = offset.shape[1] - 1
    scores = product(x[UNARY], params[UNARY])[0] + params["bias"]
    unary = jnp.pad(scores.reshape(-1, num_free_states), ((0, 0), (1, 0)))
    edges = jnp.pad(params["edges"], ((0, 0), (1, 0), (1, 0)))
    return {UNARY: unary + offset, "edges": edges}


@dataclass(frozen=True)
class CostsByLabel:
    """A task loss with a matrix of costs for each label.

    The costs are a tuple so that the object is hashable, and equal ones reuse a compiled program.
    """

    costs: tuple[float, ...]  # (labels, true states, predicted states), flattened
    num_states: int

    def __call__(self, labels: Array) -> dict[str, Array]:
        """The cost of predicting each state: its least against any state that the label allows."""
        allowed = as_mask(labels, self.num_states)  # (labels, states): what y allows
        costs = jnp.array(self.costs).reshape(-1, self.num_states, self.num_states)
        least = jnp.where(allowed[:, :, None], costs, jnp.inf).min(1)
        is_unknown = allowed.all(1, keepdims=True)
        return {UNARY: jnp.where(is_unknown, 0, least)}


@with_shared_docs
class MultiLabelCRF(ClassifierMixin, BaseCRF):
    """A fully connected CRF on binary labels.

    X is an (examples, features) array, frame or sparse matrix, or a list of dicts. y is (examples,
    labels) of 0 and 1, with any missing value for unknown. As in scikit-learn's estimators with
    several outputs, `classes_` has a row for each label.

    >>> from latentsp.estimators import MultiLabelCRF
    >>> X, y = [[-2.0], [2.0], [3.0]], [[0, 1], [1, 0], [1, None]]
    >>> MultiLabelCRF().fit(X, y).predict([[-3.0], [3.0]]).tolist()
    [[0, 1], [1, 0]]
    """

    # The private methods, apart from `_label_pairs`, override hooks that `BaseCRF` calls when it
    # fits and predicts.

    @property
    def classes_(self) -> np.ndarray:  # type: ignore[override]
        return np.tile(self._classes, (self.n_labels_, 1))

    @property
    def _classes(self) -> np.ndarray:
        """The classes that one label can take."""
        return np.array([0, 1])

    @property
    def _model(self) -> ModelFunction:
        """The function from the weights and one example's inputs to its potentials."""
        return multilabel_model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = tags.input_tags.sparse = tags.target_tags.multi_output = True
        tags.classifier_tags.multi_label, tags.classifier_tags.multi_class = True, False
        tags.target_tags.single_output = False
        return tags

    def _listed(self, X: Any) -> FeatureTable:
        """Check X, and hold it as a float32 matrix or a list of dicts, with a row per example."""
        return FeatureTable.of(X)

    def _variable_counts(self, rows: FeatureRows) -> list[int]:
        """Each example's number of variables. `rows.sizes` has an item for each example."""
        return [self.n_labels_] * len(rows.sizes)

    def _flat_labels(self, X: ListedX, index: int, labels: Any) -> list[VariableLabel]:
        """Check `labels`, row `index` of y, and return it as a list. The checked X is not needed.

        Each label must be 0, 1, a dict of their probabilities or unknown.
        """
        if not np.iterable(labels) or isinstance(labels, Set):
            raise ValueError(NOT_BINARY)
        row = as_label_list(labels)  # Missing values become None, and sets become frozensets.
        # Refuse a set of possible classes, and a label whose `candidates`, the classes that it
        # names, are not 0 or 1.
        if any(isinstance(label, frozenset) or set(candidates(label)) - {0, 1} for label in row):
            raise ValueError(NOT_BINARY)
        return row

    def _read_labels(self, X: ListedX, y: Any, is_training: bool) -> list[ExampleLabels]:
        """Check y, a table with a column for each label.

        Each example gets its row as a list, or `Votes`, which has a row from each of its sources.
        """
        check_columns(self, "y", [y], is_training)  # A frame must keep the columns of training.
        y = y.toarray() if sparse.issparse(y) else by_position(y)  # This drops any pandas index.
        y = y if isinstance(y, list | tuple) else list(np.atleast_1d(np.asanyarray(y)))
        if any(map(is_example_level, y)):  # a set of classes, or bounds on their frequencies
            raise ValueError(NOT_BINARY)
        rows = super()._read_labels(X, y, is_training)  # This calls `_flat_labels` on each row.
        if len({len(row) for row in rows if isinstance(row, list)}) > 1:
            raise ValueError(NOT_BINARY)
        return rows

    def _find_classes(self, labels: list[ExampleLabels], extra_classes: list) -> None:
        """The classes are always 0 and 1, so only count the labels, in the first row of y."""
        # `Votes.by_source` maps the name of each source, such as an annotator, to its row.
        rows_by_example = (
            given.by_source.values() if isinstance(given, Votes) else [given] for given in labels
        )
        first_row = next(itertools.chain.from_iterable(rows_by_example), ())
        self.n_labels_ = len(first_row)

    def _class_weights(self, masks: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
        """(labels, 2) class weights. With "balanced", each label is balanced by itself.

        Each example has a (labels, 2) mask of the classes that y allows, and a sample weight.
        """
        by_label = np.stack(masks, 1)[:, :, None]  # (labels, examples, one variable, 2)
        return np.array(
            [read_class_weight(self.class_weight, self._classes, m, weights) for m in by_label]
        )

    def _as_task_loss(self, costs: np.ndarray) -> np.ndarray | Callable:
        """Convert (labels, states, states) costs to a `task_loss` that `latentsp.train` accepts."""
        # One matrix is an argument of the compiled program, so its values can change for free.
        if (costs == costs[:1]).all():
            return costs[0]
        return CostsByLabel(tuple(costs.ravel().tolist()), self._num_states)

    def _label_pairs(self) -> np.ndarray:
        """The (edges, 2) pairs of labels (i, j) with i < j."""
        return np.array(list(itertools.combinations(range(self.n_labels_), 2)), int).reshape(-1, 2)

    def _examples(self, X: ListedX, rows: FeatureRows, is_training: bool) -> GraphsAndInputs:
        """Every example has the same complete graph, and its one row of features as input."""
        num_states = np.full(self.n_labels_, self._num_states)
        graph = factor_graph(num_states, {"edges": self._label_pairs()})
        return [graph] * len(X), [{UNARY: x} for x in rows.split()]

    def _zero_params(self, graph: Graph, inputs: Inputs) -> Weights:
        """Zero weights for `multilabel_model`. Their shapes do not depend on the example given."""
        num_free_states = self._num_states - 1  # The first state of each label has no weights.
        return {
            UNARY: np.zeros((self.n_features_in_, self.n_labels_ * num_free_states)),
            "bias": np.zeros(self.n_labels_ * num_free_states),
            "edges": np.zeros((len(self._label_pairs()), num_free_states, num_free_states)),
        }

    def predict(self, X: Any, *, known: Any = None, joint: bool | None = None) -> Any:  # type: ignore[override]
        """(examples, labels) of 0 and 1 for X; `known` and `joint` are as for `ChainCRF`."""
        X = self._listed_for_prediction(X)
        # This gives indices among the classes, which here are the classes 0 and 1 themselves.
        return np.array(self._predict_indices(X, known, joint=joint), int)

    def predict_proba(self, X: Any, *, known: Any = None) -> Any:  # type: ignore[override]
        """(examples, labels): the probability that each label is 1, given X and any `known`."""
        # The base class gives each example's (labels, 2) marginals.
        return np.array(super().predict_proba(X, known=known))[..., 1]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The fraction of X whose known labels in y are all predicted, by `sample_weight`."""
        # `_hits` says whether each known label of each example is predicted. An example counts as
        # one hit or miss, and not at all if none of its labels is known.
        exact_matches = [[all(hits)] if hits else [] for hits in self._hits(X, y)]
        return weighted_accuracy(exact_matches, sample_weight)

    def _state_names(self) -> list:
        """A name for each column of the unary weights: the label's index, or (index, state)."""
        free_states = range(1, self._num_states)
        if len(free_states) == 1:
            return list(range(self.n_labels_))
        return [(label, state) for label in range(self.n_labels_) for state in free_states]

    def strongest_transitions(self, count: int = 10) -> list[tuple[Any, Any, float]]:
        """(label, label, weight) for the `count` pairs that attract or repel most."""
        check_is_fitted(self)
        weights, names = self.params_["edges"], self._state_names()
        num_free_states = self._num_states - 1  # The first state of each label has no weights.
        tables = np.zeros((self.n_labels_, self.n_labels_, num_free_states, num_free_states))
        tables[tuple(self._label_pairs().T)] = weights
        # The matrix has a row and a column for each (label, state). Its lower triangle is zero.
        matrix = tables.swapaxes(1, 2).reshape(len(names), -1)
        return strongest(matrix, min(count, weights.size), names, names)  # largest in magnitude
