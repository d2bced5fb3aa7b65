"""What the estimators on sequences share: chains, and prediction for any length."""

import functools
from typing import Any

import jax
import numpy as np
from scipy import sparse

from latentsp.estimators.base import BaseCRF, Examples
from latentsp.estimators.features import check_examples
from latentsp.graphs.arrays import pad_to
from latentsp.graphs.builders import chain
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.padding import pad_graphs
from latentsp.learning.sparse import row_width, sparse_rows

SHORTEST = 32


def _power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << max(size - 1, 0).bit_length())


@functools.lru_cache(maxsize=4096)
def _padded_chain(length: int, padded_length: int, states: int) -> Graph:
    return pad_graphs([chain(length, states), chain(padded_length, states)])[0]


class SequenceCRF(BaseCRF):
    def _rows(self, X: Any) -> list:
        return check_examples(list(X))

    def _examples(self, X: Any, rows: list, is_training: bool) -> Examples:
        return [chain(x.shape[0], self._num_states) for x in rows], [{UNARY: x} for x in rows]

    def _solve(
        self, params: dict, graphs: list[Graph], inputs: list[dict], evidence: Any, joint: bool
    ) -> list[np.ndarray]:
        """Round every size up to a power of two, so that new lengths reuse a compilation."""
        if not all(graph.is_chain for graph in graphs) or any("edges" in x for x in inputs):
            return super()._solve(params, graphs, inputs, evidence, joint)
        lengths = [graph.num_variables for graph in graphs]
        sizes = np.array([_power_of_two(length, SHORTEST) for length in lengths])
        if sparse.issparse(inputs[0][UNARY]):
            width = _power_of_two(max(row_width(x[UNARY]) for x in inputs), 8)
            inputs = [x | {UNARY: sparse_rows(x[UNARY], width)} for x in inputs]
        answers: list = [None] * len(graphs)
        for size in np.unique(sizes).tolist():
            ids = np.flatnonzero(sizes == size)
            filled = np.pad(ids, (0, _power_of_two(len(ids)) - len(ids)), "edge").tolist()

            def pad(tree: Any, size: int = size) -> Any:
                return jax.tree.map(lambda x: pad_to(x, [size]), tree)

            results = super()._solve(
                params,
                [_padded_chain(lengths[i], size, self._num_states) for i in filled],
                [inputs[i] | {UNARY: pad(inputs[i][UNARY])} for i in filled],
                evidence and [pad(evidence[i]) for i in filled],
                joint,
            )
            for index, result in zip(ids, results, strict=False):
                answers[index] = result[: lengths[index]]
        return answers
