"""Decide, from its structure alone, whether a loopy graph is *narrow*: cheap to solve exactly.

Eliminating a variable makes a *clique*, a table over that variable and its neighbours at the time.
A graph is narrow if some order of elimination keeps the cliques' total size within a budget. This
search runs whenever a loopy graph is built, so it must give up quickly on a *wide* graph, one that
is not narrow.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from latentsp.graphs.graph import Graph
from latentsp.graphs.indices import join
from latentsp.graphs.ordering import (
    Heuristic,
    Neighbours,
    cuthill_mckee_ranks,
    eliminate_greedily,
    neighbours_of,
    quick_fill_in,
)

# The most entries that a junction tree's cliques may hold together for it to be the default. Exact
# answers cost as much as message passing near 2^15 entries in training, and 2^24 for one answer,
# so this lies between the two.
BUDGET = 2**18
# A smaller clique counts as this many entries, for the time that it takes to plan and to loop over.
SMALLEST_CLIQUE = 32
# Minimum fill (next eliminate the variable that adds the fewest edges) is slow, and seldom beats
# minimum degree (the one with the fewest neighbours) by more than this factor.
MAX_FILL_GAIN = 16
# This many variables of a large graph are searched first, so that a wide one is refused sooner.
FIRST_SUBGRAPH = 1024
# Factors whose dense tables hold this many entries are beyond any limit, whatever the order.
HOPELESS_ENTRIES = 2**40


class FoundOrder(NamedTuple):
    """The result of a search. Without an order, the sizes are those reached when it gave up."""

    order: list[int] | None  # None if no order was found within the limit
    entries: float  # of all the cliques together
    width: int  # the most neighbours that a variable had when it was eliminated


class OrderSearch(NamedTuple):
    """Tries greedy orders of elimination, and measures each by the total size of its cliques."""

    num_states: list[int]  # of each variable
    max_states: int  # in a clique, the axis of the eliminated variable is padded to this size
    smallest: int  # the least number of entries that a clique counts as

    def greedy(self, graph: Neighbours, cost: Heuristic, limit: float) -> FoundOrder:
        """Always eliminate the variable of least cost. Give up once the entries pass `limit`.

        `graph` maps each variable to its set of neighbours, and `cost` takes it and a variable.
        """
        # Charge every clique's least size at the start, so that a failure shows sooner.
        order, entries, width = [], self.smallest * len(graph), 0
        for variable, adjacent in eliminate_greedily(graph, cost):
            size = self.max_states * math.prod(map(self.num_states.__getitem__, adjacent))
            entries += max(size - self.smallest, 0)
            width = max(width, len(adjacent))
            if entries > limit:
                return FoundOrder(order=None, entries=entries, width=width)
            order.append(variable)
        return FoundOrder(order, entries, width)

    def best(self, graph: Neighbours, limit: float) -> FoundOrder:
        """The best of minimum degree, index order, reverse Cuthill-McKee and minimum fill."""
        # Minimum degree may run past the limit, to show whether minimum fill has a chance.
        best = self.greedy(graph, lambda neighbours, v: len(neighbours[v]), MAX_FILL_GAIN * limit)
        good_enough = min(2 * self.smallest * len(graph), limit)  # twice the least possible
        if best.order is not None and best.entries <= good_enough:
            return best
        ranks = cuthill_mckee_ranks(graph)  # an order that crosses a long, thin graph end to end
        costs: list[Heuristic] = [lambda _, v: v, lambda _, v: ranks[v]]
        if best.order is not None:
            costs.append(quick_fill_in)  # minimum fill
        for cost in costs:
            found = self.greedy(graph, cost, min(limit, best.entries))
            if found.order is not None:
                best = found
        return best if best.entries <= limit else best._replace(order=None)


def _lower_bound(graph: Graph, scopes: list[np.ndarray], smallest: int) -> FoundOrder:
    """The entries and the width that any order needs, found with no loop over the variables."""
    num_variables = int(np.count_nonzero(graph.num_states))
    has_choice = graph.num_states > 1  # a variable with one state does not enlarge a clique
    # Elimination writes out every factor as a dense table, and each factor lies in some clique.
    table_entries = sum(group.size * math.prod(group.shape) for group in graph.groups.values())
    least_width = max(rows.shape[1] for rows in scopes) - 1
    if table_entries > HOPELESS_ENTRIES or not has_choice.any():
        return FoundOrder(order=None, entries=table_entries, width=least_width)

    # Count the distinct pairs of variables that share a factor. `pairs` is (2, pairs).
    columns = [pair for rows in scopes for pair in itertools.combinations(rows.T, 2)]
    pairs = np.sort([join(ends) for ends in zip(*columns, strict=True)], axis=0).astype(np.int64)
    pairs = pairs[:, has_choice[pairs].all(0)]
    num_pairs = len(np.unique(pairs[0] * len(has_choice) + pairs[1]))

    # Whichever variable of a pair is eliminated first has the other as a neighbour. A clique's size
    # is convex in its neighbours, so the total is least if every clique has the mean number.
    mean_neighbours = num_pairs / num_variables
    fewest_states = graph.num_states[has_choice].min()
    log_joint_states = min(mean_neighbours * math.log2(fewest_states), 99)  # 99 prevents overflow
    entries = num_variables * max(graph.max_states * 2**log_joint_states, smallest)
    return FoundOrder(
        order=None, entries=entries, width=max(least_width, math.ceil(mean_neighbours))
    )


def find_order(graph: Graph, limit: float = BUDGET, smallest: int = SMALLEST_CLIQUE) -> FoundOrder:
    """Seek an order whose cliques hold at most `limit` entries; each counts `smallest` or more."""
    variables = np.flatnonzero(graph.num_states)  # a variable with no states is padding
    # For each group (the factors under one name), their (factors, arity) variables. `outer` leaves
    # out padding, duplicates, and regions inside others, none of which joins any further variables.
    scopes = [group.scopes[group.outer] for group in graph.groups.values() if group.outer.any()]
    if not scopes:
        return FoundOrder(variables.tolist() or None, len(variables) * smallest, 0)
    if len(variables) * smallest > limit:
        return FoundOrder(order=None, entries=len(variables) * smallest, width=1)
    if (bound := _lower_bound(graph, scopes, smallest)).entries > limit:
        return bound
    search = OrderSearch(graph.num_states.tolist(), graph.max_states, smallest)
    # A subgraph is no wider than the whole, so a failure on a small one settles the question. Try
    # ever larger ones, each of the first `size` variables in breadth-first order.
    size = FIRST_SUBGRAPH
    while True:
        is_whole = 2 * size >= len(variables)
        is_kept = (graph.num_states > 0) & (is_whole | (graph.rank < size))
        kept = (row for rows in scopes for row in rows[is_kept[rows].all(1)].tolist())
        found = search.best(neighbours_of(np.flatnonzero(is_kept).tolist(), kept), limit)
        if is_whole or found.order is None:
            return found
        size *= 4
