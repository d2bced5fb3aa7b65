"""Pad graphs to one shape, so that they share a compilation and can be stacked."""

from collections.abc import Iterable
from dataclasses import replace

import jax
import numpy as np

from latentsp.core.arrays import resize
from latentsp.core.axes import Axes
from latentsp.graphs.graph import UNARY, Graph, Group, Merge
from latentsp.graphs.layout import with_skeletons


def pad_graphs(graphs: Iterable[Graph]) -> list[Graph]:
    """Pad graphs to one shape. They then share a compilation, and can be stacked for `vmap`.

    Variables and factors keep their indices. Give potentials in the padded `graph.shapes`; what
    the padding holds is ignored. A group that a graph lacks is empty in it.
    """
    graphs = list(graphs)
    for index, graph in enumerate(graphs):
        if not isinstance(graph, Graph):
            raise TypeError(f"graph {index} is a {type(graph).__name__}, not a Graph")
    distinct = {id(graph): graph for graph in graphs}
    if len(distinct) <= 1:
        return graphs
    originals = [jax.tree.map(np.asarray, graph) for graph in distinct.values()]
    padded = dict(zip(distinct, with_skeletons(_pad(originals)), strict=True))
    return [padded[id(graph)] for graph in graphs]


def _pad(graphs: list[Graph]) -> list[Graph]:
    if len({graph.is_region_graph for graph in graphs}) > 1:
        raise ValueError("factor graphs and region graphs cannot be padded together")
    is_junction_tree = any(graph.is_junction_tree for graph in graphs)
    if is_junction_tree and not all(graph.is_exact for graph in graphs):
        raise ValueError("junction trees cannot be padded together with other loopy graphs")
    size = max(graph.num_variables for graph in graphs)
    max_states = max(graph.max_states for graph in graphs)
    names = sorted({name for graph in graphs for name in graph.groups})
    groups = {name: _pad_groups(name, [g.groups.get(name) for g in graphs]) for name in names}
    merges = _pad_merges(graphs)
    inner = [name for name in names if any(name in graph.layers for graph in graphs)]
    sizes = {UNARY: size} | {name: groups[name][0].size for name in inner}
    common: dict = {
        "max_states": max_states,
        "factors": tuple(name for name in names if any(name in g.factors for g in graphs)),
        "layers": tuple(sizes),
        "is_forest": all(graph.is_forest for graph in graphs),
        "is_junction_tree": is_junction_tree,
        "is_chain": all(g.is_chain and set(g.groups) == set(names) for g in graphs),
        "is_ragged": any(graph.is_ragged or graph.max_states < max_states for graph in graphs),
    }
    # Spreading the padding over two colours keeps it from widening the first one.
    spare = {layer: np.arange(count, dtype=np.int32) % 2 for layer, count in sizes.items()}
    return [
        replace(
            graph,
            num_states=resize(graph.num_states, [size]),
            groups={name: groups[name][index] for name in names},
            merges=merges[index],
            colours={
                layer: np.concatenate([own := graph.colours.get(layer, rest[:0]), rest[len(own) :]])
                for layer, rest in spare.items()
            },
            rank=resize(graph.rank, [size]),
            depth=resize(graph.depth, [size]),
            **common,
        )
        for index, graph in enumerate(graphs)
    ]


def _pad_groups(name: str, groups: list[Group | None]) -> list[Group]:
    present = [group for group in groups if group is not None]
    present = [group for group in present if group.size] or present
    if len(arities := sorted({group.arity for group in present})) > 1:
        raise ValueError(f"group {name!r} has different arities in different graphs: {arities}")
    size = max(group.size for group in present)
    shape = tuple(max(sizes) for sizes in zip(*(group.shape for group in present), strict=True))
    positions: dict[str, list[Axes]] = {
        layer: sorted({axes for group in present for axes in group.axes.get(layer, ())})
        for layer in sorted({layer for group in present for layer in group.regions})
    }
    region_axes = tuple((layer, tuple(axes)) for layer, axes in positions.items())
    no_rows, no_flags = np.zeros((0, len(shape)), np.int32), np.zeros(0, bool)
    empty = Group(no_rows, no_flags, no_flags, no_flags, no_rows, {}, shape, ())

    def pad(group: Group) -> Group:
        regions = {k: np.full((size, len(axes)), -1, np.int32) for k, axes in positions.items()}
        for layer, own in group.region_axes:
            columns = [positions[layer].index(axes) for axes in own]
            regions[layer][: group.size, columns] = group.regions[layer]
        arrays = group.scopes, group.real, group.outer, group.inner, group.rooted
        scopes, real, outer, inner, rooted = (resize(array, [size]) for array in arrays)
        return Group(scopes, real, outer, inner, rooted, regions, shape, region_axes)

    return [pad(group if group is not None and group.size else empty) for group in groups]


def _pad_merges(graphs: list[Graph]) -> list[tuple[Merge, ...]]:
    own = [{(m.source, m.target, m.axes): m for m in graph.merges} for graph in graphs]
    padded: list[tuple[Merge, ...]] = [() for _ in graphs]
    for key in sorted({key for merges in own for key in merges}):
        size = max(len(merges[key].source_rows) for merges in own if key in merges)
        empty = Merge(np.zeros(0, np.int32), np.zeros(0, np.int32), *key)
        for index, merges in enumerate(own):
            merge = merges.get(key, empty)
            source, target = (resize(x, [size], -1) for x in (merge.source_rows, merge.target_rows))
            padded[index] += (Merge(source, target, *key),)
    return padded
