"""`estimate`: the true marginals and ln Z, as well as a series of methods can find them in time.

The methods run on the host. Each one that `suits` the model is `run` in order, and adds its answer
to one `Estimation`. That holds the model as NumPy `tables`, in which each variable's and factor's
best score has been moved into `tables.constant`.

A graph is *wide* if it is too large to solve exactly. Evidence in the form of `Shares`, which bound
the fraction of the variables in each state, is refused.
"""

import math
from dataclasses import dataclass

import numpy as np

from latentsp.algorithms.sampling.estimating import (
    Approximation,
    Estimation,
    GuidedSampling,
    MoreSampling,
    PopulationAnnealing,
    WeightedMiniBuckets,
)
from latentsp.algorithms.search.backtracking import propagated
from latentsp.algorithms.search.base import Method
from latentsp.algorithms.settings import check_settings
from latentsp.algorithms.solver import DEFAULT_SOLVER, Solver
from latentsp.core.arrays import is_concrete, to_host
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree, static
from latentsp.core.status import Status, report
from latentsp.graphs.graph import UNARY, Graph
from latentsp.model.evidence import GivenLabel, check_evidence, refuse_shares
from latentsp.model.messages import Messages
from latentsp.model.potentials import Potentials, check_potentials, raise_on_bad_scores
from latentsp.queries.dispatch import run_query
from latentsp.queries.infer import inference
from latentsp.queries.portfolio import FEWEST_SWEEPS, run_methods, sweep_work

DEFAULT_MAX_BYTES = 2**31  # for exact elimination
# Rough costs of message passing, which turn the time that is left into a number of sweeps.
COMPILE_SECONDS = 3.0  # before the first sweep
SWEPT_PER_SECOND = 2e8  # table entries
PROPAGATION_NAMES = {"bethe": "loopy belief propagation", "trw": "tree-reweighting"}


@pytree
class Estimate:
    """The result of `estimate` or `mini_buckets`, as NumPy values.

    Attributes:
        marginals: (N, K) under "unary".
        bound: never below ln Z.
        is_exact: whether these are the true marginals and ln Z.
        status: a `Status` value. OK does not say that an inexact answer is close.
        log_partition: the estimate of ln Z.
        method: the name of the method that gave the marginals.

    >>> import latentsp as lsp
    >>> found = lsp.estimate(lsp.grid((2, 2), 2), {})
    >>> found.method, bool(found.is_exact), found.marginals["unary"][0].round(3).tolist()
    ('elimination', True, [0.5, 0.5])
    """

    marginals: dict[str, np.ndarray]
    bound: np.float64
    is_exact: np.bool_
    status: np.int32
    log_partition: np.float64 | None = None
    method: str = static(default="mini-buckets")

    __repr__ = brief_repr


@dataclass
class Propagation(Method[Estimation]):
    """Message passing, as in `infer`. A model too large for the other methods gets only this."""

    graph: Graph
    potentials: Potentials
    evidence: GivenLabel
    counting: str  # the approximate entropy: "bethe", or "trw" for tree-reweighting

    def suits(self, estimation: Estimation) -> bool:
        """Run if there is no answer yet, or if there is time and no sampler is precise enough."""
        if not estimation.approximations:
            return True
        if self.counting == "trw":
            # A last resort: it converges more often, but its marginals are too near uniform.
            return not any(x.has_converged for x in estimation.approximations)
        return estimation.seconds_left > COMPILE_SECONDS and not estimation.is_precise

    def run(self, estimation: Estimation) -> None:
        graph, sweeps = self.graph, DEFAULT_SOLVER.max_sweeps
        # Only a loopy graph has a schedule of sweeps. `sweep_work` is the entries that one reads.
        if estimation.deadline is not None and graph.skeleton.schedule is not None:
            seconds = (estimation.seconds_left - COMPILE_SECONDS) / 2  # leave half for what follows
            affordable = SWEPT_PER_SECOND * seconds / sweep_work(graph)
            sweeps = int(np.clip(affordable, FEWEST_SWEEPS, sweeps))
        # A forest's default is exact, and a region graph takes neither "bethe" nor "trw".
        counting = None if graph.is_region_graph or graph.is_forest else self.counting
        settings = check_settings(graph, temperature=1.0, counting=counting, solver=Solver(sweeps))
        checked = check_potentials(graph, self.potentials), check_evidence(graph, self.evidence)
        # This is `infer` without its warnings. The empty `Messages` mean no warm start.
        result = to_host(run_query(inference, graph, *checked, settings, Messages({})))
        constant = estimation.tables.constant  # which the estimation's figures leave out
        estimation.tighten(float(result.bound) - constant)
        if result.status <= Status.NOT_CONVERGED:  # that or OK, so there are marginals
            name = PROPAGATION_NAMES.get(counting or "", "message passing")
            marginals = result.marginals[UNARY].astype(float)
            log_partition, converged = (
                float(result.log_partition) - constant,
                bool(result.converged),
            )
            # If no sampler can judge the answers, the lowest rank is chosen. Only converged loopy
            # belief propagation is preferred to mini-buckets, whose rank is 1.
            rank = (0 if counting == "bethe" else 2) if converged else 3
            estimation.add(Approximation(name, marginals, log_partition, rank, converged))
            estimation.is_exact = settings.is_exact


def start_estimation(
    graph: Graph,
    potentials: Potentials,
    evidence: GivenLabel,
    seconds: float | None,
    seed: int,
    caller: str,
) -> Estimation:
    """Check the arguments and set up the model on the host. Errors name the `caller`."""
    if not is_concrete(graph, potentials, evidence):
        raise TypeError(f"{caller} runs on the host, and cannot be used under jit, vmap or grad")
    if seconds is not None and not 0 < seconds < np.inf:
        raise ValueError(f"seconds must be a positive number; got {seconds}")
    checked, graph = to_host(check_potentials(graph, potentials)), to_host(graph)
    raise_on_bad_scores(graph, checked)
    evidence = check_evidence(graph, refuse_shares(evidence, caller))
    estimation = Estimation.start(graph, checked, evidence, seconds, seed)
    if estimation.is_within_size_limits:  # rule out the states that the hard constraints exclude
        estimation.tables = propagated(estimation.tables)
    return estimation


def best_estimate(estimation: Estimation, graph: Graph) -> Estimate:
    """The best of the answers so far, as a result for the user, with the constant added back."""
    tables, bound, status = estimation.tables, estimation.bound, estimation.status
    if bound == -math.inf or tables.constant == -math.inf:
        return Estimate(
            marginals={UNARY: np.zeros(tables.unary.shape)},
            bound=np.float64(-np.inf),
            is_exact=np.True_,
            status=np.int32(Status.INFEASIBLE),
            log_partition=np.float64(-np.inf),
            method="elimination",
        )
    best = estimation.best_approximation()
    # ln Z lies between the score of any one labelling and the bound.
    log_partition = min(max(best.log_partition, estimation.score), bound)
    # Each variable's sum over its states is rounded too, even if all its scores are 0.
    margin = estimation.rounding_margin(bound, extra_size=len(tables.counts))
    is_variable = np.asarray(graph.num_states) > 0  # and not padding
    return Estimate(
        marginals={UNARY: best.marginals * is_variable[:, None]},
        bound=np.float64(bound + tables.constant + margin),
        is_exact=np.bool_(estimation.is_exact),
        status=np.int32(status if best.has_converged else max(status, Status.NOT_CONVERGED)),
        log_partition=np.float64(log_partition + tables.constant),
        method=best.method,
    )


def estimate_without_warning(
    graph: Graph,
    potentials: Potentials,
    evidence: GivenLabel,
    seconds: float | None,
    seed: int = 0,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> Estimate:
    """Like `estimate`, but without the warning for a status other than OK."""
    estimation = start_estimation(graph, potentials, evidence, seconds, seed, "estimate")
    if not max_bytes >= 0:
        raise ValueError(f"max_bytes must not be negative; got {max_bytes}")

    def result_so_far(so_far: Estimation) -> Estimate | None:
        return best_estimate(so_far, graph) if so_far.approximations else None

    # Mini-buckets come first because the samplers start from them. Each `time_fraction` is of the
    # time that is then left, so the first two samplers leave most of it for what follows.
    methods: list[Method[Estimation]] = [
        WeightedMiniBuckets(max_bytes),
        GuidedSampling(time_fraction=0.2),
        PopulationAnnealing(time_fraction=0.3),
        Propagation(to_host(graph), potentials, evidence, "bethe"),
        Propagation(to_host(graph), potentials, evidence, "trw"),
        MoreSampling(time_fraction=0.9),
    ]
    run_methods(estimation, methods, result_so_far)
    return best_estimate(estimation, graph)


def estimate(
    graph: Graph,
    potentials: Potentials,
    evidence: GivenLabel = None,
    seconds: float | None = None,
    seed: int = 0,
    *,
    max_bytes: float = DEFAULT_MAX_BYTES,
) -> Estimate:
    """The true marginals and ln Z if elimination fits, and otherwise the best estimate of them.

    On a wide graph this runs weighted mini-buckets, sequential Monte Carlo that they guide,
    population annealing and loopy belief propagation. The spread of a sampler's runs shows its own
    error, and the other answers are judged by their distance from the sampler's. Ctrl-C returns the
    best so far, with status INTERRUPTED.

    Args:
        graph, potentials, evidence: as for `infer`, but not `Shares`.
        seconds: take at most about this long. The default is a fixed amount of work, so that the
            result can be repeated.
        seed: for the samplers' random numbers.
        max_bytes: the most memory for exact elimination.

    Returns:
        An `Estimate`.

    Raises:
        ValueError: as for `infer`, and for `seconds` that are not positive.
        TypeError: for `Shares`, and under `jit`, `vmap` or `grad`.

    >>> import latentsp as lsp
    >>> round(float(lsp.estimate(lsp.grid((2, 2), 2), {}).log_partition), 3)  # ln 16
    2.773
    """
    result = estimate_without_warning(graph, potentials, evidence, seconds, seed, max_bytes)
    report(result.status, "estimate")
    return result
