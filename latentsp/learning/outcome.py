"""The final status of a run under any optimizer but the default L-BFGS, which tests itself.

A run is *noisy* if its objective differs from step to step, as with minibatches or dropout. Its
step rule is then `ByWindows`, whose `record` is a `Trend`: means over windows of whole epochs. A
`Stepper` holds that rule, the optimizer and the regulariser.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.core.arrays import is_concrete, namespace, to_host
from latentsp.core.status import Status
from latentsp.learning.evaluation.sources import Source
from latentsp.learning.fit import Fit
from latentsp.learning.optimizers.preconditioner import Preconditioner
from latentsp.learning.optimizers.regulariser import Subgradient
from latentsp.learning.optimizers.stepper import Stepper, StepperState
from latentsp.learning.optimizers.stopping import LEAST_TOLERANCE, WINDOW, is_stationary
from latentsp.learning.optimizers.trend import ByWindows, Trend
from latentsp.learning.starting import preconditioner_for

DIVERGED_GROWTH = 10  # a run has diverged if it ends at this many times its first objective
# A noisy run cannot meet a tight tolerance, so it has these, as fractions of its objective.
NOISY_GAIN = 0.01  # the most that a step down its mean gradient may promise
NOISY_EXCESS = 0.02  # the most that the jitter of its weights may add


def _has_diverged(values: Array, steps: Array, is_noisy: bool) -> Array:
    """Whether the objective ended far above its start. `values[k]` is its value after k steps.

    A single step proves nothing. Nor does one minibatch, so in a noisy run the last few values must
    all be high.
    """
    xp = namespace(values, steps)  # NumPy, unless given JAX arrays
    ages = steps - np.arange(len(values), dtype=np.int32)  # negative after the last step
    num_recent = xp.minimum(WINDOW, steps // 2 + 1) if is_noisy else 1  # WINDOW is a few steps
    is_recent = (ages >= 0) & (ages < num_recent)
    rise = xp.where(is_recent, values, np.inf).min() - values[0]
    return (steps > 1) & (values[0] != 0) & (rise > (DIVERGED_GROWTH - 1) * abs(values[0]))


@jax.jit
def _has_small_gradient(
    stepper: Stepper, state: StepperState, preconditioner: Preconditioner, tolerance: Array
) -> Array:
    """Test the last gradient, or in a noisy run the mean gradient of the last whole window."""
    # `is_stationary` asks whether a cautious step would gain less than the relative tolerance. It
    # leaves out the pinned weights, which an L1 term holds at zero.
    subgradient = stepper.regulariser.subgradient(state.params, state.gradient)
    if not isinstance(stepper.rule, ByWindows):
        return is_stationary(state.value, subgradient, preconditioner, tolerance)
    means, tolerance = state.rule_state.record.last, jnp.maximum(tolerance, NOISY_GAIN)
    mean_subgradient = Subgradient(means.gradient, subgradient.is_pinned)
    return is_stationary(means.value, mean_subgradient, preconditioner, tolerance)


def _has_levelled(trend: Trend, steps: Array, tolerance: Array) -> Array:
    """Whether a noisy run's last window made no progress, and its weights jittered little."""
    # Only a window that ended within this call's `steps` counts, since the data may have changed.
    # `trend.steps` counts the steps since then, and `idle_windows` the windows without progress.
    ended_in_this_call = trend.steps < steps
    # The regret is the window's mean of gradient · (weights − its first weights). About an optimum,
    # that is roughly twice what the weights' jitter adds to the objective.
    jitter = trend.last.regret / 2
    allowed = namespace(trend, tolerance).maximum(tolerance, NOISY_EXCESS) * abs(trend.last.value)
    return ended_in_this_call & (trend.idle_windows > 0) & (jitter <= allowed)


def with_final_status(
    fit: Fit, stepper: Stepper, source: Source, state: StepperState, tolerance: Array
) -> Fit:
    """The fit, with the status OK if it has converged, or DIVERGED if it has diverged.

    A run has converged if its objective is flat, its messages have converged (`state.is_settled`),
    and its gradient is small. `source` holds the examples.
    """
    values, steps, status = to_host((fit.objective, fit.steps, fit.status))
    xp, is_noisy = namespace(values, tolerance), isinstance(stepper.rule, ByWindows)
    tolerance = xp.maximum(tolerance, LEAST_TOLERANCE)  # rounding could fail a tighter test
    if is_noisy:
        is_flat = _has_levelled(to_host(state.rule_state.record), steps, tolerance)
    else:
        last_change = abs(values[xp.maximum(steps - 1, 0)] - values[-1])
        is_flat = last_change <= tolerance * abs(values[-1])
    may_be_done = (status == Status.NOT_CONVERGED.value) & is_flat & to_host(state.is_settled)
    # Testing the gradient needs a costly preconditioner, so it is skipped where possible.
    if not is_concrete(may_be_done) or may_be_done:
        preconditioner = preconditioner_for(
            source, stepper.regulariser, state.params, stepper.rule.temperature, may_cool=False
        )
        is_small = to_host(_has_small_gradient(stepper, state, preconditioner, tolerance))
        status = xp.where(may_be_done & is_small, np.int32(Status.OK), status)
    has_no_error = status <= Status.NOT_CONVERGED.value
    has_diverged = has_no_error & _has_diverged(values, steps, is_noisy)
    status = xp.where(has_diverged, np.int32(Status.DIVERGED), status)
    return replace(fit, status=jax.device_put(status))
