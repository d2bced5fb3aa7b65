"""Evidence and labels: (N,) integers with -1 for unknown, or an (N, K) mask of allowed states."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.graphs.graph import Graph
from latentsp.inference.status import is_concrete


def _out_of_range(graph: Graph, labels: Any) -> Any:
    return ((labels < -1) | (labels >= graph.num_states)) & (graph.num_states > 0)


def check_evidence(graph: Graph, evidence: Any, what: str = "evidence") -> Any:
    """Check the shape, and the values if they are concrete. None stays None."""
    if evidence is None:
        return None
    given = np.asarray(evidence) if is_concrete(evidence) else jnp.asarray(evidence)
    size, states = graph.num_variables, graph.max_states
    if given.dtype == bool and given.shape == (size, states):
        return given
    if given.shape != (size,) or (size and given.dtype.kind not in "iu"):
        raise ValueError(
            f"{what} must be integers of shape ({size},) with -1 for unknown, or booleans of "
            f"shape ({size}, {states}); got {given.dtype} of shape {given.shape}"
        )
    if not is_concrete(given, graph.num_states):
        return given.astype(np.int32)
    if (bad := np.flatnonzero(_out_of_range(graph, given.astype(np.int64)))).size:
        raise ValueError(
            f"{what}: variable {bad[0]} has the value {given[bad[0]]}; expected a state from 0 to "
            f"{graph.num_states[bad[0]] - 1}, or -1 for unknown"
        )
    return given.astype(np.int32)


def has_bad_labels(graph: Graph, evidence: Array | None) -> Array:
    if evidence is None or evidence.ndim == 2:
        return jnp.array(False)
    return jnp.any(_out_of_range(graph, evidence))


def as_mask(labels: Any, states: int) -> Any:
    """Labels in either encoding as a mask, in NumPy or JAX as they came."""
    if labels.dtype == bool:
        return labels
    column = labels[..., None]
    return (column < 0) | (column == np.arange(states, dtype=np.int32)[(None,) * labels.ndim])


def allowed_states(graph: Graph, evidence: Array | None) -> Array:
    """The (N, K) mask of checked evidence. A variable that is padding is held in state 0."""
    states, counts = jnp.arange(graph.max_states)[None], jnp.asarray(graph.num_states)[:, None]
    allowed = states < counts
    if evidence is not None:
        allowed &= as_mask(evidence, graph.max_states)
    return jnp.where(counts > 0, allowed, states == 0)


def one_hot_scores(labels: Array, like: Array) -> Array:
    """Scores that allow only each label, and everything where it is -1."""
    return jnp.where(as_mask(labels, like.shape[-1]), 0, -jnp.inf).astype(like.dtype)


def check_hidden(graph: Graph, hidden: Any) -> Any:
    """Check an (N,) mask of variables to sum out. None stays None."""
    if hidden is None:
        return None
    mask = np.asarray(hidden) if is_concrete(hidden) else jnp.asarray(hidden)
    if mask.dtype != bool or mask.shape != (graph.num_variables,):
        raise ValueError(
            f"hidden must be booleans of shape ({graph.num_variables},); "
            f"got {mask.dtype} of shape {mask.shape}"
        )
    return mask
