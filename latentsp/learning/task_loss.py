"""The task loss ℓ, as potentials to add to the model's."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from latentsp.core.arrays import as_array, namespace
from latentsp.core.axes import Axes
from latentsp.core.pytree import pytree, static
from latentsp.graphs.graph import UNARY
from latentsp.model.evidence import as_mask
from latentsp.model.potentials import Checked, Potentials, conform

TaskLossArgument = str | Callable[[Array], Potentials] | Any


@pytree
class TaskLoss:
    """A checked `task_loss` argument."""

    costs: Array | None  # (K, K): the cost of the second state when the label is the first
    rule: str | Callable[[Array], Potentials] = static()

    def potentials(self, shapes: Mapping[str, Axes], labels: Array) -> Checked:
        if callable(self.rule):
            return conform(shapes, self.rule(jax.device_put(labels)))
        states = shapes[UNARY][1]
        allowed = as_mask(labels, states)
        if self.costs is None:
            return conform(shapes, {UNARY: (~allowed).astype(float)})
        if self.costs.shape != (states, states):
            raise ValueError(
                f"a cost matrix must have shape {(states, states)}; got {self.costs.shape}"
            )
        # A set of labels costs what its kindest member does, and an unknown label costs nothing.
        xp = namespace(allowed, self.costs)
        costs = xp.where(allowed[:, :, None], self.costs[None], np.inf).min(1)
        return conform(shapes, {UNARY: xp.where(allowed.all(1, keepdims=True), 0, costs)})


def check_task_loss(option: TaskLossArgument, name: str) -> TaskLoss | None:
    if option is None:
        return None
    if isinstance(option, str) and option != "hamming":
        raise ValueError(
            f'{name} must be None, "hamming", a cost matrix or a function; got {option!r}'
        )
    if isinstance(option, str) or callable(option):
        return TaskLoss(None, option)
    return TaskLoss(as_array(option, float), "costs")
