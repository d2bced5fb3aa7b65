"""A small multilayer perceptron, in plain JAX."""

from collections.abc import Sequence
from itertools import pairwise

import jax
import numpy as np
import optax


def init_mlp(sizes: Sequence[int], seed: int = 0) -> list[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(seed)
    return [(rng.normal(0, (2 / a) ** 0.5, (a, b)), np.zeros(b)) for a, b in pairwise(sizes)]


def mlp(
    layers: list, x: jax.Array, key: jax.Array | None = None, dropout: float = 0.2
) -> jax.Array:
    for index, (weights, bias) in enumerate(layers):
        x = x @ weights + bias
        if index < len(layers) - 1:
            x = jax.nn.relu(x)
            if key is not None:
                x = (
                    x
                    * jax.random.bernoulli(jax.random.fold_in(key, index), 1 - dropout, x.shape)
                    / (1 - dropout)
                )
    return x


def schedule(steps: int, rate: float = 3e-3) -> dict:
    """`train`'s options for Adam with a cosine decay."""
    return {"optimizer": optax.adam(optax.cosine_decay_schedule(rate, steps)), "max_steps": steps}
