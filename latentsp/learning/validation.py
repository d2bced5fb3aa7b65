"""The loss on held-out examples, and early stopping by it."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from latentsp.core.arrays import as_array
from latentsp.data import sharding
from latentsp.data.batches import Batch, Bucket, Dataset, replace_batches
from latentsp.data.statistics import Statistics
from latentsp.learning.evaluation.objective import Request
from latentsp.learning.evaluation.sources import InMemory
from latentsp.learning.loop import Progress


def _first_examples(data: Dataset, count: int) -> Dataset:
    """Give all but the first `count` examples weight 0, which keeps the compiled program."""

    def masked(_: Bucket, batch: Batch) -> Batch:
        return replace(batch, weights=np.where(np.asarray(batch.ids) < count, batch.weights, 0))

    return replace_batches(masked, data)


class HeldOut:
    """A validation set. `place` puts a data set on the devices, as a source of summed losses."""

    def __init__(
        self,
        place: Callable[[Dataset], InMemory],
        data: Dataset,
        temperature: Array,
        mesh: Mesh | None,
    ) -> None:
        self.place, self.data, self.temperature, self.mesh = place, data, temperature, mesh
        self.source = place(data)
        # A data set holds its examples in buckets, and within those in batches of one shape.
        self.weight = sum(np.sum(x.weights) for bucket in data.buckets for x in bucket.batches)
        if not self.weight > 0:
            raise ValueError("every validation example has weight 0")

    def mean_loss(self, params: optax.Params) -> float:
        """The examples' weighted mean loss, with no regulariser and no dropout."""
        weights, statistics = Statistics.split(params)  # the second is untrained, as BatchNorm's
        # With no `effort`, messages are passed as far as the solver's own settings say.
        request = Request(weights, self.temperature, effort=None, statistics=statistics)
        local_loss = self.source.value(request)  # summed over this process's examples
        loss, weight = local_loss, as_array(self.weight, float)
        if self.mesh is not None and self.mesh.is_multi_process:
            loss, weight = sharding.sum_over_processes((loss, weight), self.mesh)
        if not np.isfinite(loss):
            is_elsewhere = np.isfinite(local_loss)
            which = "of another process" if is_elsewhere else self._first_at_fault(request)
            raise ValueError(
                f"validation example {which} has no finite loss: its inputs or its potentials hold "
                "NaN or +inf, or its labels break a hard constraint"
            )
        return float(loss) / float(weight)

    def _first_at_fault(self, request: Request) -> int:
        """The first example whose loss is not finite, by bisection on sums of the losses."""

        def includes_fault(last: int) -> bool:
            prefix = self.place(_first_examples(self.data, last + 1))
            return not np.isfinite(prefix.value(request))

        return bisect.bisect_left(range(len(self.data)), True, key=includes_fault)


@dataclass
class EarlyStopping:
    """Ends training after `patience` checks without a new best validation loss."""

    loss: Callable[[optax.Params], float]
    patience: int
    epoch: float  # the steps in one pass over the training data
    history: list[float] = field(default_factory=list)  # the loss at each check
    best: Progress | None = None  # the training loop's carry at the check with the lowest loss
    misses: int = 0  # the checks since then that count against `patience`

    def should_stop(self, progress: Progress, is_cooling: bool) -> bool:
        """Measure and record the current weights' loss, and say whether patience has run out.

        A miss does not count in the first epoch, or while training is still well above its final
        temperature, since the weights then say little about those to come.
        """
        loss = self.loss(progress.search.variables)  # the current parameters
        self.misses += not is_cooling and int(progress.step) >= self.epoch
        if loss < min(self.history, default=math.inf):
            self.best, self.misses = progress, 0
        self.history.append(loss)
        return self.misses >= self.patience
