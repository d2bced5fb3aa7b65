"""Block coordinate descent on the dual: the papers' message passing, as an `Algorithm`.

`fixed_point.converge` does the sweeps. This file adds the handling of *penalties*, which are huge
finite negative scores, and what follows from the messages: beliefs, bounds and a best labelling.
A penalty is first *pruned*, which replaces it by -inf. An example that cannot avoid its penalties
is solved again with them *shrunk* to moderate ones that give the same distribution. A `Shrinkage`
says how: the penalties are multiples of one or two `units`, the larger first, and each unit is
replaced by its entry of `sizes`. So `units[0]` and `sizes[0]` are 0 if nothing is shrunk.

A *gap* is how far a score lies below the best of its node or factor. `problem.gap_scales` says
which gaps are penalties, with a row PRUNED and a row SHRUNK for the two ways of solving.

A node r and a factor p have scores θ and counting numbers c, and ε is the temperature. Messages λ
(`lam`) go from nodes to factors, and μ the other way. A *skeleton* is a graph without its scores. A
*family* is factors that are stored as one array, with a `kind` that computes μ, `entries` that are
their scores and `children` that are their nodes. *Lanes* are examples that share a graph, as a last
axis of every array. A *schedule* is the order of a sweep, and a `Plan` is a model in that order.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms import bound, rounding
from latentsp.algorithms.adjoints import Implicit, Unrolled
from latentsp.algorithms.base import Adjoint, Algorithm, Best, Problem, Solution
from latentsp.algorithms.message_passing import penalties
from latentsp.algorithms.message_passing.fixed_point import FixedPoint, Heuristics, Task, converge
from latentsp.algorithms.message_passing.penalties import PRUNED, SHRUNK, GapScales
from latentsp.algorithms.message_passing.plan import (
    Plan,
    by_node,
    into_schedule,
    make_plan,
    out_of_schedule,
    starting_messages,
)
from latentsp.algorithms.message_passing.sweeps import plain_measurements, plain_sweep
from latentsp.core import loops
from latentsp.core.arrays import take
from latentsp.core.axes import Incoming, PerLane, PerState, Scalar, Stored
from latentsp.core.lanes import add_lane, any_in_batch, drop_lane, num_lanes, over_lanes
from latentsp.core.numerics import quick_exp
from latentsp.core.pytree import select
from latentsp.core.semirings import LogDomain, entropy, finite, log_softmax, peak
from latentsp.core.slicing import map_in_slices
from latentsp.graphs.schedule import schedule_of
from latentsp.graphs.skeleton import Skeleton
from latentsp.model.model import LEAST_PENALTY, Model, Scores
from latentsp.model.shrinking import Shrinkage, is_resolved


class SweptBeliefs(NamedTuple):
    """The `Solution.state` of message passing: the nodes' beliefs, and how they were found."""

    log_beliefs: PerState
    temperature: Scalar  # of the beliefs; above the model's if cooling stopped short of that
    ordinary_limit: Scalar  # the largest gap that was not taken for a penalty
    least_pruned: Scalar  # the smallest gap that was pruned; inf if none was


@dataclass(frozen=True)
class BlockDescent(Algorithm):
    """Sweep until the factors' marginals match the nodes' beliefs to within the tolerance."""

    heuristics: Heuristics = field(default=Heuristics(), kw_only=True)  # damping, and the like

    keeps_messages = True

    @property
    def adjoint(self) -> Adjoint:
        """Beliefs are differentiated at the fixed point, by way of `fixed_point_map`."""
        return Implicit()

    def prepare(self, problem: Problem) -> Problem:
        """Shift each node's and factor's best score to 0, and measure the gaps, before `solve`."""
        problem = super().prepare(problem)
        return problem._replace(gap_scales=penalties.gap_scales(problem.model))

    def solve(self, problem: Problem) -> Solution:
        """Converge, and then add the model's constant and the penalties' true size to the value."""
        # The skeleton goes apart from the rest, because it is the one part that gets no lanes.
        model = replace(_as_swept(problem.model), skeleton=None)  # type: ignore[arg-type]
        data = problem._replace(model=model), shrinkage_of(problem.model)
        solution = _minimiser(self.heuristics)(problem.model.skeleton, data)
        return solution.completed(model, solution.shrinkage)

    def lagrangian(self, model: Model, solution: Solution) -> Scalar:
        """Σ_r (<b_r, θ_r> + ε c_r H(b_r)) + Σ_p ε c_p logsumexp((θ_p + Σ λ) / (ε c_p)).

        The term −Σ <b_r, λ> is left out, since it does not depend on the model.
        """
        model, log_beliefs = _as_solved(model, solution), solution.state.log_beliefs
        total = model.scores.constant + (quick_exp(log_beliefs) * finite(model.nodes)).sum()
        total += model.temperature * (model.counting.nodes * entropy(log_beliefs)).sum()
        families = zip(model.factors, model.counting.factors, solution.messages, strict=True)
        for (family, kind, entries), counting, lam in families:
            logsumexps = kind._total(LogDomain(model.temperature * counting), entries, lam)
            total += jnp.where(family.is_real, finite(logsumexps), 0).sum()  # skip unused rows
        return total

    def beliefs(self, model: Model, solution: Solution) -> Scores:
        """The Lagrangian's gradient, computed for a slice of factors at a time to save memory."""
        model, factor_beliefs = _as_solved(model, solution), []
        families = zip(
            model.with_every_row().factors, model.counting.factors, solution.messages, strict=True
        )
        for (family, kind, entries), counting, lam in families:
            beliefs = map_in_slices(kind._beliefs, model.temperature * counting, entries, lam)
            factor_beliefs.append(jnp.where(family.is_real[:, None], beliefs, 0))
        node_beliefs = quick_exp(solution.state.log_beliefs)
        return Scores(node_beliefs, tuple(factor_beliefs), jnp.ones_like(model.scores.constant))

    def bound(self, model: Model, solution: Solution, beliefs: Scores) -> Scalar:
        """The bound that the messages give, raised if need be to cover the pruned labellings."""
        state, messages = solution.state, solution.messages
        dual = bound.smooth_bound(model, messages, state.ordinary_limit, solution.shrinkage)
        return jnp.maximum(dual, bound.bound_on_pruned(model, state.least_pruned))

    def log_beliefs(self, model: Model, solution: Solution) -> PerState:
        """Recompute log b_r from θ_r + Σ μ, with the unpruned scores and with logarithms.

        The loop's beliefs will not do, since its probabilities cannot be smaller than a floor.
        `counting.totals` is c_r + Σ c_p, and b_r is the softmax of θ_r + Σ μ at ε times that.
        """
        model, shrinkage = _as_solved(model, solution), solution.shrinkage
        assert shrinkage is not None
        temperature, counting = model.temperature, model.counting
        families = zip(model.factors, counting.factors, solution.messages, strict=True)
        mus = [
            kind._messages(LogDomain(temperature * c_factor), entries, lam)
            for (_, kind, entries), c_factor, lam in families
        ]
        totals = model.plus_slots(model.nodes, mus)
        with_true_penalties = shrinkage.restored(totals - peak(totals))
        return log_softmax(with_true_penalties, temperature * counting.totals)

    def best(self, problem: Problem) -> Best:
        """Solve the linear relaxation, round it, and improve the labelling."""
        model = replace(problem.model, temperature=jnp.zeros_like(problem.model.temperature))
        solution = BlockDescent().solve(problem._replace(model=model))
        state, messages = solution.state, solution.messages
        beliefs, shrunk = quick_exp(state.log_beliefs), solution.shrunk(model)
        # The threshold is lowered a little, so that no gap that was pruned escapes by rounding.
        pruned = replace(shrunk, scores=penalties.pruned(shrunk.scores, state.least_pruned * 0.999))
        labels = rounding.round_beliefs(pruned, beliefs, messages, state.ordinary_limit)
        labels = rounding.improve(shrunk, labels)
        dual, excess, is_tight = bound.certificate(model, messages, labels, solution.shrinkage)
        # The labellings that were pruned need a bound too, and a proof must beat it.
        pruned_bound = bound.bound_on_pruned(model, state.least_pruned)
        excess = jnp.where(model.score(labels) > pruned_bound, excess, jnp.inf)
        return Best(
            labels=labels,
            bound=jnp.maximum(dual, pruned_bound),
            excess=excess,  # the most by which any labelling beats this one
            is_tight=is_tight,  # whether rounding accounts for the excess, which is a proof
            converged=solution.converged,
            preference=beliefs,  # what a later search for a feasible labelling tries first
            penalty=state.least_pruned,  # that search takes a gap this large as forbidden
        )

    def fixed_point_map(self, model: Model, solution: Solution) -> tuple[Incoming, ...]:
        """One plain sweep, after which each message has a mean of 0 under its node's belief.

        The `Implicit` adjoint differentiates this map. A message is defined only up to a constant.
        The sweeps shift its largest entry to 0, but hide that from derivatives, so the shift here
        is what makes the derivative of the fixed point unique.
        """
        state, solved = solution.state, _as_solved(model, solution)
        plan, lam = self._plan_one(solved, solution.messages, state.ordinary_limit)
        swept = drop_lane(out_of_schedule(plan.schedule, plain_sweep(plan, lam)))
        beliefs = lax.stop_gradient(quick_exp(state.log_beliefs))
        return tuple(
            messages - (take(beliefs, family.children) * finite(messages)).sum(2, keepdims=True)
            for family, messages in zip(model.skeleton.families, swept, strict=True)
        )

    def state_from_messages(self, model: Model, solution: Solution) -> SweptBeliefs:
        """For the `Implicit` adjoint: the beliefs as a differentiable function of the messages."""
        state, solved = solution.state, _as_solved(model, solution)
        plan, lam = self._plan_one(solved, solution.messages, state.ordinary_limit)
        log_beliefs = plain_measurements(plan, lam).log_beliefs
        return state._replace(log_beliefs=drop_lane(by_node(plan.schedule, log_beliefs)))

    def _plan_one(
        self, model: Model, messages: tuple[Incoming, ...], ordinary_limit: Scalar
    ) -> tuple[Plan, Stored]:
        """One example's model and messages, in the order of a sweep and with one lane."""
        plan = make_plan(_with_one_lane(model), ordinary_limit[None], self.heuristics.damping)
        one_message = jnp.zeros((model.nodes.shape[1], 1), model.nodes.dtype)
        return plan, into_schedule(plan.schedule, add_lane(messages), one_message)


@dataclass(frozen=True)
class FixedSweeps(BlockDescent):
    """Take exactly `solver.unroll` plain sweeps, and differentiate through them."""

    @property
    def adjoint(self) -> Adjoint:
        """Beliefs are differentiated by running `solve` again under automatic differentiation."""
        return Unrolled()

    @functools.partial(jax.jit, static_argnums=0)  # so that the derivative reuses the trace
    def solve(self, problem: Problem) -> Solution:
        """Sweep with no damping, extrapolation or cooling, and with the penalties as they are."""
        model, sweeps = _as_swept(problem.model), problem.solver.unroll
        assert sweeps is not None
        ordinary_limit = problem.gap_scales.ordinary_limit[PRUNED]
        # The SHRUNK row's threshold is inf, so only the scores that could overflow are pruned.
        infinity = problem.gap_scales.least_pruned[SHRUNK]
        model = replace(model, scores=penalties.pruned(model.scores, infinity))
        plan, lam = self._plan_one(model, lax.stop_gradient(problem.start), ordinary_limit)
        lam = starting_messages(_with_one_lane(model), plan.schedule, lam)
        lam = _checkpointed_sweeps(plan, lam, sweeps)
        measured = drop_lane(plain_measurements(plan, lam))
        log_beliefs = by_node(plan.schedule, measured.log_beliefs)
        return Solution(
            value=measured.value,
            converged=measured.residual <= problem.solver.tolerance,
            sweeps=jnp.int32(sweeps),
            messages=drop_lane(out_of_schedule(plan.schedule, lam)),
            state=SweptBeliefs(log_beliefs, model.temperature, ordinary_limit, infinity),
        ).completed(model, Shrinkage.none(infinity))

    def log_beliefs(self, model: Model, solution: Solution) -> PerState:
        """The last sweep's beliefs. They were computed with logarithms, so none has underflowed."""
        return solution.state.log_beliefs


def _checkpointed_sweeps(plan: Plan, lam: Stored, sweeps: int) -> Stored:
    """Take plain sweeps in two nested loops, so a gradient stores about 2 √sweeps sets of λ."""

    @jax.checkpoint
    def one_sweep(lam: Stored, is_wanted: Scalar) -> tuple[Stored, None]:
        return loops.cond(is_wanted, lambda x: plain_sweep(plan, x), lambda x: x, lam), None

    @jax.checkpoint
    def some_sweeps(lam: Stored, are_wanted: Array) -> tuple[Stored, None]:
        return loops.scan(one_sweep, lam, are_wanted)

    inner = math.isqrt(sweeps - 1) + 1  # √sweeps, rounded up
    outer = -(-sweeps // inner)
    are_wanted = np.arange(outer * inner).reshape(outer, inner) < sweeps
    return loops.scan(some_sweeps, lam, are_wanted)[0]


def _as_swept(model: Model, temperature: Scalar | None = None) -> Model:
    """The model with the counting numbers that the sweeps use, and at another `temperature`.

    That temperature replaces the value of the model's, but keeps its derivative.
    """
    # At temperature 0 entropies play no part, and uniform numbers make the sweeps monotone.
    # `totals` is each node's number plus those of its factors.
    uniform = replace(jax.tree.map(jnp.ones_like, model.counting), totals=1 + model.degrees())
    counting = select(model.temperature > 0, model.counting, uniform)
    if temperature is not None:
        zero_with_derivative = model.temperature - lax.stop_gradient(model.temperature)
        model = replace(model, temperature=lax.stop_gradient(temperature) + zero_with_derivative)
    return replace(model, counting=counting)


def _as_solved(model: Model, solution: Solution) -> Model:
    """The model to which the solution's messages belong: its penalties and its temperature."""
    return _as_swept(solution.shrunk(model), solution.state.temperature)


def _with_one_lane(model: Model) -> Model:
    """The model with a last axis of size 1 on every array outside its skeleton."""
    return replace(add_lane(replace(model, skeleton=None)), skeleton=model.skeleton)  # type: ignore[arg-type]


def shrinkage_of(model: Model) -> Shrinkage:
    """Find how to shrink the penalties, unless no example of the batch has one.

    The search is worth skipping, because it reads a shared table once for each example. A gap
    counts as a penalty here if it is at least `LEAST_PENALTY`.
    """
    if model.lost is None:  # there is known to be nothing to shrink, so `of` returns at once
        return Shrinkage.of(model)
    lowest = jnp.stack([finite(x).min(initial=0) for x in model.arrays]).min()
    none = Shrinkage.none(lowest)
    return loops.cond(any_in_batch(lowest <= -LEAST_PENALTY), Shrinkage.of, lambda _: none, model)


class _Attempts(NamedTuple):
    """The state of the loop that solves each lane with its penalties pruned, or else shrunk."""

    point: FixedPoint  # the messages, and the beliefs and value that they give
    must_pay: PerLane  # pruning left no labelling as good as one that pays a penalty
    is_done: PerLane


@functools.cache
def _minimiser(heuristics: Heuristics) -> Callable:
    """`_minimise` for one example, which gets lanes under `vmap`. Caching it keeps its traces."""
    return over_lanes(functools.partial(_minimise, heuristics))


def _minimise(
    heuristics: Heuristics, skeleton: Skeleton, data: tuple[Problem, Shrinkage]
) -> Solution:
    """Converge with each example's penalties pruned, or with them shrunk if it must pay one.

    Every array of `data` has lanes. The value is that of the shrunk scores.
    """
    problem, shrinkage = data
    schedule, scores, lanes = schedule_of(skeleton), problem.model.scores, num_lanes(data)
    model = replace(problem.model, skeleton=replace(skeleton, schedule=schedule))
    problem = problem._replace(model=model)

    zeros = jnp.zeros(lanes, scores.nodes.dtype)
    one_message = jnp.zeros((scores.nodes.shape[1], lanes), zeros.dtype)
    lam = into_schedule(schedule, problem.start, one_message)
    log_beliefs = jnp.zeros((*schedule.members.shape, *lam.shape[1:]), zeros.dtype)
    false = zeros > 0
    # Where nearly every gap is a penalty, none stands out to be pruned, so shrink from the start.
    prunes_nothing = problem.gap_scales.least_pruned[PRUNED] == jnp.inf
    must_pay = false | (prunes_nothing & (shrinkage.units[0] > 0))
    # The first attempt starts from `lam`. The point's other fields only give the carry its shapes.
    point = FixedPoint(lam, log_beliefs, zeros, zeros, false, zeros.astype(np.int32))
    point, must_pay, _ = loops.while_loop(
        lambda last: any_in_batch(~last.is_done),
        functools.partial(_attempt, heuristics, problem, shrinkage, loops.varying_like(data)),
        _Attempts(point, must_pay, false),
        like=scores,  # inside a caller's `shard_map`, the carry varies over devices as these do
    )

    scales, shrinkage = _scales_and_shrinkage(problem, shrinkage, must_pay)
    log_beliefs = by_node(schedule, point.log_beliefs)
    state = SweptBeliefs(log_beliefs, point.temperature, scales.ordinary_limit, scales.least_pruned)
    # A penalty that is paid may still be so large that its rounding hides other scores. The
    # residual cannot show that, so it is tested here, at the penalty's size after any shrinking.
    paid = jnp.where(must_pay, abs(finite(point.value)), 0)
    paid = jnp.where(shrinkage.sizes[0] > 0, jnp.minimum(paid, shrinkage.sizes[0]), paid)
    converged = point.converged & is_resolved(paid, model.temperature)
    messages = out_of_schedule(schedule, point.lam)
    return Solution(point.value, converged, point.sweeps, messages, state, shrinkage=shrinkage)


def _scales_and_shrinkage(
    problem: Problem, shrinkage: Shrinkage, must_pay: PerLane
) -> tuple[GapScales, Shrinkage]:
    """How each lane is solved: with its penalties shrunk if it must pay one, and else pruned."""
    scales = jax.tree.map(lambda x: jnp.where(must_pay, x[SHRUNK], x[PRUNED]), problem.gap_scales)
    shrinkage = jax.tree.map(lambda x: jnp.where(must_pay[None], x, 0), shrinkage)
    # The scales were measured before shrinking, so a shrunk penalty's size caps them. `span` is the
    # mean range of a factor's scores, and up to ORDINARY_RATIO typical gaps count as ordinary.
    shrunk_size = jnp.where(shrinkage.sizes[0] > 0, shrinkage.sizes[0], jnp.inf)
    limit = jnp.minimum(scales.ordinary_limit, penalties.ORDINARY_RATIO * shrunk_size)
    span = jnp.minimum(scales.span, shrunk_size)
    return scales._replace(ordinary_limit=limit, span=span), shrinkage


def _attempt(
    heuristics: Heuristics, problem: Problem, shrinkage: Shrinkage, cast: Callable, last: _Attempts
) -> _Attempts:
    """Solve unfinished lanes, and mark for another attempt those that turn out to pay a penalty.

    `cast` gives a branch's result the type that it needs inside a caller's `shard_map`.
    """
    model, skeleton = problem.model, problem.model.skeleton
    scales, shrinkage = _scales_and_shrinkage(problem, shrinkage, last.must_pay)
    scores, is_active = _pruned_or_shrunk(model, scales, shrinkage, cast, last)
    model = replace(model, scores=scores)
    start = starting_messages(model, schedule_of(skeleton), last.point.lam)
    start = select(is_active, start, last.point.lam)
    total_span = scales.span * skeleton.num_regions.astype(scores.nodes.dtype)  # of all regions
    # Once the value is this low, a labelling that pays the least pruned penalty may be as good.
    stop_below = -scales.least_pruned / 2
    # A high-arity factor's variables are updated at once, so steps may shrink to 1 / its arity.
    max_arity = max([2, *(f.form.arity for f in skeleton.families if f.form.is_high_arity)])
    plan = make_plan(model, scales.ordinary_limit, heuristics.damping)
    task = Task(plan, problem.solver, scales.span, total_span, stop_below, max_arity, heuristics)
    point = converge(task, start, is_active)

    must_pay = is_active & (scales.least_pruned < jnp.inf) & (point.value <= stop_below)
    # A lane that must pay starts again from zero messages. Those of lanes that were not active came
    # through unchanged, so only their other fields are restored, and no copy of λ is held.
    lam = jnp.where(must_pay[None, None], 0, point.lam)
    point = FixedPoint._make((lam, *select(is_active, point[1:], last.point[1:])))
    return _Attempts(point, last.must_pay | must_pay, last.is_done | (is_active & ~must_pay))


def _pruned_or_shrunk(
    model: Model, scales: GapScales, shrinkage: Shrinkage, cast: Callable, last: _Attempts
) -> tuple[Scores, PerLane]:
    """The scores for the next attempt, and the lanes that it solves.

    Tables that the lanes share are never copied. So an attempt solves only the unfinished lanes
    that need the same change to the tables as the first of them, which as a rule is all of them.
    """
    scores, is_active = model.scores, ~last.is_done
    # (5, lanes): the threshold for pruning, and then the two units and two sizes of the shrinkage.
    table_change = jnp.concatenate([scales.least_pruned_in_factors[None], *shrinkage])
    lanes = len(is_active)
    if any(entries.shape[-1] < lanes for entries in scores.entries):
        first = jnp.argmax(is_active)
        is_like_first = (table_change == table_change[:, first, None]).all(0)
        is_active &= is_like_first | (jnp.arange(lanes) == first)  # NaN is not even like itself
        table_change = table_change[:, first, None]
    shrunk = scores
    if lost := model.lost:  # each array's rounding errors; None if there is nothing to shrink
        of_tables = Shrinkage(*jnp.split(table_change[1:], 2))
        entries = loops.cond(
            any_in_batch(last.must_pay),
            lambda: cast(tuple(map(of_tables.of_scores, scores.entries, lost[1:]))),
            lambda: cast(scores.entries),
        )
        shrunk = replace(scores, nodes=shrinkage.of_scores(scores.nodes, lost[0]), entries=entries)
    return penalties.pruned(shrunk, scales.least_pruned, table_change[0]), is_active
