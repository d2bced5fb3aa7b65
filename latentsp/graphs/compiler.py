"""Turn checked scopes (the variables of each factor) into a `Graph`, in NumPy.

`draft_groups` makes a *group* of the factors under each name. `compile_graph` then derives what the
algorithms need: spanning forests, a colouring, and the *skeleton* of indices that they loop over.

A group's *outer* rows are those that act as factors: not padding, duplicates or *inner* regions.
An inner region, in a region graph, lies inside another and gets messages as a variable does.
"""

from dataclasses import replace

import jax
import numpy as np

from latentsp.graphs import spanning
from latentsp.graphs.colouring import colour
from latentsp.graphs.graph import UNARY, Graph, Group, Merge
from latentsp.graphs.indices import join
from latentsp.graphs.layout import with_order, with_skeletons
from latentsp.graphs.merging import find_merges


def draft_groups(
    num_states: np.ndarray, scopes: dict[str, np.ndarray], max_states: int
) -> tuple[dict[str, Group], tuple[Merge, ...]]:
    """The groups of a factor graph, and the merges of factors that have the same variables.

    A merge adds one row's scores to another's, and every row that is not merged away is a factor.
    """
    kept, merges = find_merges(scopes)
    groups = {}
    for name, rows in scopes.items():
        # Each axis of the table is as long as the most states of any variable at that position.
        shape = num_states[rows].max(0).tolist() if len(rows) else [max_states] * rows.shape[1]
        groups[name] = Group(
            scopes=rows,
            real=np.ones(len(rows), bool),  # no row is padding
            outer=kept[name],
            inner=np.zeros(len(rows), bool),
            rooted=np.zeros_like(rows),  # `compile_graph` counts the spanning forests here
            regions={},  # this and `region_axes` locate inner regions, of which there are none yet
            shape=tuple(shape),
            region_axes=(),
        )
    return groups, merges


def _colour_layers(graph: Graph, guess: np.ndarray) -> dict[str, np.ndarray]:
    """Colour the nodes of all layers together, and return the colours of each layer.

    A layer is the variables, or one group's inner regions. Nodes of one colour share no factor.
    `guess` is a colouring of the variables to try first.
    """
    starts, factors = graph.first_nodes, (graph.groups[name] for name in graph.factors)
    # A factor on very many variables is left out, because it would need a colour for each of them.
    scopes = [group.nodes(starts)[group.outer] for group in factors if not group.is_high_arity]
    total = sum(graph.shapes[layer][0] for layer in graph.layers)
    colours = colour(total, scopes, np.pad(guess, (0, total - len(guess))))
    return {layer: colours[start:][: graph.shapes[layer][0]] for layer, start in starts.items()}


def _is_chain(size: int, groups: dict[str, Group]) -> bool:
    """Whether there is just one group, with the rows (0, 1), (1, 2) and so on."""
    path = np.column_stack([np.arange(size - 1), np.arange(1, size)])
    return len(groups) == 1 and all(np.array_equal(g.scopes, path) for g in groups.values())


def compile_graph(
    num_states: np.ndarray,
    groups: dict[str, Group],
    merges: tuple[Merge, ...],
    max_states: int,
    *,
    is_region_graph: bool = False,
    colours: np.ndarray | None = None,
) -> Graph:
    """Complete a graph from its groups. `colours` is a colouring of the variables to try first."""
    size = len(num_states)
    factors = tuple(name for name, group in groups.items() if group.outer.any())
    # UNARY is the key of the variables' own scores, and so names their layer.
    layers = UNARY, *(name for name, group in groups.items() if group.inner.any())
    scopes = [groups[name].scopes[groups[name].outer] for name in factors]
    rank, predecessor = spanning.breadth_first(size, scopes)  # `rank` is the order of visits
    depth = spanning.depths(predecessor)
    # A factor on k variables links them like k - 1 edges. A graph has no cycle exactly when it has
    # one such edge for each variable that is not a root.
    num_edges = join(rows[:, 1:] for rows in scopes).size
    is_forest = not is_region_graph and num_edges == np.count_nonzero(depth)

    # Tree-reweighted message passing needs `rooted`: in how many spanning forests each variable of
    # a factor is its parent, the one nearest the root. A forest is its only spanning forest, and a
    # region graph is never tree-reweighted, so for those the one search above is enough.
    if is_forest or is_region_graph:
        rooted = [rank[rows] == rank[rows].min(1, keepdims=True) for rows in scopes]
        num_forests = 1
    else:
        rooted, num_forests = spanning.count_parents(size, scopes)
    for name, counts in zip(factors, rooted, strict=True):
        table = np.zeros_like(groups[name].scopes)
        table[groups[name].outer] = counts
        groups = groups | {name: replace(groups[name], rooted=table)}

    is_ragged = bool((num_states != max_states).any())
    draft = Graph(
        num_states=num_states,
        groups=groups,
        merges=merges,
        colours={},  # found below, from the draft
        rank=rank,
        depth=depth,
        num_forests=np.array(num_forests, np.int32),
        max_states=max_states,
        factors=factors,
        layers=layers,
        is_region_graph=is_region_graph,
        is_forest=bool(is_forest),
        is_chain=bool(is_forest and _is_chain(size, groups)),
        is_ragged=is_ragged,
    )
    guess = depth % 2 if colours is None else colours  # parity colours any bipartite graph
    draft = replace(draft, colours=_colour_layers(draft, guess))
    # Seek an order of elimination that is cheap enough for exact answers, then add the skeleton.
    (graph,) = with_skeletons([with_order(draft)])
    # Chains and grids are cached and shared between callers, so their arrays must not change.
    for array in jax.tree.leaves(graph):
        array.flags.writeable = False
    return graph
