"""Check the structure that a user describes, before anything is compiled.

A *group* is the factors under one name, given as (F, arity): a row of variables for each factor.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from latentsp.core.containers import by_position
from latentsp.graphs.graph import UNARY


def check_num_states(num_states: ArrayLike) -> np.ndarray:
    """Each variable's number of states, as an int32 vector."""
    counts = np.asarray(num_states)
    if counts.ndim != 1 or (counts.size and counts.dtype.kind not in "iu"):
        raise ValueError(
            "num_states must be integers of shape (N,), one for each variable; "
            f"got {counts.dtype} of shape {counts.shape}"
        )
    if (bad := np.flatnonzero((counts < 1) | (counts >= 2**31))).size:
        raise ValueError(
            f"variable {bad[0]} has {counts[bad[0]]} states; num_states must be from 1 to 2**31 - 1"
        )
    return counts.astype(np.int32)


def _adjacent_pairs(name: str, matrix: sparse.sparray | sparse.spmatrix, size: int) -> np.ndarray:
    """An adjacency matrix's edges in row-major order. A symmetric matrix gives each edge once."""
    if matrix.shape != (size, size):
        raise ValueError(
            f"group {name!r}: an adjacency matrix needs shape {(size, size)}; got {matrix.shape}"
        )
    matrix = sparse.csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    if (loops := np.flatnonzero(matrix.diagonal())).size:
        raise ValueError(
            f"group {name!r}: the adjacency matrix has a self-loop at variable {loops[0]}; clear "
            "its diagonal with `matrix.setdiag(0)`, and drop any edge features of the self-loops"
        )
    if not np.isin(matrix.data, (0, 1)).all():
        raise ValueError(
            f"group {name!r}: the adjacency matrix has weights, which would be lost; give "
            "`matrix != 0`, and the weights as edge features or potentials"
        )
    pairs = np.column_stack(matrix.nonzero())
    is_symmetric = not (matrix != matrix.T).nnz
    return pairs[pairs[:, 0] <= pairs[:, 1]] if is_symmetric else pairs


def _check_group(name: str, rows: ArrayLike, size: int) -> np.ndarray:
    """One group as (F, arity) int32 variables below `size`, from rows or a sparse matrix."""
    if not isinstance(name, str) or name == UNARY:  # that key holds the variables' own scores
        raise ValueError(f'a group\'s name must be a string other than "unary"; got {name!r}')
    expected = f"group {name!r} must be integers of shape (F, arity)"
    # `by_position` turns an iterator or a data frame into a list or an array.
    rows = _adjacent_pairs(name, rows, size) if sparse.issparse(rows) else by_position(rows)
    try:
        scopes = np.asarray(rows)
    except ValueError:
        raise ValueError(f"{expected}; its rows differ in length: use a group per arity") from None
    if scopes.shape == (0,):  # an empty list shows no arity, so take it as no edges
        scopes = scopes.reshape(0, 2)
    if scopes.ndim != 2 or (scopes.size and scopes.dtype.kind not in "iu"):
        raise ValueError(f"{expected}; got {scopes.dtype} of shape {scopes.shape}")

    # If a check below fails, the shape may suggest which common mistake was made.
    hint = ""
    if len(scopes) == 2 and scopes.shape[1] > 2:
        hint = f". Its shape is {scopes.shape}, read as (F, arity): is it transposed?"
    elif scopes.shape == (size, size):
        hint = ". If it is an adjacency matrix, give it as a SciPy sparse array"
    outside = (scopes < 0) | (scopes >= size)
    if outside.any():
        row, column = np.argwhere(outside)[0]
        raise ValueError(
            f"group {name!r}, row {row}: variable {scopes[row, column]} is out of range "
            f"for {size} variables{hint}"
        )
    ordered = np.sort(scopes, axis=1)
    if (repeated := ordered[:, 1:] == ordered[:, :-1]).any():
        row, column = np.argwhere(repeated)[0]
        cause = f"variable {ordered[row, column]} appears twice"
        if scopes.shape[1] == 2:
            cause += ", which is a self-loop; drop such rows, and any edge features of theirs"
        raise ValueError(f"group {name!r}, row {row}: {cause}{hint}")
    return scopes.astype(np.int32)


def check_groups(groups: Mapping[str, ArrayLike] | None, size: int) -> dict[str, np.ndarray]:
    """The groups as (F, arity) arrays over `size` variables, sorted by name as JAX sorts a dict."""
    if groups is not None and not isinstance(groups, Mapping):
        raise TypeError(
            'factors must be a dict of named groups, such as {"edges": pairs}; '
            f"got {type(groups).__name__}"
        )
    checked = {name: _check_group(name, rows, size) for name, rows in (groups or {}).items()}
    return dict(sorted(checked.items()))
