"""θ as the engine sees it: merged, masked, and split into nodes and factors."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from latentsp.graphs.graph import UNARY, Graph
from latentsp.inference.elementary import summed
from latentsp.inference.evidence import allowed_states, as_mask, one_hot_scores
from latentsp.inference.potentials import Potentials, dtype_of, in_use, row_shape
from latentsp.inference.semirings import MaxPlus, per_row
from latentsp.inference.structured import Counts, Factors, Structured, as_factors
from latentsp.inference.tables import Incoming, Table, layout_of, resize
from latentsp.pytree import pytree


@pytree
class Scores:
    """Scores with no padding left to mind.

    States that a node lacks or that evidence rules out are -inf. A node that takes no part has
    state 0 alone, with score 0. Factors that take no part hold harmless values.
    """

    nodes: dict[str, Array]  # layer -> (N, states)
    factors: dict[str, Factors]
    constant: Array

    @property
    def unary(self) -> Array:
        return self.nodes[UNARY]

    def with_unary(self, unary: Array) -> "Scores":
        return replace(self, nodes=self.nodes | {UNARY: unary})


def _group_factors(graph: Graph, name: str, potentials: Potentials) -> Factors:
    """One group's factors, with zeros or copies of real entries in place of padding."""
    group, dtype = graph.groups[name], dtype_of(potentials)
    if name not in potentials and group.is_wide:
        return Counts(jnp.zeros((1, 1), dtype))
    potential = potentials[name] if name in potentials else jnp.zeros(group.shape, dtype)
    (values,) = jax.tree.leaves(potential)
    if values.ndim == len(row_shape(graph.shapes[name], potential)):
        # This must not depend on the graph, or `vmap` would copy the table for each example.
        values = jnp.where(values < jnp.inf, values, 0)[None]
    else:
        values = jnp.where(per_row(group.real, values), values, 0)
    if isinstance(potential, Structured):
        return as_factors(potential, values)
    if graph.is_ragged and group.arity:
        corner = values[(slice(None), *[slice(1)] * group.arity)]
        values = jnp.where(in_use(graph, name, potential), values, corner)
    return Table(values, group.shape)


def rows_of(graph: Graph, name: str, factors: Factors) -> Array:
    """A dense table for every row of a group."""
    return jnp.broadcast_to(factors.dense(graph.groups[name].shape), graph.shapes[name])


def _only_state_zero(takes_part: Array, scores: Array) -> Array:
    idle = one_hot_scores(jnp.zeros(1, int), scores)
    return jnp.where(takes_part[:, None], scores, idle)


def build_scores(graph: Graph, potentials: Potentials, evidence: Array | None = None) -> Scores:
    """Scores from checked potentials and evidence."""
    dtype = dtype_of(potentials)
    groups = {name: _group_factors(graph, name, potentials) for name in graph.groups}
    unary = potentials.get(UNARY, jnp.zeros(graph.shapes[UNARY], dtype))
    unary = jnp.where(in_use(graph, UNARY, None), unary, 0)

    merged: dict[str, Array] = {UNARY: unary}
    for merge in graph.merges:
        tables = rows_of(graph, merge.source, groups[merge.source])[merge.source_rows]
        tables = tables.transpose(0, *(1 + axis for axis in merge.axes))
        tables = jnp.where(per_row(merge.source_rows >= 0, tables), tables, 0)
        if merge.target not in merged:
            merged[merge.target] = rows_of(graph, merge.target, groups[merge.target])
        target = merged[merge.target]
        merged[merge.target] = target.at[merge.target_rows].add(resize(tables, target.shape[1:]))
    nodes = {UNARY: jnp.where(allowed_states(graph, evidence), merged.pop(UNARY), -jnp.inf)}
    for name, group in graph.groups.items():
        if name in merged or graph.is_region_graph:
            values = merged[name] if name in merged else groups[name].dense(group.shape)
            groups[name] = Table(values, group.shape)

    for layer in graph.layers[1:]:
        group = graph.groups[layer]
        tables = rows_of(graph, layer, groups[layer])
        tables = jnp.where(in_use(graph, layer, None), tables, -jnp.inf)
        flat = tables.reshape(group.size, math.prod(group.shape))
        nodes[layer] = _only_state_zero(jnp.asarray(group.inner), flat)

    constant = jnp.zeros((), dtype)
    for name, group in graph.groups.items():
        if group.arity == 0:
            constant += jnp.where(group.real, rows_of(graph, name, groups[name]), 0).sum()
    return Scores(nodes, {name: groups[name] for name in graph.factors}, constant)


def take_rows(factors: Factors, rows: Array) -> Factors:
    """The factors at `rows`; shared parameters stay shared."""
    return factors if len(factors.values) == 1 else replace(factors, values=factors.values[rows])


def inner_shares(graph: Graph, scores: Scores) -> dict[str, Incoming]:
    """Each inner region's scores, divided evenly among the factors that hold it."""
    shares: dict[str, Incoming] = {name: {} for name in graph.factors}
    for layer in graph.layers[1:]:
        groups = {name: graph.groups[name] for name in graph.factors}
        held = {name: g.regions[layer] for name, g in groups.items() if layer in g.regions}
        holders = jnp.zeros(len(scores.nodes[layer]), scores.unary.dtype)
        for ids in held.values():
            holders = holders.at[ids].add((ids >= 0).astype(holders.dtype))
        share = scores.nodes[layer] / jnp.maximum(holders, 1)[:, None]
        for name, ids in held.items():
            shares[name][layer] = jnp.where(ids[..., None] >= 0, share[ids], 0)
    return shares


def to_nodes(graph: Graph, name: str, layer: str, nodes: Array, values: Array) -> Array:
    """Add (F, positions, ...) values to the nodes at those positions, for outer factors only."""
    group = graph.groups[name]
    ids = jnp.where(group.outer[:, None] & (group.children[layer] >= 0), group.children[layer], -1)
    return nodes.at[ids].add(values, mode="drop", wrap_negative_indices=False)


def conditional_scores(graph: Graph, scores: Scores, labels: Array) -> Array:
    """(N, K): the scores that involve each variable, with all the others at their labels."""
    clamps, shares = one_hot_scores(labels, scores.unary), inner_shares(graph, scores)
    totals = scores.unary
    for name, factors in scores.factors.items():
        incoming = {UNARY: clamps[graph.groups[name].scopes], **shares[name]}
        mu = factors.messages(MaxPlus(), incoming, layout_of(graph, name))
        totals = to_nodes(graph, name, UNARY, totals, mu)
    return totals


def _factor_scores(factors: Factors, states: Array) -> Array:
    """(F,) the score of each factor at its (F, arity) states."""
    rows = jnp.arange(len(states)) % len(factors.values)
    if isinstance(factors, Table):
        return factors.values[(rows, *states.T)]
    is_count = isinstance(factors, Counts)
    entry = (states > 0).sum(1) if is_count else abs(states[:, 0] - states[:, 1])
    return factors.values[rows, jnp.minimum(entry, factors.values.shape[1] - 1)]


def labelling_score(graph: Graph, scores: Scores, labels: Array) -> Array:
    """The score of a complete labelling."""
    labels = jnp.where(graph.num_states > 0, labels, 0)
    # A mask, not a gather: its gradient then fuses with the beliefs that it is subtracted from.
    chosen = jnp.where(as_mask(labels, graph.max_states), scores.unary, 0)
    total = scores.constant + summed(chosen).sum()
    for name, factors in scores.factors.items():
        group = graph.groups[name]
        total += jnp.where(group.outer, _factor_scores(factors, labels[group.scopes]), 0).sum()
    for layer in graph.layers[1:]:
        group = graph.groups[layer]
        tables = Table(scores.nodes[layer].reshape(graph.shapes[layer]), group.shape)
        total += jnp.where(group.inner, _factor_scores(tables, labels[group.scopes]), 0).sum()
    return total
