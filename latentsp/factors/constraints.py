"""Hard constraints, as the search on the host sees them.

A *domain* is a variable's remaining states, as the bits of an integer.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


def as_bits(flags: np.ndarray) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class Constraint(Protocol):
    scope: Sequence[int]

    def revise(self, domains: list[int]) -> list[int]:
        """The states of each variable that some allowed joint state still supports."""


class AllowedTuples:
    def __init__(self, scope: Sequence[int], allowed: np.ndarray) -> None:
        self.scope = scope
        columns = np.nonzero(allowed)
        self.supports = [
            [(1 << state, as_bits(column == state)) for state in range(size)]
            for column, size in zip(columns, allowed.shape, strict=True)
        ]

    def revise(self, domains: list[int]) -> list[int]:
        alive = -1
        for domain, supports in zip(domains, self.supports, strict=True):
            alive &= sum(tuples for bit, tuples in supports if domain & bit)
        return [
            sum(bit for bit, tuples in supports if tuples & alive) for supports in self.supports
        ]
