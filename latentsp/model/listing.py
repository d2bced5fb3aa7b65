"""A model's merged factors one by one, as float64 tables, for elimination and for files."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from latentsp.core.arrays import is_concrete, to_host
from latentsp.core.axes import Axes
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.indices import corner
from latentsp.graphs.ordering import TooLargeError
from latentsp.model.build import all_tables, merge_potentials
from latentsp.model.evidence import check_evidence, refuse_shares
from latentsp.model.potentials import Potentials, check_potentials, raise_on_bad_scores


class Listed(NamedTuple):
    key: str
    row: int
    scope: Axes
    table: np.ndarray  # cut to its variables' own states; padding has one


def list_factors(
    graph: Graph, potentials: Potentials, evidence: Any, max_entries: int
) -> list[Listed]:
    """Check the arguments. Each variable's unaries come first, and any constant comes last."""
    if not is_concrete(graph, potentials, evidence):
        raise TypeError(
            "this function runs on the host, and cannot be used under jit, vmap or grad"
        )
    graph = to_host(graph)
    with jax.enable_x64():
        checked = jax.tree.map(lambda x: np.asarray(x, float), check_potentials(graph, potentials))
        if (entries := sum(map(math.prod, graph.shapes.values()))) > max_entries:
            raise TooLargeError(
                f"as dense tables the model has 2^{math.log2(entries):.0f} entries; "
                f"the limit is {max_entries:,}"
            )
        raise_on_bad_scores(graph, checked)
        merged, constant = merge_potentials(
            graph, checked, check_evidence(graph, refuse_shares(evidence, "exact"))
        )
    counts = np.maximum(graph.num_states, 1).tolist()
    scopes = {UNARY: {i: [i] for i in range(len(counts))}}
    for name, group in graph.groups.items():
        rows = np.flatnonzero(group.outer | group.inner)
        scopes[name] = dict(zip(rows.tolist(), group.scopes[rows].tolist(), strict=True))
    factors = []
    for key, by_row in scopes.items():
        tables = all_tables(graph, key, merged[key])
        for row, scope in by_row.items():
            factors.append(
                Listed(key, row, tuple(scope), tables[corner(row, (counts[i] for i in scope))])
            )
    return factors + [Listed(UNARY, -1, (), np.asarray(constant))] * bool(constant)
