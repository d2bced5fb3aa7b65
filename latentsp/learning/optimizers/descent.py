"""The step rule of the default L-BFGS, which takes only steps that lower the objective.

The rule runs the line search, cools the run (lowers its temperature in stages), and decides when it
has converged. Training blends inference with learning: an evaluation of the objective takes only a
few sweeps, from the last messages, so the messages can *lag* behind the weights. When they have
converged they are *settled*. There are three kinds of evaluation:

- A *trial* tries new weights, as part of a line search.
- A *repeat* stays at the current weights: at the start, after a failed line search, or at a lower
  temperature. A *check* is a repeat that lets the messages converge, once progress has ended.
- A *report* only finds the value at the user's temperature, while the run is above it.
"""

from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.algorithms.message_passing.cooling import COOLING, cooler
from latentsp.core.arrays import full
from latentsp.core.pytree import pytree, select, static
from latentsp.core.status import Status
from latentsp.learning.criteria.base import Effort
from latentsp.learning.optimizers.lbfgs import LbfgsState
from latentsp.learning.optimizers.line_search import LineSearch
from latentsp.learning.optimizers.preconditioner import Preconditioner
from latentsp.learning.optimizers.step_rules import EvaluationPlan, EvaluationSummary, StepDecision
from latentsp.learning.optimizers.stopping import (
    LEAST_TOLERANCE,
    WINDOW,
    Stages,
    is_stationary,
    objective_scale,
)

MAX_FAILURES = 3  # line searches that may fail in a row, before progress counts as ended
MAX_FRUITLESS_CHECKS = 2  # checks in a row that find no lower value, before the run has stalled
COOLED_SLACK = 10  # multiplies the tolerance of a run that cools, whose objective has near-kinks
LAGGING_SLACK = 5  # multiplies the tolerance once messages have lagged, which blurs the values
# Above the user's temperature the objective is only a stand-in, so a check may stop passing
# messages at this residual.
SMOOTHED_RESIDUAL = 0.03
# If a resumed run's first value differs from the saved one by more than this fraction, the data or
# the options have changed.
RESUME_TOLERANCE = 1e-4

# Typed scalars for the states' initial values, which must have the types that the loop gives back.
RUNNING = full((), Status.NOT_CONVERGED, np.int32)
FALSE = full((), 0, bool)
ZERO = full((), 0, np.int32)


class DescentHistory(NamedTuple):
    """A run up to its last accepted evaluation. Saved states hold these fields by name."""

    recent: Array  # (WINDOW + 1,) values since the last cooling or check, newest first; then inf
    temperature: Array  # of the current stage of cooling
    was_trial: Array  # the last accepted evaluation moved the weights
    was_check: Array  # the last accepted evaluation let the messages converge
    stage_value: Array  # the objective at the end of the previous stage of cooling
    checked_value: Array  # the objective at the last check
    failures: Array  # line searches that have failed in a row
    fruitless_checks: Array  # checks in a row that were no lower than the check before
    effort: Array  # a trial takes this many times the usual sweeps
    trust: Array  # multiplies L-BFGS's inverse curvature at its next update; 0 discards it
    has_lagged: Array  # at some accepted evaluation, the messages had not converged

    @classmethod
    def fresh(cls, temperature: Array) -> Self:
        no_value = full((), np.inf)
        return cls(
            recent=full(WINDOW + 1, np.inf),
            temperature=temperature,
            was_trial=FALSE,
            was_check=FALSE,
            stage_value=no_value,
            checked_value=no_value,
            failures=ZERO,
            fruitless_checks=ZERO,
            effort=full((), 1, np.int32),
            trust=full((), 0),
            has_lagged=FALSE,
        )


class DescentState(NamedTuple):
    """The run so far, and the evaluation that comes next."""

    record: DescentHistory
    rate: Array  # the fraction of the optimizer's update to try next; 0 stays at the same weights
    temperature: Array  # of the next evaluation
    is_check: Array  # the next evaluation lets the messages converge
    rejected_trials: Array  # in this line search; -1 before the first evaluation of a call
    report_is_due: Array  # first, the value at the user's temperature must be found
    status: Array


@pytree
class Descent:
    """Accepts a step of L-BFGS only if it lowers the objective.

    Messages that lag behind the weights can give a value too low for any trial to beat. When a line
    search fails, the weights therefore stay while the messages catch up, and later trials take
    twice the sweeps. The training loop calls `plan` before each evaluation, and `decide` after it.

    Attributes:
        temperature, tolerance: as the user gave them to `train`.
        first_temperature: where the run began; above `temperature` if the run cools.
        line_search, stages: the tests that accept a trial, and that end a stage of cooling.
        max_effort: the most by which the usual number of sweeps is multiplied.
        max_growth: lag also spoils the estimate of the curvature, so once messages have lagged, a
            step is at most this many times as long as the last.
    """

    temperature: Array
    tolerance: Array
    first_temperature: Array
    line_search: LineSearch = static(default=LineSearch())
    stages: Stages = static(default=Stages())
    max_effort: int = static(default=8)
    max_growth: float = static(default=4.0)

    may_reject: ClassVar[bool] = True  # so the loop must be able to go back to the old messages

    def init(self, history: DescentHistory) -> DescentState:
        """A call starts by evaluating the given weights as the saved run last did."""
        return DescentState(
            history,
            rate=full((), 0),
            temperature=history.temperature,
            is_check=history.was_check,
            rejected_trials=ZERO - 1,
            report_is_due=FALSE,
            status=RUNNING,
        )

    def is_cooling(self, state: DescentState) -> bool:
        """Whether the run is above every temperature at which its cooling could end."""
        # Cooling may end early only at or below the fraction `cold` of the first temperature.
        earliest_end = self.stages.cold * float(self.first_temperature)
        return float(state.record.temperature) > max(float(self.temperature), earliest_end)

    def plan(self, state: DescentState) -> EvaluationPlan:
        """The rate, the temperature and the amount of message passing of the next evaluation."""
        history, is_report = state.record, state.report_is_due
        # A report stays at the current weights, and drops to the user's temperature.
        rate = jnp.where(is_report, 0, state.rate)
        temperature = jnp.maximum(jnp.where(is_report, 0, state.temperature), self.temperature)

        # A call's first evaluation sweeps as the saved run's last did, so that it resumes exactly.
        is_first = state.rejected_trials < 0
        sweeps_as_trial = (rate > 0) | (is_first & history.was_trial)
        sweep_factor = jnp.where(sweeps_as_trial, history.effort, self.max_effort)
        is_check, is_smoothed = state.is_check & ~is_report, temperature > self.temperature
        residual = jnp.maximum(self.tolerance, jnp.where(is_smoothed, SMOOTHED_RESIDUAL, 0))
        run_cools = self.first_temperature > self.temperature
        effort = Effort(sweep_factor, is_check, jnp.where(is_check, residual, 0), run_cools)

        # L-BFGS learns the curvature from its last move only if that was a trial, since a repeat
        # changes the messages or the temperature, and with them the objective.
        lbfgs_arguments = {
            "is_comparable": history.was_trial,
            "inverse_curvature_scale": history.trust,
            "max_growth": jnp.where(history.has_lagged, self.max_growth, jnp.inf),
        }
        starts_line_search = (rate > 0) & (state.rejected_trials == 0)
        return EvaluationPlan(starts_line_search, rate, temperature, effort, lbfgs_arguments)

    def decide(
        self, state: DescentState, result: EvaluationSummary, optimizer_state: LbfgsState
    ) -> tuple[DescentState, StepDecision]:
        """Accept a usable repeat, or a trial that gains enough. A report is never accepted."""
        preconditioner, is_report = optimizer_state.metric, state.report_is_due
        is_trial, is_first = (state.rate > 0) & ~is_report, state.rejected_trials < 0
        is_usable = result.error == Status.OK.value
        # `promised` is the gain that the gradient predicted. Tolerances are relative to `scale`,
        # the objective's size, which is kept within a range that the preconditioner sets.
        old_value, promised = state.record.recent[0], -result.predicted_change
        gain, scale = old_value - result.value, objective_scale(old_value, preconditioner)
        gains_enough = self.line_search.accepts(gain, promised)
        is_accepted = is_usable & ~is_report & (~is_trial | gains_enough)

        # A rejected trial is followed by a shorter one, or by a repeat if the search gives up.
        noise = jnp.maximum(
            jnp.finfo(old_value.dtype).eps * abs(old_value), self.tolerance * scale / 2
        )
        trials = state.rejected_trials + 1
        gives_up = self.line_search.gives_up(trials, promised, noise, result.was_settled)
        rate = jnp.where(gives_up, 0, state.rate * self.line_search.shortening(gain, promised))
        if_rejected = select(is_trial, state._replace(rate=rate, rejected_trials=trials), state)
        if_rejected = if_rejected._replace(report_is_due=FALSE)

        least_gain = jnp.maximum(self.tolerance, LEAST_TOLERANCE) * scale  # a floor for rounding
        history = self._updated_history(state, result, least_gain)
        if_accepted = self._state_after_accepting(history, result, preconditioner, is_first)
        new = select(is_accepted, if_accepted, if_rejected)

        # An unusable trial is only rejected. Unusable current weights end the run.
        failed = ~is_usable & ~is_trial
        # When a report is due, the step's value is the report's, so the step ends only then.
        ends_step = (is_accepted & ~new.report_is_due) | is_report
        has_value = jnp.where(failed, is_first, ends_step)
        is_finished = failed | (has_value & (new.status != RUNNING))
        status = jnp.where(failed, result.error, new.status)
        return new, StepDecision(is_accepted, has_value, is_finished, status)

    def _updated_history(
        self, state: DescentState, result: EvaluationSummary, least_gain: Array
    ) -> DescentHistory:
        """The history if this evaluation is accepted. A check must gain `least_gain` to count."""
        old, value, is_check = state.record, result.value, state.is_check
        temperature, is_trial = jnp.maximum(state.temperature, self.temperature), state.rate > 0
        has_cooled = temperature < old.temperature
        search_failed = ~is_trial & (state.rejected_trials > 0)
        is_fruitless = value > old.checked_value - least_gain
        fruitless_checks = jnp.where(is_fruitless, old.fruitless_checks + 1, 0)

        # If progress ends although the messages had converged, L-BFGS's estimate of the curvature
        # is to blame, and is discarded. If they had not, it is kept until a second search fails.
        discards_curvature = (search_failed | is_check) & result.was_settled
        discards_curvature |= search_failed & (old.failures > 0)
        # A stage multiplies the temperature by COOLING. A colder objective is more curved, so the
        # inverse curvature shrinks too.
        curvature_scale = jnp.where(is_trial, 1, old.trust * jnp.where(has_cooled, COOLING**0.5, 1))
        # While the messages lag, a failed search doubles the sweeps of later trials. A drop in
        # temperature does too, since colder messages would fall further behind.
        needs_more_sweeps = (search_failed | has_cooled) & ~result.was_settled
        effort = jnp.where(needs_more_sweeps, 2 * old.effort, old.effort)
        # If the messages had converged and the curvature was already discarded (`trust` is 0),
        # another search would fail in the same way.
        is_hopeless = result.was_settled & (old.trust == 0)
        failures = jnp.where(is_hopeless, MAX_FAILURES, old.failures + 1)
        # Values from before a cooling or a check cannot be compared with those after it.
        earlier_values = jnp.where(has_cooled | is_check, jnp.inf, old.recent[:-1])
        new = DescentHistory(
            recent=jnp.append(value, earlier_values),
            temperature=temperature,
            was_trial=is_trial,
            was_check=is_check,
            stage_value=jnp.where(has_cooled, old.recent[0], old.stage_value),
            checked_value=jnp.where(is_check, value, old.checked_value),
            failures=jnp.where(search_failed, failures, 0),
            fruitless_checks=jnp.where(is_check, fruitless_checks, old.fruitless_checks),
            effort=jnp.minimum(effort, self.max_effort),
            trust=jnp.where(discards_curvature, 0, curvature_scale),
            has_lagged=old.has_lagged | ~result.is_settled,
        )

        # A call's first evaluation is no new step. It keeps the saved history, unless its value
        # differs from the saved one, which means that the data or the options have changed.
        is_same_objective = abs(value - old.recent[0]) <= RESUME_TOLERANCE * abs(value)
        resumed = select(is_same_objective, old, DescentHistory.fresh(temperature))
        resumed = resumed._replace(recent=jnp.append(value, resumed.recent[1:]))
        is_first = state.rejected_trials < 0
        return select(is_first, resumed, new)

    def _state_after_accepting(
        self,
        history: DescentHistory,
        result: EvaluationSummary,
        preconditioner: Preconditioner,
        is_first: Array,
    ) -> DescentState:
        """Take another step while the objective falls.

        Once it is flat, lower the temperature. At the last temperature, stop if the run has
        converged, and otherwise let the messages converge in a check. `is_first` says that the
        accepted evaluation was the first of this call.
        """
        value, scale = result.value, objective_scale(result.value, preconditioner)
        tolerance = jnp.maximum(self.tolerance, LEAST_TOLERANCE)
        lag_tolerance = tolerance * jnp.where(history.has_lagged, LAGGING_SLACK, 1)
        gains = history.recent - value  # entry k is the fall in the objective over the last k steps
        stage_change = abs(history.stage_value - value)
        # The current and the user's temperature, as fractions of the one where the run began.
        current = history.temperature / preconditioner.temperature
        target = self.temperature / preconditioner.temperature
        is_last_stage = self.stages.is_last(current, target, stage_change, lag_tolerance * scale)
        slack = jnp.where(target < 1, COOLED_SLACK, 1)
        # The last stage is flat once WINDOW steps gain little. Earlier ones have their own test.
        is_flat = (history.failures >= MAX_FAILURES) | jnp.where(
            is_last_stage,
            gains[WINDOW] <= slack * self.tolerance * scale,
            self.stages.has_ended(gains, stage_change, tolerance * scale),
        )

        # A colder objective can be more curved, so a larger gradient still promises little gain.
        gradient_tolerance = slack * lag_tolerance / jnp.minimum(current, 1)
        has_converged = (is_flat | history.was_check) & is_last_stage & result.is_settled
        # A cautious step down the gradient must also promise less than that tolerance.
        has_converged &= is_stationary(
            value, result.subgradient, preconditioner, gradient_tolerance
        )
        # A stalled run that is resumed tries again, since it may have been given more sweeps.
        has_stalled = history.was_check & (history.fruitless_checks >= MAX_FRUITLESS_CHECKS)
        status = jnp.where(has_stalled & ~is_first, np.int32(Status.STALLED), RUNNING)
        status = jnp.where(has_converged, np.int32(Status.OK), status)

        # The first and the last value of a call are given at the user's temperature.
        is_first_or_last = is_first | result.is_last_step | (status != RUNNING)
        lower = cooler(history.temperature, self.temperature)  # the next stage's temperature
        temperature = jnp.where(is_flat & ~is_last_stage, lower, history.temperature)
        return DescentState(
            history,
            rate=(~is_flat).astype(temperature.dtype),  # a full step, or none if flat
            temperature=temperature,
            is_check=is_flat & is_last_stage,
            rejected_trials=ZERO,
            report_is_due=is_first_or_last & (current > target),
            status=status,
        )
