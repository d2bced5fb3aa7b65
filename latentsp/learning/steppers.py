"""Step 3 of Program 2, as a dialogue: a stepper asks for an evaluation, and is told the result.

The same stepper then serves a jitted loop and a loop on the host. This module has the protocol and
the stepper for optax.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from latentsp.core.arrays import full
from latentsp.core.pytree import pytree, select, static
from latentsp.core.status import Status, flag
from latentsp.learning.objective import Evaluation
from latentsp.learning.penalty import Penalty


class Request(NamedTuple):
    params: Any
    temperature: Array
    is_next_step: Array  # False while the starting point is being evaluated
    scratch: Any = None  # handed back to `tell`


class Verdict(NamedTuple):
    keeps_messages: Array | bool
    has_value: Array  # a step has ended, or the starting point is evaluated
    value: Array  # of Program 1
    is_finished: Array
    status: Array


class Stepper(Protocol):
    """Its *memory* is what a saved state keeps, such as Adam's moments. Its *search* holds `params`
    and `memory`, and what an evaluation gives again on resuming, such as the gradient.
    """

    @property
    def penalty(self) -> Penalty: ...
    @property
    def temperature(self) -> Array: ...
    def new_memory(self, params: Any) -> Any: ...
    def begin(self, params: Any, memory: Any) -> Any: ...
    def ask(self, search: Any, value_fn: Callable | None) -> Request: ...
    def tell(
        self, search: Any, request: Request, evaluation: Evaluation
    ) -> tuple[Any, Verdict]: ...


def failure(value: Array, gradient_size: Array, status: Array) -> Array:
    """The status that makes an evaluation unusable, or OK."""
    not_finite = flag(~jnp.isfinite(value + gradient_size), Status.NOT_FINITE)
    return jnp.where(status >= Status.INFEASIBLE.value, status, not_finite)


class OptaxSearch(NamedTuple):
    params: Any
    memory: Any
    value: Array
    gradient: Any
    has_begun: Array


@pytree
class OptaxStepper:
    penalty: Penalty
    temperature: Array
    optimizer: optax.GradientTransformation = static()

    def new_memory(self, params: Any) -> Any:
        return jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(x)), self.optimizer.init(params)
        )

    def begin(self, params: Any, memory: Any) -> OptaxSearch:
        gradient = jax.tree.map(lambda w: full(w.shape, 0, w.dtype), params)
        return OptaxSearch(params, memory, full((), 0), gradient, full((), False, bool))

    def ask(self, search: OptaxSearch, value_fn: Callable | None) -> Request:
        def advance() -> tuple[Any, Any]:
            extras = {"value": search.value, "grad": search.gradient}
            if value_fn is not None:  # for optimizers that search along a line
                extras["value_fn"] = lambda w: value_fn(w) + self.penalty.value(w)
            optimizer = optax.with_extra_args_support(self.optimizer)
            with jax.numpy_dtype_promotion("standard"):  # optax's own code needs it
                updates, memory = optimizer.update(
                    search.gradient, search.memory, search.params, **extras
                )
            moved = self.penalty.project(
                search.params, search.gradient, optax.apply_updates(search.params, updates)
            )
            return moved, jax.tree.map(
                lambda new, old: jnp.asarray(new, old.dtype), memory, search.memory
            )

        params, memory = jax.lax.cond(
            search.has_begun, advance, lambda: (search.params, search.memory)
        )
        return Request(params, self.temperature, search.has_begun, memory)

    def tell(
        self, search: OptaxSearch, request: Request, evaluation: Evaluation
    ) -> tuple[OptaxSearch, Verdict]:
        params, penalty = request.params, self.penalty
        value = evaluation.value + penalty.value(params)
        gradient = penalty.steepest(
            params, penalty.add_smooth_gradient(params, evaluation.gradient)
        )
        problem = failure(
            value, optax.tree.norm(gradient, 1).astype(value.dtype), evaluation.status
        )
        failed = problem != Status.OK.value
        # Scores that were sound at the start and are no longer have diverged.
        problem = jnp.where(
            failed & search.has_begun & (problem == Status.BAD_SCORES.value),
            Status.NOT_FINITE.value,
            problem,
        )
        moved = OptaxSearch(params, request.scratch, value, gradient, jnp.array(True))
        has_value, status = ~(failed & search.has_begun), problem.astype(jnp.int32)
        return select(failed, search, moved), Verdict(True, has_value, value, failed, status)
