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
    """A model whose unary weights are a vector, with an entry for each pair that is `kept`."""

    model: ModelFunction
    kept: np.ndarray  # (features, states)

    def pack(self, params: dict) -> dict:
        return params | {UNARY: params[UNARY][self.kept]}

    def unpack(self, params: dict) -> dict:
        zeros, places = jnp.zeros(self.kept.size, params[UNARY].dtype), np.flatnonzero(self.kept)
        table = zeros.at[places].add(params[UNARY], **IN_BOUNDS)
        return params | {UNARY: table.reshape(self.kept.shape)}

    def __call__(self, params: dict, x: Any) -> Any:
        return self.model(self.unpack(params), x)
