"""A(θ; ε, c) on any graph: choose the method, run it, and attach the derivative."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.graphs.graph import UNARY, Graph
from latentsp.inference import chain, derivatives, forest
from latentsp.inference.batching import any_in_batch
from latentsp.inference.bound import incoming_messages, upper_bound
from latentsp.inference.counting import (
    Counting,
    CountingChoice,
    CountingOption,
    check_counting,
    counting_numbers,
    has_bad_counting,
)
from latentsp.inference.loop import FixedPoint, Problem, converge
from latentsp.inference.scores import Scores
from latentsp.inference.semirings import LogDomain, entropy, finite
from latentsp.inference.solver import Messages, Solver, check_solver, message_shapes
from latentsp.inference.status import Status, flag, is_concrete, worst
from latentsp.inference.tables import layout_of
from latentsp.pytree import pytree, static


@pytree
class Settings:
    """The checked options of one inference."""

    temperature: Array
    counting: CountingChoice
    solver: Solver
    first_order: bool = static(default=False)  # only the value's gradient will be asked for


@pytree
class Solution:
    """What a run leaves. `log_partition` turns it into a differentiable value."""

    value: Array
    converged: Array
    sweeps: Array
    messages: Messages
    # A `FixedPoint` on a loopy graph and the beliefs on a forest. A chain needs neither.
    detail: FixedPoint | Scores | None


def check_temperature(temperature: Any, name: str = "temperature") -> Array:
    if jnp.ndim(temperature):
        raise ValueError(f"{name} must be a scalar; got shape {jnp.shape(temperature)}")
    if is_concrete(temperature) and not 0 <= temperature < float("inf"):
        raise ValueError(f"{name} must be finite and not negative; got {temperature}")
    return jnp.asarray(temperature, float)


def check_settings(
    graph: Graph, temperature: Any, counting: CountingOption, solver: Solver
) -> Settings:
    return Settings(
        check_temperature(temperature), check_counting(graph, counting), check_solver(solver)
    )


def settings_status(graph: Graph, settings: Settings) -> Array:
    bad = ~((settings.temperature >= 0) & (settings.temperature < jnp.inf))
    bad |= (settings.solver.max_sweeps < 1) | ~(settings.solver.tolerance >= 0)
    if settings.counting.arrays:
        bad |= has_bad_counting(
            graph, counting_numbers(graph, settings.counting, jnp.result_type(float))
        )
    return flag(bad, Status.BAD_SETTING)


def solution_status(solution: Solution) -> Array:
    infeasible = flag(solution.value == -jnp.inf, Status.INFEASIBLE)
    return worst(flag(~solution.converged, Status.NOT_CONVERGED), infeasible)


def cold_messages(graph: Graph, counting: CountingChoice, dtype: Any) -> Messages:
    shapes = {} if counting.is_exact else message_shapes(graph)
    return Messages({layer: jnp.zeros(shape, dtype) for layer, shape in shapes.items()})


def _counting(graph: Graph, settings: Settings, dtype: Any) -> Counting:
    """At temperature 0 entropies play no part, and uniform numbers make the sweeps monotone."""
    numbers = counting_numbers(graph, settings.counting, dtype)
    return jax.tree.map(lambda c: jnp.where(settings.temperature > 0, c, 1), numbers)


def solve(graph: Graph, scores: Scores, settings: Settings, messages: Messages) -> Solution:
    """Run to convergence, or as far as the solver allows."""
    if settings.first_order:
        scores, settings, messages = lax.stop_gradient((scores, settings, messages))
    dtype = scores.unary.dtype
    temperature = settings.temperature.astype(dtype)
    if settings.counting.is_exact:
        if chain.applies(graph, scores):
            value, beliefs = chain.log_partition(graph, scores, temperature), None
        else:
            value, beliefs = forest.beliefs(graph, scores, temperature)
        return Solution(value, jnp.array(True), jnp.int32(1), Messages({}), beliefs)

    start = messages.arrays or cold_messages(graph, settings.counting, dtype).arrays
    start = {layer: lax.stop_gradient(x).astype(dtype) for layer, x in start.items()}
    is_cold = jnp.array([jnp.all(finite(x) == 0) for x in messages.arrays.values()], bool).all()
    counting = _counting(graph, settings, dtype)
    problem = Problem(scores, counting, temperature, settings.solver, start, is_cold)
    if settings.solver.unroll:
        point = derivatives.unrolled(graph, problem)
    else:
        point = (converge if settings.first_order else derivatives.implicit)(graph, problem)

    def at_zero(scores: Scores, point: FixedPoint) -> Array:
        return jnp.minimum(point.value, upper_bound(graph, scores, point.lam)[0])

    frozen_scores, frozen = lax.stop_gradient((scores, point))
    annealed = (temperature == 0) & (frozen.temperature > 0)
    value = lax.cond(any_in_batch(annealed), at_zero, lambda _, p: p.value, frozen_scores, frozen)
    value = jnp.where(annealed, value, frozen.value)
    return Solution(value, point.converged, point.sweeps, Messages(frozen.lam), point)


def _lagrangian(graph: Graph, point: FixedPoint, scores: Scores, settings: Settings) -> Array:
    """The terms that depend on θ, ε or c when λ and the nodes' beliefs are held fixed."""
    dtype = scores.unary.dtype
    counting = _counting(graph, settings, dtype)
    asked = settings.temperature.astype(dtype)
    temperature = lax.stop_gradient(point.temperature) + (asked - lax.stop_gradient(asked))
    total = scores.constant
    for name, factors in scores.factors.items():
        ring = LogDomain(temperature * counting.factors[name])
        values = factors.total(
            ring, incoming_messages(graph, name, point.lam), layout_of(graph, name)
        )
        total += jnp.where(graph.groups[name].outer, finite(values), 0).sum()
    for layer, b in point.beliefs.items():
        total += (b * finite(scores.nodes[layer])).sum()
        total += temperature * (counting.nodes[layer] * entropy(b)).sum()
    return total


def _expected_score(beliefs: Scores, scores: Scores) -> Array:
    products = jax.tree.map(lambda b, theta: (b * finite(theta)).sum(), beliefs, scores)
    return jax.tree.reduce(jnp.add, products)


def _tangent_plane(
    graph: Graph, solution: Solution, at: tuple, scores: Scores, settings: Settings
) -> Array:
    """A function of the scores and settings with the same first derivatives as A has at `at`."""
    if isinstance(solution.detail, FixedPoint):
        return _lagrangian(graph, solution.detail, scores, settings)
    assert solution.detail is not None
    t, dtype = at[1].temperature, solution.value.dtype
    total_entropy = finite(solution.value) - _expected_score(solution.detail, at[0])
    total_entropy = jnp.where(t > 0, total_entropy / jnp.where(t > 0, t, 1).astype(dtype), 0)
    return (
        _expected_score(solution.detail, scores)
        + settings.temperature.astype(dtype) * total_entropy
    )


@jax.custom_jvp
def _envelope(graph: Graph, solution: Solution, scores: Scores, settings: Settings) -> Array:
    return solution.value


@functools.partial(_envelope.defjvp, symbolic_zeros=True)
def _envelope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The value is stationary in the solution, so its derivative holds the solution fixed.

    The rule itself depends on the solution differentiably, so higher derivatives are right too.
    """
    graph, solution, *inputs = primals
    leaves, structure = jax.tree.flatten(inputs)
    directions = jax.tree.leaves(tangents[2:])
    moving = [
        i
        for i, d in enumerate(directions)
        if not isinstance(d, jax.custom_derivatives.SymbolicZero)
    ]

    def plane(*moved: Array) -> Array:
        replaced = dict(enumerate(leaves)) | dict(zip(moving, moved, strict=True))
        return _tangent_plane(
            graph, solution, tuple(inputs), *jax.tree.unflatten(structure, replaced.values())
        )

    _, slope = jax.jvp(plane, [leaves[i] for i in moving], [directions[i] for i in moving])
    return _envelope(*primals), slope


def log_partition(graph: Graph, scores: Scores, settings: Settings, solution: Solution) -> Array:
    """The solution's value, as a function of the scores whose gradient is the beliefs."""
    if solution.detail is None:
        return chain.log_partition(graph, scores, settings.temperature.astype(scores.unary.dtype))
    return _envelope(graph, solution, scores, settings)


@jax.custom_jvp
def _solved(graph: Graph, messages: Messages, scores: Scores, settings: Settings) -> Solution:
    return solve(graph, scores, settings, messages)


@functools.partial(_solved.defjvp, symbolic_zeros=True)
def _solved_jvp(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    """Solving inside the rule spares a first derivative from tracing the solution's own."""
    graph, messages, scores, settings = primals
    solution = solve(graph, scores, settings, messages)
    value, slope = _envelope_jvp((graph, solution, scores, settings), tangents)
    fixed = lax.stop_gradient(solution)
    zeros = jax.custom_derivatives.zero_from_primal(fixed, symbolic_zeros=True)
    return replace(fixed, value=value), replace(zeros, value=slope)


def evaluate(
    graph: Graph, scores: Scores, settings: Settings, messages: Messages
) -> tuple[Array, Solution]:
    """`solve` and `log_partition` together. Only the first result is differentiable."""
    if settings.counting.is_exact and chain.applies(graph, scores):
        solution = solve(graph, scores, settings, messages)
        value = log_partition(graph, scores, settings, solution)
    else:
        solution = _solved(graph, messages, scores, settings)
        value = solution.value
    return value, lax.stop_gradient(replace(solution, value=value))


def unary_beliefs(graph: Graph, scores: Scores, settings: Settings, solution: Solution) -> Array:
    """The variables' beliefs alone, which cost much less than the factors'."""
    if isinstance(solution.detail, FixedPoint):
        return solution.detail.beliefs[UNARY]
    if solution.detail is not None:
        return solution.detail.unary
    gradient = jax.grad(lambda u: log_partition(graph, scores.with_unary(u), settings, solution))
    return gradient(scores.unary)
