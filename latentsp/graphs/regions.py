"""Region graphs of any depth.

A region agrees with all its descendants exactly when each *outer* region, one without a parent,
agrees with all of its own. So any depth compiles to two levels with the same optimum: the outer
regions are the factors, and each exchanges messages with every region below it. A region
that has a parent is *inner*. A *group* is the regions that the user gave under one name.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from latentsp.graphs.builders import check_count
from latentsp.graphs.compiler import compile_graph, draft_groups
from latentsp.graphs.graph import UNARY, Graph, Group, Merge
from latentsp.graphs.indices import join, row_keys
from latentsp.graphs.skeleton import MAX_LOW_ARITY
from latentsp.graphs.validation import check_groups, check_num_states

# The edges of a region graph: (parent group, child group) -> (E, 2), a row of each of those groups.
Links = dict[tuple[str, str], np.ndarray]


def region_graph(
    num_states: ArrayLike,
    regions: Mapping[str, ArrayLike],
    *,
    edges: Mapping[tuple[str, str], ArrayLike] | None = None,
) -> Graph:
    """Compile a region graph: as `factor_graph`, and each region agrees with those inside it.

    Args:
        num_states: (N,) the number of states of each variable.
        regions: named groups of regions, each (F, arity) variable indices, arity at most 12.
        edges: to enforce fewer agreements, `{(parent group, child group): (E, 2) rows}`. A region
            then agrees with its descendants along these edges only, and with its own variables.

    Returns:
        A graph whose potentials have a key for each group. Its queries take as `counting`, the
        weights of the regions' entropies, only "uniform" or positive arrays.

    Raises:
        ValueError: as for `factor_graph`; if a region is too large; or if one of `edges` is out of
            range, or has a child that is not inside its parent.

    >>> import latentsp as lsp
    >>> pairs = lsp.grid((2, 2), 2).scopes
    >>> lsp.region_graph([2] * 4, {**pairs, "squares": lsp.grid_squares((2, 2))})
    Graph(variables=4, states=2, horizontal=2, squares=1, vertical=2)
    """
    counts = check_num_states(num_states)
    scopes = check_groups(regions, len(counts))
    for name, rows in scopes.items():
        if rows.shape[1] > MAX_LOW_ARITY:
            raise ValueError(
                f"group {name!r} has arity {rows.shape[1]}; a region holds at most "
                f"{MAX_LOW_ARITY} variables. Is it transposed?"
            )
    max_states = int(counts.max(initial=1))
    # Start from a plain factor graph. `merges` adds up the regions that have the same variables.
    groups, merges = draft_groups(counts, scopes, max_states)
    links = _containments(groups) if edges is None else _check_edges(edges, groups)
    groups = _flatten(groups, merges, links)
    return compile_graph(counts, groups, merges, max_states, is_region_graph=True)


def grid_squares(shape: tuple[int, int]) -> np.ndarray:
    """The 2×2 squares of a row-major grid, as regions for `region_graph`.

    Args:
        shape: (height, width).

    Returns:
        (squares, 4) variables: top left, top right, bottom left, bottom right.

    >>> import latentsp as lsp
    >>> lsp.grid_squares((2, 3)).tolist()
    [[0, 1, 3, 4], [1, 2, 4, 5]]
    """
    if np.shape(shape) != (2,):
        raise ValueError(f"shape must be (height, width); got {shape}")
    height, width = check_count("height", shape[0], 0), check_count("width", shape[1], 0)
    pixel = np.arange(height * width).reshape(height, width)
    corners = pixel[:-1, :-1], pixel[:-1, 1:], pixel[1:, :-1], pixel[1:, 1:]
    return np.stack(corners, -1).reshape(-1, 4)


def close_regions(regions: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """Add every missing intersection of two or more variables, so that overlapping regions agree.

    Args:
        regions: as for `region_graph`.

    Returns:
        Those groups, and the intersections by their arity in "overlap2", "overlap3" and so on.

    Raises:
        ValueError: if a group is not (F, arity) indices, or a row repeats a variable.

    >>> import latentsp as lsp
    >>> lsp.close_regions({"squares": lsp.grid_squares((2, 3))})["overlap2"].tolist()
    [[1, 4]]
    """
    # The number of variables is not known here, so allow any index that fits in 32 bits.
    closed = check_groups(regions, 2**31 - 1)
    known = {frozenset(row) for rows in closed.values() for row in rows.tolist()}
    # Intersect each region with the earlier ones that share a variable with it. A new intersection
    # joins the queue, because it may have further intersections.
    regions_with: dict[int, list[frozenset[int]]] = {}  # variable -> the regions taken so far
    queue, added = list(known), []
    while queue:
        region = queue.pop()
        overlaps = {region & other for v in region for other in regions_with.get(v, ())} - known
        for overlap in (overlap for overlap in overlaps if len(overlap) > 1):
            known.add(overlap)
            queue.append(overlap)
            added.append(sorted(overlap))
        for variable in region:
            regions_with.setdefault(variable, []).append(region)
    for arity, rows in itertools.groupby(sorted(added, key=lambda r: (len(r), r)), len):
        old = closed.get(f"overlap{arity}", np.zeros((0, arity), np.int32))
        closed[f"overlap{arity}"] = np.concatenate([old, np.array(list(rows), np.int32)])
    return closed


def _containments(groups: dict[str, Group]) -> Links:
    """Link every region to each region of two or more variables that lies inside it."""
    links = {}
    for (parent, large), (child, small) in itertools.permutations(groups.items(), 2):
        if not (2 <= small.arity < large.arity and small.size and large.size):
            continue
        # List every subset of each large region that has the small arity, and look each one up
        # among the small regions, by a binary search on one integer key for each set of variables.
        # A group's `scopes` are (size, arity): the variables of each of its regions.
        choices = list(itertools.combinations(range(large.arity), small.arity))
        subsets = large.scopes[:, choices].reshape(-1, small.arity)
        keys = row_keys(np.sort(np.concatenate([small.scopes, subsets]), axis=1))
        small_keys, subset_keys = keys[: small.size], keys[small.size :]
        order = np.argsort(small_keys)
        nearest = order[np.searchsorted(small_keys[order], subset_keys).clip(max=small.size - 1)]
        found = np.flatnonzero(small_keys[nearest] == subset_keys)
        links[parent, child] = np.column_stack([found // len(choices), nearest[found]])
    return links


def _check_edges(edges: Mapping[tuple[str, str], ArrayLike], groups: dict[str, Group]) -> Links:
    """Check the user's `edges`: each must join a region to a smaller one that lies inside it."""
    links = {}
    for key, rows in edges.items():
        if len(key) != 2 or key[0] not in groups or key[1] not in (*groups, UNARY):
            raise ValueError(f"edges: {key!r} is not a (parent, child) pair of {list(groups)}")
        if key[1] == UNARY:  # the child is a variable, with which a region always agrees
            continue
        pairs, large, small = np.asarray(rows), groups[key[0]], groups[key[1]]
        if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.dtype.kind not in "iu":
            raise ValueError(f"edges {key!r} must be integers of shape (E, 2); got {pairs.shape}")
        is_out_of_range = (pairs < 0) | (pairs >= (large.size, small.size))
        if (bad := np.flatnonzero(is_out_of_range.any(1))).size:
            raise ValueError(f"edges {key!r}, row {bad[0]}: {pairs[bad[0]]} is out of range")
        # (edges, child's variables, parent's variables): whether the two are the same variable.
        shared = small.scopes[pairs[:, 1], :, None] == large.scopes[pairs[:, 0], None, :]
        inside = shared.any(2).all(1) & (small.arity < large.arity)
        if (bad := np.flatnonzero(~inside)).size:
            raise ValueError(f"edges {key!r}, row {bad[0]}: the child is not inside the parent")
        if small.arity > 1:  # a region of one variable is merged into the unary scores
            links[key] = pairs
    return links


def _flatten(groups: dict[str, Group], merges: tuple[Merge, ...], links: Links) -> dict[str, Group]:
    """Mark the regions that have parents as inner, and link each outer one to its descendants."""
    # Number the regions of all groups one after another. `span` is each group's range of numbers.
    bounds = np.cumsum([0, *(group.size for group in groups.values())]).tolist()
    span, total = {name: slice(*bounds[i : i + 2]) for i, name in enumerate(groups)}, bounds[-1]
    # A region that repeats another's variables is merged into it, and its links go there too. One
    # that was merged into the variables' own scores (UNARY) has no links.
    survivor = np.arange(total)
    for merge in (merge for merge in merges if merge.target != UNARY):
        targets = span[merge.target].start + merge.target_rows
        survivor[span[merge.source]][merge.source_rows] = targets
    parents = join(survivor[span[name]][rows[:, 0]] for (name, _), rows in links.items())
    children = join(survivor[span[name]][rows[:, 1]] for (_, name), rows in links.items())
    # Take the transitive closure, so that `below[a, b]` says whether b is a descendant of a.
    below = sparse.csr_array((np.ones(len(parents), bool), (parents, children)), (total, total))
    while (deeper := below + below @ below).nnz > below.nnz:
        below = deeper
    inner = np.bincount(children, minlength=total) > 0

    flat = {}
    for name, group in groups.items():
        outer = group.outer & ~inner[span[name]]  # `group.outer` excludes only merged rows so far
        regions, region_axes = {}, []
        for layer, small in groups.items():
            # Pair each outer row of this group with each of its descendants in the group `layer`.
            rows, descendants = below[span[name], span[layer]].nonzero()
            rows, descendants = rows[outer[rows]], descendants[outer[rows]]
            if not rows.size:
                continue
            # Find the axes of the outer region's table that hold the descendant's variables. Each
            # distinct choice of axes is a position: a column of `regions[layer]`, -1 where unused.
            axes = (small.scopes[descendants, :, None] == group.scopes[rows, None, :]).argmax(2)
            position_axes, positions = np.unique(axes, axis=0, return_inverse=True)
            regions[layer] = np.full((group.size, len(position_axes)), -1, np.int32)
            regions[layer][rows, positions.ravel()] = descendants
            region_axes.append((layer, tuple(map(tuple, position_axes.tolist()))))
        flat[name] = replace(
            group,
            outer=outer,
            inner=inner[span[name]],
            regions=regions,
            region_axes=tuple(region_axes),
        )
    return flat
