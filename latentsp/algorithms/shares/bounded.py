"""Inference under bounds on the states' shares, as a wrapper round any algorithm.

A state's *share* is the expected fraction of the variables that take it, each weighted by its size.
Each state gets a Lagrange multiplier ν, which is added to its scores to give the *adjusted* model.
That model's log-partition function, or *value*, is the dual. In each *round* the inner algorithm
solves it, and the multipliers take one Newton step. A low temperature ε makes the shares jump, so
it is reached by cooling.

`Bounds` holds each state's `at_least` and `at_most`, and each variable's size. A share's *target*
is the bound that its multiplier holds it at or, if that is 0, the nearest share within the bounds.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms.adjoints import Envelope, jvp_skipping_zeros
from latentsp.algorithms.base import Adjoint, Algorithm, Best, Problem, Solution
from latentsp.algorithms.message_passing import penalties
from latentsp.algorithms.shares import multipliers
from latentsp.algorithms.shares.multipliers import Bounds, DualPoint, NewtonMemory
from latentsp.core import loops
from latentsp.core.arrays import is_concrete
from latentsp.core.axes import PerState, Scalar
from latentsp.core.numerics import epsilon, largest
from latentsp.core.pytree import not_differentiable, select
from latentsp.core.semirings import finite
from latentsp.model.model import Model, Scores

MAX_ROUNDS = 200  # however many sweeps the solver allows
# Message passing spreads the solver's `max_sweeps` over the rounds.
SWEEPS_PER_ROUND = 25  # there are at most max_sweeps / 25 rounds
ROUND_DIVISOR = 5  # and each takes at most max_sweeps / 5 sweeps
MIN_RADIUS = 1e-6  # the search has failed once its steps in ν / ε must be shorter than this
# Cooling. Gentler numbers start each stage nearer to its solution, and take more rounds. The first
# two are fractions of the typical gap between a score and the best of its node or factor.
FIRST_STAGE = 1 / 8  # the temperature at which cooling starts
NEARLY_ZERO = 1e-3  # the temperature that stands for 0
COOLING = 1 / 3  # each stage's temperature, as a fraction of the one before
STAGE_TOLERANCE = 0.01  # a stage ends once no share misses its target by more than this


class AdjustedSolution(NamedTuple):
    """The `Solution.state` of `Bounded`."""

    inner: Solution  # of the adjusted model, without its messages, which the outer solution holds
    bounds: Bounds
    temperature: Scalar  # at which it was solved; above the model's if that is 0


class _MultiplierRound(NamedTuple):
    """What the loop carries from one round to the next."""

    number: Scalar
    trial: Array  # the multipliers to try next
    trial_temperature: Scalar
    point: DualPoint  # the best multipliers so far, with the dual and the shares that they give
    temperature: Scalar  # of that point
    solution: Solution  # the inner algorithm's, at that point
    memory: NewtonMemory  # the longest step allowed (`radius`), and the curvature seen so far
    is_over: Scalar  # the search has converged, or cannot go on


def _adjusted(model: Model, bounds: Bounds, nu: Array, temperature: Scalar) -> Model:
    """The model whose value is the dual at the multipliers ν, at another temperature.

    That temperature replaces the value of the model's, but keeps its derivative. `least_gain` is
    the dual's linear term: Σ_k ν_k times the lower bound if ν_k > 0, and else the upper. `centred`
    moves each best score into the model's constant, whose terms' magnitudes `offset_size` sums.
    """
    gains = bounds.sizes[:, None] * (nu - bounds.least_gain(nu))[None]
    zero_with_derivative = model.temperature - lax.stop_gradient(model.temperature)
    model = replace(
        model,
        temperature=temperature + zero_with_derivative,
        offset_size=model.offset_size + abs(gains).max(1).sum(),  # for its rounding error
    )
    return model.with_nodes(model.nodes + gains).centred()


def _for_inner(model: Model, solution: Solution) -> tuple[Model, Solution]:
    """The adjusted model and its solution, as the inner algorithm knows them."""
    inner, bounds, temperature = solution.state
    model = _adjusted(model, bounds, solution.multipliers[:-1], temperature)
    return model, inner._replace(messages=solution.messages)


class _AtTheBounds(Envelope):
    """Differentiate a solution, whose multipliers move so that shares at a bound stay there.

    The base class gives the value's first derivative, and calls `with_tangent` for any other.
    """

    def with_tangent(
        self, algorithm: Algorithm, problem: Problem, solution: Solution, direction: Problem
    ) -> tuple[Solution, Solution]:
        """The solution, and its tangent when the problem's tangent is `direction`."""
        assert isinstance(algorithm, Bounded)
        inner, nu = algorithm.inner, solution.multipliers  # its last entry is a curvature, not a ν

        def solution_and_shares(problem: Problem, nu: Array) -> tuple[Solution, Array]:
            """Both as differentiable functions of the problem and the multipliers."""
            outer = solution._replace(multipliers=nu)
            model, solved = _for_inner(problem.model, outer)
            # `follow` attaches the inner solution's derivative in the adjusted model.
            solved = inner.adjoint.follow(inner, problem._replace(model=model), solved)
            state = outer.state._replace(inner=solved._replace(messages=()))
            shares = state.bounds.shares(inner.beliefs(model, solved).nodes)
            return outer._replace(messages=solved.messages, state=state), shares

        # A share whose multiplier is not 0 is at a bound. For those, solve jacobian · dν = −drift,
        # where the drift is how the shares would change if the multipliers stayed as they are.
        is_at_bound = nu[:-1] != 0
        jacobian = jax.jacfwd(lambda nu: solution_and_shares(problem, nu)[1])(nu)[:, :-1]
        jacobian = jnp.where(is_at_bound[None] & is_at_bound[:, None], jacobian, 0)
        _, drift = jvp_skipping_zeros(lambda p: solution_and_shares(p, nu)[1], problem, direction)
        nu_tangent = jnp.append(-jnp.linalg.pinv(jacobian) @ drift, jnp.zeros(1, nu.dtype))
        return jvp_skipping_zeros(
            lambda inputs: solution_and_shares(*inputs)[0], (problem, nu), (direction, nu_tangent)
        )


@dataclass(frozen=True)
class Bounded(Algorithm):
    """Solve a problem that has `bounds` on its shares, by rounds of the `inner` algorithm.

    The `multipliers` of a problem or a solution are ν for each state, and then one more number for
    a warm start: the dual's curvature, as a multiple of that of independent variables. A 0 there
    marks a cold start. The public methods are those of every `Algorithm`, which the queries call.
    Most of them hand the adjusted model to the same method of `inner`.
    """

    inner: Algorithm

    @property
    def keeps_messages(self) -> bool:  # type: ignore[override]
        return self.inner.keeps_messages

    @property
    def adjoint(self) -> Adjoint:
        return _AtTheBounds()

    def for_every_belief(self, model: Model) -> Model:
        return self.inner.for_every_belief(model)

    def prepare(self, problem: Problem) -> Problem:
        """Prepare for the inner algorithm. Asking for a derivative in the bounds will raise."""
        if not is_concrete(problem.bounds):
            problem = problem._replace(bounds=not_differentiable(problem.bounds))
        return self.inner.prepare(problem)

    def solve(self, problem: Problem) -> Solution:
        """Find the multipliers, and give the inner algorithm's solution of the adjusted model."""
        model, bounds, nu = problem.model, problem.bounds, problem.multipliers[:-1]
        # A warm start may have a multiplier for a bound that no longer binds anything.
        has_bound = jnp.where(nu > 0, bounds.at_least > 0, bounds.at_most < 1)
        nu = jnp.where(has_bound, nu, 0)
        # The typical distance of a score below its factor's or node's best scales the cooling.
        typical_gap, temperature = penalties.typical_gap(model), model.temperature

        # The first round replaces this point and this solution, apart from the starting messages.
        # One row of zeros may stand for those, so they are broadcast to their full shapes.
        solution = jax.tree.map(jnp.zeros_like, jax.eval_shape(self.inner.solve, problem))
        point = DualPoint.at(bounds, nu, temperature, jnp.zeros_like(model.nodes))
        memory = NewtonMemory.fresh(jnp.maximum(problem.multipliers[-1], 1), nu)
        messages = jax.tree.map(
            lambda x, like: jnp.broadcast_to(x, like.shape), problem.start, solution.messages
        )
        solution, false = solution._replace(messages=messages), jnp.array(False)

        max_rounds = max_sweeps = problem.solver.max_sweeps
        if self.keeps_messages:  # message passing, and not an exact algorithm
            solver = replace(problem.solver, max_sweeps=-(-max_sweeps // ROUND_DIVISOR))
            problem = problem._replace(solver=solver)
            max_rounds = 1 + (max_sweeps - 1) // SWEEPS_PER_ROUND
        first = _MultiplierRound(
            jnp.int32(0), nu, temperature, point, temperature, solution, memory, false
        )
        last = loops.while_loop(
            lambda last: ~last.is_over & (last.number < jnp.minimum(max_rounds, MAX_ROUNDS)),
            lambda last: self._round(problem, typical_gap, last),
            first,
            like=model.scores,  # under `shard_map`, the carry varies over devices as these do
        )
        solution = last.solution
        return solution._replace(
            converged=solution.converged & last.is_over & (last.memory.radius >= MIN_RADIUS),
            state=AdjustedSolution(solution._replace(messages=()), bounds, last.temperature),
            multipliers=jnp.append(last.point.nu, last.memory.curvature_scale),
        )

    def _round(
        self, problem: Problem, typical_gap: Scalar, last: _MultiplierRound
    ) -> _MultiplierRound:
        """Try the trial multipliers, and choose those and the temperature for the next round."""
        model, bounds, temperature = problem.model, problem.bounds, last.trial_temperature
        point, solution, memory = self._try_multipliers(problem, last)
        residual, is_first = point.residual(bounds), last.number == 0
        # The residual is the most by which a share misses its target. Rounding keeps it from 0, so
        # a tolerance below 30 times the floats' spacing is raised to that.
        is_met = residual <= jnp.maximum(problem.solver.tolerance, 30 * epsilon(temperature))

        # After the first round, a cold start at a low temperature, or any start at 0, goes up to
        # the first stage of cooling. A later stage begins once the shares are near their targets.
        last_stage = jnp.where(model.temperature > 0, model.temperature, NEARLY_ZERO * typical_gap)
        is_cold_start = problem.multipliers[-1] == 0
        is_too_low = is_cold_start & (temperature < FIRST_STAGE * typical_gap)
        starts_cooling = is_first & (is_too_low | (temperature == 0))
        is_settled = residual <= STAGE_TOLERANCE
        lowered = jnp.where(is_settled, jnp.maximum(COOLING * temperature, last_stage), temperature)
        next_temperature = jnp.where(starts_cooling, FIRST_STAGE * typical_gap, lowered)

        # Only a state that some variable may take has a multiplier to move.
        occurs = ((model.nodes > -jnp.inf) & (bounds.sizes[:, None] > 0)).any(0)
        trial = multipliers.next_multipliers(bounds, point, memory, temperature, occurs)
        is_done = is_met & (temperature <= last_stage)
        is_done &= solution.converged | bool(problem.solver.unroll)  # fixed sweeps will do
        value = jnp.where(_is_infeasible(model, bounds, point.nu), -jnp.inf, solution.value)
        is_stuck = ~(value > -jnp.inf) | (memory.radius < MIN_RADIUS)
        # The same multipliers are tried again at a new temperature, or if only the sweeps lag.
        trial = jnp.where((next_temperature == temperature) & ~is_met, trial, point.nu)
        return _MultiplierRound(
            number=last.number + 1,
            trial=trial,
            trial_temperature=next_temperature,
            point=point,
            temperature=temperature,
            solution=solution._replace(value=value),
            memory=memory,
            is_over=is_done | is_stuck,
        )

    def _try_multipliers(
        self, problem: Problem, last: _MultiplierRound
    ) -> tuple[DualPoint, Solution, NewtonMemory]:
        """Solve with the trial multipliers, and keep them if they lower the dual.

        It gives the better point, its solution, and the new memory.
        """
        bounds, temperature = problem.bounds, last.trial_temperature
        model = _adjusted(problem.model, bounds, last.trial, temperature)
        solution = self.inner.solve(problem._replace(model=model, start=last.solution.messages))
        beliefs = self.inner.beliefs(model, solution).nodes
        new = DualPoint.at(bounds, last.trial, solution.value, beliefs)
        # A first round, a new stage and a round of more sweeps take no step, so none is judged.
        is_repeat = (last.trial == last.point.nu).all()
        is_kept = is_repeat | new.improves_on(last.point, bounds, temperature)
        memory = last.memory.after(last.point, new, temperature, is_kept)
        memory = select(is_repeat, NewtonMemory.fresh(last.memory.curvature_scale, new.nu), memory)
        sweeps = last.solution.sweeps + solution.sweeps  # a rejected trial took its sweeps too
        point, solution = select(is_kept, (new, solution), (last.point, last.solution))
        return point, solution._replace(sweeps=sweeps), memory

    def lagrangian(self, model: Model, solution: Solution) -> Scalar:
        """A function that, with the solution held fixed, has the value's gradient in the model."""
        return self.inner.lagrangian(*_for_inner(model, solution))

    def beliefs(self, model: Model, solution: Solution) -> Scores:
        return self.inner.beliefs(*_for_inner(model, solution))

    def bound(self, model: Model, solution: Solution, beliefs: Scores) -> Scalar:
        """The inner algorithm's bound on the dual, or -inf if the problem is infeasible."""
        bound = self.inner.bound(*_for_inner(model, solution), beliefs)
        return jnp.where(solution.value > -jnp.inf, bound, -jnp.inf)

    def log_beliefs(self, model: Model, solution: Solution) -> PerState:
        return self.inner.log_beliefs(*_for_inner(model, solution))

    def _adjusted_problem(self, problem: Problem) -> tuple[Problem, Scalar]:
        """The problem with its solved multipliers added to the scores, and a status."""
        solution = self.solve(problem)
        model = _for_inner(problem.model, solution)[0]
        model = replace(model, temperature=problem.model.temperature)
        return problem._replace(model=model, multipliers=solution.multipliers), solution.status

    def unbounded(self, problem: Problem) -> tuple[Algorithm, Problem, Scalar]:
        """The inner algorithm, the model with the multipliers in its scores, and their status."""
        adjusted, status = self._adjusted_problem(problem)
        algorithm, adjusted, _ = self.inner.unbounded(adjusted)
        return algorithm, adjusted, status

    def best(self, problem: Problem) -> Best:
        """The adjusted model's best labelling. Its bound covers labellings within the bounds."""
        adjusted, status = self._adjusted_problem(problem)
        best = self.inner.best(adjusted)
        # The excess, the most by which another labelling is better, is one of adjusted scores. So
        # it proves nothing unless every multiplier is 0.
        is_adjusted = adjusted.multipliers[:-1].any()
        return best._replace(
            excess=jnp.where(is_adjusted, jnp.inf, best.excess),
            converged=best.converged & (status == 0),  # 0 is OK
        )


def _is_infeasible(model: Model, bounds: Bounds, nu: Array) -> Scalar:
    """Whether the multipliers prove that no labelling meets the bounds.

    Shares within the bounds make Σ ν_k share_k at least `bounds.least_gain(nu)`. So there are none
    if the sum falls short even when each variable takes its allowed state with the largest ν.
    """
    largest_nu = largest(jnp.where(model.nodes > -jnp.inf, nu[None], -jnp.inf))[:, 0]
    reachable = (bounds.sizes * finite(largest_nu)).sum() / bounds.total
    return reachable < bounds.least_gain(nu) - 1e-4 * abs(nu).max()  # with a margin for rounding
