"""The training loop, which serves every optimizer and every source of examples.

It is Program 2 in the supplement of Schwing, Hazan, Pollefeys and Urtasun (ICML 2012). Each example
has a *clamped* problem, which is inference with its labels fixed, and a *free* problem, without
them. The paper repeats three steps:

1. Solve each clamped problem, for the beliefs d about the hidden variables.
2. Update the messages λ of each free problem (Lemma 1), which gives its beliefs b.
3. Move the weights w against the gradient, which is b − d pulled back through the scores (Lemma 2),
   by a step size that lowers the objective.

The messages are kept, and need not converge before the weights move. This is called *blending*.
Here a `Source` holds the examples and does steps 1 and 2. A `Stepper` does step 3: it is an
optimizer, with a *step rule* that accepts or rejects its moves and ends the run.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from latentsp.core.arrays import full
from latentsp.core.axes import HostOrDevice
from latentsp.core.compiling import quick_jit
from latentsp.core.pytree import select
from latentsp.core.status import Status
from latentsp.learning.evaluation.objective import Evaluation, Request
from latentsp.learning.evaluation.sources import DataEnded, KeptMessages, Source
from latentsp.learning.optimizers.lbfgs import LBFGS
from latentsp.learning.optimizers.optax_states import ValueFunction
from latentsp.learning.optimizers.stepper import Stepper, StepperState, dot


class Progress(NamedTuple):
    """What the loop carries. Steps are numbered over all the calls that led to this run."""

    search: StepperState  # the current weights, and the states of the optimizer and its step rule
    messages: KeptMessages  # at the current weights
    first_step: Array  # the step at which this call began
    last_step: Array  # the step at which this call must end
    step: Array  # the latest step that has a value; `first_step - 1` until the start is evaluated
    value: Array  # the objective at that step
    is_finished: Array  # the run has converged, stalled, failed or run out of data
    status: HostOrDevice

    @classmethod
    def before(
        cls, step: Array, steps: int, state: StepperState, messages: KeptMessages
    ) -> "Progress":
        """The start of a call that is at `step`, and may take `steps` more."""
        is_finished, status = full((), False, bool), full((), Status.OK, jnp.int32)
        return cls(state, messages, step, step + steps, step - 1, full((), 0), is_finished, status)


MoveWeights = Callable[[Stepper, Source, Progress], tuple[StepperState, Request]]


def program2(
    step_3_move: MoveWeights, stepper: Stepper, source: Source, progress: Progress
) -> Progress:
    """One iteration of Program 2. `step_3_move` is `step_3_move_weights`, compiled or not.

    The objective at new weights is known only after steps 1 and 2 have run there, so an iteration
    begins and ends inside step 3. The first iteration makes no move, and thus starts with step 1.
    """
    state, request = step_3_move(stepper, source, progress)
    evaluation, messages = steps_1_and_2_update_beliefs(source, request, progress)
    progress = progress._replace(search=state)
    return step_3_accept_or_reject(stepper, progress, request, evaluation, messages)


def steps_1_and_2_update_beliefs(
    source: Source, request: Request, progress: Progress
) -> tuple[Evaluation, KeptMessages]:
    """At the requested weights, pass messages for the clamped beliefs d and the free beliefs b.

    The two steps are one call because neither needs the other's result, so one sweep can serve
    both problems. Returns the objective with its gradient from b − d, and the new messages.
    """
    return source.evaluate(request, progress.messages, progress.step + 1)


def step_3_move_weights(
    stepper: Stepper, source: Source, progress: Progress
) -> tuple[StepperState, Request]:
    """Have the optimizer move the weights against the last gradient, and request an evaluation."""
    return stepper.ask(progress.search, _data_term(stepper, source, progress))


@jax.jit
def step_3_accept_or_reject(
    stepper: Stepper,
    progress: Progress,
    request: Request,
    evaluation: Evaluation,
    messages: KeptMessages,
) -> Progress:
    """Keep the moved weights and their messages, if the step rule accepts their evaluation.

    The rule of the default L-BFGS accepts a move only if it lowered the objective, and otherwise
    has the next iteration try a shorter one. The other rules accept any finite objective.
    """
    is_last_step = progress.step + 1 >= progress.last_step
    state, value, decision = stepper.tell(progress.search, request, evaluation, is_last_step)
    if stepper.rule.may_reject:
        messages = select(decision.is_accepted, messages, progress.messages)
    # `has_value` says that this evaluation ended a step, which can take several of them.
    return progress._replace(
        search=state,
        messages=messages,
        step=progress.step + decision.has_value.astype(jnp.int32),
        value=jnp.where(decision.has_value, value, progress.value),
        is_finished=decision.is_finished,
        status=decision.status,
    )


def _data_term(stepper: Stepper, source: Source, progress: Progress) -> ValueFunction:
    """The objective without the regulariser, for optimizers that call it, such as line searches.

    It uses the last step's examples and messages. An evaluation already holds its gradient, so a
    custom derivative hands that to JAX, which could not trace through a source on the host.
    """

    def evaluate(params: optax.Params) -> Evaluation:
        with jax.disable_jit(False):  # compiled, even inside a line search that runs in Python
            request = Request(
                params, stepper.rule.temperature, effort=None, statistics=progress.search.statistics
            )
            return source.evaluate(request, progress.messages, progress.step)[0]

    @jax.custom_jvp
    def data_term(params: optax.Params) -> Array:
        return evaluate(params).value

    @data_term.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        evaluation = evaluate(primals[0])
        return evaluation.value, dot(evaluation.gradient, tangents[0])

    return data_term


def _is_unfinished(progress: Progress, goal: Array | int) -> Array:
    return ~progress.is_finished & (progress.step < goal)


@functools.partial(jax.jit, static_argnames="capacity")
def run(
    stepper: Stepper, source: Source, progress: Progress, goal: Array, capacity: int
) -> tuple[Progress, Array]:
    """Iterate in one compiled loop, until step `goal` has its value or the run has finished.

    Returns the new progress, and an array of length `capacity` that starts with the objective at
    each new step.
    """

    def iterate(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
        old, values = carry
        new = program2(step_3_move_weights, stepper, source, old)
        # If this iteration did not end a step, the next one overwrites the same entry.
        return new, values.at[old.step - progress.step].set(new.value)

    start = progress, jnp.zeros(capacity, float)
    return lax.while_loop(lambda carry: _is_unfinished(carry[0], goal), iterate, start)


# `quick_jit` compiles sooner, but can halve the speed of a neural network. Networks are usually
# trained by other optimizers, so only the default L-BFGS uses it.
_run_lbfgs = quick_jit("capacity", runs_long=True)(run)
_compiled_ask = jax.jit(lambda stepper, state: stepper.ask(state, None))  # None: no objective


def _move_without_objective(
    stepper: Stepper, source: Source, progress: Progress
) -> tuple[StepperState, Request]:
    """`step_3_move_weights`, compiled alone, for an optimizer that never calls the objective."""
    return _compiled_ask(stepper, progress.search)


def _calls_objective(stepper: Stepper, state: StepperState) -> bool:
    """Whether the optimizer evaluates the objective itself, found by tracing it with a dummy."""
    calls = []

    def dummy(params: optax.Params) -> Array:
        calls.append(params)
        return jnp.zeros((), float)

    jax.eval_shape(lambda state: stepper.propose(state, dummy), state)
    return bool(calls)


def make_advance(stepper: Stepper, source: Source, start: Progress, capacity: int) -> Callable:
    """A function of `(progress, goal)` that returns what `run` does, for any source of examples.

    If the host must fetch the data or sum it over processes, the loop cannot be compiled. The
    function then takes a single step, whatever the goal.
    """
    if source.is_traceable:
        compiled = _run_lbfgs if stepper.optimizer is LBFGS else run
        return lambda progress, goal: compiled(stepper, source, progress, goal, capacity)
    move_weights: MoveWeights = _move_without_objective
    if _calls_objective(stepper, start.search):
        # The optimizer's own loop must run in Python, so that each of its calls can fetch data.
        move_weights = jax.disable_jit()(step_3_move_weights)

    def one_step(progress: Progress, _: Array) -> tuple[Progress, list[Array]]:
        goal = int(progress.step) + 1
        try:
            while _is_unfinished(progress, goal):
                progress = program2(move_weights, stepper, source, progress)
        except DataEnded:
            return progress._replace(is_finished=full((), True, bool)), []
        return progress, [progress.value]

    return one_step
