"""The seam for methods that find labellings on the host, and the state that they share."""

import functools
import math
import time
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from latentsp.graphs.ordering import Neighbours, Order, complete_order, neighbours_of
from latentsp.model.tables import Tables

# Beyond these, a model is too large to be taken factor by factor in Python.
MAX_FACTORS, MAX_ENTRIES = 200_000, 2**24
MAX_DEFAULT_VARIABLES = 5000  # and beyond this, only if the caller gives it time
PENALTY, WIDEST = 1e3, 1e8  # in typical gaps; the latter is the most that counts as ordinary
FORBIDDEN = 1e3  # times the largest ordinary gap: what a search pays for a hard constraint


@dataclass
class Contest:
    """The best labelling and the least bound so far. Scores leave out the tables' constant."""

    tables: Tables
    precision: float  # of the type in which the scores were given
    deadline: float | None  # by `time.monotonic`; None for the default effort
    rng: np.random.Generator
    labels: np.ndarray | None = None
    score: float = -math.inf
    bound: float = 0.0
    method: str = ""
    is_proved: bool = False  # by a method's own argument
    candidates: list[np.ndarray] = field(default_factory=list)

    def offer(self, labels: np.ndarray, method: str) -> None:
        score = self.tables.score(labels)
        if self.labels is None or score > self.score + self.precision * abs(score):
            self.labels, self.score, self.method = labels.astype(np.int32), score, method

    def tighten(self, bound: float) -> None:
        self.bound = min(self.bound, bound)

    @property
    def is_optimal(self) -> bool:
        is_closed = self.bound - self.score <= self.precision * abs(self.score)
        return self.score > -math.inf and (self.is_proved or is_closed)

    @property
    def is_over(self) -> bool:
        is_late = self.deadline is not None and time.monotonic() > self.deadline
        return self.is_optimal or self.bound == -math.inf or is_late and self.labels is not None

    @property
    def can_be_listed(self) -> bool:
        size = self.tables.num_factors + len(self.tables.counts)
        return size <= MAX_FACTORS and self.tables.num_entries <= MAX_ENTRIES

    @property
    def is_worth_listing(self) -> bool:
        is_small = len(self.tables.counts) <= MAX_DEFAULT_VARIABLES
        return self.can_be_listed and (is_small or self.deadline is not None)

    @functools.cached_property
    def is_free(self) -> np.ndarray:
        """(N,) whether the evidence leaves a variable a choice."""
        return (self.tables.unary > -np.inf).sum(1) > 1

    @functools.cached_property
    def neighbours(self) -> Neighbours:
        """Among the free variables."""
        scopes = (
            np.where(self.is_free[p.scopes], p.scopes, -1).tolist() for p in self.tables.parts
        )
        rows = (tuple(v for v in row if v >= 0) for own in scopes for row in own)
        return neighbours_of(np.flatnonzero(self.is_free).tolist(), rows)

    @functools.cached_property
    def order(self) -> Order:
        return complete_order(self.neighbours, self.tables.counts.tolist())

    @property
    def penalty(self) -> float:
        """A gap that probably stands for a hard constraint."""
        return PENALTY * self.tables.typical_gap

    @functools.cached_property
    def floor(self) -> float:
        """Below what ordinary scores can make up, yet not so low as to round them away."""
        return -FORBIDDEN * self.tables.largest_gap(WIDEST * self.tables.typical_gap)


class Method:
    """It offers labellings and tightens the bound, and returns soon once the contest is over."""

    name: ClassVar[str]

    def suits(self, contest: Contest) -> bool:
        return contest.is_worth_listing

    def run(self, contest: Contest) -> None:
        raise NotImplementedError
