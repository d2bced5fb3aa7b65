"""Find the factors that cover the same variables, so that their tables can be added."""

import numpy as np

from latentsp.graphs.graph import UNARY, Merge
from latentsp.graphs.indices import join, row_keys
from latentsp.graphs.skeleton import MAX_LOW_ARITY


def find_merges(groups: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], tuple[Merge, ...]]:
    """Given each named group's (factors, arity) variables, find the rows to add to other rows.

    Returns a mask of the rows that remain in each group, and the merges that move the others. Of
    several factors on one set of variables, the first remains. One-variable factors are added to
    the unary scores. Factors on no variable are a constant, so they neither remain nor merge.
    Factors on more than MAX_LOW_ARITY variables have no dense table to add, and always remain.
    """
    kept = {name: np.full(len(rows), rows.shape[1] > 1) for name, rows in groups.items()}
    # A `Merge` takes the source rows, target rows, source group, target group and transposition.
    merges = [
        Merge(np.arange(len(rows), dtype=np.int32), rows[:, 0], name, UNARY, (0,))
        for name, rows in groups.items()
        if rows.shape[1] == 1 and len(rows)
    ]
    for arity in range(2, MAX_LOW_ARITY + 1):
        names = [name for name, rows in groups.items() if rows.shape[1] == arity]
        if not names:
            continue
        # Number the factors of this arity across groups. `source` lists each one that repeats the
        # variables of an earlier factor, and `target` the first factor with those variables.
        scopes = np.concatenate([groups[name] for name in names])
        keys = row_keys(np.sort(scopes, axis=1))  # one integer for each set of variables
        _, first_with_key, key_index = np.unique(keys, return_index=True, return_inverse=True)
        source = np.flatnonzero(first_with_key[key_index] != np.arange(len(scopes)))
        if not source.size:
            continue
        target = first_with_key[key_index[source]]
        group_of = join(np.full(len(groups[name]), i) for i, name in enumerate(names))
        row_of = join(np.arange(len(groups[name]), dtype=np.int32) for name in names)
        # For each axis of the target's table, the axis of the source's that has the same variable.
        axes = (scopes[target][:, :, None] == scopes[source][:, None, :]).argmax(2)
        # One `Merge` holds all the pairs with the same two groups and the same transposition.
        kinds = np.column_stack([group_of[source], group_of[target], axes])
        for kind in np.unique(kinds, axis=0):
            is_of_kind = (kinds == kind).all(1)
            source_group, target_group, *transposition = kind.tolist()
            source_name, target_name = names[source_group], names[target_group]
            source_rows, target_rows = row_of[source[is_of_kind]], row_of[target[is_of_kind]]
            merges.append(
                Merge(source_rows, target_rows, source_name, target_name, tuple(transposition))
            )
            kept[source_name][source_rows] = False
    return kept, tuple(merges)
