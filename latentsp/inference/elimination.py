"""Exact answers by variable elimination, in float64 on the host."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentsp.graphs.graph import UNARY, Graph
from latentsp.inference.evidence import check_hidden
from latentsp.inference.host_model import HostModel, Scope, TooLargeError, host_model
from latentsp.inference.ordering import choose_order
from latentsp.inference.potentials import Potentials
from latentsp.inference.status import Status, report
from latentsp.inference.summary import summary
from latentsp.pytree import pytree

MAX_AXES = 32
MAX_VARIABLES = 50_000
DEFAULT_MAX_BYTES = 4 * 2**30


@pytree
class Exact:
    """The result of `exact`, as NumPy values.

    Attributes:
        marginals: (N, K) under "unary", and dense (F, K1, ...) for each group.
        log_partition: ln Z.
        labels: (N,) the best labelling; -1 for padding and for variables that were summed out.
        score: its score.
        status: a `Status` value.
    """

    marginals: dict[str, np.ndarray]
    log_partition: np.float64
    labels: np.ndarray
    score: np.float64
    status: np.int32

    __repr__ = summary


@dataclass
class _Term:
    scope: Scope  # in the order of elimination
    table: np.ndarray
    marginal: np.ndarray | None = None


def _log_sum(table: np.ndarray) -> np.ndarray:
    """logsumexp over the first axis."""
    top = table.max(0)
    top = np.where(top > -np.inf, top, 0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(table - top).sum(0)) + top


def _sum_onto(table: np.ndarray, scope: Scope, kept: Scope) -> np.ndarray:
    axis = 0
    for variable in scope:  # from the front, so that each sum adds long contiguous blocks
        table, axis = (table, axis + 1) if variable in kept else (table.sum(axis), axis)
    return table


class Elimination:
    """A model with its ruled-out states removed and an order chosen, which ends with `last`."""

    def __init__(self, model: HostModel, max_bytes: int, last: Collection[int] = ()) -> None:
        self.model, size = model, len(model.num_states)
        allowed = (np.flatnonzero(table > -np.inf) for _, table in model.factors[:size])
        self.states = [states if len(states) else np.zeros(1, int) for states in allowed]
        self.counts = [len(states) for states in self.states]
        free = [variable for variable in range(size) if self.counts[variable] > 1]
        scopes = [tuple(v for v in scope if self.counts[v] > 1) for scope, _ in model.factors]
        order = choose_order(free, scopes, self.counts, set(last), max_bytes // 8)
        if len(order.variables) < len(free):
            raise TooLargeError(
                f"the best elimination order found has width {order.width} or more and needs at "
                "least "
                f"{order.entries * 8 / 2**30:.3g} GiB of memory; max_bytes allows "
                f"{max_bytes / 2**30:.3g} GiB"
            )
        self.order, self.width = order.variables, order.width
        self.place = {variable: place for place, variable in enumerate(self.order)}
        self.axes = [sorted(range(len(s)), key=lambda j, s=s: self.place[s[j]]) for s in scopes]  # type: ignore[misc]
        self.terms = []
        for (full, table), scope, axes in zip(model.factors, scopes, self.axes, strict=True):
            table = np.reshape(table[self._index(full)], [self.counts[v] for v in scope])
            self.terms.append(_Term(tuple(scope[j] for j in axes), table.transpose(axes)))

    def _index(self, scope: Scope) -> tuple:
        return np.ix_(*(self.states[variable] for variable in scope))

    def _joint(self, bucket: list[_Term]) -> tuple[Scope, np.ndarray]:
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

    def marginals(self, graph: Graph) -> tuple[np.float64, dict[str, np.ndarray]]:
        total, buckets, sent = self._forward(())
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
        parts = zip(self.model.origins, self.model.factors, self.terms, self.axes, strict=True)
        for (name, row), (scope, _), term, axes in parts:
            table = np.transpose(np.asarray(term.marginal), np.argsort(axes))
            marginals[name][(row, *self._index(scope))] = table.reshape(
                [self.counts[v] for v in scope]
            )
        marginals[UNARY][np.asarray(graph.num_states) == 0] = 0
        return total, marginals

    def best(self, maximised: Collection[int]) -> tuple[np.float64, np.ndarray]:
        """The best states of the `maximised` variables, which must come last; -1 for the rest."""
        total, buckets, _ = self._forward(maximised)
        chosen = [0] * len(self.counts)
        for variable in (v for v in reversed(self.order) if v in maximised):
            rows = (
                t.table[(slice(None), *(chosen[v] for v in t.scope[1:]))] for t in buckets[variable]
            )
            chosen[variable] = int(np.argmax(sum(rows)))
        labels = [self.states[v][k] if v in maximised else -1 for v, k in enumerate(chosen)]
        return total, np.array(labels, np.int32)


def small_host_model(
    graph: Graph, potentials: Potentials, evidence: Any, max_bytes: int
) -> HostModel:
    if isinstance(graph, Graph) and graph.num_variables > MAX_VARIABLES:
        raise TooLargeError(
            f"elimination takes at most {MAX_VARIABLES:,} variables, whatever the width and "
            "memory; "
            f"this graph has {graph.num_variables:,}. On a forest, infer is exact"
        )
    return host_model(graph, potentials, evidence, max(max_bytes, DEFAULT_MAX_BYTES) // 32)


def exact(
    graph: Graph,
    potentials: Potentials,
    evidence: Any = None,
    *,
    hidden: Any = None,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> Exact:
    """Exact marginals, ln Z and best labelling at temperature 1. Not for use under `jit`.

    Args:
        graph, potentials, evidence: as for `infer`.
        hidden: an (N,) mask of variables to sum out of the best labelling (marginal MAP).
        max_bytes: a model that needs more memory is refused at once, with a `ValueError`.
    """
    model = small_host_model(graph, potentials, evidence, max_bytes)
    outputs = np.asarray(graph.num_states) > 0
    if hidden is not None:
        outputs &= ~check_hidden(graph, hidden)
    maximised = set(np.flatnonzero(outputs).tolist())
    summing = Elimination(model, max_bytes)
    maximising = summing if hidden is None else Elimination(model, max_bytes, maximised)
    log_partition, marginals = summing.marginals(graph)
    score, labels = maximising.best(maximised)
    status = np.int32(Status.OK if log_partition > -np.inf else Status.INFEASIBLE)
    report(status, "exact")
    return Exact(marginals, log_partition, labels, score, status)
