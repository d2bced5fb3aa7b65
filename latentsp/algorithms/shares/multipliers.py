"""Find the Lagrange multipliers that keep each state's share within its bounds.

A state's *share* is the expected fraction of the variables that take it, each weighted by its size.
With one multiplier ν_k for each state, a variable's scores gain its size times ν, and the dual is

    g(ν) = A(θ + size · ν) − Σ size · Σ_k ν_k (at_least_k if ν_k > 0, else at_most_k),

where A is the log-partition function at temperature ε. This file minimises g, given only its values
and the beliefs. A step is Newton's, with the curvature that independent variables would have. Edges
change that curvature, so it is corrected by the last few steps (BFGS). The step is kept within a
radius, which shrinks if g rises.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from latentsp.core import loops
from latentsp.core.arrays import namespace, resize
from latentsp.core.axes import PerNode, PerState, Scalar
from latentsp.core.numerics import epsilon
from latentsp.model.shares import Shares

BFGS_PAIRS = 4  # recent steps that correct the curvature; older ones were taken further away
FIRST_RADIUS = 4  # in units of ε: the first step changes no state's odds by more than e⁴
TINY = 1e-20  # stands in for a share or a curvature of 0, so that logs and divisions stay finite


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def covariance(sizes: PerNode, beliefs: PerState) -> Array:
    """The (states, states) covariance of the states' total sizes, for independent variables."""
    scaled = sizes[:, None] * beliefs
    products = _dot(scaled.T, scaled)
    products -= jnp.diag(jnp.diag(products))
    # Each row sums to 0, which gives the diagonal without the cancellation in b − b².
    return jnp.diag(products.sum(1)) - products


class Bounds(NamedTuple):
    """The least and the greatest share of each state, and the size with which each node counts."""

    at_least: Array  # (states,)
    at_most: Array  # (states,)
    sizes: PerNode  # with a mean of 1 over the variables, and 0 for other nodes

    @classmethod
    def of(cls, shares: Shares, nodes: PerState) -> Self:
        """A user's `Shares`, padded to the shape of the nodes' scores and cast to their type."""
        arrays = shares.at_least, shares.at_most, shares.sizes
        low, high, sizes = (x.astype(nodes.dtype) for x in arrays)
        xp, (num_nodes, states) = namespace(sizes), nodes.shape
        count, total = (sizes > 0).sum().astype(sizes.dtype), sizes.sum()
        sizes = sizes / xp.where(total > 0, total, 1) * count
        return cls(resize(low, [states]), resize(high, [states], 1), resize(sizes, [num_nodes]))

    @property
    def total(self) -> Scalar:
        """The sum of the sizes, or 1 if no node counts."""
        return jnp.maximum(self.sizes.sum(), 1)

    def least_gain(self, nu: Array) -> Array:
        """A lower bound on Σ_k ν_k share_k for all shares within the bounds. `nu` may have rows."""
        low, high = (jnp.broadcast_to(x, nu.shape) for x in (self.at_least, self.at_most))
        return (nu * jnp.where(nu > 0, low, high)).sum(-1)

    def shares(self, beliefs: PerState) -> Array:
        """Each state's share under these beliefs."""
        return _dot(self.sizes, beliefs) / self.total

    def targets(self, nu: Array, shares: Array) -> Array:
        """The shares at which the dual would be stationary.

        A positive multiplier holds its share at the lower bound, and a negative one at the upper
        bound. With a multiplier of 0, any share within the bounds will do.
        """
        nearest_allowed = jnp.clip(shares, self.at_least, self.at_most)
        return jnp.where(nu > 0, self.at_least, jnp.where(nu < 0, self.at_most, nearest_allowed))


class DualPoint(NamedTuple):
    """Multipliers ν, and what inference with them has shown of the dual g."""

    nu: Array  # (states,)
    value: Scalar  # g(ν)
    shares: Array  # (states,) less their targets, these are g's gradient for each unit of size
    curvature: Array  # (states, states) the shares' derivative in ν / ε, for independent variables

    @classmethod
    def at(cls, bounds: Bounds, nu: Array, value: Scalar, beliefs: PerState) -> Self:
        shares = bounds.shares(beliefs)
        return cls(nu, value, shares, covariance(bounds.sizes, beliefs) / bounds.total)

    def improves_on(self, old: "DualPoint", bounds: Bounds, temperature: Scalar) -> Scalar:
        """Whether g fell. If rounding hides that, a slope that is still downhill shows it."""
        slope = (self.nu - old.nu) * (self.shares - bounds.targets(self.nu, self.shares))
        # The rounding allowed is a few spacings of the floats, at the size of g and of its entropy.
        rounding = 8 * epsilon(temperature) * (abs(self.value) + temperature * bounds.total)
        return (self.value <= old.value + rounding) | (slope.sum() <= 0)

    def residual(self, bounds: Bounds) -> Scalar:
        """The most by which a share misses its target, or 0 if no node counts."""
        misses = abs(self.shares - bounds.targets(self.nu, self.shares))
        return misses.max() * bounds.sizes.any().astype(self.nu.dtype)


class NewtonMemory(NamedTuple):
    """What earlier steps in the multipliers have shown. A move is a change in ν / ε."""

    radius: Scalar  # the longest move allowed, measured as its largest entry less its smallest
    curvature_scale: Scalar  # of the last move, as a multiple of that of independent variables
    pairs: Array  # (BFGS_PAIRS, 2, states) recent moves and their changes in shares, oldest first

    @classmethod
    def fresh(cls, curvature_scale: Scalar, like: Array) -> Self:
        """A memory of no steps, for multipliers with the shape and type of `like`."""
        pairs = jnp.zeros_like(like, shape=(BFGS_PAIRS, 2, len(like)))
        return cls(jnp.full_like(curvature_scale, FIRST_RADIUS), curvature_scale, pairs)

    def after(self, old: DualPoint, new: DualPoint, temperature: Scalar, is_kept: Scalar) -> Self:
        """Learn from a step from `old` to `new`, whether or not it was kept."""
        move, change = (new.nu - old.nu) / temperature, new.shares - old.shares
        length = move.max() - move.min()
        # The curvature along the move: as measured, and as independent variables would have it.
        measured = _dot(move, change)
        modelled = _dot(move, _dot(old.curvature + new.curvature, move)) / 2
        is_curved = (measured > 0) & (modelled > TINY)
        # The next step is divided by this scale. The limits keep one poor measurement from making
        # that step vanish, or making it over twice as long as for independent variables.
        curvature_scale = jnp.where(
            is_curved, jnp.clip(measured / modelled, 0.5, 1e4), self.curvature_scale
        )
        # As in a trust region, success lets the next move be longer, and failure makes it shorter.
        # Faster growth reaches far multipliers in fewer steps, and has more steps rejected.
        radius = jnp.where(is_kept, jnp.maximum(self.radius, 3 * length), length / 2)
        pairs = jnp.concatenate([self.pairs[1:], jnp.stack([move, change])[None]])
        # The curvature along a long move does not hold near its end, so all pairs are forgotten. A
        # length of 1 changes some state's odds by a factor of e.
        pairs = jnp.where(length < 1, pairs, 0)
        return self._replace(radius=radius, curvature_scale=curvature_scale, pairs=pairs)


def _bfgs_update(curvature: Array, pair: Array) -> tuple[Array, None]:
    """Correct the curvature by one move and its change in the shares, as a step of a `scan`.

    A pair is skipped if it is empty, or if it shows under a tenth of the expected curvature, since
    the next step along it would then be over ten times as long.
    """
    move, change = pair
    expected_change = _dot(curvature, pair[0])
    measured, modelled = _dot(move, change), _dot(move, expected_change)
    is_usable = (measured > 0.1 * modelled) & (modelled > TINY)
    added = jnp.outer(change, change / measured)
    update = added - jnp.outer(expected_change, expected_change / modelled)
    return curvature + jnp.where(is_usable, update, 0), None


def _best_shift(bounds: Bounds, nu: Array, occurs: Array) -> Array:
    """Add to every multiplier the one number that lowers the dual most.

    That changes no belief. The dual is piecewise linear in the number, so the best one makes some
    multiplier 0, and only those are tried.
    """
    candidates = jnp.where(occurs[None], nu[None] - nu[:, None], 0)  # row k has ν_k = 0
    # Taking ν_k from every multiplier lowers A by ν_k for each unit of size, and changes the dual's
    # linear term. The tiny cost on |ν_k| gives ties to the smallest shift.
    decreases = bounds.least_gain(candidates) - 1e-5 * abs(nu) + nu
    return candidates[jnp.where(occurs, decreases, -jnp.inf).argmax()]


def _movable(point: DualPoint, shares: Array, targets: Array, occurs: Array) -> Array:
    """The states whose multipliers may move: those that hold a bound, or whose share breaks one."""
    is_movable = occurs & ((point.nu != 0) | (targets != point.shares))
    # Moving all of them together changes no share, so the equations would be singular. In that case
    # one stays put: the commonest state whose multiplier is 0.
    anchor = jnp.where(occurs & (point.nu == 0), shares, -1).argmax()
    some_stay = (occurs & ~is_movable).any()
    return is_movable & (some_stay | (jnp.arange(len(shares)) != anchor))


def next_multipliers(
    bounds: Bounds, point: DualPoint, memory: NewtonMemory, temperature: Scalar, occurs: Array
) -> Array:
    """The multipliers after a Newton step. `occurs` marks the states that a variable may take."""
    nu, shares = point.nu, jnp.maximum(point.shares, TINY)
    targets = bounds.targets(nu, point.shares)
    is_movable = _movable(point, shares, targets, occurs)
    # A share far below its target grows exponentially with ν, so its logarithm is aimed there.
    wanted = jnp.where(targets > shares, shares * jnp.log(targets / shares), targets - shares)
    curvature = loops.scan(_bfgs_update, memory.curvature_scale * point.curvature, memory.pairs)[0]
    # The ridge's first term covers the curvature's rounding. Its second limits a state with almost
    # no curvature to a move of 10 radii, before the whole move is scaled to within one.
    ridge = 100 * epsilon(nu) * jnp.diag(curvature) + abs(wanted) / (10 * memory.radius) + TINY
    system = jnp.where(is_movable[None] & is_movable[:, None], curvature, 0) + jnp.diag(ridge)
    move = jnp.linalg.solve(system, jnp.where(is_movable, wanted, 0))
    move *= jnp.minimum(1, memory.radius / (move.max() - move.min() + TINY))
    new = nu + temperature * move
    # The dual has a kink where a multiplier changes sign, unless its two bounds are equal. So a
    # multiplier stops at 0, and leaves 0 only in the direction that its share needs.
    side = jnp.where(nu == 0, targets - point.shares, nu)
    crosses_zero = (jnp.sign(new) != jnp.sign(side)) & (bounds.at_least < bounds.at_most)
    return _best_shift(bounds, jnp.where(crosses_zero, 0, new), occurs)
