"""Choose an order of elimination that keeps the tables small."""

import heapq
import math
import random
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

Neighbours = dict[int, set[int]]
ATTEMPTS = 20
CHEAP = 2**22  # entries; an order this good is not worth improving
HOPELESS = 500  # variables still left when the quick heuristic passes the limit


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
    limit: int,
    cost: Callable[[Neighbours, int], float],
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
        if stored + 3 * largest > limit:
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


def choose_order(
    variables: Iterable[int],
    scopes: Iterable[tuple[int, ...]],
    counts: list[int],
    last: Collection[int],
    limit: int,
) -> Order:
    """The best of minimum degree, index order and randomised minimum fill, ending with `last`."""
    graph: Neighbours = {variable: set() for variable in variables}
    for scope in scopes:
        for variable in scope:
            graph[variable].update(other for other in scope if other != variable)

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
