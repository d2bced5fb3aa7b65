"""When the default L-BFGS lowers the temperature, and what evidence it needs to stop."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from latentsp.learning.optimizers.preconditioner import Preconditioner, flat
from latentsp.learning.optimizers.regulariser import Subgradient

WINDOW = 10  # the number of steps over which progress is measured
LEAST_TOLERANCE = 1e-5  # a floor under the tolerance, in tests that rounding errors could fail


def objective_scale(value: Array, preconditioner: Preconditioner) -> Array:
    """What a relative tolerance is multiplied by: the size of the objective's value.

    A value near 0, or a huge one from a bad start, would make the tolerance meaningless. So it is
    clipped to a range round `preconditioner.size`, which is roughly the objective at zero weights.
    """
    return jnp.clip(abs(value), 1e-4 * preconditioner.size, 10 * preconditioner.size)


def is_stationary(
    value: Array, subgradient: Subgradient, preconditioner: Preconditioner, tolerance: Array
) -> Array:
    """Whether a cautious step down the gradient would gain less than the relative tolerance.

    The answer is False if rounding errors hide some direction in which the objective may fall.
    """
    # `steepest` is the gradient, with any L1 term; pinned weights are those that it holds at zero.
    gain = preconditioner.safe_step_gain(flat(subgradient.steepest), subgradient.is_pinned)
    is_small = gain <= tolerance * objective_scale(value, preconditioner)
    return preconditioner.is_resolved & is_small


@dataclass(frozen=True)
class Stages:
    """Cooling (Rose, 1998): minimise the objective at a series of falling temperatures.

    With a task loss and a low temperature, the objective has near-kinks and poor local minima. So
    the first stage's temperature is the task loss's typical size, and the temperatures here are
    fractions of that one. A `unit` is the tolerance times the size of the objective.

    Attributes:
        window, gain: a stage ends when `window` steps gain less than `gain` units.
        change: far above its target, cooling ends once a stage moves the value by fewer units.
        cold: cooling may end in that way only at or below this temperature.
        coldest: far above its target, cooling always ends at this temperature. With 1 for both
            `cold` and `coldest`, a run does not cool towards temperature 0.
    """

    window: int = 3
    gain: float = 100
    change: float = 50
    cold: float = 2**-6
    coldest: float = 2**-16

    def has_ended(self, gains: Array, stage_change: Array, unit: Array) -> Array:
        """Whether the last few steps gained little, both in units and beside the whole stage.

        `gains[k]` is the fall in the objective over the last k steps, and `stage_change` is how far
        the objective has moved since the previous stage ended.
        """
        return gains[self.window] <= jnp.minimum(self.gain * unit, stage_change / 20)

    def is_last(self, temperature: Array, target: Array, stage_change: Array, unit: Array) -> Array:
        """Whether cooling ends at this temperature. A target that is near is always reached."""
        has_levelled = (temperature <= self.cold) & (stage_change <= self.change * unit)
        is_far_above_target = temperature > 16 * target
        ends_early = is_far_above_target & (has_levelled | (temperature <= self.coldest))
        return (temperature <= target) | ends_early
