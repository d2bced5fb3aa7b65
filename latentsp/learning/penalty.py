"""The regulariser (C / p) ‖w‖_p^p + l1 ‖w‖_1. Under an L1 term, steps stay in an orthant."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from latentsp.core.arrays import as_array, is_concrete, namespace, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.pytree import pytree, static


class Slopes(NamedTuple):
    steepest: Any
    is_pinned: Any  # the weights that an L1 term holds at zero; None if there is no such term


@pytree
class Penalty:
    """Strengths are shaped like the parameters' tree, and are None where there is no such term."""

    smooth: Any  # C, if p > 1
    l1: Any  # including C, if p = 1
    norm: float = static()

    def is_valid(self) -> Array:
        strengths = jax.tree.leaves(to_host(self))
        return (
            namespace(strengths).array([((c >= 0) & (c < jnp.inf)).all() for c in strengths]).all()
        )

    def value(self, params: Any) -> Array:
        def total(strengths: Any, power: float) -> Array:
            terms = jax.tree.map(
                lambda c, w: (c * abs(w.astype(c.dtype)) ** power).sum(), strengths, params
            )
            return optax.tree.sum(terms) / power

        parts = (self.smooth, self.norm), (self.l1, 1)
        return optax.tree.sum([total(*part) for part in parts if part[0] is not None])

    def curvatures(self, params: Any) -> HostOrDevice:
        """(weights,) C for p = 2, and for other penalties a stand-in of the same strength."""
        xp, shapes = namespace(self), [np.shape(w) for w in jax.tree.leaves(params)]
        parts = (jax.tree.leaves(c) for c in (self.smooth, self.l1) if c is not None)
        return sum(
            xp.concatenate([xp.ravel(x) for x in map(xp.broadcast_to, own, shapes)])
            for own in parts
        )

    def add_smooth_gradient(self, params: Any, gradient: Any) -> Any:
        """Add the regulariser's gradient, but for the L1 term: `steepest` handles that."""

        def add(c: Array, w: Array, g: Array) -> Array:
            slope = w if self.norm == 2 else jnp.sign(w) * abs(w) ** (self.norm - 1)
            return g + (c * slope.astype(c.dtype)).astype(g.dtype)

        return gradient if self.smooth is None else jax.tree.map(add, self.smooth, params, gradient)

    def steepest(self, params: Any, gradient: Any) -> Any:
        """The subgradient of least norm, given the gradient of the smooth part."""

        def one(c: Array, w: Array, g: Array) -> Array:
            c = c.astype(g.dtype)
            return jnp.where(w == 0, jnp.sign(g) * jnp.maximum(abs(g) - c, 0), g + c * jnp.sign(w))

        return gradient if self.l1 is None else jax.tree.map(one, self.l1, params, gradient)

    def slopes(self, params: Any, gradient: Any) -> Slopes:
        def is_pinned(c: Array, w: Array, g: Array) -> Array:
            return (c > 0) & (w == 0) & (g == 0)

        steepest = self.steepest(params, gradient)
        if self.l1 is None:
            return Slopes(steepest, None)
        return Slopes(steepest, jax.tree.map(is_pinned, self.l1, params, steepest))

    def project(self, params: Any, gradient: Any, moved: Any) -> Any:
        """Stop at zero each penalised weight that would cross it, or leave it uphill."""

        def one(c: Array, w: Array, g: Array, new: Array) -> Array:
            orthant = jnp.where(w == 0, -jnp.sign(g), jnp.sign(w))
            return jnp.where((c > 0) & (jnp.sign(new) != orthant), 0, new)

        if self.l1 is None:
            return moved
        return jax.tree.map(one, self.l1, params, self.steepest(params, gradient), moved)


def _strengths(params: Any, given: Any, name: str) -> Any:
    try:
        strengths = jax.tree.map(lambda c: as_array(c, float), jax.tree.broadcast(given, params))
    except ValueError as error:
        raise ValueError(
            f"{name} must be a number, or a tree like the parameters: {error}"
        ) from None
    if is_concrete(valid := Penalty(strengths, None, 2).is_valid()) and not valid:
        raise ValueError(f"{name} must be finite and not negative; got {given}")
    return to_host(strengths)


def check_penalty(params: Any, regularization: Any, norm: float, l1: Any) -> Penalty:
    if not is_concrete(norm) or not 1 <= norm < float("inf"):
        raise ValueError(f"norm must be a fixed, finite number of at least 1; got {norm}")
    smooth, sparse = (
        _strengths(params, regularization, "regularization"),
        _strengths(params, l1, "l1"),
    )
    if norm == 1:
        return Penalty(None, jax.tree.map(lambda a, b: a + b, smooth, sparse), 1)
    is_absent = is_concrete(sparse) and not any(c.any() for c in jax.tree.leaves(sparse))
    return Penalty(
        smooth, None if is_absent else sparse, int(norm) if norm == int(norm) else float(norm)
    )
