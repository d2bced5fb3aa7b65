"""The default optimizer's guard: take only steps that lower the objective, cool, and stop on evidence.

With a task loss and a low temperature the objective is full of near-kinks and poor local minima, so
it is minimised in *stages*, from a temperature as high as the task loss, halved each time. Kept
messages lag behind the weights, so a value is trusted only so far: if no step lowers it, the weights
stay and the messages get more sweeps.
"""

import enum
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.core.arrays import full
from latentsp.core.pytree import pytree, select
from latentsp.core.status import Status
from latentsp.learning.criteria import Effort
from latentsp.learning.guards import Finding, Order, Verdict
from latentsp.learning.lbfgs import LbfgsState, flat
from latentsp.learning.metric import Metric
from latentsp.learning.penalty import Slopes

WINDOW, STAGE_WINDOW = 10, 3  # steps over which progress is judged, at the end and before it
MAX_TRIES, MAX_TRIES_UNSETTLED = 20, 4  # in one line search
MAX_RESTS, MAX_FRUITLESS_CHECKS = 3, 2  # in a row
CHECK_EFFORT = 50  # times the sweeps of a step
COOLING = 0.5
COLD, COLDEST = 2**-6, 2**-16  # shares of the first temperature: cooling may end, and must
LEAST_TOLERANCE = 1e-5  # for evidence that rounding and the messages' own tolerance blur


class Phase(enum.IntEnum):
    """What an evaluation is for. All but a trial are at the current weights."""

    START = 0  # repeat the last evaluation of the run that is resumed
    TRIAL = 1
    REST = 2  # sweep again, since no trial lowered the objective
    COOL = 3  # begin the next stage
    CHECK = 4  # let the messages converge, since progress has ended without evidence
    REPORT = 5  # only to show the value at the caller's temperature


class Record(NamedTuple):
    recent: Array  # (WINDOW + 1,) values at this temperature, newest first
    temperature: Array
    stage_value: Array  # at the end of the last stage
    checked_value: Array  # at the last check
    rests: Array
    fruitless_checks: Array
    phase: Array  # of the evaluation that gave the newest value
    trust: Array  # in the optimizer's curvature, for its next update

    @classmethod
    def at(cls, temperature: Array) -> "Record":
        never, zero = full((), np.inf), full((), 0, np.int32)
        return cls(
            full(WINDOW + 1, np.inf), temperature, never, never, zero, zero, zero, full((), 1)
        )


class Watch(NamedTuple):
    record: Record
    phase: Array
    rate: Array
    tries: Array
    then: Array  # the phase that follows a report
    ending: Array  # and the status, which is NOT_CONVERGED until the run has ended


def magnitude(value: Array, metric: Metric) -> Array:
    """What tolerances are shares of: the value, unless it is nearly 0 or absurdly large."""
    return jnp.clip(abs(value), 1e-4 * metric.size, 10 * metric.size)


def is_stationary(value: Array, slopes: Slopes, metric: Metric, tolerance: Array) -> Array:
    allowed = jnp.maximum(tolerance, LEAST_TOLERANCE) * magnitude(value, metric)
    return metric.is_resolved & (
        metric.sure_gain(flat(slopes.steepest), slopes.is_pinned) <= allowed
    )


def _first_that_holds(*cases: tuple[Array, int], otherwise: int) -> Array:
    chosen = jnp.int32(otherwise)
    for condition, number in reversed(cases):
        chosen = jnp.where(condition, np.int32(number), chosen)
    return chosen


@pytree
class Descent:
    temperature: Array
    tolerance: Array
    first_temperature: Array  # the metric's; above `temperature` if the run cools

    may_reject: ClassVar[bool] = True

    @property
    def _cools(self) -> Array:
        return self.first_temperature > self.temperature

    def begin(self, record: Record) -> Watch:
        zero, running = full((), 0, np.int32), full((), Status.NOT_CONVERGED, np.int32)
        return Watch(record, zero + Phase.START, full((), 1), zero, zero, running)

    def _temperature(self, record: Record, phase: Array) -> Array:
        cooler = record.temperature * jnp.where(phase == Phase.COOL.value, COOLING, 1)
        return jnp.where(
            phase == Phase.REPORT.value, self.temperature, jnp.maximum(cooler, self.temperature)
        )

    def order(self, watch: Watch) -> Order:
        record, is_trial = watch.record, watch.phase == Phase.TRIAL.value
        temperature = self._temperature(record, watch.phase)
        kind = jnp.where(watch.phase == Phase.START.value, record.phase, watch.phase)
        is_check = kind == Phase.CHECK.value
        effort = Effort(
            jnp.where(is_check, CHECK_EFFORT, 1).astype(jnp.int32),
            self._cools,
            is_check & (temperature > self.temperature),
        )
        hints = {"is_comparable": record.phase == Phase.TRIAL.value, "trust": record.trust}
        return Order(
            is_trial & (watch.tries == 0),
            jnp.where(is_trial, watch.rate, 0),
            temperature,
            effort,
            hints,
        )

    def _recorded(self, watch: Watch, finding: Finding, least_gain: Array) -> Record:
        """The record after an accepted evaluation."""
        old, phase, value = watch.record, watch.phase, finding.value
        is_trial, is_rest, cools, is_check = (phase == p.value for p in list(Phase)[1:5])
        is_fruitless = value > old.checked_value - least_gain
        # Curvature that leads nowhere is forgotten, unless lagging messages are to blame.
        forgets = is_rest & (finding.was_settled | (old.rests > 0)) | is_check & finding.was_settled
        trust = jnp.where(is_trial, 1, old.trust) * jnp.where(cools, COOLING**0.5, 1)
        new = Record(
            jnp.append(value, jnp.where(cools | is_check, jnp.inf, old.recent[:-1])),
            self._temperature(old, phase),
            jnp.where(cools, old.recent[0], old.stage_value),
            jnp.where(is_check, value, old.checked_value),
            jnp.where(is_rest, old.rests + 1, 0),
            jnp.where(
                is_check, jnp.where(is_fruitless, old.fruitless_checks + 1, 0), old.fruitless_checks
            ),
            phase,
            jnp.where(forgets, 0, trust),
        )
        # A resumed run whose value has changed has a new objective.
        is_same = abs(value - old.recent[0]) <= 1e-4 * abs(value)
        resumed = select(is_same, old, Record.at(new.temperature)._replace(trust=full((), 0)))
        resumed = resumed._replace(recent=resumed.recent.at[0].set(value))
        return select(phase == Phase.START.value, resumed, new)

    def _what_next(self, record: Record, finding: Finding, metric: Metric) -> tuple[Array, Array]:
        """The next phase and the status, after an accepted evaluation."""
        value, t = finding.value, record.temperature
        least_gain = self.tolerance * magnitude(value, metric)
        # Far above the caller's temperature, cooling ends once it hardly changes the value.
        change, is_far = abs(record.stage_value - value), t > 16 * self.temperature
        is_cold = (t <= COLD * metric.temperature) & (change <= 50 * least_gain)
        is_cold |= t <= COLDEST * metric.temperature
        is_warm = (t > self.temperature) & ~(is_far & is_cold)

        gains = record.recent - value
        is_flat = jnp.where(
            is_warm,
            gains[STAGE_WINDOW] <= jnp.minimum(100 * least_gain, change / 20),
            gains[WINDOW] <= least_gain * jnp.where(self._cools, 10, 1),
        )
        is_flat |= record.rests >= MAX_RESTS
        is_checked = record.phase == Phase.CHECK.value
        has_converged = (is_flat | is_checked) & ~is_warm & finding.is_settled
        # A colder objective can be more curved, so the same gradient promises less.
        tolerance = jnp.maximum(self.tolerance, LEAST_TOLERANCE) * jnp.maximum(
            metric.temperature / t, 1
        )
        has_converged = lax.cond(
            has_converged,
            lambda: is_stationary(value, finding.slopes, metric, tolerance),
            lambda: False,
        )
        has_stalled = is_checked & (record.fruitless_checks >= MAX_FRUITLESS_CHECKS)
        phase = _first_that_holds(
            (is_flat & is_warm, Phase.COOL), (is_flat, Phase.CHECK), otherwise=Phase.TRIAL
        )
        status = _first_that_holds(
            (has_converged, Status.OK),
            (has_stalled, Status.STALLED),
            otherwise=Status.NOT_CONVERGED,
        )
        return phase, status

    def _after_rejection(self, watch: Watch, finding: Finding, least_gain: Array) -> Watch:
        # Towards the minimum of a parabola, by a power of two. Its products are exact, so every
        # copy that XLA makes of the trial point agrees, and a resumed run repeats it to the bit.
        old, slope = watch.record.recent[0], finding.predicted
        ideal = slope / (2 * (old - finding.value + slope))
        shrink = jnp.where(ideal > 0.35, 0.5, jnp.where(ideal > 0.18, 0.25, 0.125))
        noise = jnp.maximum(jnp.finfo(old.dtype).eps * abs(old), least_gain / 2)
        limit = jnp.where(finding.was_settled, MAX_TRIES, MAX_TRIES_UNSETTLED)
        gives_up = ~(abs(slope) > noise) | (watch.tries + 1 >= limit)
        phase = _first_that_holds((gives_up, Phase.REST), otherwise=Phase.TRIAL)
        return watch._replace(phase=phase, rate=watch.rate * shrink, tries=watch.tries + 1)

    def judge(self, watch: Watch, finding: Finding, memory: LbfgsState) -> tuple[Watch, Verdict]:
        is_start, is_trial, is_report = (
            watch.phase == p.value for p in (Phase.START, Phase.TRIAL, Phase.REPORT)
        )
        is_sound, gain = finding.problem == Status.OK.value, watch.record.recent[0] - finding.value
        descends = (gain > 0) & (gain >= -1e-4 * finding.predicted)
        is_accepted, failed = is_sound & ~is_report & (descends | ~is_trial), ~is_sound & ~is_trial
        least_gain = self.tolerance * magnitude(finding.value, memory.metric)

        record = self._recorded(watch, finding, least_gain)
        then, ending = self._what_next(record, finding, memory.metric)
        # A stalled run may be resumed, perhaps with more sweeps.
        ending = jnp.where(is_start & (ending == Status.STALLED.value), watch.ending, ending)
        is_edge = is_start | finding.is_last | (ending != Status.NOT_CONVERGED.value)
        must_report = is_edge & (record.temperature > self.temperature)
        phase = jnp.where(must_report, Phase.REPORT.value, then)
        accepted = Watch(record, phase, jnp.ones_like(watch.rate), 0 * watch.tries, then, ending)
        otherwise = select(
            is_report,
            watch._replace(phase=watch.then),
            self._after_rejection(watch, finding, least_gain),
        )
        watch = select(is_accepted, accepted, otherwise)

        has_value = jnp.where(failed, is_start, is_accepted & ~must_report | is_report)
        is_finished = failed | has_value & (watch.ending != Status.NOT_CONVERGED.value)
        return watch, Verdict(
            is_accepted, has_value, is_finished, jnp.where(failed, finding.problem, watch.ending)
        )
