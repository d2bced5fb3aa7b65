"""`junction_tree`, which marks a graph to be solved exactly, even if that is expensive.

A junction tree is given by an order of variable elimination. Each variable's table is over itself
and its neighbours when it is eliminated, and the *width* is the most neighbours that any has.
"""

import math
from dataclasses import replace

import numpy as np

from latentsp.core.arrays import is_concrete, to_host
from latentsp.graphs.builders import factor_graph
from latentsp.graphs.graph import Graph
from latentsp.graphs.layout import laid_out_again
from latentsp.graphs.ordering import TooLargeError
from latentsp.graphs.width import find_order

MAX_ENTRIES = 2**28  # with more, an index into the tables could overflow 32 bits


def _as_factor_graph(graph: Graph) -> Graph:
    """The factor graph that has a factor for each region of a region graph.

    A region graph only adds constraints that overlapping regions' marginals agree. Exact marginals
    all come from one joint distribution, so they agree anyway, and the constraints can be dropped.
    """
    # `pad_graphs` adds factors that are False in their group's `real` mask, and variables with no
    # states. `factor_graph` has no way to mark either as padding.
    if not all(group.real.all() for group in graph.groups.values()) or not graph.num_states.all():
        raise ValueError("call junction_tree on region graphs before pad_graphs, not after it")
    return factor_graph(graph.num_states, graph.scopes)


def junction_tree(graph: Graph, max_entries: int = 2**26) -> Graph:
    """The same model, with every answer exact, even if that costs too much to be the default.

    Each variable gets a table over itself and the neighbours that it has when it is summed out.
    Time and memory are in proportion to their entries. The options of approximate message passing,
    `counting` and `solver`, play no part. The result works under `jit`, `vmap` and `grad`, and so
    in `train`.

    Args:
        graph: any graph. One with loops must be built outside `jit`.
        max_entries: the most entries of all those tables together, for one example; at most 2²⁸.

    Returns:
        A graph with the same variables and factors, which takes the same dict of potentials.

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
    if graph.is_forest:  # with no loop, it already has an exact order of computation
        return replace(graph, is_junction_tree=True)
    if not is_concrete(graph, max_entries):  # one of them holds a JAX tracer
        raise TypeError(
            "junction_tree plans on the host: call it outside jit, and pass its result in"
        )
    if not max_entries >= 1:
        raise ValueError(f"max_entries must be positive; got {max_entries}")
    if graph.is_region_graph:
        return junction_tree(_as_factor_graph(to_host(graph)), max_entries)
    graph, limit = to_host(graph), min(max_entries, MAX_ENTRIES)  # `to_host` gives NumPy arrays
    # By default the search counts a tiny table as a larger one, to allow for the time that it
    # takes. The limit here is on entries alone, so `smallest=1` counts each table at its true size.
    order, entries, width = find_order(graph, limit, smallest=1)
    if order is None:
        raise TooLargeError(
            f"the best junction tree found has width {width} or more, and at least "
            f"2^{math.log2(entries):.1f} entries; the limit is {limit:,}. Without junction_tree, "
            "the graph gets approximate answers"
        )
    # A junction tree stores its order in `rank`, where the variable eliminated last has rank 0.
    # `laid_out_again` reads it there, and rebuilds the index arrays that the algorithms loop over.
    rank = np.zeros_like(graph.rank)
    rank[order[::-1]] = np.arange(len(order))
    return laid_out_again(replace(graph, rank=rank, is_junction_tree=True))
