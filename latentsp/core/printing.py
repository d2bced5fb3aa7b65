"""Print a result briefly."""

from typing import Any

import jax
import numpy as np

from latentsp.core.arrays import is_concrete
from latentsp.core.status import Status

OPAQUE = ("messages", "state")
MAX_SHOWN = 12  # entries of an array


class _Text(str):
    __repr__ = str.__str__


def _brief(leaf: Any) -> Any:
    if not (hasattr(leaf, "shape") and is_concrete(leaf)):
        return leaf
    if leaf.size > MAX_SHOWN and leaf.ndim > 1:
        return _Text(f"<array of shape {leaf.shape}>")
    text = np.array2string(np.asarray(leaf), precision=5, threshold=MAX_SHOWN, edgeitems=2)
    return _Text(" ".join(text.split()))


def brief_repr(result: Any) -> str:
    """A `__repr__` that names the status, shortens long arrays and leaves out what is opaque."""
    fields = {k: jax.tree.map(_brief, v) for k, v in vars(result).items() if k not in OPAQUE}
    if is_concrete(result.status) and np.ndim(result.status) == 0:
        fields["status"] = Status(int(result.status)).name
    return f"{type(result).__name__}({', '.join(f'{k}={v}' for k, v in fields.items())})"
