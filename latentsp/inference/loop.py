"""Sweep to a fixed point, in blocks.

After each block the loop measures the value and the residual, and adjusts three things:

- *Momentum* extrapolates along the last block's change, and restarts when that stops helping.
- *Damping* shortens the updates when counting numbers are negative and convergence is not quick.
- *Annealing* raises the temperature and halves it back, when a low one makes progress stall.

With positive counting numbers, a block that raises the dual is undone, so the value never rises.
Otherwise a block in which momentum made the messages run away is undone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.graphs.graph import Graph
from latentsp.inference import updates
from latentsp.inference.batching import any_in_batch, lane_sum, num_lanes, over_lanes
from latentsp.inference.counting import Counting
from latentsp.inference.plan import Plan, make_plan
from latentsp.inference.scores import Scores
from latentsp.inference.semirings import finite
from latentsp.inference.solver import Solver
from latentsp.inference.updates import Lambdas, Measurement
from latentsp.pytree import select

# Sweeps in a block. Measuring costs about two, so blocks lengthen after the first few, and more
# when no tolerance can stop the run early. They are odd, so that an oscillation of period two
# shows.
SHORTEST_BLOCK, LONGEST_BLOCK, FIXED_BUDGET_BLOCK = 5, 9, 25
MAX_MOMENTUM_ENTRIES = 2**25  # of one example's messages; momentum holds two more copies of them
HOT = 0.1  # where annealing starts, as a share of the mean span of a table


class Problem(NamedTuple):
    scores: Scores
    counting: Counting
    temperature: Array
    solver: Solver
    start: Lambdas
    is_cold: Array  # the start is all zeros, so annealing has nothing to spoil


class FixedPoint(NamedTuple):
    lam: Lambdas
    beliefs: dict[str, Array]
    temperature: Array  # at which the beliefs were read; above the target while annealing
    value: Array
    converged: Array
    sweeps: Array


class _State(NamedTuple):
    point: FixedPoint
    change: Lambdas  # over the last block
    last_value: Array  # at the temperature of that block
    residual: Array
    speed: Array  # the least movement in a sweep since momentum restarted
    next_temperature: Array
    streak: Array  # blocks since momentum last restarted
    relaxation: Array
    may_anneal: Array


def _anneal(
    plan: Plan, tolerance: Array, state: _State, now: Measurement, clock: Array
) -> tuple[Array, Array, Array]:
    """The next block's temperature, whether annealing may yet start, and whether to stop."""
    target, temperature = plan.temperature, state.next_temperature
    hot, eps = HOT * plan.scale, jnp.finfo(target.dtype).eps
    settled = now.residual <= jnp.sqrt(tolerance)
    progress = state.last_value - now.value
    stalled = progress <= tolerance * jnp.maximum(plan.scale, abs(now.value - plan.offset) / 10)
    slow = jnp.where(target > 0, ~settled & (clock >= 3 * SHORTEST_BLOCK), stalled)
    begin = state.may_anneal & slow & (target < hot / 4) & (tolerance > 0)
    # Temperature 0 is approached no closer than beliefs can be resolved.
    coldest = jnp.where(target > 0, target, plan.scale * jnp.maximum(tolerance, jnp.sqrt(eps)))
    coldest = jnp.minimum(coldest, temperature)
    cooler = jnp.where(settled, jnp.maximum(temperature / 2, coldest), temperature)
    done = jnp.where(
        temperature == target,
        (now.residual <= tolerance) & (tolerance > 0),
        (target == 0) & (temperature == coldest) & settled,
    )
    return jnp.where(begin, hot, cooler), state.may_anneal & ~begin, done


def _widest(graph: Graph) -> int:
    """The most variables of one factor that are updated together; at least 2."""
    return max([2, *(group.arity for group in graph.groups.values() if group.is_wide)])


def _relax(
    graph: Graph,
    plan: Plan,
    state: _State,
    now: Measurement,
    clock: Array,
    rose: Array,
    unstable: Array,
) -> Array:
    """The share of each update to take in the next block."""
    is_slow = ~plan.is_convex & (clock >= 3 * SHORTEST_BLOCK)
    share = jnp.minimum(state.relaxation * jnp.where(unstable, 0.97, 1), jnp.where(is_slow, 0.8, 1))
    widest = _widest(graph)
    if widest > 2:  # a wide factor's updates overlap, so they may need to be far shorter
        no_better = rose | (~plan.is_convex & (now.residual >= state.residual))
        share = jnp.where(no_better & (state.streak == 0), share / 2, share)
    return jnp.maximum(share, 1 / widest)


def _block(
    graph: Graph, plan: Plan, solver: Solver, clock: Array, state: _State
) -> tuple[Array, _State]:
    old, temperature = state.point, state.next_temperature
    remaining = solver.max_sweeps - clock
    length = jnp.clip(clock // 4 | 1, SHORTEST_BLOCK, LONGEST_BLOCK)
    length = jnp.where(solver.tolerance > 0, length, FIXED_BUDGET_BLOCK)
    length = jnp.where(remaining > 0, jnp.minimum(remaining, length), length).min()

    momentum = state.streak / (state.streak + 3)
    start = old.lam | {layer: old.lam[layer] + momentum * x for layer, x in state.change.items()}
    arithmetic = updates.choose_arithmetic(graph, plan, temperature)
    lam = lax.fori_loop(
        0, length, lambda _, x: updates.sweep(graph, plan, x, arithmetic, state.relaxation), start
    )
    lam = updates.normalise(lam)
    now = updates.measure(graph, plan, lam, arithmetic)
    change = {
        layer: jnp.where(lam[layer] > -jnp.inf, finite(lam[layer]) - finite(old.lam[layer]), 0)
        for layer in state.change
    }

    # What the sweeps moved, without the momentum.
    own = jax.tree.map(lambda new, old: new - momentum * old, change, state.change)
    speed = jnp.sqrt(sum(lane_sum(x * x) for x in own.values())) / length.astype(momentum.dtype)
    overshot = sum(lane_sum(own[layer] * change[layer]) for layer in own) < 0

    # Without a convex dual to watch, trouble shows as messages that move ever faster.
    comparable = (temperature == old.temperature) & (clock > 0)
    noise = 4 * jnp.finfo(temperature.dtype).eps * (abs(now.value) + abs(plan.offset))
    rose = comparable & plan.is_convex & (now.value > state.last_value + noise)
    unstable = comparable & ~plan.is_convex & (speed > 1.5 * state.speed)
    worse = comparable & ~plan.is_convex & (now.residual > 1.5 * state.residual)
    # Plain sweeps raise a convex dual only by rounding, unless factors are wide.
    undone = ((rose | unstable) & (state.streak > 0)) | (rose & (_widest(graph) > 2))
    relaxation = _relax(graph, plan, state, now, clock + length, rose, unstable)

    next_temperature, may_anneal, done = _anneal(plan, solver.tolerance, state, now, clock + length)
    restart = rose | unstable | worse | overshot | ~comparable | (next_temperature != temperature)
    # A convex dual bounds the value at any lower temperature too, so the least one seen is best.
    value = jnp.where(plan.is_convex, jnp.minimum(old.value, now.value), now.value)
    done |= now.value == -jnp.inf
    active = ~old.converged & (remaining > 0)
    keep = active & (~undone | done)
    point = FixedPoint(lam, now.beliefs, temperature, value, done, clock + length)
    point = select(keep, point, old)._replace(sweeps=jnp.where(active, clock + length, old.sweeps))
    speed = jnp.where(restart | (state.streak == 0), speed, jnp.minimum(speed, state.speed))
    return clock + length, _State(
        point,
        change,
        jnp.where(keep, now.value, state.last_value),
        jnp.where(keep, now.residual, state.residual),
        jnp.where(keep, speed, state.speed),
        jnp.where(keep & ~done, next_temperature, temperature),
        jnp.where(restart, 0, state.streak + 1),
        relaxation,
        jnp.where(keep, may_anneal, state.may_anneal),
    )


@over_lanes
def converge(graph: Graph, problem: Problem) -> FixedPoint:
    """Minimise over λ, from `problem.start`. Not differentiable: see `derivatives`."""
    plan = make_plan(graph, problem.scores, problem.counting, problem.temperature)
    lanes, dtype = num_lanes(problem), problem.temperature.dtype

    def each(value: Any, dtype: Any = dtype) -> Array:
        return jnp.broadcast_to(jnp.asarray(value, dtype), (lanes,))

    lam = updates.forbid_like_nodes(graph, plan, problem.start, lanes)
    beliefs = {k: jnp.zeros((*x.shape[:2], lanes), dtype) for k, x in problem.scores.nodes.items()}
    temperature, infinite = each(plan.temperature), each(jnp.inf)
    point = FixedPoint(lam, beliefs, temperature, infinite, each(False, bool), each(0, jnp.int32))
    may_anneal = each(problem.is_cold | (plan.temperature == 0), bool)
    no_change = {
        layer: jnp.zeros_like(x)
        for layer, x in lam.items()
        if len(x) * x.shape[1] <= MAX_MOMENTUM_ENTRIES
    }
    state = _State(
        point, no_change, infinite, infinite, infinite, temperature, each(0), each(1), may_anneal
    )

    def unfinished(carry: tuple[Array, _State]) -> Array:
        clock, state = carry
        has_value = ~jnp.isnan(state.point.value)
        return any_in_batch(
            ~state.point.converged & has_value & (clock < problem.solver.max_sweeps)
        )

    _, state = lax.while_loop(
        unfinished, lambda carry: _block(graph, plan, problem.solver, *carry), (jnp.int32(0), state)
    )
    return state.point
