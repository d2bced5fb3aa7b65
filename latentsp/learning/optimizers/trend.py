"""The step rule for a noisy objective, which follows its means over windows of whole epochs.

With minibatches or dropout, one step's value shows nothing of convergence. Besides the objective's
mean, a window has the mean of g · (w − w₀), where g is the gradient at a step's weights w, and w₀
the weights at the window's start. This *regret* is negative while the weights travel downhill. Once
they only jitter about an optimum, it is about twice what the jitter adds to the objective, and a
lower rate is the remedy.
"""

import math
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from latentsp.core.arrays import full
from latentsp.core.pytree import pytree, select, static
from latentsp.learning.optimizers.step_rules import (
    EvaluationPlan,
    EvaluationSummary,
    Iterate,
    StepDecision,
    accept_unless_failed,
)
from latentsp.learning.optimizers.stepper import dot

SHORTEST_WINDOW = 100  # steps; a longer window averages out more noise, but notices the end later
STREAM_WINDOW = 200  # steps; longer, since a stream has no epochs within which noise cancels
LEAST_TOLERANCE = 1e-3  # a smaller gain, as a fraction of the objective, is lost in the noise
REGRET_THRESHOLD = 5  # times the tolerance: a larger regret halves the rate, or doubles it if < 0
LEAST_RATE = 2**-10  # a floor under the halving, so that the weights never freeze
PATIENCE = 2  # windows in a row without a gain, after which a run may stop


def window_steps(epoch: float | None) -> int:
    """The steps in a window, given the steps in an epoch, or None for a stream.

    A window is whole epochs, so that the choice of minibatches adds no noise to its means.
    """
    if epoch is None:
        return STREAM_WINDOW
    return math.ceil(math.ceil(SHORTEST_WINDOW / epoch) * epoch)


class Means(NamedTuple):
    """What is averaged over a window. Saved states hold these fields by name."""

    value: Array  # the objective
    regret: Array  # gradient · (weights − the weights at the window's start)
    gradient: optax.Updates


class Trend(NamedTuple):
    """The history of a noisy run. Saved states hold these fields by name."""

    steps: Array  # taken so far in the current window
    origin: optax.Params  # the weights at the start of the current window
    sums: Means  # over the current window, not yet divided by `steps`
    last: Means  # of the last whole window
    best: Array  # the mean objective of the last window that made progress
    idle_windows: Array  # the number of windows since that one
    rate: Array  # a power of two, at most 1, which scales the steps of the default Adam

    @classmethod
    def fresh(cls, params: optax.Params) -> Self:
        zeros, count = jax.tree.map(lambda w: full(w.shape, 0), params), full((), 0, np.int32)
        means = Means(value=full((), 0), regret=full((), 0), gradient=zeros)
        return cls(count, zeros, means, means, full((), np.inf), count, full((), 1))

    def after_step(self, point: Iterate) -> Self:
        """Add one step's weights, value and gradient to the current window's sums."""
        params, gradient = optax.tree.cast((point.params, point.gradient), jnp.result_type(float))
        origin = select(self.steps == 0, params, self.origin)
        regret = dot(gradient, optax.tree.sub(params, origin))
        sums = optax.tree.add(self.sums, Means(point.value, regret, gradient))
        return self._replace(steps=self.steps + 1, origin=origin, sums=sums)

    def after_window(self, tolerance: Array) -> Self:
        """Close the current window: take its means, note any progress, and adapt the rate."""
        means = jax.tree.map(lambda x: x / self.steps.astype(float), self.sums)
        least_gain = tolerance * abs(means.value)
        # A negative regret means that the weights still travel downhill, and a positive one that
        # they jitter about an optimum.
        has_gained = (means.value < self.best - least_gain) | (means.regret < -least_gain)
        threshold = REGRET_THRESHOLD * least_gain
        jitters, travels = (sign * means.regret > threshold for sign in (1, -1))
        rate = self.rate * jnp.where(jitters, 0.5, jnp.where(travels, 2, 1))
        return self._replace(
            steps=0 * self.steps,
            sums=optax.tree.zeros_like(self.sums),
            last=means,
            best=jnp.where(has_gained, means.value, self.best),
            idle_windows=jnp.where(has_gained, 0, self.idle_windows + 1),
            rate=jnp.clip(rate, LEAST_RATE, 1),
        )


class ByWindowsState(NamedTuple):
    record: Trend  # the part that is saved for a resumed run
    evaluations: Array  # so far in this call of `train`


@pytree
class ByWindows:
    """The rule that takes every step with a finite objective, until the means stop falling.

    The training loop calls `init` once, `plan` before each evaluation, and `decide` after it.
    """

    temperature: Array
    tolerance: Array
    window: Array  # its length in steps
    least_steps: Array  # this call takes so many steps even if the objective has stopped falling
    sets_rate: bool = static()  # True for the default Adam; a user's optimizer keeps its own rate

    may_reject: ClassVar[bool] = False  # training never goes on after a rejected step

    def init(self, history: Trend) -> ByWindowsState:
        return ByWindowsState(history, evaluations=full((), 0, np.int32))

    def is_cooling(self, state: ByWindowsState) -> bool:
        """This rule stays at the user's temperature."""
        return False

    def plan(self, state: ByWindowsState) -> EvaluationPlan:
        """Evaluate next at the current weights plus `rate` times the optimizer's new update."""
        return EvaluationPlan(
            needs_update=state.evaluations > 0,  # the first evaluation is of the starting point
            rate=state.record.rate if self.sets_rate else full((), 1),
            temperature=self.temperature,
            effort=None,  # pass messages as far as the solver's settings say
            optimizer_arguments={},
        )

    def decide(
        self, state: ByWindowsState, result: EvaluationSummary, optimizer_state: optax.OptState
    ) -> tuple[ByWindowsState, StepDecision]:
        """Record the point that the step left, `result.origin`, and say whether to stop."""
        # A point is added only once a step has left it, so a resumed run adds none of them twice.
        has_begun = state.evaluations > 0
        trend = select(has_begun, state.record.after_step(result.origin), state.record)
        ends_window = has_begun & (trend.steps >= self.window)
        tolerance = jnp.maximum(self.tolerance, LEAST_TOLERANCE)
        trend = jax.lax.cond(ends_window, lambda: trend.after_window(tolerance), lambda: trend)

        # Stop after several windows without progress, unless a lower rate is about to be tried.
        tries_lower_rate = self.sets_rate & (trend.rate < state.record.rate)
        stops = ends_window & (trend.idle_windows >= PATIENCE) & ~tries_lower_rate
        stops &= state.evaluations >= self.least_steps
        decision = accept_unless_failed(result, has_begun)  # a failure ends the run
        decision = decision._replace(is_finished=decision.is_finished | stops)
        return ByWindowsState(trend, state.evaluations + 1), decision
