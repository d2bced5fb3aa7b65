"""Choose an order of elimination that keeps the tables small."""

import heapq
import math
import random
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

Neighbours = dict[int, set[int]]
ATTEMPTS, MAX_FILLED_DEGREE = 20, 40
CHEAP = 2**22  # entries; an order this good is not worth improving
HOPELESS = 500  # variables still left when the quick heuristic passes the limit


class TooLargeError(ValueError):
    """The model needs more memory than allowed."""


class Order(NamedTuple):
    entries: int  # held at once: every message, and three copies of the largest table
    width: int
    variables: list[int]  # stops short if the limit was passed


def _fill(neighbours: Neighbours, variable: int) -> int:
    around = neighbours[variable]
    return sum(len(around) - 1 - len(around & neighbours[other]) for other in around)


def _greedy(
    graph: Neighbours,
    counts: list[int],
    last: Collection[int],
    limit: float,
    cost: Callable[[Neighbours, int], float],
    max_table: float = math.inf,
) -> Order:
    neighbours = {variable: set(around) for variable, around in graph.items()}
    keys = {variable: (variable in last, cost(neighbours, variable)) for variable in neighbours}
    heap = sorted((key, variable) for variable, key in keys.items())
    order: list[int] = []
    stored = largest = width = 0
    while heap:
        key, variable = heapq.heappop(heap)
        if keys.get(variable) != key:
            continue
        around = neighbours.pop(variable)
        size = math.prod(counts[other] for other in around)
        stored, largest = stored + size, max(largest, size * counts[variable])
        width = max(width, len(around))
        if stored + 3 * largest > limit or largest > max_table:
            break
        del keys[variable]
        order.append(variable)
        for other in around:
            neighbours[other] |= around
            neighbours[other] -= {other, variable}
        stale = around.union(*(neighbours[o] for o in around)) if len(graph) <= HOPELESS else around
        for other in stale:
            keys[other] = other in last, cost(neighbours, other)
            heapq.heappush(heap, (keys[other], other))
    return Order(stored + 3 * largest, width, order)


def neighbours_of(variables: Iterable[int], scopes: Iterable[tuple[int, ...]]) -> Neighbours:
    graph: Neighbours = {variable: set() for variable in variables}
    for scope in scopes:
        for variable in scope:
            graph[variable].update(other for other in scope if other != variable)
    return graph


def _swept(graph: Neighbours) -> dict[int, int]:
    """Each variable's place in an order that crosses a strip from one end to the other."""
    ids = {variable: i for i, variable in enumerate(graph)}
    columns = [ids[other] for around in graph.values() for other in around]
    ends = np.cumsum([0, *map(len, graph.values())])
    links = sparse.csr_array((np.ones(len(columns)), columns, ends), (len(ids),) * 2)
    places = np.argsort(csgraph.reverse_cuthill_mckee(links, symmetric_mode=True))
    return dict(zip(graph, places.tolist(), strict=True))


def narrowest_order(scopes: Iterable[tuple[int, ...]], counts: list[int], limit: int) -> Order:
    """For tables that are all padded to the largest, and together may have `limit` entries."""
    graph = neighbours_of(range(len(counts)), scopes)
    places, largest = _swept(graph), max(limit // len(counts), 1)
    costs: list[Callable] = [
        lambda around, v: len(around[v]),
        lambda _, v: v,
        lambda _, v: places[v],
    ]
    orders = [_greedy(graph, counts, (), math.inf, cost, largest) for cost in costs]
    if min(len(graph) - len(order.variables) for order in orders) <= HOPELESS:
        orders.append(_greedy(graph, counts, (), math.inf, _fill, largest))
    return min(orders, key=lambda o: (len(o.variables) < len(graph), o.width, o.entries))


def complete_order(graph: Neighbours, counts: list[int]) -> Order:
    """By minimum fill, however wide. Once tables are hopeless, the rest go by their degree."""

    def cost(neighbours: Neighbours, variable: int) -> float:
        degree = len(neighbours[variable])
        return _fill(neighbours, variable) if degree <= MAX_FILLED_DEGREE else degree**2

    order = _greedy(graph, counts, (), math.inf, cost, 2.0**100)
    if order.entries > CHEAP:
        places = _swept(graph)
        swept = _greedy(graph, counts, (), order.entries, lambda _, v: places[v], 2.0**100)
        order = swept if len(swept.variables) == len(graph) and swept.entries <= 2**25 else order
    rest = sorted(graph.keys() - set(order.variables), key=lambda v: len(graph[v]))
    return order._replace(variables=order.variables + rest)


def choose_order(
    variables: Iterable[int],
    scopes: Iterable[tuple[int, ...]],
    counts: list[int],
    last: Collection[int],
    limit: int,
) -> Order:
    """The best of minimum degree, index order and randomised minimum fill, ending with `last`."""
    graph = neighbours_of(variables, scopes)

    def quality(order: Order) -> tuple[bool, int]:
        return len(order.variables) < len(graph), order.entries

    best = _greedy(graph, counts, last, limit, lambda around, v: len(around[v]))
    if best.entries <= min(CHEAP, limit):
        return best
    hopeless = len(graph) - len(best.variables) > HOPELESS
    best = min(best, _greedy(graph, counts, last, limit, lambda _, v: v), key=quality)
    rng = random.Random(0)
    for _ in range(0 if hopeless else max(1, min(ATTEMPTS, 10_000 // len(graph)))):
        attempt = _greedy(
            graph, counts, last, min(limit, best.entries), lambda a, v: _fill(a, v) + rng.random()
        )
        if len(attempt.variables) == len(graph):
            best = min(best, attempt, key=quality)
        if best.entries <= min(CHEAP, limit):
            break
    return best
