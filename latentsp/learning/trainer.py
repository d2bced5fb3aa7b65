"""The options of training, and its single step."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh

from latentsp.algorithms.solver import Solver
from latentsp.core.meshes import placing_its_arrays
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree
from latentsp.core.status import Status, poison, report
from latentsp.data.batches import Dataset, check_dataset
from latentsp.data.mapping import ModelFunction
from latentsp.learning import loop
from latentsp.learning.preparation import prepare
from latentsp.learning.state import TrainState
from latentsp.learning.task_loss import TaskLossArgument
from latentsp.model.counting import CountingArgument


@pytree
class StepInfo:
    """The third result of `Trainer.update`.

    Attributes:
        objective: Program 1 after the step.
        converged: whether the default optimizer has nothing left to gain.
        status: a `Status` value, OK unless the step failed.
    """

    objective: Array
    converged: Array
    status: Array

    __repr__ = brief_repr


@dataclass(frozen=True)
class Trainer:
    """The options of `train`, with its step exposed as `init` and `update`. Both can be jitted.

    Each `update` evaluates the objective at its start as well as at its end, so that the data may
    change between calls. `train` avoids that repetition.
    """

    model: ModelFunction
    _: KW_ONLY
    temperature: Any = 1.0
    counting: CountingArgument = None
    task_loss: TaskLossArgument = None
    regularization: Any = 1.0
    norm: float = 2
    optimizer: optax.GradientTransformation | None = None
    batch_size: int | None = None
    solver: Solver | None = None
    sweeps_per_step: Any = 20
    mesh: Mesh | None = None
    clamped_counting: CountingArgument = None
    clamped_loss: TaskLossArgument = None
    hidden_temperature: Any = None
    criterion: str = "program"
    keep_messages: bool = True
    tolerance: Any = 1e-5
    l1: Any = 0.0

    @placing_its_arrays
    def init(self, params: Any, data: Dataset, key: Array | None = None) -> TrainState:
        """The state before the first step."""
        check_dataset(data)
        run = prepare(self, params, data, None, key, 0)
        return run.conclude(run.start)[0]

    @placing_its_arrays
    def update(
        self, params: Any, state: TrainState, data: Dataset
    ) -> tuple[Any, TrainState, StepInfo]:
        """One step of Program 2."""
        check_dataset(data)
        if self.mesh is not None and self.mesh.is_multi_process:
            raise ValueError(
                "a mesh of several processes needs train, which sums over them on the host"
            )
        run = prepare(self, params, data, state, None, 1)
        progress, _ = loop.run(run.stepper, run.source, run.start, run.start.last_step, 2)
        state, status = run.conclude(progress)
        status = jnp.where(status == Status.NOT_CONVERGED.value, Status.OK.value, status)
        report(status, "update")
        converged = progress.is_finished & (status == Status.OK.value)
        info = StepInfo(poison(status, progress.value), converged, status)
        return progress.search.variables, state, info
