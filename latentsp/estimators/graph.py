"""Labelling the nodes of graphs, and the pixels of images."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from latentsp.data.mapping import ModelFunction
from latentsp.estimators.base import BaseCRF, Examples, pairwise_model
from latentsp.estimators.features import encode_rows
from latentsp.graphs.builders import factor_graph, grid
from latentsp.graphs.graph import UNARY, Graph


def node_rows(X: Any) -> list:
    for index, example in enumerate(X):
        if not isinstance(example, tuple | list) or len(example) not in (2, 3):
            raise ValueError(
                f"example {index} must be (node features, edges) or (node features, edges, edge "
                "features)"
            )
    return [example[0] for example in X]


def edge_graph(index: int, size: int, edges: Any, states: int) -> Graph:
    try:
        graph = factor_graph(np.full(size, states), {"edges": edges})
    except ValueError as error:
        raise ValueError(f"example {index}: {error}") from None
    if graph.groups["edges"].arity != 2:
        raise ValueError(
            f"example {index}: edges must have shape (E, 2); got {np.shape(edges)}. Are they "
            "transposed?"
        )
    return graph


def edge_features(
    X: Any, graphs: list[Graph], expected: tuple[int, ...] | None
) -> list[np.ndarray] | None:
    """Each example's (E, features), or None if there are none. `expected` is () for none."""
    given = {len(example) == 3 for example in X}
    if expected is not None:
        given.add(bool(expected))
    if len(given) > 1:
        raise ValueError("give edge features for every example or for none, in fit and in predict")
    if not given.pop():
        return None
    matrices = encode_rows(
        [example[2] for example in X], None, expected[0] if expected else None, False
    )
    for index, (matrix, graph) in enumerate(zip(matrices, graphs, strict=True)):
        if not isinstance(matrix, np.ndarray) or len(matrix) != graph.groups["edges"].size:
            raise ValueError(
                f"example {index}: edge features must be a dense array with a row for each edge"
            )
    return matrices


def symmetric_model(params: dict, x: dict) -> dict:
    return pairwise_model(params | {"edges": (params["edges"] + params["edges"].mT) / 2}, x)


@dataclass(eq=False, repr=False, kw_only=True)
class GraphCRF(BaseCRF):
    """A CRF on any graphs. The parameters are listed in docs/estimators.md.

    Each example of X is `(node features, edges)` or `(node features, edges, edge features)`. Node
    features take the forms that `ChainCRF` accepts; edges are (E, 2) node indices; edge features
    are (E, features), with one table for each feature. Edges are directed unless `symmetric`.
    """

    symmetric: bool = False

    @property
    def _model(self) -> ModelFunction:
        return symmetric_model if self.symmetric else pairwise_model

    def _rows(self, X: Any) -> list:
        return node_rows(X)

    def _examples(self, X: Any, rows: list, is_training: bool) -> Examples:
        graphs = [
            edge_graph(i, x.shape[0], e[1], self._num_states)
            for i, (x, e) in enumerate(zip(rows, X, strict=True))
        ]
        features = edge_features(
            X, graphs, None if is_training else self.params_["edges"].shape[:-2]
        )
        if features is None:
            return graphs, [{UNARY: x} for x in rows]
        return graphs, [{UNARY: x, "edges": e} for x, e in zip(rows, features, strict=True)]


@dataclass(eq=False, repr=False, kw_only=True)
class GridCRF(BaseCRF):
    """A CRF on images. The parameters are listed in docs/estimators.md.

    Each example of X is (height, width, features) or (height, width), and of y (height, width).
    Each direction has a table, and a second one that fades as the two pixels' features differ.
    `neighbours` is 4 or 8.
    """

    neighbours: int = 4

    def _rows(self, X: Any) -> list:
        for index, image in enumerate(X):
            if np.ndim(image) not in (2, 3):
                raise ValueError(
                    f"example {index} must have shape (height, width, features); got "
                    f"{np.shape(image)}"
                )
        return [np.reshape(image, (len(image) * len(image[0]), -1)) for image in X]

    def _label_lists(self, X: Any, y: Any) -> list[list]:
        for index, (image, labels) in enumerate(zip(X, y, strict=False)):
            if np.ndim(labels[0]) < 1 or (len(labels), len(labels[0])) != np.shape(image)[:2]:
                raise ValueError(
                    f"the labels of example {index} must have shape {np.shape(image)[:2]}"
                )
        rows = (super(GridCRF, self)._label_lists(X, labels) for labels in y)
        return [[label for row in image for label in row] for image in rows]

    def _examples(self, X: Any, rows: list, is_training: bool) -> Examples:
        shapes = [(len(image), len(image[0])) for image in X]
        graphs = [grid(shape, self._num_states, neighbours=self.neighbours) for shape in shapes]
        contrasts = [
            {
                name: np.square(x[edges[:, 0]] - x[edges[:, 1]]).sum(1)
                for name, edges in graph.scopes.items()
            }
            for x, graph in zip(rows, graphs, strict=True)
        ]
        if is_training and not (self.warm_start and hasattr(self, "contrast_")):
            every = np.concatenate([part for own in contrasts for part in own.values()])
            self.contrast_ = float(every.mean()) if every.any() else 1.0

        def features(contrast: np.ndarray) -> np.ndarray:
            return np.stack([np.ones_like(contrast), np.exp(-contrast / (2 * self.contrast_))], 1)

        return graphs, [
            {UNARY: x} | {k: features(c) for k, c in own.items()}
            for x, own in zip(rows, contrasts, strict=True)
        ]

    def predict(
        self, X: Any, *, known: Any = None, forbidden: Any = None, joint: bool | None = None
    ) -> Any:
        """(height, width) labels for each image. The options are `ChainCRF.predict`'s."""
        indices = self._predict_indices(X, known, forbidden, joint)
        return [
            self.classes_[i].reshape(np.shape(image)[:2])
            for i, image in zip(indices, X, strict=True)
        ]

    def predict_proba(self, X: Any, *, known: Any = None, forbidden: Any = None) -> Any:
        """(height, width, classes) marginals for each image."""
        marginals = self._infer(X, known, forbidden, joint=False)
        return [b.reshape(*np.shape(image)[:2], -1) for b, image in zip(marginals, X, strict=True)]
