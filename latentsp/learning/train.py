"""Training: Program 2, from start to finish."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from latentsp.algorithms.solver import Solver
from latentsp.core.arrays import full, is_concrete
from latentsp.core.status import report
from latentsp.data import sharding
from latentsp.data.batches import Dataset
from latentsp.data.chunks import Chunked
from latentsp.data.mapping import ModelFunction
from latentsp.learning import loop
from latentsp.learning.fit import Fit, make_fit
from latentsp.learning.loop import Progress
from latentsp.learning.monitor import EarlyStopping, supervise
from latentsp.learning.sources import InMemory
from latentsp.learning.state import TrainState
from latentsp.learning.steppers import Stepper
from latentsp.learning.task_loss import TaskLossArgument
from latentsp.learning.trainer import Trainer, conclude, first_state, placed_afresh, prepare
from latentsp.model.counting import CountingArgument


def train(
    model: ModelFunction,
    params: Any,
    data: Dataset | Chunked | Iterator[Dataset],
    *,
    temperature: Any = 1.0,
    counting: CountingArgument = None,
    task_loss: TaskLossArgument = None,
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
    clamped_counting: CountingArgument = None,
    clamped_loss: TaskLossArgument = None,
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
    start = first_state(trainer, params, data, key) if state is None else state
    stepper, source, ready = prepare(trainer, params, data, start)

    def fit_so_far(reached: Progress, values: Any, losses: Any = ()) -> Fit:
        return make_fit(reached, *conclude(trainer, stepper, data, start, reached), values, losses)

    if is_concrete(stepper, source, ready):
        stopping = None
        if validation is not None:
            stopping = EarlyStopping(_held_out_loss(trainer, validation, stepper), patience)
        checks = stopping, callback, check_every, progress
        fit = supervise(stepper, source, ready, fit_so_far, max_steps, *checks)
    elif not isinstance(source, InMemory) or validation is not None or callback or progress:
        raise ValueError(
            "streams, several processes, validation, callbacks and progress need the host: call "
            "train outside jit and vmap"
        )
    else:
        fit = fit_so_far(
            *loop.run(stepper, source, ready, ready.first_step + max_steps, max_steps + 1)
        )
    report(fit.status, "train")
    return fit


def _held_out_loss(trainer: Trainer, data: Dataset, stepper: Stepper) -> Callable[[Any], float]:
    """The mean loss of these examples, with no regulariser and no dropout."""
    source, mesh = placed_afresh(trainer, data, None), trainer.mesh

    def mean_loss(params: Any) -> float:
        sums = source.value(params, stepper.temperature), full((), len(data))
        if mesh is not None and mesh.is_multi_process:
            sums = sharding.sum_over_processes(sums, mesh)
        return float(sums[0]) / float(sums[1])

    return mean_loss
