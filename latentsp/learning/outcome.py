"""The status of a run whose optimizer has no stopping rule of its own."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from latentsp.core.arrays import is_concrete, namespace, to_host
from latentsp.core.status import Status
from latentsp.learning import default
from latentsp.learning.fit import Fit
from latentsp.learning.loop import Source
from latentsp.learning.metric import Metric
from latentsp.learning.stepper import Search, Stepper
from latentsp.learning.stopping import LEAST_TOLERANCE, WINDOW, is_stationary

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
    """The fit, as OK if it has converged on all of its data, and as DIVERGED if it has."""
    values, steps, status = to_host((fit.objective, fit.steps, fit.status))
    xp = namespace(values, tolerance)
    tolerance = xp.maximum(tolerance, LEAST_TOLERANCE)
    is_flat = abs(values[xp.maximum(steps - 1, 0)] - values[-1]) <= tolerance * abs(values[-1])
    may_be_done = (status == Status.NOT_CONVERGED.value) & is_flat & to_host(search.is_settled)
    if not is_noisy and (not is_concrete(may_be_done) or may_be_done):
        temperature = stepper.guard.temperature
        units = default.surveyed(source, stepper.penalty, search.params, temperature, False)
        is_done = may_be_done & to_host(_is_stationary(stepper, search, units, tolerance))
        status = xp.where(is_done, np.int32(Status.OK), status)
    has_diverged = (status <= Status.NOT_CONVERGED.value) & _has_diverged(values, steps, is_noisy)
    status = xp.where(has_diverged, np.int32(Status.DIVERGED), status)
    return replace(fit, status=jax.device_put(status))
