"""The task loss ℓ, as potentials to add to the model's."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from latentsp.graphs.graph import UNARY, Axes
from latentsp.inference.evidence import as_mask
from latentsp.inference.potentials import Potentials, as_table, conform, dtype_of
from latentsp.pytree import pytree, static

TaskLossOption = str | Callable[[Array], Potentials] | Any


@pytree
class TaskLoss:
    """A checked `task_loss` argument."""

    costs: Array | None  # (K, K): the cost of the second state when the label is the first
    rule: str | Callable[[Array], Potentials] = static()

    def potentials(self, shapes: Mapping[str, Axes], labels: Array) -> dict[str, Any]:
        if callable(self.rule):
            return conform(shapes, self.rule(labels))
        states = shapes[UNARY][1]
        allowed = as_mask(labels, states)
        if self.costs is None:
            return {UNARY: (~allowed).astype(float)}
        if self.costs.shape != (states, states):
            raise ValueError(
                f"a cost matrix must have shape {(states, states)}; got {self.costs.shape}"
            )
        # A set of labels costs what its kindest member does, and an unknown label costs nothing.
        costs = jnp.where(allowed[:, :, None], self.costs[None], jnp.inf).min(1)
        return {UNARY: jnp.where(allowed.all(1, keepdims=True), 0, costs)}


def check_task_loss(option: TaskLossOption, name: str) -> TaskLoss | None:
    if option is None:
        return None
    if isinstance(option, str) and option != "hamming":
        raise ValueError(
            f'{name} must be None, "hamming", a cost matrix or a function; got {option!r}'
        )
    if isinstance(option, str) or callable(option):
        return TaskLoss(None, option)
    return TaskLoss(jnp.asarray(option, float), "costs")


def add_potentials(shapes: Mapping[str, Axes], potentials: Potentials, extra: Potentials) -> dict:
    """The sum of two checked sets of potentials, in the floating type of the first."""
    total = dict(potentials)
    dtype = dtype_of(potentials)
    for name, addend in jax.tree.map(lambda x: x.astype(dtype), dict(extra)).items():
        shape = shapes[name]
        total[name] = (
            as_table(shape, total[name]) + as_table(shape, addend) if name in total else addend
        )
        if name in potentials and total[name].ndim == len(shape):
            total[name] = jnp.broadcast_to(total[name], shape)
    return total
