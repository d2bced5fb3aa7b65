"""`GraphCRF`, which labels the nodes of any graphs, and `GridCRF`, which labels pixels.

A group is a set of edges that use the same weights. `GraphCRF` has one, called "edges". `GridCRF`
has one for each direction, such as "horizontal". The private methods of both classes override hooks
that their base classes call when they fit and predict.
"""

import math
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentsp.core.containers import by_position
from latentsp.data.mapping import ModelFunction
from latentsp.estimators.base import BaseCRF, GraphsAndInputs, with_shared_docs
from latentsp.estimators.contrast import ContrastCRF
from latentsp.estimators.features.reading import ListedX, check_columns, check_rows, list_examples
from latentsp.estimators.features.rows import FeatureRows, GivenRows, stack_rows
from latentsp.estimators.labels.values import VariableLabel, as_label_list
from latentsp.estimators.linear import Inputs, Weights, pairwise_model
from latentsp.graphs.builders import factor_graph, grid
from latentsp.graphs.graph import UNARY, Graph

GraphExample = tuple  # (node features, edges) or (node features, edges, edge features)
GridExample = Any  # an image, or (image, {direction: edge features})


def list_graph_examples(X: Any) -> list[GraphExample]:
    """Check X, and list its examples as tuples. `by_position` makes each one indexable."""
    examples = list(map(by_position, list_examples(X)))
    for index, example in enumerate(examples):
        if not isinstance(example, tuple | list) or len(example) not in (2, 3):
            raise ValueError(
                f"example {index} must be (node features, edges) or (node features, edges, edge "
                "features)"
            )
    # The edges may be an iterator, such as a `zip`, and are read more than once.
    return [
        (check_rows(index, rows), by_position(edges), *rest)
        for index, (rows, edges, *rest) in enumerate(examples)
    ]


def pairwise_graph(index: int, num_nodes: int, edges: ArrayLike, num_states: int) -> Graph:
    """The graph of example `index`, from (E, 2) node indices or a sparse adjacency matrix."""
    try:
        graph = factor_graph(np.full(num_nodes, num_states), {"edges": edges})
    except ValueError as error:
        raise ValueError(f"example {index}: {error}") from None
    if graph.groups["edges"].arity != 2:  # the number of variables in each factor
        raise ValueError(
            f"example {index}: edges must have shape (E, 2); got {np.shape(edges)}. Are they "
            "transposed?"
        )
    return graph


def read_graphs(
    estimator: BaseCRF,
    X: list[GraphExample],
    rows: FeatureRows,
    is_training: bool,
    expected_shape: tuple[int, ...] | None,
) -> GraphsAndInputs:
    """Each example's graph and its inputs, with (edges, features) under "edges" if it has any.

    `expected_shape` is the shape that one edge's features had in training: (features,), or () if
    there were none. None accepts any shape.
    """
    num_states = estimator._num_states
    graphs = [pairwise_graph(i, size, X[i][1], num_states) for i, size in enumerate(rows.sizes)]
    inputs = [{UNARY: x} for x in rows.split()]
    edge_features = [example[2] for example in X if len(example) == 3]
    # Frames of edge features must keep the columns of training.
    check_columns(estimator, "edge features", edge_features, is_training)
    has_features = {len(example) == 3 for example in X}
    if expected_shape is not None:
        has_features.add(bool(expected_shape))
    if len(has_features) > 1:
        raise ValueError("give edge features for every example or for none, in fit and in predict")
    if not has_features.pop():
        return graphs, inputs
    width = expected_shape[0] if expected_shape else None
    # Stacking checks the values and widths, and converts to float32. Then split by example again.
    matrices = stack_rows(edge_features, width=width, owner="an edge").split()
    for index, (matrix, graph) in enumerate(zip(matrices, graphs, strict=True)):
        if not isinstance(matrix, np.ndarray) or len(matrix) != graph.groups["edges"].size:
            raise ValueError(
                f"example {index}: edge features must be a dense array with a row for each edge"
            )
        inputs[index]["edges"] = matrix
    return graphs, inputs


def symmetric_model(params: Weights, x: Inputs) -> dict:
    """The usual linear potentials, with symmetric tables so that an edge has no direction."""
    return pairwise_model(params | {"edges": (params["edges"] + params["edges"].mT) / 2}, x)


@with_shared_docs
@dataclass(eq=False, repr=False, kw_only=True)
class GraphCRF(ContrastCRF):
    """A CRF on any graphs.

    Each example of X is `(node features, edges)` or `(node features, edges, edge features)`. Node
    features take the forms that `ChainCRF` accepts. Edges are (E, 2) node indices, or a SciPy
    adjacency matrix. Edge features are (E, features), with one table for each feature.

    Parameters:
        symmetric: ignore the direction of edges.
        pairwise: "tables", or "potts" to give each edge only a score for agreeing. That score is
            linear in a constant, the similarity of the two nodes' features, and any edge features.

    >>> from latentsp.estimators import GraphCRF
    >>> X = [([[1.0], [0.0], [-1.0]], [(0, 1), (1, 2)])]
    >>> GraphCRF().fit(X, [["up", None, "down"]]).predict([([[3.0], [-3.0]], [(0, 1)])])
    [['up', 'down']]
    """

    symmetric: bool = False

    def _record_settings(self) -> None:
        """At the start of `fit`, copy the parameters that prediction will read."""
        super()._record_settings()
        self.symmetric_ = self.symmetric

    @property
    def _has_contrast(self) -> bool:
        """Only Potts edges get the similarity of their two ends as a feature."""
        return self._is_potts

    @property
    def _model(self) -> ModelFunction:
        """The function from weights and features to potentials. Potts is symmetric already."""
        return symmetric_model if self.symmetric_ and not self._is_potts else super()._model

    def _listed(self, X: Any) -> list[GraphExample]:
        """Check X, and return the list that the other hooks get as X."""
        return list_graph_examples(X)

    def _node_features(self, X: list[GraphExample]) -> list[GivenRows]:
        """Each example's node features, which the base class stacks into `rows`."""
        return [example[0] for example in X]

    def _examples(self, X: ListedX, rows: FeatureRows, is_training: bool) -> GraphsAndInputs:
        """Each example's graph, and its node and edge features as inputs for the model."""
        # Trained tables are (*edge features, states, states), which gives the shape to expect. For
        # Potts edges, the base class checks the number of features when it adds the similarity.
        has_trained_tables = not (is_training or self._is_potts)
        expected_shape = self.params_["edges"].shape[:-2] if has_trained_tables else None
        return read_graphs(self, X, rows, is_training, expected_shape)


def _image_and_edges(example: GridExample) -> tuple[ArrayLike, Mapping]:
    """An example's image, and its edge features by direction, of which it may have none."""
    has_edges = isinstance(example, tuple) and len(example) == 2 and isinstance(example[1], Mapping)
    return example if has_edges else (example, {})


def _grid_shape(example: GridExample) -> tuple[int, ...]:
    """The image's shape without its last axis of features. A two-axis image has no such axis."""
    image, _ = _image_and_edges(example)
    shape = np.shape(image)
    return shape[: max(len(shape) - 1, 2)]


def _flatten_grid_labels(labels: Any, shape: tuple[int, ...]) -> list[VariableLabel]:
    """Flatten labels of this shape, one axis at a time.

    A label may itself be a tuple, which NumPy would mistake for one more axis.
    """
    items = [labels]
    for size in shape:
        rows = list(map(by_position, items))
        if not all(isinstance(row, Sized) and len(row) == size for row in rows):
            raise ValueError(f"the labels must have shape {shape}")
        items = [x for row in rows for x in (row.tolist() if hasattr(row, "tolist") else row)]
    return as_label_list(items)


def _grid_edge_features(index: int, graph: Graph, example: GridExample) -> dict[str, np.ndarray]:
    """Check the edge features of example `index`, and flatten them to (edges, features)."""
    shape, (_, by_direction) = _grid_shape(example), _image_and_edges(example)
    matrices = {}
    for name, given in by_direction.items():
        if name not in graph.groups:
            raise ValueError(f"example {index}: {name!r} is not one of {list(graph.groups)}")
        # The first ends of one direction's edges form a smaller grid, such as (height, width - 1).
        first_ends = graph.scopes[name][:, 0]  # `scopes` has the (edges, 2) pixel indices.
        edges_shape = tuple(len(np.unique(axis)) for axis in np.unravel_index(first_ends, shape))
        values = np.asanyarray(given)
        if values.shape[: len(edges_shape)] != edges_shape:
            raise ValueError(
                f"example {index}: the {name!r} edges have shape {edges_shape}; got {values.shape}"
            )
        matrices[name] = stack_rows([values.reshape(len(first_ends), -1)]).matrix  # checked float32
    return matrices


@with_shared_docs
@dataclass(eq=False, repr=False, kw_only=True)
class GridCRF(ContrastCRF):
    """A CRF on images.

    Each example of X is (height, width, features) or (height, width), and of y (height, width). A
    volume is (depth, height, width, features). An example may also be `(image, edge features)`,
    such as `(image, {"horizontal": (height, width - 1, features)})`.

    Parameters:
        neighbours: 4 or 8.
        pairwise: with "tables" each direction has a table, and a second one that fades as the two
            pixels' features differ. With "potts" each table is one weight for agreeing.

    >>> import numpy as np
    >>> from latentsp.estimators import GridCRF
    >>> image = np.array([[-2.0, -1, 2], [-2, 1, 2]])
    >>> GridCRF().fit([image], [[[0, None, 1], [0, None, None]]]).predict([image])[0].tolist()
    [[0, 0, 1], [0, 1, 1]]
    """

    neighbours: int = 4

    def _record_settings(self) -> None:
        """At the start of `fit`, copy the parameters that prediction will read."""
        super()._record_settings()
        self.neighbours_ = self.neighbours

    def _listed(self, X: Any) -> list[GridExample]:
        """Check X, and return the list that the other hooks get as X."""
        return list_examples(X)

    def _node_features(self, X: list[GridExample]) -> list[GivenRows]:
        """Each image as a (pixels, features) array."""
        images = [_image_and_edges(example)[0] for example in X]
        for index, image in enumerate(images):
            if np.ndim(image) not in (2, 3, 4):
                raise ValueError(
                    f"example {index} must have shape (height, width, features); got "
                    f"{np.shape(image)}"
                )
        return [np.asanyarray(image).reshape(math.prod(_grid_shape(image)), -1) for image in images]

    def _flat_labels(self, X: ListedX, index: int, labels: Any) -> list[VariableLabel]:
        """The labels of image `index` as a list with one for each pixel, in row-major order."""
        return _flatten_grid_labels(labels, _grid_shape(X[index]))

    def _examples(self, X: ListedX, rows: FeatureRows, is_training: bool) -> GraphsAndInputs:
        """Each example's grid, and its pixel and edge features as inputs for the model."""
        shapes = map(_grid_shape, X)
        graphs = [grid(shape, self._num_states, neighbours=self.neighbours_) for shape in shapes]
        inputs = [
            {UNARY: pixels} | _grid_edge_features(index, graphs[index], X[index])
            for index, pixels in enumerate(rows.split())
        ]
        return graphs, inputs

    def predict(
        self, X: Any, *, known: Any = None, forbidden: Any = None, joint: bool | None = None
    ) -> Any:
        """(height, width) labels for each image of X.

        `known`, `forbidden` and `joint` are as for `ChainCRF.predict`.
        """
        X = self._listed_for_prediction(X)
        labellings = self._predict_indices(X, known, forbidden, joint)  # flat class indices
        return [
            self.classes_[indices].reshape(_grid_shape(example))
            for indices, example in zip(labellings, X, strict=True)
        ]

    def predict_proba(self, X: Any, *, known: Any = None, forbidden: Any = None) -> Any:
        """(height, width, classes) marginals for each image of X, given `known` and `forbidden`."""
        X = self._listed_for_prediction(X)
        flat_marginals = super().predict_proba(X, known=known, forbidden=forbidden)
        return [
            marginals.reshape(*_grid_shape(example), -1)
            for marginals, example in zip(flat_marginals, X, strict=True)
        ]
