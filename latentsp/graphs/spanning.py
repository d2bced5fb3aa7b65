"""Spanning forests of whole factors, from which the tree-reweighted counting numbers come."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from latentsp.graphs.indices import join, row_keys

Scopes = list[np.ndarray]  # one (F, arity) array for each group

# More forests spread the weights more evenly. Large graphs take only as many as cover them.
MIN_FORESTS = 8
LARGE = 50_000


def _spokes(scopes: Scopes) -> tuple[np.ndarray, np.ndarray]:
    """Edges from each factor's first variable to its others. They connect what factors do."""
    hubs = join(np.repeat(rows[:, 0], rows.shape[1] - 1) for rows in scopes)
    return hubs, join(rows[:, 1:] for rows in scopes)


def _matrix(size: int, a: np.ndarray, b: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(a)), (a, b)), shape=(size, size))


def breadth_first(size: int, scopes: Scopes) -> tuple[np.ndarray, np.ndarray]:
    """Each variable's rank in a breadth-first order, and its predecessor (`size` for a root)."""
    a, b = _spokes(scopes)
    links = _matrix(size + 1, a, b)
    component = csgraph.connected_components(links, directed=False)[1][:size]
    roots = np.unique(component, return_index=True)[1].astype(np.int32)
    links = links + _matrix(size + 1, np.full_like(roots, size), roots)
    order, predecessor = csgraph.breadth_first_order(links, size, directed=False)
    rank = np.empty(size, np.int32)
    rank[order[1:]] = np.arange(size)
    return rank, predecessor[:size]


def depths(predecessor: np.ndarray) -> np.ndarray:
    """Distances from the roots, by pointer jumping."""
    size = len(predecessor)
    ancestor = np.append(predecessor, size)
    depth = (ancestor != size).astype(np.int32)
    while (ancestor != size).any():
        depth, ancestor = depth + depth[ancestor], ancestor[ancestor]
    return depth[:size]


def _cheapest_forest(size: int, scopes: Scopes, order: np.ndarray) -> np.ndarray:
    """A maximal acyclic set of factors that prefers those early in `order`, as a mask."""
    spokes = join(np.full(len(rows), rows.shape[1] - 1) for rows in scopes)
    factor = np.repeat(np.arange(len(order)), spokes)
    cost = np.empty(len(order))
    cost[order] = np.arange(1, len(order) + 1)
    hubs, tips = _spokes(scopes)
    pairwise = len(factor) == len(order)
    chosen = np.zeros(len(order), bool)
    component, candidate = np.arange(size, dtype=np.int32), ~chosen
    while candidate.any():
        live = candidate[factor]
        a, b, weight = component[hubs[live]], component[tips[live]], cost[factor[live]]
        if not pairwise:  # a sparse matrix would add up parallel edges: keep the cheapest
            by_cost = np.argsort(weight, kind="stable")
            ends = np.sort(np.stack([a, b], 1)[by_cost], axis=1)
            keep = by_cost[np.unique(row_keys(ends), return_index=True)[1]]
            a, b, weight = a[keep], b[keep], weight[keep]
        tree = csgraph.minimum_spanning_tree(sparse.csr_array((weight, (a, b)), (size, size)))
        chosen |= np.bincount(order[tree.data.astype(int) - 1], minlength=len(order)) == spokes
        if pairwise:
            break
        # Kruskal's algorithm may take part of a factor. Drop the parts, contract, and go on.
        links = _matrix(size, hubs[chosen[factor]], tips[chosen[factor]])
        component = csgraph.connected_components(links, directed=False)[1]
        candidate = join((np.diff(np.sort(component[rows])) > 0).all(1) for rows in scopes) > 0
    return chosen


def count_parents(size: int, scopes: Scopes) -> tuple[list[np.ndarray], int]:
    """Cover the factors with rooted spanning forests, each preferring those used least so far.

    Returns, for each group, how often each variable of each factor is its parent, and the number
    of forests. A factor's weight ρ is the sum of its row divided by that number.
    """
    rooted = [np.zeros(rows.shape, np.int32) for rows in scopes]
    splits = np.cumsum([len(rows) for rows in scopes])[:-1]
    spans = np.stack([join(r.min(1) for r in scopes), join(r.max(1) for r in scopes)], 1)
    canonical = np.argsort(row_keys(spans), kind="stable")
    uses = np.zeros(len(spans), np.int32)
    forests = 0
    while not uses.all() or forests < (MIN_FORESTS if len(uses) < LARGE else 1):
        order = canonical[np.argsort(uses[canonical], kind="stable")]
        chosen = _cheapest_forest(size, scopes, order)
        masks = np.split(chosen, splits)
        forest = [rows[mask] for rows, mask in zip(scopes, masks, strict=True)]
        rank, _ = breadth_first(size, forest)
        for counts, mask, rows in zip(rooted, masks, forest, strict=True):
            counts[mask, rank[rows].argmin(1)] += 1
        uses += chosen
        forests += 1
    return rooted, forests
