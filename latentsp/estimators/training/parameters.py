"""The parameters that the optimizer sees, where they differ from the estimator's weights.

They differ in up to three ways. They are padded, so that similar fits reuse a compiled program.
They may hold only some of the (features, states) weights under the key `UNARY`, as in CRFsuite,
which saves memory with many sparse features. And in `partial_fit` they are changes to the last
weights, so that the regulariser pulls towards those instead of zero.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from latentsp.core.arrays import add_at, resize, take
from latentsp.core.axes import HostOrDevice
from latentsp.core.pytree import pytree, static
from latentsp.data.mapping import ModelFunction
from latentsp.estimators.features.rows import Matrix
from latentsp.estimators.linear import Inputs, Weights
from latentsp.estimators.training.preparation import padded_if_cheap
from latentsp.graphs.graph import UNARY

# The rough work of training one weight, by which to judge whether padding the weights is cheap.
# Larger values stop the padding sooner, which means less wasted work but more compilations.
WORK_PER_WEIGHT_IN_ROW = 16
WORK_PER_SINGLE_WEIGHT = 8


def pad_weights(params: Weights, num_features: int, spare_states: int) -> Weights:
    """Pad the weights with zeros, up to `num_features` features and by `spare_states` states.

    Spare states are padding that no labelling uses, and only models on plain chains have them. In
    those, every axis of "bias" and "edges" is an axis of states, so all their axes are padded.
    """
    padded = {name: np.pad(w, (0, spare_states)) for name, w in params.items() if name != UNARY}
    spare_features = num_features - len(params[UNARY])
    return padded | {UNARY: np.pad(params[UNARY], ((0, spare_features), (0, spare_states)))}


def seen_together(features: Matrix, masks: list[np.ndarray], is_bounded: np.ndarray) -> np.ndarray:
    """(features, states): whether some row has that feature, and a label that names that state.

    `masks` has each example's (rows, states) allowed states. An unknown label allows every state
    but names none, except the states that `is_bounded` marks: a bound on how often a state occurs
    says something about that state in every row.
    """
    allowed = np.concatenate(masks)
    is_known = ~allowed.all(1, keepdims=True)
    named = sparse.csr_array(allowed & (is_known | is_bounded[None]))
    has_feature = sparse.csr_array(features, copy=True) != 0
    return (has_feature.T @ named).toarray()


def trained_indices(is_trained: np.ndarray, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The flat indices of the trained weights, in padded unary weights of this `shape`.

    `is_trained` is a (features, states) mask. A feature whose weights are all trained, as is usual
    for a numeric one, gets a row of the matrix "rows". The other indices are in the vector "pairs".
    Both arrays are padded with -1.
    """
    num_states = shape[1]
    is_full_row = np.asarray(is_trained.all(1))
    rows = np.flatnonzero(is_full_row)[:, None] * num_states + np.arange(num_states)[None]
    pairs = np.flatnonzero(resize(is_trained & ~is_full_row[:, None], shape))
    # Round each length up to one of a few sizes, unless that is too much work for a training step.
    num_rows = padded_if_cheap(max(len(rows), 1), WORK_PER_WEIGHT_IN_ROW * num_states)
    num_pairs = padded_if_cheap(len(pairs), WORK_PER_SINGLE_WEIGHT)
    return {
        "rows": resize(rows.astype(np.int32), [num_rows], -1),
        "pairs": resize(pairs.astype(np.int32), [num_pairs], -1),
    }


@pytree
class ReparametrisedModel:
    """An estimator's model, as a function of the optimizer's parameters.

    It is a pytree and not a closure, so its arrays are arguments of the compiled program, and
    similar fits reuse that program.
    """

    model: ModelFunction = static()  # (weights, one example's inputs) -> potentials
    unary_shape: tuple[int, ...] = static()  # (features, states), with padding
    indices: dict[str, np.ndarray] | None  # flat, of the trained unary weights; None for all
    origin: Weights | None  # earlier weights, to which the optimizer's parameters are added
    constraints: Weights  # arrays of 0 and -inf that the model takes beside its weights

    def select(self, weights: Weights) -> dict:
        """Keep only the trained unary weights. `take` gives 0 for the padding index -1."""
        if self.indices is None:
            return weights
        flat = weights[UNARY].ravel()
        return weights | {UNARY: {name: take(flat, at) for name, at in self.indices.items()}}

    def to_weights(self, params: dict) -> Weights:
        """Undo `select`, with 0 for untrained entries, and add `origin`. NumPy stays NumPy."""
        if self.indices is not None:
            xp = np if isinstance(params["bias"], np.ndarray) else jnp

            def joined(arrays: dict) -> HostOrDevice:
                return xp.concatenate([arrays[name].ravel() for name in sorted(arrays)])

            indices, values = joined(self.indices), joined(params[UNARY])
            # `add_at` scatters the values, and skips the padding index -1.
            flat = add_at(xp.zeros(np.prod(self.unary_shape), values.dtype), indices, values)
            params = params | {UNARY: flat.reshape(self.unary_shape)}
        if self.origin is None:
            return params
        return jax.tree.map(lambda w, origin: w + origin.astype(w.dtype), params, self.origin)

    def __call__(self, params: dict, x: Inputs) -> dict:
        return self.model(self.to_weights(params) | self.constraints, x)
