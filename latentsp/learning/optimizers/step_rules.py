"""Step rules, which choose the point to evaluate next, accept or reject it, and end training.

The optimizer only proposes an update of the weights. An *evaluation* then passes messages at one
point and gives the objective and its gradient there. A *step* ends when new weights are accepted,
or when a line search gives up, so it can take several evaluations.

There are three rules: `Descent` for the default L-BFGS, `ByWindows` for any optimizer on a noisy
objective, and `EveryStep` for the user's optimizer on the whole data set.
"""

from typing import Any, ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
import optax
from jax import Array

from latentsp.core.arrays import full
from latentsp.core.pytree import pytree
from latentsp.core.status import Status
from latentsp.learning.criteria.base import Effort
from latentsp.learning.optimizers.regulariser import Subgradient

RuleState = Any  # a named tuple of arrays, of a class that each rule defines
RuleHistory = Any  # the field `record` of a `RuleState`: the part that a `TrainState` saves


class EvaluationPlan(NamedTuple):
    """What to evaluate next: the current weights plus `rate` times the optimizer's update."""

    needs_update: Array  # the optimizer must propose a new update; otherwise its last one is reused
    rate: Array
    temperature: Array
    effort: Effort | None  # how far to pass messages; None leaves that to the solver's settings
    optimizer_arguments: dict[str, Array]  # extra keywords for the default L-BFGS's `update`


class Iterate(NamedTuple):
    """Weights, with the objective and its gradient there."""

    params: optax.Params
    value: Array
    gradient: optax.Updates  # with an L1 term, the subgradient of least norm


class EvaluationSummary(NamedTuple):
    """What a rule is told about an evaluation. Values and gradients include the regulariser."""

    value: Array  # the objective at the evaluated weights
    error: Array  # the `Status` that makes the evaluation unusable, or OK
    is_settled: Array  # the messages have converged at the evaluated weights
    was_settled: Array  # the messages had converged at `origin`
    predicted_change: Array  # in the objective, to first order, by the gradient at `origin`
    subgradient: Subgradient  # at the evaluated weights; the gradient, if there is no L1 term
    is_last_step: Array  # a step that ends now is the last that the caller allows
    origin: Iterate  # the current weights, from which the step was taken


class StepDecision(NamedTuple):
    """What a rule makes of an evaluation."""

    is_accepted: Array  # the evaluated weights and their messages become the current ones
    has_value: Array  # the value goes into `Fit.objective`: it is the first, or it ends a step
    is_finished: Array  # training must stop
    status: Array


class StepRule(Protocol):
    """The training loop calls `plan` before each evaluation, and `decide` after it."""

    may_reject: ClassVar[bool]  # whether training can go on after a rejected evaluation

    @property
    def temperature(self) -> Array:
        """The temperature that the user asked for."""

    def init(self, history: RuleHistory) -> RuleState:
        """The state at the start of a call of `train`, from a fresh or a saved history."""

    def is_cooling(self, state: RuleState) -> bool:
        """Whether training is still well above the user's temperature. Not for use under `jit`."""

    def plan(self, state: RuleState) -> EvaluationPlan: ...

    def decide(
        self, state: RuleState, result: EvaluationSummary, optimizer_state: Any
    ) -> tuple[RuleState, StepDecision]: ...


def accept_unless_failed(result: EvaluationSummary, has_begun: Array) -> StepDecision:
    """Accept a usable evaluation, and end training at an unusable one.

    `has_begun` is False for the evaluation of the starting point, whose value is always reported.
    """
    failed = result.error != Status.OK.value
    # Scores that were finite at the start and no longer are show divergence, and not bad input.
    has_diverged = has_begun & (result.error == Status.BAD_SCORES.value)
    status = jnp.where(has_diverged, Status.NOT_FINITE.value, result.error)
    status = jnp.where(failed, status, Status.NOT_CONVERGED.value)
    return StepDecision(
        is_accepted=~failed, has_value=~(failed & has_begun), is_finished=failed, status=status
    )


class EveryStepState(NamedTuple):
    record: tuple  # empty, since this rule has no history to save
    has_begun: Array  # the starting point has been evaluated


@pytree
class EveryStep:
    """The `StepRule` that takes every step with a finite objective, as long as the caller asks."""

    temperature: Array

    may_reject: ClassVar[bool] = False

    def init(self, history: tuple) -> EveryStepState:
        return EveryStepState(history, has_begun=full((), False, bool))

    def is_cooling(self, state: EveryStepState) -> bool:
        return False

    def plan(self, state: EveryStepState) -> EvaluationPlan:
        # The update is zero until the optimizer is first asked, so the start is evaluated first.
        return EvaluationPlan(
            needs_update=state.has_begun,
            rate=full((), 1),
            temperature=self.temperature,
            effort=None,
            optimizer_arguments={},
        )

    def decide(
        self, state: EveryStepState, result: EvaluationSummary, optimizer_state: optax.OptState
    ) -> tuple[EveryStepState, StepDecision]:
        decision = accept_unless_failed(result, state.has_begun)
        return state._replace(has_begun=jnp.array(True)), decision
