"""A lower temperature for the outputs than for the hidden variables, round any algorithm.

The entropy ε_y H(y) + ε_h H(h | y) equals ε_h H(y, h) − (ε_h − ε_y) H(y). Replacing the last term
by its tangent leaves ordinary inference at ε_h, with a *bonus* of (ε_h − ε_y) log b(y) added to the
scores. Repeating that only raises the value, and ends at a local optimum.

On a forest in which each connected set of hidden variables touches at most one output, the first
b(y) is the true distribution of the outputs, and is a forest itself. The second round then *leaps*:
it solves that forest at ε_y, which gives the bonus of the true optimum.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from latentsp.algorithms.base import Algorithm, Problem, Solution
from latentsp.core import loops
from latentsp.core.arrays import add_at, take
from latentsp.core.axes import HostOrDevice, Incoming, PerFactor, PerNode, PerState, Scalar
from latentsp.core.pytree import not_differentiable, select
from latentsp.core.semirings import finite
from latentsp.graphs.graph import UNARY, Graph
from latentsp.model.counting import with_factors
from latentsp.model.model import Model, Scores
from latentsp.model.packing import pack_nodes

MAX_ROUNDS = 300
SMALLEST_BELIEF = 1e-30


class _Round(NamedTuple):
    number: Scalar
    beliefs: Scores
    messages: tuple[Incoming, ...]
    is_settled: Scalar


def hidden_nodes(graph: Graph, hidden: HostOrDevice) -> PerNode:
    """From an (N,) mask of variables: an inner region is hidden if any of its variables is."""
    inner = {
        name: take(hidden, graph.groups[name].scopes, False).any(1) for name in graph.layers[1:]
    }
    return pack_nodes(graph, {UNARY: hidden, **inner})


def _visible_factors(model: Model, hidden: PerNode) -> list[PerFactor]:
    """Those that hold outputs alone, and have a table to take their bonus."""
    families = model.skeleton.families
    return [
        f.is_real & ~take(hidden, f.children, False).any(1) & (not f.form.is_wide) for f in families
    ]


def _output_counting(model: Model, hidden: PerNode) -> Scores:
    """The counting numbers of H(y), shaped to multiply log-beliefs."""
    pairs = list(zip(_visible_factors(model, hidden), model.counting.factors, strict=True))
    mixed = tuple(jnp.where(is_visible, 0, c) for is_visible, c in pairs)
    nodes = with_factors(model.skeleton, model.counting.nodes, mixed)
    nodes = jnp.where(hidden, 0, jnp.where(model.skeleton.is_variable, nodes, model.counting.nodes))
    factors = tuple(jnp.where(is_visible, c, 0)[:, None] for is_visible, c in pairs)
    return Scores(nodes[:, None], factors, jnp.zeros_like(model.scores.constant))


def _can_leap(model: Model, hidden: PerNode) -> Scalar:
    """Whether the outputs of each tree are joined by factors that hold outputs alone."""
    is_output = (model.skeleton.is_variable & ~hidden).astype(jnp.int32)
    assert (walk := model.skeleton.walk) is not None
    pairs = zip(model.skeleton.families, _visible_factors(model, hidden), strict=True)
    links = sum((is_visible[:, None] & (f.children[:, 1:] >= 0)).sum() for f, is_visible in pairs)
    return is_output.sum() - links == (add_at(0 * is_output, walk.roots, is_output) > 0).sum()


@jax.custom_jvp
def _zero_with_no_second_derivative(x: Scalar) -> Scalar:
    return jnp.zeros_like(x)


_zero_with_no_second_derivative.defjvp(
    lambda x, dx: (0 * not_differentiable(x[0]), jnp.zeros_like(dx[0]))
)


def sharpen(
    algorithm: Algorithm, problem: Problem, output_temperature: Scalar, hidden: PerNode
) -> tuple[Solution, PerState]:
    """The two-temperature solution of a problem at ε_h, and its nodes' beliefs.

    Its narrow factors must be dense tables.
    """
    model = problem.model.with_every_row()
    hot, cold, _ = not_differentiable((model.temperature, output_temperature, model.counting))
    fixed, cold = lax.stop_gradient(model), cold.astype(hot.dtype)
    numbers = _output_counting(fixed, hidden)
    is_forest = model.skeleton.walk is not None and not algorithm.keeps_messages
    can_leap = is_forest and _can_leap(fixed, hidden)

    def log_outputs(beliefs: Scores) -> Scores:
        """log b(y), as scores."""
        return jax.tree.map(
            lambda c, b: c * jnp.log(jnp.maximum(b, SMALLEST_BELIEF)), numbers, beliefs
        )

    def with_bonus(model: Model, beliefs: Scores, is_first: Scalar | bool = False) -> Model:
        scale = jnp.where(is_first, 0, hot - cold)
        scores = jax.tree.map(lambda x, log: x + scale * log, model.scores, log_outputs(beliefs))
        return replace(model, scores=scores)

    def outputs_alone(beliefs: Scores) -> Model:
        scores = jax.tree.map(
            lambda b, log: jnp.where(b > 0, hot * log, -jnp.inf), beliefs, log_outputs(beliefs)
        )
        return replace(fixed, scores=scores, temperature=cold)

    def one_round(last: _Round) -> _Round:
        current, leaps = (
            with_bonus(fixed, last.beliefs, last.number == 0),
            can_leap & (last.number == 1),
        )
        if can_leap is not False:
            own, leap = (replace(m, skeleton=None) for m in (current, outputs_alone(last.beliefs)))  # type: ignore[arg-type]
            current = replace(select(leaps, leap, own), skeleton=fixed.skeleton)
        posed = algorithm.prepare(Problem(current, problem.solver, last.messages))
        solution = algorithm.solve(posed)
        beliefs = algorithm.beliefs(posed.model, solution)
        change = abs(beliefs.nodes - last.beliefs.nodes).max(initial=0)
        is_settled = leaps | (change <= problem.solver.tolerance)
        return _Round(last.number + 1, beliefs, solution.messages, is_settled)

    nothing = jax.tree.map(jnp.zeros_like, fixed.scores)
    start = _Round(jnp.int32(0), nothing, lax.stop_gradient(problem.start), jnp.array(False))
    last = loops.while_loop(
        lambda r: ~r.is_settled & (r.number < MAX_ROUNDS), one_round, start, like=fixed
    )
    final = algorithm.prepare(
        Problem(with_bonus(model, last.beliefs), problem.solver, last.messages)
    )
    solution = algorithm.evaluate(final)
    # The bonus is held fixed, which is right for the first derivative only. Multiplying by
    # 1 + zero makes the first derivative depend on `zero`, so that asking for a second one raises.
    zero = _zero_with_no_second_derivative(
        sum(finite(x).sum() for x in jax.tree.leaves(model.scores))
    )
    converged = solution.converged & last.is_settled
    return solution._replace(
        value=solution.value * (1 + zero), converged=converged
    ), last.beliefs.nodes
