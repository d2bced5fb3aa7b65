"""The interface of the methods that run on the host, and the state that they pass on.

Scores here are centred: the best of each variable and of each factor is 0, and the rest is in a
constant. A *gap* is how far a score lies below 0, and the *typical gap* is their median. A
*penalty* is a huge finite negative score, which probably stands for a hard constraint.
"""

import functools
import math
import time
from dataclasses import dataclass, field
from typing import ClassVar, Generic, Self, TypeVar

import numpy as np

from latentsp.core.status import Status
from latentsp.graphs.graph import Graph
from latentsp.graphs.ordering import Neighbours, Order, complete_order, neighbours_of
from latentsp.model.evidence import CheckedLabel
from latentsp.model.potentials import Checked, dtype_of
from latentsp.model.tables import Tables

# Beyond either of these, a model is too large to be taken factor by factor in Python.
MAX_FACTORS = 200_000  # counting the variables too
MAX_ENTRIES = 2**24  # of all its factors, as dense tables
MAX_DEFAULT_VARIABLES = 5000  # with more, the slower methods run only if the caller gives seconds

PENALTY_GAPS = 1e3  # a score this many typical gaps below the best counts as a penalty
# In a search, breaking a hard constraint costs `FLOOR_MULTIPLE` times the largest ordinary gap. A
# gap is ordinary if it is less than `MAX_ORDINARY_GAPS` times the typical one.
FLOOR_MULTIPLE = 1e3
MAX_ORDINARY_GAPS = 1e8


@dataclass
class SearchState:
    """The incumbent, which is the best labelling so far, and the least upper bound on all scores.

    The scores and the bound leave out the tables' constant.
    """

    tables: Tables  # the model in NumPy; its `counts` are the variables' numbers of states
    precision: float  # the machine epsilon of the type in which the scores were given
    deadline: float | None  # by `time.monotonic`; None for a fixed, repeatable amount of work
    rng: np.random.Generator
    labels: np.ndarray | None = None  # the incumbent
    score: float = -math.inf  # its score
    bound: float = 0.0  # no centred score is above 0
    method: str = ""  # the name of the method that found the incumbent
    is_proved: bool = False  # a method has proved it the best, even if the bound is above it
    candidates: list[np.ndarray] = field(default_factory=list)  # starts for a local search
    status: Status = Status.OK  # or else why the work was cut short

    @classmethod
    def start(
        cls,
        graph: Graph,
        potentials: Checked,
        evidence: CheckedLabel,
        seconds: float | None,
        seed: int,
    ) -> Self:
        """The state before any method has run, for a model in NumPy. This starts the clock."""
        deadline = None if seconds is None else time.monotonic() + seconds
        tables = Tables.of(graph, potentials, evidence)
        precision = float(np.finfo(dtype_of(potentials)).eps)
        return cls(tables, precision, deadline, np.random.default_rng(seed))

    def offer(self, labels: np.ndarray, method: str) -> None:
        """Make the labelling the incumbent, if it is the first or better by more than rounding."""
        score = self.tables.score(labels)
        if self.labels is None or score > self.score + self.precision * abs(score):
            self.labels, self.score, self.method = labels.astype(np.int32), score, method

    def tighten(self, bound: float) -> None:
        """Take note of an upper bound that a method has found, if it is the least so far."""
        self.bound = min(self.bound, bound)

    def rounding_margin(self, bound: float, extra_size: float = 0) -> float:
        """What to add to a finite bound, for rounding to the type in which the scores were given.

        `offset_size` adds up the magnitudes within the constant. `extra_size` is that of any other
        terms that were rounded.
        """
        return 2 * self.precision * (abs(bound) + self.tables.offset_size + extra_size)

    @property
    def is_optimal(self) -> bool:
        """Whether the incumbent is feasible, and either proved best or at the bound."""
        meets_bound = self.bound - self.score <= self.precision * abs(self.score)
        return self.score > -math.inf and (self.is_proved or meets_bound)

    @property
    def should_stop(self) -> bool:
        """Whether the model is solved or infeasible, or time is up and there is an answer."""
        is_late = self.deadline is not None and time.monotonic() > self.deadline
        return self.is_optimal or self.bound == -math.inf or (is_late and self.labels is not None)

    @property
    def is_within_size_limits(self) -> bool:
        """Whether the model is small enough to be taken factor by factor in Python."""
        size = self.tables.num_factors + len(self.tables.counts)
        return size <= MAX_FACTORS and self.tables.num_entries <= MAX_ENTRIES

    @property
    def is_affordable(self) -> bool:
        """Whether to take the model factor by factor: it is small, or the caller gave time."""
        is_small = len(self.tables.counts) <= MAX_DEFAULT_VARIABLES
        return self.is_within_size_limits and (is_small or self.deadline is not None)

    @functools.cached_property
    def is_free(self) -> np.ndarray:
        """(N,) whether the evidence leaves each variable more than one state."""
        return (self.tables.unary > -np.inf).sum(1) > 1

    @functools.cached_property
    def neighbours(self) -> Neighbours:
        """For each free variable, the free variables with which it has a factor in common."""
        free_scopes = (
            tuple(variable for variable in scope if variable >= 0)
            for part in self.tables.parts
            # A part's `scopes` are (factors, arity) variables. Those not free become -1.
            for scope in np.where(self.is_free[part.scopes], part.scopes, -1).tolist()
        )
        return neighbours_of(np.flatnonzero(self.is_free).tolist(), free_scopes)

    @functools.cached_property
    def order(self) -> Order:
        """An order in which to eliminate the free variables, and the memory that it needs."""
        return complete_order(self.neighbours, self.tables.counts.tolist())

    @property
    def penalty_threshold(self) -> float:
        """A score this far below its factor's best probably stands for a hard constraint."""
        return PENALTY_GAPS * self.tables.typical_gap

    @functools.cached_property
    def score_floor(self) -> float:
        """The score that a search pays for breaking a hard constraint.

        It is too low for ordinary scores to make up for, yet not so low as to round them away.
        """
        largest_ordinary_gap = self.tables.largest_gap(MAX_ORDINARY_GAPS * self.tables.typical_gap)
        return -FLOOR_MULTIPLE * largest_ordinary_gap


StateT = TypeVar("StateT", bound=SearchState)


class Method(Generic[StateT]):
    """One of a series of methods that improve the same state, for `decode` or for `estimate`."""

    name: ClassVar[str]  # as results report it

    def suits(self, state: StateT, /) -> bool:
        """Whether the method is worth running on this model, given what is known so far."""
        return state.is_affordable

    def run(self, state: StateT, /) -> None:
        """Offer labellings or tighten the bound, and return soon once `state.should_stop`."""
        raise NotImplementedError
