"""Marginals and a bound on ln Z from clusters of many variables, on the host."""

from typing import Any

import numpy as np
from scipy import special

from latentsp.algorithms.by_buckets import whole, without_penalties
from latentsp.algorithms.contest import MAX_ENTRIES, MAX_FACTORS, Contest
from latentsp.algorithms.search import propagated
from latentsp.core.arrays import is_concrete, to_host
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree
from latentsp.core.status import Status, report
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.ordering import TooLargeError
from latentsp.model.build import merge_potentials
from latentsp.model.evidence import check_evidence, refuse_shares
from latentsp.model.potentials import Potentials, check_potentials, raise_on_bad_scores
from latentsp.model.tables import Tables


@pytree
class Estimate:
    """The result of `mini_buckets`, as NumPy values.

    Attributes:
        marginals: (N, K) under "unary".
        bound: never below ln Z.
        is_exact: whether no bucket was split, so that these are the true marginals and ln Z.
        status: a `Status` value.

    >>> import latentsp as lsp
    >>> estimate = lsp.mini_buckets(lsp.grid((2, 2), 2), {})
    >>> bool(estimate.is_exact), estimate.marginals["unary"][0].round(3).tolist()
    (True, [0.5, 0.5])
    """

    marginals: dict[str, np.ndarray]
    bound: np.float64
    is_exact: np.bool_
    status: np.int32

    __repr__ = brief_repr


def mini_buckets(
    graph: Graph,
    potentials: Potentials,
    evidence: Any = None,
    *,
    max_entries: int = 2**15,
    rounds: int = 8,
) -> Estimate:
    """Marginals and a bound on ln Z by weighted mini-buckets, on the host.

    It lies between `infer` and `exact`, and does best on sparse models with many hard constraints.

    Args:
        graph, potentials, evidence: as for `infer`, but not `Shares`.
        max_entries: of one cluster's table. Time and memory are in proportion to it.
        rounds: of matching the clusters' beliefs.

    Returns:
        An `Estimate`.

    Raises:
        ValueError: as for `infer`, and for a model of more than 200,000 variables and factors or
            2²⁴ table entries.
        TypeError: for `Shares`, and under `jit`, `vmap` or `grad`.

    >>> import latentsp as lsp
    >>> round(float(lsp.mini_buckets(lsp.grid((2, 2), 2), {}).bound), 3)  # ln 16
    2.773
    """
    if not is_concrete(graph, potentials, evidence):
        raise TypeError("mini_buckets runs on the host, and cannot be used under jit, vmap or grad")
    if not (max_entries >= 1 and rounds >= 1):
        raise ValueError(f"max_entries and rounds must be positive; got {max_entries} and {rounds}")
    checked, graph = to_host(check_potentials(graph, potentials)), to_host(graph)
    raise_on_bad_scores(graph, checked)
    merged = merge_potentials(
        graph, checked, check_evidence(graph, refuse_shares(evidence, "mini_buckets"))
    )
    precision = float(np.finfo(merged.constant.dtype).eps)
    contest = Contest(Tables.of(graph, merged), precision, None, np.random.default_rng(0))
    if not contest.can_be_listed:
        raise TooLargeError(
            f"mini_buckets takes at most {MAX_FACTORS:,} variables and factors, and "
            f"{MAX_ENTRIES:,} table entries"
        )
    tables = contest.tables = propagated(contest.tables)
    buckets, forced, fixed = whole(tables, contest.is_free, contest.order.variables, max_entries)
    if not buckets.is_exact:
        mild = without_penalties(tables, contest.floor)
        buckets, forced, fixed = whole(mild, contest.is_free, contest.order.variables, max_entries)
    bound, beliefs = np.inf, np.zeros(tables.unary.shape)
    for _ in range(1 if buckets.is_exact else rounds):
        if (bound := min(bound, buckets.upward(1) + fixed)) == -np.inf:
            break
        beliefs = np.eye(graph.max_states)[forced] * (graph.num_states > 0)[:, None]
        for variable, own in zip(buckets.order, buckets.downward(1), strict=True):
            beliefs[variable, : len(own)] = special.softmax(own)
    status = np.int32(Status.OK if bound > -np.inf else Status.INFEASIBLE)
    report(status, "mini_buckets")
    if bound > -np.inf:
        bound += tables.constant + 2 * precision * (abs(bound) + tables.offset_size + len(forced))
    return Estimate(
        {UNARY: beliefs * (bound > -np.inf)}, np.float64(bound), np.bool_(buckets.is_exact), status
    )
