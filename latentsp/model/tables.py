"""A model on the host, in float64, for the methods that cannot be compiled."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from latentsp.core.axes import Axes
from latentsp.core.semirings import peak
from latentsp.factors.base import Factor
from latentsp.graphs.graph import UNARY, Graph
from latentsp.model.build import Merged
from latentsp.model.potentials import by_row


class Term(NamedTuple):
    scope: Axes
    table: np.ndarray


@dataclass(frozen=True)
class Part:
    """The factors of one group."""

    scopes: np.ndarray  # (factors, arity)
    kind: Factor
    entries: np.ndarray  # (factors or 1, entries)
    shape: Axes  # of a dense table

    @functools.cached_property
    def places(self) -> np.ndarray:
        return self.kind._table_of_entries(self.shape, self.entries.shape[1])

    def at(self, states: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """The scores of (rows, ..., arity) joint states. By default, of every factor."""
        rows = np.arange(len(states)) if rows is None else rows
        places = np.asarray(self.kind._entry_of(states, self.entries.shape[1]))
        rows = np.expand_dims(rows % len(self.entries), tuple(range(1, places.ndim)))
        return self.entries[rows, places]

    def with_entries(self, entries: np.ndarray) -> "Part":
        return Part(self.scopes, self.kind, entries, self.shape)


@dataclass(frozen=True)
class Tables:
    """Every variable's and every factor's best score is 0."""

    counts: np.ndarray  # (N,) states; padding has one
    unary: np.ndarray
    parts: tuple[Part, ...]
    constant: float
    offset_size: float  # the sum of the magnitudes that went into the constant

    @classmethod
    def of(cls, graph: Graph, merged: Merged) -> Self:
        unary = merged.potentials[UNARY]._parameters.astype(float)
        tops, parts = [merged.constant.astype(float)[None], (top := peak(unary))[:, 0]], []
        for name, group in graph.groups.items():
            if (rows := np.flatnonzero(group.outer | group.inner)).size:
                kind = merged.potentials[name]
                entries = kind._entries(by_row(graph.shapes[name], kind)).astype(float)
                entries = entries if len(entries) in (1, len(rows)) else entries[rows]
                tops.append(np.broadcast_to((own := peak(entries))[:, 0], len(rows)))
                parts.append(Part(group.scopes[rows], kind, np.asarray(entries - own), group.shape))
        offsets, counts = np.concatenate(tops), np.maximum(graph.num_states, 1)
        return cls(counts, unary - top, tuple(parts), offsets.sum(), abs(offsets).sum())

    @property
    def num_factors(self) -> int:
        return sum(len(part.scopes) for part in self.parts)

    @property
    def num_entries(self) -> int:
        """As dense tables."""
        return sum(len(part.scopes) * math.prod(part.shape) for part in self.parts)

    def score(self, labels: np.ndarray) -> float:
        """Without the constant, and so at most 0."""
        own = self.unary[np.arange(len(labels)), labels].sum()
        return float(own + sum(part.at(labels[part.scopes]).sum() for part in self.parts))

    def worst(self, labels: np.ndarray) -> float:
        """The lowest of a labelling's terms."""
        own = self.unary[np.arange(len(labels)), labels]
        return float(np.concatenate([own, *(p.at(labels[p.scopes]) for p in self.parts)]).min())

    @functools.cached_property
    def typical_gap(self) -> float:
        """The median size of the scores that are neither 0 nor forbidden."""
        arrays = (x.ravel() for x in (self.unary, *(part.entries for part in self.parts)))
        gaps = -np.concatenate([x[:: x.size // 10_000 | 1] for x in arrays])
        gaps = gaps[(gaps > 0) & (gaps < np.inf)]
        return float(np.median(gaps)) if gaps.size else 1.0

    def largest_gap(self, limit: float = np.inf) -> float:
        """Of those below `limit`, and at least the typical one."""
        arrays = self.unary, *(part.entries for part in self.parts)
        return max(self.typical_gap, *(-x[x > -limit].min(initial=0) for x in arrays))

    def raised_to(self, floor: float) -> "Tables":
        """With no factor's score below `floor`, so that a search can cross hard constraints."""
        parts = tuple(part.with_entries(np.maximum(part.entries, floor)) for part in self.parts)
        return Tables(self.counts, self.unary, parts, self.constant, self.offset_size)

    def given(self, labels: np.ndarray, is_free: np.ndarray) -> list[Term]:
        """The terms that hold a free variable, with the others at their labels."""
        unary, terms = self.unary.copy(), []
        index = [
            slice(n) if free else k
            for n, free, k in zip(
                *(x.tolist() for x in (self.counts, is_free, labels)), strict=True
            )
        ]
        for part in self.parts:
            inside = is_free[part.scopes]
            rows = np.flatnonzero((count := inside.sum(1)) == 1)
            states = np.arange(max(part.shape), dtype=np.int32)[None, :, None]
            states = np.where(inside[rows, None], states, labels[part.scopes[rows]][:, None])
            scores = part.at(np.minimum(states, np.array(part.shape) - 1), rows)
            np.add.at(unary[:, : scores.shape[1]], part.scopes[rows][inside[rows]], scores)
            rows = np.flatnonzero(count > 1)
            for row, scope in zip(
                (rows % len(part.entries)).tolist(), part.scopes[rows].tolist(), strict=True
            ):
                own = tuple(index[v] for v in scope)
                free = tuple(v for v, at in zip(scope, own, strict=True) if isinstance(at, slice))
                terms.append(Term(free, part.entries[row][part.places[own]]))
        return terms + [Term((v,), unary[v, index[v]]) for v in np.flatnonzero(is_free).tolist()]

    def fixed_score(self, labels: np.ndarray, is_free: np.ndarray) -> float:
        """Of the terms that `given` leaves out."""
        total = self.unary[~is_free, labels[~is_free]].sum()
        for part in self.parts:
            rows = np.flatnonzero(~is_free[part.scopes].any(1))
            total += part.at(labels[part.scopes[rows]], rows).sum()
        return float(total)
