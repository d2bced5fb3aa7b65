"""Sweep until the messages converge, with damping, extrapolation and cooling.

The loop runs in *blocks*: a few sweeps, and then a measurement of the value and the *mismatches*,
which are the factors' marginals less the nodes' beliefs. The residual is the largest mismatch.

A block that began from extrapolated messages is undone if it made things worse: if it raised a
convex dual, or, where the dual is not convex, if it enlarged the mismatches without lowering the
value. So with positive counting numbers the value, which is then that dual, never rises. Sweeps are
quickest on probabilities. A block in which those may have underflowed is undone too, and logarithms
take over.

The last axis of every array holds the *lanes*: examples that share the graph. All lanes sweep
together, but each keeps or undoes a block, and stops, for itself. `any_in_batch` tests all of them.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from latentsp.algorithms.message_passing.anderson import Anderson, History
from latentsp.algorithms.message_passing.cooling import Cooling, Stage
from latentsp.algorithms.message_passing.damping import Damping
from latentsp.algorithms.message_passing.plan import Plan
from latentsp.algorithms.message_passing.sweeps import Measurements, sweep_and_measure
from latentsp.algorithms.message_passing.updates import Arithmetic, SweepOptions
from latentsp.algorithms.solver import Solver
from latentsp.core import loops
from latentsp.core.axes import PerLane, Scalar, Stored
from latentsp.core.lanes import any_in_batch, lane_max
from latentsp.core.numerics import epsilon
from latentsp.core.pytree import select
from latentsp.core.semirings import finite

# The sweeps in a block. A longer block spends less on measuring, and notices convergence later.
# Each length is odd, so that an oscillation from one sweep to the next shows.
BLOCK = 5  # at first
EXTRAPOLATED_BLOCK = 3  # once each block starts with an extrapolation
FIXED_BUDGET_BLOCK = 25  # if there is no tolerance to stop at


class Heuristics(NamedTuple):
    """What the solver adds to plain sweeps. Each part has a setting that turns it off."""

    accelerator: Anderson = Anderson()  # extrapolates from the last few blocks
    damping: Damping = Damping()  # takes a fraction of each update, against oscillation
    cooling: Cooling = Cooling()  # reaches a low temperature by way of higher ones


class Task(NamedTuple):
    """What stays the same throughout the loop."""

    plan: Plan  # the model, with its arrays in the order of a sweep
    solver: Solver  # the tolerance, and the most sweeps to take
    span: PerLane  # the mean range of a factor's scores, leaving out penalties such as -1e9
    total_span: PerLane  # that times the number of nodes and factors: the scale of rounding
    stop_below: PerLane  # a value at or below this ends the run
    max_arity: int  # the most variables of one factor that are updated together; at least 2
    heuristics: Heuristics


class FixedPoint(NamedTuple):
    """The messages after the last block that was kept, and what was measured from them."""

    lam: Stored  # (messages + 1, states, lanes) the messages λ from nodes to factors
    log_beliefs: Array  # (steps of a sweep, nodes of a step, states, lanes)
    temperature: PerLane  # of the beliefs; above the model's while cooling is under way
    value: PerLane
    converged: PerLane
    sweeps: PerLane


class _Baseline(NamedTuple):
    """The measurements of the last block that was kept, with which the next is compared."""

    value: PerLane  # at that block's temperature
    squared_mismatch: PerLane


class _Outcome(NamedTuple):
    """What a block gave, before it is kept or undone."""

    lam: Stored
    measured: Measurements
    sweeps: Scalar  # since the start, with this block's
    rate: PerLane  # what each of its sweeps multiplied the norm of the mismatches by
    is_usable: PerLane  # the lane is running, and nothing has underflowed
    was_extrapolated: PerLane


class _BlockState(NamedTuple):
    """What the loop carries from one block to the next."""

    sweeps: Scalar
    needs_logs: Scalar  # probabilities have failed once, and are not tried again
    is_closed: Scalar  # the closing block, which measures the dual at temperature 0, is done
    point: FixedPoint
    baseline: _Baseline
    history: History | None  # for extrapolation; None if that is turned off
    step_size: PerLane  # the fraction of each update that is taken
    stage: Stage  # of cooling: the next temperature, and whether it may still be raised


def converge(task: Task, lam: Stored, is_active: PerLane) -> FixedPoint:
    """Sweep from `lam` until each active lane converges or runs out of sweeps.

    The other lanes keep their messages.
    """

    def is_unfinished(state: _BlockState) -> Scalar:
        must_close = _was_cooled_towards_zero(task, state) & ~state.is_closed
        return any_in_batch(_is_running(task, state) | must_close)

    start = _initial_state(task, lam, is_active)
    return loops.while_loop(is_unfinished, lambda state: _block(task, state), start).point


def _initial_state(task: Task, lam: Stored, is_active: PerLane) -> _BlockState:
    plan, zeros, false = task.plan, jnp.zeros_like(lam[0, 0]), jnp.array(False)
    log_beliefs = Measurements.zeros(plan, lam).log_beliefs
    temperature, infinity = zeros + plan.temperature, zeros + jnp.inf
    # A lane that is not active counts as converged from the start, so no block changes it.
    point = FixedPoint(lam, log_beliefs, temperature, infinity, ~is_active, zeros.astype(jnp.int32))
    is_cold_start = lane_max(abs(finite(lam))) == 0  # every message is 0 or -inf
    baseline, history = _Baseline(infinity, infinity), task.heuristics.accelerator.init(lam)
    # A cold start begins undamped, to see whether the model is weakly coupled.
    may_oscillate = ~(is_cold_start | plan.is_convex)
    step_size = task.heuristics.damping.step_size(zeros + 1, may_oscillate, overshoots=false)
    # Raising the temperature would spoil a warm start, so that is done only on the way to 0.
    stage = Stage(temperature, may_begin=is_cold_start | (temperature == 0))
    return _BlockState(jnp.int32(0), false, false, point, baseline, history, step_size, stage)


def _block(task: Task, state: _BlockState) -> _BlockState:
    """Extrapolate, take some sweeps, measure, and keep or undo the result.

    Cooling towards temperature 0 stops a little above it. So once no lane is running, a closing
    block of no sweeps measures the dual at 0 itself.
    """
    is_running = _is_running(task, state)
    is_closing = ~any_in_batch(is_running)
    length = jnp.where(is_closing, 0, _block_length(task, state.sweeps))
    temperature = jnp.where(is_running, state.stage.temperature, task.plan.temperature)
    arithmetic = _quickest_arithmetic(task.plan, temperature, state.needs_logs)
    # Extrapolation needs mismatches that are smooth in the messages, which they are not at
    # temperature 0, and a history that was recorded at the present temperature.
    may_extrapolate = is_running & (temperature > 0) & (temperature == state.point.temperature)
    start, was_extrapolated = _extrapolated(task, state, may_extrapolate)
    options = SweepOptions(temperature, arithmetic, state.step_size)
    lam, measured = sweep_and_measure(task.plan, options, length, start, state.history is not None)
    sweeps = state.sweeps + length

    # After an underflow in any lane, the whole block is discarded and its sweeps are not counted.
    used_probabilities = arithmetic == Arithmetic.PROBABILITIES.value
    underflowed = used_probabilities & any_in_batch(is_running & measured.needs_logs)
    is_usable = is_running & ~underflowed
    growth = jnp.sqrt(measured.squared_mismatch / state.baseline.squared_mismatch)
    rate = growth ** (1 / length.astype(growth.dtype))
    outcome = _Outcome(lam, measured, sweeps, rate, is_usable, was_extrapolated)
    state = _kept_or_undone(task, state, outcome)
    is_dual_at_zero = is_closing & _was_cooled_towards_zero(task, state)
    value = state.point.value
    value = jnp.where(is_dual_at_zero, jnp.minimum(value, measured.value), value)
    return state._replace(
        sweeps=jnp.where(underflowed, state.sweeps, sweeps),
        needs_logs=state.needs_logs | underflowed,
        is_closed=is_closing,
        point=state.point._replace(value=value),
    )


def _kept_or_undone(task: Task, state: _BlockState, outcome: _Outcome) -> _BlockState:
    """The state after a block. Only the lanes in which its outcome is usable can keep it."""
    plan, old, temperature = task.plan, state.point, state.stage.temperature
    lam, measured, sweeps, rate, is_usable, was_extrapolated = outcome
    is_comparable = is_usable & (temperature == old.temperature) & (state.sweeps > 0)
    is_worse = is_comparable & _is_worse(task, state.baseline, measured, was_extrapolated)
    stage, converged = _cooled(task, state, measured, sweeps)
    # Plain sweeps can raise a convex dual only if they update several variables of one factor at
    # once, as they do in a high-arity factor. Such a rise is undone, like a poor extrapolation.
    updates_overlap = plan.is_convex & (task.max_arity > 2)
    is_kept = is_usable & (converged | ~is_worse | ~(was_extrapolated | updates_overlap))
    overshoots = is_worse & ~was_extrapolated & (updates_overlap | ~plan.is_convex)
    step_size = _next_step_size(task, state, rate, overshoots)

    # A convex dual bounds the value at any lower temperature too, so the least one seen is best.
    value = jnp.where(plan.is_convex, jnp.minimum(old.value, measured.value), measured.value)
    new = FixedPoint(lam, measured.log_beliefs, temperature, value, converged, old.sweeps)
    baseline = _Baseline(measured.value, measured.squared_mismatch)
    restarts = is_worse | ~is_comparable
    history = _updated_history(task, state, outcome, is_kept, restarts, converged)
    point, baseline, stage = select(
        is_kept, (new, baseline, stage), (old, state.baseline, state.stage)
    )
    point = point._replace(sweeps=jnp.where(is_usable, sweeps, old.sweeps))
    return state._replace(
        point=point, baseline=baseline, history=history, step_size=step_size, stage=stage
    )


def _is_worse(
    task: Task, baseline: _Baseline, measured: Measurements, was_extrapolated: PerLane
) -> PerLane:
    """Whether a convex dual rose by more than rounding, or else the mismatches grew too much.

    A long extrapolation can gain much and yet enlarge the mismatches for a few sweeps, so one that
    lowered the value is not worse. The comparisons are negated so that NaN counts as worse.
    """
    max_growth = task.heuristics.accelerator.max_growth
    # Allow a few roundings, each at the size of the value or of the terms that add up to it.
    rounding = 4 * epsilon(measured.summaries) * (abs(measured.value) + task.total_span)
    has_risen = ~(measured.value <= baseline.value + rounding)
    has_grown = ~(measured.squared_mismatch <= max_growth**2 * baseline.squared_mismatch)
    has_gained = was_extrapolated & (measured.value < baseline.value)
    return jnp.where(task.plan.is_convex, has_risen, has_grown & ~has_gained)


def _next_step_size(task: Task, state: _BlockState, rate: PerLane, overshoots: PerLane) -> PerLane:
    """The step size stays at least 1 / `max_arity`, which averages the updates in one factor."""
    damping = task.heuristics.damping
    may_oscillate = ~(task.plan.is_convex | damping.is_weakly_coupled(rate))
    step_size = damping.step_size(state.step_size, may_oscillate, overshoots)
    return jnp.maximum(step_size, 1 / task.max_arity)


def _cooled(
    task: Task, state: _BlockState, measured: Measurements, sweeps: Scalar
) -> tuple[Stage, PerLane]:
    """The next block's temperature, and whether the run has converged or may be given up."""
    target, tolerance = task.plan.temperature, task.solver.tolerance
    # Slow progress starts the cooling. Above temperature 0 it shows in a residual that is still
    # above √tolerance after `patience` sweeps. At 0 it shows in a value that has almost stopped
    # falling, relative to one factor's range or, in a large model, to a tenth of the value.
    decrease = state.baseline.value - measured.value
    has_stalled = decrease <= tolerance * jnp.maximum(task.span, abs(measured.value) / 10)
    is_slow = jnp.where(
        target > 0,
        (sweeps >= task.heuristics.cooling.patience) & (measured.residual**2 > tolerance),
        has_stalled,
    )
    stage, converged = task.heuristics.cooling.next_stage(
        state.stage, target, task.span, tolerance, measured.residual, is_slow
    )
    return stage, converged | (measured.value <= task.stop_below)


def _extrapolated(
    task: Task, state: _BlockState, may_extrapolate: PerLane
) -> tuple[Stored, PerLane]:
    """The messages from which the next block starts, and the lanes in which they were moved."""
    lam, history = state.point.lam, state.history

    def unchanged() -> tuple[Stored, PerLane]:
        return lam, jnp.zeros_like(may_extrapolate)

    if history is None:
        return unchanged()
    history = history._replace(is_valid=history.is_valid & may_extrapolate[None])

    def moved() -> tuple[Stored, PerLane]:
        step, is_moved = task.heuristics.accelerator.extrapolation(history)
        return lam + step, is_moved

    return loops.cond(any_in_batch(history.is_valid), moved, unchanged)


def _updated_history(
    task: Task,
    state: _BlockState,
    outcome: _Outcome,
    is_kept: PerLane,
    restarts: PerLane,
    converged: PerLane,
) -> History | None:
    """Record how a block moved the messages and the mismatches, for later extrapolations.

    That costs as much as a few sweeps, so a lane starts only once plain sweeps have proved slow.
    """
    if state.history is None:
        return None
    accelerator, measured = task.heuristics.accelerator, outcome.measured
    tolerance = task.solver.tolerance
    is_slow = accelerator.is_needed(outcome.sweeps, measured.residual, outcome.rate, tolerance)
    may_start = is_kept & (state.stage.temperature > 0) & (tolerance > 0)
    is_started = state.history.is_started | (may_start & is_slow)

    def with_this_block(history: History) -> History:
        assert measured.mismatches is not None
        old, new = state.point.lam, outcome.lam
        # Messages above `ordinary_limit` come from penalties such as -1e9, and swamp the others.
        is_ordinary = jnp.maximum(abs(old), abs(new)) < task.plan.ordinary_limit[None, None]
        move = jnp.where(is_ordinary, new - old, 0)
        # After a block that is undone, the next move starts from the earlier mismatches.
        mismatches = select(is_kept, measured.mismatches, history.mismatches)
        return accelerator.update(history, move, mismatches, is_started, restarts)

    is_wanted = any_in_batch(is_started & outcome.is_usable & ~converged)
    return loops.if_so(is_wanted, with_this_block, state.history)


def _block_length(task: Task, sweeps: Scalar) -> Scalar:
    """The sweeps in the next block: one number for all lanes, within each running lane's budget."""
    solver = task.solver
    extrapolates = (sweeps >= task.heuristics.accelerator.warm_up) & (task.plan.temperature > 0)
    length = jnp.where(extrapolates, EXTRAPOLATED_BLOCK, BLOCK)
    length = jnp.where(solver.tolerance > 0, length, FIXED_BUDGET_BLOCK).astype(sweeps.dtype)
    remaining = solver.max_sweeps - sweeps
    return jnp.where(remaining > 0, jnp.minimum(remaining, length), length).min()


def _quickest_arithmetic(plan: Plan, temperature: PerLane, needs_logs: Scalar) -> Scalar:
    """The quickest way to compute messages that suits every lane: maxima, probabilities or logs."""
    # The plan's tables were exponentiated at the plan's temperature, and serve no other.
    needs_logs |= any_in_batch((temperature != plan.temperature) | (temperature == 0))
    above_zero = jnp.where(needs_logs, Arithmetic.LOGS.value, Arithmetic.PROBABILITIES.value)
    return jnp.where(any_in_batch(temperature > 0), above_zero, Arithmetic.MAXIMA.value)


def _is_running(task: Task, state: _BlockState) -> PerLane:
    point = state.point
    return ~point.converged & ~jnp.isnan(point.value) & (state.sweeps < task.solver.max_sweeps)


def _was_cooled_towards_zero(task: Task, state: _BlockState) -> PerLane:
    """Whether the model's temperature is 0, but the messages belong to a higher one."""
    return (task.plan.temperature == 0) & (state.point.temperature > 0)
