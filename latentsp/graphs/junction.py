"""Mark a graph to be solved exactly."""

import math
from dataclasses import replace

import numpy as np

from latentsp.core.arrays import is_concrete, to_host
from latentsp.graphs.builders import factor_graph
from latentsp.graphs.cliques import entries_of
from latentsp.graphs.graph import Graph
from latentsp.graphs.layout import with_skeletons
from latentsp.graphs.ordering import TooLargeError, narrowest_order


def _as_factor_graph(graph: Graph) -> Graph:
    """Exact answers agree in every region, so regions need only be factors."""
    if not all(group.real.all() for group in graph.groups.values()) or not graph.num_states.all():
        raise ValueError("call junction_tree on region graphs before pad_graphs, not after it")
    return factor_graph(graph.num_states, graph.scopes)


def junction_tree(graph: Graph, max_entries: int = 2**26) -> Graph:
    """The same model, with every answer exact under `jit`, `vmap` and `grad`, and so in `train`.

    Each variable gets a table over itself and the neighbours that it has when it is summed out,
    padded to the largest such table. Time and memory are in proportion to their entries. Counting
    numbers and the solver play no part. Marginal MAP is exact only where it is on a forest.

    Args:
        graph: any graph. One with loops must be built outside `jit`.
        max_entries: the most entries of all those tables together, for one example.

    Returns:
        A graph with the same variables, keys and shapes.

    Raises:
        ValueError: at once, and with the width, if the tables would be too large.
        TypeError: if the graph has loops and is traced.

    >>> import latentsp as lsp
    >>> lsp.junction_tree(lsp.grid((3, 20), 2))
    Graph(variables=60, states=2, horizontal=57, vertical=40)
    >>> lsp.junction_tree(lsp.grid((8, 8), 2), max_entries=100)
    Traceback (most recent call last):
    latentsp.graphs.ordering.TooLargeError: the best junction tree found has width ...
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph; got {type(graph).__name__}")
    if graph.is_forest:
        return replace(graph, is_junction_tree=True)
    if not is_concrete(graph, max_entries):
        raise TypeError(
            "junction_tree plans on the host: call it outside jit, and pass its result in"
        )
    if not max_entries >= 1:
        raise ValueError(f"max_entries must be positive; got {max_entries}")
    if graph.is_region_graph:
        return junction_tree(_as_factor_graph(to_host(graph)), max_entries)
    graph, size = to_host(graph), graph.num_variables
    scopes = (tuple(row) for g in graph.groups.values() for row in g.scopes[g.outer].tolist())
    order = narrowest_order(scopes, np.maximum(graph.num_states, 1).tolist(), max_entries)
    width, entries = f"{order.width} or more", f"more than {max_entries:,}"
    if len(order.variables) == size:
        rank = np.argsort(order.variables[::-1]).astype(np.int32)
        (planned,) = with_skeletons([replace(graph, rank=rank, is_junction_tree=True)])
        assert planned.skeleton.cliques is not None
        if (needed := entries_of(planned.skeleton.cliques)) <= max_entries:
            return planned
        width, entries = f"{order.width}", f"2^{math.log2(needed):.1f}"
    raise TooLargeError(
        f"the best junction tree found has width {width}, and {entries} entries; max_entries is "
        f"{max_entries:,}. Without junction_tree, the graph gets approximate answers"
    )
