"""Marginals and the log-partition function."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.graphs.graph import Graph
from latentsp.inference import engine
from latentsp.inference.bound import rounding_margin, upper_bound
from latentsp.inference.counting import CountingOption
from latentsp.inference.engine import Settings
from latentsp.inference.evidence import check_evidence, has_bad_labels
from latentsp.inference.potentials import (
    Potentials,
    check_potentials,
    expand,
    has_bad_scores,
    raise_on_bad_scores,
)
from latentsp.inference.scores import Scores, build_scores
from latentsp.inference.semirings import finite
from latentsp.inference.solver import Messages, Solver, check_messages
from latentsp.inference.status import Status, flag, is_concrete, report, worst
from latentsp.inference.summary import summary
from latentsp.pytree import pytree

DEFAULT_SOLVER = Solver()


@pytree
class Inference:
    """The result of `infer`.

    Attributes:
        marginals: the gradient of `log_partition`, with a row for every factor: (N, K) under
            "unary", and (F, K1, ...) for each group of tables.
        log_partition: A(θ; ε, c). On a forest at temperature 1 it is ln Z.
        bound: never below the true ε ln Σ exp(θ / ε), converged or not. It has no gradient.
        converged: whether the residual is within the solver's tolerance.
        sweeps: how many were taken.
        messages: a warm start for a later call on the same graph.
        status: a `Status` value.
    """

    marginals: dict[str, Any]
    log_partition: Array
    bound: Array
    converged: Array
    sweeps: Array
    messages: Messages
    status: Array

    __repr__ = summary


def infer(
    graph: Graph,
    potentials: Potentials,
    evidence: Any = None,
    *,
    temperature: Any = 1.0,
    counting: CountingOption = None,
    solver: Solver = DEFAULT_SOLVER,
    messages: Messages | None = None,
) -> Inference:
    """Compute A(θ; ε, c) = max over locally consistent b of Σ <b, θ> + ε Σ c H(b), and that b.

    Args:
        graph: the model's structure.
        potentials: scores by key, "unary" or a group's name. Higher is likelier, -inf forbids,
            and a missing key is zero.
        evidence: (N,) states with -1 for unknown, or an (N, K) mask of the allowed states.
        temperature: ε ≥ 0. At 0 this is the linear relaxation of finding the best labelling.
        counting: "trw", "uniform", "bethe", or numbers by key. The default is "trw", or
            "uniform" on a region graph. With "trw" or "bethe", forests are solved exactly.
        solver: when to stop.
        messages: an earlier result's, as a warm start.

    >>> from latentsp import chain
    >>> result = infer(chain(2, 2), {"edges": jnp.log(jnp.array([[1.0, 2.0], [3.0, 4.0]]))})
    >>> [round(float(p), 3) for p in result.marginals["unary"][0]]
    [0.3, 0.7]
    """
    potentials, evidence = check_potentials(graph, potentials), check_evidence(graph, evidence)
    settings = engine.check_settings(graph, temperature, counting, solver)
    result = _infer(graph, potentials, evidence, settings, check_messages(graph, messages))
    raise_or_warn(result.status, "infer", graph, potentials)
    return result


def input_status(
    graph: Graph, potentials: Potentials, evidence: Array | None, settings: Settings
) -> Array:
    return worst(
        flag(has_bad_scores(graph, potentials), Status.BAD_SCORES),
        flag(has_bad_labels(graph, evidence), Status.BAD_LABELS),
        engine.settings_status(graph, settings),
    )


def raise_or_warn(status: Array, where: str, graph: Graph, potentials: Potentials) -> None:
    if is_concrete(graph, potentials) and not (is_concrete(status) and status != Status.BAD_SCORES):
        with jax.ensure_compile_time_eval():
            raise_on_bad_scores(graph, potentials)
    report(status, where)


def poison(status: Array, values: Any) -> Any:
    """NaN in place of whatever was computed from bad input, and in its gradient."""
    return jax.tree.map(
        lambda x: x * jnp.where(status >= Status.BAD_SCORES, jnp.nan, 1).astype(x.dtype), values
    )


@jax.custom_jvp
def not_differentiable(values: Any) -> Any:
    """Mark a result whose derivative is not computed, so that asking for it raises."""
    return values


@not_differentiable.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    raise NotImplementedError("this result cannot be differentiated")


def true_bound(
    graph: Graph, scores: Scores, settings: Settings, solution: engine.Solution
) -> Array:
    """An upper bound on the exact value, with room for rounding."""
    if settings.counting.is_exact:
        size = abs(solution.value) + abs(finite(scores.unary)).max(1, initial=0).sum()
        return solution.value + rounding_margin(size)
    is_uniform = settings.counting.is_named("uniform")
    reweighted = ~is_uniform & (not graph.is_region_graph)
    t = settings.temperature.astype(scores.unary.dtype)
    bound, margin = upper_bound(graph, scores, solution.messages.arrays, t, (t > 0) & reweighted)
    is_dual = (t == 0) | is_uniform
    return jnp.where(is_dual, jnp.minimum(bound, solution.value), bound) + margin


@jax.jit
def _infer(
    graph: Graph,
    potentials: Potentials,
    evidence: Array | None,
    settings: Settings,
    messages: Messages,
) -> Inference:
    scores = build_scores(graph, potentials, evidence)
    solution = engine.solve(graph, scores, settings, messages)

    def value(per_row: Potentials) -> Array:
        return engine.log_partition(
            graph, build_scores(graph, per_row, evidence), settings, solution
        )

    log_partition, marginals = jax.value_and_grad(value)(expand(graph, potentials))
    marginals = jax.tree.map(lambda b: jnp.where(solution.value > -jnp.inf, b, 0), marginals)
    status = worst(
        input_status(graph, potentials, evidence, settings), engine.solution_status(solution)
    )
    bound = true_bound(graph, *lax.stop_gradient((scores, settings, solution)))
    marginals, log_partition, bound = poison(status, (marginals, log_partition, bound))
    converged = solution.converged & (status < Status.BAD_SCORES)
    return Inference(
        marginals, log_partition, bound, converged, solution.sweeps, solution.messages, status
    )
