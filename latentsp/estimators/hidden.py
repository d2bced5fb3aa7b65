"""One class for a whole sequence or graph."""

from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin

from latentsp.data.mapping import ModelFunction
from latentsp.estimators.base import Examples, pairwise_model
from latentsp.estimators.graph import edge_features, edge_graph
from latentsp.estimators.labels import as_list, options
from latentsp.estimators.ranking import weighted_share
from latentsp.estimators.sequences import SequenceCRF
from latentsp.estimators.tabular import table_rows, table_targets
from latentsp.graphs.graph import UNARY, Graph


def _within_classes(blocks: Any, fill: float) -> Any:
    """(..., classes, states, states) as a table over all states, with `fill` between classes."""
    classes, states = blocks.shape[-3:-1]
    same = jnp.eye(classes, dtype=bool)[(None,) * (blocks.ndim - 3)][..., None, :, None]
    return jnp.where(same, blocks[..., None, :], fill).reshape(
        *blocks.shape[:-3], *[classes * states] * 2
    )


def hidden_model(params: dict, x: dict) -> dict:
    """Neighbours must share a class, so a connected graph has one."""
    blocks = params["edges"]
    barrier = _within_classes(jnp.zeros(blocks.shape[-3:]), -jnp.inf)
    return pairwise_model(params | {"edges": _within_classes(blocks, 0), "forbidden": barrier}, x)


def _is_graph(example: Any) -> bool:
    return (
        isinstance(example, tuple)
        and len(example) in (2, 3)
        and (np.ndim(example[1]) == 2 or np.shape(example[1]) == (0,))
    )


def _is_table(X: Any) -> bool:
    """Whether each example is one row of numbers."""
    if isinstance(X, list | tuple):
        return bool(X) and not sparse.issparse(X[0]) and len(X[0]) > 0 and np.isscalar(X[0][0])
    array = X if sparse.issparse(X) else np.asarray(X)
    return array.ndim != 3 and not (array.ndim == 1 and array.dtype == object)


@dataclass(eq=False, repr=False, kw_only=True)
class HiddenCRF(ClassifierMixin, SequenceCRF):
    """A classifier whose classes each have hidden states on a sequence or a graph.

    Each example of X is a sequence as for `ChainCRF`, or a tuple as for `GraphCRF`. X may also be
    a plain (examples, features) table. y has one label for each example. The parameters are listed
    in docs/estimators.md.
    """

    states_per_label: int = 3

    @property
    def _model(self) -> ModelFunction:
        return hidden_model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def _rows(self, X: Any) -> list:
        if _is_table(X):
            return table_rows(X)
        return [example[0] if _is_graph(example) else example for example in X]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train. A label may be any hashable value, None for unknown, or a set of candidates."""
        return super().fit(X, y if y is None else table_targets(y), sample_weight)

    def _label_lists(self, X: Any, y: Any) -> list[list]:
        labels, rows = as_list(y), self._rows(X)
        if len(labels) != len(rows):
            raise ValueError(f"X has {len(rows)} examples and y has {len(labels)}")
        # The first variable carries the label; the edges pass it on.
        return [
            [label] + [None] * ((x.shape[0] if sparse.issparse(x) else len(x)) - 1)
            for label, x in zip(labels, rows, strict=True)
        ]

    def _examples(self, X: Any, rows: list, is_training: bool) -> Examples:
        if empty := [index for index, x in enumerate(rows) if not x.shape[0]]:
            raise ValueError(f"example {empty[0]} is empty, so it has no class")
        if _is_table(X) or not _is_graph(X[0]):
            if not is_training and self.params_["edges"].ndim > 3:
                raise ValueError("the estimator was fitted on graphs, but these are sequences")
            return super()._examples(X, rows, is_training)
        if not is_training and self.params_["edges"].ndim == 3:
            raise ValueError("the estimator was fitted on sequences, but these are graphs")
        given = [
            edge_graph(i, x.shape[0], e[1], self._num_states)
            for i, (x, e) in enumerate(zip(rows, X, strict=True))
        ]
        expected = None if is_training or len(X[0]) == 2 else self.params_["edges"].shape[:1]
        features = edge_features(X, given, expected) or [
            np.ones((g.groups["edges"].size, 1)) for g in given
        ]
        graphs, inputs = [], []
        for index, (graph, x, own) in enumerate(zip(given, rows, features, strict=True)):
            # Join the components by edges with no features.
            roots = np.flatnonzero(graph.depth == 0)
            edges = np.concatenate([graph.scopes["edges"], np.stack([roots[:-1], roots[1:]], 1)])
            graphs.append(
                graph if len(roots) == 1 else edge_graph(index, x.shape[0], edges, self._num_states)
            )
            inputs.append({UNARY: x, "edges": np.pad(own, ((0, len(roots) - 1), (0, 0)))})
        return graphs, inputs

    def _zero_params(self, graph: Graph, inputs: dict) -> dict[str, np.ndarray]:
        params, states = super()._zero_params(graph, inputs), self.states_per_label
        return params | {
            "edges": np.zeros((*params["edges"].shape[:-2], len(self.classes_), states, states))
        }

    def _transitions(self) -> np.ndarray:
        blocks = self.params_["edges"]
        return np.asarray(_within_classes(blocks.reshape(-1, *blocks.shape[-3:]).sum(0), 0))

    def predict_proba(self, X: Any) -> Any:  # type: ignore[override]
        """(examples, classes) probabilities."""
        first = np.array([b[0] for b in self._infer(X, None, None, joint=False)], float)
        return first / first.sum(1, keepdims=True)

    def predict(self, X: Any) -> Any:  # type: ignore[override]
        """(examples,) classes."""
        best = [
            indices[0] for indices in self._predict_indices(X, None, None, self.temperature == 0)
        ]
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the labelled examples that are classified correctly."""
        labels = (own[0] for own in self._label_lists(X, table_targets(y)))
        pairs = zip(self.predict(X).tolist(), labels, strict=True)
        return weighted_share(
            [[] if label is None else [guess in options(label)] for guess, label in pairs],
            sample_weight,
        )
