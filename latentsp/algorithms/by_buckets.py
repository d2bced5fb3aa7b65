"""Best labellings by elimination: exact, in mini-buckets, or of a neighbourhood at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from latentsp.algorithms.buckets import Buckets
from latentsp.algorithms.contest import Contest, Method
from latentsp.model.tables import Tables

MAX_EXACT_ENTRIES = 2**25  # held at once
CLUSTER_ENTRIES, ROUNDS, ROUNDS_WORK = 2**12, 20, 1.5e8
NEIGHBOURHOOD_ENTRIES, SMALLEST_NEIGHBOURHOOD, GROWTH = 2**13, 12, 1.2
SEARCH_WORK, PATIENCE, ATTEMPTS = 4e8, 3, 6  # fruitless cycles through the sizes; and starts
MAX_NEIGHBOURHOOD = 2000
ROUNDING = 1e-12  # of a bound in float64, relative to the scores that went into it


def _solved(buckets: Buckets, labels: np.ndarray, floor: float) -> np.ndarray:
    solved = labels.copy()
    solved[list(buckets.order)] = buckets.labelling(floor)
    return solved


def whole(
    tables: Tables, is_free: np.ndarray, order: list[int], max_entries: float
) -> tuple[Buckets, np.ndarray, float]:
    """The model's buckets, the states of the variables that have no choice, and their score."""
    forced = tables.unary.argmax(1).astype(np.int32)
    buckets = Buckets(tables.given(forced, is_free), order, max_entries)
    return buckets, forced, tables.fixed_score(forced, is_free)


def without_penalties(tables: Tables, floor: float) -> Tables:
    """Matching moves scores about, and huge ones would round the rest away. This raises a bound."""

    def raised(x: np.ndarray) -> np.ndarray:
        return np.where(x > -np.inf, np.maximum(x, floor), x)

    parts = tuple(part.with_entries(raised(part.entries)) for part in tables.parts)
    return replace(tables, unary=raised(tables.unary), parts=parts)


class Eliminating(Method):
    name = "elimination"

    def suits(self, contest: Contest) -> bool:
        return contest.is_worth_listing and contest.order.entries <= MAX_EXACT_ENTRIES

    def run(self, contest: Contest) -> None:
        buckets, forced, fixed = whole(
            contest.tables, contest.is_free, contest.order.variables, math.inf
        )
        contest.tighten((buckets.upward(0) + fixed) * (1 - ROUNDING))
        contest.offer(_solved(buckets, forced, -math.inf), self.name)
        contest.is_proved = True


class MiniBuckets(Method):
    name = "mini-buckets"

    def run(self, contest: Contest) -> None:
        tables = without_penalties(contest.tables, contest.floor)
        buckets, forced, fixed = whole(
            tables, contest.is_free, contest.order.variables, CLUSTER_ENTRIES
        )
        margin = ROUNDING * tables.largest_gap() * len(forced)
        for _ in range(int(np.clip(ROUNDS_WORK / max(buckets.work, 1) / 3, 1, ROUNDS))):
            contest.tighten((buckets.upward(0) + fixed) * (1 - ROUNDING) + margin)
            contest.candidates.append(_solved(buckets, forced, contest.floor))
            contest.offer(contest.candidates[-1], self.name)
            if contest.is_over:
                return
            buckets.downward(0)


class Resolving(Method):
    """Free a random connected set of variables, and give it its best labels.

    The sets grow while nothing improves. Once none does, the search goes on from another start.
    """

    name = "neighbourhood search"

    def _ball(self, contest: Contest, centre: int, size: int) -> set[int]:
        ball, frontier = {centre}, [centre]
        while frontier and len(ball) < size:
            place = int(len(frontier) * contest.rng.random() ** 2)  # mostly breadth first
            fresh = contest.rng.permutation(list(contest.neighbours[frontier.pop(place)] - ball))
            frontier += (fresh := fresh.tolist()[: size - len(ball)])
            ball.update(fresh)
        return ball

    def _narrowed(self, contest: Contest, ball: set[int], rank: dict[int, int]) -> list[int]:
        """An order of elimination. Variables are left out at random to keep tables small."""
        counts, order = contest.tables.counts.tolist(), []
        around = {variable: contest.neighbours[variable] & ball for variable in ball}
        for variable in sorted(ball, key=rank.__getitem__):
            if variable in ball:
                scope = list(around[variable] & ball | {variable})
                size = math.prod(counts[v] for v in scope)
                while size > NEIGHBOURHOOD_ENTRIES and variable in ball and len(scope) > 1:
                    ball.remove(dropped := scope.pop(int(len(scope) * contest.rng.random())))
                    size //= counts[dropped]
                if variable in ball:
                    ball.remove(variable)
                    order.append(variable)
                    for other in scope:
                        around[other].update(scope)
        return order

    def _starts(self, contest: Contest, tables: Tables) -> Iterator[np.ndarray]:
        """The distinct candidates from the best down, and then the best with a part disturbed."""
        assert contest.labels is not None
        distinct = {x.astype(np.int32).tobytes(): x for x in (contest.labels, *contest.candidates)}
        yield from sorted(distinct.values(), key=tables.score, reverse=True)[:3]
        while True:
            labels, centre = contest.labels.copy(), contest.rng.choice(contest.order.variables)
            ball = list(self._ball(contest, centre, 2 + len(labels) // 4))
            labels[ball] = (contest.rng.random(tables.unary.shape) * (tables.unary > -np.inf))[
                ball
            ].argmax(1)
            yield labels

    def run(self, contest: Contest) -> None:
        tables = without_penalties(contest.tables, contest.floor).raised_to(contest.floor)
        free, work = contest.order.variables, 0.0
        rank = {variable: place for place, variable in enumerate(free)}
        overhead = 20 * (tables.num_factors + tables.unary.size) + 30_000
        for attempt, labels in enumerate(self._starts(contest, tables)):
            score, size, fruitless = tables.score(labels), float(SMALLEST_NEIGHBOURHOOD), 0
            while fruitless < PATIENCE:
                if (
                    contest.is_over
                    or contest.deadline is None
                    and (work > SEARCH_WORK or attempt >= ATTEMPTS)
                ):
                    return
                ball = self._ball(contest, free[contest.rng.integers(len(free))], int(size))
                order = self._narrowed(contest, ball, rank)
                is_free = np.isin(np.arange(len(labels)), order)
                # The noise breaks ties at random, so that the search drifts across plateaus.
                noise = contest.rng.random(tables.unary.shape) * 1e-7 * tables.typical_gap
                noisy = replace(tables, unary=tables.unary + noise)
                buckets = Buckets(noisy.given(labels, is_free), order, math.inf)
                buckets.upward(0)
                labels, work = _solved(buckets, labels, -math.inf), work + buckets.work + overhead
                score, gain = (new := tables.score(labels)), new - score
                if gain > 1e-6 * tables.typical_gap:
                    contest.offer(labels, self.name)
                    fruitless = 0
                elif (size := size * GROWTH) > min(len(free), MAX_NEIGHBOURHOOD) * GROWTH:
                    size, fruitless = SMALLEST_NEIGHBOURHOOD, fruitless + 1
