"""Best labellings by bucket elimination: exact, in mini-buckets, or a neighbourhood at a time.

`decode` calls each method's `run` if its `suits` is true. They share a `SearchState`, whose `offer`
keeps the best labelling so far, the *incumbent*, and whose `tighten` keeps the least upper bound.

Each variable's and factor's best score is 0, and `typical_gap` is the median distance of the others
below 0. A *penalty* is a huge finite negative score. A variable is *free* if it has a choice of
states. Work is counted in table entries, and `buckets.work` is that of one pass over the buckets.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentsp.algorithms.exact.buckets import Buckets
from latentsp.algorithms.search.base import Method, SearchState
from latentsp.model.tables import Tables

MAX_EXACT_ENTRIES = 2**25  # the most table entries that exact elimination may hold at once
ROUNDING = 1e-12  # the error of a bound in float64, relative to the scores that went into it

CLUSTER_ENTRIES = 2**12  # of a mini-bucket's table: larger ones are slower, and bound more tightly
# A round of moment matching moves scores between a variable's mini-buckets, so that they agree.
MAX_MATCHING_ROUNDS = 20  # each may tighten the mini-buckets' bound, and gives another labelling
MATCHING_WORK = 1.5e8  # a large model gets fewer rounds, to stay within this work

NEIGHBOURHOOD_ENTRIES = 2**13  # of one table in a neighbourhood: larger ones free more variables
MIN_NEIGHBOURHOOD = 12  # the variables in the first and cheapest neighbourhoods
MAX_NEIGHBOURHOOD = 2000  # once it has tried this many, the search returns to the smallest size
GROWTH = 1.2  # the factor by which the size grows after a neighbourhood brings no gain
PATIENCE = 3  # cycles through all the sizes without a gain, before the search restarts
MAX_STARTS = 6  # with no deadline, the search ends after this many starts
SEARCH_WORK = 4e8  # or after this much work
TIE_NOISE = 1e-7  # breaks ties at random, as a fraction of the typical gap
LEAST_GAIN = 1e-6  # a smaller fraction of the typical gap does not count as an improvement


class FreeBuckets(NamedTuple):
    """The buckets of a model's free variables, and what they leave out."""

    buckets: Buckets
    forced: np.ndarray  # (N,) labels, of which those of the variables with no choice matter
    fixed_score: float  # the total of the unaries and factors that hold no free variable


def buckets_of(search: SearchState, tables: Tables, max_entries: float) -> FreeBuckets:
    """Fix each variable that is not free at its only state, and sort the rest into buckets.

    `tables` are the search's own, or those with their penalties raised.
    """
    is_free, order = search.is_free, search.order.variables
    forced = tables.unary.argmax(1).astype(np.int32)
    buckets = Buckets(tables.given(forced, is_free), order, max_entries)
    return FreeBuckets(buckets, forced, tables.fixed_score(forced, is_free))


def _relabelled(buckets: Buckets, labels: np.ndarray, floor: float) -> np.ndarray:
    """A copy of the labels in which the buckets' variables have their best states.

    The buckets must have had an upward pass. Scores below `floor` count as `floor` in the choice.
    """
    relabelled = labels.copy()
    relabelled[list(buckets.order)] = buckets.labelling(floor)
    return relabelled


def without_penalties(tables: Tables, floor: float) -> Tables:
    """Raise every finite score to at least `floor`. An upper bound on the result stays valid.

    Mini-buckets move scores between tables, and a huge one would round the rest away.
    """

    def raised(x: np.ndarray) -> np.ndarray:
        return np.where(x > -np.inf, np.maximum(x, floor), x)

    return replace(tables.map_entries(raised), unary=raised(tables.unary))


class Eliminating(Method[SearchState]):
    """Exact max-product elimination, for a model whose tables fit in memory."""

    name = "elimination"

    def suits(self, search: SearchState) -> bool:
        """Whether there is time to loop over the factors in Python, and memory for the tables."""
        return search.is_affordable and search.order.entries <= MAX_EXACT_ENTRIES

    def run(self, search: SearchState) -> None:
        buckets, forced, fixed_score = buckets_of(search, search.tables, math.inf)
        best_score = buckets.upward(temperature=0) + fixed_score
        search.tighten(best_score * (1 - ROUNDING))  # the score is not positive, so this raises it
        search.offer(_relabelled(buckets, forced, -math.inf), self.name)
        search.is_proved = True


class MiniBuckets(Method[SearchState]):
    """Elimination with tables of bounded size. Each round gives a bound and a labelling."""

    name = "mini-buckets"

    def run(self, search: SearchState) -> None:
        # `score_floor` is far below the ordinary scores, but not so low as to round them away.
        tables = without_penalties(search.tables, search.score_floor)
        buckets, forced, fixed_score = buckets_of(search, tables, CLUSTER_ENTRIES)
        # Moment matching loses precision in the scores that it moves. Allow for it in each bucket.
        margin = ROUNDING * tables.largest_gap() * len(forced)
        # A round passes over the buckets three times: up, to read off a labelling, and down.
        affordable_rounds = MATCHING_WORK / max(buckets.work, 1) / 3
        for _ in range(int(np.clip(affordable_rounds, 1, MAX_MATCHING_ROUNDS))):
            bound = buckets.upward(temperature=0) + fixed_score
            search.tighten(bound * (1 - ROUNDING) + margin)
            labels = _relabelled(buckets, forced, search.score_floor)
            search.candidates.append(labels)  # a start for the neighbourhood search
            search.offer(labels, self.name)
            if search.should_stop:
                return
            buckets.downward(temperature=0)  # finds the beliefs that the next round matches


def _random_neighbourhood(search: SearchState, centre: int, size: int) -> set[int]:
    """A connected set of at most `size` free variables, grown at random from `centre`."""
    members, frontier = {centre}, [centre]
    while frontier and len(members) < size:
        # Squaring favours the front of the queue, so the growth is mostly breadth first.
        variable = frontier.pop(int(len(frontier) * search.rng.random() ** 2))
        unseen = search.rng.permutation(list(search.neighbours[variable] - members))
        added = unseen.tolist()[: size - len(members)]
        frontier += added
        members.update(added)
    return members


def _cheap_order(search: SearchState, remaining: set[int], rank: dict[int, int]) -> list[int]:
    """An order of elimination, by `rank`, for as many of the `remaining` variables as is cheap.

    This simulates the elimination, which empties `remaining`. Wherever a table would be too large,
    variables of that table are left out at random, and so will keep their labels.
    """
    counts, order = search.tables.counts.tolist(), []
    neighbours = {variable: search.neighbours[variable] & remaining for variable in remaining}
    for variable in sorted(remaining, key=rank.__getitem__):
        if variable not in remaining:
            continue
        scope = list(neighbours[variable] & remaining | {variable})
        entries = math.prod(counts[v] for v in scope)
        while entries > NEIGHBOURHOOD_ENTRIES and variable in remaining and len(scope) > 1:
            dropped = scope.pop(int(len(scope) * search.rng.random()))
            remaining.remove(dropped)
            entries //= counts[dropped]
        if variable in remaining:
            remaining.remove(variable)
            order.append(variable)
            for other in scope:  # eliminating a variable connects its neighbours
                neighbours[other].update(scope)
    return order


def _starts(search: SearchState, tables: Tables) -> Iterator[np.ndarray]:
    """The three best distinct labellings so far; then the incumbent, a quarter of it randomised."""
    assert search.labels is not None
    distinct = {x.astype(np.int32).tobytes(): x for x in (search.labels, *search.candidates)}
    yield from sorted(distinct.values(), key=tables.score, reverse=True)[:3]
    while True:
        labels, centre = search.labels.copy(), search.rng.choice(search.order.variables)
        disturbed = list(_random_neighbourhood(search, centre, 2 + len(labels) // 4))
        draws = search.rng.random(tables.unary.shape) * (tables.unary > -np.inf)
        labels[disturbed] = draws[disturbed].argmax(1)  # a random allowed state for each
        yield labels


class NeighbourhoodSearch(Method[SearchState]):
    """Repeatedly give a random connected set of variables its best labels, with the rest fixed.

    The sets grow while nothing improves. After a few cycles through all the sizes without a gain,
    the search goes on from another start.
    """

    name = "neighbourhood search"

    def run(self, search: SearchState) -> None:
        # Penalties, and then the factors' -inf scores, are raised to a finite floor far below the
        # ordinary scores, so that the search can cross hard constraints.
        floor = search.score_floor
        tables = without_penalties(search.tables, floor).map_entries(lambda x: np.maximum(x, floor))
        free, work = search.order.variables, 0.0
        rank = {variable: index for index, variable in enumerate(free)}
        # The rough work of one move apart from its elimination: scoring the whole labelling, which
        # grows with the model, and a fixed cost. It only decides when `SEARCH_WORK` is spent.
        overhead = 20 * (tables.num_factors + tables.unary.size) + 30_000
        for start, labels in enumerate(_starts(search, tables)):
            score, size, idle_cycles = tables.score(labels), float(MIN_NEIGHBOURHOOD), 0
            while idle_cycles < PATIENCE:
                is_spent = search.deadline is None and (work > SEARCH_WORK or start >= MAX_STARTS)
                if search.should_stop or is_spent:
                    return
                centre = free[search.rng.integers(len(free))]
                order = _cheap_order(search, _random_neighbourhood(search, centre, int(size)), rank)
                may_move = np.isin(np.arange(len(labels)), order)
                # The noise breaks ties at random, so that the search drifts across plateaus.
                noise = search.rng.random(tables.unary.shape) * TIE_NOISE * tables.typical_gap
                noisy = replace(tables, unary=tables.unary + noise)
                # Fix the other variables at their labels, and eliminate these exactly.
                buckets = Buckets(noisy.given(labels, may_move), order, math.inf)
                buckets.upward(temperature=0)
                labels = _relabelled(buckets, labels, -math.inf)
                work += buckets.work + overhead
                previous, score = score, tables.score(labels)
                if score - previous > LEAST_GAIN * tables.typical_gap:
                    search.offer(labels, self.name)
                    idle_cycles = 0
                else:
                    size *= GROWTH
                    if size > min(len(free), MAX_NEIGHBOURHOOD) * GROWTH:  # the largest was tried
                        size, idle_cycles = MIN_NEIGHBOURHOOD, idle_cycles + 1
