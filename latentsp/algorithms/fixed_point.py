"""The one loop: sweep in blocks, read the value and the residual, and adjust the acceleration.

With positive counting numbers, a block that raises the dual is undone, so the value never rises.
Otherwise a block in which momentum made the messages run away is undone. So is a block for which
probabilities did not suffice, and logarithms then take over. Arrays have lanes.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from latentsp.algorithms.acceleration import PATIENCE, Annealing, Damping, Momentum
from latentsp.algorithms.plan import Plan
from latentsp.algorithms.solver import Solver
from latentsp.algorithms.updates import Arithmetic, Pass, Reading, blank_reading, sweep_and_read
from latentsp.core import loops
from latentsp.core.axes import PerLane, Scalar, Stored
from latentsp.core.lanes import any_in_batch, lane_max
from latentsp.core.numerics import epsilon
from latentsp.core.pytree import select
from latentsp.core.semirings import finite

# Sweeps in a block. Reading costs about two, so blocks lengthen after the first few, and more when
# no tolerance can stop the run early. They are odd, so that an oscillation of period two shows.
SHORTEST_BLOCK, LONGEST_BLOCK, FIXED_BUDGET_BLOCK = 5, 9, 25
GROWTH = 1.5  # of the messages' speed or of the residual, that counts as getting worse


class Task(NamedTuple):
    plan: Plan
    solver: Solver
    span: PerLane  # the mean range of a factor's ordinary scores
    size: PerLane  # that times the number of regions: the scale of the value's rounding
    hopeless: PerLane  # a value at or below this ends the run
    widest: int  # the most variables of one factor that are updated together; at least 2


class FixedPoint(NamedTuple):
    lam: Stored
    log_beliefs: Array  # (steps, members, states, lanes)
    temperature: PerLane  # at which the beliefs were read; above the target while annealing
    value: PerLane
    converged: PerLane
    sweeps: PerLane


class _Last(NamedTuple):
    """Of the last block that was kept."""

    value: PerLane  # at that block's temperature
    residual: PerLane
    speed: PerLane  # the least movement in a sweep since momentum restarted


class _State(NamedTuple):
    clock: Scalar  # sweeps so far
    needs_logs: Scalar
    is_closed: Scalar  # the closing block has been taken
    point: FixedPoint
    last: _Last
    momentum: Momentum
    damping: Damping
    annealing: Annealing


def _is_running(task: Task, state: _State) -> PerLane:
    point = state.point
    return ~point.converged & ~jnp.isnan(point.value) & (state.clock < task.solver.max_sweeps)


def _was_annealed_towards_zero(task: Task, state: _State) -> PerLane:
    return (task.plan.temperature == 0) & (state.point.temperature > 0)


def _block_length(solver: Solver, clock: Scalar) -> Scalar:
    length = jnp.clip(clock // 4 | 1, SHORTEST_BLOCK, LONGEST_BLOCK)
    length = jnp.where(solver.tolerance > 0, length, FIXED_BUDGET_BLOCK)
    remaining = solver.max_sweeps - clock
    return jnp.where(remaining > 0, jnp.minimum(remaining, length), length).min()


def _quickest_arithmetic(plan: Plan, temperature: PerLane, needs_logs: Scalar) -> Scalar:
    """One for every example of the batch."""
    needs_logs |= any_in_batch((temperature != plan.temperature) | (temperature == 0))
    smooth = jnp.where(needs_logs, Arithmetic.LOGS.value, Arithmetic.PROBABILITIES.value)
    return jnp.where(any_in_batch(temperature > 0), smooth, Arithmetic.MAXIMA.value)


def _judged(
    task: Task, state: _State, lam: Stored, now: Reading, length: Scalar, counts: PerLane
) -> _State:
    """The state after a block, in the lanes where it `counts`."""
    plan, tolerance, old, last = task.plan, task.solver.tolerance, state.point, state.last
    temperature, clock = state.annealing.temperature, state.clock + length
    has_momentum, is_late = state.momentum.streak > 0, clock >= PATIENCE
    momentum, distance, overshot = state.momentum.after(old.lam, lam, plan.ordinary)
    speed = distance / length.astype(distance.dtype)

    # Without a convex dual to watch, trouble shows as messages that move ever faster.
    is_comparable = counts & (temperature == old.temperature) & (state.clock > 0)
    noise = 4 * epsilon(lam) * (abs(now.value) + task.size)
    rose = is_comparable & plan.is_convex & (now.value > last.value + noise)
    sped_up = is_comparable & ~plan.is_convex & (speed > GROWTH * last.speed)
    worsened = is_comparable & ~plan.is_convex & (now.residual > GROWTH * last.residual)
    is_stuck = counts & ~has_momentum & (rose | ~plan.is_convex & (now.residual >= last.residual))
    damping = state.damping.after(~plan.is_convex & is_late, sped_up, is_stuck, task.widest)

    stalled = last.value - now.value <= tolerance * jnp.maximum(task.span, abs(now.value) / 10)
    is_slow = jnp.where(plan.temperature > 0, is_late & (now.residual**2 > tolerance), stalled)
    annealing, converged = state.annealing.after(
        plan.temperature, task.span, tolerance, now.residual, is_slow
    )
    converged |= now.value <= task.hopeless
    # Plain sweeps raise a convex dual only by rounding, unless factors are wide.
    is_undone = (rose | sped_up) & has_momentum | rose & (task.widest > 2)
    keeps = counts & (~is_undone | converged)
    restarts = rose | sped_up | worsened | overshot | ~is_comparable
    restarts |= annealing.temperature != temperature

    # A convex dual bounds the value at any lower temperature too, so the least one seen is best.
    value = jnp.where(plan.is_convex, jnp.minimum(old.value, now.value), now.value)
    speed = jnp.where(restarts | ~has_momentum, speed, jnp.minimum(speed, last.speed))
    new = FixedPoint(lam, now.log_beliefs, temperature, value, converged, old.sweeps)
    point, last, annealing = select(
        keeps, (new, _Last(now.value, now.residual, speed), annealing), (old, last, state.annealing)
    )
    return state._replace(
        point=point._replace(sweeps=jnp.where(counts, clock, old.sweeps)),
        last=last,
        momentum=momentum.restarted(restarts),
        damping=damping,
        annealing=annealing,
    )


def _block(task: Task, state: _State) -> _State:
    """Once no lane is running, a closing block of no sweeps reads the dual at temperature 0."""
    is_running = _is_running(task, state)
    closes = ~any_in_batch(is_running)
    length = jnp.where(closes, 0, _block_length(task.solver, state.clock))
    temperature = jnp.where(is_running, state.annealing.temperature, task.plan.temperature)
    arithmetic = _quickest_arithmetic(task.plan, temperature, state.needs_logs)
    start = state.momentum.restarted(closes).pushed(state.point.lam)
    how = Pass(temperature, arithmetic, state.damping)
    lam, now = sweep_and_read(task.plan, how, length, start)

    failed = (arithmetic == Arithmetic.PROBABILITIES.value) & any_in_batch(
        is_running & now.needs_logs
    )
    state = _judged(task, state, lam, now, length, is_running & ~failed)
    value = state.point.value
    value = jnp.where(
        closes & _was_annealed_towards_zero(task, state), jnp.minimum(value, now.value), value
    )
    return state._replace(
        clock=state.clock + jnp.where(failed, 0, length),
        needs_logs=state.needs_logs | failed,
        is_closed=closes,
        point=state.point._replace(value=value),
    )


def _unstarted(plan: Plan, lam: Stored) -> FixedPoint:
    zeros = jnp.zeros_like(lam[0, 0])
    beliefs, temperature = blank_reading(plan, lam).log_beliefs, zeros + plan.temperature
    return FixedPoint(
        lam, beliefs, temperature, zeros + jnp.inf, zeros > 0, zeros.astype(jnp.int32)
    )


def converge(task: Task, lam: Stored) -> FixedPoint:
    """Minimise over λ. Annealing would spoil a warm start, so one is annealed only towards 0."""
    point, no = _unstarted(task.plan, lam), jnp.array(False)
    is_cold = lane_max(abs(finite(lam))) == 0
    annealing = Annealing(point.temperature, is_cold | (point.temperature == 0))
    last, damping = _Last(*[point.value] * 3), Damping(jnp.ones_like(point.value), ~is_cold)
    start = _State(jnp.int32(0), no, no, point, last, Momentum.at_rest(lam), damping, annealing)

    def is_unfinished(state: _State) -> Scalar:
        must_close = _was_annealed_towards_zero(task, state) & ~state.is_closed
        return any_in_batch(_is_running(task, state) | must_close)

    return loops.while_loop(is_unfinished, lambda state: _block(task, state), start).point
