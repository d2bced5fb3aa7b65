"""The task loss ℓ: what each wrong prediction costs, as potentials added to the model's."""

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
from latentsp.model.potentials import Checked, Potentials, check_against_shapes

# "hamming", a function from the labels to potentials, a (K, K) array-like of costs, or None.
TaskLossArgument = str | Callable[[Array], Potentials] | Any


@pytree
class TaskLoss:
    """A checked `task_loss` argument."""

    costs: Array | None  # (K, K): the cost of the second state when the label is the first
    rule: str | Callable[[Array], Potentials] = static()  # "hamming", "costs" or a user's function

    def potentials(self, shapes: Mapping[str, Axes], labels: Array) -> Checked:
        """ℓ by name, for (N,) states or an (N, K) mask, checked against their graph's `shapes`."""
        if callable(self.rule):
            return check_against_shapes(shapes, self.rule(jax.device_put(labels)))
        states = shapes[UNARY][1]
        allowed = as_mask(labels, states)
        if self.costs is None:  # Hamming: each state that the label rules out costs 1
            return check_against_shapes(shapes, {UNARY: (~allowed).astype(float)})
        if self.costs.shape != (states, states):
            raise ValueError(
                f"a cost matrix must have shape {(states, states)}; got {self.costs.shape}"
            )
        # If several labels are allowed, a state costs the least that it does under any of them.
        # If all are, the label is unknown and every state costs nothing.
        xp = namespace(allowed, self.costs)  # NumPy, unless given JAX arrays
        costs = xp.where(allowed[:, :, None], self.costs[None], np.inf).min(1)
        return check_against_shapes(
            shapes, {UNARY: xp.where(allowed.all(1, keepdims=True), 0, costs)}
        )


def check_task_loss(option: TaskLossArgument, name: str) -> TaskLoss | None:
    """Check a `task_loss` or `clamped_loss` argument; `name` says which, for the error."""
    if option is None:
        return None
    if isinstance(option, str) and option != "hamming":
        raise ValueError(
            f'{name} must be None, "hamming", a cost matrix or a function; got {option!r}'
        )
    if isinstance(option, str) or callable(option):
        return TaskLoss(costs=None, rule=option)
    return TaskLoss(as_array(option, float), "costs")
