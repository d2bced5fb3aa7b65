"""Minimise the dual of bounds on shares, given only its values and the beliefs.

With multipliers ν, each variable's scores gain its size times ν, and the dual is

    g(ν) = A(θ + size · ν) − Σ size · Σ_k ν_k (at_least_k if ν_k > 0, else at_most_k).

A step is Newton's, with the curvature that independent variables would have. Edges change that, so
it is corrected by the last few steps (BFGS), and kept within a radius that shrinks if g rises.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from latentsp.core import loops
from latentsp.core.arrays import namespace, resize
from latentsp.core.axes import PerNode, PerState, Scalar
from latentsp.core.numerics import epsilon
from latentsp.model.shares import Shares

PAIRS = 4
FIRST_RADIUS = 4  # temperatures
LEAST_SHARE = 1e-20


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


class Bounds(NamedTuple):
    at_least: Array  # (states,)
    at_most: Array
    sizes: PerNode  # with a mean of 1 over the variables, and 0 for other nodes

    @classmethod
    def of(cls, shares: Shares, nodes: PerState) -> Self:
        arrays = shares.at_least, shares.at_most, shares.sizes
        low, high, sizes = (x.astype(nodes.dtype) for x in arrays)
        xp, (size, states) = namespace(sizes), nodes.shape
        count, total = (sizes > 0).sum().astype(sizes.dtype), sizes.sum()
        sizes = sizes / xp.where(total > 0, total, 1) * count
        return cls(resize(low, [states]), resize(high, [states], 1), resize(sizes, [size]))

    @property
    def total(self) -> Scalar:
        return jnp.maximum(self.sizes.sum(), 1)

    def promised(self, nu: Array) -> Array:
        """The least that the multipliers add to a labelling within the bounds, for each size."""
        low, high = (jnp.broadcast_to(x, nu.shape) for x in (self.at_least, self.at_most))
        return (nu * jnp.where(nu > 0, low, high)).sum(-1)

    def shares(self, beliefs: PerState) -> Array:
        return _dot(self.sizes, beliefs) / self.total

    def targets(self, nu: Array, shares: Array) -> Array:
        """The shares at which the dual would be stationary."""
        slack = jnp.clip(shares, self.at_least, self.at_most)
        return jnp.where(nu > 0, self.at_least, jnp.where(nu < 0, self.at_most, slack))


class Point(NamedTuple):
    nu: Array
    value: Scalar  # g
    shares: Array
    curvature: Array  # (states, states) of the shares in ν / ε, if the variables were independent

    @classmethod
    def at(cls, bounds: Bounds, nu: Array, value: Scalar, beliefs: PerState) -> Self:
        scaled = bounds.sizes[:, None] * beliefs
        together = _dot(scaled.T, scaled) / bounds.total
        together -= jnp.diag(jnp.diag(together))
        return cls(nu, value, bounds.shares(beliefs), jnp.diag(together.sum(1)) - together)

    def residual(self, bounds: Bounds) -> Scalar:
        return abs(
            self.shares - bounds.targets(self.nu, self.shares)
        ).max() * bounds.sizes.any().astype(self.nu.dtype)


class Memory(NamedTuple):
    radius: Scalar  # in temperatures
    stiffness: Scalar  # how many times more curved than independent variables the last step was
    pairs: Array  # (PAIRS, 2, states) recent changes in ν / ε and in the shares, oldest first

    @classmethod
    def fresh(cls, stiffness: Scalar, like: Array) -> Self:
        pairs = jnp.zeros_like(like, shape=(PAIRS, 2, len(like)))
        return cls(jnp.full_like(stiffness, FIRST_RADIUS), stiffness, pairs)

    def after(self, old: Point, new: Point, t: Scalar, is_kept: Scalar) -> Self:
        move, change = (new.nu - old.nu) / t, new.shares - old.shares
        length, found = (move.max() - move.min()), _dot(move, change)
        modelled = _dot(move, _dot(old.curvature + new.curvature, move)) / 2
        is_curved = (found > 0) & (modelled > LEAST_SHARE)
        stiffness = jnp.where(is_curved, jnp.clip(found / modelled, 0.5, 1e4), self.stiffness)
        radius = jnp.where(is_kept, jnp.maximum(self.radius, 3 * length), length / 2)
        pairs = jnp.concatenate([self.pairs[1:], jnp.stack([move, change])[None]])
        # What a long step has seen does not hold near its end.
        return self._replace(
            radius=radius, stiffness=stiffness, pairs=jnp.where(length < 1, pairs, 0)
        )


def _corrected(curvature: Array, pair: Array) -> tuple[Array, None]:
    (move, change), pushed = pair, _dot(curvature, pair[0])
    found, modelled = _dot(move, change), _dot(move, pushed)
    is_sound = (found > 0.1 * modelled) & (modelled > LEAST_SHARE)
    update = jnp.outer(change, change / found) - jnp.outer(pushed, pushed / modelled)
    return curvature + jnp.where(is_sound, update, 0), None


def _levelled(bounds: Bounds, nu: Array, occurs: Array) -> Array:
    """Adding one number to every multiplier changes no belief. The best makes one of them 0."""
    options = jnp.where(occurs[None], nu[None] - nu[:, None], 0)
    gains = bounds.promised(options) - 1e-5 * abs(nu) + nu
    return options[jnp.where(occurs, gains, -jnp.inf).argmax()]


def proposed(bounds: Bounds, point: Point, memory: Memory, t: Scalar, occurs: Array) -> Array:
    """The next multipliers. `occurs` marks the states that some variable may take."""
    nu, shares = point.nu, jnp.maximum(point.shares, LEAST_SHARE)
    targets = bounds.targets(nu, point.shares)
    is_free = occurs & ((nu != 0) | (targets != point.shares))
    anchor = jnp.where(occurs & (nu == 0), shares, -1).argmax()
    is_free &= (occurs & ~is_free).any() | (jnp.arange(len(nu)) != anchor)
    # A share far below its target grows exponentially, so aim its logarithm there.
    push = jnp.where(targets > shares, shares * jnp.log(targets / shares), targets - shares)
    curvature = loops.scan(_corrected, memory.stiffness * point.curvature, memory.pairs)[0]
    ridge = 100 * epsilon(nu) * jnp.diag(curvature) + abs(push) / (10 * memory.radius) + LEAST_SHARE
    system = jnp.where(is_free[None] & is_free[:, None], curvature, 0) + jnp.diag(ridge)
    move = jnp.linalg.solve(system, jnp.where(is_free, push, 0))
    move *= jnp.minimum(1, memory.radius / (move.max() - move.min() + LEAST_SHARE))
    new, side = nu + t * move, jnp.where(nu == 0, targets - point.shares, nu)
    crosses = (jnp.sign(new) != jnp.sign(side)) & (bounds.at_least < bounds.at_most)
    return _levelled(bounds, jnp.where(crosses, 0, new), occurs)
