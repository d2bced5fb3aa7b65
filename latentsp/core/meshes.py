"""Decorators that let a public function be called under any device mesh that its caller has set.

JAX has three kinds of mesh axis. On *auto* axes the compiler chooses each array's sharding, and
nothing needs doing. On *explicit* axes the sharding is part of an array's type, and every operation
must determine it. *Manual* axes are those inside a `shard_map`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from latentsp.core.arrays import is_outermost
from latentsp.core.loops import varying_like

P = ParamSpec("P")
T = TypeVar("T")


def _flatten(arguments: tuple, options: dict) -> tuple[list, PyTreeDef]:
    """The leaves and the structure of a call's arguments."""
    # JAX has deprecated treating an iterator as a leaf, unless `is_leaf` says that it is one.
    return jax.tree.flatten((arguments, options), is_leaf=lambda node: isinstance(node, Iterator))


def in_any_mesh(function: Callable[P, T]) -> Callable[P, T]:
    """Let a function of one example run under explicit mesh axes, or inside `shard_map`.

    Explicit axes become auto axes for the call, and the example's result is replicated. The batch
    axis of an enclosing `vmap` stays sharded. Inside `shard_map`, all JAX arrays among the
    arguments are cast to vary over the same mesh axes, so that they can meet in a loop's carry.
    """

    @functools.wraps(function)
    def wrapped(*arguments: P.args, **options: P.kwargs) -> T:
        leaves, structure = _flatten(arguments, options)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        # Use the mesh that the caller has set, or else that of the first argument with one.
        meshes = [
            jax.sharding.get_abstract_mesh(),
            *(jax.typeof(x).sharding.mesh for x in arrays.values()),
        ]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        if not (arrays and (mesh.explicit_axes or mesh.manual_axes)):
            return function(*arguments, **options)

        def call(arrays: dict[int, jax.Array]) -> T:
            """Call the function with these arrays in place of the leaves at the same indices."""
            cast = varying_like(arrays)
            merged = dict(enumerate(leaves)) | cast(arrays)
            arguments, options = jax.tree.unflatten(structure, merged.values())
            return function(*arguments, **options)

        if not mesh.explicit_axes:
            return call(arrays)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(
                call, axes=mesh.explicit_axes, out_sharding=PartitionSpec()
            )(arrays)

    return wrapped


def without_ambient_mesh(function: Callable[P, T]) -> Callable[P, T]:
    """Switch off the caller's `jax.set_mesh` for a function that places its arrays itself.

    The mesh cannot be changed while a caller is being traced, so `in_any_mesh` applies then.
    """

    @functools.wraps(function)
    def wrapped(*arguments: P.args, **options: P.kwargs) -> T:
        # A `Trainer` is not a pytree, yet its fields may hold the only values that are traced.
        fields = tuple(vars(x) for x in arguments if dataclasses.is_dataclass(type(x)))
        arrays = [x for x in _flatten(arguments + fields, options)[0] if isinstance(x, jax.Array)]
        if not is_outermost(arrays):
            return in_any_mesh(function)(*arguments, **options)
        with jax.set_mesh(None):
            return function(*arguments, **options)

    return wrapped
