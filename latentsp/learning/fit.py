"""What training returns."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.inference.infer import poison
from latentsp.inference.summary import summary
from latentsp.learning.descent import Progress
from latentsp.learning.trainer import Run, TrainState
from latentsp.pytree import pytree


@pytree
class Fit:
    """The result of `train`.

    Attributes:
        params: the trained parameters; with `validation`, those that did best on it.
        state: pass it to `train`, with `params`, to go on exactly where this run stopped.
        steps: how many this call took.
        status: a `Status` value.
        objective: (max_steps + 1,) Program 1 at the start and after each step; the last value
            repeats after a stop. A minibatch's value is scaled up to the whole data set.
        validation: the mean held-out loss at each check; empty without `validation`.
    """

    params: Any
    state: TrainState
    steps: Array
    status: Array
    objective: Array
    validation: Array

    __repr__ = summary


@jax.jit
def _history(values: Array, first: Array, step: Array, last: Array, status: Array) -> tuple:
    steps = step - first
    return steps, poison(status, jnp.where(jnp.arange(len(values)) <= steps, values, last))


def fit_so_far(run: Run, progress: Progress, values: Any, validation: Sequence[float] = ()) -> Fit:
    state, status = run.conclude(progress)
    steps, objective = _history(values, run.start.step, state.step, progress.value, status)
    losses = jax.device_put(np.array(validation, objective.dtype))
    return Fit(progress.search.params, state, steps, status, objective, losses)
