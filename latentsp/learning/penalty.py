"""The regulariser (C / p) ‖w‖_p^p. For p = 1, steps stay in an orthant, giving exact zeros."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from latentsp.core.arrays import as_array, is_concrete, namespace, to_host
from latentsp.core.pytree import pytree, static


@pytree
class Penalty:
    strengths: Any  # C, shaped like the parameters' tree
    norm: float = static()

    def is_valid(self) -> Array:
        strengths = jax.tree.leaves(to_host(self.strengths))
        return (
            namespace(strengths).array([((c >= 0) & (c < jnp.inf)).all() for c in strengths]).all()
        )

    def value(self, params: Any) -> Array:
        terms = jax.tree.map(
            lambda c, w: (c * abs(w.astype(c.dtype)) ** self.norm).sum(), self.strengths, params
        )
        return optax.tree.sum(terms) / self.norm

    def add_smooth_gradient(self, params: Any, gradient: Any) -> Any:
        """Add the regulariser's gradient, unless p = 1: `steepest` handles that."""
        if self.norm == 1:
            return gradient

        def add(c: Array, w: Array, g: Array) -> Array:
            slope = w if self.norm == 2 else jnp.sign(w) * abs(w) ** (self.norm - 1)
            return g + (c * slope.astype(c.dtype)).astype(g.dtype)

        return jax.tree.map(add, self.strengths, params, gradient)

    def steepest(self, params: Any, gradient: Any) -> Any:
        """The subgradient of least norm, given the gradient of the smooth part."""
        if self.norm != 1:
            return gradient

        def one(c: Array, w: Array, g: Array) -> Array:
            c = c.astype(g.dtype)
            return jnp.where(w == 0, jnp.sign(g) * jnp.maximum(abs(g) - c, 0), g + c * jnp.sign(w))

        return jax.tree.map(one, self.strengths, params, gradient)

    def project(self, params: Any, steepest: Any, moved: Any) -> Any:
        """Stop at zero each penalised weight that would cross it, or leave it uphill."""
        if self.norm != 1:
            return moved

        def one(c: Array, w: Array, g: Array, new: Array) -> Array:
            orthant = jnp.where(w == 0, -jnp.sign(g), jnp.sign(w))
            return jnp.where((c > 0) & (jnp.sign(new) != orthant), 0, new)

        return jax.tree.map(one, self.strengths, params, steepest, moved)


def check_penalty(params: Any, regularization: Any, norm: float) -> Penalty:
    if not is_concrete(norm) or not 1 <= norm < float("inf"):
        raise ValueError(f"norm must be a fixed, finite number of at least 1; got {norm}")
    try:
        strengths = jax.tree.broadcast(regularization, params)
    except ValueError as error:
        raise ValueError(
            f"regularization must be a number, or a tree like the parameters: {error}"
        ) from None
    penalty = Penalty(
        jax.tree.map(lambda c: as_array(c, float), strengths),
        int(norm) if norm == int(norm) else float(norm),
    )
    if is_concrete(valid := penalty.is_valid()) and not valid:
        raise ValueError(f"regularization must be finite and not negative; got {regularization}")
    return penalty
