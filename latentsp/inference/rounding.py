"""From beliefs on a loopy graph to a good labelling."""

import jax.numpy as jnp
from jax import Array, lax

from latentsp.graphs.graph import UNARY, Graph
from latentsp.inference.bound import incoming_messages
from latentsp.inference.elementary import largest
from latentsp.inference.evidence import one_hot_scores
from latentsp.inference.loop import FixedPoint
from latentsp.inference.scores import Scores, conditional_scores, to_nodes
from latentsp.inference.semirings import MaxPlus
from latentsp.inference.tables import layout_of

CONFIDENT = 0.9
MAX_IMPROVING_PASSES = 100


def independent_sets(graph: Graph) -> Array:
    """(N,) colours that differ within every factor, wide ones included."""
    colours = jnp.asarray(graph.colours[UNARY])
    in_wide = jnp.zeros(graph.num_variables, jnp.int32)
    for name in graph.factors:
        if graph.groups[name].is_wide:
            in_wide = to_nodes(graph, name, UNARY, in_wide, jnp.int32(1))
    return jnp.where(in_wide > 0, colours.max() + jnp.cumsum(in_wide > 0, dtype=jnp.int32), colours)


def _comes_first(graph: Graph, undecided: Array) -> Array:
    """The undecided variables that have no undecided neighbour earlier in breadth-first order."""
    rank = jnp.where(undecided, graph.rank, graph.num_variables)
    beaten = jnp.zeros(graph.num_variables, jnp.int32)
    for name in graph.factors:
        ranks = rank[graph.groups[name].scopes]
        later = ranks > ranks.min(1, keepdims=True)
        beaten = to_nodes(graph, name, UNARY, beaten, later.astype(jnp.int32))
    return undecided & (beaten == 0)


def round_beliefs(graph: Graph, scores: Scores, point: FixedPoint) -> Array:
    """Fix the confident variables at once, and the rest in turn, each given those before it."""

    def decide(labels: Array) -> Array:
        clamps, totals = one_hot_scores(labels, scores.unary), scores.unary
        for name, factors in scores.factors.items():
            incoming, scopes = incoming_messages(graph, name, point.lam), graph.groups[name].scopes
            incoming[UNARY] = jnp.where(labels[scopes, None] < 0, incoming[UNARY], clamps[scopes])
            mu = factors.messages(MaxPlus(), incoming, layout_of(graph, name))
            totals = to_nodes(graph, name, UNARY, totals, mu)
        options = (totals > -jnp.inf).sum(1)
        forced = (labels < 0) & (options == 1)
        ready = jnp.where(forced.any(), forced, _comes_first(graph, labels < 0))
        choice = jnp.where(options[:, None] > 0, totals, scores.unary).argmax(1)
        return jnp.where(ready, choice.astype(labels.dtype), labels)

    beliefs = point.beliefs[UNARY]
    labels = jnp.where(largest(beliefs)[:, 0] > CONFIDENT, beliefs.argmax(1), -1)
    return lax.while_loop(lambda x: (x < 0).any(), decide, labels.astype(jnp.int32))


def improve(graph: Graph, scores: Scores, labels: Array) -> Array:
    """Change single variables while that raises the score (iterated conditional modes)."""
    colours = independent_sets(graph)

    def update(colour: Array, labels: Array) -> Array:
        options = conditional_scores(graph, scores, labels)
        better = largest(options)[:, 0] > jnp.take_along_axis(options, labels[:, None], 1)[:, 0]
        return jnp.where(
            better & (colours == colour), options.argmax(1).astype(labels.dtype), labels
        )

    def one_pass(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        labels, _, count = carry
        new = lax.fori_loop(0, colours.max() + 1, update, labels)
        return new, (new != labels).any(), count + 1

    start = labels, jnp.array(True), jnp.int32(0)
    return lax.while_loop(lambda c: c[1] & (c[2] < MAX_IMPROVING_PASSES), one_pass, start)[0]
