"""Where examples come from: memory, chunks or a stream, in one process or summed over several.

The training loop sees only a `Source`. It sends a `Request`, which holds weights and a temperature,
and gets back an `Evaluation`: the summed loss without the regulariser, its gradient, and a status.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from latentsp.core.arrays import full
from latentsp.core.axes import HostOrDevice
from latentsp.core.compiling import quick_jit
from latentsp.core.pytree import pytree
from latentsp.core.status import Status
from latentsp.data import sharding
from latentsp.data.batches import Dataset
from latentsp.data.chunks import Chunked
from latentsp.learning.evaluation.examples import Params
from latentsp.learning.evaluation.objective import (
    Evaluation,
    Objective,
    Request,
    Store,
    StoreUpdates,
)
from latentsp.learning.evaluation.overall import zero_multipliers
from latentsp.learning.evaluation.survey import Survey, has_labels, survey

T = TypeVar("T")


class KeptMessages(NamedTuple):
    """The warm start that one evaluation hands to the next.

    What the evaluation started from is kept apart from what it produced, so that a resumed run can
    repeat that evaluation exactly.
    """

    store: Store  # every example's messages, before the evaluation
    updates: StoreUpdates  # the new messages of the examples that it saw
    multipliers: tuple = ()  # (before, after), if the data set bounds its states' frequencies


NONE_KEPT = KeptMessages((), ())  # start from zero messages, and keep none


class DataEnded(Exception):
    """A stream has no more examples."""


class Source(Protocol):
    """Examples, with the means to evaluate the objective on them."""

    @property
    def is_traceable(self) -> bool:
        """Whether `evaluate` can run inside a compiled loop, with no help from the host."""

    @property
    def is_exact(self) -> bool:
        """Whether inference without the labels is exact on all the examples seen so far."""

    def steps_per_epoch(self) -> float | None:
        """How many steps it takes to see every example once; None for a stream."""

    def evaluate(
        self, request: Request, messages: KeptMessages, step: Array
    ) -> tuple[Evaluation, KeptMessages]:
        """The objective on this step's examples, and the messages after it."""

    def survey(self, params: Params, probes: int) -> Survey:
        """For the preconditioner: Jᵀv for `probes` random v, where J is the scores' Jacobian."""

    def has_labels(self) -> HostOrDevice:
        """False only if it is known that no example has anything to teach."""


_jitted_survey = quick_jit("probes")(survey)  # a `jax.jit` that compiles sooner; `probes` is static


@pytree
class InMemory:
    """A `Source` of one data set, placed on the devices. Every other source is built on it."""

    objective: Objective  # the user's model, and each example's loss with its options
    data: Dataset
    seed: Array | None  # a random key's data; None turns dropout off

    is_traceable: ClassVar[bool] = True

    @property
    def is_exact(self) -> bool:
        return all(criterion.is_exact for criterion in self.objective.criteria)

    def steps_per_epoch(self) -> float:
        examples = sum(self.objective.batch_lengths)
        return examples / (self.objective.batch_size or examples)

    @jax.jit
    def evaluate(
        self, request: Request, messages: KeptMessages, step: Array
    ) -> tuple[Evaluation, KeptMessages]:
        objective, data = self.objective, self.data
        key = None
        if self.seed is not None:
            key = jax.random.wrap_key_data(self.seed, impl="threefry2x32")
        # Start from the last evaluation's messages and Lagrange multipliers, or else from zeros.
        if messages.store:
            store = objective.updated_store(data, messages.store, messages.updates)
        else:
            store = objective.zero_store(data)
        before = messages.multipliers[1] if messages.multipliers else zero_multipliers(data)
        evaluation, updates, after = objective.evaluate(data, store, before, request, key, step)
        # Return the structure that was given, as the carry of a compiled loop must.
        multipliers = (before, after) if messages.multipliers else ()
        if not messages.store:
            store, updates = (), ()
        return evaluation, KeptMessages(store, updates, multipliers)

    @jax.jit
    def value(self, request: Request) -> Array:
        """The objective from zero messages; NaN if an example is infeasible or has bad input.

        The compiler drops the gradient, since it is not returned.
        """
        evaluation = self.evaluate(request, NONE_KEPT, jnp.int32(0))[0]
        # The statuses below INFEASIBLE, such as NOT_CONVERGED, still leave a usable value.
        return jnp.where(evaluation.status < Status.INFEASIBLE.value, evaluation.value, jnp.nan)

    def survey(self, params: Params, probes: int) -> Survey:
        return _jitted_survey(self.objective, self.data, params, probes)

    def has_labels(self) -> HostOrDevice:
        return has_labels(self.objective, self.data)


@dataclass
class Chunks:
    """A `Source` too large for memory. Every evaluation reads all of it, a chunk at a time."""

    place: Callable[[Dataset], InMemory]  # puts a chunk on the devices; it keeps no messages
    data: Chunked  # loads examples on demand; its `plan` finds chunk sizes that fit in memory
    params: Params  # only their shapes matter, to measure the memory that a chunk needs
    sizes: list[int] = field(default_factory=list)  # examples in a chunk, for each shape of example
    is_exact: bool = True  # until a chunk is seen that needs approximate inference

    is_traceable: ClassVar[bool] = False

    def steps_per_epoch(self) -> float:
        return 1

    def _bytes_needed(self, chunk: Dataset) -> int:
        """The memory that evaluating this chunk takes, by the compiler's own account."""
        # Only the shapes of the temperature and the step matter, so any values will do.
        request, step = Request(self.params, temperature=full((), 1)), np.int32(0)
        arguments = self.place(chunk), request, NONE_KEPT, step
        use = InMemory.evaluate.lower(*arguments).compile().memory_analysis()  # type: ignore[attr-defined]
        assert use is not None
        # The inputs exist three times: as read, as stacked, and on the device.
        return 3 * use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes

    def _chunks(self) -> Iterator[InMemory]:
        """One pass over the data. The first pass also chooses the chunks' sizes."""
        self.sizes = self.sizes or self.data.plan(self._bytes_needed)
        for chunk in map(self.place, self.data.read(self.sizes)):
            self.is_exact &= chunk.is_exact
            yield chunk

    def _total(self, of_chunk: Callable[[InMemory], T], combine: Callable[[T, T], T]) -> T:
        # Waiting for each result stops chunks from piling up ahead of the device.
        results = map(jax.block_until_ready, map(of_chunk, self._chunks()))
        return functools.reduce(combine, results)

    def evaluate(
        self, request: Request, messages: KeptMessages, step: Array
    ) -> tuple[Evaluation, KeptMessages]:
        def of_chunk(chunk: InMemory) -> Evaluation:
            return chunk.evaluate(request, NONE_KEPT, step)[0]

        return self._total(of_chunk, Evaluation.plus), messages

    def survey(self, params: Params, probes: int) -> Survey:
        return self._total(lambda chunk: chunk.survey(params, probes), optax.tree.add)

    def has_labels(self) -> bool:
        return any(map(InMemory.has_labels, self._chunks()))


@dataclass
class Stream:
    """A `Source` of minibatches. A step learns from one, and is then evaluated on the next.

    The last step is evaluated on its own minibatch, so that none is read only to be left unused.
    """

    place: Callable[[Dataset], InMemory]  # puts a minibatch on the devices; it keeps no messages
    data: Iterator[Dataset]
    last_step: HostOrDevice = None  # at which the run will end; set before the first evaluation
    latest: InMemory | None = None  # the minibatch that was read last
    step: int | None = None  # of the last evaluation, which a line search may repeat
    has_ended: bool = False
    has_seen_labels: bool = False
    is_exact: bool = True

    is_traceable: ClassVar[bool] = False

    def steps_per_epoch(self) -> None:
        return None

    def _read(self) -> None:
        """Move on to the next minibatch. If there is none, the latest one stays."""
        if (minibatch := next(self.data, None)) is None:
            self.has_ended = True
            return
        self.latest = self.place(minibatch)
        self.has_seen_labels = self.has_seen_labels or self.latest.has_labels()
        self.is_exact &= self.latest.is_exact

    def _current(self) -> InMemory:
        if self.latest is None:
            self._read()
        if self.latest is None:
            raise ValueError("the iterator gave no data set")
        return self.latest

    def evaluate(
        self, request: Request, messages: KeptMessages, step: Array
    ) -> tuple[Evaluation, KeptMessages]:
        is_new_step = self.step not in (None, int(step))
        if is_new_step:
            if self.has_ended:
                raise DataEnded
            if step < self.last_step:
                self._read()
        self.step = int(step)
        return self._current().evaluate(request, NONE_KEPT, step)

    def survey(self, params: Params, probes: int) -> Survey:
        """The current minibatch stands for the whole stream."""
        return self._current().survey(params, probes)

    def has_labels(self) -> bool:
        """Before the first evaluation nothing is known, so the answer is True."""
        return self.has_seen_labels or self.step is None


@dataclass
class AcrossProcesses:
    """Each process evaluates its own examples, and one all-reduce sums the results.

    Every process must call the same methods in the same order, since each waits for the others.
    """

    local: Source  # this process's examples
    mesh: Mesh
    is_exact: bool = True

    is_traceable: ClassVar[bool] = False

    def _gathered(self, *numbers: int) -> list[list[int]]:
        """For each of these numbers, the value that every process gave for it."""
        ranks = sorted({device.process_index for device in self.mesh.devices.flat})
        # Each process fills its row of a table of zeros, so that a sum gathers the rows.
        table = np.outer(np.equal(ranks, jax.process_index()), numbers).astype(np.int32)
        return np.asarray(sharding.sum_over_processes(table, self.mesh)).T.tolist()

    def steps_per_epoch(self) -> float | None:
        """The longest epoch of any process, so that all judge the run's convergence alike."""
        (epochs,) = self._gathered(math.ceil(self.local.steps_per_epoch() or 0))  # 0 for a stream
        return max(epochs) or None

    def check_agreement(self, params: Params, step: int) -> None:
        """Each process steps its own copy of the parameters, so all must start from one point."""
        leaves = (np.asarray(x).tobytes() for x in jax.tree.leaves(params))
        checksum = zlib.crc32(b"".join(leaves)) >> 1  # 31 bits, to fit a signed integer
        steps, checksums = self._gathered(step, checksum)
        if len(set(steps)) > 1 or len(set(checksums)) > 1:
            raise ValueError(
                f"the processes start from different parameters or steps (steps {steps}); give all "
                "the same parameters, or load the newest checkpoint in every one"
            )

    def evaluate(
        self, request: Request, messages: KeptMessages, step: Array
    ) -> tuple[Evaluation, KeptMessages]:
        has_ended = False
        try:
            local, messages = self.local.evaluate(request, messages, step)
        except DataEnded:
            # The others wait for this process's part of the sum, so give one of the right shapes.
            # `changes` has a sum for each running statistic of the model, and then a weight.
            changes = request.statistics.no_changes() if request.statistics else ()
            zero, has_ended = full((), 0), True
            local = Evaluation(
                zero, request.params, changes and (*changes, zero), status=full((), 0, np.int32)
            )
        # The all-reduce can only add, so the status travels one-hot, with two more flags after it.
        one_hot_status = np.arange(len(Status)) == int(local.status)
        flags = np.append(one_hot_status, [not self.local.is_exact, has_ended])
        *sums, counts = sharding.sum_over_processes(
            (*local[:-1], flags.astype(local.value.dtype)), self.mesh
        )
        status_counts, num_inexact, num_ended = counts[:-2], counts[-2], counts[-1]
        if num_ended:
            raise DataEnded
        self.is_exact = not num_inexact
        worst_status = np.flatnonzero(status_counts)[-1].astype(np.int32)  # the highest is worst
        total = Evaluation._make((*sums, worst_status))
        return sharding.replicate(total, sharding.local_mesh(self.mesh)), messages

    def survey(self, params: Params, probes: int) -> Survey:
        return sharding.sum_over_processes(self.local.survey(params, probes), self.mesh)

    def has_labels(self) -> bool:
        return bool(sharding.sum_over_processes(np.int32(self.local.has_labels()), self.mesh))
