"""`decode`: the best labelling, and how far from optimal it can be.

This file chooses the route: one compiled algorithm, a portfolio of methods on the host, or exact
elimination for marginal MAP. A graph is *narrow* if it is a forest or has a small junction tree,
and otherwise *wide*. The evidence may be `Shares`, which bound the fraction of the variables that
are in each state. A *penalty* is a huge negative score, such as -1e9, for a hard constraint.
"""

import contextlib
from dataclasses import replace

import jax
import numpy as np

from latentsp.algorithms.exact.elimination import ENTRY_BYTES
from latentsp.algorithms.search.base import MAX_DEFAULT_VARIABLES
from latentsp.algorithms.search.by_buckets import MAX_EXACT_ENTRIES, ROUNDING, Eliminating
from latentsp.algorithms.settings import check_settings
from latentsp.algorithms.solver import DEFAULT_SOLVER, Solver
from latentsp.core.arrays import is_outermost, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.meshes import in_any_mesh
from latentsp.core.status import Status, flag, report
from latentsp.graphs.graph import Graph
from latentsp.graphs.ordering import TooLargeError
from latentsp.model.evidence import (
    CheckedLabel,
    GivenLabel,
    as_label,
    check_evidence,
    check_hidden,
    refuse_shares,
)
from latentsp.model.potentials import Potentials, check_potentials, dtype_of, raise_on_bad_scores
from latentsp.queries.dispatch import run_query
from latentsp.queries.exact import plan_elimination
from latentsp.queries.portfolio import DecodingProblem, by_portfolio
from latentsp.queries.relaxation import Decoding, decoding

# Beside a score this large, even float64 rounds ordinary ones away. The compiled algorithms cope,
# because they first shrink such huge penalties to moderate ones.
HUGE_SCORE = 1e11


def _by_elimination(
    graph: Graph,
    potentials: Potentials,
    evidence: CheckedLabel,
    hidden: np.ndarray,
    dtype: np.dtype,
) -> Decoding:
    """Exact marginal MAP, in float64. It raises `TooLargeError` if the model does not fit."""
    max_bytes = ENTRY_BYTES * MAX_EXACT_ENTRIES
    elimination = plan_elimination(graph, potentials, evidence, max_bytes, hidden)
    total, labels = elimination.best()
    # The rounding error of the total is in proportion to the numbers that were added up.
    peaks = sum(abs(term.table.max()) for term in elimination.terms)  # of unaries and factors
    magnitude = abs(total) + abs(elimination.tables.constant) + peaks
    if HUGE_SCORE < magnitude < np.inf:
        raise TooLargeError("its scores are too large to be added up in float64")
    is_feasible = total > -np.inf
    score = bound = total.astype(dtype)
    if is_feasible:  # allow for that error, and round up to the caller's type
        bound = np.nextafter((total + ROUNDING * magnitude).astype(dtype), np.inf, dtype=dtype)
    status = flag(~is_feasible, Status.INFEASIBLE)  # or else OK
    fields: tuple = labels, score, bound, is_feasible, status  # a feasible answer is optimal
    result = replace(Decoding(*fields), method=Eliminating.name, is_exact=np.True_)
    return jax.device_put(result)


@in_any_mesh  # lets it run under a device mesh that the caller has set
def decode(
    graph: Graph,
    potentials: Potentials,
    evidence: GivenLabel = None,
    *,
    hidden: HostOrDevice = None,
    solver: Solver = DEFAULT_SOLVER,
    seconds: float | None = None,
    seed: int = 0,
) -> Decoding:
    """Find the labelling with the highest score: exactly on a narrow graph, else with a bound.

    On a loopy graph this chooses by the model's structure among a minimum cut, elimination, message
    passing, mini-buckets, simulated annealing and a search of neighbourhoods, and stops at a proof.
    Ctrl-C then returns the best so far, with status INTERRUPTED. Under `jit` or `vmap`, a graph
    that is too wide for its junction tree only gets message passing. With `hidden`, exact
    elimination is used if it fits. With `Shares` the labelling meets their bounds, or the status is
    NO_LABELLING.

    Args:
        graph, potentials, evidence: as for `infer`.
        hidden: an (N,) mask of variables to sum out at temperature 1 (marginal MAP). The score
            is then `infer`'s log-partition function given the labels.
        solver: when to stop passing messages.
        seconds: search for about this long, unless there is a proof sooner. The default is a fixed
            amount of work, so that the result can be repeated.
        seed: for the search's random choices.

    Returns:
        A `Decoding`.

    Raises:
        ValueError: as for `infer`, and for `seconds` that are not positive or are under `jit`.
        TypeError: for `hidden` together with `Shares`.

    >>> import latentsp as lsp
    >>> lsp.decode(lsp.chain(3, 2), {"edges": [[0, 1], [1, 0]]}, [1, -1, -1]).labels.tolist()
    [1, 0, 1]
    """
    unrounded = potentials  # checking may convert them to float32, but elimination uses float64
    potentials, evidence = check_potentials(graph, potentials), check_evidence(graph, evidence)
    if hidden is not None:
        refuse_shares(evidence, "marginal MAP")
    settings = check_settings(graph, temperature=1.0, counting=None, solver=solver)
    hidden = check_hidden(graph, hidden)
    # The methods on the host need concrete values, and cannot run while JAX is tracing.
    is_on_the_host = is_outermost(graph, potentials, evidence, settings, hidden)
    if seconds is not None and not (is_on_the_host and 0 < seconds < np.inf):
        raise ValueError(
            f"seconds must be a positive number, and works only outside jit; got {seconds}"
        )
    # Elimination loops over the variables in Python, so a large model must be given `seconds`.
    may_eliminate = seconds is not None or graph.num_variables <= MAX_DEFAULT_VARIABLES
    if hidden is not None and is_on_the_host and may_eliminate:
        with contextlib.suppress(TooLargeError):
            result = _by_elimination(graph, unrounded, evidence, hidden, dtype_of(potentials))
            report(result.status, "decode")  # warns unless the status is OK
            return result
    has_shares = as_label(evidence)._bounds() is not None
    # The portfolio handles neither `Shares` nor hidden variables, and a tree has no need of it.
    # Nor has a graph that the user built with `junction_tree`. `decoding` is the compiled route.
    is_compiled = graph.is_forest or graph.is_junction_tree or has_shares or hidden is not None
    if is_compiled or not is_on_the_host:
        result = run_query(decoding, graph, potentials, evidence, settings, hidden)
    else:
        raise_on_bad_scores(graph, potentials)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            problem = DecodingProblem(graph, *to_host((potentials, evidence, settings)))
            result = by_portfolio(problem, seconds, seed)
        result = jax.device_put(result)
        # If a huge penalty is paid, the compiled junction tree is the more accurate of the two.
        if graph.is_narrow and HUGE_SCORE < abs(float(result.score)) < np.inf:
            result = run_query(decoding, graph, potentials, evidence, settings, hidden)
    report(result.status, "decode")
    return result
