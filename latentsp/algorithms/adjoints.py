"""Ways to differentiate a solution.

An algorithm's solution has a *value*, which is its log-partition function, the messages, and a
`state` from which the beliefs are read. The value is stationary in the messages and the beliefs, so
its first derivative is that of the algorithm's `lagrangian` with both held fixed. That is the
envelope theorem, and the class `Envelope`. Derivatives of the beliefs, and so second derivatives of
the value, do need the solution's derivative. `Unrolled` and `Implicit` supply that, and are traced
only if it is asked for.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import gmres

from latentsp.algorithms.base import Adjoint, Algorithm, AlgorithmState, Problem, Solution
from latentsp.algorithms.solver import Solver
from latentsp.core.axes import Scalar
from latentsp.core.numerics import epsilon

In = TypeVar("In")
Out = TypeVar("Out")

KRYLOV_SIZE = 30  # GMRES steps between restarts; each step holds one more copy of the messages
LOOSEST_TOLERANCE = 1e-4  # GMRES's relative tolerance is the solver's, but no larger than this
MAX_RESIDUAL = 1e-2  # if GMRES ends with a larger relative residual, it has failed


def jvp_skipping_zeros(function: Callable[[In], Out], primal: In, tangent: In) -> tuple[Out, Out]:
    """`jax.jvp` in only those leaves of a pytree whose tangent is not a symbolic zero."""
    leaves, structure = jax.tree.flatten(primal)
    tangents = enumerate(jax.tree.leaves(tangent))
    nonzero = {i: leaf for i, leaf in tangents if not isinstance(leaf, SymbolicZero)}

    def of_varying_leaves(varying: dict[int, Array]) -> Out:
        all_leaves = dict(enumerate(leaves)) | varying
        return function(jax.tree.unflatten(structure, all_leaves.values()))

    return jax.jvp(of_varying_leaves, ({i: leaves[i] for i in nonzero},), (nonzero,))


def _solve_in_one_loop(algorithm: Algorithm, problems: Sequence[Problem]) -> list[Solution]:
    """Solve problems in turn, with one copy of the algorithm in the compiled program.

    The problems share their graph (`skeleton`) and their factors' scores (`entries`), so those are
    taken out before stacking, and put back inside the loop.
    """
    if len(problems) == 1:
        return [algorithm.solve(problems[0])]
    shared = problems[0].model

    def without_shared_parts(problem: Problem) -> Problem:
        model = problem.model
        scores = replace(model.scores, entries=())
        # `lost` is None, or what rounding took from the nodes' scores and then from the factors'.
        lost = model.lost and model.lost[:1]
        model = replace(model, skeleton=None, scores=scores, lost=lost)  # type: ignore[arg-type]
        return problem._replace(model=model)

    def solve_with_shared_parts(problem: Problem) -> Solution:
        model = problem.model
        scores = replace(model.scores, entries=shared.scores.entries)
        lost = model.lost and shared.lost and model.lost + shared.lost[1:]
        model = replace(model, skeleton=shared.skeleton, scores=scores, lost=lost)
        return algorithm.solve(problem._replace(model=model))

    stacked = jax.tree.map(lambda *x: jnp.stack(x), *map(without_shared_parts, problems))
    solutions = lax.map(solve_with_shared_parts, stacked)
    return [jax.tree.map(lambda x, i=i: x[i], solutions) for i in range(len(problems))]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value(algorithm: Algorithm, problem: Problem, solution: Solution) -> Scalar:
    """The solution's value, whose derivative in the problem is that of the Lagrangian."""
    return solution.value


@functools.partial(_value.defjvp, symbolic_zeros=True)
def _value_jvp(algorithm: Algorithm, primals: tuple, tangents: tuple) -> tuple[Scalar, Scalar]:
    problem, solution = primals
    # This matters only for a second derivative, which must see the solution move with the problem.
    solution = algorithm.adjoint.follow(algorithm, problem, solution)
    _, value_tangent = jvp_skipping_zeros(
        lambda problem: algorithm.lagrangian(problem.model, solution), problem, tangents[0]
    )
    return _value(algorithm, *primals), value_tangent


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _followed(algorithm: Algorithm, problem: Problem, solution: Solution) -> Solution:
    """The solution, whose derivative in the problem is given by the adjoint's `with_tangent`."""
    return solution


@functools.partial(_followed.defjvp, symbolic_zeros=True)
def _followed_jvp(
    algorithm: Algorithm, primals: tuple, tangents: tuple
) -> tuple[Solution, Solution]:
    adjoint, (problem, solution) = algorithm.adjoint, primals
    assert isinstance(adjoint, Envelope)
    return adjoint.with_tangent(algorithm, problem, solution, tangents[0])


class Envelope(Adjoint):
    """Solve outside automatic differentiation, and give the value the beliefs as its gradient."""

    def solve(self, algorithm: Algorithm, problems: Sequence[Problem]) -> list[Solution]:
        """What `Algorithm.evaluate` calls: solutions whose values alone have derivatives."""
        solutions = _solve_in_one_loop(algorithm, lax.stop_gradient(problems))
        return [
            solution._replace(value=_value(algorithm, problem, solution))
            for problem, solution in zip(problems, solutions, strict=True)
        ]

    def follow(self, algorithm: Algorithm, problem: Problem, solution: Solution) -> Solution:
        """The same solution, whose messages and state get derivatives from `with_tangent`."""
        return _followed(algorithm, problem, lax.stop_gradient(solution))

    def with_tangent(
        self, algorithm: Algorithm, problem: Problem, solution: Solution, direction: Problem
    ) -> tuple[Solution, Solution]:
        """The solution, and its tangent when the problem's tangent is `direction`."""
        raise NotImplementedError


class Unrolled(Envelope):
    """Find the solution's tangent by solving again, under automatic differentiation."""

    def with_tangent(
        self, algorithm: Algorithm, problem: Problem, solution: Solution, direction: Problem
    ) -> tuple[Solution, Solution]:
        def solved_again(problem: Problem) -> Solution:
            # If scores such as -1e9 were shrunk to moderate ones for the solution, do so again.
            shrunk = problem._replace(model=solution.shrunk(problem.model))
            again = self.differentiable(algorithm, shrunk)
            return solution._replace(messages=again.messages, state=again.state)

        return jvp_skipping_zeros(solved_again, problem, direction)

    def differentiable(self, algorithm: Algorithm, problem: Problem) -> Solution:
        """Solve in a way that JAX can differentiate. Override this if `solve` is not such a way."""
        return algorithm.solve(problem)


def _solve_linear(solver: Solver, matvec: Callable[[Array], Array], b: Array) -> Array:
    """Solve matvec(x) = b by GMRES, with a budget that grows with the solver's sweeps.

    A failure gives NaN throughout, since raising would need a callback, which cannot be exported.
    """
    norm = jnp.linalg.norm(b)
    unit = b / jnp.where(norm > 0, norm, 1)
    # The residual cannot fall far below the floats' spacing, so 100 times that is the least asked.
    tolerance = jnp.clip(solver.tolerance, 100 * epsilon(b), LOOSEST_TOLERANCE).astype(b.dtype)
    restarts = 3 + solver.max_sweeps // KRYLOV_SIZE  # a few, even if the solver allows few sweeps
    options: dict = {"restart": KRYLOV_SIZE, "maxiter": restarts, "solve_method": "incremental"}
    # JAX's GMRES relies on implicit promotions, which the caller may have turned off.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        x, _ = gmres(matvec, unit, tol=tolerance, **options)
    failed = ~(jnp.linalg.norm(matvec(x) - unit) <= MAX_RESIDUAL) & jnp.isfinite(norm)
    return jnp.where(failed, jnp.nan, jnp.where(norm != 0, x * norm, 0))


class Implicit(Envelope):
    """Differentiate a fixed point: λ = G(λ, θ) gives (I − ∂G/∂λ) dλ = ∂G/∂θ dθ.

    λ is the messages, θ is the problem's scores, and G is one sweep of message passing.
    """

    def with_tangent(
        self, algorithm: Algorithm, problem: Problem, solution: Solution, direction: Problem
    ) -> tuple[Solution, Solution]:
        """Solve that linear system for dλ, and find the state's tangent by the chain rule."""
        solution = _followed(algorithm, problem, solution)  # for derivatives of this derivative
        lam, unravel = ravel_pytree(solution.messages)

        def fixed_point_map(problem: Problem, lam: Array) -> Array:
            """G, on the messages as one vector."""
            with_lam = solution._replace(messages=unravel(lam))
            return ravel_pytree(algorithm.fixed_point_map(problem.model, with_lam))[0]

        def state_of(inputs: tuple[Problem, tuple]) -> AlgorithmState:
            problem, messages = inputs
            with_messages = solution._replace(messages=messages)
            return algorithm.state_from_messages(problem.model, with_messages)

        d_lam = jnp.zeros_like(lam)
        if lam.size:  # a graph without factors has no messages
            _, jacobian_times = jax.linearize(functools.partial(fixed_point_map, problem), lam)
            _, right_side = jvp_skipping_zeros(
                lambda problem: fixed_point_map(problem, lam), problem, direction
            )
            solve = functools.partial(_solve_linear, problem.solver)  # it serves the transpose too
            d_lam = lax.custom_linear_solve(
                lambda x: x - jacobian_times(x), right_side, solve, solve
            )
        _, d_state = jvp_skipping_zeros(
            state_of, (problem, solution.messages), (direction, unravel(d_lam))
        )
        zeros = zero_from_primal(solution, symbolic_zeros=True)
        return solution, zeros._replace(messages=unravel(d_lam), state=d_state)
