"""The default criterion: one example's term of Program 1 of Schwing et al. (2012).

    A(θ + ℓ; ε, c) − A(θ + ℓᶜ, clamped to the labels; ε, ĉ)

A(θ; ε, c) approximates ε ln Σ exp(θ / ε) with counting numbers c; ℓ and ℓᶜ are task losses. The
first term is the *free problem*, over all labellings. The second is the *clamped problem*, over
those that agree with the labels. Program 2 and Lemma 2, in the paper's supplement, are here:

    step 1   the clamped problem's beliefs d    `solve_for_d`
    step 2   the free problem's beliefs b       `sweep_for_b`
    step 3   needs the gradient b − d           `loss_with_gradient_b_minus_d`
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from latentsp.algorithms.base import Algorithm, Problem, Solution
from latentsp.algorithms.settings import Settings, check_non_negative, check_settings
from latentsp.algorithms.solver import Solver
from latentsp.algorithms.two_temperatures import hidden_nodes, solve_with_two_temperatures
from latentsp.core.arrays import is_concrete, resize
from latentsp.core.axes import Axes, HostOrDevice, PerState, Scalar
from latentsp.core.pytree import pytree
from latentsp.core.status import Status, flag, worst
from latentsp.graphs.graph import UNARY, Graph
from latentsp.learning.criteria.base import (
    Criterion,
    Effort,
    Example,
    ExampleLoss,
    Labels,
    MessagePair,
)
from latentsp.learning.criteria.task_loss import TaskLoss, TaskLossArgument, check_task_loss
from latentsp.model.counting import CountingArgument, default_counting
from latentsp.model.evidence import as_label, says_nothing, unlabelled
from latentsp.model.messages import (
    Messages,
    pack_multipliers,
    unpack_messages,
    with_multipliers,
    zero_messages,
)
from latentsp.model.model import Model
from latentsp.model.potentials import Checked, add_potentials, has_bad_scores, with_low_arity_tables

# A check of convergence may take this many times the sweeps of an ordinary step. More would let
# slower messages converge, and would waste more time on those that never do.
CHECK_FACTOR = 50


def solve_for_d(algorithm: Algorithm, clamped: Problem) -> Solution:
    """Step 1 of Program 2: solve the clamped problem. Its value's gradient in θ is d."""
    return algorithm.evaluate(algorithm.prepare(clamped))


def sweep_for_b(algorithm: Algorithm, free: Problem) -> Solution:
    """Step 2 of Program 2: update the free problem's messages λ. Its value's gradient in θ is b.

    The problem's solver sets the number of sweeps, which in the paper is one. `prepare` shifts the
    scores for precision, and `evaluate` solves so that the value can be differentiated.
    """
    return algorithm.evaluate(algorithm.prepare(free))


def loss_with_gradient_b_minus_d(free: Solution, clamped: Solution) -> Scalar:
    """The free value less the clamped one; +inf if the scores forbid the labels.

    The gradient of each value in θ is its problem's beliefs; message passing supplies that by a
    custom derivative, with the messages held fixed. So this difference has the gradient b − d, and
    `jax.grad` pulls that back through the model θ(w, x) to Lemma 2's gradient in the weights w.
    """
    return jnp.where(clamped.value == -jnp.inf, jnp.inf, free.minus(clamped))


def clamped_value_and_d(settings: Settings, example: Example) -> tuple[Scalar, PerState]:
    """Solve the clamped problem alone, for its value and the variables' beliefs d as (N, K)."""
    graph, (_, clamped_loss), (_, messages) = example.graph, example.extras, example.messages
    scores = add_potentials(graph.shapes, example.potentials, clamped_loss)
    algorithm, problem = settings.pose(graph, scores, example.labels, messages)
    problem = algorithm.prepare(problem)
    solution = algorithm.solve(problem)
    d = algorithm.beliefs(problem.model, solution).nodes
    return solution.value, resize(d, graph.shapes[UNARY])


def at_the_labels(model: Model, labels: Array) -> Solution:
    """The clamped problem when every variable has one label: the labels' score, with d one-hot."""
    is_mask = labels.ndim != 1
    states = lax.argmax(labels.astype(jnp.int8), 1, jnp.int32) if is_mask else labels
    return Solution.of_labelling(model, resize(states, [len(model.nodes)]))


def differ_only_in_unaries(example: Example) -> bool:
    """Whether ℓ and ℓᶜ leave the factors alone, so that both problems have the same ones."""
    task_loss, clamped_loss = example.extras  # dicts of potentials by name; empty if there is none
    return {*task_loss, *clamped_loss} <= {UNARY}


def initial_multipliers(graph: Graph, labels: Labels, dtype: DTypeLike) -> HostOrDevice | None:
    """Zero Lagrange multipliers if the labels bound the states' frequencies; otherwise None."""
    has_bounds = as_label(labels)._bounds() is not None
    return pack_multipliers(graph, Messages({}), dtype) if has_bounds else None


@pytree
class Program1(Criterion):
    """A(θ + ℓ; ε, c) − A(θ + ℓᶜ, clamped to the labels; ε, ĉ), whose gradient in θ is b − d.

    The public methods are the hooks of `Criterion`, through which training uses a loss.
    """

    free: Settings  # ε, c and the solver of the free problem
    clamped: Settings  # ε, ĉ and the solver of the clamped problem
    task_loss: TaskLoss | None  # ℓ
    clamped_loss: TaskLoss | None  # ℓᶜ
    hidden_temperature: Scalar | None  # replaces ε for the variables that have no label

    def term(self, example: Example, is_complete: bool = False) -> ExampleLoss:
        """One example's loss and new messages. `is_complete`: every variable has a single label."""
        free, clamped = self._solve(example, is_complete)
        value = loss_with_gradient_b_minus_d(free, clamped)
        if not any(example.extras):
            # With no label and no task loss the two problems are the same, so the loss is 0 even
            # if they were given different numbers of sweeps.
            has_no_label = says_nothing(example.graph, example.labels)
            are_same = has_no_label & self.free.counting.equals(self.clamped.counting)
            value = jnp.where(are_same, 0, value)
        # Keep the messages, with any Lagrange multipliers, as the next warm start.
        free_messages, clamped_messages = (
            with_multipliers(unpack_messages(example.graph, solved.messages), solved.multipliers)
            for solved in lax.stop_gradient((free, clamped))
        )
        status = worst(self._input_status(example), free.status, clamped.status)
        return ExampleLoss(value, (free_messages, clamped_messages), status)

    def _solve(self, example: Example, is_complete: bool) -> tuple[Solution, Solution]:
        """Steps 1 and 2 of Program 2. Returns the free solution (b) and the clamped one (d)."""
        graph, labels = example.graph, example.labels
        (free_algorithm, free), (clamped_algorithm, clamped) = self._pose(example, is_complete)
        has_one_temperature = self.hidden_temperature is None
        are_alike = free_algorithm == clamped_algorithm and differ_only_in_unaries(example)
        if has_one_temperature and are_alike and not is_complete:
            # The same two steps as below, with one copy of the algorithm in the compiled program.
            with_d, with_b = free_algorithm.evaluate_together([clamped, free])
            return with_b, with_d

        if is_complete:
            with_d = at_the_labels(clamped.model, labels)
        else:
            with_d = solve_for_d(clamped_algorithm, clamped)
        if has_one_temperature:
            return sweep_for_b(free_algorithm, free), with_d
        # The free problem was posed at the hidden variables' temperature. It is now solved with the
        # labelled variables at the lower temperature ε.
        hidden = hidden_nodes(graph, unlabelled(graph, labels) & (graph.num_states > 1))
        free = free_algorithm.prepare(free)
        with_b, _ = solve_with_two_temperatures(free_algorithm, free, self.free.temperature, hidden)
        return with_b, with_d

    def _pose(
        self, example: Example, is_complete: bool
    ) -> tuple[tuple[Algorithm, Problem], tuple[Algorithm, Problem]]:
        """The free problem on θ + ℓ and the clamped one on θ + ℓᶜ, each after its algorithm."""
        graph, free, clamped = example.graph, self.free, self.clamped
        free_scores, clamped_scores = (
            add_potentials(graph.shapes, example.potentials, loss) for loss in example.extras
        )
        if self.hidden_temperature is not None:
            free = replace(free, temperature=self.hidden_temperature)
            clamped = replace(clamped, temperature=self.hidden_temperature)
            # Solving at two temperatures adds to the factors' scores, which needs full tables.
            free_scores = with_low_arity_tables(graph, free_scores)
        free_messages, clamped_messages = example.messages
        evidence = None if is_complete else example.labels  # complete labels are scored directly
        return (
            free.pose(graph, free_scores, None, free_messages),
            clamped.pose(graph, clamped_scores, evidence, clamped_messages),
        )

    def _input_status(self, example: Example) -> Scalar:
        """The status of bad scores, labels or settings, which cannot raise when they are traced."""
        graph, (task_loss, clamped_loss) = example.graph, example.extras
        hidden = self.hidden_temperature
        return worst(
            self.free.status(graph, example.potentials, example.labels),
            self.clamped.status(graph, clamped_loss, None),
            flag(has_bad_scores(graph, task_loss), Status.BAD_SCORES),
            flag(hidden is not None and ~(hidden >= self.free.temperature), Status.BAD_SETTING),
        )

    def clamped_problem(self, example: Example) -> tuple[Scalar, PerState]:
        """Training calls this to meet bounds on the states' frequencies over a whole data set."""
        return clamped_value_and_d(self.clamped, example)

    @property
    def is_exact(self) -> bool:
        """Whether the free problem is solved exactly, by an algorithm that keeps no messages."""
        return not self.free.algorithm.keeps_messages

    def extra_potentials(self, shapes: Mapping[str, Axes], labels: Labels) -> tuple[Checked, ...]:
        """The task losses ℓ and ℓᶜ, measured against the states that the labels favour most."""
        return tuple(
            loss.potentials(shapes, as_label(labels)._likeliest()) if loss else {}
            for loss in (self.task_loss, self.clamped_loss)
        )

    def without_extras(self) -> Self:
        """Once ℓ and ℓᶜ are computed, dropping their functions saves `term` from recompiling."""
        return replace(self, task_loss=None, clamped_loss=None)

    def initial_messages(
        self, graph: Graph, labels: Labels, is_complete: bool, dtype: DTypeLike
    ) -> MessagePair:
        """A problem that is solved exactly, or by scoring complete labels, has no messages."""
        zeros, empty = zero_messages(graph, dtype), Messages({})
        free = zeros if self.free.algorithm.keeps_messages else empty
        clamped = zeros if self.clamped.algorithm.keeps_messages and not is_complete else empty
        return free, with_multipliers(clamped, initial_multipliers(graph, labels, dtype))

    def needs_labels(self) -> HostOrDevice:
        """With no label the two problems cancel, unless c ≠ ĉ or a user's function adds scores."""
        losses = self.task_loss, self.clamped_loss
        has_function = any(loss and callable(loss.rule) for loss in losses)
        return self.free.counting.equals(self.clamped.counting) & (not has_function)

    def with_effort(self, effort: Effort) -> Self:
        """With the sweeps and the tolerance that the optimizer asks of one evaluation."""

        def adjusted(settings: Settings) -> Settings:
            solver = settings.solver
            # A run that cools gets too cold for either problem to converge, so both get the free
            # one's sweeps. `sweep_limit` raises those only in a check of convergence.
            sweeps = jnp.where(effort.is_cooled, self.free.solver.max_sweeps, solver.max_sweeps)
            tolerance = jnp.maximum(solver.tolerance, effort.residual)
            solver = Solver(effort.sweep_limit(sweeps, CHECK_FACTOR), tolerance, solver.unroll)
            return replace(settings, solver=solver)

        return replace(self, free=adjusted(self.free), clamped=adjusted(self.clamped))

    def at_temperature(self, temperature: Scalar) -> Self:
        """The same criterion with another ε, so that training can cool."""
        if self.hidden_temperature is not None:  # cooling may start above it, which ε must not be
            temperature = jnp.minimum(temperature, self.hidden_temperature)
        return replace(
            self,
            free=replace(self.free, temperature=temperature),
            clamped=replace(self.clamped, temperature=temperature),
        )


def check_program(
    graph: Graph,
    temperature: ArrayLike,
    counting: CountingArgument,
    task_loss: TaskLossArgument,
    solver: Solver,
    clamped_counting: CountingArgument = None,
    clamped_loss: TaskLossArgument = None,
    hidden_temperature: ArrayLike | None = None,
) -> Program1:
    """Check the options that `latentsp.loss` documents, and build the criterion from them."""
    if counting is None and clamped_counting is not None:
        # With None the free problem might be solved exactly while the clamped one passes messages.
        counting = default_counting(graph)
    clamped = free = check_settings(graph, temperature, counting, solver)
    if clamped_counting is not None:
        clamped = check_settings(graph, temperature, clamped_counting, solver)
    hidden = None
    if hidden_temperature is not None:
        hidden = check_non_negative(hidden_temperature, "hidden_temperature")
        if is_concrete(hidden, free.temperature) and hidden < free.temperature:
            raise ValueError(f"hidden_temperature must be at least the temperature, {temperature}")
    losses = check_task_loss(task_loss, "task_loss"), check_task_loss(clamped_loss, "clamped_loss")
    return Program1(free, clamped, *losses, hidden)
