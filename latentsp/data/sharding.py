"""Spread examples over a mesh's "data" axis, and add up results across processes.

A mesh of None stands for a single device throughout. A data set holds *batches*, whose arrays all
have a leading axis of examples, in *buckets*, which also hold the graphs that the examples share.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from latentsp.core.arrays import is_concrete
from latentsp.core.axes import HostOrDevice
from latentsp.data.batches import Batch, Bucket, Dataset, replace_batches

AXIS = "data"  # the name of the mesh's axis over which examples are spread
Tree = TypeVar("Tree")  # any pytree of arrays


def local_mesh(mesh: Mesh | None) -> Mesh | None:
    """This process's part of the mesh; None if there is nothing to spread.

    Its axes have the default type, `Auto`, so the compiler infers how results are sharded.
    """
    if mesh is None:
        return None
    if AXIS not in getattr(mesh, "axis_names", ()):
        raise ValueError(
            f'mesh must be a jax.sharding.Mesh with an axis called "{AXIS}"; got {mesh}'
        )
    if mesh.is_multi_process and len(mesh.local_devices) == 1:
        return None
    return Mesh(mesh.local_mesh.devices, mesh.axis_names)


def num_devices(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.shape[AXIS]


def _place(tree: Tree, mesh: Mesh, spec: P) -> Tree:
    """Move concrete arrays to the mesh's devices, or tell the compiler where traced ones belong."""
    place: Callable = jax.device_put if is_concrete(tree) else jax.lax.with_sharding_constraint
    return place(tree, NamedSharding(mesh, spec))


def replicate(tree: Tree, mesh: Mesh | None) -> Tree:
    """Put a copy of every array on each device."""
    return jax.device_put(tree) if mesh is None else _place(tree, mesh, P())


def shard(tree: Tree, mesh: Mesh | None) -> Tree:
    """Give each device one contiguous part of every array's leading axis."""
    return jax.device_put(tree) if mesh is None else _place(tree, mesh, P(AXIS))


def _round_robin_order(size: int, devices: int) -> np.ndarray:
    """An order of `size` examples whose contiguous parts put example j on device j % devices.

    Its length is rounded up to a multiple of `devices`, so indices from `size` up are padding.
    """
    return np.arange(-(-size // devices) * devices).reshape(-1, devices).T.ravel()


def shard_round_robin(tree: Tree, mesh: Mesh | None) -> Tree:
    """Shard the leading axis of examples round robin, padded with copies of the last example."""
    if mesh is None:
        return jax.device_put(tree)

    def reordered(x: HostOrDevice) -> HostOrDevice:
        return x[np.minimum(_round_robin_order(len(x), num_devices(mesh)), len(x) - 1)]

    return shard(jax.tree.map(reordered, tree), mesh)


def collect_round_robin(tree: Tree, size: int, mesh: Mesh | None) -> Tree:
    """Put `size` examples that were sharded round robin back in order, without the padding."""
    if mesh is None:
        return tree
    order = np.argsort(_round_robin_order(size, num_devices(mesh)))[:size]
    return jax.tree.map(lambda x: (np.asarray(x) if is_concrete(x) else x)[order], tree)


def shard_dataset(data: Dataset, mesh: Mesh | None) -> Dataset:
    """Shard the examples round robin and replicate the graphs. Padding examples get weight 0."""

    def shard_batch(_: Bucket, batch: Batch) -> Batch:
        sharded = shard_round_robin(batch, mesh)
        is_real = _round_robin_order(len(batch), num_devices(mesh)) < len(batch)
        if is_real.all():
            return sharded
        return replace(sharded, weights=sharded.weights * is_real.astype(sharded.weights.dtype))

    # The lambda is applied to the parts with no axis of examples, such as the graphs.
    return replace_batches(shard_batch, data, common=lambda x: replicate(x, mesh))


def spread(function: Callable, mesh: Mesh | None, data: Dataset) -> Callable:
    """Wrap `function(data, by_example, common) -> (by_example, common)` to run on each device.

    A device sees only its part of the examples and of `by_example`, and all of `common`. The
    function itself must make its `common` result agree on all devices, for example with `psum`.
    """
    if mesh is None:
        return function
    # The data set's tree, with a partition spec in place of each batch and of each shared part.
    layout = replace_batches(lambda *_: P(AXIS), data, common=lambda _: P())
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(layout, P(AXIS), P()),
        out_specs=(P(AXIS), P()),
        check_vma=False,  # JAX does not check that the `common` result agrees on all devices
    )


@functools.cache
def _summation(mesh: Mesh) -> Callable:
    """A compiled sum over sharded rows, whose result is on every device of the mesh."""
    return jax.jit(lambda rows: rows.sum(0), out_shardings=NamedSharding(mesh, P()))


def sum_over_processes(tree: Any, mesh: Mesh) -> Any:
    """Add up the processes' trees in one all-reduce, through the first device of each process."""
    # The last value for a key wins, so reversing keeps each process's first device.
    first = {device.process_index: device for device in reversed(mesh.devices.ravel())}
    line = Mesh(np.array([first[process] for process in sorted(first)]), (AXIS,))
    # Each process gives its flattened tree as one row of a global array.
    flat, unravel = ravel_pytree(tree)
    row = jax.device_put(flat[None], first[jax.process_index()])
    rows = jax.make_array_from_single_device_arrays(
        (len(first), flat.size), NamedSharding(line, P(AXIS)), [row]
    )
    total = _summation(line)(rows).addressable_data(0)
    return unravel(jnp.asarray(np.asarray(total)))  # through NumPy, to tie it to no device
