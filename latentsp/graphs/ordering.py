"""Greedy heuristics for an order of variable elimination that keeps the tables small.

Eliminating a variable joins its neighbours to each other, and makes a table over the variable and
those neighbours. *Minimum degree* next eliminates the variable with the fewest neighbours, and
*minimum fill* the one that adds the fewest edges. An order's *width* is the most neighbours that a
variable has when it is eliminated.
"""

import heapq
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

Neighbours = dict[int, set[int]]  # a graph: each variable -> the variables adjacent to it
Heuristic = Callable[[Neighbours, int], float]  # the cost of eliminating this variable next

# An order that needs no more table entries than this is not worth the time to improve.
CHEAP_ENTRIES = 2**22
# Randomised minimum fill is tried at most this many times, and on a large graph only as often as
# eliminates MAX_ATTEMPTED_VARIABLES in all. More attempts may find a better order, but take longer.
MAX_ATTEMPTS = 20
MAX_ATTEMPTED_VARIABLES = 10_000
# Minimum fill is skipped if minimum degree runs out of memory with more variables than this left.
HOPELESS_VARIABLES = 500
# In a graph of up to this many variables, every cost is kept up to date. In a larger one that is
# too slow, and only the costs of an eliminated variable's neighbours are updated.
MAX_THOROUGH_VARIABLES = 500
# The fill-in of a variable with more neighbours than this is bounded, as counting it is slow.
MAX_FILL_IN_DEGREE = 40
# Once a table has this many entries, `complete_order` stops choosing the next variable with care.
HOPELESS_TABLE = 2.0**100
# `complete_order` prefers the Cuthill-McKee order only up to this many entries, for exact answers.
MAX_CUTHILL_MCKEE_ENTRIES = 2**25


class TooLargeError(ValueError):
    """The model needs more memory than allowed."""


class Order(NamedTuple):
    """An order of elimination, and the memory that it needs."""

    entries: int  # held at once: each table with its variable summed out, and 3 × the largest table
    width: int  # the most neighbours that a variable has when it is eliminated
    variables: list[int]  # in order; incomplete if the search gave up at its limit


def neighbours_of(variables: Iterable[int], scopes: Iterable[tuple[int, ...]]) -> Neighbours:
    """The graph in which two variables are adjacent if they share a scope."""
    graph: Neighbours = {variable: set() for variable in variables}
    for scope in scopes:
        for variable in scope:
            graph[variable].update(other for other in scope if other != variable)
    return graph


def fill_in(neighbours: Neighbours, variable: int) -> int:
    """Twice the number of edges that eliminating the variable would add."""
    adjacent = neighbours[variable]
    # For each neighbour, count the other neighbours that it is not yet joined to.
    return sum(len(adjacent) - 1 - len(adjacent & neighbours[other]) for other in adjacent)


def quick_fill_in(neighbours: Neighbours, variable: int) -> int:
    """`fill_in`, or an upper bound for a variable with too many neighbours to compare."""
    degree = len(neighbours[variable])
    return fill_in(neighbours, variable) if degree <= MAX_FILL_IN_DEGREE else degree**2


def cuthill_mckee_ranks(graph: Neighbours) -> dict[int, int]:
    """Each variable's place in the reverse Cuthill-McKee order.

    That order crosses a long, thin graph from one end to the other, however it is numbered.
    """
    ids = {variable: i for i, variable in enumerate(graph)}
    columns = [ids[other] for adjacent in graph.values() for other in adjacent]
    row_starts = np.cumsum([0, *map(len, graph.values())])
    links = sparse.csr_array((np.ones(len(columns)), columns, row_starts), (len(ids),) * 2)
    ranks = np.argsort(csgraph.reverse_cuthill_mckee(links, symmetric_mode=True))
    return dict(zip(graph, ranks.tolist(), strict=True))


def eliminate_greedily(
    graph: Neighbours,
    cost: Callable[[Neighbours, int], float | tuple[bool, float]],
    is_thorough: bool = False,
) -> Iterator[tuple[int, set[int]]]:
    """Repeatedly eliminate the variable of least cost. Yields each with its neighbours at the time.

    The costs of those neighbours are then updated. With `is_thorough`, so are the costs of their
    neighbours, whose fill-in may have changed too. `graph` itself is left as it is.
    """
    neighbours = {variable: set(adjacent) for variable, adjacent in graph.items()}
    costs = {variable: cost(neighbours, variable) for variable in neighbours}
    heap = sorted((key, variable) for variable, key in costs.items())
    while heap:
        key, variable = heapq.heappop(heap)
        if costs.get(variable) != key:  # a stale entry: the variable is gone, or has a new cost
            continue
        adjacent = neighbours.pop(variable)
        yield variable, adjacent
        del costs[variable]
        for other in adjacent:
            neighbours[other] |= adjacent
            neighbours[other] -= {other, variable}
        affected = adjacent.union(*(neighbours[v] for v in adjacent)) if is_thorough else adjacent
        for other in affected:
            costs[other] = cost(neighbours, other)
            heapq.heappush(heap, (costs[other], other))


def _greedy_order(
    graph: Neighbours,
    num_states: list[int],
    last: Collection[int],
    limit: float,
    cost: Heuristic,
    max_table: float = math.inf,
) -> Order:
    """The order that `cost` gives, with the variables in `last` after all the others.

    It stops short once the memory passes `limit` entries, or one table passes `max_table`.
    """

    def key(neighbours: Neighbours, variable: int) -> tuple[bool, float]:
        return variable in last, cost(neighbours, variable)

    order: list[int] = []
    message_entries = largest_table = entries = width = 0
    for variable, adjacent in eliminate_greedily(graph, key, len(graph) <= MAX_THOROUGH_VARIABLES):
        message_size = math.prod(num_states[other] for other in adjacent)
        message_entries += message_size
        largest_table = max(largest_table, message_size * num_states[variable])
        entries = message_entries + 3 * largest_table  # the table, and two temporary copies
        width = max(width, len(adjacent))
        if entries > limit or largest_table > max_table:
            break
        order.append(variable)
    return Order(entries, width, order)


def complete_order(graph: Neighbours, num_states: list[int]) -> Order:
    """An order of all the variables, however large its tables are, for approximate elimination.

    This is minimum fill, unless the Cuthill-McKee order is no larger and small enough to solve
    exactly. Once a table is hopelessly large, the remaining variables go by their original degree.
    """
    order = _greedy_order(graph, num_states, (), math.inf, quick_fill_in, HOPELESS_TABLE)
    if order.entries > CHEAP_ENTRIES:
        ranks = cuthill_mckee_ranks(graph)
        by_rank = _greedy_order(
            graph, num_states, (), order.entries, lambda _, v: ranks[v], HOPELESS_TABLE
        )
        if len(by_rank.variables) == len(graph) and by_rank.entries <= MAX_CUTHILL_MCKEE_ENTRIES:
            order = by_rank
    rest = sorted(graph.keys() - set(order.variables), key=lambda v: len(graph[v]))
    return order._replace(variables=order.variables + rest)


def choose_order(
    variables: Iterable[int],
    scopes: Iterable[tuple[int, ...]],
    num_states: list[int],
    last: Collection[int],
    limit: int,
) -> Order:
    """The best of minimum degree, index order and randomised minimum fill.

    The variables in `last` are eliminated after all the others, as marginal MAP needs. If no order
    is found that needs at most `limit` entries, the result lists only some of the variables.
    """
    graph, rng = neighbours_of(variables, scopes), random.Random(0)

    def badness(order: Order) -> tuple[bool, int]:
        """Any complete order beats an incomplete one, and then the smaller one wins."""
        return len(order.variables) < len(graph), order.entries

    def noisy_fill_in(neighbours: Neighbours, variable: int) -> float:
        return fill_in(neighbours, variable) + rng.random()  # the noise only breaks ties

    best = _greedy_order(graph, num_states, last, limit, lambda neighbours, v: len(neighbours[v]))
    if best.entries <= min(CHEAP_ENTRIES, limit):
        return best
    is_hopeless = len(graph) - len(best.variables) > HOPELESS_VARIABLES
    best = min(best, _greedy_order(graph, num_states, last, limit, lambda _, v: v), key=badness)
    if is_hopeless:
        return best
    for _ in range(max(1, min(MAX_ATTEMPTS, MAX_ATTEMPTED_VARIABLES // len(graph)))):
        attempt = _greedy_order(graph, num_states, last, min(limit, best.entries), noisy_fill_in)
        if len(attempt.variables) == len(graph):
            best = min(best, attempt, key=badness)
        if best.entries <= min(CHEAP_ENTRIES, limit):
            break
    return best
