"""Train other weights than the model's own: only some of them, or changes to earlier ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from latentsp.core.arrays import add_at, resize, take
from latentsp.core.pytree import pytree, static
from latentsp.data.mapping import ModelFunction
from latentsp.estimators.room import with_room
from latentsp.graphs.graph import UNARY


def seen_together(matrix: Any, masks: list[np.ndarray]) -> np.ndarray:
    """(features, states): whether a row has that feature, and a label that names that state."""
    allowed = np.concatenate(masks)
    named = sparse.csr_array(allowed & ~allowed.all(1, keepdims=True))
    return ((sparse.csr_array(matrix, copy=True) != 0).T @ named).toarray()


def places_of(kept: np.ndarray, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The flat places of the `kept` weights in a table of this shape, padded with -1.

    Features that keep all of theirs, as numeric ones do, stay in rows. The rest are one vector.
    """
    is_whole = np.asarray(kept.all(1))
    rows = np.flatnonzero(is_whole)[:, None] * shape[1] + np.arange(shape[1])[None]
    pairs = np.flatnonzero(resize(kept & ~is_whole[:, None], shape))
    sizes = with_room(max(len(rows), 1), 16 * shape[1]), with_room(len(pairs), 8)
    return {
        "rows": resize(rows.astype(np.int32), sizes[:1], -1),
        "pairs": resize(pairs.astype(np.int32), sizes[1:], -1),
    }


@pytree
class Reweighted:
    """A model of the trained weights. Its arrays are data, so similar fits share a program."""

    model: ModelFunction = static()
    shape: tuple[int, ...] = static()  # of the model's unary weights
    places: dict | None  # of those that are trained; None for all
    origin: dict | None  # earlier weights, to which the trained ones are added

    def pack(self, params: dict) -> dict:
        if self.places is None:
            return params
        return params | {UNARY: {k: take(params[UNARY].ravel(), i) for k, i in self.places.items()}}

    def unpack(self, params: dict) -> dict:
        """In NumPy unless the weights are traced."""
        if self.places is not None:
            xp: Any = np if isinstance(params["bias"], np.ndarray) else jnp
            places, values = (
                xp.concatenate([part[name].ravel() for name in sorted(part)])
                for part in (self.places, params[UNARY])
            )
            table = add_at(xp.zeros(np.prod(self.shape), values.dtype), places, values)
            params = params | {UNARY: table.reshape(self.shape)}
        if self.origin is None:
            return params
        return jax.tree.map(lambda w, origin: w + origin.astype(w.dtype), params, self.origin)

    def __call__(self, params: dict, x: Any) -> Any:
        return self.model(self.unpack(params), x)
