"""`lax`'s loops and branches, in forms that also work inside a caller's `shard_map`.

Inside `shard_map`, an array's type lists the mesh axes over which it *varies*, that is, differs
from device to device. JAX refuses a loop whose carry changes type, as one does that starts as zeros
and then meets sharded data. So these wrappers cast the carry, or a branch's result, to vary over
every axis over which an input does. Outside `shard_map` they are the plain `lax` functions.

The last three functions use a branch or a loop to control how XLA compiles an operation.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from latentsp.core.axes import HostOrDevice, PyTree

T = TypeVar("T")


def _varying_axes(leaf: ArrayLike) -> frozenset[str]:
    return jax.typeof(leaf).manual_axis_type.varying


def varying_like(*trees: PyTree) -> Callable[[T], T]:
    """A function that casts a tree to vary over each `shard_map` axis over which any of these does.

    The cast changes types only, and no value.
    """
    is_in_shard_map = jax.sharding.get_abstract_mesh().manual_axes
    axes = is_in_shard_map and frozenset().union(*map(_varying_axes, jax.tree.leaves(trees)))
    if not axes:
        return lambda tree: tree

    def cast(leaf: ArrayLike) -> ArrayLike:
        missing = tuple(sorted(axes - _varying_axes(leaf)))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return lambda tree: jax.tree.map(cast, tree)


def scan(
    step: Callable, start: PyTree, rows: PyTree = None, *, like: PyTree = (), **options: Any
) -> tuple[PyTree, PyTree]:
    """`lax.scan`, with a carry that varies over the mesh axes of `start`, `rows` and `like`.

    Pass as `like` the arrays that `step` closes over, if `start` may not depend on them.
    """
    cast = varying_like(start, rows, like)

    def body(carry: PyTree, row: PyTree) -> tuple[PyTree, PyTree]:
        carry, output = step(carry, row)
        return cast(carry), output

    return lax.scan(body, cast(start), rows, **options)


def while_loop(
    condition: Callable[[T], ArrayLike], step: Callable[[T], T], start: T, like: PyTree = ()
) -> T:
    """`lax.while_loop`, with a carry that varies over the mesh axes of `start` and `like`."""
    cast = varying_like(start, like)
    return lax.while_loop(condition, lambda carry: cast(step(carry)), cast(start))


def fori_loop(low: ArrayLike, high: ArrayLike, step: Callable[[Array, T], T], start: T) -> T:
    """`lax.fori_loop`, with a carry that varies over the mesh axes of `start` and `high`."""
    cast = varying_like(start, high)
    low = low if isinstance(high, int) else varying_like(high)(low)
    return lax.fori_loop(low, high, lambda i, carry: cast(step(i, carry)), cast(start))


def _cast_branches(
    choice: ArrayLike, branches: Sequence[Callable], operands: tuple
) -> list[Callable]:
    """The branches, with results that all vary over the mesh axes of the choice and operands."""
    cast = varying_like(choice, operands)
    return [lambda *x, branch=branch: cast(branch(*x)) for branch in branches]


def cond(condition: ArrayLike, if_true: Callable, if_false: Callable, *operands: PyTree) -> PyTree:
    """`lax.cond`, with branches that agree on their mesh axes."""
    if_true, if_false = _cast_branches(condition, (if_true, if_false), operands)
    return lax.cond(condition, if_true, if_false, *operands)


def switch(index: ArrayLike, branches: Sequence[Callable]) -> PyTree:
    """`lax.switch`, with branches that agree on their mesh axes."""
    return lax.switch(index, _cast_branches(index, branches, ()))


def unfused(always: ArrayLike, function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, which must have the shape of x, compiled apart from the code around it.

    XLA would otherwise fuse the function with a gather before it or an in-place write after it, or
    let it overwrite x. On a CPU the function would then run without vector instructions. XLA does
    not fuse across a `cond`, so `always` must be a traced flag that is true whenever it is run.
    """
    return cond(always, function, lambda x: lax.full(x.shape, 0, x.dtype), x)


def unfused_elementwise(always: ArrayLike, function: Callable[[Array], Array], x: Array) -> Array:
    """`unfused` for an elementwise function, which runs on x flattened.

    The compiled loop is then long even if x has short rows. The outer `unfused` keeps the reshaping
    out of the code before and after, which would otherwise divide to find each index.
    """
    return unfused(always, lambda x: unfused(always, function, x.ravel()).reshape(x.shape), x)


def if_so(condition: HostOrDevice, change: Callable[[T], T], tree: T) -> T:
    """`change(tree)` if the condition holds, and otherwise the tree.

    This is a loop of one iteration or none, which works in place. `cond` would copy the tree.
    """
    return fori_loop(np.int32(0), condition.astype(np.int32), lambda _, x: change(x), tree)
