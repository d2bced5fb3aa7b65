"""Frozen dataclasses that JAX can see through, and operations on whole trees."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from latentsp.core.axes import PyTree

T = TypeVar("T")
# Every class that `pytree` has registered, so that each can be registered with `jax.export` too.
CLASSES: list[type] = []


def static(**options: Any) -> Any:
    """Mark a field as part of the tree's structure, so that changing it recompiles."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and register it as a pytree."""
    CLASSES.append(cls)
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def signature(tree: PyTree) -> tuple:
    """A tree's structure and its leaves' shapes. Trees that differ in these are compiled apart."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(np.shape(leaf) for leaf in leaves)


def select(condition: ArrayLike, new: T, old: T) -> T:
    """`jnp.where`, leaf by leaf. The condition is a scalar, or a vector along every last axis."""

    def choose(if_true: Array, if_false: Array) -> Array:
        leading_axes = range(jnp.ndim(if_true) - 1 if jnp.ndim(condition) else 0)
        return jnp.where(jnp.expand_dims(condition, tuple(leading_axes)), if_true, if_false)

    return jax.tree.map(choose, new, old)


@jax.custom_jvp
def not_differentiable(values: T) -> T:
    """Mark a result whose derivative is not computed, so that asking for it raises."""
    return values


@not_differentiable.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    raise NotImplementedError("this result cannot be differentiated")
