"""What to optimise and how, and the single step."""

import functools
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from latentsp.algorithms.settings import check_non_negative, check_settings
from latentsp.algorithms.solver import Solver, check_solver
from latentsp.core.arrays import as_array, full, is_concrete, namespace, to_host
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import not_differentiable, pytree
from latentsp.core.status import Status, flag, poison, report, worst
from latentsp.data import sharding
from latentsp.data.batches import Dataset, check_dataset, map_batches
from latentsp.data.chunks import Chunked
from latentsp.data.mapping import ModelFunction, takes_key
from latentsp.graphs.graph import Graph
from latentsp.learning import loop
from latentsp.learning.criteria import Criterion, Marginal, check_program
from latentsp.learning.lbfgs import Lbfgs
from latentsp.learning.loop import Progress, Source
from latentsp.learning.losses import TRUNCATED
from latentsp.learning.objective import Objective
from latentsp.learning.penalty import check_penalty
from latentsp.learning.sources import AcrossProcesses, Chunks, InMemory, Stream, folded
from latentsp.learning.state import TrainState, refill, warm_store
from latentsp.learning.steppers import OptaxStepper, Stepper
from latentsp.learning.task_loss import TaskLossArgument
from latentsp.model.counting import CountingArgument

TRAINING_SOLVER = Solver(max_sweeps=100, tolerance=1e-3)
STOCHASTIC_DEFAULT = optax.adam(lambda step: 0.01 / jnp.sqrt(1 + step.astype(float) / 200))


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

    def init(self, params: Any, data: Dataset, key: Array | None = None) -> TrainState:
        """The state before the first step."""
        _check_dataset(data)
        return jax.device_put(first_state(self, params, data, key))

    def update(
        self, params: Any, state: TrainState, data: Dataset
    ) -> tuple[Any, TrainState, StepInfo]:
        """One step of Program 2."""
        _check_dataset(data)
        if self.mesh is not None and self.mesh.is_multi_process:
            raise ValueError(
                "a mesh of several processes needs train, which sums over them on the host"
            )
        stepper, source, progress = prepare(self, params, data, state)
        progress, _ = loop.run(stepper, source, progress, progress.first_step + 1, 2)
        state, status = conclude(self, stepper, data, state, progress)
        status = jnp.where(status == Status.NOT_CONVERGED.value, Status.OK.value, status)
        report(status, "update")
        converged = progress.is_finished & (status == Status.OK.value)
        info = StepInfo(poison(status, progress.value), converged, status)
        return progress.search.params, state, info


def _check_params(params: Any) -> Any:
    def check(path: tuple, leaf: Any) -> Array:
        is_array = isinstance(leaf, float | np.ndarray | np.floating | Array)
        if not is_array or not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is not an array of floats; keep what is not "
                "trained out of params, and let the model close over it"
            )
        return as_array(leaf, jnp.result_type(leaf))

    if not jax.tree.leaves(params):
        raise ValueError("params holds no arrays to train")
    return jax.tree.map_with_path(check, params)


def _check_dataset(data: Any) -> None:
    check_dataset(data)
    if data.buckets[0].batches[0].labels is None:
        raise ValueError("the data set has no labels to train on")


def _is_noisy(trainer: Trainer, data: Any) -> bool:
    return isinstance(data, Iterator) or trainer.batch_size is not None or takes_key(trainer.model)


def _stepper(trainer: Trainer, params: Any, data: Any) -> Stepper:
    penalty = check_penalty(params, trainer.regularization, trainer.norm)
    temperature = check_non_negative(trainer.temperature, "temperature")
    if trainer.optimizer is None and not _is_noisy(trainer, data):
        return Lbfgs(penalty, temperature, check_non_negative(trainer.tolerance, "tolerance"))
    return OptaxStepper(penalty, temperature, trainer.optimizer or STOCHASTIC_DEFAULT)


def _criterion(trainer: Trainer, graph: Graph) -> Criterion:
    options = trainer.clamped_counting, trainer.clamped_loss, trainer.hidden_temperature
    temperature, counting, sweeps = trainer.temperature, trainer.counting, trainer.sweeps_per_step
    if trainer.criterion == "marginals":
        if any(option is not None for option in (trainer.task_loss, *options)):
            raise ValueError(
                'criterion="marginals" has no task loss, clamped problem or hidden temperature'
            )
        return Marginal(check_settings(graph, temperature, counting, trainer.solver or TRUNCATED))
    if trainer.criterion != "program":
        raise ValueError(f'criterion must be "program" or "marginals"; got {trainer.criterion!r}')
    solver = trainer.solver or TRAINING_SOLVER
    program = check_program(graph, temperature, counting, trainer.task_loss, solver, *options)
    if sweeps is None or not trainer.keep_messages:
        return program
    if is_concrete(sweeps) and not sweeps >= 1:
        raise ValueError(f"sweeps_per_step must be at least 1, or None; got {sweeps}")
    blended = replace(program.free, solver=check_solver(replace(solver, max_sweeps=sweeps)))
    return replace(program, free=blended)


def _objective(trainer: Trainer, data: Dataset) -> Objective:
    _check_dataset(data)
    batch_size = trainer.batch_size
    if not (batch_size is None or (isinstance(batch_size, int | np.integer) and batch_size >= 1)):
        raise ValueError(f"batch_size must be a positive integer; got {batch_size!r}")
    criteria = tuple(_criterion(trainer, bucket.graph(0)) for bucket in data.buckets)
    sizes = tuple(len(batch) for bucket in data.buckets for batch in bucket.batches)
    batch_size = int(batch_size) if batch_size and batch_size < len(data) else None
    mesh = sharding.local_mesh(trainer.mesh)
    return Objective(criteria, trainer.model, sizes, batch_size, trainer.keep_messages, mesh)


def _placed(trainer: Trainer, data: Dataset, seed: Array | None) -> InMemory:
    objective = _objective(trainer, data)
    return InMemory(
        objective, not_differentiable(sharding.deal_dataset(data, objective.mesh)), seed
    )


def placed_afresh(trainer: Trainer, data: Dataset, seed: Array | None) -> InMemory:
    """A whole data set whose messages are not kept."""
    return _placed(replace(trainer, keep_messages=False, batch_size=None), data, seed)


@jax.jit
def _seed(key: Array | None) -> Array:
    return jax.random.bits(jax.random.key(0) if key is None else key, (2,), jnp.uint32)


def first_state(trainer: Trainer, params: Any, data: Any, key: Array | None) -> TrainState:
    params = _check_params(params)
    memory = _stepper(trainer, params, data).new_memory(params)
    store = _objective(trainer, data).cold_store(data) if isinstance(data, Dataset) else ()
    # Drawing a seed compiles a program, which a run that uses no randomness can do without.
    seed = full(2, 0, np.uint32) if key is None and not _is_noisy(trainer, data) else _seed(key)
    return TrainState(
        as_array(0, np.int32), seed, tuple(jax.tree.leaves(memory)), tuple(jax.tree.leaves(store))
    )


def _source(trainer: Trainer, data: Any, seed: Array) -> Source:
    if isinstance(data, Dataset):
        is_shared = trainer.mesh is not None and trainer.mesh.is_multi_process
        return _placed(trainer, data, folded(seed, jax.process_index()) if is_shared else seed)
    if not isinstance(data, Chunked | Iterator):
        raise TypeError(
            "data must come from latentsp.dataset or latentsp.chunked, or be an iterator of data "
            f"sets; got {type(data).__name__}"
        )
    if trainer.batch_size is not None:
        raise ValueError(
            "batch_size needs a data set in memory; to stream minibatches, pass an iterator of them"
        )
    place = functools.partial(placed_afresh, trainer)
    return Chunks(place, seed, data) if isinstance(data, Chunked) else Stream(place, seed, data)


def prepare(
    trainer: Trainer, params: Any, data: Any, state: TrainState
) -> tuple[Stepper, Source, Progress]:
    """Everything that the loop takes, placed on the devices."""
    if not isinstance(state, TrainState):
        raise TypeError(f"state must be an earlier fit's state; got {type(state).__name__}")
    params, mesh = not_differentiable(_check_params(params)), sharding.local_mesh(trainer.mesh)
    stepper, source = (
        not_differentiable(_stepper(trainer, params, data)),
        _source(trainer, data, state.key),
    )
    memory = refill(jax.eval_shape(stepper.new_memory, params), state.optimizer)
    if memory is None:
        raise ValueError(
            "the state comes from another optimizer, or from parameters of other shapes"
        )
    step = to_host(as_array(state.step, np.int32))
    progress = sharding.replicate(Progress.before(step, stepper.begin(params, memory)), mesh)
    if isinstance(source, InMemory):
        store = sharding.deal(
            warm_store(data, source.objective.cold_store(data), state.messages), mesh
        )
        visits = sharding.shard(source.objective.no_visits(source.data, store), mesh)
        progress = progress._replace(store=store, visits=visits)
    if trainer.mesh is not None and trainer.mesh.is_multi_process:
        source = AcrossProcesses(source, trainer.mesh)
        source.check_agreement(progress)
    return stepper, source, progress


def conclude(
    trainer: Trainer, stepper: Stepper, data: Any, start: TrainState, progress: Progress
) -> tuple[TrainState, Array]:
    """The state to resume from, and the status."""
    store, mesh = progress.store, sharding.local_mesh(trainer.mesh)
    if isinstance(data, Dataset):
        store = map_batches(lambda _, batch, x: sharding.collect(x, len(batch), mesh), data, store)
    leaves = (tuple(jax.tree.leaves(tree)) for tree in (progress.search.memory, store))
    first, step, status = to_host((progress.first_step, progress.step, progress.status))
    status = worst(status, flag(~stepper.penalty.is_valid(), Status.BAD_SETTING))
    step, seed, status = jax.device_put((namespace(step).maximum(step, first), start.key, status))
    return TrainState(step, seed, *leaves), status
