"""Move arrays between the groups that users name and the nodes and families of a skeleton."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from latentsp.core.arrays import namespace, resize
from latentsp.core.axes import HostOrDevice
from latentsp.graphs.graph import Graph


def join_rows(parts: Sequence[HostOrDevice], size: int, fill: Any = 0) -> HostOrDevice:
    """Concatenate arrays, each padded to the widest, and pad their rows to `size`."""
    widest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    parts = [resize(part, (len(part), *widest), fill) for part in parts]
    return resize(parts[0] if len(parts) == 1 else namespace(parts).concatenate(parts), [size])


def _split_rows(graph: Graph, names: Sequence[str], rows: HostOrDevice) -> dict[str, HostOrDevice]:
    ends = itertools.accumulate((graph.shapes[name][0] for name in names), initial=0)
    return {name: rows[a:b] for name, (a, b) in zip(names, itertools.pairwise(ends), strict=True)}


def pack_nodes(graph: Graph, layers: Mapping[str, HostOrDevice], fill: Any = 0) -> HostOrDevice:
    return join_rows([layers[name] for name in graph.layers], graph.skeleton.num_nodes, fill)


def unpack_nodes(graph: Graph, nodes: HostOrDevice) -> dict[str, HostOrDevice]:
    return _split_rows(graph, graph.layers, nodes)


def pack_rows(graph: Graph, groups: Mapping[str, HostOrDevice]) -> tuple[HostOrDevice, ...]:
    """For each family, its groups' rows."""
    pairs = zip(graph.families, graph.skeleton.families, strict=True)
    return tuple(join_rows([groups[n] for n in names], len(f.children)) for names, f in pairs)


def unpack_rows(graph: Graph, families: Sequence[HostOrDevice]) -> dict[str, HostOrDevice]:
    pairs = zip(graph.families, families, strict=True)
    return {k: x for names, rows in pairs for k, x in _split_rows(graph, names, rows).items()}
