"""Build all that the training loop takes: a source of examples, an optimizer, and a first state.

The parameters are split into the weights and the `Statistics`, which are not trained, such as
BatchNorm's running means. The *store* holds every example's messages, as its next warm start.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from latentsp.algorithms.settings import check_non_negative
from latentsp.core.arrays import as_array, full, namespace, resize, to_host
from latentsp.core.pytree import not_differentiable
from latentsp.core.status import Status, flag, warn, worst
from latentsp.data import sharding
from latentsp.data.batches import Dataset, map_batches
from latentsp.data.chunks import Chunked
from latentsp.data.statistics import Statistics
from latentsp.learning.evaluation.examples import Params, wrap_model
from latentsp.learning.evaluation.objective import Objective
from latentsp.learning.evaluation.overall import zero_multipliers
from latentsp.learning.evaluation.sources import (
    NONE_KEPT,
    AcrossProcesses,
    Chunks,
    InMemory,
    KeptMessages,
    Source,
    Stream,
)
from latentsp.learning.loop import Progress
from latentsp.learning.optimizers.regulariser import check_regulariser
from latentsp.learning.optimizers.stepper import Stepper
from latentsp.learning.optimizers.trend import window_steps
from latentsp.learning.options import (
    TrainingData,
    TrainingOptions,
    check_params,
    check_sweeps,
    check_training_set,
    choose_criteria,
    has_noise,
    minibatch_size,
)
from latentsp.learning.starting import Start, stored
from latentsp.learning.state import VERSION, TrainState, migration, named

# The limits on a run with `max_steps=None`, which end one that never converges. A *window* is the
# steps over which a noisy run, with minibatches or dropout, averages its objective.
MAX_FULL_BATCH_STEPS = 500
MAX_WINDOWS = 100
MAX_STREAM_STEPS = 100_000  # on a stream whose length is unknown, and may be infinite
MIN_STREAM_STEPS = 2000  # a flat objective does not end a run on such a stream sooner


@dataclass(frozen=True)
class TrainingRun:
    """Everything that the training loop takes, placed on the devices."""

    stepper: Stepper  # the optimizer, with the regulariser and the rule that accepts its steps
    source: Source  # evaluates the objective on the examples
    start: Progress  # the loop's first carry
    data: TrainingData  # as it was before sharding
    seed: Array  # a random key's data
    mesh: Mesh | None  # this process's part of the caller's mesh
    is_noisy: bool  # the objective differs from step to step
    max_steps: int
    steps_per_epoch: float | None  # None for a stream
    allows_exact: bool  # a loopy graph may be solved exactly
    place_held_out: Callable[[Dataset], InMemory]  # makes a source with no dropout, for validation

    @property
    def has_run_out(self) -> bool:
        """Whether the examples come from a stream that has ended."""
        source = self.source.local if isinstance(self.source, AcrossProcesses) else self.source
        return isinstance(source, Stream) and source.has_ended

    def conclude(self, progress: Progress) -> tuple[TrainState, Array]:
        """Turn the loop's carry into the state that a later run resumes from, and the status."""
        store, search = progress.messages.store, progress.search  # `search` is the optimizer's part
        if isinstance(self.data, Dataset):  # undo the sharding, so that any mesh can resume
            store = map_batches(
                lambda _, batch, x: sharding.collect_round_robin(x, len(batch), self.mesh),
                self.data,
                store,
            )
        first, step, status = to_host((progress.first_step, progress.step, progress.status))
        # A bad strength of the regulariser could not raise if it was traced.
        status = worst(status, flag(~self.stepper.regulariser.is_valid(), Status.BAD_SETTING))
        step = namespace(step).maximum(step, first)  # it is one less until the first evaluation
        step, seed, status = jax.device_put((step, self.seed, status))
        # A state holds trees as flat dicts by their paths, which `stored` and `named` make.
        kind, optimizer_state = stored(self.stepper.optimizer, search.memory)
        # Lagrange multipliers, if any, are (before, after) the last evaluation. Like the store,
        # they are saved as they were before it, so that a resumed run can repeat it exactly.
        multipliers = progress.messages.multipliers
        state = TrainState(
            step=step,
            key=seed,
            optimizer=optimizer_state,
            messages=named(store),
            kind=kind,  # the optimizer's name
            stopping=named(search.rule_state.record),  # the history that decides when to stop
            allows_exact=self.allows_exact,
            version=VERSION,
            multipliers=multipliers[0] if multipliers else None,
        )
        return state, status


def prepare(
    options: TrainingOptions,
    params: Params,
    data: TrainingData,
    state: TrainState | None,
    key: Array | None,
    steps: int | None,
) -> TrainingRun:
    """Check the arguments, and set up a run of at most `steps` steps that resumes any `state`."""
    if not isinstance(state, TrainState | None):
        raise TypeError(f"state must be an earlier fit's state; got {type(state).__name__}")
    may_cool = check_sweeps(options.sweeps_per_step)  # may start at a higher temperature
    params, statistics = Statistics.split(params)  # the weights, and what is not trained
    # Differentiating through training is not supported, and `not_differentiable` makes it raise.
    params, statistics = not_differentiable((check_params(params), statistics))
    mesh, is_noisy = sharding.local_mesh(options.mesh), has_noise(options, data)
    step = to_host(as_array(state.step if state else 0, np.int32))
    if state is not None:
        seed = state.key
    elif key is not None or is_noisy:
        seed = _draw_seed(key)
    else:  # nothing is random, so save the time that compiling the draw would take
        seed = full(2, 0, np.uint32)

    is_multi_process = options.mesh is not None and options.mesh.is_multi_process
    allows_exact = may_be_exact(options, state)
    local_seed = _seed_of_this_process(seed) if is_multi_process else seed
    source = local_source = _source(options, allows_exact, params, statistics, data, local_seed)
    messages = _first_messages(source, data, state, mesh)
    if options.mesh is not None and is_multi_process:
        source = AcrossProcesses(source, options.mesh)
        source.check_agreement(params, int(step))  # raises unless all start from one point

    epoch = source.steps_per_epoch()
    window = window_steps(epoch)  # over which a noisy run averages its objective
    if steps is None:
        least_steps, steps = _default_length(data, is_noisy, window, is_multi_process)
    else:
        least_steps = steps + 1  # so that a noisy run takes all the steps that were asked for
    if isinstance(local_source, Stream):
        local_source.last_step = step + steps  # so that it reads no minibatch beyond the last

    regulariser = check_regulariser(params, options.regularization, options.norm, options.l1)
    temperature = check_non_negative(options.temperature, "temperature")
    tolerance = check_non_negative(options.tolerance, "tolerance")
    regulariser, temperature, tolerance = not_differentiable((regulariser, temperature, tolerance))
    stepper, optimizer_state, stopping_state = Start(
        params, source, regulariser, temperature, tolerance, may_cool, is_noisy, window, least_steps
    ).begin(options.optimizer, state)
    search = stepper.begin(params, statistics, optimizer_state, stopping_state)
    # The messages are sharded like the examples, so they join after the rest is replicated.
    start = sharding.replicate(Progress.before(step, steps, search, NONE_KEPT), mesh)
    start = start._replace(messages=messages)
    # Validation gets no seed, and so no dropout. Its statistics come with each evaluation.
    held_out = functools.partial(_place, _stateless(options), allows_exact, None, Statistics())
    return TrainingRun(
        stepper, source, start, data, seed, mesh, is_noisy, steps, epoch, allows_exact, held_out
    )


def may_be_exact(options: TrainingOptions, state: TrainState | None) -> bool:
    """Whether the run may solve a loopy graph exactly, where that is cheap.

    Naming counting numbers asks for message passing. Exact inference has another objective, so a
    run that began by passing messages also goes on passing them when it is resumed.
    """
    names_no_counting = options.counting is None and options.clamped_counting is None
    return names_no_counting and (not isinstance(state, TrainState) or state.allows_exact)


@jax.jit
def _draw_seed(key: Array | None) -> Array:
    """Raw data for a key. Unlike the caller's key, of whatever type, it can be saved as it is."""
    return jax.random.bits(jax.random.key(0) if key is None else key, (2,), jnp.uint32)


def _seed_of_this_process(seed: Array) -> Array:
    """Each process numbers its examples from 0, so with one seed they would share their noise."""
    key = jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32")
    return jax.random.key_data(jax.random.fold_in(key, jax.process_index()))


def _source(
    options: TrainingOptions,
    allows_exact: bool,
    params: Params,
    statistics: Statistics,
    data: TrainingData,
    seed: Array,
) -> Source:
    """The source of this process's examples that suits the type of `data`."""
    if isinstance(data, Dataset):
        return _place(options, allows_exact, seed, statistics, data)
    if not isinstance(data, Chunked | Iterator):
        raise TypeError(
            "data must come from latentsp.dataset or latentsp.chunked, or be an iterator of data "
            f"sets; got {type(data).__name__}"
        )
    if options.batch_size is not None:
        raise ValueError(
            "batch_size needs a data set in memory; to stream minibatches, pass an iterator of them"
        )
    # Chunks of a large data set, or minibatches of a stream, are placed as they are read.
    place = functools.partial(_place, _stateless(options), allows_exact, seed, statistics)
    return Chunks(place, data, params) if isinstance(data, Chunked) else Stream(place, data)


def _stateless(options: TrainingOptions) -> TrainingOptions:
    """The options for data that is evaluated whole and from zero messages, such as a chunk."""
    return replace(options, keep_messages=False, batch_size=None)


def _place(
    options: TrainingOptions,
    allows_exact: bool,
    seed: Array | None,
    statistics: Statistics,
    data: Dataset,
) -> InMemory:
    """Check a data set, choose a loss for each shape of graph, and put it on the devices."""
    check_training_set(options, data)
    criteria = choose_criteria(options, allows_exact, data)
    mesh = sharding.local_mesh(options.mesh)
    objective = Objective(
        criteria=criteria,
        statistics=statistics,
        wrapped_model=wrap_model(options.model),  # as a pytree, so that `jit` can take it
        batch_lengths=tuple(len(batch) for bucket in data.buckets for batch in bucket.batches),
        batch_size=minibatch_size(options, data),
        keep_messages=options.keep_messages,
        mesh=mesh,
    )
    return InMemory(objective, not_differentiable(sharding.shard_dataset(data, mesh)), seed)


def _first_messages(
    source: Source, data: TrainingData, state: TrainState | None, mesh: Mesh | None
) -> KeptMessages:
    """The messages and multipliers of the `state` if they fit the data, and otherwise zeros."""
    if not (isinstance(source, InMemory) and isinstance(data, Dataset)):
        return NONE_KEPT
    zeros = source.objective.zero_store(data)
    # `migration` reads whichever layout the state was saved in.
    store = zeros if state is None else migration(state).saved_messages(state, data, zeros)
    if store is None:
        warn("the state's messages are for other examples, so messages start afresh")
    store = sharding.shard_round_robin(
        store or zeros, mesh
    )  # each device gets its examples' messages
    updates = source.objective.empty_updates(source.data, store)  # no new messages are pending
    multipliers = zero_multipliers(data)  # None unless the data set bounds its states' shares
    if multipliers is not None and state is not None and state.multipliers is not None:
        multipliers = resize(as_array(state.multipliers, float), multipliers.shape)
    before_and_after = () if multipliers is None else (sharding.replicate(multipliers, mesh),) * 2
    return KeptMessages(store, sharding.shard(updates, mesh), before_and_after)


def _default_length(
    data: TrainingData, is_noisy: bool, window: int, is_multi_process: bool
) -> tuple[int, int]:
    """The fewest and the most steps of a run, if the caller sets no number."""
    if isinstance(data, Iterator):
        # Processes must stop together, and their streams may differ in length.
        length = 0 if is_multi_process else operator.length_hint(data)
        # One step more than a known length lets the stream's end be what stops the run.
        return (length + 1, length + 1) if length else (MIN_STREAM_STEPS, MAX_STREAM_STEPS)
    return 0, MAX_WINDOWS * window if is_noisy else MAX_FULL_BATCH_STEPS
