"""Data sets for an estimator's predictions, padded so that new examples seldom compile anything.

The length of a chain, the number of examples and the width of sparse rows are each padded to a
power of two.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from latentsp.core.arrays import resize
from latentsp.core.sizes import power_of_two
from latentsp.data.batches import Dataset
from latentsp.data.dataset import dataset
from latentsp.data.sparse import row_width, sparse_rows
from latentsp.graphs.builders import chain
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.padding import pad_graphs
from latentsp.model.evidence import pad_labels

# The least padded sizes. Below them, padding costs less than another compilation would.
SHORTEST_CHAIN = 32  # variables
NARROWEST_ROW = 8  # stored values in a row of sparse features


class PaddedExamples(NamedTuple):
    """The examples that have one padded size."""

    ids: list[int]  # the index of each among the caller's examples; the last may repeat as padding
    data: Dataset
    evidence: list[np.ndarray] | None  # padded like the graphs


@functools.lru_cache(maxsize=64)  # lengths are powers of two, so there are few templates
def _template(length: int, states: int) -> list[Graph]:
    """The shape that shorter chains are padded to. `pad_graphs` would leave a lone graph as is."""
    return pad_graphs([chain(length, states), chain(length - 1, states)])


@functools.lru_cache(maxsize=4096)
def _padded_chain(length: int, padded_length: int, states: int) -> Graph:
    """A chain with the array shapes of the template, so that it reuses the template's program."""
    return pad_graphs([chain(length, states)], like=_template(padded_length, states))[0]


def padded_datasets(
    graphs: list[Graph], inputs: list[dict], evidence: list | None
) -> Iterator[PaddedExamples]:
    """Split examples into a data set for each padded length.

    Only chains without features on their edges are padded. Other examples come as one data set
    of their own size. An example's inputs are a dict with its variables' features under `UNARY`,
    and any of its edges under "edges". Every input of a chain has a row for each variable, apart
    from "offset", which is a score for each state.
    """
    if not all(graph.is_chain for graph in graphs) or any("edges" in x for x in inputs):
        data = dataset(graphs, inputs, pad_inputs=True)
        yield PaddedExamples(list(range(len(graphs))), data, evidence)
        return
    lengths = np.array([power_of_two(max(g.num_variables, SHORTEST_CHAIN)) for g in graphs])
    if sparse.issparse(inputs[0][UNARY]):
        # Every sparse row is padded to one width, which is its number of stored values.
        width = power_of_two(max(NARROWEST_ROW, *(row_width(x[UNARY]) for x in inputs)))
        inputs = [x | {UNARY: sparse_rows(x[UNARY], width)} for x in inputs]
    for length in np.unique(lengths).tolist():
        members = np.flatnonzero(lengths == length)
        ids = np.pad(members, (0, power_of_two(len(members)) - len(members)), "edge").tolist()
        chains = [_padded_chain(graphs[i].num_variables, length, graphs[i].max_states) for i in ids]
        pad = functools.partial(resize, shape=[length])  # adds rows of zeros
        keys = inputs[0].keys() - {"offset"}
        padded = [inputs[i] | {k: jax.tree.map(pad, inputs[i][k]) for k in keys} for i in ids]
        masks = evidence and [pad_labels(evidence[i], chains[0].shapes) for i in ids]
        yield PaddedExamples(ids, dataset(chains, padded, pad_inputs=True), masks)
