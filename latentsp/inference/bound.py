"""An upper bound on the log-partition function that holds for any messages.

The tree-reweighted entropy is a sum of root entropies and of conditional entropies H(factor | its
parent), and no smaller than the true entropy. By Gibbs' inequality each conditional entropy is at
most its cross-entropy with the factor's current belief. That term is linear, so it moves to the
parent variable, and every region can then be maximised alone. At a fixed point nothing is lost.
With no parents (all shares 0) the same formula is the dual for uniform counting numbers.
"""

import jax.numpy as jnp
from jax import Array

from latentsp.graphs.graph import UNARY, Graph
from latentsp.inference.scores import Scores, to_nodes
from latentsp.inference.semirings import LogDomain, MaxPlus, Semiring, finite
from latentsp.inference.tables import Incoming, layout_of
from latentsp.inference.updates import Lambdas


def incoming_messages(graph: Graph, name: str, lam: Lambdas) -> Incoming:
    """λ rearranged by factor."""
    return {layer: lam[layer][slots] for layer, slots in graph.sweep.slots[name].items()}


def rounding_margin(magnitude: Array) -> Array:
    """What to add to a sum of terms of this total magnitude, so that rounding cannot lower it."""
    return 4 * jnp.finfo(magnitude.dtype).eps * jnp.where(jnp.isinf(magnitude), 0, magnitude)


def upper_bound(
    graph: Graph,
    scores: Scores,
    lam: Lambdas,
    temperature: Array | None = None,
    reweighted: Array | bool = False,
) -> tuple[Array, Array]:
    """The bound, and its rounding margin. `reweighted` chooses tree-reweighted over uniform.

    No temperature means 0, by plain maxima, which compile and run far faster.
    """

    def ring_for(counting: Array) -> Semiring:
        return MaxPlus() if temperature is None else LogDomain(temperature * counting)

    nodes, dtype = dict(scores.nodes), scores.unary.dtype
    root_weight = jnp.ones(graph.num_variables, dtype)
    terms = [scores.constant[None]]
    for name, factors in scores.factors.items():
        group, incoming = graph.groups[name], incoming_messages(graph, name, lam)
        shares = jnp.where(
            reweighted, group.rooted.astype(dtype) / graph.num_forests.astype(dtype), 0
        )
        rho = jnp.where(reweighted & group.outer, shares.sum(1), 1)
        ring = ring_for(rho)
        marginal = factors.messages(ring, incoming, layout_of(graph, name)) + incoming[UNARY]
        total = ring.total(marginal[:, 0], 1)
        terms.append(jnp.where(group.outer, total, 0))
        for layer, own in incoming.items():
            returned = jnp.where(own > -jnp.inf, -own, own)
            if layer == UNARY:
                log_belief = finite(marginal) - finite(total)[:, None, None]
                returned += (shares / rho[:, None])[..., None] * log_belief
                returned = jnp.where(marginal > -jnp.inf, returned, marginal)
            nodes[layer] = to_nodes(graph, name, layer, nodes[layer], returned)
        given_away = jnp.where(reweighted, shares - rho[:, None], 0)
        root_weight = to_nodes(graph, name, UNARY, root_weight, given_away)
    for layer, rest in nodes.items():
        weight = jnp.maximum(root_weight, 0) if layer == UNARY else jnp.ones(1, dtype)
        terms.append(ring_for(weight).total(rest, 1))
    every = jnp.concatenate(terms)
    return every.sum(), rounding_margin(abs(every).sum())
