"""Compile a graph of format version 1 again, from its variables and its factors' scopes.

That version stored a graph's arrays, but not what kind of graph it is, so that is worked out here.
A *group* is the factors whose scores come in one array. Its masks mark the rows that are "real"
(not padding), "outer" (factors) and "inner" (regions inside a factor, in a region graph). A *stack*
is graphs padded to one shape, with an extra first axis on every array. In the functions, `like` is
the template that the user gave to `load`, if any.
"""

import operator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from latentsp.core.axes import Axes
from latentsp.graphs import spanning
from latentsp.graphs.builders import grid
from latentsp.graphs.compiler import compile_graph
from latentsp.graphs.graph import UNARY, Graph, Group, Merge
from latentsp.graphs.junction import junction_tree
from latentsp.graphs.merging import find_merges
from latentsp.graphs.padding import pad_graphs
from latentsp.graphs.sequence import sequence
from latentsp.io.graphs import are_equal, stacked

Stored = dict[str, Any]  # a graph's arrays by name, with a dict of arrays for each group
_DEFINING = ("scopes", "real", "outer", "inner", "regions")  # the arrays that identify a group


def recompile(stored: Stored, like: Graph | None) -> Graph:
    """The stored graph, or stack of graphs. It is `like` itself only if that is the same graph."""
    stored = jax.tree.map(np.asarray, stored)
    if like is not None and like.num_states.shape != stored["num_states"].shape:
        like = None
    members = [stored]
    if is_stack := stored["num_states"].ndim > 1:
        picks = map(operator.itemgetter, range(len(stored["num_states"])))
        members = [jax.tree.map(pick, stored) for pick in picks]
    # The graphs of a stack are all of one kind, though only some of them may show it.
    is_region_graph = any(map(_is_region_graph, members))
    is_junction_tree = any(map(_is_junction_tree, members))
    graphs = [_compiled(member, like, is_region_graph, is_junction_tree) for member in members]
    graph = stacked(pad_graphs(graphs)) if is_stack else graphs[0]
    if like is None or not _has_these_factors(like, stored):
        return graph
    # Without a loop, the arrays are the same for a factor graph, region graph or junction tree.
    if graph.is_forest:
        return like
    # With a loop, `like` must be of the same kind. A junction tree whose order of elimination, kept
    # in `rank`, happens to be breadth first is not recognised, but matches a `like` of that order.
    is_as_exact = like.is_junction_tree == graph.is_junction_tree or (
        like.is_junction_tree and np.array_equal(like.rank, stored["rank"])
    )
    return like if is_as_exact and like.is_region_graph == graph.is_region_graph else graph


def _has_these_factors(graph: Graph, stored: Stored) -> bool:
    """Whether the graph has the stored state counts, and the stored factors in the same rows."""
    compiled = {name: [getattr(g, key) for key in _DEFINING] for name, g in graph.groups.items()}
    saved = {name: [g[key] for key in _DEFINING] for name, g in stored["groups"].items()}
    return are_equal((graph.num_states, compiled), (stored["num_states"], saved))


def _breadth_first(stored: Stored) -> tuple[np.ndarray, bool]:
    """Each variable's place in a breadth-first order, and whether the factors form a loop."""
    groups, size = stored["groups"].values(), len(stored["num_states"])
    scopes = [group["scopes"][group["outer"]] for group in groups if group["outer"].any()]
    rank, predecessor = spanning.breadth_first(size, scopes)  # a root's predecessor is `size`
    # A factor on k variables makes k - 1 links. A forest has one for each variable that is no root.
    links = sum(rows[:, 1:].size for rows in scopes)
    return rank, links > int((predecessor < size).sum())


def _is_region_graph(stored: Stored) -> bool:
    """Whether the graph has inner regions, or has a loop and yet counts one spanning forest.

    A factor graph with a loop needs several spanning forests to cover its factors.
    """
    has_inner = any(group["inner"].any() for group in stored["groups"].values())
    return has_inner or bool(stored["num_forests"] == 1 and _breadth_first(stored)[1])


def _is_junction_tree(stored: Stored) -> bool:
    """Whether the graph has a loop, and its stored order of variables is not breadth first.

    Only a junction tree stored another order: the one for its elimination.
    """
    (rank, has_loop), is_variable = _breadth_first(stored), stored["num_states"] > 0
    orders = (np.argsort(ranks[is_variable]) for ranks in (rank, stored["rank"]))
    return has_loop and not are_equal(*orders)


def _compiled(
    stored: Stored, like: Graph | None, is_region_graph: bool, is_junction_tree: bool
) -> Graph:
    """Compile one stored graph as the given kind, with the colouring that it had.

    The colours fix the order in which messages are updated, and so where saved ones were stored.
    """
    counts, groups, shapes = stored["num_states"], stored["groups"], _shapes(stored, like)
    known = None if is_region_graph else _as_sequence_or_grid(stored, shapes[UNARY][0])
    graph = known or compile_graph(
        counts,
        {name: _group(name, groups, shapes[name]) for name in groups},
        _merges(groups),
        shapes[UNARY][0],
        is_region_graph=is_region_graph,
        colours=stored["colours"][UNARY],
    )
    if is_junction_tree:
        graph = junction_tree(graph, max_entries=2**62)  # no limit: it met one before it was saved
    # A graph that shows any padding, such as a variable with no states, was one of several that
    # were padded to the same shapes. `is_one_of_many` records that.
    is_whole = counts.all() and all(group["real"].all() for group in groups.values())
    is_padded = not is_whole or shapes != _shapes(stored, like=None)
    return replace(graph, is_one_of_many=True) if is_padded and known is None else graph


def _shapes(stored: Stored, like: Graph | None) -> dict[str, Axes]:
    """The shape of one table, for the unaries and for each group.

    How far padding widened the tables was not stored, so they are made just large enough for their
    variables' states. They grow to a padded template's shapes, if its rows and arities match.
    """
    counts = stored["num_states"]
    shapes: dict[str, Axes] = {UNARY: (int(counts.max(initial=1)),)}
    sizes = {UNARY: (len(counts), 1)}  # (rows, arity) under each key
    for name, group in stored["groups"].items():
        sizes[name] = group["scopes"].shape
        rows = group["scopes"][group["real"]]
        shapes[name] = tuple(counts[rows].max(0).tolist()) if len(rows) else ()
        shapes[name] = shapes[name] or shapes[UNARY] * rows.shape[1]  # if every row is padding
    if like is None or not like.is_one_of_many:  # there is no padded template
        return shapes
    if sizes != {name: (shape[0], len(shape) - 1) for name, shape in like.shapes.items()}:
        return shapes
    return {k: tuple(map(max, shape, like.shapes[k][1:])) for k, shape in shapes.items()}


def _as_sequence_or_grid(stored: Stored, states: int) -> Graph | None:
    """The graph as `sequence` or `grid` would build it, or None if neither gives these factors.

    Graphs from those builders have quicker algorithms than their scopes alone would get.
    """
    counts, groups, graph = stored["num_states"], stored["groups"], None
    if groups.keys() == {"edges", "start", "end"}:
        graph = sequence(counts > 0, states)  # a chain over the variables that are not padding
    elif groups.keys() == {"horizontal", "vertical"}:
        # A grid has one horizontal edge fewer than variables in each of its rows.
        height = len(counts) - len(groups["horizontal"]["scopes"])
        if height > 0:
            graph = grid((height, len(counts) // height), states)
    return graph if graph is not None and _has_these_factors(graph, stored) else None


def _group(name: str, groups: dict[str, Stored], shape: Axes) -> Group:
    """The stored group, with the axes of a factor's table that each of its inner regions spans.

    "regions" gives each factor's inner regions, as row numbers in other groups, with -1 for none.
    """
    group, regions, region_axes = groups[name], {}, []
    for layer, children in group["regions"].items():  # `layer` names the inner regions' group
        if (used := children[:, (children >= 0).any(0)]).size:  # padding may add empty columns
            # For each column, take the first factor that has a region there, and look up that
            # region's variables in the factor's scope.
            rows = (used >= 0).argmax(0)
            inner = groups[layer]["scopes"][used[rows, np.arange(len(rows))]]
            axes = (inner[:, :, None] == group["scopes"][rows, None, :]).argmax(2)
            regions[layer] = used
            region_axes.append((layer, tuple(map(tuple, axes.tolist()))))
    return Group(**group | {"regions": regions}, shape=shape, region_axes=tuple(region_axes))


def _merges(groups: dict[str, Stored]) -> tuple[Merge, ...]:
    """Find again which factors are added into others, because they have the same variables.

    The search skips rows that are padding, so its row numbers are mapped back to the padded ones.
    """
    real = {name: np.flatnonzero(group["real"]).astype(np.int32) for name, group in groups.items()}
    _, merges = find_merges({name: groups[name]["scopes"][rows] for name, rows in real.items()})
    return tuple(
        replace(
            merge,
            source_rows=real[merge.source][merge.source_rows],
            target_rows=real[merge.target][merge.target_rows]
            if merge.target != UNARY  # a merge into the unary scores targets variables, not rows
            else merge.target_rows,
        )
        for merge in merges
    )
