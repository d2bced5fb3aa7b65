"""Ready-made pieces for common models."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from latentsp.data.sparse import SparseRows
from latentsp.model.evidence import as_mask


def linear(weights: Any, features: Mapping[str, Any]) -> dict[str, Array]:
    """A model that is linear in its weights, to pass to `train` and `predict`.

    With one (D,) vector of weights, this is the paper's θ = w · φ: each key's features have the
    shape of its potentials and a last axis of D.

    With a dict of weights, a key's (rows, D) features, dense or sparse, multiply its (D, K1, ...)
    weights. Weights without features are used as they are, such as a shared table.
    """
    if not isinstance(weights, Mapping):
        return {name: jnp.asarray(phi) @ weights for name, phi in features.items()}
    if missing := sorted(set(features) - set(weights)):
        raise ValueError(f"the features {missing[0]!r} have no weights")
    products = {
        name: x @ weights[name] if isinstance(x, SparseRows) else jnp.tensordot(x, weights[name], 1)
        for name, x in features.items()
    }
    return {**weights, **products}


def split_labels(labels: ArrayLike, num_labels: int, states_per_label: int) -> np.ndarray:
    """Give each label several hidden states: a mask with a last axis of labels × states.

    State s belongs to label `s // states_per_label`. Start from `perturb`ed weights, or the states
    of a label stay identical.

    >>> split_labels([1, -1], 2, 2).astype(int).tolist()
    [[0, 0, 1, 1], [1, 1, 1, 1]]
    """
    given = np.asarray(labels)
    if given.dtype != bool and (bad := given[(given < -1) | (given >= num_labels)]).size:
        raise ValueError(f"the label {bad[0]} is not from 0 to {num_labels - 1}, or -1")
    return np.repeat(as_mask(given, num_labels), states_per_label, axis=-1)


def perturb(key: Array, params: Any, *, scale: float = 0.1) -> Any:
    """Add Gaussian noise to every parameter, which breaks the symmetry between hidden states."""
    leaves, structure = jax.tree.flatten(params)
    keys = jax.random.split(key, len(leaves))

    def noisy(x: Any, key: Array) -> Array:
        return x + scale * jax.random.normal(key, jnp.shape(x), jnp.result_type(x, 0.0))

    return jax.tree.unflatten(structure, map(noisy, leaves, keys))
