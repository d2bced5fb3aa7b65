"""Train weights only for the features and labels that occur together."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from latentsp.core.arrays import IN_BOUNDS
from latentsp.data.mapping import ModelFunction
from latentsp.graphs.graph import UNARY


def seen_together(rows: list, masks: list[np.ndarray]) -> np.ndarray:
    """(features, states): whether a row has that feature, and a label that names that state."""
    allowed = np.concatenate(masks)
    named = sparse.csr_array(allowed & ~allowed.all(1, keepdims=True))
    present = sparse.vstack([x if sparse.issparse(x) else sparse.csr_array(x) for x in rows]) != 0
    return (present.T @ named).toarray()


@dataclass(frozen=True, eq=False)
class Restricted:
    """A model with unary weights only for the pairs that are `kept`.

    Features that keep all of theirs, as numeric ones do, stay in rows. The rest are one vector.
    """

    model: ModelFunction
    kept: np.ndarray  # (features, states)

    def _masks(self) -> dict[str, np.ndarray]:
        is_whole = self.kept.all(1, keepdims=True)
        return {"rows": self.kept & is_whole, "pairs": self.kept & ~is_whole}

    def pack(self, params: dict) -> dict:
        parts = {name: params[UNARY][mask] for name, mask in self._masks().items()}
        return params | {UNARY: parts | {"rows": parts["rows"].reshape(-1, self.kept.shape[1])}}

    def unpack(self, params: dict) -> dict:
        masks = self._masks()
        places = np.concatenate([np.flatnonzero(mask) for mask in masks.values()])
        values = jnp.concatenate([params[UNARY][name].ravel() for name in masks])
        table = jnp.zeros(self.kept.size, values.dtype).at[places].add(values, **IN_BOUNDS)
        return params | {UNARY: table.reshape(self.kept.shape)}

    def __call__(self, params: dict, x: Any) -> Any:
        return self.model(self.unpack(params), x)
