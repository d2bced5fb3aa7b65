"""The regulariser (C / p) ‖w‖_p^p + l1 ‖w‖_1 on the weights w.

An L1 term has a kink at zero, which is handled as in orthant-wise L-BFGS: a step follows the
subgradient of least norm, and a weight that would change its sign stops at zero. A weight is
*pinned* if it is zero and the L1 term outweighs the rest of its gradient.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from latentsp.core.arrays import as_array, is_concrete, namespace, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.pytree import pytree, static

Strengths = Any  # a tree like the parameters, whose leaves broadcast against theirs
PinnedMask = Any  # a tree of booleans like the parameters; None if there is no L1 term


class Subgradient(NamedTuple):
    steepest: optax.Updates  # the subgradient of least norm; without an L1 term, the gradient
    is_pinned: PinnedMask  # the weights that an L1 term holds at zero


@pytree
class Regulariser:
    """In the methods, `c`, `w` and `g` are matching leaves of strengths, weights and gradient."""

    smooth: Strengths | None  # C; None if p = 1
    l1: Strengths | None  # includes C if p = 1; None if there is no L1 term
    norm: float = static()  # p

    def is_valid(self) -> Array:
        """Whether every strength is finite and not negative."""
        strengths = jax.tree.leaves(to_host(self))
        in_range = [((c >= 0) & (c < jnp.inf)).all() for c in strengths]
        return namespace(strengths).array(in_range).all()  # NumPy, unless they are traced

    def value(self, params: optax.Params) -> Array:
        def total(strengths: Strengths, power: float) -> Array:
            sums = jax.tree.map(
                lambda c, w: (c * abs(w.astype(c.dtype)) ** power).sum(), strengths, params
            )
            return optax.tree.sum(sums) / power

        terms = (self.smooth, self.norm), (self.l1, 1)
        return optax.tree.sum([total(c, power) for c, power in terms if c is not None])

    def curvatures(self, params: optax.Params) -> HostOrDevice:
        """(weights,) C + l1. That is the curvature for p = 2 alone, and otherwise a stand-in."""
        xp, shapes = namespace(self), [np.shape(w) for w in jax.tree.leaves(params)]

        def per_weight(strengths: Strengths) -> HostOrDevice:
            broadcast = map(xp.broadcast_to, jax.tree.leaves(strengths), shapes)
            return xp.concatenate([xp.ravel(c) for c in broadcast])

        return sum(per_weight(c) for c in (self.smooth, self.l1) if c is not None)

    def add_smooth_gradient(self, params: optax.Params, gradient: optax.Updates) -> optax.Updates:
        """Add the gradient of (C / p) ‖w‖_p^p. The L1 term is left to `steepest`."""

        def add(c: Array, w: Array, g: Array) -> Array:
            slope = w if self.norm == 2 else jnp.sign(w) * abs(w) ** (self.norm - 1)
            return g + (c * slope.astype(c.dtype)).astype(g.dtype)

        return gradient if self.smooth is None else jax.tree.map(add, self.smooth, params, gradient)

    def steepest(self, params: optax.Params, gradient: optax.Updates) -> optax.Updates:
        """The subgradient of least norm, given the gradient of all but the L1 term."""

        def add(c: Array, w: Array, g: Array) -> Array:
            c = c.astype(g.dtype)
            # At zero the L1 term's slope is anything from -c to c, so it cancels up to c of g.
            return jnp.where(w == 0, jnp.sign(g) * jnp.maximum(abs(g) - c, 0), g + c * jnp.sign(w))

        return gradient if self.l1 is None else jax.tree.map(add, self.l1, params, gradient)

    def subgradient(self, params: optax.Params, gradient: optax.Updates) -> Subgradient:
        """The result of `steepest`, with the weights that the L1 term holds at zero."""

        def is_pinned(c: Array, w: Array, g: Array) -> Array:
            return (c > 0) & (w == 0) & (g == 0)

        steepest = self.steepest(params, gradient)
        if self.l1 is None:
            return Subgradient(steepest, is_pinned=None)
        return Subgradient(steepest, jax.tree.map(is_pinned, self.l1, params, steepest))

    def project(
        self, params: optax.Params, gradient: optax.Updates, moved: optax.Params
    ) -> optax.Params:
        """Under an L1 term, zero each `moved` weight that has crossed zero, or left it uphill."""

        def clip(c: Array, w: Array, g: Array, new: Array) -> Array:
            allowed_sign = jnp.where(w == 0, -jnp.sign(g), jnp.sign(w))
            return jnp.where((c > 0) & (jnp.sign(new) != allowed_sign), 0, new)

        if self.l1 is None:
            return moved
        return jax.tree.map(clip, self.l1, params, self.steepest(params, gradient), moved)


def _check_strengths(params: optax.Params, given: Any, name: str) -> Strengths:
    """Spread the option `name`, a number or a prefix of the parameters' tree, over every leaf."""
    try:
        strengths = jax.tree.map(lambda c: as_array(c, float), jax.tree.broadcast(given, params))
    except ValueError as error:
        raise ValueError(
            f"{name} must be a number, or a tree like the parameters: {error}"
        ) from None
    if is_concrete(valid := Regulariser(strengths, l1=None, norm=2).is_valid()) and not valid:
        raise ValueError(f"{name} must be finite and not negative; got {given}")
    return to_host(strengths)


def check_regulariser(
    params: optax.Params, regularization: Any, norm: float, l1: Any
) -> Regulariser:
    """Check the options of `train` that have these names, and build their regulariser."""
    if not is_concrete(norm) or not 1 <= norm < float("inf"):
        raise ValueError(f"norm must be a fixed, finite number of at least 1; got {norm}")
    smooth = _check_strengths(params, regularization, "regularization")
    sparse = _check_strengths(params, l1, "l1")
    if norm == 1:
        return Regulariser(smooth=None, l1=jax.tree.map(lambda a, b: a + b, smooth, sparse), norm=1)
    has_no_l1 = is_concrete(sparse) and not any(c.any() for c in jax.tree.leaves(sparse))
    power = int(norm) if norm == int(norm) else float(norm)  # JAX multiplies out integer powers
    return Regulariser(smooth, None if has_no_l1 else sparse, power)
