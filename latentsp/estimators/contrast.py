"""What the estimators on graphs and grids share: edges that weaken as their two ends differ.

Each edge gets two features before any that the user gives: the constant 1, and the similarity
exp(−d / 2) of its ends, where d is the scaled squared distance between their node features. A group
is a set of edges that use the same weights, such as all the horizontal edges of a grid.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from latentsp.core.arrays import resize
from latentsp.data.mapping import ModelFunction
from latentsp.estimators.base import BaseCRF
from latentsp.estimators.features.rows import Matrix
from latentsp.estimators.labels.encoding import EncodedLabels
from latentsp.estimators.labels.strokes import are_strokes
from latentsp.estimators.linear import Inputs, Weights, edge_weights, pairwise_model
from latentsp.factors.banded import Potts
from latentsp.graphs.graph import UNARY, Graph
from latentsp.learning.models import product

NUM_ADDED_FEATURES = 2  # Every edge gets the constant 1 and the similarity of its ends.
SIMILARITY = 1  # the column of the similarity among an edge's features
# Where labels are strokes (scribbles on an image), edges get a fixed score for agreeing. This is
# that score between nodes with equal features, times the number of edges per variable. It was
# chosen on two data sets for image segmentation, horses and MSRC-21.
STROKE_SMOOTHING = 4.0


def potts_model(params: Weights, x: Inputs) -> dict:
    """Potentials in which an edge has one score, for agreeing, that is linear in its features.

    The similarity of the edge's ends is added to that score, so even zero weights smooth labels.
    `x` has the node features under `UNARY`, an "offset" for the unary scores, and each group's
    (edges, features). `params["forbidden"]`, if present, has -inf for forbidden pairs of states.
    """
    # Given no weights for edges, `pairwise_model` computes only the unary scores.
    potentials = pairwise_model({name: params[name] for name in (UNARY, "bias")}, x)
    for group in sorted(x.keys() - {UNARY, "offset"}):
        agreement = product(x[group], params[group]) + x[group][:, SIMILARITY]
        potentials[group] = Potts(agreement)
        if "forbidden" in params:  # `Potts` cannot forbid pairs of states, so use full tables.
            identity = jnp.eye(len(params["bias"]), dtype=agreement.dtype)
            tables = agreement[:, None, None] * identity[None]
            potentials[group] = tables + params["forbidden"][None]
    return potentials


def _squared_differences(features: Matrix, edges: np.ndarray) -> Matrix:
    """(edges, features) between each edge's ends, in float64 because float32 could overflow."""
    differences = features[edges[:, 0]].astype(float) - features[edges[:, 1]]
    return differences * differences


def _contrast_scales(graphs: list[Graph], inputs: list[Inputs], weights: np.ndarray) -> np.ndarray:
    """(features,) divisors for the squared differences across an edge, given sample `weights`.

    Each feature then adds the same to the mean distance, whatever its unit, and that mean is 1. A
    feature that never differs has an infinite divisor, and so plays no part.
    """
    totals, num_edges = np.zeros(inputs[0][UNARY].shape[1]), 0.0
    for graph, x, weight in zip(graphs, inputs, weights.tolist(), strict=True):
        for edges in graph.scopes.values():  # each group's (edges, 2) node indices
            totals += weight * _squared_differences(x[UNARY], edges).sum(0)
            num_edges += weight * len(edges)
    return np.where(totals > 0, totals * np.count_nonzero(totals) / (num_edges or 1), np.inf)


def _with_similarity(graph: Graph, x: Inputs, scales: np.ndarray) -> Inputs:
    """Put 1 and the similarity of its ends before each edge's given features, if it has any."""
    # Features that were first seen after a warm start have no scale. They get 0, and play no part.
    inverse_scales = resize(1 / scales, x[UNARY].shape[1:])
    extended = dict(x)
    for group, edges in graph.scopes.items():
        similarity = np.exp(-(_squared_differences(x[UNARY], edges) @ inverse_scales) / 2)
        given = [x[group]] if group in x else []
        columns = [np.ones(len(edges)), similarity, *given]
        extended[group] = np.column_stack(columns).astype(np.float32)
    return extended


@dataclass(eq=False, repr=False, kw_only=True)
class ContrastCRF(BaseCRF):
    """A CRF whose edges see how similar their ends are, and have full tables or Potts scores.

    Apart from `_is_potts` and `_has_contrast`, its methods override hooks that `BaseCRF` calls.
    """

    pairwise: str = "tables"

    def _record_settings(self) -> None:
        """At the start of `fit`, copy the parameters that prediction will read."""
        super()._record_settings()
        if self.pairwise not in ("tables", "potts"):
            raise ValueError(f'pairwise must be "tables" or "potts"; got {self.pairwise!r}')
        self.pairwise_ = self.pairwise

    @property
    def _is_potts(self) -> bool:
        return self.pairwise_ == "potts"

    @property
    def _has_contrast(self) -> bool:
        """Whether the edges get the similarity of their ends as a feature."""
        return True

    @property
    def _model(self) -> ModelFunction:
        """The function from the weights and one example's inputs to its potentials."""
        return potts_model if self._is_potts else pairwise_model

    def _with_contrast(
        self, graphs: list[Graph], inputs: list[Inputs], weights: np.ndarray | None = None
    ) -> list[Inputs]:
        """Add the constant and the similarity to each edge's features, and check their number.

        Training gives the sample `weights`. It then also sets `contrast_`, the scale of each node
        feature in the similarity, unless a warm start has one already.
        """
        if not self._has_contrast:
            return inputs
        if weights is not None and not (self.warm_start and hasattr(self, "contrast_")):
            # The slice drops the empty columns that pad sparse features.
            self.contrast_ = _contrast_scales(graphs, inputs, weights)[: self.n_features_in_]
        inputs = [
            _with_similarity(graph, x, self.contrast_)
            for graph, x in zip(graphs, inputs, strict=True)
        ]
        # Each group's number of features is fixed by the fitted weights, or else by example 0.
        if weights is None:
            widths = {group: len(w) for group, w in edge_weights(self.params_).items()}
        else:
            widths = {group: inputs[0][group].shape[1] for group in graphs[0].groups}
        expected = {group: width - NUM_ADDED_FEATURES for group, width in widths.items()}
        for index, x in enumerate(inputs):
            given = {group: x[group].shape[1] - NUM_ADDED_FEATURES for group in x.keys() - {UNARY}}
            if given != expected:
                raise ValueError(
                    f"example {index} has these groups of edges and numbers of edge features: "
                    f"{given}; expected {expected}"
                )
        return inputs

    def _zero_params(self, graph: Graph, inputs: Inputs) -> Weights:
        """Zero weights: for each group, (edge features, states, states) or (edge features,)."""
        params = super()._zero_params(graph, inputs)
        if self._is_potts:  # Each edge feature has one weight in place of a table.
            params |= {group: params[group][:, 0, 0] for group in graph.groups}
        return params

    def _fixed_edges(
        self, graphs: list[Graph], labels: list[EncodedLabels], zeros: Weights
    ) -> Weights | None:
        """Fixed edge weights that make similar ends agree if the labels are strokes; else None.

        Labelled neighbours on strokes nearly always agree, so trained weights would grow without
        limit. `zeros` has the weights' shapes.
        """
        if not (self._has_contrast and self.states_per_label_ == 1 and are_strokes(graphs, labels)):
            return None
        num_variables = sum(graph.num_variables for graph in graphs)
        num_edges = sum(group.size for graph in graphs for group in graph.groups.values())
        agreement = STROKE_SMOOTHING * num_variables / num_edges
        fixed = {group: np.zeros_like(zeros[group]) for group in graphs[0].groups}
        for weights in fixed.values():
            if self._is_potts:  # `potts_model` itself adds the similarity once.
                weights[SIMILARITY] = agreement - 1
            else:
                weights[SIMILARITY] = agreement * np.eye(self._num_states)
        return fixed

    def _transitions(self) -> np.ndarray:
        """The (states, states) table of an edge whose features are all 1, averaged over groups."""
        if not self._is_potts:
            return super()._transitions()
        # The 1 is the similarity, which `potts_model` adds to the weighted features.
        agreements = [1 + w.sum() for w in edge_weights(self.params_).values()]
        return np.mean(agreements) * np.eye(self._num_states)
