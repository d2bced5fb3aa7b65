"""The status of a run whose optimizer has no stopping rule of its own."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from latentsp.core.arrays import is_concrete, namespace, to_host
from latentsp.core.status import Status
from latentsp.learning import default
from latentsp.learning.descent import LEAST_TOLERANCE, WINDOW, is_stationary
from latentsp.learning.fit import Fit
from latentsp.learning.loop import Source
from latentsp.learning.metric import Metric
from latentsp.learning.stepper import Search, Stepper

GROWTH = 10  # of the objective over the whole run, that counts as divergence


def _has_diverged(values: Array, steps: Array, is_noisy: bool) -> Array:
    """One step proves nothing. Nor does one minibatch, so the last few must all be high."""
    xp, ages = namespace(values, steps), steps - np.arange(len(values), dtype=np.int32)
    is_recent = (ages >= 0) & (ages < (xp.minimum(WINDOW, steps // 2 + 1) if is_noisy else 1))
    rise = xp.where(is_recent, values, np.inf).min() - values[0]
    return (steps > 1) & (values[0] != 0) & (rise > (GROWTH - 1) * abs(values[0]))


@jax.jit
def _is_stationary(stepper: Stepper, search: Search, units: Metric, tolerance: Array) -> Array:
    slopes = stepper.penalty.slopes(search.params, search.gradient)
    return is_stationary(search.value, slopes, units, tolerance)


def judged(
    fit: Fit, stepper: Stepper, source: Source, search: Search, tolerance: Any, is_noisy: bool
) -> Fit:
    values, steps, status, is_settled, tolerance = to_host(
        (fit.objective, fit.steps, fit.status, search.is_settled, tolerance)
    )
    xp = namespace(values, status, tolerance)
    is_running = status <= Status.NOT_CONVERGED.value
    change = abs(values[xp.maximum(steps - 1, 0)] - values[-1])
    is_flat = change <= xp.maximum(tolerance, LEAST_TOLERANCE) * abs(values[-1])
    may_be_done = (status == Status.NOT_CONVERGED.value) & is_flat & is_settled
    if not is_noisy and (not is_concrete(may_be_done) or may_be_done):
        units = default.surveyed(
            source, stepper.penalty, search.params, stepper.guard.temperature, False
        )
        is_done = may_be_done & to_host(_is_stationary(stepper, search, units, tolerance))
        status = xp.where(is_done, np.int32(Status.OK), status)
    status = xp.where(
        is_running & _has_diverged(values, steps, is_noisy), np.int32(Status.DIVERGED), status
    )
    return replace(fit, status=jax.device_put(status))
