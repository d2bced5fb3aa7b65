"""Make `vmap` cheap for message passing, by turning its batch axis into lanes.

*Lanes* are a last axis on every array, with one entry for each example on the same graph, or with
size 1 if the array is the same for all examples. A table of scores is then read once for the whole
batch, and a gather moves whole rows of adjacent numbers.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from latentsp.core.axes import PerLane, PyTree

OnGraph = Callable[[PyTree, PyTree], PyTree]  # function(graph, data)


@custom_vmap
def any_in_batch(flags: Array) -> Array:
    """Whether any flag is set, in this example or in any other of an enclosing `vmap`.

    The result is not batched, so a `cond` on it runs one branch. A batched test would run both.
    """
    return jnp.max(flags)


@any_in_batch.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    # Here the flags include the batch axis. False tells `vmap` that the result has none.
    return any_in_batch(flags), False


def num_lanes(tree: PyTree) -> int:
    """The size of the leaves' last axis, on which a leaf of size 1 is broadcast."""
    return max(leaf.shape[-1] for leaf in jax.tree.leaves(tree))


def lane_sum(x: Array) -> PerLane:
    """Sum over every axis but the last."""
    x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return x.sum()[None] if x.shape[-1] == 1 else x.sum(0)


def lane_max(x: Array) -> PerLane:
    """The maximum of non-negative numbers over every axis but the last, or 0 if there are none."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).max(0, initial=None if x.size else 0)


def add_lane(tree: PyTree) -> PyTree:
    """Give every leaf a last axis of size 1."""
    return jax.tree.map(lambda x: jnp.expand_dims(x, -1), tree)


def drop_lane(tree: PyTree) -> PyTree:
    """Undo `add_lane`."""
    return jax.tree.map(lambda x: x[..., 0], tree)


def over_lanes(function: OnGraph, for_graphs: Callable | None = None) -> OnGraph:
    """Wrap `function(graph, data)`, whose data and results have lanes, to take a single example.

    Under `vmap`, the wrapper moves the batch axis into the lanes and calls `function` once.

    That is impossible if the graph is batched too. The wrapper then tries
    `for_graphs(size, batched, graph, data)`, which has the arguments of a `custom_vmap` rule and
    returns the batched results, or None to decline. The last resort is an ordinary `vmap`.
    """
    function = jax.jit(function)  # so that it is traced once for each number of lanes

    @custom_vmap
    def with_lanes(graph: PyTree, data: PyTree) -> PyTree:
        return function(graph, data)

    @with_lanes.def_vmap
    def _(size: int, batched: list, graph: PyTree, data: PyTree) -> tuple[PyTree, PyTree]:
        graph_is_batched, data_is_batched = batched  # trees with a flag for each leaf
        lanes = num_lanes(data)  # more than 1 if an inner `vmap` has been turned into lanes

        def batch_into_lanes(x: Array, is_batched: bool) -> Array:
            """(size, ..., lanes) becomes (..., size × lanes)."""
            if not is_batched:
                return x if x.shape[-1] == 1 else jnp.tile(x, size)
            x = jnp.moveaxis(jnp.broadcast_to(x, (*x.shape[:-1], lanes)), 0, -2)
            return x.reshape(*x.shape[:-2], size * lanes)

        def batch_out_of_lanes(x: Array) -> Array:
            """(..., size × lanes) becomes (size, ..., lanes)."""
            x = jnp.broadcast_to(x, (*x.shape[:-1], size * lanes))
            return jnp.moveaxis(x.reshape(*x.shape[:-1], size, lanes), -2, 0)

        if any(jax.tree.leaves(graph_is_batched)):
            axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
            result = for_graphs and for_graphs(size, batched, graph, data)
            result = result or jax.vmap(function, axes)(graph, data)
        else:
            # Calling `with_lanes` again lets an outer `vmap` add its batch to the lanes as well.
            data = jax.tree.map(batch_into_lanes, data, data_is_batched)
            result = jax.tree.map(batch_out_of_lanes, with_lanes(graph, data))
        return result, jax.tree.map(lambda _: True, result)  # every result has a batch axis

    return lambda graph, data: drop_lane(with_lanes(graph, add_lane(data)))
