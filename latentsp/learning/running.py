"""One call of `train`: any stages of self-training, then the loop, and the status at its end.

A `Trainer` holds the options of `train`, and a `TrainState` is what an earlier call left to resume
from. A run is *noisy* if its objective varies from step to step, as with minibatches or dropout.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax import Array

from latentsp.core.arrays import as_array, is_concrete, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.meshes import without_ambient_mesh
from latentsp.core.status import Status, flag, worst
from latentsp.data.batches import Dataset
from latentsp.data.regrouping import by_shared_graph
from latentsp.learning import loop, self_training
from latentsp.learning.criteria.marginal import TRUNCATED
from latentsp.learning.evaluation.examples import Params
from latentsp.learning.evaluation.sources import Source
from latentsp.learning.fit import Fit, make_fit, with_settings
from latentsp.learning.loop import Progress
from latentsp.learning.monitor import supervise
from latentsp.learning.optimizers.descent import Descent
from latentsp.learning.options import TrainingData
from latentsp.learning.outcome import with_final_status
from latentsp.learning.preparation import may_be_exact, prepare
from latentsp.learning.state import TrainState, named
from latentsp.learning.trainer import Trainer
from latentsp.learning.validation import EarlyStopping, HeldOut


class Checks(NamedTuple):
    """The arguments of `train` that say what the host does between steps."""

    validation: Dataset | None = None
    patience: int = 5
    callback: Callable[[Fit], bool | None] | None = None
    check_every: int = 10
    progress: bool = False


def _check_counts(max_steps: int | None, checks: Checks) -> None:
    for name, value, least in (
        ("max_steps", 0 if max_steps is None else max_steps, 0),
        ("patience", checks.patience, 1),
        ("check_every", checks.check_every, 1),
    ):
        if not isinstance(value, int | np.integer) or value < least:
            raise ValueError(f"{name} must be a fixed integer of at least {least}; got {value!r}")


def _check_labels(source: Source) -> HostOrDevice:
    """Whether the source of examples has any label. If not, raise, unless they are traced."""
    if is_concrete(has_labels := source.has_labels()) and not has_labels:
        raise ValueError(
            "there is nothing to learn from: every label is unknown, or belongs to an example of "
            "weight 0"
        )
    return as_array(has_labels)


@without_ambient_mesh  # ignores any `jax.set_mesh`, since training places its arrays itself
def run_in_stages(
    trainer: Trainer,
    params: Params,
    data: TrainingData,
    state: TrainState | None,
    key: Array | None,
    max_steps: int | None,
    checks: Checks,
) -> tuple[Fit, bool]:
    """Train. Returns the fit, and whether it stopped unconverged only because the caller said so.

    Where labels are only tags or proportions, a *teacher* is trained first: the model without its
    edges. The teacher labels the variables, and the last stage trains the whole model on that.
    """
    _check_counts(max_steps, checks)
    teacher, teacher_status = None, Status.OK
    if isinstance(state, TrainState) and isinstance(data, Dataset) and is_concrete(data, state):
        teacher = self_training.stored_teacher(state, params)  # None if the resumed run had none
    elif state is None and max_steps != 0 and self_training.needs_teacher(trainer, params, data):
        assert isinstance(data, Dataset)

        def stage(trainer: Trainer, params: Params) -> Fit:
            return _run(trainer, params, data, None, key, None, Checks(progress=checks.progress))[0]

        teacher_fit = self_training.trained_teacher(stage, trainer, params, data)
        teacher_status = Status(int(teacher_fit.status))
        # Statuses are ordered by severity, and one above INTERRUPTED is a failure. The teacher is
        # then dropped, and the run on the given labels meets the same failure and reports it.
        if teacher_status <= Status.INTERRUPTED:
            teacher = teacher_fit.params
            params = self_training.starting_point(trainer, teacher, params, data)
    if teacher is not None:
        assert isinstance(data, Dataset)
        data = self_training.with_pseudo_labels(trainer, teacher, data)
    if teacher_status == Status.INTERRUPTED:  # take no more steps, but give a state to resume from
        fit, _ = _run(trainer, params, data, None, key, 0, Checks(), teacher)
        return replace(fit, status=teacher_fit.status), False
    return _run(trainer, params, data, state, key, max_steps, checks, teacher)


def _run(
    trainer: Trainer,
    params: Params,
    data: TrainingData,
    state: TrainState | None,
    key: Array | None,
    max_steps: int | None,
    checks: Checks,
    teacher: Params | None = None,
) -> tuple[Fit, bool]:
    """One stage, with the results of `run_in_stages`. `teacher` is only recorded in the state."""
    if may_be_exact(trainer, state) and isinstance(data, Dataset) and is_concrete(data):
        data = by_shared_graph(data)  # exact inference is quicker on examples that share a graph
    run = prepare(trainer, params, data, state, key, max_steps)
    # The stepper is the optimizer with the rule that accepts its steps. The source holds the
    # examples, and evaluates the objective on them.
    stepper, source = run.stepper, run.source
    has_labels = _check_labels(source)
    # The fit records the solver with which to predict. A loss on the marginals trains for those of
    # a fixed number of sweeps, `TRUNCATED` by default, so prediction must take the same number.
    solver = trainer.solver or (TRUNCATED if trainer.criterion == "marginals" else None)

    def fit_so_far(
        progress: Progress, objectives: HostOrDevice, held_out_losses: Sequence[float] = ()
    ) -> Fit:
        """The result if the run ended at `progress`, which is the carry of the training loop."""
        state, status = run.conclude(progress)
        # A state holds the teacher's parameters as `named` gives them: a flat dict by their paths.
        state = replace(state, teacher=None if teacher is None else named(teacher))
        status = worst(to_host(status), flag(~has_labels, Status.BAD_LABELS))
        fit = make_fit(progress, state, status, objectives, held_out_losses)
        return with_settings(fit, trainer.temperature, trainer.counting, solver, source.is_exact)

    validation, patience, callback, check_every, shows_progress = checks
    is_stopped = False  # by the caller, and not by a test of convergence
    if is_concrete(stepper, source, run.start):  # the host can run the loop, and check on it
        early_stopping = None
        if validation is not None:
            temperature = stepper.rule.temperature
            held_out = HeldOut(run.place_held_out, validation, temperature, trainer.mesh)
            early_stopping = EarlyStopping(held_out.mean_loss, patience, run.steps_per_epoch or 0)
        # A noisy run's default limit is far off, so its objectives are cut to the steps it took.
        trims = max_steps is None and run.is_noisy
        between_steps = early_stopping, callback, check_every, shows_progress
        fit, reached, is_stopped = supervise(
            stepper, source, run.start, fit_so_far, run.max_steps, trims, *between_steps
        )
    elif not source.is_traceable or validation is not None or callback or shows_progress:
        raise ValueError(
            "streams, several processes, validation, callbacks and progress need the host: call "
            "train outside jit and vmap"
        )
    else:  # under `jit` or `vmap`, the whole run is one traced loop
        reached, objectives = loop.run(
            stepper, source, run.start, run.start.last_step, run.max_steps + 1
        )
        fit = fit_so_far(reached, objectives)
    if isinstance(data, Iterator):  # a stream's labels are known only once it has been read
        _check_labels(source)
    # Only `Descent`, the rule of the default L-BFGS, decides the status as it goes. Any other run
    # is judged here, from the last weights and gradient in `reached.search`. It was meant to end if
    # the caller chose its optimizer or its length, or its stream ran out.
    if not isinstance(stepper.rule, Descent):
        fit = with_final_status(
            fit, stepper, source, reached.search, as_array(trainer.tolerance, float)
        )
        is_stopped |= trainer.optimizer is not None or max_steps is not None or run.has_run_out
    return fit, bool(is_stopped and is_concrete(fit) and fit.status == Status.NOT_CONVERGED)
