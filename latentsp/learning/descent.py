"""The loop of Program 2: ask the stepper, evaluate, tell the stepper."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.inference.status import Status
from latentsp.learning.batches import Dataset
from latentsp.learning.objective import Evaluation, Objective, Store
from latentsp.learning.steppers import Request, Stepper, Verdict, full
from latentsp.pytree import select


class Progress(NamedTuple):
    search: Any
    store: Store  # the messages from which the current point was evaluated
    visits: Store  # and those that the evaluation left, so that a resumed run can repeat it
    step: Array  # of the last value; one less than the first step until there is one
    value: Array
    is_finished: Array
    status: Any


def begin(search: Any, store: Store, visits: Store, step: Array) -> Progress:
    status = full((), Status.OK, jnp.int32)
    return Progress(search, store, visits, step - 1, full((), 0), full((), False, bool), status)


def advanced(
    progress: Progress, search: Any, verdict: Verdict, store: Store, visits: Store
) -> Progress:
    step = progress.step + verdict.has_value
    value = jnp.where(verdict.has_value, verdict.value, progress.value)
    return Progress(search, store, visits, step, value, verdict.is_finished, verdict.status)


def _value_fn(evaluate: Callable[[Any], Evaluation]) -> Callable[[Any], Array]:
    """The objective as optax's line searches take it, with the evaluation's own gradient."""

    @jax.custom_jvp
    def value(params: Any) -> Array:
        return evaluate(params).value

    @value.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        result = evaluate(primals[0])
        slopes = jax.tree.map(
            lambda g, d: (g * d).sum().astype(float), result.gradient, tangents[0]
        )
        return result.value, jax.tree.reduce(jnp.add, slopes)

    return value


@functools.partial(jax.jit, static_argnames="capacity")
def run(
    stepper: Any,
    objective: Objective,
    data: Dataset,
    key: Array,
    progress: Progress,
    last_step: Array,
    capacity: int,
) -> tuple[Progress, Array]:
    """Go on until `last_step` has its value. Returns the new values, at most `capacity`."""
    first = progress.step + 1

    def one_evaluation(carry: tuple[Progress, Array]) -> tuple[Progress, Array]:
        progress, values = carry
        at_last_step = stepper.temperature, key, progress.step
        line = _value_fn(lambda w: objective.evaluate(data, progress.store, w, *at_last_step)[0])
        request = stepper.ask(progress.search, line)
        store = objective.remember(data, progress.store, progress.visits)
        evaluation, visits = objective.evaluate(
            data, store, request.params, request.temperature, key, progress.step + 1
        )
        search, verdict = stepper.tell(progress.search, request, evaluation)
        if verdict.keeps_messages is not True:
            store, visits = select(
                verdict.keeps_messages, (store, visits), (progress.store, progress.visits)
            )
        values = values.at[progress.step + 1 - first].set(verdict.value)
        return advanced(progress, search, verdict, store, visits), values

    def unfinished(carry: tuple[Progress, Array]) -> Array:
        return ~carry[0].is_finished & (carry[0].step < last_step)

    return lax.while_loop(unfinished, one_evaluation, (progress, jnp.zeros(capacity, float)))


_ask = jax.jit(lambda stepper, search: stepper.ask(search, None))
_tell = jax.jit(lambda stepper, *arguments: stepper.tell(*arguments))


def run_on_host(
    stepper: Stepper,
    evaluate: Callable[[Request, Progress], tuple[Evaluation, Store, Store] | None],
    progress: Progress,
    last_step: int,
) -> tuple[Progress, list[Array]]:
    """`run`, for data that the host must fetch or sum. `evaluate` gives None when the data ends."""
    values: list[Array] = []
    while not progress.is_finished and progress.step < last_step:
        request = _ask(stepper, progress.search)
        if (result := evaluate(request, progress)) is None:
            return progress._replace(is_finished=jnp.array(True)), values
        search, verdict = _tell(stepper, progress.search, request, result[0])
        messages = result[1:] if verdict.keeps_messages else (progress.store, progress.visits)
        progress = advanced(progress, search, verdict, *messages)
        values += [verdict.value] if verdict.has_value else []
    return progress, values
