"""Sets of labels, with an edge between every two."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from latentsp.data.mapping import ModelFunction
from latentsp.estimators.base import BaseCRF, Examples
from latentsp.estimators.ranking import strongest, weighted_share
from latentsp.estimators.tabular import table_rows
from latentsp.graphs.builders import factor_graph
from latentsp.graphs.graph import UNARY, Graph


def multilabel_model(params: dict, x: dict) -> dict:
    """The first state of each label scores 0, so that a weight means "for this label"."""
    unary = ((x[UNARY] @ params[UNARY])[0] + params["bias"]).reshape(-1, len(x["offset"]) - 1)
    edges = jnp.pad(params["edges"], ((0, 0), (1, 0), (1, 0)))
    return {UNARY: jnp.pad(unary, ((0, 0), (1, 0))) + x["offset"][None], "edges": edges}


class MultiLabelCRF(ClassifierMixin, BaseCRF):
    """A fully connected CRF on binary labels. The parameters are listed in docs/estimators.md.

    X is an (examples, features) array or sparse matrix, or a list of dicts. y is (examples, labels)
    of 0 and 1, with None or NaN for unknown.
    """

    @property
    def _model(self) -> ModelFunction:
        return multilabel_model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        tags.classifier_tags.multi_label, tags.classifier_tags.multi_class = True, False
        tags.target_tags.single_output = False
        return tags

    def _rows(self, X: Any) -> list:
        return table_rows(X)

    def _label_lists(self, X: Any, y: Any) -> list[list]:
        table = np.array(y.toarray() if sparse.issparse(y) else y, float)
        if table.ndim != 2 or not (np.isin(table, (0, 1)) | np.isnan(table)).all():
            raise ValueError(
                "y must be (examples, labels) of 0 and 1, with None or NaN for unknown"
            )
        return [[None if math.isnan(v) else int(v) for v in row] for row in table.tolist()]

    def _find_classes(self, labels: list[list]) -> np.ndarray:
        self.n_labels_ = len(labels[0])
        return np.array([0, 1])

    def _pairs(self) -> np.ndarray:
        return np.array(list(itertools.combinations(range(self.n_labels_), 2)), int).reshape(-1, 2)

    def _examples(self, X: Any, rows: list, is_training: bool) -> Examples:
        graph = factor_graph(np.full(self.n_labels_, self._num_states), {"edges": self._pairs()})
        return [graph] * len(rows), [{UNARY: x} for x in rows]

    def _zero_params(self, graph: Graph, inputs: dict) -> dict[str, np.ndarray]:
        free = self._num_states - 1
        return {
            UNARY: np.zeros((self.n_features_in_, self.n_labels_ * free)),
            "bias": np.zeros(self.n_labels_ * free),
            "edges": np.zeros((len(self._pairs()), free, free)),
        }

    def predict(self, X: Any, *, known: Any = None, joint: bool | None = None) -> Any:  # type: ignore[override]
        """(examples, labels) of 0 and 1. `known` and `joint` are as for `ChainCRF.predict`."""
        return np.array(self._predict_indices(X, known, None, joint), int)

    def predict_proba(self, X: Any, *, known: Any = None) -> Any:  # type: ignore[override]
        """(examples, labels): the probability that each label is 1."""
        return np.array(self._infer(X, known, None, joint=False))[..., 1]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of examples whose known labels are all predicted correctly."""
        return weighted_share(
            [[all(hits)] if hits else [] for hits in self._hits(X, y)], sample_weight
        )

    def _state_names(self) -> list:
        states = range(1, self._num_states)
        return [
            label if len(states) == 1 else (label, s)
            for label in range(self.n_labels_)
            for s in states
        ]

    def strongest_transitions(self, count: int = 10) -> list[tuple[Any, Any, float]]:
        """(label, label, weight) for the pairs that attract or repel most."""
        check_is_fitted(self)
        free = self._num_states - 1
        table = np.zeros((self.n_labels_, self.n_labels_, free, free))
        table[tuple(self._pairs().T)] = self.params_["edges"]
        names = self._state_names()
        return strongest(
            table.swapaxes(1, 2).reshape(len(names), -1),
            min(count, self.params_["edges"].size),
            names,
            names,
        )
