"""Give a graph its *skeleton*: the arrays of indices that the algorithms loop over.

A skeleton lists the *nodes* (variables, and any regions inside factors) and the factors, by
*family* (those that share one array). A family's `children` give the node at each position of each
factor, or -1. The order of computation is tables with a row for each *step* of a compiled loop:

- A forest gets a *walk*, which takes its factors level by level from the roots.
- A loopy graph gets a *schedule*, which is the steps of one *sweep*, which updates every message
  once. It takes the nodes by *colour*, and nodes of one colour share no factor.
- A loopy graph that is *narrow* enough to solve exactly also gets *cliques*, a plan of elimination.

JAX compiles a program for each set of array shapes, so there are three ways to choose the sizes.
`with_skeletons` takes the smallest that fit one graph, or several that are to be stacked.
`with_skeleton_like` takes those of an earlier graph. `graphs.padded_sizes` rounds them up.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from latentsp.core.arrays import resize, set_at
from latentsp.core.numerics import MAX_PLAIN_TERMS
from latentsp.graphs.cliques import with_cliques
from latentsp.graphs.colouring import balance_colours
from latentsp.graphs.families import choose_families, make_family
from latentsp.graphs.graph import Graph
from latentsp.graphs.indices import join, rank_within
from latentsp.graphs.list_scheduling import list_schedule
from latentsp.graphs.ordering import TooLargeError
from latentsp.graphs.schedule import (
    ScheduleSizes,
    assign_columns,
    assign_steps,
    assign_steps_within,
    make_schedule,
)
from latentsp.graphs.skeleton import Skeleton, Walk
from latentsp.graphs.width import find_order


def _bare_skeleton(graph: Graph) -> Skeleton:
    """The graph's nodes and families of factors, with no order of computation yet."""
    families = tuple(make_family(graph, names) for names in graph.families)
    colours = join(graph.colours[layer] for layer in graph.layers)  # one vector for all the nodes
    # The variables come first among the nodes, and one with no states is padding. `resize`, here
    # and below, crops or pads an array's leading axes to the given sizes.
    is_variable = resize(graph.num_states > 0, colours.shape, fill=False)

    # Tree-reweighting needs the number of spanning forests in which each node is a root. For each
    # slot (position of a factor), `rooted` counts those in which its node is the factor's parent.
    # In the factor's other forests the node is a child, and it is a root wherever it is no child.
    slot_nodes = join(family.children for family in families)
    slot_as_child = join(f.rooted.sum(1, keepdims=True) - f.rooted for f in families)
    is_used = slot_nodes >= 0
    degrees = np.bincount(slot_nodes[is_used], minlength=len(colours))
    as_child = np.bincount(slot_nodes[is_used], slot_as_child[is_used], minlength=len(colours))

    # Colours with equal numbers of messages need the least padding, but only in a schedule.
    if not (graph.is_forest or graph.is_junction_tree):
        colours = balance_colours(colours, degrees, [family.children for family in families])
    num_factors = sum(family.is_real.sum() for family in families)  # without padding or duplicates
    return Skeleton(
        families=families,
        is_variable=is_variable,
        colours=colours,
        rank=resize(graph.rank, colours.shape),  # each variable's place in a search from the roots
        degrees=degrees.astype(np.int32),
        as_root=(graph.num_forests - as_child).astype(np.int32),
        num_regions=np.array(is_variable.sum() + num_factors, np.int32),
        num_forests=graph.num_forests,
        schedule=None,
        walk=None,
    )


def make_walk(skeleton: Skeleton, depth: np.ndarray, widths: list[int]) -> Walk:
    """Arrange a forest's factors in steps, by their *level*: the depth of their parent variable.

    `widths` says how many factors of each family fit in a step. A larger level takes several steps.
    """
    steps_per_level = np.zeros(1 + depth.max(initial=0), int)
    ancestors = np.arange(skeleton.num_nodes, dtype=np.int32)  # a root points to itself
    by_family = []
    for family, width in zip(skeleton.families, widths, strict=True):
        rows = np.flatnonzero(family.is_real).astype(np.int32)
        # In a forest, `rooted` is 1 at the factor's parent and 0 at its other variables.
        parents = family.children[rows, family.rooted[rows].argmax(1)]
        children = np.where(family.rooted[rows], -1, family.children[rows])
        ancestors = set_at(ancestors, children, parents[:, None])  # a scatter that skips index -1
        levels = depth[parents]
        ranks = rank_within(levels)  # number the factors of each level from 0
        np.maximum.at(steps_per_level, levels, ranks // width + 1)
        by_family.append((rows, levels, ranks))

    # Jump from pointer to pointer until every node points to its root.
    while (ancestors[ancestors] != ancestors).any():
        ancestors = ancestors[ancestors]

    # Each family gets a (steps, width) table of its factors, padded with -1.
    first_steps, tables = np.cumsum(steps_per_level) - steps_per_level, []
    for (rows, levels, ranks), width in zip(by_family, widths, strict=True):
        empty = np.full(max(steps_per_level.sum(), 1) * width, -1, np.int32)
        tables.append(set_at(empty, first_steps[levels] * width + ranks, rows).reshape(-1, width))
    # The number of colours is kept in case the forest is ever swept like a loopy graph.
    return Walk(
        tuple(tables), roots=ancestors, num_colours=1 + int(skeleton.colours.max(initial=0))
    )


def walk_widths(graphs: Sequence[Graph], skeleton: Skeleton) -> list[int]:
    """How many factors of each family a step of a walk holds: the mean for a level, rounded up."""
    if graphs[0].is_chain:
        return [1] * len(skeleton.families)
    height = max(1, *(int(graph.depth.max(initial=0)) for graph in graphs))
    return [-(-len(family.children) // height) for family in skeleton.families]


def pad_walk(walk: Walk, steps: int, num_colours: int) -> Walk:
    """Append empty steps until the walk has `steps`, and set its static number of colours."""
    rows = tuple(resize(table, [steps], -1) for table in walk.rows)
    return replace(walk, rows=rows, num_colours=num_colours)


def order_by_rank(graph: Graph) -> np.ndarray:
    """The order of elimination of a forest or a junction tree, whose `rank` is its reverse."""
    return np.argsort(-graph.rank, kind="stable").astype(np.int32)


def with_order(graph: Graph) -> Graph:
    """Give a loopy graph an order of elimination, if one is found whose tables are small enough.

    A graph with such an order is solved exactly by default. A forest needs none. A junction tree,
    which the user asked for by calling `junction_tree`, has its order already.
    """
    if graph.is_forest:
        order = None
    elif graph.is_junction_tree:
        order = order_by_rank(graph)
    else:
        found = find_order(graph).order
        order = resize(np.array(found, np.int32), [graph.num_variables], -1) if found else None
    return replace(graph, elimination_order=order)


def _with_walks(graphs: Sequence[Graph], skeletons: list[Skeleton]) -> list[Skeleton]:
    """Give the skeletons of forests their walks, all padded to the length of the longest."""
    widths = walk_widths(graphs, skeletons[0])
    walks = [make_walk(s, graph.depth, widths) for s, graph in zip(skeletons, graphs, strict=True)]
    steps = max([1, *(len(rows) for walk in walks for rows in walk.rows)])
    num_colours = max(walk.num_colours for walk in walks)
    return [
        replace(skeleton, walk=pad_walk(walk, steps, num_colours))
        for skeleton, walk in zip(skeletons, walks, strict=True)
    ]


def _with_schedules(skeletons: list[Skeleton], states: int, even_steps: bool) -> list[Skeleton]:
    """Give the skeletons of loopy graphs their schedules, all padded to the largest sizes of any.

    `states` is the length of a message.
    """
    assignments = [assign_steps(skeleton, states) for skeleton in skeletons]
    # The nodes of a high-arity factor can have equal colours, so no order among them is defined.
    if even_steps and not any(family.form.is_high_arity for family in skeletons[0].families):
        # Keep the number of steps, and spread the nodes over them anew.
        steps = list_schedule(skeletons, max(x.sizes.steps for x in assignments))
        assignments = list(map(assign_columns, skeletons, steps))
    sizes = jax.tree.map(lambda *sizes: max(sizes), *(x.sizes for x in assignments))
    return [
        replace(skeleton, schedule=make_schedule(skeleton, assignment, sizes))
        for skeleton, assignment in zip(skeletons, assignments, strict=True)
    ]


def with_skeletons(graphs: Sequence[Graph], *, even_steps: bool = False) -> list[Graph]:
    """Give skeletons of one shape to graphs whose other arrays already have one shape.

    With `even_steps`, the steps of a sweep are filled evenly, whatever the nodes' colours.
    """
    families = choose_families(graphs[0])  # for each, the names of the groups that it joins
    graphs = [replace(graph, families=families, is_one_of_many=len(graphs) > 1) for graph in graphs]
    skeletons = [_bare_skeleton(graph) for graph in graphs]
    # A plain sum of more than MAX_PLAIN_TERMS messages loses accuracy, so this flag asks for a more
    # careful one. It is a static field, which must be equal in graphs that share a program.
    has_long_sums = any(s.degrees.max(initial=0) > MAX_PLAIN_TERMS for s in skeletons)
    skeletons = [replace(s, has_long_sums=has_long_sums) for s in skeletons]
    if graphs[0].is_forest:
        skeletons = _with_walks(graphs, skeletons)
    elif not graphs[0].is_junction_tree:  # a junction tree is never swept
        skeletons = _with_schedules(skeletons, graphs[0].node_states, even_steps)
    pairs = zip(graphs, skeletons, strict=True)
    return with_cliques([replace(graph, skeleton=skeleton) for graph, skeleton in pairs])


def with_skeleton_like(graph: Graph, like: Graph) -> Graph:
    """Give a graph that has the shapes of `like` a walk or a schedule with the sizes of `like`'s.

    Raises TooLargeError if the graph does not fit them. The caller adds any cliques.
    """
    graph = replace(graph, families=like.families, is_one_of_many=like.is_one_of_many)
    template = like.skeleton
    skeleton = replace(_bare_skeleton(graph), has_long_sums=template.has_long_sums)
    if template.walk is not None:
        walk = make_walk(skeleton, graph.depth, [rows.shape[1] for rows in template.walk.rows])
        steps_needed = max(map(len, walk.rows), default=0)
        steps = max(map(len, template.walk.rows), default=0)
        if steps_needed > steps or walk.num_colours > template.walk.num_colours:
            raise TooLargeError("its trees are deeper or more crowded than those of `like`")
        skeleton = replace(skeleton, walk=pad_walk(walk, steps, template.walk.num_colours))
    elif template.schedule is not None:
        # `members` lists each step's nodes. A port (the messages that one array operation computes)
        # lists each step's factors in `rows`.
        steps, columns = template.schedule.members.shape
        widths = tuple(port.rows.shape[1] for port in template.schedule.ports)
        sizes = ScheduleSizes(steps, columns - 1, widths)  # the last column is always padding
        assignment = assign_steps_within(skeleton, sizes)
        skeleton = replace(skeleton, schedule=make_schedule(skeleton, assignment, sizes))
    return replace(graph, skeleton=skeleton)


def laid_out_again(graph: Graph) -> Graph:
    """Compute a graph's order of elimination and skeleton anew, as after loading it from a file.

    `graph` may also be a stack of graphs, whose arrays have an extra first axis.
    """
    graph = jax.tree.map(np.asarray, graph)
    if graph.num_states.ndim == 1:
        return with_skeletons([with_order(graph)])[0]
    unstacked = [jax.tree.map(operator.itemgetter(i), graph) for i in range(len(graph.num_states))]
    completed = with_skeletons([with_order(single) for single in unstacked])
    return jax.tree.map(lambda *leaves: np.stack(leaves), *completed)
