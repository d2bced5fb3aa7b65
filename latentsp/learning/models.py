"""A linear model, and helpers for models that give each label several hidden states."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from latentsp.core.axes import HostOrDevice
from latentsp.data.sparse import SparseRows
from latentsp.graphs.builders import check_count
from latentsp.learning.evaluation.examples import Params
from latentsp.model.evidence import as_mask


def product(features: ArrayLike | SparseRows, weights: HostOrDevice) -> Array:
    """Contract the features' last axis with the weights' first.

    It asks for the highest precision. By default GPUs and TPUs would round the operands to three
    digits or fewer, which is too few for a line search.
    """
    if isinstance(features, SparseRows):  # this package's sparse matrix, which `jit` can take
        return features @ weights
    return jnp.tensordot(jnp.asarray(features), jnp.asarray(weights), 1, precision="highest")


def linear(weights: Params, features: Mapping[str, Any] | None) -> dict[str, Array]:
    """A model that is linear in its weights, to pass to `train` and `predict`.

    Args:
        weights: a dict of (D, K1, ...) arrays, with the potentials' keys. An array whose key has no
            features is used as it is, such as a shared table. Or one (D,) vector w for all keys,
            which gives the scores θ = w · φ for features φ.
        features: one example's features, by key. With a dict of weights each is (rows, D), and
            `dataset` takes sparse ones too. With a vector, each has its potentials' shape and then
            an axis of D. With None, a dict of weights is itself the potentials.

    Returns:
        The potentials.

    Raises:
        ValueError: if a key has features but no weights.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> weights = {"unary": np.array([[0.0, 1], [2, 0], [0, 3]]), "edges": np.eye(2)}
    >>> lsp.linear(weights, {"unary": np.tri(3)})["unary"].tolist()
    [[0.0, 1.0], [2.0, 1.0], [2.0, 4.0]]
    """
    if features is None and isinstance(weights, Mapping):
        return dict(weights)
    if not isinstance(features, Mapping):
        raise TypeError('linear needs each example\'s features in a dict, such as {"unary": x}')
    if not isinstance(weights, Mapping):
        return {name: product(phi, weights) for name, phi in features.items()}
    if missing := sorted(set(features) - set(weights)):
        raise ValueError(f"the features {missing[0]!r} have no weights")
    return {**weights, **{name: product(x, weights[name]) for name, x in features.items()}}


def split_labels(labels: ArrayLike, num_labels: int, states_per_label: int) -> np.ndarray:
    """Give each label several hidden states.

    Start from `perturb`ed weights, or the states of a label stay identical.

    Args:
        labels: integers of any shape with -1 for unknown, or masks with a last axis of labels.
        num_labels: how many labels there are.
        states_per_label: state s belongs to label `s // states_per_label`.

    Returns:
        Masks of the allowed states, with a last axis of `num_labels * states_per_label`.

    Raises:
        ValueError: if a label is out of range, or a mask has another width.

    >>> import latentsp as lsp
    >>> lsp.split_labels([1, -1], 2, 2).astype(int).tolist()
    [[0, 0, 1, 1], [1, 1, 1, 1]]
    """
    given = np.asarray(np.ma.filled(labels, -1))  # what a masked array hides is unknown
    check_count("states_per_label", states_per_label, 1)
    if given.dtype == bool and given.shape[-1:] != (num_labels,):
        raise ValueError(f"a mask needs a last axis of {num_labels} labels; got {given.shape}")
    if given.dtype != bool and (bad := given[~np.isin(given, np.arange(-1, num_labels))]).size:
        raise ValueError(f"the label {bad[0]} is not from 0 to {num_labels - 1}, or -1")
    return np.repeat(as_mask(given, num_labels), states_per_label, axis=-1)


def perturb(key: Array, params: Params, *, scale: float = 0.1) -> Params:
    """Add Gaussian noise to every parameter, which breaks the symmetry between hidden states.

    Args:
        key: a JAX random key.
        params: any pytree of arrays.
        scale: the noise's standard deviation.

    Returns:
        New parameters with the same structure and shapes.

    >>> import jax
    >>> import numpy as np
    >>> import latentsp as lsp
    >>> params = lsp.perturb(jax.random.key(0), {"unary": np.zeros((3, 2))})
    >>> len(np.unique(params["unary"]))
    6
    """
    leaves, structure = jax.tree.flatten(params)
    keys = jax.random.split(key, len(leaves))

    def noisy(x: HostOrDevice, key: Array) -> Array:
        return x + scale * jax.random.normal(key, jnp.shape(x), jnp.result_type(x, 0.0))

    return jax.tree.unflatten(structure, map(noisy, leaves, keys))
