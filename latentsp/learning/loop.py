"""The loop of Program 2: ask the stepper, evaluate, tell the stepper."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.core.arrays import full
from latentsp.core.compiling import quick_jit
from latentsp.core.pytree import select
from latentsp.core.status import Status
from latentsp.learning.objective import Evaluation, Store
from latentsp.learning.steppers import Request, Stepper, Verdict


class Progress(NamedTuple):
    search: Any
    store: Store  # the messages from which the current point was evaluated
    visits: Store  # and those that the evaluation left, so that a resumed run can repeat it
    first_step: Array
    step: Array  # of the last value; one less than the first step until there is one
    value: Array
    is_finished: Array
    status: Any

    @classmethod
    def before(cls, step: Array, search: Any) -> "Progress":
        status = full((), Status.OK, jnp.int32)
        return cls(search, (), (), step, step - 1, full((), 0), full((), False, bool), status)


class DataEnded(Exception):
    """A stream has no more examples."""


class Source(Protocol):
    """Where the examples come from."""

    def evaluate(self, request: Request, progress: Progress) -> tuple[Evaluation, Store, Store]:
        """The objective at the request, the messages that it started from, and those it left."""

    def along_a_line(self, stepper: Stepper, progress: Progress) -> Callable | None:
        """The objective as optax's line searches take it, if they can call this source."""


_ask = jax.jit(lambda stepper, search: stepper.ask(search, None))


@jax.jit
def _tell(
    stepper: Stepper, progress: Progress, request: Request, result: tuple
) -> tuple[Progress, Verdict]:
    evaluation, *messages = result
    search, verdict = stepper.tell(progress.search, request, evaluation)
    if verdict.keeps_messages is not True:
        messages = select(verdict.keeps_messages, messages, [progress.store, progress.visits])
    step = progress.step + verdict.has_value.astype(jnp.int32)
    value = jnp.where(verdict.has_value, verdict.value, progress.value)
    ending = verdict.is_finished, verdict.status
    return Progress(
        search, messages[0], messages[1], progress.first_step, step, value, *ending
    ), verdict


def one_evaluation(
    stepper: Stepper, source: Source, progress: Progress
) -> tuple[Progress, Verdict]:
    line = source.along_a_line(stepper, progress)
    request = stepper.ask(progress.search, line) if line else _ask(stepper, progress.search)
    return _tell(stepper, progress, request, source.evaluate(request, progress))


def _is_unfinished(progress: Progress, last_step: Any) -> Array:
    return ~progress.is_finished & (progress.step < last_step)


@quick_jit("capacity")
def run(
    stepper: Stepper, source: Source, progress: Progress, last_step: Array, capacity: int
) -> tuple[Progress, Array]:
    """Go on until `last_step` has its value. Returns the new values, at most `capacity`."""

    def turn(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
        new, verdict = one_evaluation(stepper, source, carry[0])
        return new, carry[1].at[carry[0].step - progress.step].set(verdict.value)

    start = progress, jnp.zeros(capacity, float)
    return lax.while_loop(lambda carry: _is_unfinished(carry[0], last_step), turn, start)


def step_on_host(
    stepper: Stepper, source: Source, progress: Progress
) -> tuple[Progress, list[Array]]:
    """`run` for one step, with data that the host must fetch or sum."""
    goal = int(progress.step) + 1
    try:
        while _is_unfinished(progress, goal):
            progress, _ = one_evaluation(stepper, source, progress)
    except DataEnded:
        return progress._replace(is_finished=full((), True, bool)), []
    return progress, [progress.value]
