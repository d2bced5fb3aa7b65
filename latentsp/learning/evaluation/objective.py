"""The weighted sum of the examples' losses, and its gradient, for a data set in memory.

A data set is a tuple of buckets, whose graphs are padded to one shape, and a bucket is a tuple of
batches, whose inputs have one shape. Each example's messages are kept from one evaluation to the
next, as a warm start. Its *clamped problem* is inference over the labellings that its labels allow.
Its *free problem* is inference over all labellings, and a `MessagePair` holds the messages of both.
In a bucket that `is_complete` every variable has one label, so the clamped problem needs none.

A model may have *running statistics*, such as BatchNorm's means, which it updates itself and which
get no gradient. A data set may have `shares`: bounds on the expected fraction of all its variables
in each state. They are met by adding a Lagrange multiplier for each state to the clamped scores.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh

from latentsp.core.arrays import SKIP_PADDING, per_row
from latentsp.core.axes import HostOrDevice
from latentsp.core.pytree import pytree, static
from latentsp.core.status import Status, flag, worst
from latentsp.data import microbatches, minibatch, sharding
from latentsp.data.batches import Batch, Bucket, Dataset, map_batches, replace_batches
from latentsp.data.mapping import ModelFunction
from latentsp.data.statistics import Statistics
from latentsp.learning.criteria.base import Criterion, Effort, Example, ExampleLoss, MessagePair
from latentsp.learning.evaluation.examples import (
    Changes,
    ModelArgument,
    Params,
    TrainingBucket,
    unwrap_model,
)
from latentsp.learning.evaluation.overall import (
    ClampedSums,
    Multipliers,
    multiplier_scores,
    solve_multipliers,
)

# The kept messages. `store[bucket][batch]` is a `MessagePair` whose arrays have a first axis for
# the batch's examples, or None if messages are not kept.
Store = tuple[tuple[Any, ...], ...]


class Request(NamedTuple):
    """Where and how the optimizer wants the objective evaluated."""

    params: Params  # the weights
    temperature: Array  # the ε of ε ln Σ exp(score / ε); it falls if the run cools
    effort: Effort | None = None  # how far to pass messages; by default as the solver says
    statistics: Statistics | None = None  # running statistics; by default `Objective.statistics`


class Evaluation(NamedTuple):
    """The objective without its regulariser. Every field but the status is a sum over examples."""

    value: Array
    gradient: Params
    changes: Changes  # weighted sums of the running statistics' changes, then the total weight
    status: Array  # the worst of the examples' `Status` codes, which is the highest

    def plus(self, other: "Evaluation") -> "Evaluation":
        sums = optax.tree.add(self[:-1], other[:-1])
        return Evaluation._make((*sums, worst(self.status, other.status)))


class StoreUpdate(NamedTuple):
    """New messages for some examples of one batch, which are not yet written to the store."""

    rows: Array | None  # the examples' places in the batch, with -1 for padding; None for all
    messages: MessagePair | None


StoreUpdates = tuple[tuple[StoreUpdate, ...], ...]  # by bucket and batch, like a `Store`


@pytree
class Objective:
    """The sum of the examples' losses, which is the training objective without its regulariser."""

    criteria: tuple[Criterion, ...]  # for each bucket, the loss of one example, with its options
    statistics: Statistics  # the model's running statistics when the run began
    # The user's function from weights and inputs to scores. A plain function is no valid argument
    # of a jitted one, so it is wrapped in a pytree that holds it as a static field.
    wrapped_model: ModelArgument
    batch_lengths: tuple[int, ...] = static()  # the examples in each batch, before sharding
    batch_size: int | None = static()  # of a minibatch; None if every step sees every example
    keep_messages: bool = static()  # False starts every evaluation from zero messages
    mesh: Mesh | None = static()  # the devices over which the examples are spread, if several

    @property
    def model(self) -> ModelFunction:
        return unwrap_model(self.wrapped_model)

    def evaluate(
        self,
        data: Dataset,
        store: Store,
        multipliers: Multipliers | None,
        request: Request,
        key: Array | None,
        step: Array,
    ) -> tuple[Evaluation, StoreUpdates, Multipliers | None]:
        """The value and gradient on this step's examples, their new messages, and new multipliers.

        The multipliers keep each state's fraction of the variables within the bounds `data.shares`,
        and are None if there are no such bounds. A `key` of None turns dropout off.
        """

        def on_device(data: Dataset, store: Store, replicated: tuple) -> tuple[StoreUpdates, tuple]:
            criteria, (params, temperature, effort, statistics), multipliers, key, step = replicated
            criteria = tuple(criterion.at_temperature(temperature) for criterion in criteria)
            if effort is not None:
                criteria = tuple(criterion.with_effort(effort) for criterion in criteria)
            rows = map_batches(lambda *_: None, data)  # None stands for all of a batch's examples
            # The key has two streams: 0 orders the minibatches, and 1 is for the model's dropout.
            if self.batch_size is not None:
                order_key = jax.random.fold_in(key, 0)
                data, store, rows = self.draw_minibatch(data, store, order_key, step)
            if key is not None:
                key = jax.random.fold_in(jax.random.fold_in(key, 1), step)
            # Bundle each bucket with all that running the model and its loss on it needs.
            parts = [
                TrainingBucket(self.model, statistics, key, bucket, criterion, messages)
                for bucket, criterion, messages in zip(data.buckets, criteria, store, strict=True)
            ]
            meets_shares: HostOrDevice = np.True_
            if data.shares is not None:
                # Newton's method finds the multipliers; each of its steps calls `solve_clamped`.
                solve_clamped = functools.partial(self._clamped_sums, parts, params)
                multipliers, meets_shares = solve_multipliers(
                    data.shares, solve_clamped, multipliers, temperature
                )
                scores = multiplier_scores(data.shares, multipliers)
                parts = [part._replace(multiplier_scores=scores) for part in parts]
            sums, messages = zip(*(self._of_bucket(part, params) for part in parts), strict=True)
            total = functools.reduce(Evaluation.plus, sums)
            status = worst(total.status, flag(~meets_shares, Status.NOT_CONVERGED))
            total = total._replace(status=status)
            if self.mesh is not None:  # sum over the devices, and take the worst of their statuses
                status = lax.pmax(total.status, sharding.AXIS)
                total = Evaluation._make((*lax.psum(total[:-1], sharding.AXIS), status))
            updates = map_batches(lambda _, __, *fields: StoreUpdate(*fields), data, rows, messages)
            return updates, (total, multipliers)

        request = request._replace(statistics=request.statistics or self.statistics)
        replicated = self.criteria, request, multipliers, key, step
        # Each device gets its own rows of the data and the store, and all of `replicated`.
        on_all_devices = sharding.spread(on_device, self.mesh, data)
        updates, (evaluation, multipliers) = on_all_devices(data, store, replicated)
        return evaluation, updates, multipliers

    def _of_bucket(self, part: TrainingBucket, params: Params) -> tuple[Evaluation, tuple]:
        """The sum over one bucket's examples, and the new messages of each of its batches."""

        def total_loss(params: Params, bucket: Bucket) -> tuple[Array, tuple]:
            # `map` runs the model on each example, and `term` turns its scores into a loss.
            # `changes` says how far the model moved its running statistics.
            results = part._replace(bucket=bucket).map(
                params, lambda example, _: part.criterion.term(example, bucket.is_complete)
            )
            losses, changes = zip(*results, strict=True)  # each has one item for each batch
            changes = functools.reduce(
                optax.tree.add, map(_weighted_changes, bucket.batches, changes)
            )
            values, statuses = zip(*map(_weighted_loss, bucket.batches, losses), strict=True)
            kept = (
                jax.tree.map(lambda x: x.astype(float), loss.messages)
                if self.keep_messages
                else None
                for loss in losses
            )
            return optax.tree.sum(values), (changes, worst(*statuses), tuple(kept))

        def evaluate(bucket: Bucket) -> tuple[Evaluation, tuple]:
            with_gradient = jax.value_and_grad(total_loss, has_aux=True)
            (value, (changes, status, kept)), gradient = with_gradient(params, bucket)
            return Evaluation(value, gradient, changes, status), kept

        # A CPU is quicker on microbatches that fit its cache. The loop over them only adds up
        # values and gradients, so it cannot serve examples with messages or running statistics.
        has_state = bool(jax.tree.leaves((part.messages, part.statistics)))
        count = 1 if has_state else microbatches.count(part.bucket, params)
        if count == 1:
            return evaluate(part.bucket)

        def add_microbatch(index: Array, so_far: Evaluation) -> Evaluation:
            return so_far.plus(evaluate(microbatches.microbatch(part.bucket, count, index))[0])

        zero = Evaluation(
            jnp.zeros((), float), optax.tree.zeros_like(params), (), jnp.int32(Status.OK)
        )
        return lax.fori_loop(0, count, add_microbatch, zero), part.messages

    def _clamped_sums(
        self, parts: list[TrainingBucket], params: Params, scores: Array
    ) -> ClampedSums:
        """Solve every clamped problem, with these (states,) scores of the multipliers, and sum."""

        def by_batch(part: TrainingBucket) -> Iterator[ClampedSums]:
            def of_example(example: Example, sizes: Array) -> ClampedSums:
                """`sizes` says how much each variable counts in the fractions."""
                value, beliefs = part.criterion.clamped_problem(example)
                return ClampedSums.of(value, beliefs, sizes, len(scores))

            results = part._replace(multiplier_scores=scores).map(params, of_example)
            for batch, (by_example, _) in zip(part.bucket.batches, results, strict=True):
                yield jax.tree.map(functools.partial(_weighted_sum, batch), by_example)

        total = functools.reduce(optax.tree.add, (x for part in parts for x in by_batch(part)))
        return total if self.mesh is None else lax.psum(total, sharding.AXIS)

    def draw_minibatch(
        self, data: Dataset, store: Store, key: Array, step: Array
    ) -> tuple[Dataset, Store, tuple]:
        """This device's part of a step's minibatch: the examples, their messages and their rows.

        Each batch gives a fixed number of rows, padded with -1, so that shapes do not change from
        step to step. The examples are weighted to stand for the whole data set.
        """
        assert self.batch_size is not None
        total, batch_size = sum(self.batch_lengths), self.batch_size
        devices = sharding.num_devices(self.mesh)
        cursor = minibatch.cursor_at(step, total, batch_size)  # the epoch, and the place in it
        # A batch's quota says at which places in an epoch its examples are drawn, and the most that
        # it can give to one minibatch. `map_batches` visits the batches in the same order.
        quotas = enumerate(minibatch.quotas(list(self.batch_lengths), batch_size))

        def rows_of_next_batch(*_: object) -> Array:
            index, quota = next(quotas)
            rows = minibatch.draw(jax.random.fold_in(key, index), quota, total, batch_size, cursor)
            if devices == 1:
                return rows
            # A batch's example j is on device j % devices, in row j // devices there.
            is_here = (rows >= 0) & (rows % devices == lax.axis_index(sharding.AXIS))
            (places,) = jnp.nonzero(is_here, size=quota.capacity_per_device(devices), fill_value=-1)
            return jnp.where(places >= 0, rows[places] // devices, -1)

        def take(_: Bucket, batch: Batch, rows: Array) -> Batch:
            chosen = jax.tree.map(lambda x: x[rows], batch)
            return replace(
                chosen, weights=jnp.where(rows >= 0, chosen.weights * (total / batch_size), 0)
            )

        def take_messages(_: Bucket, __: Batch, messages: MessagePair, rows: Array) -> MessagePair:
            return jax.tree.map(lambda x: x[rows], messages)

        rows = map_batches(rows_of_next_batch, data)
        store = map_batches(take_messages, data, store, rows)
        return replace_batches(take, data, rows), store, rows

    def zero_store(self, data: Dataset) -> Store:
        """Zero messages for every example, for a cold start."""

        def zeros(bucket: Bucket, batch: Batch) -> MessagePair | None:
            if not self.keep_messages:
                return None
            criterion = self.criteria[data.buckets.index(bucket)]
            # A bucket's graphs have one shape, so the first stands for all.
            of_one = criterion.initial_messages(
                bucket.graph(0), batch.labels, bucket.is_complete, jnp.result_type(float)
            )
            return jax.tree.map(lambda x: np.zeros((len(batch), *x.shape), x.dtype), of_one)

        return map_batches(zeros, data)

    def empty_updates(self, data: Dataset, store: Store) -> StoreUpdates:
        """Updates that leave the store as it is, in the shapes that `evaluate` returns."""
        if self.batch_size is None:
            return map_batches(
                lambda _, __, messages: StoreUpdate(rows=None, messages=messages), data, store
            )
        devices = sharding.num_devices(self.mesh)
        quotas = iter(minibatch.quotas(list(self.batch_lengths), self.batch_size))

        def all_padding(bucket: Bucket, batch: Batch, messages: MessagePair | None) -> StoreUpdate:
            # A quota's capacity is the most examples that its batch can give to one minibatch.
            size = devices * next(quotas).capacity_per_device(devices)
            return StoreUpdate(
                jnp.full(size, -1, jnp.int32),
                jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), messages),
            )

        return map_batches(all_padding, data, store)

    def updated_store(self, data: Dataset, store: Store, updates: StoreUpdates) -> Store:
        """The store with the updates written in. Each device writes the rows that it holds."""

        def write(
            bucket: Bucket, batch: Batch, old: MessagePair | None, update: StoreUpdate
        ) -> MessagePair | None:
            if update.rows is None:
                return update.messages
            # `SKIP_PADDING` drops the writes to row -1, which would otherwise be the last row.
            return jax.tree.map(
                lambda x, new: x.at[update.rows].set(new, **SKIP_PADDING), old, update.messages
            )

        def on_device(data: Dataset, store_and_updates: tuple, _: tuple) -> tuple:
            return map_batches(write, data, *store_and_updates), ()

        # The last argument and the last result are for replicated values, of which there are none.
        written, _ = sharding.spread(on_device, self.mesh, data)(data, (store, updates), ())
        return written


def _weighted_sum(batch: Batch, values: Array) -> Array:
    """Sum over a batch. An example of weight 0 adds nothing, even if its value is not finite."""
    weights = per_row(batch.weights.astype(float), values)  # shaped to broadcast against `values`
    return jnp.where(weights > 0, weights * values.astype(float), 0).sum(0)


def _weighted_loss(batch: Batch, losses: ExampleLoss) -> tuple[Array, Array]:
    """The weighted sum of a batch's losses, and the worst status of an example that has weight."""
    has_weight, weights = batch.weights > 0, batch.weights.astype(float)
    are_valid = jnp.all((weights >= 0) & (weights < jnp.inf))
    status = jnp.where(has_weight, losses.status, 0).max()  # 0 is OK, and higher is worse
    status = worst(status, flag(~are_valid, Status.BAD_SETTING))
    return _weighted_sum(batch, losses.value), status


def _weighted_changes(batch: Batch, changes: Changes) -> Changes:
    """Each statistic's weighted sum of changes, then the total weight; () with no statistics."""
    weights = batch.weights.astype(float)
    return changes and (*(jnp.tensordot(weights, x, 1) for x in changes), weights.sum())
