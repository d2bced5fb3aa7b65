"""Exact answers on the host, in float64: bucket elimination in which no bucket is split."""

import math
from collections.abc import Collection

import numpy as np

from latentsp.algorithms.exact.buckets import Buckets
from latentsp.core.axes import Axes
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.ordering import TooLargeError, choose_order
from latentsp.model.build import spread_over_merges
from latentsp.model.tables import Tables, Term

ENTRY_BYTES = 8  # of a float64


class Elimination:
    """A model that is ready for variable elimination: cut to its allowed states, with an order.

    `tables` holds the scores in NumPy, and each of its *terms* is a dense table with its variables.
    Any `hidden` variables come first in the order, because marginal MAP must sum them out before
    it maximises over the rest. It raises `TooLargeError` if no order found fits in `max_bytes`.
    """

    def __init__(
        self, graph: Graph, tables: Tables, max_bytes: int, hidden: np.ndarray | None = None
    ) -> None:
        self.graph, self.tables = graph, tables
        # A variable with no states is padding.
        is_output = graph.num_states > 0 if hidden is None else (graph.num_states > 0) & ~hidden
        self.outputs = set(np.flatnonzero(is_output).tolist())  # the variables that `best` labels
        # A variable with no allowed state keeps one, whose score of -inf makes the total -inf.
        self.allowed_states = [
            np.flatnonzero(x > -np.inf) if x.max() > -np.inf else [0] for x in tables.unary
        ]
        counts = list(map(len, self.allowed_states))
        # A variable with one state left drops out of the terms. `scopes` still lists it.
        self.scopes, self.terms = [], []
        for scope, table in tables.terms():
            free = tuple(variable for variable in scope if counts[variable] > 1)
            allowed = table[self._allowed_index(scope)]
            self.scopes.append(scope)
            self.terms.append(Term(free, allowed.reshape([counts[v] for v in free])))

        variables = [variable for variable, count in enumerate(counts) if count > 1]
        last = () if hidden is None else self.outputs  # the variables to eliminate last
        scopes = (term.scope for term in self.terms)
        order = choose_order(variables, scopes, counts, last, max_bytes // ENTRY_BYTES)
        if len(order.variables) < len(variables):  # the order stops short if it passes the limit
            raise TooLargeError(
                f"the best elimination order found has width {order.width} or more and needs at "
                f"least {order.entries * ENTRY_BYTES / 2**30:.3g} GiB of memory; max_bytes allows "
                f"{max_bytes / 2**30:.3g} GiB"
            )
        self.order, self.width = order.variables, order.width

    def _allowed_index(self, scope: Axes) -> tuple[np.ndarray, ...]:
        """The index that picks the allowed states out of a dense table on these variables."""
        return np.ix_(*(self.allowed_states[variable] for variable in scope))

    def _eliminated(self, maximised: Collection[int] = ()) -> tuple[np.float64, Buckets]:
        """Sum out all but the `maximised` variables. Returns the total, and the buckets used."""
        buckets = Buckets((term for term in self.terms if term.scope), self.order, math.inf)
        fixed = sum(term.table for term in self.terms if not term.scope)
        return np.float64(buckets.upward(1, maximised) + fixed + self.tables.constant), buckets

    def log_partition(self) -> np.float64:
        return self._eliminated()[0]

    def marginals(self) -> tuple[np.float64, dict[str, np.ndarray]]:
        """ln Z, and dense marginals in the shapes of the potentials."""
        graph = self.graph
        total, buckets = self._eliminated()
        marginals = {name: np.zeros(shape) for name, shape in graph.shapes.items()}
        if total == -np.inf:
            return total, marginals
        # Views into `marginals`, one for each term: first the variables', then the factors'. A part
        # holds the factors that the user gave under one name, and `rows` says which they are.
        rows = [*marginals[UNARY]]
        rows += [marginals[part.name][row] for part in self.tables.parts for row in part.rows]
        of_terms = iter(buckets.marginals())
        for row, scope, term in zip(rows, self.scopes, self.terms, strict=True):
            shape = [len(self.allowed_states[variable]) for variable in scope]
            # A term with no free variable has one allowed entry, which is certain.
            row[self._allowed_index(scope)] = next(of_terms).reshape(shape) if term.scope else 1
        marginals[UNARY][graph.num_states == 0] = 0  # padding
        # Factors on the same variables were merged into one, whose marginals each of them gets.
        return total, spread_over_merges(graph, marginals)

    def best(self) -> tuple[np.float64, np.ndarray]:
        """The best score, and the outputs' states that attain it; -1 for the other variables."""
        total, buckets = self._eliminated(self.outputs)
        chosen = dict(zip(self.order, buckets.labelling(-np.inf), strict=True))
        labels = (
            states[chosen.get(variable, 0)] if variable in self.outputs else -1
            for variable, states in enumerate(self.allowed_states)
        )
        return total, np.fromiter(labels, np.int32)
