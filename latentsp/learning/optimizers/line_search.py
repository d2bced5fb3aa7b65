"""The backtracking line search of the default L-BFGS, as tests on one trial step at a time.

Optax's line searches cannot carry messages from one trial to the next, and they take the step even
when they fail.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class LineSearch:
    """Shorten the step until it meets Armijo's condition (Nocedal and Wright, section 3.1).

    In the methods, `gain` is how far a trial lowered the objective, and `promised` is how far the
    gradient said that it would.

    Attributes:
        sufficient: the fraction of the promised gain that a step must make.
        max_trials: the most trials in one search. 1 turns backtracking off.
        max_lagging_trials: the most trials if the messages have not converged at the current
            weights. The value to beat may then be too low for any step.
    """

    sufficient: float = 1e-4
    max_trials: int = 20
    max_lagging_trials: int = 3

    def accepts(self, gain: Array, promised: Array) -> Array:
        return (gain > 0) & (gain >= self.sufficient * promised)

    def shortening(self, gain: Array, promised: Array) -> Array:
        """The factor for a rejected step: 1/2, 1/4 or 1/8, whichever is nearest to the ideal.

        The ideal is the minimum of the parabola that fits the slope and the two values. A product
        with a power of two is exact, so a resumed run repeats the trial point to the bit.
        """
        ideal = promised / (2 * (promised - gain))
        # The thresholds are about the geometric means of neighbouring factors.
        return jnp.where(ideal > 0.35, 0.5, jnp.where(ideal > 0.18, 0.25, 0.125))

    def gives_up(self, trials: Array, promised: Array, noise: Array, is_settled: Array) -> Array:
        """Whether the trials have run out, or the promised gain is NaN or lost in the `noise`.

        `is_settled` says that the messages have converged at the current weights.
        """
        most = jnp.where(is_settled, self.max_trials, self.max_lagging_trials)
        return ~(abs(promised) > noise) | (trials >= most)
