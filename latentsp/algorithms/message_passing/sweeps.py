"""Loops over a whole graph: sweeps, which update every λ, and passes that only measure.

A sweep is step 2 of Program 2, the training algorithm in the supplement of Schwing et al. (2012). A
node r and a factor p have scores θ and counting numbers c, and ε is the temperature. Messages λ
(`lam`) go from nodes to factors, and μ the other way. A `Plan` is the model in a sweep's order.

Both kinds of loop go through the *schedule steps*. Each updates some nodes together, its *members*,
and their `width` slots. A *slot* is one position of one factor and holds one message. A *mismatch*
is a factor's marginal at a slot less the belief of the node there, and is 0 at a fixed point. The
last axis of every array holds the *lanes*: examples that share the graph.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms.message_passing.plan import Plan
from latentsp.algorithms.message_passing.updates import (
    SweepOptions,
    mus_of_step,
    new_lambda,
    node_beliefs,
    normalised,
    scores_plus,
    shifted_as_in_mu,
)
from latentsp.core import loops
from latentsp.core.arrays import IN_BOUNDS, at_step
from latentsp.core.axes import OfMembers, OfSlots, PerLane, Scalar, Stored
from latentsp.core.lanes import any_in_batch, lane_max, lane_sum
from latentsp.core.numerics import largest, summed
from latentsp.core.semirings import finite, float_limits, softmax

T = TypeVar("T")


class Measurements(NamedTuple):
    """The beliefs, the value and the mismatches of some messages, for each schedule step."""

    log_beliefs: Array  # (steps, members, states, lanes)
    # (steps, 4, lanes) what the four properties below reduce, together so that one write stores it
    summaries: Array
    mismatches: Stored | None  # in the order of the messages, if they were asked for

    @classmethod
    def zeros(cls, plan: Plan, lam: Stored, with_mismatches: bool = False) -> "Measurements":
        """Arrays for a pass to fill in."""
        log_beliefs = jnp.zeros((*plan.scores.shape[:2], *lam.shape[1:]), lam.dtype)
        mismatches = jnp.zeros(lam.shape, lam.dtype) if with_mismatches else None
        summaries = jnp.zeros((plan.num_steps, 4, lam.shape[-1]), lam.dtype)
        return cls(log_beliefs, summaries, mismatches)

    def with_step(self, step: Scalar, rows: "Measurements") -> "Measurements":
        """These measurements, with one step's `rows` filled in. Every step has equally many."""
        return Measurements._make(
            array if array is None or row is None else _with_rows(array, row, step * len(row))
            for array, row in zip(self, rows, strict=True)
        )

    @property
    def value(self) -> PerLane:
        """The dual if that is convex, and otherwise the Lagrangian, which is stationary too."""
        return self.summaries[:, 0].sum(0)

    @property
    def residual(self) -> PerLane:
        """The largest magnitude of any mismatch."""
        return self.summaries[:, 1].max(0)

    @property
    def needs_logs(self) -> PerLane:
        """Whether some factor's total weight is so small that underflow may have changed it."""
        # Column 2 is minus the log of the least total, and `lowest_reliable` is the least safe log.
        return self.summaries[:, 2].max(0) > -float_limits(self.summaries).lowest_reliable

    @property
    def squared_mismatch(self) -> PerLane:
        """The sum of the squares of all the mismatches."""
        return self.summaries[:, 3].sum(0)


def sweep(plan: Plan, options: SweepOptions, lam: Stored, totals: Array) -> tuple[Stored, Array]:
    """Update every λ once, and overwrite `totals` with each step's θ_r + Σ μ, which gives b_r."""
    is_damped = options.step_size is not None and _is_damped(plan, options.step_size)

    def take_step(step: Scalar, carry: tuple[Stored, Array]) -> tuple[Stored, Array]:
        lam, totals = carry
        mus = mus_of_step(plan, options, step, lam)
        step_totals = scores_plus(plan, step, mus)
        update = functools.partial(new_lambda, plan, step, mus, _by_slot(plan, step, step_totals))
        if (step_size := options.step_size) is None:
            new = update()
        else:

            def damped_update() -> OfSlots:
                return _damped(plan, step, step_size, _lambda_of_step(plan, step, lam), update())

            # The branch also keeps the update apart from the write, so that XLA vectorises it.
            new = loops.cond(is_damped, damped_update, update)
        return _with_rows(lam, new, step * len(new)), _with_rows(totals, step_totals[None], step)

    return _over_steps(plan, take_step, (lam, totals))


def plain_sweep(plan: Plan, lam: Stored) -> Stored:
    """One undamped sweep at the plan's temperature, which can be differentiated."""
    unused_totals = Measurements.zeros(plan, lam).log_beliefs
    lam = normalised(lam, plan.ordinary_limit)  # shift each message to peak at 0
    return sweep(plan, SweepOptions(plan.temperature), lam, unused_totals)[0]


def plain_measurements(plan: Plan, lam: Stored) -> Measurements:
    """Measure the messages at the plan's temperature, in a way that can be differentiated."""
    options, lam = SweepOptions(plan.temperature), normalised(lam, plan.ordinary_limit)

    def take_step(step: Scalar, so_far: Measurements) -> Measurements:
        mus = mus_of_step(plan, options, step, lam)
        # μ shifts the λ that it reads, and the value is right only if this λ is shifted alike.
        step_lam = shifted_as_in_mu(plan, options, _lambda_of_step(plan, step, lam))
        return so_far.with_step(step, _measure_step(plan, step, mus, step_lam, plan.temperature))

    return _over_steps(plan, take_step, Measurements.zeros(plan, lam))


def sweep_and_measure(
    plan: Plan, options: SweepOptions, sweeps: Scalar, lam: Stored, with_mismatches: bool
) -> tuple[Stored, Measurements]:
    """Take some sweeps, and then measure the messages that result.

    These are phases 0 and 1 of one loop, so that the program holds μ, which is slow to compile,
    only once.
    """
    assert options.step_size is not None
    is_damped = _is_damped(plan, options.step_size)

    def run_phase(
        carry: tuple[Scalar, Stored, Measurements],
    ) -> tuple[Scalar, Stored, Measurements]:
        phase = carry[0]
        take_step = functools.partial(_update_or_measure, plan, options, is_damped, phase)
        passes = jnp.where(phase > 0, 1, sweeps)
        lam, measured = loops.fori_loop(
            np.int32(0), passes, lambda _, x: _over_steps(plan, take_step, x), carry[1:]
        )
        return phase + 1, lam, measured

    start = jnp.int32(0), lam, Measurements.zeros(plan, lam, with_mismatches)
    _, lam, measured = loops.while_loop(lambda carry: carry[0] < 2, run_phase, start)
    return normalised(lam, plan.ordinary_limit), measured  # each message peaks at 0


def _update_or_measure(
    plan: Plan,
    options: SweepOptions,
    is_damped: Scalar,
    phase: Scalar,
    step: Scalar,
    carry: tuple[Stored, Measurements],
) -> tuple[Stored, Measurements]:
    """Compute one step's μ. In phase 0 update its λ, and in phase 1 keep its λ and measure it."""
    lam, measured = carry
    mus = mus_of_step(plan, options, step, lam)
    totals = scores_plus(plan, step, mus)

    def updated() -> OfSlots:
        return new_lambda(plan, step, mus, _by_slot(plan, step, totals))

    def damped_or_kept() -> OfSlots:
        assert options.step_size is not None
        old = _lambda_of_step(plan, step, lam)
        return jnp.where(phase > 0, old, _damped(plan, step, options.step_size, old, updated()))

    if lam.shape[-1] > 1:
        new = damped_or_kept()
    else:  # with one lane, XLA vectorises the update only if a branch keeps it apart from the write
        new = loops.cond(any_in_batch((phase > 0) | is_damped), damped_or_kept, updated)
    new_lam = _with_rows(lam, new, step * len(new))

    def measure(zero: Scalar, so_far: Measurements) -> Measurements:
        # `zero` is the loop's index. Using it stops XLA from hoisting this work out of the loop.
        same_step, same_mus = step + zero, mus + zero.astype(mus.dtype)
        shift = functools.partial(shifted_as_in_mu, plan, options)
        # `unfused` computes the shift once, where XLA would repeat it in each operation on λ.
        step_lam = loops.unfused(zero == 0, shift, _lambda_of_step(plan, same_step, new_lam))
        rows = _measure_step(plan, same_step, same_mus, step_lam, options.temperature)
        return so_far.with_step(same_step, rows)

    # This loop runs once in phase 1 and not at all in phase 0. A `cond` would copy the arrays.
    return new_lam, loops.fori_loop(np.int32(0), phase, measure, measured)


def _measure_step(
    plan: Plan, step: Scalar, mus: OfSlots, lam: OfSlots, temperature: PerLane
) -> Measurements:
    """Measure one step's nodes and slots. Over all the steps, their terms add up to the value

    Σ_r (<b_r, θ_r − Σ_p λ_{r→p}> + ε c_r H(b_r)) + Σ_p ε c_p logsumexp((θ_p + Σ_r λ) / (ε c_p)).
    """
    schedule = plan.schedule
    # The step's nodes, padded with -1; each slot's node among them; and which are at position 0.
    members, node_of_slot, is_first_slot = at_step(
        (schedule.members, schedule.owners, schedule.is_first), step
    )
    scores, c_node, c_factor = at_step(
        (plan.scores, plan.node_counting, plan.factor_counting), step
    )
    beliefs, log_beliefs = node_beliefs(plan, step, mus, lam, temperature)
    by_state = beliefs * (
        finite(scores) - (temperature[None] * c_node)[:, None] * finite(log_beliefs)
    )
    node_terms = jnp.where(summed(beliefs) > 0, summed(by_state), -jnp.inf)[:, 0]

    # At any of its slots, λ + μ gives a factor's marginal and its logsumexp, which counts once.
    factor_temperature = temperature[None] * c_factor
    is_real = (node_of_slot < len(members) - 1)[:, None]  # slots that are padding get the last node
    marginals, logsumexps = softmax(lam + mus, factor_temperature)
    slot_beliefs = beliefs.at[node_of_slot].get(**IN_BOUNDS)
    factor_terms = jnp.where(is_first_slot[:, None], logsumexps[:, 0], 0)
    slot_terms = factor_terms - summed(slot_beliefs * finite(lam))[:, 0]
    terms = jnp.where(members[:, None] >= 0, node_terms, 0), jnp.where(is_real, slot_terms, 0)
    mismatches = jnp.where(is_real[:, None], marginals - slot_beliefs, 0)

    # The smaller a factor's total weight, the more of it may be owed to underflow. Only the slots
    # whose μ can be computed with probabilities (`can_underflow`) are at risk.
    is_at_risk = is_real if plan.can_underflow.all() else is_real & plan.can_underflow[:, None]
    minus_log_weights = jnp.where(is_at_risk, -finite(logsumexps[:, 0]) / factor_temperature, 0)
    summaries = (
        lane_sum(jnp.concatenate(terms)),
        lane_max(largest(abs(mismatches))),
        lane_max(minus_log_weights),
        lane_sum(summed(mismatches * mismatches)),
    )
    return Measurements(log_beliefs[None], jnp.stack(summaries)[None], mismatches)


def _damped(plan: Plan, step: Scalar, step_size: PerLane, old: OfSlots, new: OfSlots) -> OfSlots:
    """Move from the old λ towards the new, by the lane's step size times that of each node."""
    fraction = (step_size[None] * at_step(plan.step_sizes, step))[:, None]
    return jnp.where(new > -jnp.inf, fraction * new + (1 - fraction) * finite(old), new)


def _is_damped(plan: Plan, step_size: PerLane) -> Scalar:
    """Whether any node of any example takes less than its whole update."""
    return any_in_batch((step_size < 1).any() | (plan.step_sizes < 1).any())


def _over_steps(plan: Plan, take_step: Callable[[Scalar, T], T], start: T) -> T:
    """Apply `carry = take_step(step, carry)` for each schedule step in turn."""

    def one_step(carry: tuple[Scalar, T], _: None) -> tuple[tuple[Scalar, T], None]:
        return (carry[0] + 1, take_step(*carry)), None

    return loops.scan(one_step, (jnp.int32(0), start), length=plan.num_steps)[0][1]


def _by_slot(plan: Plan, step: Scalar, of_nodes: OfMembers) -> OfSlots:
    """Give each slot of a step the row of its node."""
    return of_nodes.at[at_step(plan.schedule.owners, step)].get(**IN_BOUNDS)


def _lambda_of_step(plan: Plan, step: Scalar, lam: Stored) -> OfSlots:
    """The messages are stored step after step, so one step's are a slice."""
    width = plan.counting_ratio.shape[1]
    return lax.dynamic_slice_in_dim(lam, step * width, width, allow_negative_indices=False)


def _with_rows(array: Array, rows: Array, start: Scalar) -> Array:
    return lax.dynamic_update_slice_in_dim(array, rows, start, 0, allow_negative_indices=False)
