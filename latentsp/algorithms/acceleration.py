"""Three ways to reach a fixed point sooner, each adjusted after every block. Arrays have lanes."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from latentsp.core.axes import PerLane, Stored
from latentsp.core.lanes import lane_sum
from latentsp.core.numerics import epsilon

PATIENCE = 15  # sweeps, before slow convergence brings in damping or annealing
MAX_MOMENTUM_ENTRIES = 2**25  # of one example's messages; momentum holds two more copies of them
SLOW_SHARE = 0.8  # of each update, once a dual that is not convex has been slow to converge
UNSTABLE_SHRINKAGE = 0.97  # of that share, after each block in which the messages sped up
HOT = 0.1  # where annealing starts, as a share of the mean span of a factor's scores


class Momentum(NamedTuple):
    """Nesterov's extrapolation along the last block's change."""

    change: Stored | None  # None for a model too large to keep it
    streak: PerLane  # blocks since the last restart

    @classmethod
    def at_rest(cls, lam: Stored) -> Self:
        fits = lam.size // lam.shape[-1] <= MAX_MOMENTUM_ENTRIES
        return cls(jnp.zeros_like(lam) if fits else None, jnp.zeros_like(lam[0, 0]))

    def _push(self) -> Stored:
        assert self.change is not None
        return (self.streak / (self.streak + 3))[None, None] * self.change

    def pushed(self, lam: Stored) -> Stored:
        return lam if self.change is None else lam + self._push()

    def after(self, old: Stored, new: Stored, ordinary: PerLane) -> tuple[Self, PerLane, PerLane]:
        """The next momentum, how far the sweeps alone moved, and whether that was against it."""
        if self.change is None:
            return self._replace(streak=self.streak + 1), 0 * self.streak, self.streak < 0
        # The messages of states that a penalty rules out would swamp all the others.
        is_ordinary = jnp.maximum(abs(old), abs(new)) < ordinary[None, None]
        change = jnp.where(is_ordinary, new - old, 0)
        own = jnp.where(is_ordinary, change - self._push(), 0)
        moved = self._replace(change=change, streak=self.streak + 1)
        return moved, jnp.sqrt(lane_sum(own * own)), lane_sum(own * change) < 0

    def restarted(self, where: PerLane) -> Self:
        return self._replace(streak=jnp.where(where, 0, self.streak))


class Damping(NamedTuple):
    """Take only a share of each update, where negative counting numbers make them overshoot."""

    share: PerLane
    slows_hubs: PerLane  # not in a cold start's first block, which suffices if coupling is weak

    def kept(self, paces: Array) -> Array:
        """The share of each old message that stays, given the slots' (width, lanes) paces."""
        return 1 - self.share[None] * jnp.where(self.slows_hubs[None], paces, 1)

    def after(self, is_slow: PerLane, sped_up: PerLane, is_stuck: PerLane, widest: int) -> Self:
        """`widest` is the most variables of one factor that are updated together; at least 2."""
        share = self.share * jnp.where(sped_up, UNSTABLE_SHRINKAGE, 1)
        share = jnp.minimum(share, jnp.where(is_slow, SLOW_SHARE, 1))
        if widest > 2:  # a wide factor's updates overlap, so they may need to be far shorter
            share = jnp.where(is_stuck, share / 2, share)
        return self._replace(
            share=jnp.maximum(share, 1 / widest), slows_hubs=jnp.ones_like(self.slows_hubs)
        )


class Annealing(NamedTuple):
    """Raise the temperature once, when a low one stalls progress, and halve it back."""

    temperature: PerLane  # of the next block
    may_begin: PerLane

    def after(
        self,
        target: PerLane,
        span: PerLane,
        tolerance: PerLane,
        residual: PerLane,
        is_slow: PerLane,
    ) -> tuple[Self, PerLane]:
        """The next state, and whether the run has converged."""
        hot, is_settled = HOT * span, residual <= jnp.sqrt(tolerance)
        begins = self.may_begin & is_slow & (target < hot / 4) & (tolerance > 0)
        # Temperature 0 is approached no closer than beliefs can be resolved.
        resolved = span * jnp.maximum(tolerance, epsilon(span) ** 0.5)
        coldest = jnp.minimum(jnp.where(target > 0, target, resolved), self.temperature)
        cooler = jnp.where(is_settled, jnp.maximum(self.temperature / 2, coldest), self.temperature)
        converged = jnp.where(
            self.temperature == target,
            (residual <= tolerance) & (tolerance > 0),
            (target == 0) & (self.temperature == coldest) & is_settled,
        )
        temperature = jnp.where(converged, self.temperature, jnp.where(begins, hot, cooler))
        return self._replace(temperature=temperature, may_begin=self.may_begin & ~begins), converged
