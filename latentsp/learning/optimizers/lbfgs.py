"""The default optimizer: `optax.scale_by_lbfgs`, preconditioned, and kept to positive curvature.

L-BFGS learns the curvature from *pairs*: a move of the weights, and the change in the gradient that
it caused. The weights are rescaled twice. A `Preconditioner` evens out the curvature roughly,
before the first step. Each pair then refines the *unit* of every preconditioned weight, by how far
the weight has moved against how much its gradient has changed. The squares of the units are the
diagonal inverse Hessian from which L-BFGS's two-loop recursion starts.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from latentsp.core.arrays import full
from latentsp.core.pytree import select
from latentsp.learning.optimizers.preconditioner import (
    Preconditioner,
    flat,
    identity_preconditioner,
    unflat,
)
from latentsp.learning.optimizers.regulariser import PinnedMask

KIND = "latentsp's L-BFGS"  # the name of this optimizer in a saved state
# A long history of pairs saves evaluations, until reading it costs more than an evaluation does.
# Larger models have dearer evaluations too, so its length falls only as the root of their size.
SHORTEST_HISTORY = 5
LONGEST_HISTORY = 100
FEW_WEIGHTS = 6400  # a model with up to this many weights gets the longest history
HISTORY_ENTRIES = 6_000_000  # bounds pairs × weights, and so the memory


class Pairs(NamedTuple):
    """Optax's ring buffer of pairs, in the refined units. Saved states hold the fields by name."""

    turn: Array  # one more than the number of pairs so far, which is optax's `count`
    moves: Array  # (history, weights)
    changes: Array  # (history, weights) of the gradient
    weights: Array  # (history,) 1 / (move · change); 0 for no pair

    def rescaled(self, ratio: Array) -> "Pairs":
        """The same pairs, after each weight's unit has been multiplied by its `ratio`."""
        return self._replace(moves=self.moves / ratio[None], changes=self.changes * ratio[None])


class LbfgsState(NamedTuple):
    """Saved states hold these fields by name."""

    metric: Preconditioner  # its `transform` methods map moves and gradients to its coordinates
    pairs: Pairs
    units: Array  # (weights,) the scale of each preconditioned weight; 0 until the first step
    squares: Array  # (2, weights) running sums of squared preconditioned moves and gradient changes
    params: Array  # (weights,) at the last update
    gradient: Array  # (weights,) at the last update, without the L1 term


def init(params: optax.Params) -> LbfgsState:
    """A state with no pairs. The caller replaces its identity preconditioner by a measured one."""
    size = optax.tree.size(params)
    within_time = LONGEST_HISTORY * (FEW_WEIGHTS / max(size, 1)) ** 0.5
    within_memory = HISTORY_ENTRIES / max(size, 1)
    history = max(round(min(within_time, within_memory, LONGEST_HISTORY)), SHORTEST_HISTORY)
    rows, zeros = full((history, size), 0), full(size, 0)
    pairs = Pairs(full((), 1, np.int32), rows, rows, full(history, 0))
    return LbfgsState(
        identity_preconditioner(params),
        pairs,
        zeros,
        squares=full((2, size), 0),
        params=zeros,
        gradient=zeros,
    )


def _two_loops(pairs: Pairs, move: Array, change: Array, gradient: Array) -> tuple[Array, Pairs]:
    """Store the pair (move, change), and multiply the gradient by L-BFGS's inverse Hessian."""
    # Optax forms the pair by subtracting the weights and the gradient in its state from those that
    # it is given, so the state is made up to give this pair.
    state = optax.ScaleByLBFGSState(
        pairs.turn, 0 * move, gradient - change, pairs.moves, pairs.changes, pairs.weights
    )
    optimizer = optax.scale_by_lbfgs(len(pairs.weights), scale_init_precond=False)
    direction, new = optimizer.update(gradient, state, move)
    buffers = new.diff_params_memory, new.diff_updates_memory, new.weights_memory
    return direction, Pairs(pairs.turn, *buffers)


@dataclass(frozen=True)
class DiagonalScaling:
    """Gives each weight a unit, by how far it has moved against how its gradient has changed.

    The defaults were tuned for the fewest steps on OCR, CoNLL and the letters image.

    Attributes:
        exponent: the units are this power of the weights' estimated inverse curvatures. 1/2 would
            make each of those 1, and 1/4 goes halfway. With 0 all weights have the same unit, as in
            ordinary L-BFGS.
        decay: multiplies the running sums of squares at each pair, so that units follow the run.
        pooling: the fraction of the sums' mean that is added to each, so that none is 0.
    """

    exponent: float = 0.25
    decay: float = 0.9
    pooling: float = 0.01

    def units(self, squares: Array, move: Array, change: Array) -> tuple[Array, Array]:
        """The weights' units after a new pair, and the new running sums of squares."""
        curvature = optax.tree.vdot(move, change)
        squares = self.decay * squares + jnp.square(jnp.stack([move, change])) / curvature
        moves, changes = squares + self.pooling * squares.mean(1, keepdims=True)
        inverse_curvatures = jnp.sqrt(moves) / jnp.sqrt(changes)
        units = inverse_curvatures**self.exponent
        # The units' common factor lies between the short and the long step size of Barzilai and
        # Borwein, and nearer the short one if there are too many weights for the pairs to span.
        short = curvature / jnp.square(change * units).sum()
        long = jnp.square(move / units).sum() / curvature
        towards_long = 0.5 if len(move) <= LONGEST_HISTORY else 0.25
        return units * jnp.sqrt(short * (long / short) ** towards_long), squares


def _update(
    scaling: DiagonalScaling,
    steepest: optax.Updates,
    state: LbfgsState,
    params: optax.Params,
    *,
    value: Array,
    grad: optax.Updates,
    is_comparable: Array,
    inverse_curvature_scale: Array,
    max_growth: Array,
    is_pinned: PinnedMask = None,
) -> tuple[optax.Updates, LbfgsState]:
    """Learn from the move since the last update, and propose the next step.

    Args:
        steepest: the gradient to descend, which is `grad` plus the slope of any L1 term.
        value, grad: the objective at `params`, and the gradient of its smooth part.
        is_comparable: whether the last update saw the same objective, so that the two make a pair.
        inverse_curvature_scale: multiplies the squared units; 0 discards them and all the pairs.
        max_growth: the step is at most this many times as long as the last move.
        is_pinned: the weights that an L1 term holds at zero.
    """
    preconditioner, weights, gradient = state.metric, flat(params), flat(grad)
    drop_pinned = preconditioner.projection(is_pinned)  # keeps the pinned weights from moving

    # The new pair, preconditioned. It is used only if its curvature is clearly positive: the cosine
    # of the move and the change exceeds 1e-6, and their product is large enough to divide by.
    move = preconditioner.transform_move(weights - state.params)
    change = drop_pinned(preconditioner.transform_gradient(gradient - state.gradient))
    distance, change_norm = optax.tree.norm(move), optax.tree.norm(change)
    has_moved = is_comparable & (distance > 0)
    least_curvature = jnp.maximum(1e-6 * distance * change_norm, 1e-30)
    is_curved = has_moved & (optax.tree.vdot(move, change) > least_curvature)

    # With no units to keep, start from a cautious step size. A value far above `size`, which is
    # about the objective at zero weights, means huge weights. Their scores behave as if the
    # temperature were higher, so the step grows with the value.
    first_step_size = preconditioner.safe_step_size * jnp.maximum(
        1, abs(value) / (10 * preconditioner.size)
    )
    keeps_curvature = state.units[0] * inverse_curvature_scale > 0
    kept_units = state.units * jnp.sqrt(inverse_curvature_scale)
    old_units = jnp.where(keeps_curvature, kept_units, jnp.sqrt(first_step_size))
    # If the objective was straight or concave along the move, the next step is twice as long.
    longer_units = old_units * jnp.where(has_moved, 2**0.5, 1)
    refined = scaling.units(state.squares, move, change)
    units, squares = select(is_curved, refined, (longer_units, state.squares))

    # The two-loop recursion works in the new units. A pair that is not used is stored as zeros, and
    # the ring buffer does not advance, so the next pair overwrites it.
    pairs = state.pairs.rescaled(units / old_units)
    pairs = pairs._replace(weights=jnp.where(keeps_curvature, pairs.weights, 0))
    move, change = (jnp.where(is_curved, x, 0) for x in (move / units, change * units))
    slope = units * drop_pinned(preconditioner.transform_gradient(flat(steepest)))
    direction, pairs = _two_loops(pairs, move, change, slope)
    pairs = pairs._replace(turn=pairs.turn + is_curved.astype(jnp.int32))

    step = drop_pinned(units * direction)
    step *= jnp.minimum(1, jnp.where(has_moved, max_growth * distance / optax.tree.norm(step), 1))
    updates = unflat(-preconditioner.untransform_move(step), params)
    return updates, LbfgsState(preconditioner, pairs, units, squares, weights, gradient)


def lbfgs(scaling: DiagonalScaling) -> optax.GradientTransformationExtraArgs:
    """The optimizer. It is preconditioned by the `metric` in its state, at first the identity."""
    return optax.GradientTransformationExtraArgs(init, functools.partial(_update, scaling))  # type: ignore[arg-type]


LBFGS = lbfgs(DiagonalScaling())
