"""A short `repr` for the dataclasses that inference and training return."""

from typing import Any

import jax
import numpy as np

from latentsp.core.arrays import is_concrete
from latentsp.core.axes import HostOrDevice
from latentsp.core.status import Status

OPAQUE_FIELDS = ("messages", "state")  # users only pass these back in, so they are not printed
MAX_SHOWN = 12  # the size of the largest array that is printed in full


class _Unquoted(str):
    """Text that is printed without quotes, even inside a dict or a tuple."""

    __repr__ = str.__str__


def _brief(leaf: HostOrDevice) -> object:
    """One line of text for a concrete array. Any other leaf is returned as it is."""
    if not (hasattr(leaf, "shape") and is_concrete(leaf)):
        return leaf
    if leaf.size > MAX_SHOWN and leaf.ndim > 1:
        return _Unquoted(f"<array of shape {leaf.shape}>")
    text = np.array2string(np.asarray(leaf), precision=5, threshold=MAX_SHOWN, edgeitems=2)
    return _Unquoted(" ".join(text.split()))


def brief_repr(result: Any) -> str:
    """A `__repr__` for a dataclass with a `status`. It names the status and shortens arrays."""
    fields = {
        name: jax.tree.map(_brief, value)
        for name, value in vars(result).items()
        if name not in OPAQUE_FIELDS
    }
    if is_concrete(result.status) and np.ndim(result.status) == 0:
        fields["status"] = Status(int(result.status)).name
    listed = ", ".join(f"{name}={value}" for name, value in fields.items())
    return f"{type(result).__name__}({listed})"
