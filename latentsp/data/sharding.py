"""Spread examples over a mesh's "data" axis, and add up results across processes."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from latentsp.core.arrays import is_concrete
from latentsp.data.batches import Batch, Dataset, map_batches, with_batches

AXIS = "data"


def local_mesh(mesh: Mesh | None) -> Mesh | None:
    """This process's part of the mesh, with automatic axes; None if there is nothing to spread."""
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


def _place(tree: Any, mesh: Mesh, spec: P) -> Any:
    place: Callable = jax.device_put if is_concrete(tree) else jax.lax.with_sharding_constraint
    return place(tree, NamedSharding(mesh, spec))


def replicate(tree: Any, mesh: Mesh | None) -> Any:
    return jax.device_put(tree) if mesh is None else _place(tree, mesh, P())


def shard(tree: Any, mesh: Mesh | None) -> Any:
    return jax.device_put(tree) if mesh is None else _place(tree, mesh, P(AXIS))


def _turns(size: int, devices: int) -> np.ndarray:
    """Example j goes to device j % devices. Indices from `size` up are filler."""
    return np.arange(-(-size // devices) * devices).reshape(-1, devices).T.ravel()


def deal(tree: Any, mesh: Mesh | None) -> Any:
    """Shard the leading axis, filling up with copies of the last example."""
    if mesh is None:
        return jax.device_put(tree)
    dealt = jax.tree.map(
        lambda x: x[np.minimum(_turns(len(x), num_devices(mesh)), len(x) - 1)], tree
    )
    return shard(dealt, mesh)


def collect(tree: Any, size: int, mesh: Mesh | None) -> Any:
    """Undo `deal`."""
    if mesh is None:
        return tree
    order = np.argsort(_turns(size, num_devices(mesh)))[:size]
    return jax.tree.map(lambda x: (np.asarray(x) if is_concrete(x) else x)[order], tree)


def deal_dataset(data: Dataset, mesh: Mesh | None) -> Dataset:
    """Shard the examples and replicate the graphs. Filler has weight 0."""

    def one(_: Any, batch: Batch) -> Batch:
        dealt = deal(batch, mesh)
        is_real = _turns(len(batch), num_devices(mesh)) < len(batch)
        if is_real.all():
            return dealt
        return replace(dealt, weights=dealt.weights * is_real.astype(dealt.weights.dtype))

    return with_batches(data, map_batches(one, data), lambda graphs: replicate(graphs, mesh))


def spread(function: Callable, mesh: Mesh | None, data: Dataset) -> Callable:
    """Run `function(data, by_example, common) -> (by_example, common)` on each device."""
    if mesh is None:
        return function
    layout = with_batches(data, map_batches(lambda *_: P(AXIS), data), lambda _: P())
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(layout, P(AXIS), P()),
        out_specs=(P(AXIS), P()),
        check_vma=False,
    )


@functools.cache
def _summation(mesh: Mesh) -> Callable:
    return jax.jit(lambda rows: rows.sum(0), out_shardings=NamedSharding(mesh, P()))


def sum_over_processes(tree: Any, mesh: Mesh) -> Any:
    """One all-reduce, through the first device that each process has in the mesh."""
    first = {device.process_index: device for device in reversed(mesh.devices.ravel())}
    line = Mesh(np.array([first[process] for process in sorted(first)]), (AXIS,))
    flat, unravel = ravel_pytree(tree)
    row = jax.device_put(flat[None], first[jax.process_index()])
    rows = jax.make_array_from_single_device_arrays(
        (len(first), flat.size), NamedSharding(line, P(AXIS)), [row]
    )
    return unravel(jnp.asarray(np.asarray(_summation(line)(rows).addressable_data(0))))
