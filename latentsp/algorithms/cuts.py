"""Minimum cuts through SciPy: exact for binary submodular pairs, and as moves for metric ones."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from latentsp.algorithms.contest import Contest, Method
from latentsp.model.tables import Tables

MAX_CAPACITY, MAX_REFINEMENTS, MAX_CYCLES = 2**29, 40, 5
MAX_EXPANDED = 10**6  # pairs times states, for the default effort


class Network(NamedTuple):
    """Costs, up to a constant: `switch` for state 1, and on pairs for (0, 1) and for (1, 0)."""

    switch: np.ndarray  # (N,) of either sign
    pairs: np.ndarray  # (E, 2)
    unequal: np.ndarray  # (E, 2); negative if the pair is not submodular
    size: float  # of what was moved from the pairs to the variables

    @classmethod
    def between(cls, tables: Tables, first: np.ndarray, second: np.ndarray) -> "Network":
        """For the choice, at each variable, between two labellings."""
        options, every = np.stack([first, second], 1), np.arange(len(first))
        with np.errstate(invalid="ignore"):
            switch = np.nan_to_num(
                tables.unary[every, first] - tables.unary[every, second],
                posinf=np.inf,
                neginf=-np.inf,
            )
            unequal, size = [np.zeros((0, 2))], 0.0
            for part in tables.parts:
                left, right = (options[ends] for ends in part.scopes.T)
                a, b, c, d = (
                    -part.at(np.stack([left[:, i], right[:, j]], 1)) for i in (0, 1) for j in (0, 1)
                )
                own = np.minimum(np.maximum((d - a) / 2, d - b), c - a)
                for ends, moved in zip(part.scopes.T, (own, d - a - own), strict=True):
                    switch += np.bincount(ends, moved, len(first))
                unequal.append(np.stack([b - d + own, c - a - own], 1))
                size += (a + d + 2 * abs(own)).sum()
        pairs = np.concatenate(
            [np.zeros((0, 2), np.int32), *(part.scopes for part in tables.parts)]
        )
        return cls(switch, pairs, np.concatenate(unequal), size)

    @property
    def is_submodular(self) -> bool:
        """To the rounding of float64, by which `cut` then raises the costs."""
        return bool(self.size < np.inf and (self.unequal >= -1e-15 * self.size).all())

    def _capacities(self) -> sparse.csr_array:
        """From the source, node N, to the sink. A variable in state 1 is on the sink's side."""
        size, unequal = len(self.switch), np.maximum(self.unequal, 0)
        every, costs_one = np.arange(size, dtype=np.int32), self.switch > 0
        tails = np.concatenate(
            [self.pairs[:, 0], self.pairs[:, 1], np.where(costs_one, size, every)]
        )
        heads = np.concatenate(
            [self.pairs[:, 1], self.pairs[:, 0], np.where(costs_one, every, size + 1)]
        )
        values = np.concatenate([unequal[:, 0], unequal[:, 1], abs(self.switch)])
        values = np.where(values < np.inf, values, 2 * values[values < np.inf].sum() + 1)
        return sparse.csr_array((values, (tails, heads)), (size + 2, size + 2))

    def cut(self, precision: float) -> tuple[np.ndarray, float]:
        """Which variables take state 1, and the most by which another choice can cost less.

        Capacities are rounded down to integers, so the flow is a true one. What the cut leaves of
        the real capacities is the gap. While it matters, the rest is solved again in finer units.
        """
        spare, source = self._capacities(), len(self.switch)
        # A first guess at the most that one edge has to carry. The second round knows a true limit.
        sizes = np.append(self.unequal, self.switch)
        gap, total = 4 * abs(sizes[abs(sizes) < np.inf]).max(initial=1e-30), 0.0
        for _ in range(MAX_REFINEMENTS):
            unit = 2 * gap / MAX_CAPACITY or 1.0
            whole = spare.copy()
            whole.data = (np.minimum(spare.data, 2 * gap) / unit).astype(np.int32)
            flow = csgraph.maximum_flow(whole, source, source + 1).flow
            is_one = np.ones(source + 2, bool)
            is_one[csgraph.breadth_first_order(whole > flow, source, return_predecessors=False)] = (
                False
            )
            spare = spare - unit * flow
            gap, total = (
                abs(spare) @ is_one @ ~is_one,
                total + unit * flow[[source]].data.sum(dtype=float),
            )
            if gap <= precision * total / 2:
                break
        return is_one[:source], gap + 1e-14 * (total + self.size)


def _is_pairwise(tables: Tables) -> bool:
    return all(len(part.shape) == 2 for part in tables.parts)


class MinimumCut(Method):
    name = "minimum cut"

    def suits(self, contest: Contest) -> bool:
        return _is_pairwise(contest.tables) and contest.tables.unary.shape[1] == 2

    def run(self, contest: Contest) -> None:
        tables = contest.tables
        network = Network.between(tables, 0 * tables.counts, tables.counts - 1)
        if network.is_submodular:
            is_one, gap = network.cut(contest.precision)
            labels = np.where(is_one, tables.counts - 1, 0)
            if (score := tables.score(labels)) > -np.inf:
                contest.offer(labels, self.name)
                contest.tighten(score + gap)


class Expansion(Method):
    """Offer each state in turn to all the variables at once (Boykov, Veksler and Zabih, 2001)."""

    name = "expansion moves"

    def suits(self, contest: Contest) -> bool:
        tables = contest.tables
        is_cheap = tables.num_factors * tables.unary.shape[1] <= MAX_EXPANDED or contest.deadline
        return bool(is_cheap and _is_pairwise(tables) and contest.score > -np.inf)

    def run(self, contest: Contest) -> None:
        tables = contest.tables
        for _ in range(MAX_CYCLES):
            before = contest.score
            for state in range(tables.unary.shape[1]):
                assert (labels := contest.labels) is not None
                offered = np.where(tables.unary[:, state] > -np.inf, state, labels)
                network = Network.between(tables, labels, offered)
                if contest.is_over or not network.is_submodular:
                    return
                contest.offer(np.where(network.cut(1e-4)[0], offered, labels), self.name)
            if contest.score - before <= 1e-4 * abs(before):
                return
