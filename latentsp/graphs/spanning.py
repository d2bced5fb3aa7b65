"""Cover a graph with spanning forests, which give tree-reweighted message passing its weights.

A forest here is a set of whole factors with no cycle, so two factors that share two variables are
never in one forest. A factor's weight ρ is the fraction of the forests that hold it. Each tree is
rooted at its lowest variable, and a factor's *parent* is its variable nearest to that root.

For example, every spanning forest of a triangle holds two of its three edges. Each new forest
prefers the edges that have been used least, so eight forests give ρ = 6/8, 5/8 and 5/8.

SciPy's routines take only pairwise edges, so a factor is replaced by its *spokes*: the edges from
its first variable to each of its others. They connect the same variables as the factor does.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from latentsp.graphs.indices import join, row_keys

Scopes = list[np.ndarray]  # for each group of factors, the (factors, arity) variables

# More forests spread the weights more evenly, but take longer to find.
MIN_FORESTS = 8
# A graph with this many factors takes only as many forests as it needs to cover them, to save time.
MANY_FACTORS = 50_000


def _spokes(scopes: Scopes) -> tuple[np.ndarray, np.ndarray]:
    """The two ends of the edges from each factor's first variable (the hub) to its others."""
    hubs = join(np.repeat(rows[:, 0], rows.shape[1] - 1) for rows in scopes)  # `join` concatenates
    return hubs, join(rows[:, 1:] for rows in scopes)


def _adjacency(size: int, starts: np.ndarray, ends: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(starts)), (starts, ends)), shape=(size, size))


def breadth_first(size: int, scopes: Scopes) -> tuple[np.ndarray, np.ndarray]:
    """Each variable's rank in a breadth-first order, and its predecessor (`size` for a root).

    `size` is the number of variables. The lowest variable of each connected component is its root.
    """
    links = _adjacency(size + 1, *_spokes(scopes))
    component = csgraph.connected_components(links, directed=False)[1][:size]
    roots = np.unique(component, return_index=True)[1].astype(np.int32)
    # Join an extra vertex, numbered `size`, to every root, so that one search reaches everything.
    links = links + _adjacency(size + 1, np.full_like(roots, size), roots)
    order, predecessor = csgraph.breadth_first_order(links, size, directed=False)
    rank = np.empty(size, np.int32)
    rank[order[1:]] = np.arange(size)
    return rank, predecessor[:size]


def depths(predecessor: np.ndarray) -> np.ndarray:
    """Each variable's distance from its root, given the predecessors from `breadth_first`.

    This is pointer jumping: each pass doubles the distance from a variable to its known ancestor.
    """
    size = len(predecessor)
    ancestor = np.concatenate([predecessor, [size]])
    depth = (ancestor != size).astype(np.int32)
    while (ancestor != size).any():
        depth, ancestor = depth + depth[ancestor], ancestor[ancestor]
    return depth[:size]


def _cheapest_forest(size: int, scopes: Scopes, order: np.ndarray) -> np.ndarray:
    """A mask of a maximal set of factors with no cycle, preferring the factors early in `order`.

    For pairwise factors this is one minimum spanning tree. With larger factors the tree may hold
    only some of a factor's spokes. Such a factor is not chosen. The components that the chosen
    factors connect are then contracted to single vertices, and the search is repeated.
    """
    num_factors = len(order)
    num_spokes = join(np.full(len(rows), rows.shape[1] - 1) for rows in scopes)
    spoke_factor = np.repeat(np.arange(num_factors), num_spokes)
    hubs, tips = _spokes(scopes)
    is_pairwise = len(spoke_factor) == num_factors
    # A factor costs its place in `order`, counted from 1, so an edge's cost identifies its factor.
    cost = np.empty(num_factors)
    cost[order] = np.arange(1, num_factors + 1)

    is_chosen, is_candidate = np.zeros(num_factors, bool), np.ones(num_factors, bool)
    component = np.arange(size, dtype=np.int32)
    while is_candidate.any():
        live = is_candidate[spoke_factor]
        starts, ends, costs = component[hubs[live]], component[tips[live]], cost[spoke_factor[live]]
        if not is_pairwise:  # a sparse matrix would add up parallel edges, so keep the cheapest
            by_cost = np.argsort(costs, kind="stable")
            pairs = np.sort(np.stack([starts, ends], 1)[by_cost], axis=1)
            # `row_keys` gives equal pairs one integer, and `unique` finds the first of each.
            keep = by_cost[np.unique(row_keys(pairs), return_index=True)[1]]
            starts, ends, costs = starts[keep], ends[keep], costs[keep]
        tree = csgraph.minimum_spanning_tree(
            sparse.csr_array((costs, (starts, ends)), (size, size))
        )
        # Choose the factors that have all their spokes in the tree.
        tree_factors = order[tree.data.astype(int) - 1]
        is_chosen |= np.bincount(tree_factors, minlength=num_factors) == num_spokes
        if is_pairwise:
            break
        # A factor can still be added if its variables all lie in different components.
        links = _adjacency(size, hubs[is_chosen[spoke_factor]], tips[is_chosen[spoke_factor]])
        component = csgraph.connected_components(links, directed=False)[1]
        is_candidate = join((np.diff(np.sort(component[rows])) > 0).all(1) for rows in scopes) > 0
    return is_chosen


def count_parents(size: int, scopes: Scopes) -> tuple[list[np.ndarray], int]:
    """Cover the factors with rooted spanning forests, each preferring the least used factors.

    Returns a (factors, arity) array for each group, and the number of forests. An entry counts the
    forests that hold the factor with that variable as its parent, the one nearest to the root. A
    factor's weight ρ is the sum of its row divided by the number of forests.
    """
    rooted = [np.zeros(rows.shape, np.int32) for rows in scopes]
    group_ends = np.cumsum([len(rows) for rows in scopes])[:-1]
    # Break ties by a factor's lowest and highest variable, ahead of the order that the user gave.
    extremes = np.stack([join(r.min(1) for r in scopes), join(r.max(1) for r in scopes)], 1)
    canonical = np.argsort(row_keys(extremes), kind="stable")
    uses = np.zeros(len(extremes), np.int32)
    num_forests, least_forests = 0, MIN_FORESTS if len(uses) < MANY_FACTORS else 1
    while not uses.all() or num_forests < least_forests:
        order = canonical[np.argsort(uses[canonical], kind="stable")]
        is_chosen = _cheapest_forest(size, scopes, order)
        masks = np.split(is_chosen, group_ends)
        forest = [rows[mask] for rows, mask in zip(scopes, masks, strict=True)]
        # A factor's parent is the first of its variables that a search from the root reaches.
        rank, _ = breadth_first(size, forest)
        for counts, mask, rows in zip(rooted, masks, forest, strict=True):
            counts[mask, rank[rows].argmin(1)] += 1
        uses += is_chosen
        num_forests += 1
    return rooted, num_forests
