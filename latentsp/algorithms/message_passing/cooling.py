"""Cooling: reach the fixed point at a low temperature by way of those at higher ones.

Sweeps at a low temperature can be slow, and at 0 they can stall short of the optimum. Each array
has one entry for each *lane*, which is an example. A *block* is the sweeps between two checks of
convergence, and the *residual* is the most by which a factor's marginal and a belief then differ.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from latentsp.core.axes import PerLane
from latentsp.core.numerics import epsilon

# Each stage's temperature, as a fraction of the one before. A smaller fraction needs fewer stages,
# but starts each further from its fixed point.
COOLING = 0.5


def cooler(temperature: PerLane, target: PerLane) -> PerLane:
    """The next stage's temperature, in inference and in training."""
    return jnp.maximum(temperature * COOLING, target)


class Stage(NamedTuple):
    temperature: PerLane  # of the next block
    may_begin: PerLane  # the temperature has not been raised yet, and is allowed to be


@dataclass(frozen=True)
class Cooling:
    """Raise the temperature once, if progress at a low one is slow, and then lower it in stages.

    Attributes:
        first_stage: the raised temperature, as a fraction of the mean range of a factor's scores. A
            higher one converges more easily, and needs more stages after it. 0 turns cooling off.
        patience: above temperature 0, the sweeps after which a large residual is slow progress.
    """

    first_stage: float = 0.1
    patience: int = 15

    def next_stage(
        self,
        stage: Stage,
        target: PerLane,
        span: PerLane,
        tolerance: PerLane,
        residual: PerLane,
        is_slow: PerLane,
    ) -> tuple[Stage, PerLane]:
        """The stage after a block that ended with this residual, and whether the run has converged.

        `target` is the model's temperature, and `span` is the mean range of a factor's scores.
        """
        first_stage = self.first_stage * span
        is_settled = residual <= jnp.sqrt(tolerance)  # a stage is only a start for the next one
        # Cooling is not worth it for a target that is within two halvings of the first stage.
        begins = stage.may_begin & is_slow & (target < first_stage / 4) & (tolerance > 0)
        # Temperature 0 is approached only as far as the tolerance and rounding can resolve beliefs.
        nearly_zero = span * jnp.maximum(tolerance, epsilon(span) ** 0.5)
        last_stage = jnp.minimum(jnp.where(target > 0, target, nearly_zero), stage.temperature)
        lowered = jnp.where(is_settled, cooler(stage.temperature, last_stage), stage.temperature)
        # A run converges at its target or, if that is 0, once the last stage above it has settled.
        converged = jnp.where(
            stage.temperature == target,
            (residual <= tolerance) & (tolerance > 0),
            (target == 0) & (stage.temperature == last_stage) & is_settled,
        )
        following = jnp.where(begins, first_stage, lowered)
        temperature = jnp.where(converged, stage.temperature, following)
        return Stage(temperature, stage.may_begin & ~begins), converged
