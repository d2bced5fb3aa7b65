"""Exact answers, on the host."""

from typing import Any

import numpy as np

from latentsp.algorithms.elimination import Elimination
from latentsp.core.arrays import to_host
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree
from latentsp.core.status import Status, report
from latentsp.graphs.graph import Graph
from latentsp.graphs.ordering import TooLargeError
from latentsp.model.evidence import check_hidden
from latentsp.model.listing import list_factors
from latentsp.model.potentials import Potentials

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

    __repr__ = brief_repr


def plan_elimination(
    graph: Graph, potentials: Potentials, evidence: Any, max_bytes: int, hidden: Any = None
) -> Elimination:
    """Check the arguments and choose an order, or raise `TooLargeError`."""
    if isinstance(graph, Graph) and graph.num_variables > MAX_VARIABLES:
        raise TooLargeError(
            f"elimination takes at most {MAX_VARIABLES:,} variables, whatever the width and "
            f"memory; this graph has {graph.num_variables:,}. On a forest, infer is exact"
        )
    factors = list_factors(graph, potentials, evidence, max(max_bytes, DEFAULT_MAX_BYTES) // 32)
    return Elimination(to_host(graph), factors, max_bytes, hidden)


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
    summing = maximising = plan_elimination(graph, potentials, evidence, max_bytes)
    if hidden is not None:
        maximising = Elimination(
            summing.graph, summing.factors, max_bytes, check_hidden(graph, hidden)
        )
    log_partition, marginals = summing.marginals()
    score, labels = maximising.best()
    status = np.int32(Status.OK if log_partition > -np.inf else Status.INFEASIBLE)
    report(status, "exact")
    return Exact(marginals, log_partition, labels, score, status)
