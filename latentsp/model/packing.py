"""Move arrays between a user's keys and the flat arrays that the algorithms work on.

A key is "unary" or names a *group*, a set of factors with one row each. The graph's *skeleton*, its
form without names, joins groups into *families* (`graph.families`), each one array of factors. It
also has one array of *nodes*, which receive messages. These are the rows of the keys
`graph.layers`: the variables, and in a region graph the groups with factors inside larger ones.
"""

import itertools
from collections.abc import Mapping, Sequence

from latentsp.core.arrays import namespace, resize  # `resize` crops or pads the leading axes
from latentsp.core.axes import HostOrDevice
from latentsp.graphs.graph import Graph


def join_rows(parts: Sequence[HostOrDevice], size: int, fill: float = 0) -> HostOrDevice:
    """Concatenate arrays, padded with `fill` to one row shape, and add zero rows up to `size`."""
    row_shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    parts = [resize(part, (len(part), *row_shape), fill) for part in parts]
    return resize(parts[0] if len(parts) == 1 else namespace(parts).concatenate(parts), [size])


def _split_rows(graph: Graph, names: Sequence[str], rows: HostOrDevice) -> dict[str, HostOrDevice]:
    """Cut concatenated rows back into an array for each of the keys `names`."""
    ends = itertools.accumulate((graph.shapes[name][0] for name in names), initial=0)
    return {name: rows[a:b] for name, (a, b) in zip(names, itertools.pairwise(ends), strict=True)}


def pack_nodes(graph: Graph, layers: Mapping[str, HostOrDevice], fill: float = 0) -> HostOrDevice:
    """Join arrays by key into one array with a row for each node."""
    return join_rows([layers[name] for name in graph.layers], graph.skeleton.num_nodes, fill)


def unpack_nodes(graph: Graph, nodes: HostOrDevice) -> dict[str, HostOrDevice]:
    """Split an array with a row for each node by key. The rows keep their padding."""
    return _split_rows(graph, graph.layers, nodes)


def pack_rows(graph: Graph, groups: Mapping[str, HostOrDevice]) -> tuple[HostOrDevice, ...]:
    """Join arrays by group into an array for each family, with a row for each factor."""
    pairs = zip(graph.families, graph.skeleton.families, strict=True)
    # `children` has a row for each of the family's factors, and may end in rows of padding.
    return tuple(join_rows([groups[n] for n in names], len(f.children)) for names, f in pairs)


def unpack_rows(graph: Graph, families: Sequence[HostOrDevice]) -> dict[str, HostOrDevice]:
    """Split each family's array by group. The rows keep their padding."""
    pairs = zip(graph.families, families, strict=True)
    return {k: x for names, rows in pairs for k, x in _split_rows(graph, names, rows).items()}
