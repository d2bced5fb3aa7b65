"""Data sets for prediction whose sizes are on the ladder, so that new examples compile nothing."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from latentsp.core.arrays import resize
from latentsp.core.ladder import power_of_two
from latentsp.data.batches import Dataset
from latentsp.data.dataset import dataset
from latentsp.data.sparse import row_width, sparse_rows
from latentsp.graphs.builders import chain
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.padding import pad_graphs
from latentsp.model.evidence import pad_labels

SHORTEST_CHAIN, NARROWEST_ROW = 32, 8


class Part(NamedTuple):
    ids: list[int]  # of its examples; the last one repeats to fill the data set up
    data: Dataset
    evidence: list[np.ndarray] | None


@functools.lru_cache(maxsize=64)
def _longest(length: int, states: int) -> list[Graph]:
    return pad_graphs([chain(length, states), chain(length - 1, states)])


@functools.lru_cache(maxsize=4096)
def _padded_chain(length: int, padded_length: int, states: int) -> Graph:
    return pad_graphs([chain(length, states)], like=_longest(padded_length, states))[0]


def on_rungs(graphs: list[Graph], inputs: list[dict], evidence: list | None) -> Iterator[Part]:
    """Split examples whose `inputs[i]["unary"]` has a row for each variable.

    Only plain chains are padded: other graphs come as one data set of their own size.
    """
    if not all(graph.is_chain for graph in graphs) or any("edges" in x for x in inputs):
        yield Part(list(range(len(graphs))), dataset(graphs, inputs, pad_inputs=True), evidence)
        return
    sizes = np.array([power_of_two(max(g.num_variables, SHORTEST_CHAIN)) for g in graphs])
    if sparse.issparse(inputs[0][UNARY]):
        width = power_of_two(max(NARROWEST_ROW, *(row_width(x[UNARY]) for x in inputs)))
        inputs = [x | {UNARY: sparse_rows(x[UNARY], width)} for x in inputs]
    for size in np.unique(sizes).tolist():
        own = np.flatnonzero(sizes == size)
        ids = np.pad(own, (0, power_of_two(len(own)) - len(own)), "edge").tolist()
        pad = functools.partial(resize, shape=[size])
        chains = [_padded_chain(graphs[i].num_variables, size, graphs[i].max_states) for i in ids]
        rows = [inputs[i] | {UNARY: jax.tree.map(pad, inputs[i][UNARY])} for i in ids]
        masks = evidence and [pad_labels(evidence[i], chains[0].shapes) for i in ids]
        yield Part(ids, dataset(chains, rows, pad_inputs=True), masks)
