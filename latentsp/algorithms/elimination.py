"""Exact answers by variable elimination, in float64 on the host."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from latentsp.core.axes import Axes
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.ordering import TooLargeError, choose_order
from latentsp.model.build import spread_over_merges
from latentsp.model.listing import Listed


@dataclass
class _Term:
    scope: Axes  # in the order of elimination
    table: np.ndarray
    marginal: np.ndarray | None = None


def _log_sum(table: np.ndarray) -> np.ndarray:
    """logsumexp over the first axis."""
    top = table.max(0)
    top = np.where(top > -np.inf, top, 0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(table - top).sum(0)) + top


def _sum_onto(table: np.ndarray, scope: Axes, kept: Axes) -> np.ndarray:
    axis = 0
    for variable in scope:  # from the front, so that each sum adds long contiguous blocks
        table, axis = (table, axis + 1) if variable in kept else (table.sum(axis), axis)
    return table


class Elimination:
    """A model without its ruled-out states, and an order that starts with `hidden` variables."""

    def __init__(
        self, graph: Graph, factors: list[Listed], max_bytes: int, hidden: np.ndarray | None = None
    ) -> None:
        self.graph, self.factors, size = graph, factors, graph.num_variables
        is_output = graph.num_states > 0 if hidden is None else (graph.num_states > 0) & ~hidden
        self.outputs = set(np.flatnonzero(is_output).tolist())
        allowed = (np.flatnonzero(factor.table > -np.inf) for factor in factors[:size])
        self.states = [states if len(states) else np.zeros(1, int) for states in allowed]
        self.counts = [len(states) for states in self.states]
        free = [variable for variable in range(size) if self.counts[variable] > 1]
        scopes = [tuple(v for v in f.scope if self.counts[v] > 1) for f in factors]
        order = choose_order(
            free, scopes, self.counts, () if hidden is None else self.outputs, max_bytes // 8
        )
        if len(order.variables) < len(free):
            raise TooLargeError(
                f"the best elimination order found has width {order.width} or more and needs at "
                f"least {order.entries * 8 / 2**30:.3g} GiB of memory; max_bytes allows "
                f"{max_bytes / 2**30:.3g} GiB"
            )
        self.order, self.width = order.variables, order.width
        self.place = {variable: place for place, variable in enumerate(self.order)}
        self.axes = [sorted(range(len(s)), key=lambda j, s=s: self.place[s[j]]) for s in scopes]  # type: ignore[misc]
        self.terms = []
        for factor, scope, axes in zip(factors, scopes, self.axes, strict=True):
            table = np.reshape(
                factor.table[self._index(factor.scope)], [self.counts[v] for v in scope]
            )
            self.terms.append(_Term(tuple(scope[j] for j in axes), table.transpose(axes)))

    def _index(self, scope: Axes) -> tuple:
        return np.ix_(*(self.states[variable] for variable in scope))

    def _joint(self, bucket: list[_Term]) -> tuple[Axes, np.ndarray]:
        scope = tuple(
            sorted({v for term in bucket for v in term.scope}, key=self.place.__getitem__)
        )
        total = np.zeros([1] * len(scope))
        for term in sorted(bucket, key=lambda term: term.table.size):
            total = total + term.table.reshape(
                [self.counts[v] if v in term.scope else 1 for v in scope]
            )
        return scope, total

    def _forward(self, maximised: Collection[int]) -> tuple[np.float64, dict, dict]:
        """The total, each variable's bucket of terms, and the message that the bucket sends."""
        buckets: dict[int | None, list[_Term]] = {key: [] for key in (*self.order, None)}
        for term in self.terms:
            buckets[term.scope[0] if term.scope else None].append(term)
        sent = {}
        for variable in self.order:
            scope, joint = self._joint(buckets[variable])
            sent[variable] = _Term(
                scope[1:], joint.max(0) if variable in maximised else _log_sum(joint)
            )
            buckets[scope[1] if scope[1:] else None].append(sent[variable])
        return np.float64(sum(term.table for term in buckets[None])), buckets, sent

    def log_partition(self) -> np.float64:
        return self._forward(())[0]

    def marginals(self) -> tuple[np.float64, dict[str, np.ndarray]]:
        graph, (total, buckets, sent) = self.graph, self._forward(())
        marginals = {name: np.zeros(shape) for name, shape in graph.shapes.items()}
        if total == -np.inf:
            return total, marginals
        for term in buckets[None]:
            term.marginal = np.ones(())
        for variable in reversed(self.order):
            bucket, message = buckets.pop(variable), sent.pop(variable)
            scope, joint = self._joint(bucket)
            joint -= np.where(message.table > -np.inf, message.table, 0)
            np.exp(joint, out=joint)
            joint *= message.marginal
            for term in bucket:
                term.marginal = _sum_onto(joint, scope, term.scope)
        for (key, row, scope, _), term, axes in zip(
            self.factors, self.terms, self.axes, strict=True
        ):
            if scope:
                table = np.transpose(np.asarray(term.marginal), np.argsort(axes))
                marginals[key][(row, *self._index(scope))] = table.reshape(
                    [self.counts[v] for v in scope]
                )
        marginals[UNARY][graph.num_states == 0] = 0
        return total, spread_over_merges(graph, marginals)

    def best(self) -> tuple[np.float64, np.ndarray]:
        """The best score, and the outputs' states that attain it; -1 for the other variables."""
        maximised = self.outputs
        total, buckets, _ = self._forward(maximised)
        chosen = [0] * len(self.counts)
        for variable in (v for v in reversed(self.order) if v in maximised):
            rows = (
                t.table[(slice(None), *(chosen[v] for v in t.scope[1:]))] for t in buckets[variable]
            )
            chosen[variable] = int(np.argmax(sum(rows)))
        labels = [self.states[v][k] if v in maximised else -1 for v, k in enumerate(chosen)]
        return total, np.array(labels, np.int32)
