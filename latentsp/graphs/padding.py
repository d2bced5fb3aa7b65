"""Pad graphs to one shape, so that they share a compilation and can be stacked.

Graphs share a compiled program only if their arrays have the same shapes and their static fields
are equal. So each *group* (the factors under one name) is padded to its largest size in any graph,
and a static flag takes the value that is safe for all. Each graph then gets a new *skeleton*, the
arrays of indices that the algorithms loop over.

For example, padding a chain of 3 variables together with a triangle of 3 variables gives the chain
a third edge, marked as not real. Both then count as loopy. Both are *narrow* (cheap to solve
exactly), so each gets a plan of elimination, and the plans are padded to one shape too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import jax
import numpy as np

from latentsp.core.arrays import resize
from latentsp.core.axes import Axes
from latentsp.core.pytree import signature
from latentsp.graphs.cliques import sizes_of, with_cliques
from latentsp.graphs.graph import UNARY, Graph, Group, Merge
from latentsp.graphs.layout import order_by_rank, with_skeleton_like, with_skeletons
from latentsp.graphs.ordering import TooLargeError


def pad_graphs(
    graphs: Iterable[Graph], *, like: Graph | Sequence[Graph] | None = None
) -> list[Graph]:
    """Pad graphs to one shape. They then share a compilation, and can be stacked for `vmap`.

    Variables and factors keep their indices. Give potentials in the padded `graph.shapes`; what
    the padding holds is ignored. A group that a graph lacks is empty in it. Graphs that are padded
    together are solved alike: exactly by default if all are narrow (cheap to solve exactly), and
    otherwise by passing messages.

    Args:
        graphs: all factor graphs, or all region graphs.
        like: an earlier result, or one graph of it. The new graphs get exactly its shape, and so
            reuse its programs. If `like` is narrow and one of them needs a larger junction tree,
            they all get its `shapes`, but a program of their own.

    Returns:
        A list of the padded graphs, in order.

    Raises:
        ValueError: if the graphs cannot be padded together, or one does not fit `like`.

    >>> import latentsp as lsp
    >>> training = lsp.pad_graphs([lsp.chain(3, 2), lsp.chain(5, 2)])
    >>> lsp.pad_graphs([lsp.chain(4, 2)], like=training)[0].shapes
    {'unary': (5, 2), 'edges': (4, 2, 2)}
    """
    graphs = list(graphs)
    templates: list[Graph] = []  # at most one: the graphs of an earlier result have one shape
    if like is not None:
        templates = [like] if isinstance(like, Graph) else list(like)[:1]
        if not templates:
            raise ValueError("like must be a graph, or a list of at least one")
    for index, graph in enumerate(graphs + templates):
        if not isinstance(graph, Graph):
            name = f"graph {index}" if index < len(graphs) else "like"
            raise TypeError(f"{name} is a {type(graph).__name__}, not a Graph")
    # A graph that is listed several times is padded once, and one graph alone needs no padding.
    distinct = {id(graph): graph for graph in graphs}
    if not distinct or (len(distinct) == 1 and like is None):
        return graphs
    originals = [jax.tree.map(np.asarray, graph) for graph in distinct.values()]
    if like is None:
        padded = with_skeletons(_pad_together(originals))
    else:
        template, ids = jax.tree.map(np.asarray, *templates), list(map(id, graphs))
        padded = [
            _pad_like(graph, template, f"graph {ids.index(graph_id)}")
            for graph_id, graph in zip(distinct, originals, strict=True)
        ]
        # The plans of elimination get the template's sizes if they fit, and otherwise grow.
        if (plan := template.skeleton.cliques) is not None:
            padded = with_cliques(padded, sizes_of(plan))
        # A graph from `junction_tree` must fit exactly. A `signature` is all that decides whether
        # two graphs share a program: their static fields and their arrays' shapes.
        if template.is_junction_tree and signature(padded[0]) != signature(template):
            raise ValueError(
                "a graph is too large: its junction tree is larger than that of `like`"
            )
    by_id = dict(zip(distinct, padded, strict=True))
    return [by_id[id(graph)] for graph in graphs]


def pad_tightly(graphs: list[Graph]) -> list[Graph]:
    """Pad distinct graphs to one shape, with their sweeps packed to need the least padding.

    `pad_graphs` does not pack them so, since the graphs that a user later pads `like` its result
    need the spare columns.
    """
    return with_skeletons(_pad_together(jax.tree.map(np.asarray, graphs)), even_steps=True)


# The static fields in which a padded graph must equal `like`, and what to say if one differs.
_MISMATCHES = {
    "is_forest": "has a loop, and `like` has none",
    "is_chain": "is not a chain, and `like` is",
    "is_ragged": "has variables with fewer states than others, and `like` has none",
    "is_junction_tree": "is a junction tree, and `like` is not",
    "lattice": "is not the grid that `like` is; pad `like` with another graph first",
    "factors": "has factors in a group in which `like` has none",
    "layers": "has inner regions in a group in which `like` has none",
}


def _without_cliques(graph: Graph) -> Graph:
    return replace(graph, elimination_order=None, skeleton=replace(graph.skeleton, cliques=None))


def _pad_like(graph: Graph, like: Graph, name: str) -> Graph:
    """Pad a graph to exactly the shapes of `like`, apart from its plan of elimination.

    Raises a ValueError, which calls the graph `name`, if it does not fit.
    """
    for key, shape in graph.shapes.items():
        limit = like.shapes.get(key)
        if limit is None or len(limit) != len(shape) or np.greater(shape, limit).any():
            raise ValueError(
                f"{name} is too large: its {key!r} has shape {shape}, and `like` has {limit}"
            )
    # If the graph fits, padding the two together gives it the shapes and flags that `like` has.
    padded = _pad_together([graph, like])[0]
    for field, cause in _MISMATCHES.items():
        if getattr(padded, field) != getattr(like, field):
            raise ValueError(f"{name} {cause}")
    try:
        padded = with_skeleton_like(padded, like)  # with the same sizes of loops as `like`
    except TooLargeError as error:
        raise ValueError(f"{name} is too large: {error}") from None
    # Compare all static fields and array shapes. Only two sizes were not checked above: the number
    # of duplicate factors that are added to others, and of regions that lie inside a factor.
    if signature(_without_cliques(padded)) != signature(_without_cliques(like)):
        raise ValueError(f"{name} is too large: it merges or nests more factors than `like` does")
    return padded


def _pad_together(graphs: list[Graph]) -> list[Graph]:
    """Give the graphs equal shapes and static fields. The caller must replace their skeletons."""
    if len({graph.is_region_graph for graph in graphs}) > 1:
        raise ValueError("factor graphs and region graphs cannot be padded together")
    is_junction_tree = any(graph.is_junction_tree for graph in graphs)
    if is_junction_tree and not all(g.is_forest or g.is_junction_tree for g in graphs):
        raise ValueError("junction trees cannot be padded together with other loopy graphs")
    num_variables = max(graph.num_variables for graph in graphs)
    max_states = max(graph.max_states for graph in graphs)
    names = sorted({name for graph in graphs for name in graph.groups})
    groups = {name: _pad_groups(name, [g.groups.get(name) for g in graphs]) for name in names}
    merges = _pad_merges(graphs)
    # Messages go to *layers* of nodes: the variables, and each group that in some graph has inner
    # regions, which are sets of variables that lie inside a factor of a region graph.
    inner = [name for name in names if any(name in graph.layers for graph in graphs)]
    layer_sizes = {UNARY: num_variables} | {name: groups[name][0].size for name in inner}
    # A flag that allows a quicker algorithm, such as `is_chain`, must hold for every graph. So must
    # `lattice`, a large grid's shape. `factors` names the groups that have any factor, and
    # `is_ragged` says that some variable has fewer than `max_states` states.
    static_fields: dict = {
        "max_states": max_states,
        "factors": tuple(name for name in names if any(name in g.factors for g in graphs)),
        "layers": tuple(layer_sizes),
        "is_forest": all(graph.is_forest for graph in graphs),
        "is_junction_tree": is_junction_tree,
        "lattice": graphs[0].lattice if len({graph.lattice for graph in graphs}) == 1 else (),
        "is_chain": all(g.is_chain and set(g.groups) == set(names) for g in graphs),
        "is_ragged": any(graph.is_ragged or graph.max_states < max_states for graph in graphs),
    }
    # If all can be solved exactly and some have loops, then even the forests use elimination.
    has_cliques = all(graph.is_narrow for graph in graphs) and not static_fields["is_forest"]

    def padded_order(graph: Graph) -> np.ndarray:
        """The order of elimination. A forest stores none, but can go from leaves to roots."""
        order = order_by_rank(graph) if graph.is_forest else graph.elimination_order
        return resize(order, [num_variables], -1)

    def padded_colours(graph: Graph, layer: str) -> np.ndarray:
        """A colour's nodes are updated together. Added ones alternate, to spread the padding."""
        alternating = np.arange(layer_sizes[layer], dtype=np.int32) % 2
        colours = graph.colours.get(layer, alternating[:0])
        return np.concatenate([colours, alternating[len(colours) :]])

    return [
        replace(
            graph,
            elimination_order=padded_order(graph) if has_cliques else None,
            num_states=resize(graph.num_states, [num_variables]),  # an added variable has 0 states
            groups={name: groups[name][index] for name in names},
            merges=merges[index],
            colours={layer: padded_colours(graph, layer) for layer in layer_sizes},
            rank=resize(graph.rank, [num_variables]),  # rank and depth in a breadth-first search
            depth=resize(graph.depth, [num_variables]),
            **static_fields,
        )
        for index, graph in enumerate(graphs)
    ]


def _pad_groups(name: str, groups: list[Group | None]) -> list[Group]:
    """Pad each graph's group called `name` to the same rows, table shape and inner regions.

    None stands for a graph that lacks the group. Such a graph gets a group that is all padding.
    """
    present = [group for group in groups if group is not None]
    # The arity of an empty group may be only a default, so it counts only if all are empty.
    present = [group for group in present if group.size] or present
    if len(arities := sorted({group.arity for group in present})) > 1:
        raise ValueError(f"group {name!r} has different arities in different graphs: {arities}")
    size = max(group.size for group in present)
    shape = tuple(max(sizes) for sizes in zip(*(group.shape for group in present), strict=True))
    # In a region graph, `regions[layer]` has a column for each choice of a table's axes that holds
    # an inner region. The padded groups get a column for every choice that occurs in any graph.
    all_axes: dict[str, list[Axes]] = {
        layer: sorted({axes for group in present for axes in group.axes.get(layer, ())})
        for layer in sorted({layer for group in present for layer in group.regions})
    }
    region_axes = tuple((layer, tuple(axes)) for layer, axes in all_axes.items())
    no_rows, no_flags = np.zeros((0, len(shape)), np.int32), np.zeros(0, bool)
    empty = Group(no_rows, no_flags, no_flags, no_flags, no_rows, {}, shape, ())

    def pad(group: Group) -> Group:
        regions = {k: np.full((size, len(axes)), -1, np.int32) for k, axes in all_axes.items()}
        for layer, group_axes in group.region_axes:
            columns = [all_axes[layer].index(axes) for axes in group_axes]
            regions[layer][: group.size, columns] = group.regions[layer]
        # The added rows are zeros. They hold variable 0, and are not real (given by the user),
        # outer (a factor) or inner (inside one). `rooted` counts them in no spanning forest.
        arrays = group.scopes, group.real, group.outer, group.inner, group.rooted
        scopes, real, outer, inner, rooted = (resize(array, [size]) for array in arrays)
        return Group(scopes, real, outer, inner, rooted, regions, shape, region_axes)

    return [pad(group if group is not None and group.size else empty) for group in groups]


def _pad_merges(graphs: list[Graph]) -> list[tuple[Merge, ...]]:
    """Give every graph the same kinds of merge, each with the same number of rows, padded with -1.

    A merge adds factors to others on the same variables. Its kind is its static fields: the names
    of the source and target groups, and the `axes` that transpose one's tables into the other's.
    """
    by_kind = [{(m.source, m.target, m.axes): m for m in graph.merges} for graph in graphs]
    padded: list[tuple[Merge, ...]] = [() for _ in graphs]
    for kind in sorted({kind for merges in by_kind for kind in merges}):
        size = max(len(merges[kind].source_rows) for merges in by_kind if kind in merges)
        empty = Merge(np.zeros(0, np.int32), np.zeros(0, np.int32), *kind)
        for index, merges in enumerate(by_kind):
            merge = merges.get(kind, empty)
            source, target = (resize(x, [size], -1) for x in (merge.source_rows, merge.target_rows))
            padded[index] += (Merge(source, target, *kind),)
    return padded
