"""Read the containers that users give: lists, iterators, masked arrays, and pandas objects.

Examples are paired by their position, and never by a pandas index. Input that a conversion to an
array would silently change is refused. In each check, `name` is the argument that the error names.
"""

from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike


def by_position(values: Any) -> Any:
    """The same values in a container that the indices 0, 1, 2, ... read in order.

    An iterator, a dict's `values()` or an array of objects becomes a list. A Series or a data frame
    becomes an array, or a list if it holds objects. Anything else is returned as it is.
    """
    if isinstance(values, Iterator) or type(values) is type({}.values()):
        return list(values)
    if hasattr(values, "to_numpy") or getattr(values, "dtype", None) == np.dtype(object):
        array = np.asanyarray(values)
        return array.tolist() if array.dtype == object else array
    return values


def check_range(values: np.ndarray, name: str, dtype: DTypeLike | None = None) -> None:
    """Refuse values that would wrap or overflow when JAX converts them, usually to 32 bits.

    `dtype` is the type that they will be converted to, if that is not the type that they have.
    """
    target = jax.dtypes.canonicalize_dtype(dtype or values.dtype)
    if np.can_cast(values.dtype, target):
        return
    if is_integer := target.kind in "iu":
        lost = (values < np.iinfo(target).min) | (values > np.iinfo(target).max)
    else:
        with np.errstate(over="ignore"):
            lost = np.isinf(values.astype(target)) & np.isfinite(values)
    if lost.any():
        remedy = "subtract an offset, convert to floats" if is_integer else "rescale"
        raise ValueError(
            f"{name}: the value {values[lost][0]} is beyond {target}, in which JAX would hold it; "
            f"{remedy}, or turn on jax_enable_x64"
        )


def listed(values: object, name: str) -> list:
    """A list with one item for each example. Dicts, sets and strings are refused."""
    if isinstance(values, Mapping | Set | str) or not isinstance(values, Iterable):
        raise ValueError(
            f"{name} must list its items in order, one for each example; got a "
            f"{type(values).__name__}"
        )
    return list(by_position(values))


def common_columns(tables: Iterable, name: str) -> list | None:
    """The column names that all data frames among `tables` must have; None if there are none."""
    found = None
    for index, table in enumerate(tables):
        if hasattr(table, "to_numpy") and hasattr(table, "columns"):
            columns = list(table.columns)
            if found not in (None, columns):
                raise ValueError(
                    f"{name}: example {index} has the columns {columns}, and an earlier one has "
                    f"{found}; give all the same columns in the same order"
                )
            found = columns
    return found


def unmasked(values: Any, name: str) -> Any:
    """Return `values`, or raise if some are masked: NumPy would use what lies under the mask."""
    if np.ma.is_masked(values):
        raise ValueError(f"{name}: some values are masked; fill them in, with `.filled(value)`")
    return values
