"""Where examples come from: memory, chunks or a stream, in one process or summed over several."""

import functools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from latentsp.core.arrays import full
from latentsp.core.compiling import quick_jit
from latentsp.core.pytree import pytree
from latentsp.core.status import Status
from latentsp.data import sharding
from latentsp.data.batches import Dataset
from latentsp.data.chunks import Chunked
from latentsp.learning.loop import DataEnded, Kept, Source
from latentsp.learning.objective import Evaluation, Objective, Request
from latentsp.learning.survey import Survey, has_labels, survey

NONE_KEPT = Kept((), ())
_survey = quick_jit("probes")(survey)


@pytree
class InMemory:
    """One data set, placed on the devices."""

    objective: Objective
    data: Dataset
    seed: Array | None  # a random key's data; None turns dropout off

    is_traceable: ClassVar[bool] = True

    @jax.jit
    def evaluate(self, request: Request, messages: Kept, step: Array) -> tuple[Evaluation, Kept]:
        objective, data = self.objective, self.data
        key = (
            None if self.seed is None else jax.random.wrap_key_data(self.seed, impl="threefry2x32")
        )
        store = messages.store and objective.remember(data, *messages)
        start = store or objective.cold_store(data)
        evaluation, visits = objective.evaluate(data, start, request, key, step)
        return evaluation, Kept(store, store and visits)

    @jax.jit
    def value(self, request: Request) -> Array:
        """From fresh messages. The gradient is compiled out."""
        return self.evaluate(request, NONE_KEPT, jnp.int32(0))[0].value

    def survey(self, params: Any, probes: int) -> Survey:
        return _survey(self.objective, self.data, params, probes)

    def has_labels(self) -> Any:
        return has_labels(self.objective, self.data)


@dataclass
class Chunks:
    place: Callable[[Dataset], InMemory]  # with messages that start afresh
    data: Chunked
    params: Any  # any of the right shapes
    sizes: list[int] = field(default_factory=list)  # for each shape; chosen at the first pass

    is_traceable: ClassVar[bool] = False

    def _bytes_needed(self, part: Dataset) -> int:
        arguments = self.place(part), Request(self.params, full((), 1)), NONE_KEPT, np.int32(0)
        use = InMemory.evaluate.lower(*arguments).compile().memory_analysis()  # type: ignore[attr-defined]
        assert use is not None
        # The inputs exist three times: as read, as stacked, and on the device.
        return 3 * use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes

    def _parts(self) -> Iterator[InMemory]:
        self.sizes = self.sizes or self.data.plan(self._bytes_needed)
        return map(self.place, self.data.read(self.sizes))

    def _total(self, of_part: Callable[[InMemory], Any], combine: Callable) -> Any:
        # Waiting for each result stops chunks from piling up ahead of the device.
        results = map(jax.block_until_ready, map(of_part, self._parts()))
        return functools.reduce(combine, results)

    def evaluate(self, request: Request, messages: Kept, step: Array) -> tuple[Evaluation, Kept]:
        def of_part(part: InMemory) -> Evaluation:
            return part.evaluate(request, NONE_KEPT, step)[0]

        return self._total(of_part, Evaluation.plus), messages

    def survey(self, params: Any, probes: int) -> Survey:
        return self._total(lambda part: part.survey(params, probes), optax.tree.add)

    def has_labels(self) -> bool:
        return any(map(InMemory.has_labels, self._parts()))


@dataclass
class Stream:
    place: Callable[[Dataset], InMemory]
    data: Iterator[Dataset]
    latest: tuple[int, InMemory] | None = None  # a step and its examples, for line searches
    has_seen_labels: bool = False

    is_traceable: ClassVar[bool] = False

    def evaluate(self, request: Request, messages: Kept, step: Array) -> tuple[Evaluation, Kept]:
        if self.latest is None or self.latest[0] != step:
            if (part := next(self.data, None)) is None:
                raise DataEnded if self.latest else ValueError("the iterator gave no data set")
            self.latest = int(step), self.place(part)
            self.has_seen_labels = self.has_seen_labels or self.latest[1].has_labels()
        return self.latest[1].evaluate(request, NONE_KEPT, step)

    def survey(self, params: Any, probes: int) -> Survey:
        raise NotImplementedError("a stream can be read only once")

    def has_labels(self) -> bool:
        return self.has_seen_labels or self.latest is None


@dataclass
class AcrossProcesses:
    """Each process evaluates its own examples, and one all-reduce sums the results."""

    own: Source
    mesh: Mesh

    is_traceable: ClassVar[bool] = False

    def check_agreement(self, params: Any, step: int) -> None:
        """Each process steps its own copy of the parameters, so all must start from one point."""
        leaves = (np.asarray(x).tobytes() for x in jax.tree.leaves(params))
        own = step, zlib.crc32(b"".join(leaves)) >> 1
        ranks = sorted({device.process_index for device in self.mesh.devices.flat})
        table = np.outer(np.equal(ranks, jax.process_index()), own).astype(np.int32)
        steps, checksums = np.asarray(sharding.sum_over_processes(table, self.mesh)).T.tolist()
        if len(set(steps)) > 1 or len(set(checksums)) > 1:
            raise ValueError(
                f"the processes start from different parameters or steps (steps {steps}); give all "
                "the same parameters, or load the newest checkpoint in every one"
            )

    def evaluate(self, request: Request, messages: Kept, step: Array) -> tuple[Evaluation, Kept]:
        has_ended = False
        try:
            own, messages = self.own.evaluate(request, messages, step)
        except DataEnded:  # the others wait for this process's part of the sum
            changes = request.statistics.no_changes() if request.statistics else ()
            zero, has_ended = full((), 0), True
            own = Evaluation(
                zero, request.params, changes and (*changes, zero), full((), 0, np.int32)
            )
        votes = np.append(np.arange(len(Status)) == int(own.status), has_ended)
        *sums, votes = sharding.sum_over_processes(
            (*own[:-1], votes.astype(own.value.dtype)), self.mesh
        )
        if votes[-1]:
            raise DataEnded
        total = Evaluation._make((*sums, np.flatnonzero(votes)[-1].astype(np.int32)))
        return sharding.replicate(total, sharding.local_mesh(self.mesh)), messages

    def survey(self, params: Any, probes: int) -> Survey:
        return sharding.sum_over_processes(self.own.survey(params, probes), self.mesh)

    def has_labels(self) -> bool:
        return bool(sharding.sum_over_processes(np.int32(self.own.has_labels()), self.mesh))
