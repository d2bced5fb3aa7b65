"""`Trainer`: training one step at a time, for callers who write the loop themselves."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from latentsp.core.meshes import without_ambient_mesh
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree
from latentsp.core.status import Status, nan_on_bad_input, report
from latentsp.data.batches import Dataset, check_dataset
from latentsp.learning import loop
from latentsp.learning.evaluation.examples import Params
from latentsp.learning.options import TrainingOptions
from latentsp.learning.preparation import prepare
from latentsp.learning.state import TrainState


@pytree
class StepInfo:
    """The third result of `Trainer.update`.

    Attributes:
        objective: what `train` minimises, with the regulariser, after the step.
        converged: whether the default L-BFGS has nothing left to gain.
        status: a `Status` value, OK unless the step failed.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]}, [[0, -1, 1]])
    >>> params = {"unary": np.zeros((3, 2)), "edges": np.zeros((2, 2))}
    >>> trainer = lsp.Trainer(lsp.linear)
    >>> *_, info = trainer.update(params, trainer.init(params, data), data)
    >>> bool(info.converged), lsp.Status(int(info.status)).name
    (False, 'OK')
    """

    objective: Array
    converged: Array
    status: Array

    __repr__ = brief_repr


@dataclass(frozen=True)
class Trainer(TrainingOptions):
    """The options of `train`, with its step exposed as `init` and `update`. Both can be jitted.

    Each `update` evaluates the objective at its start as well as at its end, so that the data may
    change between calls. `train` avoids that repetition.

    Args:
        model, temperature, counting, task_loss, regularization, norm, optimizer, batch_size,
            solver, sweeps_per_step, mesh, clamped_counting, clamped_loss, hidden_temperature,
            criterion, keep_messages, tolerance, l1: as for `train`. The methods check them.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]}, [[0, -1, 1]])
    >>> params = {"unary": np.zeros((3, 2)), "edges": np.zeros((2, 2))}
    >>> trainer = lsp.Trainer(lsp.linear)
    >>> state = trainer.init(params, data)
    >>> for _ in range(3):
    ...     params, state, info = trainer.update(params, state, data)
    >>> int(state.step)
    3
    """

    @without_ambient_mesh  # ignores any `jax.set_mesh`, since training places its arrays itself
    def init(self, params: Params, data: Dataset, key: Array | None = None) -> TrainState:
        """Prepare for the first step.

        Args:
            params, key: as for `train`.
            data: from `dataset`, with labels.

        Returns:
            A `TrainState`.

        Raises:
            ValueError: if an option is out of range, or the data set has no labels.
            TypeError: if `params` holds anything but floats, or `data` is not a `Dataset`.

        >>> import numpy as np
        >>> import latentsp as lsp
        >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]}, [[0, -1, 1]])
        >>> params = {"unary": np.zeros((3, 2)), "edges": np.zeros((2, 2))}
        >>> int(lsp.Trainer(lsp.linear).init(params, data).step)
        0
        """
        check_dataset(data)
        run = prepare(self, params, data, state=None, key=key, steps=0)
        state, _ = run.conclude(run.start)  # the loop's first carry, in the form that can be saved
        return state

    @without_ambient_mesh  # ignores any `jax.set_mesh`, since training places its arrays itself
    def update(
        self, params: Params, state: TrainState, data: Dataset
    ) -> tuple[Params, TrainState, StepInfo]:
        """Take one step: pass messages with and without the labels, and move the weights.

        Args:
            params: the current parameters.
            state: from `init`, the last `update`, or a `Fit`.
            data: from `dataset`. If its shapes have changed, kept messages start afresh.

        Returns:
            The new parameters, the new `TrainState`, and a `StepInfo`.

        Raises:
            ValueError: as for `init`; for another optimizer's state, or a multi-process mesh.
            TypeError: as for `init`.

        >>> import numpy as np
        >>> import latentsp as lsp
        >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]}, [[0, -1, 1]])
        >>> params = {"unary": np.zeros((3, 2)), "edges": np.zeros((2, 2))}
        >>> trainer = lsp.Trainer(lsp.linear)
        >>> params, state, info = trainer.update(params, trainer.init(params, data), data)
        >>> bool(info.objective < np.log(4))  # where it began
        True
        """
        check_dataset(data)
        if self.mesh is not None and self.mesh.is_multi_process:
            raise ValueError(
                "a mesh of several processes needs train, which sums over them on the host"
            )
        run = prepare(self, params, data, state, key=None, steps=1)
        # The loop records two values: the objective before the step, and after it.
        progress, _ = loop.run(run.stepper, run.source, run.start, run.start.last_step, 2)
        state, status = run.conclude(progress)
        # One step is not expected to converge, so that is no failure.
        status = jnp.where(status == Status.NOT_CONVERGED.value, Status.OK.value, status)
        report(status, "update")  # raises for bad input and warns of other failures, unless traced
        converged = progress.is_finished & (status == Status.OK.value)
        info = StepInfo(nan_on_bad_input(status, progress.value), converged, status)
        # `search.variables` is the new weights, with any running statistics put back among them.
        return progress.search.variables, state, info
