"""`mini_buckets`: marginals and a bound on ln Z, by elimination with tables of bounded size.

It refuses `Shares`, the evidence that bounds the fraction of the variables in each state.
"""

from latentsp.algorithms.sampling.estimating import run_mini_buckets
from latentsp.algorithms.search.base import MAX_ENTRIES, MAX_FACTORS
from latentsp.core.status import report
from latentsp.graphs.graph import Graph
from latentsp.graphs.ordering import TooLargeError
from latentsp.model.evidence import GivenLabel
from latentsp.model.potentials import Potentials

# `Estimate` must stay importable from this module, since older pickles look for it here.
from latentsp.queries.estimate import Estimate, best_estimate, start_estimation


def mini_buckets(
    graph: Graph,
    potentials: Potentials,
    evidence: GivenLabel = None,
    *,
    max_entries: int = 2**15,
    rounds: int = 8,
) -> Estimate:
    """Marginals and a bound on ln Z by weighted mini-buckets, on the host.

    It lies between `infer` and `exact`, and does best on sparse models with many hard constraints.

    Args:
        graph, potentials, evidence: as for `infer`, but not `Shares`.
        max_entries: the most entries in the table of one cluster of variables. Time and memory are
            in proportion to it.
        rounds: how many times the clusters' beliefs are moved to agree, to tighten the bound.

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
    if not (max_entries >= 1 and rounds >= 1):
        raise ValueError(f"max_entries and rounds must be positive; got {max_entries} and {rounds}")
    # This is the first method of `estimate`, run alone. It adds its answer to an `Estimation`,
    # which holds the checked model. With no deadline and no sampling, the seed has no effect.
    estimation = start_estimation(
        graph, potentials, evidence, seconds=None, seed=0, caller="mini_buckets"
    )
    if not estimation.is_within_size_limits:
        raise TooLargeError(
            f"mini_buckets takes at most {MAX_FACTORS:,} variables and factors, and "
            f"{MAX_ENTRIES:,} table entries"
        )
    run_mini_buckets(estimation, max_entries, rounds)
    result = best_estimate(estimation, graph)
    report(result.status, "mini_buckets")  # warns unless the status is OK
    return result
