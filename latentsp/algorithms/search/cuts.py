"""Minimum cuts through SciPy: exact for binary submodular pairs, and as moves for metric ones.

Here a cost is a negated score, and each variable's and factor's least cost is 0. A pair is
*submodular* if its costs for (0, 0) and (1, 1) add up to no more than those for (0, 1) and (1, 0).

`decode` calls each method's `run` if its `suits` is true. They share a `SearchState`, whose `offer`
keeps the best labelling so far, the *incumbent*, and whose `tighten` keeps the least upper bound.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from latentsp.algorithms.search.base import Method, SearchState
from latentsp.model.tables import Tables

MAX_CAPACITY = 2**29  # SciPy's flows are 32-bit integers, which must not overflow
MAX_REFINEMENTS = 40  # the most times that a flow is solved again in finer units
MAX_CYCLES = 5  # of expansion moves through all the states
MAX_EXPANSION_WORK = 10**6  # pairs times states; a larger model is expanded only with a deadline
EXPANSION_TOLERANCE = 1e-4  # the relative accuracy of each move, and the least gain of a cycle


class BinaryChoice(NamedTuple):
    """A choice of 0 or 1 for each variable, as costs up to a constant that a cut can minimise."""

    unary_costs: np.ndarray  # (N,) of choosing 1 and not 0; of either sign
    pairs: np.ndarray  # (E, 2) variables
    pair_costs: np.ndarray  # (E, 2) of (0, 1) and (1, 0); negative if the pair is not submodular
    magnitude: float  # of the costs moved from the pairs to the variables, to bound their rounding

    @classmethod
    def between(cls, tables: Tables, first: np.ndarray, second: np.ndarray) -> "BinaryChoice":
        """The choice, at each variable, between its label in `first` (0) and in `second` (1)."""
        options, variables = np.stack([first, second], 1), np.arange(len(first))
        with np.errstate(invalid="ignore"):
            difference = tables.unary[variables, first] - tables.unary[variables, second]
            # The difference is NaN where both labels are forbidden, and then counts as 0.
            unary_costs = np.nan_to_num(difference, posinf=np.inf, neginf=-np.inf)
            pairs, pair_costs, magnitude = [np.zeros((0, 2), np.int32)], [np.zeros((0, 2))], 0.0
            # A part is a group of pairs: `scopes` are their variables, and `at` reads their scores.
            for part in tables.parts:
                left, right = (options[ends] for ends in part.scopes.T)
                c00, c01, c10, c11 = (
                    -part.at(np.stack([left[:, i], right[:, j]], 1)) for i in (0, 1) for j in (0, 1)
                )
                # Move c11 - c00 to the two variables, so that equal choices cost the pair nothing.
                # Split it as evenly as is possible without making the other two costs negative.
                to_left = np.minimum(np.maximum((c11 - c00) / 2, c11 - c01), c10 - c00)
                to_right = c11 - c00 - to_left
                for ends, moved in zip(part.scopes.T, (to_left, to_right), strict=True):
                    unary_costs += np.bincount(ends, moved, len(first))
                pairs.append(part.scopes)
                pair_costs.append(np.stack([c01 - c11 + to_left, c10 - c00 - to_left], 1))
                magnitude += (c00 + c11 + 2 * abs(to_left)).sum()
        return cls(unary_costs, np.concatenate(pairs), np.concatenate(pair_costs), magnitude)

    @property
    def is_submodular(self) -> bool:
        """Whether no pair's cost is negative by more than rounding, which `cut` takes as 0."""
        return bool(self.magnitude < np.inf and (self.pair_costs >= -1e-15 * self.magnitude).all())

    def _capacities(self) -> sparse.csr_array:
        """The flow network, in which a cut puts the variables that choose 1 on the sink's side."""
        size = len(self.unary_costs)
        variables, source, sink = np.arange(size, dtype=np.int32), size, size + 1
        # A pair has an edge each way. A variable has an edge from the source if it prefers 0, and
        # otherwise one to the sink.
        (left, right), prefers_zero = self.pairs.T, self.unary_costs > 0
        tails = np.concatenate([left, right, np.where(prefers_zero, source, variables)])
        heads = np.concatenate([right, left, np.where(prefers_zero, variables, sink)])
        costs = np.concatenate([*np.maximum(self.pair_costs, 0).T, abs(self.unary_costs)])
        # An infinite cost becomes one that exceeds all the finite ones together.
        costs = np.where(costs < np.inf, costs, 2 * costs[costs < np.inf].sum() + 1)
        return sparse.csr_array((costs, (tails, heads)), (size + 2, size + 2))

    def cut(self, precision: float) -> tuple[np.ndarray, float]:
        """Which variables choose 1, and the most by which another choice can cost less.

        SciPy needs integer capacities. They are rounded down, so its flow is feasible for the real
        ones, and the real capacity left across its cut is the duality gap. Until that gap is within
        the relative `precision`, the residual network is solved again in finer units.
        """
        residual, source = self._capacities(), len(self.unary_costs)
        costs = np.append(self.pair_costs, self.unary_costs)
        # The gap limits what any edge has yet to carry. Before the first cut it is a guess, a few
        # times the largest finite cost. A larger guess would make the first units coarser.
        gap, total_flow = 4 * abs(costs[abs(costs) < np.inf]).max(initial=1e-30), 0.0
        for _ in range(MAX_REFINEMENTS):
            # Capacities are capped at twice the gap. A flow within the gap cannot fill such an
            # edge, so the cap does not move the cut. The unit makes that cap `MAX_CAPACITY`.
            unit = 2 * gap / MAX_CAPACITY or 1.0
            integers = residual.copy()
            integers.data = (np.minimum(residual.data, 2 * gap) / unit).astype(np.int32)
            flow = csgraph.maximum_flow(integers, source, source + 1).flow
            # The source's side of the cut is whatever it reaches along edges that are not full.
            is_open = integers > flow
            reached = csgraph.breadth_first_order(is_open, source, return_predecessors=False)
            is_one = np.ones(source + 2, bool)
            is_one[reached] = False
            residual = residual - unit * flow
            gap = abs(residual) @ is_one @ ~is_one  # summed over the edges that cross the cut
            total_flow += unit * flow[[source]].data.sum(dtype=float)
            if gap <= precision * total_flow / 2:  # half, to leave room for the rounding below
                break
        rounding = 1e-14 * (total_flow + self.magnitude)  # of the sums in float64
        return is_one[:source], gap + rounding


def _is_pairwise(tables: Tables) -> bool:
    return all(len(part.shape) == 2 for part in tables.parts)


class MinimumCut(Method[SearchState]):
    """Solves a binary pairwise model with one cut, if all its pairs are submodular."""

    name = "minimum cut"

    def suits(self, search: SearchState) -> bool:
        return _is_pairwise(search.tables) and search.tables.unary.shape[1] == 2

    def run(self, search: SearchState) -> None:
        tables = search.tables
        last_states = tables.counts - 1  # 1, or 0 for a variable with a single state
        choice = BinaryChoice.between(tables, np.zeros_like(last_states), last_states)
        if choice.is_submodular:
            is_one, gap = choice.cut(search.precision)  # the machine epsilon of the given scores
            labels = np.where(is_one, last_states, 0)
            if (score := tables.score(labels)) > -np.inf:
                search.offer(labels, self.name)
                search.tighten(score + gap)


class Expansion(Method[SearchState]):
    """α-expansion (Boykov, Veksler and Zabih, 2001), which improves a feasible incumbent.

    For each state in turn, a cut chooses which variables take that state and which keep their
    labels. The method gives up at the first such move that is not submodular.
    """

    name = "expansion moves"

    def suits(self, search: SearchState) -> bool:
        tables = search.tables
        is_cheap = tables.num_factors * tables.unary.shape[1] <= MAX_EXPANSION_WORK
        is_affordable = is_cheap or search.deadline is not None
        return is_affordable and _is_pairwise(tables) and search.score > -np.inf

    def run(self, search: SearchState) -> None:
        tables = search.tables
        for _ in range(MAX_CYCLES):
            before = search.score
            for state in range(tables.unary.shape[1]):
                assert (labels := search.labels) is not None
                proposed = np.where(tables.unary[:, state] > -np.inf, state, labels)
                choice = BinaryChoice.between(tables, labels, proposed)
                if search.should_stop or not choice.is_submodular:
                    return
                moves = choice.cut(EXPANSION_TOLERANCE)[0]
                search.offer(np.where(moves, proposed, labels), self.name)
            if search.score - before <= EXPANSION_TOLERANCE * abs(before):
                return
