"""A model in NumPy and float64, for the methods that cannot be compiled, such as search.

Factors are kept by *group*, the set of factors that a user gives under one key. Each factor has a
row of entries, the scores that it can take: its flattened table, or just two numbers for Potts.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import numpy as np

from latentsp.core.arrays import is_concrete, to_host
from latentsp.core.axes import Axes
from latentsp.core.semirings import peak  # each row's maximum, or 0 if the whole row is -inf
from latentsp.factors.base import Factor
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.indices import corner  # indexes the unpadded part of one stacked table
from latentsp.graphs.ordering import TooLargeError
from latentsp.model.build import merge_potentials
from latentsp.model.evidence import CheckedLabel, GivenLabel, check_evidence, refuse_shares
from latentsp.model.potentials import (
    Checked,
    Potentials,
    by_row,
    check_potentials,
    raise_on_bad_scores,
)

GAP_SAMPLES = 10_000  # about how many scores of a large array are read to estimate their median


class Term(NamedTuple):
    """One addend of a labelling's score: a dense table with an axis for each variable in scope."""

    scope: Axes
    table: np.ndarray


@dataclass(frozen=True)
class GroupTables:
    """The factors of one group, without its padding and its duplicates."""

    name: str  # of the group
    rows: np.ndarray  # (factors,) each factor's row in the group as the user gave it
    scopes: np.ndarray  # (factors, arity) each factor's variables
    kind: Factor  # knows which entry each joint state takes
    entries: np.ndarray  # (factors, entries), or a single row that all the factors share
    shape: Axes  # of one factor's dense table

    @functools.cached_property
    def places(self) -> np.ndarray:
        """In the shape of a dense table, the index of the entry that each joint state takes."""
        return self.kind._table_of_entries(self.shape, self.entries.shape[1])

    def at(self, states: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """The scores of (rows, ..., arity) joint states in the factors `rows`, by default all."""
        rows = np.arange(len(states)) if rows is None else rows
        places = np.asarray(self.kind._entry_of(states, self.entries.shape[1]))
        # The remainder gives row 0 to all the factors if they share a single row.
        rows = np.expand_dims(rows % len(self.entries), tuple(range(1, places.ndim)))
        return self.entries[rows, places]


@dataclass(frozen=True)
class Tables:
    """The scores of a model's variables and factors, and a constant that every labelling gets."""

    counts: np.ndarray  # (N,) each variable's number of states; a variable that is padding has 1
    unary: np.ndarray  # (N, K) scores, which include the evidence
    parts: tuple[GroupTables, ...]  # one for each group that has factors
    constant: float
    offset_size: float  # the sum of the magnitudes in the constant, which bounds its rounding

    @classmethod
    def as_given(cls, graph: Graph, potentials: Checked, evidence: CheckedLabel) -> Self:
        """The scores with duplicate factors added up and the evidence applied, but no shift."""
        merged = merge_potentials(graph, potentials, evidence)
        parts = []
        for name, group in graph.groups.items():
            # A row is `inner` if it lies inside another factor of a region graph, and otherwise
            # `outer`. Padding and duplicates are neither.
            if (rows := np.flatnonzero(group.outer | group.inner)).size:
                kind = merged.potentials[name]
                entries = np.asarray(kind._entries(by_row(graph.shapes[name], kind)), float)
                entries = entries if len(entries) in (1, len(rows)) else entries[rows]
                parts.append(
                    GroupTables(name, rows, group.scopes[rows], kind, entries, group.shape)
                )
        unary, constant = merged.potentials[UNARY]._parameters.astype(float), float(merged.constant)
        return cls(np.maximum(graph.num_states, 1), unary, tuple(parts), constant, abs(constant))

    @classmethod
    def of(cls, graph: Graph, potentials: Checked, evidence: CheckedLabel) -> Self:
        """Centred tables: each variable's and factor's best score is moved into the constant."""
        given = cls.as_given(graph, potentials, evidence)
        peaks = [np.broadcast_to(peak(p.entries)[:, 0], len(p.rows)) for p in given.parts]
        offsets = np.concatenate([[given.constant], peak(given.unary)[:, 0], *peaks])
        parts = given.map_entries(lambda entries: entries - peak(entries)).parts
        unary = given.unary - peak(given.unary)
        return cls(given.counts, unary, parts, offsets.sum(), abs(offsets).sum())

    def terms(self) -> Iterator[Term]:
        """A dense table without padding for each variable, and then for each factor."""
        counts = self.counts.tolist()
        yield from (Term((i,), self.unary[i, :count]) for i, count in enumerate(counts))
        for part in self.parts:
            tables = part.entries[:, part.places]
            for row, scope in enumerate(part.scopes.tolist()):
                unpadded = corner(row % len(tables), (counts[i] for i in scope))
                yield Term(tuple(scope), tables[unpadded])

    @property
    def num_factors(self) -> int:
        return sum(len(part.scopes) for part in self.parts)

    @property
    def num_entries(self) -> int:
        """The total size of the factors, if they were written out as dense tables."""
        return sum(len(part.scopes) * math.prod(part.shape) for part in self.parts)

    def score(self, labels: np.ndarray) -> float:
        """A labelling's score without the constant. In centred tables it is at most 0."""
        unary = self.unary[np.arange(len(labels)), labels].sum()
        return float(unary + sum(part.at(labels[part.scopes]).sum() for part in self.parts))

    def worst(self, labels: np.ndarray) -> float:
        """The lowest score that a labelling gets from any one variable or factor."""
        unary = self.unary[np.arange(len(labels)), labels]
        return float(np.concatenate([unary, *(p.at(labels[p.scopes]) for p in self.parts)]).min())

    @functools.cached_property
    def typical_gap(self) -> float:
        """The scale of centred scores: the median gap, or 1 if there is none.

        A *gap* is how far a score that is neither the best nor forbidden lies below 0.
        """
        arrays = (x.ravel() for x in (self.unary, *(part.entries for part in self.parts)))
        # `| 1` makes the stride odd and never 0. An even one would skip a column of binary tables.
        gaps = -np.concatenate([x[:: x.size // GAP_SAMPLES | 1] for x in arrays])
        gaps = gaps[(gaps > 0) & (gaps < np.inf)]
        return float(np.median(gaps)) if gaps.size else 1.0

    def largest_gap(self, limit: float = np.inf) -> float:
        """The largest gap below `limit`, or the typical gap if that is larger."""
        arrays = self.unary, *(part.entries for part in self.parts)
        return max(self.typical_gap, *(-x[x > -limit].min(initial=0) for x in arrays))

    def map_entries(self, change: Callable[[np.ndarray], np.ndarray]) -> Self:
        """The tables with a function applied to each group's scores, but not to the unaries."""
        parts = tuple(replace(part, entries=change(part.entries)) for part in self.parts)
        return replace(self, parts=parts)

    def given(self, labels: np.ndarray, is_free: np.ndarray) -> list[Term]:
        """The terms over the variables that are marked free, with the others fixed at `labels`."""
        unary, terms = self.unary.copy(), []
        # How each variable indexes a table: by all its states if it is free, or else by its label.
        variables = zip(self.counts.tolist(), is_free.tolist(), labels.tolist(), strict=True)
        index = [slice(count) if free else label for count, free, label in variables]
        for part in self.parts:
            free_at = is_free[part.scopes]  # (factors, arity)
            num_free = free_at.sum(1)
            # Factors with one free variable are added to its unaries, all in one operation. Their
            # joint states are (factors, states of the free variable, arity).
            rows = np.flatnonzero(num_free == 1)
            states = np.arange(max(part.shape), dtype=np.int32)[None, :, None]
            states = np.where(free_at[rows, None], states, labels[part.scopes[rows]][:, None])
            scores = part.at(np.minimum(states, np.array(part.shape) - 1), rows)
            np.add.at(unary[:, : scores.shape[1]], part.scopes[rows][free_at[rows]], scores)
            # A factor with several free variables becomes a smaller table over them.
            rows = np.flatnonzero(num_free > 1)
            entry_rows = (rows % len(part.entries)).tolist()
            for row, scope in zip(entry_rows, part.scopes[rows].tolist(), strict=True):
                cut = tuple(index[v] for v in scope)
                free = tuple(v for v, at in zip(scope, cut, strict=True) if isinstance(at, slice))
                terms.append(Term(free, part.entries[row][part.places[cut]]))
        return terms + [Term((v,), unary[v, index[v]]) for v in np.flatnonzero(is_free).tolist()]

    def fixed_score(self, labels: np.ndarray, is_free: np.ndarray) -> float:
        """The score at `labels` of the terms with no free variable, which `given` leaves out."""
        total = self.unary[~is_free, labels[~is_free]].sum()
        for part in self.parts:
            rows = np.flatnonzero(~is_free[part.scopes].any(1))
            total += part.at(labels[part.scopes[rows]], rows).sum()
        return float(total)


def checked_tables(
    graph: Graph, potentials: Potentials, evidence: GivenLabel, max_entries: int
) -> Tables:
    """Check a user's arguments, and make tables of them, adding up duplicate factors in float64."""
    if not is_concrete(graph, potentials, evidence):
        raise TypeError(
            "this function runs on the host, and cannot be used under jit, vmap or grad"
        )
    graph = to_host(graph)
    with jax.enable_x64():
        checked = jax.tree.map(lambda x: np.asarray(x, float), check_potentials(graph, potentials))
        if (entries := sum(map(math.prod, graph.shapes.values()))) > max_entries:
            raise TooLargeError(
                f"as dense tables the model has 2^{math.log2(entries):.0f} entries; "
                f"the limit is {max_entries:,}"
            )
        raise_on_bad_scores(graph, checked)
        # Tables cannot express bounds on the states' shares. The error names the function `exact`.
        evidence = check_evidence(graph, refuse_shares(evidence, "exact"))
        return Tables.as_given(graph, checked, evidence)
