"""Two ways to differentiate the messages, which gradients of marginals need."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import gmres

from latentsp.graphs.graph import Graph
from latentsp.inference import updates
from latentsp.inference.batching import add_lane, drop_lane
from latentsp.inference.counting import Counting
from latentsp.inference.loop import FixedPoint, Problem, converge
from latentsp.inference.plan import Plan, make_plan
from latentsp.inference.scores import Scores
from latentsp.inference.semirings import finite, soft_maximum
from latentsp.inference.updates import Arithmetic, Lambdas

KRYLOV_SIZE = 30


def _plan(
    graph: Graph, scores: Scores, counting: Counting, temperature: Array
) -> tuple[Plan, Arithmetic]:
    plan = make_plan(graph, *add_lane((scores, counting, temperature)))
    return plan, Arithmetic(plan.temperature, None)


def _smoothly_normalised(lam: Lambdas) -> Lambdas:
    """Fix each message's free constant in a way that derivatives see."""
    return {k: x - finite(soft_maximum(x, jnp.ones((1, 1), x.dtype))) for k, x in lam.items()}


def unrolled(graph: Graph, problem: Problem) -> FixedPoint:
    """Take `solver.unroll` plain sweeps. Gradients store about 2 √sweeps sets of messages."""
    total = problem.solver.unroll or 1
    plan, arithmetic = _plan(graph, problem.scores, problem.counting, problem.temperature)
    lam = updates.forbid_like_nodes(graph, plan, add_lane(lax.stop_gradient(problem.start)), 1)
    inner = math.isqrt(total - 1) + 1

    @jax.checkpoint
    def one_sweep(lam: Lambdas, wanted: Array) -> tuple[Lambdas, None]:
        return lax.cond(
            wanted, lambda x: updates.sweep(graph, plan, x, arithmetic), lambda x: x, lam
        ), None

    @jax.checkpoint
    def some_sweeps(lam: Lambdas, wanted: Array) -> tuple[Lambdas, None]:
        return lax.scan(one_sweep, lam, wanted)

    wanted = np.arange(-(-total // inner) * inner).reshape(-1, inner) < total
    lam = updates.normalise(lax.scan(some_sweeps, lam, wanted)[0])
    now = updates.measure(graph, plan, lam, arithmetic)
    converged = now.residual <= problem.solver.tolerance
    sweeps = jnp.full(1, total, jnp.int32)
    return drop_lane(FixedPoint(lam, now.beliefs, plan.temperature, now.value, converged, sweeps))


def _refuse(failed: np.ndarray) -> np.ndarray:
    if np.any(failed):
        raise RuntimeError(
            "the implicit gradient of the marginals did not converge; raise max_sweeps or the "
            "temperature, or differentiate through the sweeps with Solver(unroll=...)"
        )
    return np.ones(np.shape(failed), bool)


def _linear_solver(problem: Problem) -> Callable[[Callable, Array], Array]:
    def solve(apply: Callable, b: Array) -> Array:
        size = jnp.linalg.norm(b)
        unit = b / jnp.where(size > 0, size, 1)
        accuracy = jnp.clip(problem.solver.tolerance, 100 * jnp.finfo(b.dtype).eps, 1e-4)
        restarts = 3 + problem.solver.max_sweeps // KRYLOV_SIZE
        options: dict = {"restart": KRYLOV_SIZE, "maxiter": restarts, "solve_method": "incremental"}
        x, _ = gmres(apply, unit, tol=accuracy.astype(b.dtype), **options)
        failed = ~(jnp.linalg.norm(apply(x) - unit) <= 1e-2) & jnp.isfinite(size)
        sound = jax.pure_callback(
            _refuse, jax.ShapeDtypeStruct((), bool), failed, vmap_method="expand_dims"
        )
        return jnp.where(sound & (size != 0), x * size, 0)

    return solve


@jax.custom_jvp
def implicit(graph: Graph, problem: Problem) -> FixedPoint:
    """`converge`, differentiated through its fixed point: λ = G(λ, θ) gives (I − ∂G/∂λ) dλ = ∂G."""
    return converge(graph, problem)


@implicit.defjvp
def _implicit_jvp(primals: tuple, tangents: tuple) -> tuple[FixedPoint, Any]:
    (graph, problem), (_, direction) = primals, tangents
    point = implicit(graph, problem)
    inputs = problem.scores, problem.counting, point.temperature
    d_inputs = direction.scores, direction.counting, direction.temperature
    flat, unravel = ravel_pytree(_smoothly_normalised(add_lane(point.lam)))

    def planned(inputs: tuple) -> tuple[Plan, Arithmetic]:
        return _plan(graph, *inputs)

    def step(flat: Array, plan: Plan, arithmetic: Arithmetic) -> Array:
        return ravel_pytree(
            _smoothly_normalised(updates.sweep(graph, plan, unravel(flat), arithmetic))
        )[0]

    def read(flat: Array, inputs: tuple) -> tuple:
        plan, arithmetic = planned(inputs)
        lam = updates.normalise(unravel(flat))
        return drop_lane((lam, updates.measure(graph, plan, lam, arithmetic).beliefs))

    fixed = planned(inputs)
    _, push = jax.linearize(lambda x: step(x, *fixed), flat)
    _, forcing = jax.jvp(lambda inputs: step(flat, *planned(inputs)), (inputs,), (d_inputs,))
    solve = _linear_solver(problem)
    d_flat = lax.custom_linear_solve(lambda x: x - push(x), forcing, solve, solve)
    _, (d_lam, d_beliefs) = jax.jvp(read, (flat, inputs), (d_flat, d_inputs))
    nothing: Any = np.zeros((), jax.dtypes.float0)
    # The value's derivative is attached by `engine.log_partition`.
    d_value = jnp.zeros_like(point.value)
    return point, FixedPoint(d_lam, d_beliefs, direction.temperature, d_value, nothing, nothing)
