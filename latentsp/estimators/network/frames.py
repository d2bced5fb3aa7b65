"""Convert between pandas frames of named states and arrays of codes.

A cell's *code* is the index of its state among its variable's states, or -1 if the cell is missing.
pandas is imported where it is used, so that importing the other estimators does not wait for it.
"""

import numbers
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from latentsp.model.network import Network

Frame = Any  # a `pandas.DataFrame`
Column = Any  # a `pandas.Series`
StatesByVariable = dict[Any, list]
MAX_STATES = 256  # A column with more distinct values is probably not a discrete variable.


def as_frame(given: Any) -> Frame:
    import pandas as pd

    frame = given if isinstance(given, pd.DataFrame) else pd.DataFrame(given)
    if frame.columns.has_duplicates:
        raise ValueError(f"two columns are called {frame.columns[frame.columns.duplicated()][0]!r}")
    if not len(frame):
        raise ValueError("the frame has no rows")
    return frame


def _as_state(value: object) -> object:
    """A cell as a Python value, or None if it is empty text, which counts as missing."""
    value = value.item() if isinstance(value, np.generic) else value
    # pandas turns a column of integers into floats if some of its cells are missing.
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return None if isinstance(value, str) and not value else value


def states_of(column: Column) -> list:
    """A categorical column's categories. For any other, its sorted values, with numbers first."""
    is_categorical = column.dtype == "category"
    values = column.cat.categories if is_categorical else column.dropna().unique()
    states = [state for state in dict.fromkeys(map(_as_state, values)) if state is not None]
    if not is_categorical:
        states.sort(key=lambda x: (0, x) if isinstance(x, numbers.Real) else (1, str(x)))
    if len(states) > MAX_STATES:
        raise ValueError(
            f"the column {column.name!r} has {len(states):,} distinct values, and the limit is "
            f"{MAX_STATES}; drop it, or put its values in bins with pandas.cut"
        )
    return states


def _code_of(variable: Hashable, states: list, value: object) -> int:
    """The index of `value` among the variable's states, or -1 if it is missing."""
    state = _as_state(value)
    if state is None:
        return -1
    if state in states:
        return states.index(state)
    # States from a BIF file are text, such as "1" or "true", which pandas may have read as 1 or
    # True. So a value also matches a state of another type that is spelled alike.
    text = str(state).lower()
    matches = [
        code
        for code, other in enumerate(states)
        if type(other) is not type(state) and str(other).lower() == text
    ]
    if len(matches) != 1:
        raise ValueError(f"{state!r} is not a state of {variable!r}, whose states are {states}")
    return matches[0]


def check_names(names: Iterable, states: StatesByVariable) -> None:
    if unknown := [name for name in names if name not in states]:
        raise ValueError(f"{unknown[0]!r} is not a variable; the network has {list(states)}")


def to_codes(frame: Frame, states: StatesByVariable) -> np.ndarray:
    """The (rows, variables) codes of a frame. A variable with no column is -1 throughout."""
    check_names(frame.columns, states)
    codes = np.full((len(frame), len(states)), -1, np.int32)
    for index, name in enumerate(states):
        if name in frame.columns:
            value_indices, values = frame[name].factorize()
            value_codes = [_code_of(name, states[name], value) for value in values]
            # `factorize` gives a missing cell the index -1, which picks the appended code -1.
            codes[:, index] = np.array([*value_codes, -1])[value_indices]
    return codes


def from_codes(codes: np.ndarray, states: StatesByVariable, index: Iterable | None = None) -> Frame:
    """The frame of states for (rows, variables) codes, none of which may be missing."""
    import pandas as pd

    columns = {
        name: pd.Series(states[name]).array[column]
        for name, column in zip(states, codes.T, strict=True)
    }
    return pd.DataFrame(columns, index)


def formatted_like(filled: Frame, original: Frame) -> Frame:
    """Give a filled-in frame the original's order of columns, and its categorical types.

    New columns come last. A column stays categorical only if its categories hold all its values.
    """
    filled = filled[list(dict.fromkeys([*original.columns, *filled.columns]))]
    types = {}
    for name in original.columns:
        dtype = original[name].dtype
        if dtype == "category" and filled[name].isin(dtype.categories).all():
            types[name] = dtype
    return filled.astype(types)


def table_frame(network: Network, variable: Hashable) -> Frame:
    """A variable's conditional probabilities: its states by column, and its parents' by row."""
    import pandas as pd

    table, parents = network.tables[variable], network.parents[variable]
    rows = None
    if parents:
        rows = pd.MultiIndex.from_product([network.states[x] for x in parents], names=parents)
        if len(parents) == 1:
            rows = rows.get_level_values(0)
    columns = pd.Index(network.states[variable], name=variable, tupleize_cols=False)
    return pd.DataFrame(table.reshape(-1, table.shape[-1]), rows, columns, copy=True)
