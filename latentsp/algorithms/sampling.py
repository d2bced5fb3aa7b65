"""Draw a labelling with probability ∝ exp(score / temperature)."""

import jax
import jax.numpy as jnp
from jax import Array

from latentsp.algorithms.recursion import Recursion
from latentsp.algorithms.rounding import best_state, independent_sets
from latentsp.core import loops
from latentsp.core.axes import PerNode, PerState, Scalar
from latentsp.core.semirings import LogDomain, peak
from latentsp.model.model import Model


def _noise(key: Array, model: Model, index: Scalar | int) -> PerState:
    gumbel = jax.random.gumbel(jax.random.fold_in(key, index), model.nodes.shape, model.nodes.dtype)
    return model.temperature * gumbel


def exactly(algorithm: Recursion, key: Array, model: Model) -> PerNode:
    return algorithm.backtrack(model, LogDomain(model.temperature[None]), _noise(key, model, 0))[0]


def by_gibbs(key: Array, model: Model, sweeps: Scalar, initial: PerNode) -> PerNode:
    """Start from `initial`, or at random where it is -1."""
    colours = independent_sets(model)

    def one_sweep(index: Scalar, labels: PerNode) -> PerNode:
        noise = _noise(key, model, index + 1)

        def update(colour: Scalar, labels: PerNode) -> PerNode:
            options = model.conditionals(labels)
            options = jnp.where((options > -jnp.inf).any(1, keepdims=True), options, model.nodes)
            return jnp.where(colours == colour, best_state(options - peak(options) + noise), labels)

        return loops.fori_loop(jnp.int32(0), colours.max() + 1, update, labels)

    labels = jnp.where(initial >= 0, initial, best_state(model.nodes + _noise(key, model, 0)))
    return loops.fori_loop(jnp.int32(0), sweeps, one_sweep, labels)
