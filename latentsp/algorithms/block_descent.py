"""Block coordinate descent on the dual: the papers' message passing, on any graph."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms import bound, penalties, rounding
from latentsp.algorithms.adjoints import Adjoint, Implicit, Unrolled
from latentsp.algorithms.base import Algorithm, Best, Problem, Solution
from latentsp.algorithms.fixed_point import FixedPoint, Task, converge
from latentsp.algorithms.plan import Plan, into_schedule, make_plan, out_of_schedule, restarted
from latentsp.algorithms.updates import plain_pass
from latentsp.core import loops
from latentsp.core.arrays import IN_BOUNDS, at_step, take
from latentsp.core.axes import Incoming, PerState, Scalar, Stored
from latentsp.core.lanes import add_lane, any_in_batch, drop_lane, num_lanes, over_lanes
from latentsp.core.numerics import quick_exp
from latentsp.core.pieces import in_pieces
from latentsp.core.pytree import select
from latentsp.core.semirings import LogDomain, entropy, finite, log_softmax
from latentsp.graphs.schedule import schedule_of
from latentsp.graphs.skeleton import Schedule, Skeleton
from latentsp.model.model import Model, Scores


class State(NamedTuple):
    log_beliefs: PerState
    temperature: Scalar  # at which they were read; above the model's if annealing did not finish
    ordinary: Scalar  # the largest gap that was not taken for a penalty
    pruned: Scalar  # the smallest gap that was pruned; inf if none was


def _by_node(schedule: Schedule, of_members: Array) -> Array:
    return of_members.reshape(-1, *of_members.shape[2:]).at[schedule.places].get(**IN_BOUNDS)


def _at_temperature(model: Model, temperature: Scalar | None = None) -> Model:
    """The model as it is swept. A `temperature` replaces its own, but not in derivatives."""
    # At temperature 0 entropies play no part, and uniform numbers make the sweeps monotone.
    uniform = replace(jax.tree.map(jnp.ones_like, model.counting), totals=1 + model.degrees())
    counting = select(model.temperature > 0, model.counting, uniform)
    if temperature is not None:
        change = model.temperature - lax.stop_gradient(model.temperature)
        model = replace(model, temperature=lax.stop_gradient(temperature) + change)
    return replace(model, counting=counting)


@over_lanes
def _minimise(skeleton: Skeleton, problem: Problem) -> Solution:
    """Converge with the penalties pruned, and again without that if the value says one is due."""
    schedule, scores, lanes = schedule_of(skeleton), problem.model.scores, num_lanes(problem)
    model = replace(problem.model, skeleton=replace(skeleton, schedule=schedule))
    widest = max([2, *(f.form.arity for f in skeleton.families if f.form.is_wide)])
    zeros = jnp.zeros(lanes, scores.nodes.dtype)

    def attempt(carry: tuple[Scalar, FixedPoint]) -> tuple[Scalar, FixedPoint]:
        number, levels = carry[0], at_step(problem.facts, carry[0])
        solved = replace(model, scores=penalties.pruned(scores, levels.cut[0]))
        lam = restarted(solved, schedule, jnp.where(number > 0, 0, carry[1].lam))
        size = levels.span * skeleton.num_regions.astype(zeros.dtype)
        task = Task(
            make_plan(solved, levels.ordinary),
            problem.solver,
            levels.span,
            size,
            -levels.least / 2,
            widest,
        )
        return number + 1, converge(task, lam)

    def is_due(carry: tuple[Scalar, FixedPoint]) -> Scalar:
        least = problem.facts.least[0]
        is_too_low = any_in_batch((least < jnp.inf) & (carry[1].value <= -least / 2))
        return (carry[0] == 0) | (carry[0] == 1) & is_too_low

    lam = into_schedule(
        schedule, problem.start, jnp.zeros((scores.nodes.shape[1], lanes), zeros.dtype)
    )
    beliefs = jnp.zeros((*schedule.members.shape, *lam.shape[1:]), zeros.dtype)
    start = FixedPoint(lam, beliefs, zeros, zeros, zeros > 0, zeros.astype(np.int32))
    attempts, point = loops.while_loop(is_due, attempt, (jnp.int32(0), start), like=scores)
    levels = at_step(problem.facts, attempts - 1)
    state = State(
        _by_node(schedule, point.log_beliefs), point.temperature, levels.ordinary, levels.least
    )
    messages = out_of_schedule(schedule, point.lam)
    return Solution(point.value + scores.constant, point.converged, point.sweeps, messages, state)


def _with_one_lane(model: Model) -> Model:
    return replace(add_lane(replace(model, skeleton=None)), skeleton=model.skeleton)  # type: ignore[arg-type]


def _planned(model: Model, messages: tuple[Incoming, ...], ordinary: Scalar) -> tuple[Plan, Stored]:
    """For plain passes over one example."""
    plan = make_plan(_with_one_lane(model), ordinary[None])
    like = jnp.zeros((model.nodes.shape[1], 1), model.nodes.dtype)
    return plan, into_schedule(plan.schedule, add_lane(messages), like)


@dataclass(frozen=True)
class BlockDescent(Algorithm):
    """Sweep until the residual is within the tolerance."""

    keeps_messages = True

    @property
    def adjoint(self) -> Adjoint:
        return Implicit()

    def prepare(self, problem: Problem) -> Problem:
        problem = super().prepare(problem)
        return problem._replace(facts=penalties.levels_of(problem.model))

    def solve(self, problem: Problem) -> Solution:
        model = replace(_at_temperature(problem.model), skeleton=None)  # type: ignore[arg-type]
        return _minimise(problem.model.skeleton, problem._replace(model=model))

    def lagrangian(self, model: Model, solution: Solution) -> Scalar:
        """Σ_p ε c_p logsumexp((θ_p + Σ λ) / (ε c_p)) + Σ_r <b_r, θ_r> + ε c_r H(b_r)."""
        model, log_beliefs = (
            _at_temperature(model, solution.state.temperature),
            solution.state.log_beliefs,
        )
        total = model.scores.constant + (quick_exp(log_beliefs) * finite(model.nodes)).sum()
        total += model.temperature * (model.counting.nodes * entropy(log_beliefs)).sum()
        parts = zip(model.factors, model.counting.factors, solution.messages, strict=True)
        for (family, kind, entries), counting, lam in parts:
            values = kind._total(LogDomain(model.temperature * counting), entries, lam)
            total += jnp.where(family.is_real, finite(values), 0).sum()
        return total

    def beliefs(self, model: Model, solution: Solution) -> Scores:
        """The same as the Lagrangian's gradient, in less memory."""
        model, factors = _at_temperature(model, solution.state.temperature), []
        parts = zip(
            model.with_every_row().factors, model.counting.factors, solution.messages, strict=True
        )
        for (family, kind, entries), counting, lam in parts:
            own = in_pieces(kind._beliefs, model.temperature * counting, entries, lam)
            factors.append(jnp.where(family.is_real[:, None], own, 0))
        nodes = quick_exp(solution.state.log_beliefs)
        return Scores(nodes, tuple(factors), jnp.ones_like(model.scores.constant))

    def bound(self, model: Model, solution: Solution, beliefs: Scores) -> Scalar:
        state = solution.state
        dual = bound.smooth_bound(model, solution.messages, state.ordinary)
        return jnp.maximum(dual, bound.with_a_penalty(model, state.pruned))

    def log_beliefs(self, model: Model, solution: Solution) -> PerState:
        """From the unpruned scores, in the log domain, since the loop's may be at the floor."""
        model = _at_temperature(model, solution.state.temperature)
        t, c = model.temperature, model.counting
        parts = zip(model.factors, c.factors, solution.messages, strict=True)
        mus = [f.kind._messages(LogDomain(t * own), f.entries, lam) for f, own, lam in parts]
        return log_softmax(model.plus_slots(model.nodes, mus), t * c.totals)

    def best(self, problem: Problem) -> Best:
        """Solve the linear relaxation, round it, and improve the labelling."""
        model = replace(problem.model, temperature=jnp.zeros_like(problem.model.temperature))
        solution = BlockDescent().solve(problem._replace(model=model))
        beliefs, least = quick_exp(solution.state.log_beliefs), solution.state.pruned
        solved = replace(model, scores=penalties.pruned(model.scores, least * 0.999))
        labels = rounding.round_beliefs(solved, beliefs, solution.messages, solution.state.ordinary)
        labels = rounding.improve(model, labels)
        dual, excess, is_tight = bound.certificate(model, solution.messages, labels)
        penalised = bound.with_a_penalty(model, least)
        excess = jnp.where(model.score(labels) > penalised, excess, jnp.inf)
        return Best(
            labels,
            jnp.maximum(dual, penalised),
            excess,
            is_tight,
            solution.converged,
            beliefs,
            least,
        )

    def step(self, model: Model, solution: Solution) -> tuple[Incoming, ...]:
        state = solution.state
        plan, lam = _planned(
            _at_temperature(model, state.temperature), solution.messages, state.ordinary
        )
        swept = drop_lane(
            out_of_schedule(plan.schedule, plain_pass(plan, lam, only_reads=False)[0])
        )
        # Fix each message's free constant in a way that derivatives see.
        beliefs = lax.stop_gradient(quick_exp(state.log_beliefs))
        pairs = zip(model.skeleton.families, swept, strict=True)
        return tuple(
            x - (take(beliefs, f.children) * finite(x)).sum(2, keepdims=True) for f, x in pairs
        )

    def read(self, model: Model, solution: Solution) -> State:
        state = solution.state
        plan, lam = _planned(
            _at_temperature(model, state.temperature), solution.messages, state.ordinary
        )
        log_beliefs = plain_pass(plan, lam, only_reads=True)[1].log_beliefs
        return state._replace(log_beliefs=drop_lane(_by_node(plan.schedule, log_beliefs)))


@dataclass(frozen=True)
class FixedSweeps(BlockDescent):
    """Take `solver.unroll` plain sweeps. Gradients store about 2 √sweeps sets of messages."""

    @property
    def adjoint(self) -> Adjoint:
        return Unrolled()

    @functools.partial(jax.jit, static_argnums=0)  # its derivative reuses the trace
    def solve(self, problem: Problem) -> Solution:
        model, total = _at_temperature(problem.model), problem.solver.unroll
        assert total is not None
        model = replace(model, scores=penalties.pruned(model.scores, problem.facts.cut[1]))
        ordinary = problem.facts.ordinary[0]
        plan, lam = _planned(model, lax.stop_gradient(problem.start), ordinary)

        @jax.checkpoint
        def one_sweep(lam: Stored, is_wanted: Scalar) -> tuple[Stored, None]:
            return loops.cond(
                is_wanted, lambda x: plain_pass(plan, x, False)[0], lambda x: x, lam
            ), None

        @jax.checkpoint
        def some_sweeps(lam: Stored, are_wanted: Array) -> tuple[Stored, None]:
            return loops.scan(one_sweep, lam, are_wanted)

        inner = math.isqrt(total - 1) + 1
        are_wanted = np.arange(-(-total // inner) * inner).reshape(-1, inner) < total
        lam, _ = loops.scan(
            some_sweeps, restarted(_with_one_lane(model), plan.schedule, lam), are_wanted
        )
        reading = drop_lane(plain_pass(plan, lam, only_reads=True)[1])
        log_beliefs, nothing = (
            _by_node(plan.schedule, reading.log_beliefs),
            jnp.full_like(ordinary, jnp.inf),
        )
        return Solution(
            reading.value + model.scores.constant,
            reading.residual <= problem.solver.tolerance,
            jnp.int32(total),
            drop_lane(out_of_schedule(plan.schedule, lam)),
            State(log_beliefs, model.temperature, ordinary, nothing),
        )

    def log_beliefs(self, model: Model, solution: Solution) -> PerState:
        return solution.state.log_beliefs
