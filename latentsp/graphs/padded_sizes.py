"""Round up the sizes of a *skeleton*, the arrays of indices that the algorithms loop over.

JAX compiles a program for each set of array shapes. Chains of 20 and of 30 variables both get 32
nodes and 31 factors here, so one program serves both. `layout` describes the parts of a skeleton.
"""

import math
import weakref
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from latentsp.core.arrays import resize
from latentsp.core.sizes import padded_size, power_of_two
from latentsp.graphs.cliques import CliqueSizes, sizes_of, with_cliques
from latentsp.graphs.graph import Graph
from latentsp.graphs.layout import make_walk, pad_walk, walk_widths
from latentsp.graphs.schedule import (
    ScheduleSizes,
    StepAssignment,
    assign_steps,
    make_schedule,
)
from latentsp.graphs.skeleton import Skeleton

# The least sizes that `with_padded_sizes` pads to. Larger ones let more small graphs share a
# compiled program, but make each of them do more work on padding.
MIN_FOREST_NODES = 16
MIN_PAIR_SLOTS = 32  # the messages of pairwise factors in one step of a sweep
MIN_CLIQUE_STEP_ENTRIES = 256  # the table entries in one step of an elimination
MIN_CLIQUE_STEPS = 128
MIN_CLIQUE_SUMS = 512  # the additions of two tables in an elimination
MIN_CLIQUE_NEIGHBOURS = 16
# A padded sweep has 2 steps for up to 2 colours, and 16 steps for up to 13. The spare steps let
# large colours be cut into parts.
STEPS_FOR_COLOURS = {2: 2, 13: 16}
# A model with more entries than this, as dense tables, is compiled for its exact sizes: padding it
# is likely to cost more time than a compilation.
MAX_PADDED_ENTRIES = 2**23

# The results of `with_padded_sizes`, each kept for as long as its graph is alive.
_padded_skeletons: weakref.WeakKeyDictionary[Graph, Skeleton] = weakref.WeakKeyDictionary()


def _pad_arrays(skeleton: Skeleton, num_nodes: int, num_factors: Sequence[int]) -> Skeleton:
    """Append unused nodes, and unused factors to each family. The caller remakes the steps."""
    families = tuple(
        replace(f, children=resize(f.children, [size], -1), rooted=resize(f.rooted, [size]))
        for f, size in zip(skeleton.families, num_factors, strict=True)
    )
    per_node = {
        name: resize(getattr(skeleton, name), [num_nodes])
        for name in ("is_variable", "colours", "rank", "degrees", "as_root")
    }
    return replace(skeleton, families=families, **per_node)


def _padded_forest(graph: Graph) -> Skeleton:
    """A forest's skeleton, with every size rounded up so that similar forests agree in it."""
    # `padded_size(n, least)` rounds max(n, least) up to a power of two or, if large, a finer size.
    num_nodes = padded_size(graph.skeleton.num_nodes, MIN_FOREST_NODES)
    num_factors = [
        num_nodes - 1 if graph.is_chain else padded_size(len(family.children))
        for family in graph.skeleton.families
    ]
    skeleton = _pad_arrays(graph.skeleton, num_nodes, num_factors)
    widths = [power_of_two(width) for width in walk_widths([graph], graph.skeleton)]
    walk = make_walk(skeleton, resize(graph.depth, [num_nodes]), widths)
    # Allow enough steps for a factor at every padded node, and the two colours that most forests
    # have, so that these sizes vary less from one forest to the next.
    steps_needed = max([1, *map(len, walk.rows)])
    steps = max(padded_size(steps_needed), num_nodes // max(sum(widths), 1))
    return replace(skeleton, walk=pad_walk(walk, steps, max(walk.num_colours, 2)))


def _padded_steps(num_colours: int) -> int:
    """The steps of a padded sweep: one for each colour, and some to spare for the large colours."""
    for most_colours, steps in STEPS_FOR_COLOURS.items():
        if num_colours <= most_colours:
            return steps
    return power_of_two(num_colours + num_colours // 4)  # at least a quarter to spare


def _padded_loopy(graph: Graph) -> Skeleton:
    """A loopy graph's skeleton, with the sizes of its sweep rounded up.

    Each port (the messages that one array operation computes) has a width: its number of messages
    in a step. The numbers of factors and nodes are derived from the rounded widths where possible,
    instead of being rounded separately, so that few combinations of sizes occur.
    """
    unpadded = graph.skeleton
    steps = _padded_steps(1 + int(unpadded.colours.max(initial=0)))
    assignment = assign_steps(unpadded, graph.node_states, steps)
    needed = assignment.sizes  # `members` is the most nodes in a step; `widths` has one per port
    needed_widths, widths, num_factors = iter(needed.widths), [], []
    for family in unpadded.families:
        if family.form.ports == ((0, 1),):  # pairs, with both positions in one port
            # A pairwise factor has exactly two messages, so the width fixes the number of factors.
            least = max(math.ceil(2 * len(family.children) / steps), MIN_PAIR_SLOTS)
            widths.append(padded_size(max(next(needed_widths), least)))
            num_factors.append(steps * widths[-1] // 2)
        else:
            # Other families may mix arities, so their widths say little about their factors.
            widths += [padded_size(next(needed_widths)) for _ in family.form.ports]
            num_factors.append(padded_size(len(family.children)))

    # Half as many nodes as messages in a step is enough if the nodes average two factors or more.
    members = max(sum(widths) // 2, 1)
    if needed.members > members:
        members = padded_size(needed.members)
    skeleton = _pad_arrays(unpadded, steps * members, num_factors)

    # The added nodes fill the empty cells of the (steps, members) table. The added factors have no
    # messages, so their columns are -1.
    used_cells = assignment.steps * members + assignment.node_columns
    empty_cells = np.setdiff1d(np.arange(steps * members), used_cells)
    node_steps, node_columns = np.divmod(
        np.append(used_cells, empty_cells).astype(np.int32), members
    )
    factors_by_port = [len(f.children) for f in skeleton.families for _ in f.form.ports]
    slot_columns = [
        resize(columns, [size], -1)
        for columns, size in zip(assignment.slot_columns, factors_by_port, strict=True)
    ]
    assignment = StepAssignment(node_steps, node_columns, slot_columns)
    sizes = ScheduleSizes(steps, members, tuple(widths))
    return replace(skeleton, schedule=make_schedule(skeleton, assignment, sizes))


def _padded_narrow(graph: Graph) -> Skeleton:
    """The padded skeleton of a loopy graph that is solved exactly, with a padded plan too."""
    cliques = graph.skeleton.cliques
    assert cliques is not None
    needed = sizes_of(cliques)
    # A plan adds tables two at a time. Each such sum is cut into tiles of one shape, and a step
    # computes `tiles` of them. `neighbours` is the most other variables in any sum.
    least_tiles = power_of_two(MIN_CLIQUE_STEP_ENTRIES // math.prod(cliques.tile_shape))
    least = CliqueSizes(
        tiles=max(needed.tiles, least_tiles),
        steps=padded_size(needed.steps, MIN_CLIQUE_STEPS),
        sums=padded_size(needed.sums, MIN_CLIQUE_SUMS),
        neighbours=padded_size(needed.neighbours, MIN_CLIQUE_NEIGHBOURS),
    )
    # The plan indexes the nodes' and factors' arrays, so it is made anew for the padded ones.
    return with_cliques([replace(graph, skeleton=_padded_loopy(graph))], least)[0].skeleton


def _is_worth_padding(graph: Graph) -> bool:
    """Whether the model is small enough for padding to cost less time than a compilation."""
    entries = graph.skeleton.num_nodes * graph.node_states
    # Even a few pairwise factors may be padded to this many, which matters if their tables are big.
    least_pairs = MIN_PAIR_SLOTS * max(STEPS_FOR_COLOURS.values()) // 2
    for family in graph.skeleton.families:
        form = family.form  # the table shape and arity that its factors have in common
        num_factors = max(len(family.children), least_pairs if form.arity == 2 else 1)
        # A high-arity factor has no dense table, so it counts one entry for each variable.
        entries += num_factors * (form.arity if form.is_high_arity else math.prod(form.shape))
    return entries <= MAX_PADDED_ENTRIES


def with_padded_sizes(graph: Graph) -> Graph:
    """Round up the sizes of a skeleton, so that graphs of a similar size share a compiled program.

    The graph must not be traced. The result is on the host, and only its skeleton is padded. A
    graph keeps its sizes if it was already padded to match others, if it is a loopy graph from
    `junction_tree`, or if it is large.
    """
    host = jax.tree.map(np.asarray, graph)
    has_only_cliques = graph.is_junction_tree and not graph.is_forest
    if graph.is_one_of_many or has_only_cliques or not _is_worth_padding(host):
        return host
    if graph not in _padded_skeletons:
        if graph.is_forest:
            _padded_skeletons[graph] = _padded_forest(host)
        elif graph.is_narrow:
            _padded_skeletons[graph] = _padded_narrow(host)
        else:
            _padded_skeletons[graph] = _padded_loopy(host)
    return replace(host, skeleton=_padded_skeletons[graph])
