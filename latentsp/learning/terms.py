"""One example's term of Program 1: the free problem's value less the clamped problem's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.graphs.graph import UNARY, Axes, Graph
from latentsp.inference import engine
from latentsp.inference.counting import CountingOption, check_counting
from latentsp.inference.engine import Settings
from latentsp.inference.evidence import allowed_states
from latentsp.inference.infer import input_status
from latentsp.inference.potentials import Potentials, has_bad_scores
from latentsp.inference.scores import Scores, build_scores, labelling_score
from latentsp.inference.solver import Messages, Solver
from latentsp.inference.status import Status, flag, is_concrete, worst
from latentsp.inference.tempering import sharpen
from latentsp.learning.task_loss import TaskLoss, TaskLossOption, add_potentials, check_task_loss
from latentsp.pytree import pytree, static


@pytree
class Criterion:
    """The checked options of a loss."""

    free: Settings  # at the outputs' temperature
    clamped: Settings
    task_loss: TaskLoss | None
    clamped_loss: TaskLoss | None
    hidden_temperature: Array | None
    is_marginal: bool = static(default=False)  # the loss is on the marginals instead

    def extra_potentials(self, shapes: Mapping[str, Axes], labels: Array) -> tuple[dict, dict]:
        """ℓ and ℓᶜ."""
        free, clamped = (
            x.potentials(shapes, labels) if x else {} for x in (self.task_loss, self.clamped_loss)
        )
        return free, clamped

    def at_temperature(self, temperature: Array) -> "Criterion":
        if self.hidden_temperature is not None:
            temperature = jnp.minimum(temperature, self.hidden_temperature)
        free, clamped = (replace(s, temperature=temperature) for s in (self.free, self.clamped))
        return replace(self, free=free, clamped=clamped)


class Term(NamedTuple):
    value: Array
    messages: tuple[Messages, Messages]  # free and clamped
    status: Array


class _Half(NamedTuple):
    value: Array
    messages: Messages
    status: Array


def check_criterion(
    graph: Graph,
    temperature: Any,
    counting: CountingOption,
    task_loss: TaskLossOption,
    solver: Solver,
    clamped_counting: CountingOption = None,
    clamped_loss: TaskLossOption = None,
    hidden_temperature: Any = None,
) -> Criterion:
    clamped = free = engine.check_settings(graph, temperature, counting, solver)
    if clamped_counting is not None:
        clamped = replace(free, counting=check_counting(graph, clamped_counting))
    hidden = None
    if hidden_temperature is not None:
        hidden = engine.check_temperature(hidden_temperature, "hidden_temperature")
        if is_concrete(hidden_temperature, temperature) and hidden_temperature < temperature:
            raise ValueError(f"hidden_temperature must be at least the temperature, {temperature}")
    losses = check_task_loss(task_loss, "task_loss"), check_task_loss(clamped_loss, "clamped_loss")
    return Criterion(free, clamped, *losses, hidden)


def cold_messages(
    graph: Graph, criterion: Criterion, is_complete: bool, dtype: Any
) -> tuple[Messages, Messages]:
    free, clamped = (
        engine.cold_messages(graph, s.counting, dtype) for s in (criterion.free, criterion.clamped)
    )
    if criterion.is_marginal:  # its sweeps are part of the function that is differentiated
        return Messages({}), Messages({})
    return free, Messages({}) if is_complete else clamped


def _alike(*trees: Any) -> bool:
    return len({jax.tree.structure(tree) for tree in trees}) == 1


def _unlabelled(graph: Graph, labels: Array) -> Array:
    """(N,) whether a label allows every state. A variable with one state has nothing to hide."""
    return (allowed_states(graph, labels) == allowed_states(graph, None)).all(1)


def _run(graph: Graph, scores: Scores, settings: Settings, messages: Messages) -> _Half:
    value, solution = engine.evaluate(graph, scores, settings, messages)
    return _Half(value, solution.messages, engine.solution_status(solution))


def _run_both(graph: Graph, problems: list[tuple[Scores, Settings, Messages]]) -> list[_Half]:
    """Solve two problems that differ only in their unaries with one copy of the compiled loop.

    First derivatives only: the second ones come out of the map as NaN.
    """
    scores = problems[0][0]
    varying = [(own.unary, *rest) for own, *rest in problems]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *varying)
    results = lax.map(lambda p: _run(graph, scores.with_unary(p[0]), *p[1:]), stacked)
    return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(2)]


def _marginal_term(graph: Graph, scores: Scores, labels: Array, settings: Settings) -> Term:
    """-Σ log b_i(label_i), over the labelled variables."""
    solution = engine.solve(graph, scores, settings, Messages({}))
    beliefs = engine.unary_beliefs(graph, scores, settings, solution)
    mass = jnp.where(allowed_states(graph, labels), beliefs, 0).sum(1)
    mass = jnp.where(_unlabelled(graph, labels), 1, mass)
    # A fixed number of sweeps is what the user asked for, converged or not.
    converged = solution.converged | (settings.solver.unroll is not None)
    status = engine.solution_status(replace(solution, converged=converged))
    return Term(-jnp.log(mass).sum(), (Messages({}), Messages({})), status)


def term(
    graph: Graph,
    potentials: Potentials,
    extras: tuple[Potentials, Potentials],
    labels: Array,
    criterion: Criterion,
    messages: tuple[Messages, Messages],
    is_complete: bool = False,
) -> Term:
    """Steps 1 and 2 of Program 2: solve for d, sweep λ, and take the difference of the values.

    Its gradient is b − d. `is_complete` promises a single label for every variable.
    """
    both = [add_potentials(graph.shapes, potentials, extra) for extra in extras]
    free_scores, clamped_scores = build_scores(graph, both[0]), build_scores(graph, both[1], labels)
    status = worst(
        input_status(graph, both[0], labels, criterion.free),
        flag(has_bad_scores(graph, extras[1]), Status.BAD_SCORES),
        engine.settings_status(graph, criterion.clamped),
    )
    if criterion.is_marginal:
        result = _marginal_term(graph, free_scores, labels, criterion.free)
        return result._replace(status=worst(status, result.status))

    free_problem = free_scores, criterion.free, messages[0]
    clamped_problem = clamped_scores, criterion.clamped, messages[1]
    free = None
    if (hot := criterion.hidden_temperature) is not None:
        status = worst(status, flag(~(hot >= criterion.free.temperature), Status.BAD_SETTING))
        hidden = _unlabelled(graph, labels) & (graph.num_states > 1)
        settings = replace(criterion.free, temperature=hot)
        value, solution, _ = sharpen(
            graph, free_scores, settings, criterion.free.temperature, hidden, messages[0]
        )
        free = _Half(value, solution.messages, engine.solution_status(solution))
        clamped_problem = clamped_scores, replace(criterion.clamped, temperature=hot), messages[1]

    if is_complete:
        value = labelling_score(
            graph, clamped_scores, labels if labels.ndim == 1 else labels.argmax(1)
        )
        clamped = _Half(value, Messages({}), flag(value == -jnp.inf, Status.INFEASIBLE))
    elif (
        free is None
        and criterion.free.first_order
        and not graph.is_forest
        and {*extras[0], *extras[1]} <= {UNARY}
        and _alike(free_problem, clamped_problem)
    ):
        clamped, free = _run_both(graph, [clamped_problem, free_problem])
    else:
        clamped = _run(graph, *clamped_problem)
    free = free or _run(graph, *free_problem)

    value = jnp.where(clamped.value == -jnp.inf, jnp.inf, free.value - clamped.value)
    if not any(extras) and _alike(criterion.free.counting, criterion.clamped.counting):
        same_numbers = jax.tree.leaves(
            jax.tree.map(jnp.array_equal, criterion.free.counting, criterion.clamped.counting)
        )
        # With no label the two problems are one, even if they were swept a different number of
        # times.
        value = jnp.where(
            jnp.array([_unlabelled(graph, labels).all(), *same_numbers]).all(), 0, value
        )
    return Term(
        value, (free.messages, clamped.messages), worst(status, free.status, clamped.status)
    )
