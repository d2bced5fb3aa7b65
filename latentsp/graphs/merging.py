"""Find the factors that cover the same variables, so that their tables can be added."""

import numpy as np

from latentsp.graphs.graph import UNARY, Merge
from latentsp.graphs.indices import join, row_keys
from latentsp.graphs.skeleton import MAX_NARROW_ARITY


def find_merges(groups: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], tuple[Merge, ...]]:
    """A mask of the rows that remain in each group, and where the others go.

    One-variable factors go to the unaries. Empty ones are a constant, and need no merge.
    """
    kept = {name: np.full(len(rows), rows.shape[1] > 1) for name, rows in groups.items()}
    merges = [
        Merge(np.arange(len(rows), dtype=np.int32), rows[:, 0], name, UNARY, (0,))
        for name, rows in groups.items()
        if rows.shape[1] == 1 and len(rows)
    ]
    for arity in range(2, MAX_NARROW_ARITY + 1):
        names = [name for name, rows in groups.items() if rows.shape[1] == arity]
        if not names:
            continue
        scopes = np.concatenate([groups[name] for name in names])
        keys = row_keys(np.sort(scopes, axis=1))
        _, first, which = np.unique(keys, return_index=True, return_inverse=True)
        source = np.flatnonzero(first[which] != np.arange(len(scopes)))
        if not source.size:
            continue
        target = first[which[source]]
        group = join(np.full(len(groups[name]), i) for i, name in enumerate(names))
        row = join(np.arange(len(groups[name]), dtype=np.int32) for name in names)
        axes = (scopes[target][:, :, None] == scopes[source][:, None, :]).argmax(2)
        kinds = np.column_stack([group[source], group[target], axes])
        for kind in np.unique(kinds, axis=0):
            same = (kinds == kind).all(1)
            origin, destination, *order = kind.tolist()
            rows = row[source[same]], row[target[same]]
            merges.append(Merge(*rows, names[origin], names[destination], tuple(order)))
            kept[names[origin]][rows[0]] = False
    return kept, tuple(merges)
