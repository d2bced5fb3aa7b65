"""Training: Program 2, from start to finish."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optax
from chex import ArrayTree
from jax import Array
from jax.sharding import Mesh

from latentsp.inference.counting import CountingOption
from latentsp.inference.solver import Solver
from latentsp.inference.status import is_concrete, report
from latentsp.learning.batches import Dataset
from latentsp.learning.chunks import Chunked
from latentsp.learning.fit import Fit, fit_so_far
from latentsp.learning.mapping import Model
from latentsp.learning.monitor import EarlyStopping, supervise
from latentsp.learning.sources import host_evaluator, validation_loss
from latentsp.learning.task_loss import TaskLossOption
from latentsp.learning.trainer import Run, Trainer, TrainState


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
        stopping = None
        if validation is not None:
            stopping = EarlyStopping(validation_loss(run, validation), patience)
        fit = supervise(run, evaluate, max_steps, stopping, callback, check_every, progress)
    elif evaluate or validation is not None or callback or progress:
        raise ValueError(
            "streams, several processes, validation, callbacks and progress need the host: call "
            "train outside jit and vmap"
        )
    else:
        last_step = run.start.step + max_steps
        fit = fit_so_far(run, *run.compiled(run.progress, last_step, max_steps + 1))
    report(fit.status, "train")
    return fit
