"""The forest that matters most. A chain needs no index arrays, and a step is a matrix product."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.graphs.graph import Graph
from latentsp.inference.batching import any_in_batch
from latentsp.inference.elementary import largest, negative_exp
from latentsp.inference.scores import Scores
from latentsp.inference.semirings import NEARLY_ZERO, finite, soft_maximum
from latentsp.inference.tables import Table

# Probabilities that underflow are then too small to matter after the next transition too.
MAX_SPAN = {4: 35.0, 8: 300.0}


def applies(graph: Graph, scores: Scores) -> bool:
    tables = list(scores.factors.values())
    return graph.is_chain and not graph.is_ragged and bool(tables) and isinstance(tables[0], Table)


def _parts(graph: Graph, scores: Scores) -> tuple[Array, Array]:
    (name,) = graph.factors
    return scores.factors[name].values, jnp.asarray(graph.groups[name].real)


def _scan(step: Callable, first: Array, tables: Array, *rows: Array) -> tuple[Array, Array]:
    """Scan `step(carry, table, *row)` along the edges. A shared table stays outside the loop."""
    if len(tables) == 1:
        return lax.scan(lambda carry, row: step(carry, tables[0], *row), first, rows)
    return lax.scan(lambda carry, row: step(carry, *row), first, (tables, *rows))


def _with_probabilities(unary: Array, tables: Array, real: Array, temperature: Array) -> Array:
    ones = jnp.ones(unary.shape[1], unary.dtype)

    def step(alpha: Array, table: Array, weights: Array, real: Array) -> tuple[Array, Array]:
        alpha = jnp.where(real, jnp.dot(alpha, table, precision="highest"), 1) * weights
        mass = jnp.dot(alpha, ones, precision="highest")
        return alpha * (1 / mass), mass

    weights = negative_exp(jnp.where(unary > -jnp.inf, finite(unary) / temperature, -jnp.inf))
    first = weights[0].sum()
    _, masses = _scan(step, weights[0] / first, jnp.exp(tables / temperature), weights[1:], real)
    return temperature * (jnp.log(first) + jnp.log(masses).sum())


@jax.checkpoint  # or `cond` would store this branch's K² residuals even when it is not taken
def _with_logs(unary: Array, tables: Array, real: Array, temperature: Array) -> Array:
    @jax.checkpoint
    def step(alpha: Array, table: Array, scores: Array, real: Array) -> tuple[Array, Array]:
        joint = alpha[:, None] + jnp.where(real, table, 0)
        alpha = soft_maximum(joint[None], temperature[None])[0, 0] + scores
        top = finite(largest(alpha, 0)[0])
        return alpha - top, top

    alpha, removed = _scan(step, unary[0], tables, unary[1:], real)
    return removed.sum() + soft_maximum(alpha[None], temperature[None])[0, 0]


def log_partition(graph: Graph, scores: Scores, temperature: Array) -> Array:
    """The forward algorithm. Differentiating it gives the backward one."""
    tables, real = _parts(graph, scores)
    unary_top = largest(scores.unary)
    table_top = finite(lax.stop_gradient(tables).max((1, 2), keepdims=True))
    unary, tables = scores.unary - finite(unary_top), tables - table_top
    span = -lax.stop_gradient(tables).min()
    safe = (span < MAX_SPAN[unary.dtype.itemsize] * temperature) & (temperature > NEARLY_ZERO)
    unsafe = any_in_batch(lax.stop_gradient(~safe | (unary_top.min() == -jnp.inf)))
    value = lax.cond(unsafe, _with_logs, _with_probabilities, unary, tables, real, temperature)
    return value + finite(unary_top).sum() + jnp.where(real, table_top[:, 0, 0], 0).sum()


def best_labelling(graph: Graph, scores: Scores) -> Array:
    """The Viterbi algorithm."""
    tables, real = _parts(graph, scores)

    def forward(best: Array, table: Array, unary: Array, real: Array) -> tuple[Array, Array]:
        joint = best[:, None] + jnp.where(real, table, 0)
        following = largest(joint, 0)[0] + unary
        return following - finite(largest(following, 0)), best

    last, history = _scan(forward, scores.unary[0], tables, scores.unary[1:], real)

    def backward(state: Array, edge: Array) -> tuple[Array, Array]:
        column = jnp.where(real[edge], tables[edge % len(tables), :, state], 0)
        return (history[edge] + column).argmax(), state

    first, rest = lax.scan(backward, last.argmax(), jnp.arange(len(real)), reverse=True)
    return jnp.append(first, rest).astype(jnp.int32)
