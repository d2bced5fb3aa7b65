"""`infer`: marginals and the log-partition function.

θ are the scores, b the beliefs, ε the temperature, and c the counting numbers that weight each
belief's entropy H(b). A graph is *narrow* if it is solved exactly, and otherwise *wide*. The
evidence may be `Shares`: bounds, which Lagrange multipliers enforce, on the fraction of the
variables in each state.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms.base import Algorithm, Problem, Solution
from latentsp.algorithms.search.backtracking import find_feasible
from latentsp.algorithms.search.base import MAX_DEFAULT_VARIABLES
from latentsp.algorithms.settings import Settings, check_settings
from latentsp.algorithms.solver import DEFAULT_SOLVER, Solver
from latentsp.core.arrays import is_concrete, to_host
from latentsp.core.axes import HostOrDevice, Scalar
from latentsp.core.compiling import quick_jit
from latentsp.core.meshes import in_any_mesh
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree
from latentsp.core.status import Status, is_bad_input, nan_on_bad_input, report, worst
from latentsp.graphs.graph import UNARY, Graph
from latentsp.model.build import marginals_of
from latentsp.model.counting import CountingArgument
from latentsp.model.evidence import CheckedLabel, GivenLabel, check_evidence
from latentsp.model.messages import Messages, check_messages, unpack_messages, with_multipliers
from latentsp.model.model import Scores
from latentsp.model.potentials import Checked, Potentials, check_potentials
from latentsp.model.tables import Tables
from latentsp.queries.dispatch import run_query

# The check for infeasibility gives up after revising this many constraints, which takes far less
# time than a compilation.
MAX_REVISIONS = 10_000


@pytree
class Inference:
    """The result of `infer`.

    Attributes:
        marginals: the gradient of `log_partition`, with a row for every factor: (N, K) under
            "unary", and (F, K1, ...) for each group of tables. A structured potential, such as
            `Potts`, gets one of its own class.
        log_partition: the value A(θ; ε, c) that `infer` defines. Where inference is exact, at
            temperature 1 it is ln Z.
        bound: never below the true ε ln Σ exp(θ / ε), converged or not. It has no gradient.
        converged: whether the residual is within the solver's tolerance.
        sweeps: how many were taken.
        messages: a warm start for a later call on the same graph.
        status: a `Status` value.
        is_exact: whether an exact algorithm gave the answer, and not message passing.

    >>> import latentsp as lsp
    >>> result = lsp.infer(lsp.chain(3, 2), {})
    >>> result.marginals["edges"].shape, round(float(result.log_partition), 3)  # ln 8
    ((2, 2, 2), 2.079)
    """

    marginals: dict[str, Any]  # arrays, or structured potentials
    log_partition: Array
    bound: Array
    converged: Array
    sweeps: Array
    messages: Messages
    status: Array
    is_exact: HostOrDevice = np.False_

    __repr__ = brief_repr


@in_any_mesh  # lets it run under a device mesh that the caller has set
def infer(
    graph: Graph,
    potentials: Potentials,
    evidence: GivenLabel = None,
    *,
    temperature: HostOrDevice = 1.0,
    counting: CountingArgument = None,
    solver: Solver = DEFAULT_SOLVER,
    messages: Messages | None = None,
) -> Inference:
    """Marginals and the log-partition function: exact on a narrow graph, else with a bound.

    This computes A(θ; ε, c) = max over locally consistent b of Σ <b, θ> + ε Σ c H(b), and that b.
    It works under `jit`, `vmap` and `grad`.

    Args:
        graph: the model's structure.
        potentials: scores θ by key, in the shapes of `graph.shapes`; a group may instead have one
            table to share, or a structured potential. Higher is likelier, -inf forbids, and a
            missing key is zero.
        evidence: (N,) states with -1 for unknown, an (N, K) mask of the allowed states,
            `Shares`, or a `Likelihood`, whose scores count as unaries.
        temperature: ε ≥ 0. At 0 this is the linear relaxation of finding the best labelling.
        counting: c, for passing messages: "trw", "uniform", "bethe", or numbers by key. By default
            a forest, or a graph whose junction tree holds at most 2¹⁸ entries, is solved exactly;
            a wider one gets "trw", or as a region graph "uniform". With "trw" or "bethe", forests
            are solved exactly too.
        solver: when to stop.
        messages: those of an earlier result, as a warm start.

    Returns:
        An `Inference`. Outside `jit`, a status other than OK also issues a `StatusWarning`.

    Raises:
        ValueError: for an unknown key or a wrong shape; and for NaN, +inf, or a state or an option
            out of range. Traced values set the status instead, and make the results NaN.
        TypeError: if an argument is of the wrong kind, such as potentials that are not a dict.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> result = lsp.infer(lsp.chain(3, 2), {"edges": np.log([[4, 1], [1, 4]])}, [0, -1, -1])
    >>> [round(p, 2) for p in result.marginals["unary"].tolist()[2]]
    [0.68, 0.32]
    """
    potentials, evidence = check_potentials(graph, potentials), check_evidence(graph, evidence)
    settings = check_settings(graph, temperature, counting, solver)
    # `run_query` calls the function in NumPy if the arguments are concrete, or else under `jit`.
    result = run_query(
        inference, graph, potentials, evidence, settings, check_messages(graph, messages)
    )
    if not settings.is_exact and is_concrete(result):
        result = _unless_infeasible(result, *to_host((graph, potentials, evidence)))
    report(result.status, "infer")
    return result


def _unless_infeasible(
    result: Inference, graph: Graph, potentials: Checked, evidence: CheckedLabel
) -> Inference:
    """The result of message passing, changed to INFEASIBLE if a short search proves that.

    Beliefs can be locally consistent although no labelling meets all the hard constraints.
    """
    factors = (potential for name, potential in potentials.items() if name != UNARY)
    has_constraints = any(np.isneginf(factor._parameters).any() for factor in factors)
    # Only -inf scores forbid anything. The search runs in Python, so a large model skips it.
    if not has_constraints or graph.num_variables > MAX_DEFAULT_VARIABLES:
        return result
    tables = Tables.of(graph, potentials, evidence)
    beliefs = np.asarray(result.marginals[UNARY])
    if tables.score(beliefs.argmax(1)) > -np.inf:  # the likeliest states are feasible
        return result
    # Backtrack, trying the likeliest states first. `is_proof` is False if the search gave up.
    found = find_feasible(tables, beliefs, threshold=np.inf, max_revisions=MAX_REVISIONS)
    if found.labels is not None or not found.is_proof:
        return result
    minus_inf = np.array(-np.inf, result.bound.dtype)
    changes = {
        "marginals": jax.tree.map(np.zeros_like, result.marginals),
        "log_partition": minus_inf,
        "bound": minus_inf,
        "status": np.int32(Status.INFEASIBLE),
    }
    return replace(result, **jax.device_put(changes))


@quick_jit("algorithm")  # `jax.jit`, tuned to compile quickly; the algorithm is static
def _solve(algorithm: Algorithm, problem: Problem) -> tuple[Solution, Scores, Scalar]:
    """The compiled part of `infer`: the solution, the beliefs, and the bound on ln Z."""
    # Factors that share one table of scores must each get beliefs of their own.
    problem = problem._replace(model=algorithm.for_every_belief(problem.model))
    solution = algorithm.evaluate(problem)
    # This copy's state depends on the scores, so that the marginals can be differentiated.
    differentiable = algorithm.adjoint.follow(algorithm, problem, solution)
    # The beliefs are a gradient in the scores, so a shared table is copied to each of its factors.
    beliefs = algorithm.beliefs(problem.model.with_every_row(), differentiable)
    bound = algorithm.bound(*lax.stop_gradient((problem.model, solution, beliefs)))
    # An infeasible model has beliefs of 0.
    beliefs = jax.tree.map(lambda b: jnp.where(solution.value > -jnp.inf, b, 0), beliefs)
    return solution._replace(state=None), beliefs, bound  # the caller does not need the state


def inference(
    graph: Graph,
    potentials: Checked,
    evidence: CheckedLabel,
    settings: Settings,
    messages: Messages,
) -> Inference:
    """`infer` for checked arguments: build the model, solve it, and key the results by group."""
    # `pose` builds the model in the algorithms' arrays, and `prepare` shifts its best scores to 0.
    algorithm, problem = settings.pose(graph, potentials, evidence, messages)
    problem = algorithm.prepare(problem)
    solution, beliefs, bound = to_host(_solve(algorithm, problem))
    # Bad values that were traced could not raise an error, so `settings.status` flags them.
    status = worst(settings.status(graph, potentials, evidence), solution.status)
    marginals = marginals_of(graph, potentials, problem.model, beliefs)
    marginals, value, bound = nan_on_bad_input(status, (marginals, solution.value, bound))
    converged = solution.converged & ~is_bad_input(status)
    # The next warm start also needs the Lagrange multipliers of any `Shares`.
    messages = with_multipliers(unpack_messages(graph, solution.messages), solution.multipliers)
    is_exact = np.bool_(settings.is_exact)
    return Inference(
        marginals, value, bound, converged, solution.sweeps, messages, status, is_exact
    )
