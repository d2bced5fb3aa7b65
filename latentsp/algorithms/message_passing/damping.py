"""Damping: take only a fraction of each update of the messages, where a whole one overshoots.

With positive counting numbers each update minimises a convex dual. With negative ones it need not,
and the sweeps of a strongly coupled model can oscillate (Wainwright, Jaakkola and Willsky, 2005).

Each array has one entry for each *lane*, which is an example. A *block* is the sweeps between two
checks of convergence. The *mismatches* are the factors' marginals less the nodes' beliefs.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from latentsp.core.axes import PerLane


@dataclass(frozen=True)
class Damping:
    """Chooses the step size: the fraction of each update that is taken.

    Attributes:
        factor: the step size of a model that may oscillate, and what multiplies the step size after
            each overshoot. 1 turns that off.
        weak_rate: damping would only slow a weakly coupled model. A model counts as one while each
            sweep multiplies the norm of its mismatches by less than this.
        max_overshoot: with tree-reweighted counting numbers, the factors of a node of high degree
            send a change in its belief back reversed and enlarged. If it is enlarged by more than
            this, that node takes a smaller step. On the Cora citation graph the sweeps diverge with
            5, and take a quarter longer with 2.5. Infinity turns that off.
    """

    factor: float = 0.8
    weak_rate: float = 0.8
    max_overshoot: float = 3.6

    def node_step_sizes(self, overshoots: Array) -> Array:
        """A fixed step size for each node, by which the example's own is multiplied."""
        return 1 / jnp.maximum(overshoots / self.max_overshoot, 1)

    def is_weakly_coupled(self, rate: PerLane) -> PerLane:
        """`rate` is what one sweep of the last block multiplied the norm of the mismatches by."""
        return rate < self.weak_rate

    def step_size(self, old: PerLane, may_oscillate: PerLane, overshoots: PerLane) -> PerLane:
        """The step size for the next block. It never grows."""
        step_size = jnp.where(may_oscillate, jnp.minimum(old, self.factor), old)
        return jnp.where(overshoots, self.factor * step_size, step_size)
