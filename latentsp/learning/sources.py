"""Evaluations that go through the host: chunks, streams, and sums over processes."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from latentsp.inference.status import Status
from latentsp.learning import sharding
from latentsp.learning.batches import Dataset
from latentsp.learning.chunks import Chunked
from latentsp.learning.descent import Progress
from latentsp.learning.objective import Evaluation, Objective, Store
from latentsp.learning.steppers import Request
from latentsp.learning.trainer import Run, Trainer, objective_for

Result = tuple[Evaluation, Store, Store]


@jax.jit
def _evaluate_kept(
    objective: Objective, data: Dataset, store: Store, visits: Store, *point: Any
) -> Result:
    store = objective.remember(data, store, visits)
    evaluation, visits = objective.evaluate(data, store, *point)
    return evaluation, store, visits


@jax.jit
def _evaluate_fresh(objective: Objective, data: Dataset, *point: Any) -> Evaluation:
    return objective.evaluate(data, objective.cold_store(data), *point)[0]


@jax.jit
def _value(objective: Objective, data: Dataset, params: Any, temperature: Array) -> Array:
    return _evaluate_fresh(objective, data, params, temperature, None, jnp.int32(0)).value


def _fresh(trainer: Trainer, data: Dataset) -> tuple[Objective, Dataset]:
    objective = objective_for(replace(trainer, keep_messages=False, batch_size=None), data)
    return objective, sharding.deal_dataset(data, objective.mesh)


def validation_loss(run: Run, data: Dataset) -> Callable[[Any], float]:
    """The mean loss of held-out examples, with no regulariser and no dropout."""
    prepared, mesh = _fresh(run.trainer, data), run.trainer.mesh

    def mean_loss(params: Any) -> float:
        sums = _value(*prepared, params, run.stepper.temperature), jnp.asarray(len(data), float)
        if mesh is not None and mesh.is_multi_process:
            sums = sharding.sum_over_processes(sums, mesh)
        return float(sums[0] / sums[1])

    return mean_loss


def _sum_of_parts(run: Run, parts: Iterable[Dataset], request: Request, step: Array) -> Evaluation:
    total = None
    for index, part in enumerate(parts):
        point = request.params, request.temperature, jax.random.fold_in(run.key, index), step
        new = _evaluate_fresh(*_fresh(run.trainer, part), *point)
        if total is not None:
            value, gradient = jax.tree.map(jnp.add, total[:2], new[:2])
            new = Evaluation(value, gradient, jnp.maximum(total.status, new.status))
        total = jax.block_until_ready(new)  # or chunks would pile up ahead of the device
        del part
    assert total is not None
    return total


def _plan_chunks(run: Run, data: Chunked) -> list[int]:
    def bytes_needed(part: Dataset) -> int:
        point = run.progress.search.params, run.stepper.temperature, run.key, run.progress.step
        use = _evaluate_fresh.lower(*_fresh(run.trainer, part), *point).compile().memory_analysis()
        assert use is not None
        # The inputs exist three times: as read, as stacked, and on the device.
        return 3 * use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes

    return data.plan(bytes_needed)


def _check_processes_agree(run: Run, mesh: Mesh) -> None:
    """Each process steps its own copy of the parameters, so all must start from one point."""
    leaves = (np.asarray(x).tobytes() for x in jax.tree.leaves(run.progress.search.params))
    own = int(run.start.step), zlib.crc32(b"".join(leaves)) >> 1
    ranks = sorted({device.process_index for device in mesh.devices.flat})
    table = np.outer(np.equal(ranks, jax.process_index()), own).astype(np.int32)
    steps, checksums = np.asarray(sharding.sum_over_processes(table, mesh)).T.tolist()
    if len(set(steps)) > 1 or len(set(checksums)) > 1:
        raise ValueError(
            f"the processes start from different parameters or steps (steps {steps}); give all "
            "the same parameters, or load the newest checkpoint in every one"
        )


def host_evaluator(run: Run, data: Any) -> Callable[[Request, Progress], Result | None] | None:
    """How the host evaluates a request, or None if the whole loop can be compiled."""
    mesh = run.trainer.mesh
    is_distributed = mesh is not None and mesh.is_multi_process
    if isinstance(data, Dataset) and not is_distributed:
        return None
    if not isinstance(data, Dataset | Chunked | Iterator):
        raise TypeError(
            "data must come from latentsp.dataset or latentsp.chunked, or be an iterator of data "
            f"sets; got {type(data).__name__}"
        )
    if not isinstance(data, Dataset) and run.trainer.batch_size is not None:
        raise ValueError(
            "batch_size needs a data set in memory; to stream minibatches, pass an iterator of them"
        )
    if mesh is not None and is_distributed:
        _check_processes_agree(run, mesh)
    sizes = _plan_chunks(run, data) if isinstance(data, Chunked) else []

    def local(request: Request, progress: Progress) -> Result | None:
        step = progress.step + 1
        if isinstance(data, Dataset):
            key = jax.random.fold_in(run.key, jax.process_index())
            point = request.params, request.temperature, key, step
            return _evaluate_kept(run.objective, run.data, progress.store, progress.visits, *point)
        if isinstance(data, Chunked):
            return _sum_of_parts(run, data.read(sizes), request, step), (), ()
        part = next(data, None)
        if part is None and step == run.start.step:
            raise ValueError("the iterator gave no data set")
        return None if part is None else (_sum_of_parts(run, [part], request, step), (), ())

    def distributed(request: Request, progress: Progress) -> Result | None:
        assert mesh is not None
        result = local(request, progress)
        own = result[0] if result else Evaluation(progress.value, request.params, progress.status)
        votes = jnp.append(jnp.arange(len(Status)) == own.status, result is None).astype(float)
        value, gradient, votes = sharding.sum_over_processes((own.value, own.gradient, votes), mesh)
        if result is None or votes[-1]:
            return None
        status = jnp.where(votes[:-1] > 0, jnp.arange(len(Status)), 0).max().astype(jnp.int32)
        return sharding.replicate(Evaluation(value, gradient, status), run.mesh), *result[1:]

    return distributed if is_distributed else local
