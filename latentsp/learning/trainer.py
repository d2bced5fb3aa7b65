"""What to optimise and how, and the single step."""

import warnings
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from jax import Array
from jax.sharding import Mesh

from latentsp.inference.counting import CountingOption
from latentsp.inference.engine import check_temperature
from latentsp.inference.infer import not_differentiable, poison
from latentsp.inference.solver import Solver, check_solver
from latentsp.inference.status import Status, flag, is_concrete, report, worst
from latentsp.inference.summary import summary
from latentsp.learning import descent, sharding
from latentsp.learning.batches import Dataset, map_batches
from latentsp.learning.descent import Progress
from latentsp.learning.lbfgs import Lbfgs
from latentsp.learning.losses import TRUNCATED
from latentsp.learning.mapping import Model, takes_key
from latentsp.learning.objective import Objective, Store
from latentsp.learning.penalty import Penalty, check_penalty
from latentsp.learning.steppers import OptaxStepper
from latentsp.learning.task_loss import TaskLossOption
from latentsp.learning.terms import Criterion, check_criterion
from latentsp.pytree import pytree

TRAINING_SOLVER = Solver(max_sweeps=100, tolerance=1e-3)
STOCHASTIC_DEFAULT = optax.adam(lambda step: 0.01 / jnp.sqrt(1 + step / 200))


@pytree
class TrainState:
    """All that training needs to go on, apart from the parameters. Only `step` is public."""

    step: Array
    key: Array  # raw key data
    optimizer: tuple[Array, ...]  # flat, so that a file of any optimizer's state needs no classes
    messages: tuple[Array, ...]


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

    __repr__ = summary


@dataclass(frozen=True)
class Trainer:
    """The options of `train`, with its step exposed as `init` and `update`. Both can be jitted.

    Each `update` evaluates the objective at its start as well as at its end, so that the data may
    change between calls. `train` avoids that repetition.
    """

    model: Model
    _: KW_ONLY
    temperature: Any = 1.0
    counting: CountingOption = None
    task_loss: TaskLossOption = None
    regularization: Any = 1.0
    norm: float = 2
    optimizer: optax.GradientTransformation | None = None
    batch_size: int | None = None
    solver: Solver | None = None
    sweeps_per_step: Any = 20
    mesh: Mesh | None = None
    clamped_counting: CountingOption = None
    clamped_loss: TaskLossOption = None
    hidden_temperature: Any = None
    criterion: str = "program"
    keep_messages: bool = True
    tolerance: Any = 1e-5

    def init(self, params: ArrayTree, data: Dataset, key: Array | None = None) -> TrainState:
        """The state before the first step."""
        params = _check_params(params)
        store = objective_for(self, data).cold_store(data)
        return _first_state(_stepper_for(self, params), params, store, key)

    def update(
        self, params: ArrayTree, state: TrainState, data: Dataset
    ) -> tuple[ArrayTree, TrainState, StepInfo]:
        """One step of Program 2."""
        if self.mesh is not None and self.mesh.is_multi_process:
            raise ValueError(
                "a mesh of several processes needs train, which sums over them on the host"
            )
        run = Run(self, params, data, state)
        progress, _ = run.compiled(run.progress, state.step + 1, 2)
        state, status = run.conclude(progress)
        status = jnp.where(status == Status.NOT_CONVERGED, 0, status)
        report(status, "update")
        converged = progress.is_finished & (status == Status.OK)
        info = StepInfo(poison(status, progress.value), converged, status)
        return progress.search.params, state, info


def _check_params(params: ArrayTree) -> Any:
    def check(path: tuple, leaf: Any) -> Array:
        is_array = isinstance(leaf, float | np.ndarray | np.floating | Array)
        if not is_array or not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is not an array of floats; keep what is not "
                "trained out of params, and let the model close over it"
            )
        return jnp.asarray(leaf, jnp.result_type(leaf))

    if not jax.tree.leaves(params):
        raise ValueError("params holds no arrays to train")
    return jax.tree.map_with_path(check, params)


def _stepper_for(trainer: Trainer, params: Any, is_stream: bool = False) -> Lbfgs | OptaxStepper:
    penalty = check_penalty(params, trainer.regularization, trainer.norm)
    temperature = check_temperature(trainer.temperature)
    is_noisy = is_stream or trainer.batch_size is not None or takes_key(trainer.model)
    if trainer.optimizer is None and not is_noisy:
        return Lbfgs(penalty, temperature, check_temperature(trainer.tolerance, "tolerance"))
    return OptaxStepper(penalty, temperature, trainer.optimizer or STOCHASTIC_DEFAULT)


def _criterion(trainer: Trainer, graph: Any, keep_messages: bool) -> Criterion:
    if trainer.criterion not in ("program", "marginals"):
        raise ValueError(f'criterion must be "program" or "marginals"; got {trainer.criterion!r}')
    is_marginal = trainer.criterion == "marginals"
    options = trainer.clamped_counting, trainer.clamped_loss, trainer.hidden_temperature
    if is_marginal and any(option is not None for option in (trainer.task_loss, *options)):
        raise ValueError(
            'criterion="marginals" has no task loss, clamped problem or hidden temperature'
        )
    solver = trainer.solver or (TRUNCATED if is_marginal else TRAINING_SOLVER)
    checked = check_criterion(
        graph, trainer.temperature, trainer.counting, trainer.task_loss, solver, *options
    )
    if is_marginal:
        return replace(checked, is_marginal=True)
    free, clamped = (replace(half, first_order=True) for half in (checked.free, checked.clamped))
    if trainer.sweeps_per_step is not None and keep_messages:
        if is_concrete(trainer.sweeps_per_step) and not trainer.sweeps_per_step >= 1:
            raise ValueError(
                f"sweeps_per_step must be at least 1, or None; got {trainer.sweeps_per_step}"
            )
        free = replace(
            free, solver=check_solver(replace(solver, max_sweeps=trainer.sweeps_per_step))
        )
    return replace(checked, free=free, clamped=clamped)


def objective_for(trainer: Trainer, data: Dataset) -> Objective:
    if not isinstance(data, Dataset):
        raise TypeError(f"expected a data set made by latentsp.dataset; got {type(data).__name__}")
    if data.buckets[0].batches[0].labels is None:
        raise ValueError("the data set has no labels to train on")
    batch_size = trainer.batch_size
    if not (batch_size is None or (isinstance(batch_size, int | np.integer) and batch_size >= 1)):
        raise ValueError(f"batch_size must be a positive integer; got {batch_size!r}")
    criteria = tuple(
        _criterion(trainer, bucket.graph(0), trainer.keep_messages) for bucket in data.buckets
    )
    sizes = tuple(len(batch) for bucket in data.buckets for batch in bucket.batches)
    batch_size = int(batch_size) if batch_size and batch_size < len(data) else None
    mesh = sharding.local_mesh(trainer.mesh)
    return Objective(criteria, trainer.model, sizes, batch_size, trainer.keep_messages, mesh)


@jax.jit
def _seed(key: Array | None) -> Array:
    return jax.random.bits(jax.random.key(0) if key is None else key, (2,), jnp.uint32)


def _first_state(stepper: Any, params: Any, store: Store, key: Array | None) -> TrainState:
    memory = jax.tree.leaves(stepper.new_memory(params))
    return TrainState(jnp.int32(0), _seed(key), tuple(memory), tuple(jax.tree.leaves(store)))


def _refill(template: Any, leaves: tuple[Array, ...]) -> Any:
    """`template` with these leaves, or None if they do not fit."""
    expected, structure = jax.tree.flatten(template)
    if [x.shape for x in expected] != [jnp.shape(x) for x in leaves]:
        return None
    return jax.tree.unflatten(
        structure, [jnp.asarray(new, old.dtype) for new, old in zip(leaves, expected, strict=True)]
    )


class Run:
    """A trainer bound to its data and starting point, and placed on the devices."""

    def __init__(
        self,
        trainer: Trainer,
        params: ArrayTree,
        data: Any,
        state: TrainState | None,
        key: Array | None = None,
    ) -> None:
        params = not_differentiable(_check_params(params))
        self.trainer, self.mesh = trainer, sharding.local_mesh(trainer.mesh)
        self.stepper = _stepper_for(trainer, params, isinstance(data, Iterator))
        self.unsharded = data if isinstance(data, Dataset) else Dataset(())
        self.objective = objective_for(trainer, data) if isinstance(data, Dataset) else None
        store = self.objective.cold_store(data) if self.objective else ()
        if state is not None and not isinstance(state, TrainState):
            raise TypeError(f"state must be an earlier fit's state; got {type(state).__name__}")
        self.start = state or _first_state(self.stepper, params, store, key)

        memory = _refill(jax.eval_shape(self.stepper.new_memory, params), self.start.optimizer)
        if memory is None:
            raise ValueError(
                "the state comes from another optimizer, or from parameters of other shapes"
            )
        if (warm := _refill(store, self.start.messages)) is None:
            warnings.warn(
                "the state's messages are for other examples, so messages start afresh",
                stacklevel=3,
            )
        store = sharding.deal(store if warm is None else warm, self.mesh)
        self.data = not_differentiable(sharding.deal_dataset(self.unsharded, self.mesh))
        self.stepper = not_differentiable(self.stepper)
        visits = self.objective.no_visits(self.data, store) if self.objective else ()
        self.key = jax.random.wrap_key_data(jnp.asarray(self.start.key), impl="threefry2x32")
        progress = descent.begin(
            self.stepper.begin(params, memory), (), (), jnp.asarray(self.start.step)
        )
        self.progress = sharding.replicate(progress, self.mesh)._replace(
            store=store, visits=sharding.shard(visits, self.mesh)
        )

    def compiled(self, progress: Progress, last_step: Any, capacity: int) -> tuple[Progress, Array]:
        last_step = jnp.asarray(last_step, jnp.int32)
        return descent.run(
            self.stepper, self.objective, self.data, self.key, progress, last_step, capacity
        )

    def conclude(self, progress: Progress) -> tuple[TrainState, Array]:
        """The state to resume from, and the status."""
        store = map_batches(
            lambda _, batch, x: sharding.collect(x, len(batch), self.mesh),
            self.unsharded,
            progress.store,
        )
        leaves = (tuple(jax.tree.leaves(tree)) for tree in (progress.search.memory, store))
        step, status = _settle(
            self.stepper.penalty, self.start.step, progress.step, progress.status
        )
        return TrainState(step, self.start.key, *leaves), status


@jax.jit
def _settle(penalty: Penalty, first: Array, step: Array, status: Array) -> tuple[Array, Array]:
    return jnp.maximum(step, first), worst(status, flag(~penalty.is_valid(), Status.BAD_SETTING))
