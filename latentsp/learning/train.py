"""Training: Program 2, from start to finish."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from jax import Array
from jax.sharding import Mesh

from latentsp.inference.counting import CountingOption
from latentsp.inference.infer import poison
from latentsp.inference.solver import Solver
from latentsp.inference.status import Status, is_concrete, report
from latentsp.learning import descent
from latentsp.learning.chunks import Chunked
from latentsp.learning.dataset import Dataset
from latentsp.learning.descent import Progress
from latentsp.learning.mapping import Model
from latentsp.learning.monitor import EarlyStopping, ProgressBar
from latentsp.learning.sources import host_evaluator, validation_loss
from latentsp.learning.task_loss import TaskLossOption
from latentsp.learning.trainer import Run, Trainer, TrainState
from latentsp.pytree import pytree

# Outside jit, the loop returns to the host to notice Ctrl-C and show progress. Each return copies
# the state and allocates anew, so stretches grow to this share of the run, within these seconds.
STRETCH_SHARE, STRETCH_SECONDS, MAX_STRETCH = 0.1, (0.5, 5.0), 1024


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


def train(
    model: Model,
    params: ArrayTree,
    data: Dataset | Chunked | Iterator[Dataset],
    *,
    temperature: Any = 1.0,
    counting: CountingOption = None,
    task_loss: TaskLossOption = None,
    regularization: Any = 1.0,
    norm: float = 2,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    key: Array | None = None,
    solver: Solver | None = None,
    sweeps_per_step: Any = 20,
    max_steps: int = 500,
    state: TrainState | None = None,
    mesh: Mesh | None = None,
    clamped_counting: CountingOption = None,
    clamped_loss: TaskLossOption = None,
    hidden_temperature: Any = None,
    criterion: str = "program",
    keep_messages: bool = True,
    tolerance: Any = 1e-5,
    validation: Dataset | None = None,
    patience: int = 5,
    callback: Callable[[Fit], bool | None] | None = None,
    check_every: int = 10,
    progress: bool = False,
) -> Fit:
    """Minimise Program 1: (C / p) ‖w‖_p^p plus the weighted sum of the examples' `loss`.

    Each step solves the clamped problems, sweeps the free ones, and moves the weights. Messages are
    kept from step to step. Ctrl-C returns the last finished step, with status INTERRUPTED.

    Args:
        model: `model(params, x)` gives one example's potentials. If it has a parameter called
            `key`, it gets a new random key for each example and step, and None in prediction.
        params: any pytree of floating-point arrays.
        data: from `dataset` or `chunked`; or an iterator of data sets, each one step's minibatch.
        temperature, counting, task_loss, clamped_counting, clamped_loss, hidden_temperature:
            as for `loss`.
        regularization: C; a number, or a tree of them that is a prefix of `params`.
        norm: p ≥ 1. With 1, weights become exactly zero.
        optimizer: any optax optimizer, which runs for `max_steps`. The default is an L-BFGS that
            stops by itself; with minibatches or random keys it is Adam with a decaying rate.
        batch_size: examples for each step, by default all.
        key: seeds the minibatches and the model's keys.
        solver: for the clamped problems, and the tolerance of the free ones. By default 100 sweeps
            and 1e-3; with `criterion="marginals"`, 10 unrolled sweeps.
        sweeps_per_step: the most sweeps of the free problems in one evaluation; None is the
            solver's. It applies only where messages are kept.
        max_steps: the most steps to take in this call.
        state: an earlier fit's, to resume from.
        mesh: spreads the examples over its axis "data".
        criterion: "program" for `loss`, or "marginals" for `marginal_loss`.
        keep_messages: False starts each visit from fresh messages, which saves their memory.
        tolerance: the default optimizer stops when ten steps gain less than this share.
        validation: held-out data. Training stops after `patience` checks without a new best loss.
        callback: called with the `Fit` so far at each check; it may return True to stop.
        check_every: steps between checks.
        progress: show a progress bar; needs the extra "progress".
    """
    for name, value, least in (
        ("max_steps", max_steps, 0),
        ("patience", patience, 1),
        ("check_every", check_every, 1),
    ):
        if not isinstance(value, int | np.integer) or value < least:
            raise ValueError(f"{name} must be a fixed integer of at least {least}; got {value!r}")
    trainer = Trainer(
        model,
        temperature=temperature,
        counting=counting,
        task_loss=task_loss,
        regularization=regularization,
        norm=norm,
        optimizer=optimizer,
        batch_size=batch_size,
        solver=solver,
        sweeps_per_step=sweeps_per_step,
        mesh=mesh,
        clamped_counting=clamped_counting,
        clamped_loss=clamped_loss,
        hidden_temperature=hidden_temperature,
        criterion=criterion,
        keep_messages=keep_messages,
        tolerance=tolerance,
    )
    run = Run(trainer, params, data, state, key)
    evaluate = host_evaluator(run, data)
    if is_concrete(run.progress, run.stepper, run.objective, run.data, run.key):
        stopping = (
            None
            if validation is None
            else EarlyStopping(validation_loss(run, validation), patience)
        )
        fit = _supervise(
            run,
            evaluate,
            max_steps,
            stopping,
            callback,
            check_every,
            ProgressBar(max_steps, progress),
        )
    elif evaluate or validation is not None or callback or progress:
        raise ValueError(
            "streams, several processes, validation, callbacks and progress need the host: call "
            "train outside jit and vmap"
        )
    else:
        fit = _fit(run, *run.compiled(run.progress, run.start.step + max_steps, max_steps + 1))
    report(fit.status, "train")
    return fit


@jax.jit
def _extend(values: Array, steps: Array, last: Array, status: Array) -> Array:
    return poison(status, jnp.where(jnp.arange(len(values)) <= steps, values, last))


def _fit(run: Run, progress: Progress, values: Any, validation: list[float] | None = None) -> Fit:
    state, status = run.state(progress), run.status(progress)
    steps = state.step - run.start.step
    objective = _extend(values, steps, progress.value, status)
    return Fit(
        progress.search.params, state, steps, status, objective, jnp.array(validation or [], float)
    )


def _supervise(
    run: Run,
    evaluate: Callable | None,
    max_steps: int,
    stopping: EarlyStopping | None,
    callback: Callable[[Fit], bool | None] | None,
    check_every: int,
    bar: ProgressBar,
) -> Fit:
    """Run in stretches, with the checks between them. Their lengths do not affect the result."""
    progress, start = run.progress, int(run.start.step)
    values = np.zeros(max_steps + 1, progress.value.dtype)
    history = stopping.history if stopping else None
    done, stretch, status, first = -1, 1, None, time.perf_counter()

    def absorb(latest: Progress, new: Any) -> int:
        reached = int(latest.step) - start
        values[done + 1 : reached + 1] = np.asarray(new)[: reached - done]
        return reached

    pending: tuple[Progress, Any] = progress, []
    try:
        while done < max_steps and not progress.is_finished and status is None:
            goal = min(done + stretch, max_steps)
            if stopping or callback:
                goal = min(goal, (done // check_every + 1) * check_every)
            began = time.perf_counter()
            if evaluate:
                pending = descent.run_on_host(run.stepper, evaluate, progress, start + done + 1)
            else:
                pending = run.compiled(progress, start + goal, MAX_STRETCH)
            progress, done = pending[0], absorb(*pending)
            now = time.perf_counter()
            is_quick = now - began < np.clip(STRETCH_SHARE * (now - first), *STRETCH_SECONDS)
            stretch = min(2 * stretch, MAX_STRETCH) if is_quick else max(1, stretch // 2)
            bar.show(done, float(progress.value))
            is_check = done % check_every == 0 or done == max_steps or progress.is_finished
            if is_check and progress.status < Status.INFEASIBLE:
                if stopping and stopping.should_stop(progress.search.params):
                    status = Status.OK
                if callback and done > 0 and callback(_fit(run, progress, values, history)):
                    status = Status.OK
    except KeyboardInterrupt:
        progress, done, status = pending[0], absorb(*pending), Status.INTERRUPTED
        if callback and done > 0:
            callback(_fit(run, progress._replace(status=jnp.int32(status)), values, history))
    finally:
        bar.close()
    fit = _fit(
        run,
        progress if status is None else progress._replace(status=jnp.int32(status)),
        values,
        history,
    )
    return (
        fit
        if stopping is None or stopping.best_params is None
        else replace(fit, params=stopping.best_params)
    )
