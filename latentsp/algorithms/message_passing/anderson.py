"""Anderson acceleration of the messages' fixed point.

A *mismatch* is a factor's marginal less a node's belief. Near the fixed point the mismatches are
about linear in the messages. So the last few *moves* of the messages, and the *changes* that they
made to the mismatches, tell which combination of those moves removes the mismatches.

This is the method's type I (Fang and Saad, 2009), which makes the remaining mismatches orthogonal
to the moves. Where the mismatches are the gradient of a convex dual, that is Newton's step within
the moves' span. Type II, which minimises their norm, stalls where the dual is nearly flat.

The last axis of every array holds the *lanes*, which are examples and never mix.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.core import loops
from latentsp.core.axes import PerLane, Scalar
from latentsp.core.numerics import over_first, summed

DOT_PARTS = 16  # the parts into which `_dots` cuts a vector; few enough to be added without a loop


class History(NamedTuple):
    """A ring buffer of the last few moves. Each is from one check of convergence to the next."""

    moves: Array  # (depth, ..., lanes) of the messages
    changes: Array  # (depth, ..., lanes) that each move made to the mismatches
    mismatches: Array  # (..., lanes) the newest, from which the next change is measured
    # (depth, depth + 1, lanes) the dot product of each move with each change, and in the last
    # column with the newest mismatches. This is the augmented matrix of the equations to solve.
    products: Array
    is_valid: Array  # (depth, lanes) the places in the ring that hold a usable move
    is_started: PerLane  # `mismatches` has been set
    added: Scalar  # the number of moves so far, including those that were overwritten


def _gauss_jordan(system: Array) -> Array:
    """Solve (n, n + 1, lanes) augmented equations, with the diagonal entries as the pivots."""
    rows = np.arange(len(system), dtype=np.int32)[:, None, None]

    def eliminate(k: Scalar, system: Array) -> Array:
        column = lax.dynamic_slice_in_dim(system, k, 1, 1, allow_negative_indices=False)
        row = lax.dynamic_slice_in_dim(system, k, 1, allow_negative_indices=False)
        pivot = lax.dynamic_slice_in_dim(column, k, 1, allow_negative_indices=False)
        return jnp.where(rows == k, row / pivot, system - column * (row / pivot))

    return loops.fori_loop(np.int32(0), np.int32(len(system)), eliminate, system)[:, -1]


def _dots(rows: Array, vector: Array) -> Array:
    """The (depth, lanes) dot products of (depth, ..., lanes) rows with one vector a lane.

    On a CPU, XLA adds up a long dot product one term at a time, or writes all the terms out first.
    Cutting the vectors into a few parts, and adding those elementwise, takes one vectorised pass.
    """
    length = len(vector) // DOT_PARTS
    end, axes = DOT_PARTS * length, range(1, vector.ndim)
    terms, left_over = rows[:, :end] * vector[None, :end], rows[:, end:] * vector[None, end:]
    parts = terms.reshape(len(rows), DOT_PARTS, length, *vector.shape[1:])
    return summed(parts)[:, 0].sum(axes) + left_over.sum(axes)


@dataclass(frozen=True)
class Anderson:
    """Extrapolate from the last few iterates.

    Attributes:
        depth: how many moves to keep. Each takes two copies of the messages. 0 turns it off.
        ridge: added to the diagonal of the equations, relative to it. It bounds the extrapolation
            when the moves are nearly parallel, or are mostly rounding.
        max_entries: the most numbers in one example's history. A larger model gets a smaller depth.
        warm_up: the sweeps before any move is recorded. Weakly coupled models need no more.
        lookahead: recording also waits while plain sweeps, at their present rate, would converge
            within this many more. Gathering `min_moves` takes about as long. 0 never waits.
        min_moves: the fewest moves to extrapolate from. With one, a failure that empties the
            history can be followed by the same failure again and again.
        max_growth: where the dual is not convex, an extrapolation has failed if it multiplied the
            norm of the mismatches by more than this, and did not lower the value. It is then
            undone; inf never undoes it.
    """

    depth: int = 5
    ridge: float = 0.03
    max_entries: int = 2**26
    warm_up: int = 20
    lookahead: int = 10
    min_moves: int = 3
    max_growth: float = 1.5

    def is_needed(
        self, sweeps: Scalar, residual: PerLane, rate: PerLane, tolerance: PerLane
    ) -> PerLane:
        """Whether plain sweeps are too slow, if each multiplies the residual by `rate`."""
        converges_soon = residual * rate**self.lookahead <= tolerance
        return (sweeps >= self.warm_up) & ~converges_soon

    def init(self, like: Array) -> History | None:
        """An empty history for (..., lanes) vectors, or None if not even one move fits.

        Each move comes with its change, so it takes the room of two vectors.
        """
        entries, lanes = math.prod(like.shape[:-1]), like.shape[-1]
        if not (depth := min(self.depth, self.max_entries // (2 * entries))):
            return None
        rows = jnp.zeros((depth, *like.shape), like.dtype)
        products = jnp.zeros((depth, depth + 1, lanes), like.dtype)
        none_valid = products[:, 0] > 0
        return History(rows, rows, rows[0], products, none_valid, none_valid[0], jnp.int32(0))

    def update(
        self,
        history: History,
        move: Array,
        mismatches: Array,
        is_started: PerLane,
        restarts: PerLane,
    ) -> History:
        """Add the newest move of the messages, which led to these `mismatches`.

        A lane records nothing until `is_started` is set, and then at first only the mismatches. The
        lanes in which `restarts` is set forget this move and all earlier ones.
        """
        depth = len(history.moves)
        place, change = history.added % depth, mismatches - history.mismatches
        moves, changes = (
            lax.dynamic_update_index_in_dim(ring, x, place, 0, allow_negative_indices=False)
            for ring, x in ((history.moves, move), (history.changes, change))
        )
        is_new = (np.arange(depth, dtype=np.int32) == place)[:, None]
        right_side = _dots(moves, mismatches)
        # The change is the new mismatches less the old, so an older move's product with it is the
        # difference of two known products. That saves one pass over the history.
        new_column = right_side - history.products[:, -1]
        matrix = jnp.where(is_new[None], new_column[:, None], history.products[:, :-1])
        matrix = jnp.where(is_new[:, None], _dots(changes, move)[None], matrix)  # the new row
        products = jnp.concatenate([matrix, right_side[:, None]], 1)
        is_valid = (history.is_valid | is_new) & (history.is_started & ~restarts)[None]
        return History(
            moves, changes, mismatches, products, is_valid, is_started, history.added + 1
        )

    def extrapolation(self, history: History) -> tuple[Array, PerLane]:
        """What to add to the newest messages, and the lanes in which that is not zero."""
        products, is_valid = history.products, history.is_valid
        is_diagonal = np.eye(len(products), len(products) + 1)[..., None] > 0
        in_use = is_valid[:, None] & jnp.append(is_valid, jnp.ones_like(is_valid[:1]), 0)[None]
        system = jnp.where(is_diagonal, products + self.ridge * abs(products), products)
        # An unused place gets the identity's row and column, and so a weight of 0.
        weights = _gauss_jordan(jnp.where(in_use, system, is_diagonal.astype(system.dtype)))
        # Accept only a step that goes against the mismatches, as a descent step does. One that goes
        # along them would lead to a fixed point that repels the sweeps.
        descent = summed(weights * jnp.where(is_valid, products[:, -1], 0), 0)[0]
        has_enough = is_valid.sum(0) >= min(self.min_moves, len(is_valid))
        helps = has_enough & (descent > 0) & (descent < jnp.inf)
        weights = jnp.where(helps[None], -weights, 0)
        weights = lax.expand_dims(weights, range(1, history.moves.ndim - 1))
        return over_first(lax.add, weights * history.moves), helps
