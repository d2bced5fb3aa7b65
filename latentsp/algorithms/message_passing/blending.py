"""The inference within one step of blended training: a few sweeps, and then b − d.

*Blending* moves the weights before the messages have converged, and keeps the messages from one
step to the next. This file does steps 1 and 2 of Program 2, the training algorithm in the
supplement of Schwing et al. (2012), except that step 1 too gets only a few sweeps.

The *free problem* is inference with no labels, and has beliefs b. The *clamped problem* has the
known labels fixed, and has beliefs d. They are swept side by side, as *lanes*: a last axis of every
array, which also holds the examples that share a graph. A `Difference` holds the difference of
their log-partition functions (`value`), b − d (`beliefs`), and the `residual`: the most by which a
factor's marginal differs from a node's belief. A *block* is the sweeps between two checks of that.

A `Skeleton` is a graph without its scores, and a *family* is factors that are stored as one array.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.algorithms.message_passing.damping import Damping
from latentsp.algorithms.message_passing.difference import Difference, measure_difference
from latentsp.algorithms.message_passing.plan import (
    into_schedule,
    make_plan,
    out_of_schedule,
    starting_messages,
)
from latentsp.algorithms.message_passing.sweeps import sweep
from latentsp.algorithms.message_passing.updates import Arithmetic, SweepOptions
from latentsp.algorithms.solver import Solver
from latentsp.core import loops
from latentsp.core.arrays import full
from latentsp.core.axes import Entries, Incoming, PerLane, PerState, Scalar, Stored
from latentsp.core.lanes import any_in_batch, num_lanes, over_lanes
from latentsp.core.numerics import largest, summed
from latentsp.core.semirings import float_limits
from latentsp.factors.base import Factor
from latentsp.graphs.schedule import schedule_of
from latentsp.graphs.skeleton import Skeleton
from latentsp.model.counting import Counting
from latentsp.model.model import LEAST_PENALTY, Model, Scores

# A check of convergence costs several sweeps. So a block is as long as all the blocks before it,
# within these limits.
SHORTEST_BLOCK = 6
LONGEST_BLOCK = 24
MIN_STEP_SIZE = 0.5  # damping stops here, since every smaller step also slows convergence

# For each problem and each family, the (factors, positions, states) messages λ to the factors.
MessagesByProblem = tuple[tuple[Incoming, ...], ...]


class BlendedProblems(NamedTuple):
    """One example's free and clamped problems, or one of the two. Only their nodes' scores differ.

    Every node and factor has its best score at 0. Inside `blend`, each array also has lanes.
    """

    kinds: tuple[Factor, ...]  # each family's kind of factor, such as a table or Potts
    entries: tuple[Entries, ...]  # each family's (factors, entries) scores; one row if all share it
    temperature: Scalar
    counting: Counting  # the weights c of the nodes' and the factors' entropies
    nodes: tuple[PerState, ...]  # each problem's (nodes, states) scores
    messages: MessagesByProblem
    solver: Solver


class BlendedGraphs(NamedTuple):
    """One example's graph, and what may replace it under `vmap` if the examples' graphs differ."""

    single: Skeleton
    union: Skeleton | None  # the disjoint union of the graphs of all those examples, in order


class _BlendingState(NamedTuple):
    sweeps: Scalar
    lam: Stored  # (messages, states, lanes) all the messages λ, in the order of a sweep
    step_size: PerLane  # the fraction of each update that is taken
    difference: Difference  # as measured after the last block


def _quickest_arithmetic(model: Model) -> Scalar:
    """Choose probabilities, or logarithms if an entry is so low that it could underflow."""
    needs_logs = model.temperature == 0
    for entries, counting in zip(model.scores.entries, model.counting.factors, strict=True):
        # An entry θ has the weight exp(θ / (ε c)). `lowest_reliable` is the least safe exponent.
        lowest_safe = float_limits(entries).lowest_reliable * model.temperature[None] * counting
        lowest = -largest(-entries)[:, 0]
        needs_logs |= (lowest < lowest_safe).any()
    needs_logs = any_in_batch(needs_logs)  # one choice for a whole `vmap`, so one branch runs
    return jnp.where(needs_logs, Arithmetic.LOGS.value, Arithmetic.PROBABILITIES.value)


def _side_by_side(by_problem: tuple[Array, ...], lanes: int) -> Array:
    """Join the problems' arrays along the last axis, with `lanes` lanes for each problem."""
    return jnp.concatenate([jnp.broadcast_to(x, (*x.shape[:-1], lanes)) for x in by_problem], -1)


def _as_one_model(
    skeleton: Skeleton, problems: BlendedProblems, lanes: int
) -> tuple[Model, Solver]:
    """A model and a solver whose lanes are those of the first problem, and then the second's."""
    nodes = _side_by_side(problems.nodes, lanes)
    entries, temperature, counting, solver = jax.tree.map(
        lambda x: x if x.shape[-1] == 1 else jnp.tile(x, len(problems.nodes)),
        (problems.entries, problems.temperature, problems.counting, problems.solver),
    )
    zero = full(1, 0, nodes.dtype)  # for the constant, and for fields that sweeps do not read
    scores = Scores(nodes, entries, zero)
    # `lost` holds rounding errors that serve only to shrink huge penalties, which is not done here.
    model = Model(
        skeleton, problems.kinds, scores, temperature, counting, zero, zero, zero, lost=None
    )
    return model, solver


def _initial_state(
    model: Model, lam: Stored, step_size: PerLane, lanes: int, graphs: int
) -> _BlendingState:
    """The state before any sweep. Its residual is infinite, so at least one block runs."""
    # `arrays` are the nodes' scores and then each family's. A table that all the factors share has
    # one row of gradient for each graph.
    shapes = ((graphs if len(x) == 1 else len(x), x.shape[1], lanes) for x in model.arrays)
    infinity = jnp.full((lam.shape[-1], graphs), jnp.inf, lam.dtype)
    value = infinity[:lanes]
    unmeasured = Difference(value, tuple(jnp.zeros(x, lam.dtype) for x in shapes), infinity)
    step_size = jnp.broadcast_to(step_size, len(infinity)).astype(lam.dtype)
    return _BlendingState(jnp.int32(0), lam, step_size, unmeasured)


@functools.partial(jax.jit, static_argnums=2)
def _blend(
    skeleton: Skeleton, problems: BlendedProblems, graphs: int
) -> tuple[Difference, MessagesByProblem]:
    """Sweep in blocks until the solver stops, and give the problems' difference and messages.

    The skeleton is a disjoint union of `graphs` graphs. The value and the residual that result are
    (lanes, graphs).
    """
    schedule, lanes, num_problems = schedule_of(skeleton), num_lanes(problems), len(problems.nodes)
    model, solver = _as_one_model(replace(skeleton, schedule=schedule), problems, lanes)
    # The schedule says which nodes each step of a sweep updates, and the plan is the model in that
    # order. A message above `ordinary_limit` in size is put down to a penalty, such as -1e9.
    ordinary_limit, damping = full(1, LEAST_PENALTY, model.nodes.dtype), Damping()
    plan = make_plan(model, ordinary_limit, damping)
    start = tuple(_side_by_side(x, lanes) for x in zip(*problems.messages, strict=True))
    lam = starting_messages(model, schedule, into_schedule(schedule, start, model.nodes[0]))
    # A sweep fills in the totals: each node's scores plus its messages, which give its belief.
    empty_totals = jnp.zeros((*schedule.members.shape, *lam.shape[1:]), lam.dtype)
    arithmetic, max_sweeps = _quickest_arithmetic(model), solver.max_sweeps.max()

    def block(state: _BlendingState) -> _BlendingState:
        remaining = max_sweeps - state.sweeps
        length = jnp.minimum(remaining, jnp.clip(state.sweeps, SHORTEST_BLOCK, LONGEST_BLOCK))
        options = SweepOptions(plan.temperature, arithmetic, state.step_size, is_blended=True)
        lam, totals = loops.fori_loop(
            np.int32(0), length, lambda _, x: sweep(plan, options, *x), (state.lam, empty_totals)
        )
        difference = measure_difference(model, lam, totals, lanes, graphs)
        # Negative counting numbers make the dual non-convex, and the sweeps may then oscillate. So
        # a block that does not lower the residual shortens the later steps by a constant factor.
        is_no_better = difference.residual >= state.difference.residual
        is_stuck = is_no_better & (difference.residual > solver.tolerance[:, None])
        overshoots = ~plan.is_convex & is_stuck.any(1)
        step_size = state.step_size * jnp.where(overshoots, damping.factor, 1)
        sweeps = state.sweeps + length
        return _BlendingState(sweeps, lam, jnp.maximum(step_size, MIN_STEP_SIZE), difference)

    def is_unfinished(state: _BlendingState) -> Scalar:
        has_sweeps = state.sweeps < max_sweeps
        return any_in_batch(has_sweeps & (state.difference.residual > solver.tolerance[:, None]))

    # Many sweeps are asked for when the messages are slow to converge, as when they oscillate.
    # Step sizes are not kept between calls, so an undamped start would renew the oscillation.
    starts_damped = ~plan.is_convex & (max_sweeps > SHORTEST_BLOCK)
    first = _initial_state(model, lam, jnp.where(starts_damped, damping.factor, 1), lanes, graphs)
    # Inside a caller's `shard_map`, `like=` says over which devices the carry varies.
    _, lam, _, difference = loops.while_loop(is_unfinished, block, first, like=problems)
    # An example's residual is the larger of its two problems'.
    residual = largest(difference.residual.reshape(num_problems, lanes, graphs), 0)[0]
    by_family = (jnp.split(x, num_problems, -1) for x in out_of_schedule(schedule, lam))
    return difference._replace(residual=residual), tuple(zip(*by_family, strict=True))


def _on_one_graph(
    graphs: BlendedGraphs, problems: BlendedProblems
) -> tuple[Difference, MessagesByProblem]:
    """`_blend` for examples that share a graph, without the axis of graphs."""
    difference, messages = _blend(graphs.single, problems, 1)
    value, residual = difference.value[:, 0], difference.residual[:, 0]
    return Difference(value, difference.beliefs, residual), messages


def _on_the_union(
    batch_size: int, batched: list, graphs: BlendedGraphs, problems: BlendedProblems
) -> tuple[Difference, MessagesByProblem] | None:
    """A batching rule for `_on_one_graph`, which sweeps different graphs as their disjoint union.

    Each graph keeps its padded rows, so all have equal parts of every array, but the sweeps pass no
    message for those rows. `batched` mirrors the last two arguments, with a flag for each array
    that has a batch axis. The result is None, which leaves the work to plain `vmap`, unless the
    examples share a union, a solver and a temperature.
    """
    is_batched = batched[1]
    must_be_shared = batched[0].union, is_batched.solver, is_batched.temperature
    if graphs.union is None or any(jax.tree.leaves(must_be_shared)):
        return None

    def joined(x: Array, has_batch: bool, rows: int | None = None) -> Array:
        """The rows of all the examples, one example after another."""
        x = x if has_batch else x[None]
        rows = rows or x.shape[1]
        x = jnp.broadcast_to(x, (batch_size, rows, *x.shape[2:]))
        return x.reshape(batch_size * rows, *x.shape[2:])

    def by_example(x: Array) -> Array:
        return x.reshape(batch_size, len(x) // batch_size, *x.shape[1:])

    entries = []
    tables = zip(problems.entries, is_batched.entries, graphs.union.families, strict=True)
    for x, has_batch, family in tables:
        is_one_table = len(x) == 1 and not has_batch  # every factor of every example shares it
        rows = len(family.children) // batch_size  # the factors of one example, with padding
        entries.append(x if is_one_table else joined(x, has_batch, rows))
    counting, nodes, messages = jax.tree.map(
        joined,
        (problems.counting, problems.nodes, problems.messages),
        (is_batched.counting, is_batched.nodes, is_batched.messages),
    )
    on_union = problems._replace(
        entries=tuple(entries), counting=counting, nodes=nodes, messages=messages
    )
    difference, messages = _blend(graphs.union, on_union, batch_size)

    # Scores end in (rows, entries, lanes). If one row served all the factors, their gradients add.
    value, scores = difference.value.T, (problems.nodes[0], *problems.entries)
    gradients = tuple(
        summed(gradient) if x.shape[-3] == 1 else gradient
        for gradient, x in zip(map(by_example, difference.beliefs), scores, strict=True)
    )
    return Difference(value, gradients, difference.residual.T), jax.tree.map(by_example, messages)


# `blend(graphs, problems)` takes one example, and gives its `Difference` and its new messages.
# Under `vmap`, examples that share a graph become lanes, and others become one disjoint union.
blend = over_lanes(_on_one_graph, _on_the_union)
