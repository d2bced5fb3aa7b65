"""`entropy`: how uncertain a model is.

A *penalty* is a huge finite negative score, such as -1e9. θ are the scores, and b the beliefs.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms.base import Algorithm, Problem, Solution
from latentsp.algorithms.exact.recursion import Recursion
from latentsp.algorithms.settings import Settings, check_settings
from latentsp.algorithms.solver import DEFAULT_SOLVER, Solver
from latentsp.core.arrays import to_host
from latentsp.core.axes import HostOrDevice, Scalar
from latentsp.core.compiling import quick_jit
from latentsp.core.meshes import in_any_mesh
from latentsp.core.numerics import epsilon
from latentsp.core.status import nan_on_bad_input, report, worst
from latentsp.graphs.graph import Graph
from latentsp.model.counting import CountingArgument
from latentsp.model.evidence import CheckedLabel, GivenLabel, check_evidence
from latentsp.model.potentials import Checked, Potentials, check_potentials
from latentsp.queries.dispatch import nan_unless_converged, run_query

MAX_ROUNDING = 0.05  # in nats: if a penalty rounds the scores by more, the entropy is NaN


@in_any_mesh  # lets it run under a device mesh that the caller has set
def entropy(
    graph: Graph,
    potentials: Potentials,
    evidence: GivenLabel = None,
    *,
    counting: CountingArgument = None,
    solver: Solver | None = None,
) -> Array:
    """The entropy of the distribution over labellings, in nats. It can be differentiated.

    It is exact wherever `infer` is. Otherwise it is Σ c H(b), over the variables and factors, with
    their counting numbers c and `infer`'s beliefs b.

    Args:
        graph, potentials, evidence, counting: as for `infer`.
        solver: as for `loss`.

    Returns:
        A scalar. It is NaN if no labelling is possible or a penalty rounds the other scores away;
        and under `jit` for bad input, or if the default solver does not converge.

    Raises:
        ValueError: for wrong shapes, and for bad values that are concrete.

    >>> import latentsp as lsp
    >>> round(float(lsp.entropy(lsp.chain(3, 2), {}, [0, -1, -1])), 4)  # ln 4
    1.3863
    """
    potentials, evidence = check_potentials(graph, potentials), check_evidence(graph, evidence)
    settings = check_settings(
        graph,
        temperature=1.0,
        counting=counting,
        solver=DEFAULT_SOLVER if solver is None else solver,
    )
    # `run_query` calls the function in NumPy if the arguments are concrete, or else under `jit`.
    value, status = run_query(_entropy, graph, potentials, evidence, settings)
    report(status, "entropy")  # warns of a failure, or raises for bad input, unless traced
    # A caller who gives a solver has chosen how many sweeps are enough.
    must_converge = solver is None and not settings.is_exact
    return nan_unless_converged(status, value) if must_converge else value


@quick_jit("algorithm")  # `jax.jit`, tuned to compile quickly; the algorithm is static
def _solve_for_entropy(algorithm: Algorithm, problem: Problem) -> tuple[Scalar, Solution]:
    """The entropy, as the derivative of the log-partition function in the temperature.

    The other formula, ln Z − <b, θ>, would lose its precision wherever a penalty is paid.
    """
    solution = algorithm.evaluate(problem)
    # This copy's beliefs depend on the scores, so that the entropy can be differentiated in turn.
    differentiable = algorithm.adjoint.follow(algorithm, problem, solution)

    # The Lagrangian is <b, θ> + temperature × entropy, with b held fixed.
    def value_at(temperature: Scalar) -> Scalar:
        return algorithm.lagrangian(replace(problem.model, temperature=temperature), differentiable)

    nats = jax.grad(value_at)(problem.model.temperature)
    if isinstance(algorithm, Recursion):  # an exact algorithm
        nats -= lax.stop_gradient(jnp.minimum(nats, 0))  # only rounding can make it negative
        # An exact algorithm reports no convergence only if rounding may have moved its marginals.
        # The size of that rounding follows the largest of the terms that add up to ln Z.
        largest_term = abs(lax.stop_gradient(solution.state.sums.terms)).max(initial=0)
        is_lost = ~solution.converged & (epsilon(nats) * largest_term > MAX_ROUNDING)
        nats *= jnp.where(is_lost, jnp.nan, 1)
    nats = jnp.where(solution.value > -jnp.inf, nats, jnp.nan)
    return nats, solution._replace(state=None, messages=())  # the caller needs only its status


def _entropy(
    graph: Graph, potentials: Checked, evidence: CheckedLabel, settings: Settings
) -> tuple[HostOrDevice, HostOrDevice]:
    """The entropy and the status, from checked arguments."""
    # `pose` builds the model in the algorithms' arrays, and `prepare` shifts its best scores to 0.
    algorithm, problem = settings.pose(graph, potentials, evidence)
    value, solution = to_host(_solve_for_entropy(algorithm, algorithm.prepare(problem)))
    # The first flags bad input that was traced, and the second a failure of the algorithm.
    status = worst(settings.status(graph, potentials, evidence), settings.outcome(solution))
    return nan_on_bad_input(status, value), status
