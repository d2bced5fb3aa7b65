"""The default stepper: L-BFGS that accepts only steps which lower the objective.

Optax's L-BFGS keeps pairs of negative curvature, takes the last step of a failed line search, and
has no orthant-wise form, so this one is written out. When no step helps, it takes a *null step*:
the weights stay, and the messages get more sweeps. At temperature 0 the objective has kinks, so it
minimises a sequence of smoothed ones, and evaluates the true one only to report it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from latentsp.core.arrays import full
from latentsp.core.pytree import pytree, select
from latentsp.core.status import Status, flag
from latentsp.learning.objective import Evaluation
from latentsp.learning.penalty import Penalty
from latentsp.learning.steppers import Request, Verdict, failure

WINDOW = 10  # steps over which progress is judged
MAX_TRIES, MAX_TRIES_UNSETTLED = 20, 4  # in one line search
MAX_NULL_STEPS, MAX_NULL_STEPS_UNSETTLED = 2, 10  # in a row
COOLING, COLDEST = 0.2, 1e-3  # of the smoothing at temperature 0, which starts at 1
# Curvature pairs: many save evaluations, until reading them costs more than an evaluation does.
SHORTEST_HISTORY, LONGEST_HISTORY, HISTORY_ENTRIES = 5, 100, 12_000_000
# What an evaluation is for: the starting point, a trial along the line, a null step, or the true
# value, at temperature 0, of a step or of the starting point.
START, TRIAL, NULL, REPORT, REPORT_START = range(5)


class Counters(NamedTuple):
    recent: Array  # (WINDOW + 1,) values, newest first
    scale: Array  # of the identity that the curvature pairs correct; 0 before the first
    null_steps: Array
    smoothing: Array
    is_spent: Array  # nothing more can be gained at this smoothing


class Memory(NamedTuple):
    moves: Array  # (history, P)
    gradient_changes: Array
    weights: Array  # (history,) 1 / (move · gradient change); 0 for no pair
    added: Array  # pairs so far
    counters: Counters


class Search(NamedTuple):
    params: Any
    memory: Memory
    gradient: Array  # (P,) of the smooth part
    direction: Array
    rate: Array
    tries: Array
    phase: Array
    is_settled: Array  # the messages at `params` have converged


def _flat(tree: Any) -> Array:
    return ravel_pytree(tree)[0].astype(float)


def _unflat(vector: Array, like: Any) -> Any:
    flat, unravel = ravel_pytree(like)
    return unravel(vector.astype(flat.dtype))


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, precision="highest")


def _precondition(memory: Memory, gradient: Array) -> Array:
    """The two-loop recursion, over the pairs stored so far."""
    history = len(memory.weights)
    count = jnp.minimum(memory.added, history)

    def pair(age: Array) -> tuple[Array, ...]:
        slot = (memory.added - 1 - age) % history
        rows = memory.moves, memory.gradient_changes, memory.weights
        return tuple(
            lax.dynamic_index_in_dim(x, slot, 0, False, allow_negative_indices=False) for x in rows
        )

    def backward(age: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (q, alphas), (move, change, weight) = carry, pair(age)
        alpha = weight * _dot(move, q)
        return q - alpha * change, alphas.at[age].set(alpha)

    def forward(turn: Array, r: Array) -> Array:
        move, change, weight = pair(age := count - 1 - turn)
        return r + (alphas[age] - weight * _dot(change, r)) * move

    q, alphas = lax.fori_loop(0, count, backward, (gradient, jnp.zeros_like(memory.weights)))
    size, scale = jnp.sqrt(_dot(gradient, gradient)), memory.counters.scale
    scale = jnp.where(scale > 0, scale, 1 / jnp.maximum(size, 1e-20))
    return lax.fori_loop(0, count, forward, q * scale)


def _add_pair(memory: Memory, wanted: Array, move: Array, change: Array) -> Memory:
    """Store a pair if its curvature is positive; otherwise only lengthen the next step."""
    curvature, size = _dot(move, change), _dot(change, change)
    least = jnp.maximum(1e-6 * jnp.sqrt(size) * jnp.sqrt(_dot(move, move)), 1e-30)
    stored = wanted & (curvature > least)
    slot = memory.added % len(memory.weights)

    def put(rows: Array, row: Array) -> Array:
        return rows.at[slot].set(jnp.where(stored, row, rows[slot]))

    scale = jnp.where(stored, curvature / size, memory.counters.scale * jnp.where(wanted, 2, 1))
    pairs = (
        put(memory.moves, move),
        put(memory.gradient_changes, change),
        put(memory.weights, 1 / curvature),
    )
    return Memory(
        *pairs, memory.added + stored.astype(jnp.int32), memory.counters._replace(scale=scale)
    )


def _new_counters(smoothing: Array) -> Counters:
    recent = full(WINDOW + 1, np.inf)
    return Counters(recent, full((), 0), full((), 0, np.int32), smoothing, full((), False, bool))


@pytree
class Lbfgs:
    penalty: Penalty
    temperature: Array
    tolerance: Array

    def new_memory(self, params: Any) -> Memory:
        size = sum(np.size(leaf) for leaf in jax.tree.leaves(params))
        history = min(max(HISTORY_ENTRIES // max(size, 1), SHORTEST_HISTORY), LONGEST_HISTORY)
        moves, changes = full((2, history, size), 0)
        return Memory(
            moves, changes, full(history, 0), full((), 0, np.int32), _new_counters(full((), 1))
        )

    def begin(self, params: Any, memory: Memory) -> Search:
        zeros = full(memory.moves.shape[1], 0)
        tries, phase = full((), 0, np.int32), full((), START, np.int32)
        return Search(params, memory, zeros, zeros, full((), 1), tries, phase, full((), True, bool))

    def _steepest(self, params: Any, gradient: Array) -> Array:
        if self.penalty.norm != 1:
            return gradient
        return _flat(self.penalty.steepest(params, _unflat(gradient, params)))

    def _direction(self, params: Any, memory: Memory, gradient: Array) -> Array:
        steepest = self._steepest(params, gradient)
        direction = -_precondition(memory, steepest)
        if self.penalty.norm != 1:
            return direction
        # A weight at zero may only leave it downhill.
        return jnp.where((_flat(params) == 0) & (direction * steepest >= 0), 0, direction)

    def _can_cool(self, counters: Counters) -> Array:
        return (self.temperature == 0) & (counters.smoothing * COOLING > COLDEST)

    def ask(self, search: Search, value_fn: Callable | None) -> Request:
        params = search.params
        moved = jax.tree.map(jnp.add, params, _unflat(search.rate * search.direction, params))
        steepest = _unflat(self._steepest(params, search.gradient), params)
        moved = self.penalty.project(params, steepest, moved)
        counters = search.memory.counters
        cools = (search.phase == NULL) & counters.is_spent
        smoothing = counters.smoothing * jnp.where(cools, COOLING, 1)
        temperature = jnp.where(
            (self.temperature > 0) | (search.phase >= REPORT), self.temperature, smoothing
        )
        is_next_step = (search.phase != START) & (search.phase != REPORT_START)
        point = select(search.phase == TRIAL, moved, params)
        return Request(point, temperature, is_next_step, smoothing)

    def _judge(self, counters: Counters, phase: Array, value: Array, is_settled: Array) -> Counters:
        """Record an accepted value, and decide whether progress has ended."""
        older = jnp.where(phase == START, counters.recent[1:], counters.recent[:-1])
        recent = jnp.append(value, older)
        null_steps = jnp.where(
            phase == TRIAL, 0, counters.null_steps + (phase == NULL).astype(jnp.int32)
        )
        tolerance = self.tolerance * jnp.where(self._can_cool(counters), 100, 1)
        is_flat = recent.max() - recent.min() <= tolerance * abs(value)
        is_stuck = null_steps >= jnp.where(is_settled, MAX_NULL_STEPS, MAX_NULL_STEPS_UNSETTLED)
        return counters._replace(recent=recent, null_steps=null_steps, is_spent=is_flat | is_stuck)

    def tell(
        self, search: Search, request: Request, evaluation: Evaluation
    ) -> tuple[Search, Verdict]:
        phase, old = search.phase, search.memory.counters
        value = evaluation.value + self.penalty.value(request.params)
        gradient = _flat(self.penalty.add_smooth_gradient(request.params, evaluation.gradient))
        problem = failure(value, _dot(gradient, gradient), evaluation.status)
        move = search.rate * search.direction
        if self.penalty.norm == 1:  # the step may have stopped at zeros
            move = _flat(request.params) - _flat(search.params)
        slope = _dot(self._steepest(search.params, search.gradient), move)
        gain = old.recent[0] - value
        descends = (gain > 0) & (gain >= -1e-4 * slope)
        accepted = (problem == Status.OK.value) & jnp.where(
            phase == TRIAL, descends, phase < REPORT
        )
        failed = (problem != Status.OK.value) & (phase != TRIAL)
        is_settled = jnp.where(accepted, evaluation.status == Status.OK, search.is_settled)

        # A new smoothing is a new objective, and so is a resumed one whose value has changed.
        has_changed = (phase == START) & ~(abs(gain) <= 1e-4 * abs(value))
        is_new = (request.scratch != old.smoothing) | has_changed
        forgets = is_new | ((phase == NULL) & (search.is_settled | (old.null_steps > 0)))
        memory = _add_pair(
            search.memory, accepted & (phase == TRIAL), move, gradient - search.gradient
        )
        counters = memory.counters._replace(scale=jnp.where(forgets, 0, memory.counters.scale))
        counters = select(is_new, _new_counters(request.scratch), counters)
        judged = self._judge(counters, jnp.where(is_new, START, phase), value, is_settled)
        counters = select(accepted, judged, counters)
        memory = memory._replace(weights=jnp.where(forgets, 0, memory.weights), counters=counters)

        params, gradient = select(
            accepted, (request.params, gradient), (search.params, search.gradient)
        )

        rejected = (phase == TRIAL) & ~accepted
        # Towards the minimum of a parabola, by a power of two. Its products are exact, so every
        # copy that XLA makes of the trial point agrees, and a resumed run repeats it to the bit.
        ideal = slope / (2 * (gain + slope))
        shrink = jnp.where(ideal > 0.35, 0.5, jnp.where(ideal > 0.18, 0.25, 0.125))
        below_rounding = ~(-slope > jnp.finfo(value.dtype).eps * abs(old.recent[0]))
        tries = jnp.where(rejected, search.tries + 1, 0)
        gives_up = below_rounding | (tries >= jnp.where(is_settled, MAX_TRIES, MAX_TRIES_UNSETTLED))
        must_report = accepted & (self.temperature == 0)
        next_phase = jnp.where((rejected & gives_up) | counters.is_spent, NULL, TRIAL)
        search = Search(
            params,
            memory,
            gradient,
            self._direction(params, memory, gradient),
            jnp.where(rejected, search.rate * shrink, 1),
            tries.astype(jnp.int32),
            jnp.where(
                must_report, jnp.where(phase == START, REPORT_START, REPORT), next_phase
            ).astype(jnp.int32),
            is_settled,
        )
        has_value = jnp.where(
            failed, ~request.is_next_step, (accepted & ~must_report) | (phase >= REPORT)
        )
        is_done = has_value & counters.is_spent & ~self._can_cool(counters)
        stalled = flag(counters.null_steps >= MAX_NULL_STEPS_UNSETTLED, Status.STALLED)
        status = jnp.where(
            failed, problem, jnp.where(is_done, stalled, jnp.int32(Status.NOT_CONVERGED))
        )
        return search, Verdict(accepted, has_value, value, is_done | failed, status)
