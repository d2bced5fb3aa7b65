"""The options of training, their checks, and the criterion that they choose for each bucket.

A *criterion* is the loss of one example, and a *bucket* holds examples whose graphs are padded to
one shape. The default criterion is Program 1 of the paper by Schwing et al. (2012), whose Program 2
is the algorithm that minimises it. It compares the *free problem*, inference over all labellings,
with the *clamped problem*, inference given the labels. Under *blending* both get only a few sweeps
between two steps of the weights, starting from the messages that the last step left.
"""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from latentsp.algorithms.settings import Settings, check_settings
from latentsp.algorithms.solver import Solver, check_solver
from latentsp.core.arrays import as_array, is_concrete, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.data.batches import Bucket, Dataset, check_dataset
from latentsp.data.chunks import Chunked
from latentsp.data.mapping import ModelFunction, takes_key
from latentsp.learning.criteria.base import Criterion
from latentsp.learning.criteria.blended import Blended, can_blend
from latentsp.learning.criteria.marginal import TRUNCATED, Marginal
from latentsp.learning.criteria.program1 import check_program
from latentsp.learning.criteria.pseudolikelihood import Pseudolikelihood
from latentsp.learning.criteria.task_loss import TaskLossArgument
from latentsp.learning.evaluation.examples import Params
from latentsp.model.counting import CountingArgument, default_counting

TrainingData = Dataset | Chunked | Iterator[Dataset]
Strengths = Any  # of a regulariser: a number, or a tree of them that is a prefix of the parameters
SweepsArgument = Any  # an integer, which may be traced; "auto"; or None

CRITERIA = "program", "marginals", "pseudolikelihood"
# Looser than the default for a single inference, since training solves each example many times.
TRAINING_SOLVER = Solver(max_sweeps=100, tolerance=1e-3)
# The sweeps of a step under `sweeps_per_step="auto"`. With fewer, a step is cheaper, but the
# messages lag further behind the weights.
BLENDED_SWEEPS = 3  # of both problems, under blending
FREE_SWEEPS = 20  # of the free problem, where each step solves the clamped one


@dataclass(frozen=True)
class TrainingOptions:
    """The options as the caller gave them, unchecked. The docstring of `train` explains each."""

    model: ModelFunction
    _: KW_ONLY
    temperature: ArrayLike = 1.0
    counting: CountingArgument = None
    task_loss: TaskLossArgument = None
    regularization: Strengths = 1.0
    norm: float = 2
    optimizer: optax.GradientTransformation | None = None
    batch_size: int | None = None
    solver: Solver | None = None
    sweeps_per_step: SweepsArgument = "auto"
    mesh: Mesh | None = None
    clamped_counting: CountingArgument = None  # other counting numbers for the clamped problem
    clamped_loss: TaskLossArgument = None  # a task loss that is added to the clamped problem
    hidden_temperature: ArrayLike | None = None  # a higher one for the variables with no label
    # The loss, by name. The first stages of training on tags pass a function that builds theirs.
    criterion: str | Callable[[Bucket], Criterion] = "program"
    keep_messages: bool = True
    tolerance: ArrayLike = 1e-5
    l1: Strengths = 0.0


def check_params(params: Params) -> Params:
    """The parameters with every leaf as an array. Raises unless all are floating-point."""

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


def check_sweeps(sweeps: SweepsArgument) -> HostOrDevice:
    """Check `sweeps_per_step`, and return whether the run may cool from a higher temperature.

    It may not with one sweep a step, which asks for the paper's algorithm as printed.
    """
    if sweeps is None or isinstance(sweeps, str) and sweeps == "auto":
        return True
    if isinstance(sweeps, str) or is_concrete(sweeps) and not sweeps >= 1:
        raise ValueError(f'sweeps_per_step must be at least 1, "auto" or None; got {sweeps!r}')
    return to_host(as_array(sweeps)) > 1


def minibatch_size(options: TrainingOptions, data: Dataset) -> int | None:
    """The checked `batch_size`; None if every step sees every example."""
    size = options.batch_size
    if not (size is None or (isinstance(size, int | np.integer) and size >= 1)):
        raise ValueError(f"batch_size must be a positive integer; got {size!r}")
    return int(size) if size and size < len(data) else None


def has_noise(options: TrainingOptions, data: TrainingData) -> bool:
    """Whether the objective differs from step to step: with a stream, minibatches or dropout."""
    size = minibatch_size(options, data) if isinstance(data, Dataset) else None
    return isinstance(data, Iterator) or size is not None or takes_key(options.model)


def check_training_set(options: TrainingOptions, data: Dataset) -> None:
    """Raise if the data set has no labels, or has `shares` that the options rule out."""
    check_dataset(data)
    if data.buckets[0].batches[0].labels is None:
        raise ValueError("the data set has no labels to train on")
    if data.shares is None:
        return
    # Shares bound the fraction of all the variables in each state. Newton's method finds their
    # multipliers, and needs all examples at once, and smooth clamped problems at one temperature.
    obstacles = {
        "batch_size": minibatch_size(options, data) is not None,
        "a mesh of several processes": options.mesh is not None and options.mesh.is_multi_process,
        "temperature 0": is_concrete(options.temperature) and np.all(options.temperature == 0),
        "hidden_temperature": options.hidden_temperature is not None,
        f"criterion={options.criterion!r}": options.criterion in {*CRITERIA} - {"program"},
    }
    for name, is_present in obstacles.items():
        if is_present:
            raise ValueError(f"a data set with shares cannot be trained with {name}")


def choose_criteria(
    options: TrainingOptions, allows_exact: bool, data: Dataset
) -> tuple[Criterion, ...]:
    """A criterion for each bucket. With `allows_exact`, a loopy graph may be solved exactly."""
    uses_lbfgs = options.optimizer is None and not has_noise(options, data)
    return tuple(
        _without_shrinking(_criterion(options, allows_exact, uses_lbfgs, bucket))
        for bucket in data.buckets
    )


def _without_shrinking(criterion: Criterion) -> Criterion:
    """Turn off the shrinking of penalties, the huge negative scores that stand for constraints.

    It takes long to compile, and helps only a model in which every labelling pays such a penalty.
    """
    # A criterion holds a `Settings`, the options of inference, for each problem that it solves.
    leaves, structure = jax.tree.flatten(criterion, lambda node: isinstance(node, Settings))
    return jax.tree.unflatten(
        structure,
        (replace(x, shrinks_penalties=False) if isinstance(x, Settings) else x for x in leaves),
    )


def _criterion(
    options: TrainingOptions, allows_exact: bool, uses_lbfgs: bool, bucket: Bucket
) -> Criterion:
    """The criterion that the options name, with those options checked for this bucket."""
    if callable(options.criterion):
        return options.criterion(bucket)
    if options.criterion not in CRITERIA:
        raise ValueError(f"criterion must be one of {list(CRITERIA)}; got {options.criterion!r}")
    graph, temperature, counting = bucket.graph(0), options.temperature, options.counting
    if counting is None and not allows_exact:
        counting = default_counting(graph)  # naming counting numbers asks for message passing
    if options.criterion == "program":
        return _program1(options, counting, uses_lbfgs, bucket)

    clamped = options.clamped_counting, options.clamped_loss, options.hidden_temperature
    if any(option is not None for option in (options.task_loss, *clamped)):
        raise ValueError(
            f'criterion="{options.criterion}" has no task loss, clamped problem or hidden '
            "temperature"
        )
    if options.criterion == "marginals":  # `TRUNCATED` is a solver with a fixed number of sweeps
        return Marginal(check_settings(graph, temperature, counting, options.solver or TRUNCATED))
    settings = check_settings(graph, temperature, counting, TRAINING_SOLVER)
    return Pseudolikelihood.of(settings, bucket)


def _program1(
    options: TrainingOptions, counting: CountingArgument, uses_lbfgs: bool, bucket: Bucket
) -> Criterion:
    """The default criterion, with the sweeps that `sweeps_per_step` asks for; blended if it can be.

    `uses_lbfgs` says that the default L-BFGS takes the steps.
    """
    graph, temperature, sweeps = bucket.graph(0), options.temperature, options.sweeps_per_step
    clamped = options.clamped_counting, options.clamped_loss, options.hidden_temperature
    solver = options.solver or TRAINING_SOLVER
    program = check_program(graph, temperature, counting, options.task_loss, solver, *clamped)
    if sweeps is None or not options.keep_messages:  # both problems are solved in every step
        return program
    is_auto = isinstance(sweeps, str)
    if is_auto:
        blends = uses_lbfgs
    else:
        # One sweep asks for the paper's Program 2, which solves the clamped problem. Blended
        # sweeps can stall at temperature 0, which the default L-BFGS avoids by cooling towards it.
        blends = is_concrete(sweeps) and sweeps > 1
        blends &= uses_lbfgs or (is_concrete(temperature) and bool(np.asarray(temperature) > 0))
    blends = blends and can_blend(program, bucket)  # one kind of sweep must suit both problems
    if is_auto:
        sweeps = BLENDED_SWEEPS if blends else FREE_SWEEPS
    free_solver = check_solver(replace(solver, max_sweeps=sweeps))
    program = replace(program, free=replace(program.free, solver=free_solver))
    is_whole = options.batch_size is None and options.mesh is None  # no minibatches or shards
    return Blended.of(program, bucket, is_whole) if blends else program
