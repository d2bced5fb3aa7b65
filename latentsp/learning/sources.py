"""Where examples come from: memory, chunks or a stream, in one process or summed over several."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from latentsp.core.pytree import pytree
from latentsp.core.status import Status
from latentsp.data import sharding
from latentsp.data.batches import Dataset
from latentsp.data.chunks import Chunked
from latentsp.learning.loop import DataEnded, Progress, Source
from latentsp.learning.objective import Evaluation, Objective, Store
from latentsp.learning.steppers import Request, Stepper

Result = tuple[Evaluation, Store, Store]


@pytree
class InMemory:
    """One data set, placed on the devices. Only this source can be traced."""

    objective: Objective
    data: Dataset
    seed: Array | None  # a random key's data; None turns dropout off

    def _at(
        self, store: Store, params: Any, temperature: Array, step: Array
    ) -> tuple[Evaluation, Store]:
        key = (
            None if self.seed is None else jax.random.wrap_key_data(self.seed, impl="threefry2x32")
        )
        store = store or self.objective.cold_store(self.data)
        return self.objective.evaluate(self.data, store, params, temperature, key, step)

    @jax.jit
    def evaluate(self, request: Request, progress: Progress) -> Result:
        store = progress.store and self.objective.remember(
            self.data, progress.store, progress.visits
        )
        evaluation, visits = self._at(store, request.params, request.temperature, progress.step + 1)
        return evaluation, store, store and visits

    @jax.jit
    def value(self, params: Any, temperature: Array) -> Array:
        """From fresh messages. The gradient is compiled out."""
        return self._at((), params, temperature, jnp.int32(0))[0].value

    def along_a_line(self, stepper: Stepper, progress: Progress) -> Callable | None:
        """The last step's objective, with the evaluation's own gradient."""

        def evaluate(params: Any) -> Evaluation:
            return self._at(progress.store, params, stepper.temperature, progress.step)[0]

        @jax.custom_jvp
        def value(params: Any) -> Array:
            return evaluate(params).value

        @value.defjvp
        def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
            result = evaluate(primals[0])
            slopes = jax.tree.map(
                lambda g, d: (g * d).sum().astype(float), result.gradient, tangents[0]
            )
            return result.value, jax.tree.reduce(jnp.add, slopes)

        return value


def folded(seed: Array, number: int) -> Array:
    """The data of a key of its own for each number."""
    key = jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32")
    return jax.random.key_data(jax.random.fold_in(key, number))


class _OnHost:
    def along_a_line(self, stepper: Stepper, progress: Progress) -> Callable | None:
        return None


@dataclass
class _InParts(_OnHost):
    place: Callable[[Dataset, Array | None], InMemory]  # with messages that start afresh
    seed: Array

    def _sum(self, parts: Iterable[Dataset], request: Request, progress: Progress) -> Result:
        total = None
        for index, part in enumerate(parts):
            new, _, _ = self.place(part, folded(self.seed, index)).evaluate(request, progress)
            if total is not None:
                value, gradient = jax.tree.map(jnp.add, total[:2], new[:2])
                new = Evaluation(value, gradient, jnp.maximum(total.status, new.status))
            total = jax.block_until_ready(new)  # or chunks would pile up ahead of the device
            del part
        assert total is not None
        return total, (), ()


@dataclass
class Chunks(_InParts):
    data: Chunked
    sizes: list[int] = field(default_factory=list)  # for each shape; chosen at the first evaluation

    def evaluate(self, request: Request, progress: Progress) -> Result:
        def bytes_needed(part: Dataset) -> int:
            program = InMemory.evaluate.lower(self.place(part, self.seed), request, progress)  # type: ignore[attr-defined]
            use = program.compile().memory_analysis()
            assert use is not None
            # The inputs exist three times: as read, as stacked, and on the device.
            return (
                3 * use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes
            )

        self.sizes = self.sizes or self.data.plan(bytes_needed)
        return self._sum(self.data.read(self.sizes), request, progress)


@dataclass
class Stream(_InParts):
    data: Iterator[Dataset]

    def evaluate(self, request: Request, progress: Progress) -> Result:
        if (part := next(self.data, None)) is not None:
            return self._sum([part], request, progress)
        if progress.step < progress.first_step:
            raise ValueError("the iterator gave no data set")
        raise DataEnded


@dataclass
class AcrossProcesses(_OnHost):
    """Each process evaluates its own examples, and one all-reduce sums the results."""

    own: Source
    mesh: Mesh

    def check_agreement(self, progress: Progress) -> None:
        """Each process steps its own copy of the parameters, so all must start from one point."""
        leaves = (np.asarray(x).tobytes() for x in jax.tree.leaves(progress.search.params))
        own = int(progress.first_step), zlib.crc32(b"".join(leaves)) >> 1
        ranks = sorted({device.process_index for device in self.mesh.devices.flat})
        table = np.outer(np.equal(ranks, jax.process_index()), own).astype(np.int32)
        steps, checksums = np.asarray(sharding.sum_over_processes(table, self.mesh)).T.tolist()
        if len(set(steps)) > 1 or len(set(checksums)) > 1:
            raise ValueError(
                f"the processes start from different parameters or steps (steps {steps}); give all "
                "the same parameters, or load the newest checkpoint in every one"
            )

    def evaluate(self, request: Request, progress: Progress) -> Result:
        has_ended = False
        try:
            own, store, visits = self.own.evaluate(request, progress)
        except DataEnded:  # the others wait for this process's part of the sum
            own, has_ended = Evaluation(progress.value, request.params, progress.status), True
        votes = np.append(np.arange(len(Status)) == int(own.status), has_ended).astype(
            own.value.dtype
        )
        value, gradient, votes = sharding.sum_over_processes(
            (own.value, own.gradient, votes), self.mesh
        )
        if votes[-1]:
            raise DataEnded
        total = Evaluation(value, gradient, np.flatnonzero(votes)[-1].astype(np.int32))
        return sharding.replicate(total, sharding.local_mesh(self.mesh)), store, visits
