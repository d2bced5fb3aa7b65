"""A lower temperature for the outputs than for the hidden variables.

The entropy ε_y H(y) + ε_h H(h | y) equals ε_h H(y, h) − (ε_h − ε_y) H(y). Replacing the last term
by its tangent leaves ordinary inference at ε_h, with (ε_h − ε_y) log b(y) added to the scores.
Repeating that only raises the value. It reaches the true one on a forest where every hidden subtree
touches at most one output, and otherwise a local optimum.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.graphs.graph import UNARY, Graph
from latentsp.inference import engine
from latentsp.inference.counting import counting_numbers, plus_factors
from latentsp.inference.engine import Settings, Solution
from latentsp.inference.infer import not_differentiable
from latentsp.inference.scores import Scores, rows_of
from latentsp.inference.semirings import finite, per_row
from latentsp.inference.solver import Messages
from latentsp.inference.tables import Table

MAX_ROUNDS = 300
SMALLEST_BELIEF = 1e-30


def _output_counting(graph: Graph, scores: Scores, settings: Settings, hidden: Array) -> Scores:
    """The counting numbers of H(y), shaped to multiply log-beliefs."""
    counting = counting_numbers(graph, settings.counting, scores.unary.dtype)
    visible = {name: ~hidden[g.scopes].any(1) & (not g.is_wide) for name, g in graph.groups.items()}
    mixed = {name: jnp.where(visible[name], 0, c) for name, c in counting.factors.items()}
    nodes = {name: jnp.where(visible[name], counting.nodes[name], 0) for name in graph.layers[1:]}
    nodes[UNARY] = jnp.where(hidden, 0, plus_factors(graph, UNARY, counting.nodes[UNARY], mixed))
    factors = {}
    for name, own in scores.factors.items():
        numbers = jnp.where(visible[name] & graph.groups[name].outer, counting.factors[name], 0)
        factors[name] = replace(own, values=per_row(numbers, own.values))
    return Scores(
        {k: c[:, None] for k, c in nodes.items()}, factors, jnp.zeros_like(scores.constant)
    )


@jax.custom_jvp
def _forbid_second_derivative(x: Array) -> Array:
    return jnp.zeros_like(x)


_forbid_second_derivative.defjvp(
    lambda x, dx: (0 * not_differentiable(x[0]), jnp.zeros_like(dx[0]))
)


def sharpen(
    graph: Graph,
    scores: Scores,
    settings: Settings,
    output_temperature: Array,
    hidden: Array,
    messages: Messages,
) -> tuple[Array, Solution, Array]:
    """The two-temperature value, with `settings` at ε_h; the last solution; its beliefs."""
    dtype = scores.unary.dtype
    tables = {
        name: replace(own, values=jnp.broadcast_to(own.values, (group.size, *own.values.shape[1:])))
        if (group := graph.groups[name]).is_wide
        else Table(rows_of(graph, name, own), group.shape)
        for name, own in scores.factors.items()
    }
    scores = replace(scores, factors=tables)
    settings, output_temperature = not_differentiable((settings, output_temperature))
    settings, fixed = replace(settings, first_order=True), lax.stop_gradient(scores)
    difference = (settings.temperature - output_temperature).astype(dtype)
    weights = _output_counting(graph, fixed, settings, hidden)

    def value(scores: Scores, bonus: Scores, messages: Messages) -> tuple[Array, Solution]:
        return engine.evaluate(graph, jax.tree.map(jnp.add, scores, bonus), settings, messages)

    def one_round(carry: tuple) -> tuple:
        bonus, messages, previous, _, rounds = carry
        beliefs, solution = jax.grad(value, has_aux=True)(fixed, bonus, messages)
        logs = jax.tree.map(lambda b: jnp.log(jnp.maximum(b, SMALLEST_BELIEF)), beliefs)
        bonus = jax.tree.map(lambda c, log: difference * c * log, weights, logs)
        change = abs(beliefs.unary - previous).max(initial=0)
        return (
            bonus,
            solution.messages,
            beliefs.unary,
            change <= settings.solver.tolerance,
            rounds + 1,
        )

    cold = engine.cold_messages(graph, settings.counting, dtype)
    messages = (
        jax.tree.map(lambda x: x.astype(dtype), messages)
        if messages.arrays and cold.arrays
        else cold
    )
    zero = jax.tree.map(jnp.zeros_like, fixed)
    start = zero, lax.stop_gradient(messages), zero.unary, jnp.array(False), jnp.int32(0)
    bonus, messages, beliefs, settled, _ = lax.while_loop(
        lambda c: ~c[3] & (c[4] < MAX_ROUNDS), one_round, start
    )
    total, solution = value(scores, bonus, messages)
    # The bonus is held fixed, which is right for the first derivative only.
    witness = _forbid_second_derivative(sum(finite(x).sum() for x in jax.tree.leaves(scores)))
    return total * (1 + witness), replace(solution, converged=solution.converged & settled), beliefs
