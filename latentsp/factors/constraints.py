"""Factors as hard constraints, for the backtracking search for a feasible labelling.

Sets are Python integers, in which bit k is set if k is a member. A variable's *domain* is the set
of states that the search has not yet ruled out for it.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


def as_bits(flags: np.ndarray) -> int:
    """The integer whose bit k is `flags[k]`."""
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class Constraint(Protocol):
    """A rule that allows only some joint states of the variables in `scope`."""

    scope: Sequence[int]

    def revise(self, domains: list[int]) -> list[int]:
        """Shrink the domain of each variable in the scope, to make the constraint arc consistent.

        A state stays if it is part of an allowed joint state that lies within all the domains.
        """


class AllowedTuples:
    """A constraint given by a dense table of flags. A *tuple* is one allowed joint state."""

    def __init__(self, scope: Sequence[int], allowed: np.ndarray) -> None:
        self.scope = scope
        columns = np.nonzero(allowed)  # for each variable, its state in each tuple
        # For each variable and state: the state's bit, and the set of tuples that contain it.
        self.supports = [
            [(1 << state, as_bits(column == state)) for state in range(size)]
            for column, size in zip(columns, allowed.shape, strict=True)
        ]

    def revise(self, domains: list[int]) -> list[int]:
        """Find the tuples that lie within every domain, and keep the states that they contain."""
        possible = -1  # every bit is set
        for domain, supports in zip(domains, self.supports, strict=True):
            # One variable's sets of tuples are disjoint, so their sum is their union.
            possible &= sum(tuples for bit, tuples in supports if domain & bit)
        return [
            sum(bit for bit, tuples in supports if tuples & possible) for supports in self.supports
        ]
