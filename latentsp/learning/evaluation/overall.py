"""Meet bounds on the states' shares over a whole data set, in every evaluation of the objective.

A state's *share* is the fraction of all the variables that are expected to be in it, each counted
by its size. The expectation is under the *clamped problems*, which are inference given the labels.

One Lagrange multiplier ν for each state is added to the clamped scores of every variable, and the
multipliers minimise the sum of the clamped problems' values. They are solved for anew at each
evaluation: held fixed while the weights move, they would run off. This is the expected entity ratio
of Effland and Collins (2021), as a constraint.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms.shares.multipliers import (
    Bounds,
    DualPoint,
    NewtonMemory,
    covariance,
    next_multipliers,
)
from latentsp.core.arrays import full, resize
from latentsp.core.axes import HostOrDevice, PerNode, PerState, Scalar
from latentsp.core.numerics import epsilon
from latentsp.core.pytree import select
from latentsp.data.batches import Dataset
from latentsp.model.shares import Shares

# What one evaluation hands to the next: ν, and then the factor by which the true curvature in ν
# exceeded that of independent variables. The factor is 0 until it has been measured.
Multipliers = Annotated[Array, "states+1"]

# Each of Newton's steps solves every clamped problem, so this bounds the cost of an evaluation.
MAX_NEWTON_STEPS = 50
# How far a share s may miss its bound before the last of Newton's steps, as a fraction of
# s (1 − s). That step is not checked, and from a cold start it has no measured curvature to use.
COLD_START_TOLERANCE = 1e-3
WARM_START_TOLERANCE = 2e-2  # looser, since the measured curvature makes the last step accurate
ROUNDING_SLACK = 30  # machine epsilons, so that a bound of 0 or 1 has some tolerance too


class ClampedSums(NamedTuple):
    """Sums over the clamped problems of examples, from which Newton's step in ν is made."""

    value: Scalar
    total_size: Scalar  # of all the variables
    state_sizes: Array  # (states,) the size that is expected in each state
    covariance: Array  # (states, states) of the sizes in the states, if variables were independent

    @classmethod
    def of(cls, value: Scalar, beliefs: PerState, sizes: PerNode, states: int) -> Self:
        """The sums for one example, from its clamped problem's value and beliefs."""
        beliefs = resize(beliefs.astype(float), (len(beliefs), states))
        expected = (sizes[:, None] * beliefs).sum(0)
        return cls(value.astype(float), sizes.sum(), expected, covariance(sizes, beliefs))


class _DataSetNewtonState(NamedTuple):
    """The carry of the loop over Newton's steps."""

    steps: Scalar
    trial: Array  # the ν to try next
    best: DualPoint  # the best ν so far, with its value, shares and curvature
    memory: NewtonMemory  # the trust radius, and the curvature that recent steps have shown
    is_met: Scalar  # the best ν meets the bounds


def zero_multipliers(data: Dataset) -> HostOrDevice | None:
    """`Multipliers` for a cold start; None for a data set without bounds."""
    return None if data.shares is None else full(len(data.shares.at_least) + 1, 0)


def _bounds(shares: Shares) -> Bounds:
    """The sums are divided by the total size, so the data set counts as one variable of size 1."""
    return Bounds(shares.at_least, shares.at_most, jnp.ones_like(shares.at_least[:1]))


def multiplier_scores(shares: Shares, multipliers: Multipliers) -> Array:
    """(states,) what is added to a variable's clamped scores, for each unit of its size.

    This is ν less the constant Σ_k ν_k bound_k, so that the clamped values sum to the dual.
    `least_gain` is that constant: it takes the lower bound where ν_k > 0, and else the upper.
    """
    return multipliers[:-1] - _bounds(shares).least_gain(multipliers[:-1])


def solve_multipliers(
    shares: Shares,
    solve_clamped: Callable[[Array], ClampedSums],
    start: Multipliers,
    temperature: Scalar,
) -> tuple[Multipliers, Scalar]:
    """Minimise the dual by Newton's method. Returns the multipliers, and whether it converged.

    `solve_clamped(scores)` solves all the clamped problems, given the `multiplier_scores`.
    """
    bounds, curvature_factor = _bounds(shares), jnp.maximum(start[-1], 1)
    tolerance = jnp.where(start[-1] > 0, WARM_START_TOLERANCE, COLD_START_TOLERANCE)

    def newton_step(last: _DataSetNewtonState) -> _DataSetNewtonState:
        sums = solve_clamped(multiplier_scores(shares, jnp.append(last.trial, curvature_factor)))
        means = (x / sums.total_size for x in (sums.value, sums.state_sizes, sums.covariance))
        new = DualPoint(last.trial, *means)
        is_first = last.steps == 0  # there is no earlier point to compare with yet
        is_better = is_first | new.improves_on(last.best, bounds, temperature)
        memory = last.memory.after(last.best, new, temperature, is_better)  # learn from the step
        best, memory = select(is_better, new, last.best), select(is_first, last.memory, memory)
        targets = bounds.targets(best.nu, best.shares)  # the shares at which ν would be optimal
        allowed = tolerance * targets * (1 - targets) + ROUNDING_SLACK * epsilon(start)
        # NaN counts as met, which ends the loop. The evaluation then reports the NaN's cause.
        is_met = ~(abs(best.shares - targets) > allowed).any()
        # Newton's step from the best ν. The last argument marks the states that occur at all.
        trial = next_multipliers(bounds, best, memory, temperature, best.shares > 0)
        trial = jnp.where(jnp.isfinite(trial).all(), trial, best.nu)
        return _DataSetNewtonState(last.steps + 1, trial, best, memory, is_met)

    # A positive ν enforces a lower bound and a negative one an upper bound. A resumed run may have
    # other bounds, so a multiplier whose bound is absent starts from 0.
    has_bound = jnp.where(start[:-1] > 0, bounds.at_least > 0, bounds.at_most < 1)
    nu = jnp.where(has_bound, start[:-1], 0)
    placeholder = DualPoint(nu, curvature_factor, nu, jnp.diag(nu))  # only its shapes matter
    memory = NewtonMemory.fresh(curvature_factor, nu)
    first = _DataSetNewtonState(jnp.int32(0), nu, placeholder, memory, jnp.array(False))
    last = lax.while_loop(lambda x: ~x.is_met & (x.steps < MAX_NEWTON_STEPS), newton_step, first)
    return jnp.append(last.trial, last.memory.curvature_scale), last.is_met
