"""How uncertain a model is."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms.base import Algorithm, Problem
from latentsp.algorithms.recursion import Recursion, expected
from latentsp.algorithms.settings import Settings, check_settings
from latentsp.algorithms.solver import DEFAULT_SOLVER, Solver
from latentsp.core.arrays import to_host
from latentsp.core.axes import HostOrDevice, Scalar
from latentsp.core.compiling import quick_jit
from latentsp.core.meshes import in_any_mesh
from latentsp.core.status import poison, report, worst
from latentsp.graphs.graph import Graph
from latentsp.model.counting import CountingArgument
from latentsp.model.evidence import check_evidence
from latentsp.model.potentials import Checked, Potentials, check_potentials
from latentsp.queries.dispatch import ask


@in_any_mesh
def entropy(
    graph: Graph,
    potentials: Potentials,
    evidence: Any = None,
    *,
    counting: CountingArgument = None,
    solver: Solver = DEFAULT_SOLVER,
) -> Array:
    """The entropy of the distribution over labellings, in nats. It can be differentiated.

    It is exact wherever `infer` is. On a loopy graph it is Σ c H(b), at `infer`'s beliefs.

    Args:
        graph, potentials, evidence, counting, solver: as for `infer`.

    Returns:
        A scalar. It is NaN if no labelling is possible, and under `jit` for bad input.

    Raises:
        ValueError: for wrong shapes, and for bad values that are concrete.

    >>> import latentsp as lsp
    >>> round(float(lsp.entropy(lsp.chain(3, 2), {}, [0, -1, -1])), 4)  # ln 4
    1.3863
    """
    potentials, evidence = check_potentials(graph, potentials), check_evidence(graph, evidence)
    settings = check_settings(graph, 1.0, counting, solver)
    value, status = ask(_entropy, graph, potentials, evidence, settings)
    report(status, "entropy")
    return value


@quick_jit("algorithm")
def _of_problem(algorithm: Algorithm, problem: Problem) -> tuple[Scalar, Any]:
    """ln Z − <b, θ>, with the constant left out of both."""
    scores = replace(problem.model.scores, constant=jnp.zeros_like(problem.model.temperature))
    problem = problem._replace(model=replace(problem.model, scores=scores))
    solution = algorithm.evaluate(problem)
    beliefs = algorithm.beliefs(
        problem.model, algorithm.adjoint.follow(algorithm, problem, solution)
    )
    value = solution.value - expected(beliefs, scores)
    if isinstance(algorithm, Recursion):  # only rounding can make it negative
        value -= lax.stop_gradient(jnp.minimum(value, 0))
    return jnp.where(solution.value > -jnp.inf, value, jnp.nan), solution._replace(
        state=None, messages=()
    )


def _entropy(
    graph: Graph, potentials: Checked, evidence: HostOrDevice, settings: Settings
) -> tuple[HostOrDevice, HostOrDevice]:
    algorithm, problem = settings.pose(graph, potentials, evidence)
    value, solution = to_host(_of_problem(algorithm, algorithm.prepare(problem)))
    status = worst(settings.status(graph, potentials, evidence), settings.outcome(solution))
    return poison(status, value), status
