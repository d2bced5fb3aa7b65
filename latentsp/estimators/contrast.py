"""What the estimators on graphs and grids share: edges that weaken as their two ends differ."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from latentsp.data.mapping import ModelFunction
from latentsp.estimators.base import BaseCRF
from latentsp.estimators.linear import pairwise_model
from latentsp.factors.banded import Potts
from latentsp.graphs.graph import UNARY, Graph


def potts_model(params: dict, x: dict) -> dict:
    """For each group, a weight for agreeing that is linear in the edges' features.

    Its second feature, the similarity of the two ends, counts once even at zero weights.
    """
    potentials = pairwise_model({name: params[name] for name in (UNARY, "bias")}, x)
    for name in sorted(x.keys() - {UNARY, "offset"}):
        potentials[name] = Potts(weights := x[name] @ params[name] + x[name][:, 1])
        if "forbidden" in params:
            agree = jnp.eye(len(params["bias"]), dtype=weights.dtype)
            potentials[name] = weights[:, None, None] * agree[None] + params["forbidden"][None]
    return potentials


def _squared_distances(rows: Any, edges: np.ndarray) -> np.ndarray:
    differences = rows[edges[:, 0]] - rows[edges[:, 1]]
    return (differences * differences).sum(1)


@dataclass(eq=False, repr=False, kw_only=True)
class ContrastCRF(BaseCRF):
    pairwise: str = "tables"

    @property
    def _is_potts(self) -> bool:
        if self.pairwise not in ("tables", "potts"):
            raise ValueError(f'pairwise must be "tables" or "potts"; got {self.pairwise!r}')
        return self.pairwise == "potts"

    @property
    def _model(self) -> ModelFunction:
        return potts_model if self._is_potts else pairwise_model

    def _with_contrast(
        self, graphs: list[Graph], inputs: list[dict], is_training: bool
    ) -> list[dict]:
        """Put two features before each edge's own: 1, and exp(−d / 2 mean d) of its distance d."""
        distances = [
            {name: _squared_distances(x[UNARY], edges) for name, edges in graph.scopes.items()}
            for x, graph in zip(inputs, graphs, strict=True)
        ]
        if is_training and not (self.warm_start and hasattr(self, "contrast_")):
            every = np.concatenate([part for own in distances for part in own.values()])
            self.contrast_ = float(every.mean()) if every.any() else 1.0

        def features(d: np.ndarray, *given: np.ndarray) -> np.ndarray:
            return np.column_stack([np.ones_like(d), np.exp(-d / (2 * self.contrast_)), *given])

        inputs = [
            x | {name: features(d, *[x[name]] if name in x else []) for name, d in own.items()}
            for x, own in zip(inputs, distances, strict=True)
        ]
        for index, x in enumerate(inputs):
            widths = {name: x[name].shape[1] - 2 for name in x.keys() - {UNARY}}
            expected = {name: inputs[0][name].shape[1] - 2 for name in graphs[0].groups}
            if not is_training:
                expected = {
                    k: len(w) - 2 for k, w in self.params_.items() if k not in (UNARY, "bias")
                }
            if widths != expected:
                raise ValueError(
                    f"example {index} has these groups of edges and numbers of edge features: "
                    f"{widths}; expected {expected}"
                )
        return inputs

    def _zero_params(self, graph: Graph, inputs: dict) -> dict[str, np.ndarray]:
        params = super()._zero_params(graph, inputs)
        return params | {name: params[name][:, 0, 0] for name in graph.groups if self._is_potts}

    def _transitions(self) -> np.ndarray:
        if not self._is_potts:
            return super()._transitions()
        weights = [1 + w.sum() for name, w in self.params_.items() if name not in (UNARY, "bias")]
        return np.mean(weights) * np.eye(self._num_states)
