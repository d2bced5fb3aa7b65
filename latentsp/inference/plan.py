"""Gather θ and c into the order of the sweep, once, so that the loop reads them straight through.

Every array here has lanes, and those of a phase have its steps as their first axis.
"""

import functools
import math
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from latentsp.graphs.graph import Graph, Phase, Port
from latentsp.inference.counting import Counting, plus_factors
from latentsp.inference.elementary import largest
from latentsp.inference.scores import Scores
from latentsp.inference.semirings import finite, peak, per_row
from latentsp.inference.structured import Counts, Factors
from latentsp.pytree import pytree

# A table whose scores span at most this many times ε c can be exponentiated: with inputs that peak
# at 1, every message stays above e^-60, and what underflows (e^-87) is far below rounding.
MAX_SPAN = {4: 60.0, 8: 600.0}


@pytree
class PortPlan:
    factors: Factors  # a row for each slot, peaking at 0
    exponentials: Factors | None  # exp(θ / ε c), where this kind of factor can use it
    in_range: Array  # (lanes,) whether the exponentials are safe
    counting: Array  # (steps, W, lanes)


@pytree
class LayerPlan:
    scores: Array  # (steps, V, states, lanes), peaking at 0
    own: Array  # (steps, V, lanes) c_r
    total: Array  # (steps, V, lanes) c_r + Σ c_p
    slot: Array  # (steps, W, lanes) c_p
    weight: Array  # (steps, W, lanes) c_p / (c_r + Σ c_p)


@pytree
class PhasePlan:
    ports: tuple[PortPlan, ...]
    layers: dict[str, LayerPlan]


@pytree
class Plan:
    phases: tuple[PhasePlan, ...]
    temperature: Array  # (lanes,) at which the tables were exponentiated
    offset: Array  # (lanes,) what was subtracted to make everything peak at 0
    scale: Array  # (lanes,) the mean span of a table's finite scores
    is_convex: Array  # (lanes,) all counting numbers are positive


def _extreme(values: Array) -> Array:
    """(rows, lanes): the maximum over the state axes."""
    states = math.prod(values.shape[1:-1])
    return largest(values.reshape(len(values), states, values.shape[-1]))[:, 0]


def _plan_port(
    graph: Graph, port: Port, factors: Factors, counting: Array, in_range: Array, temperature: Array
) -> PortPlan:
    group = graph.groups[port.group]
    rows = jnp.maximum(port.rows, 0)
    slot_counting = counting[rows % group.size]
    if group.is_wide:
        return PortPlan(factors, None, in_range, slot_counting)
    # A port for both ends of a pair sees each table with its target on the last axis.
    views = [factors.mirror(), factors] if len(port.positions) == 2 else [factors]
    index = rows // group.size if len(factors.values) == 1 else rows
    values = jnp.concatenate([view.values for view in views])[index]
    exponentials = None
    if not (graph.is_region_graph or isinstance(factors, Counts)):
        t = jnp.where(temperature > 0, temperature, 1) * slot_counting
        t = jnp.expand_dims(t, tuple(range(2, values.ndim - 1)))
        exponentials = replace(factors, values=jnp.exp(values * (1 / t)))
    return PortPlan(replace(factors, values=values), exponentials, in_range, slot_counting)


def _plan_layer(
    phase: Phase, layer: str, ports: list[PortPlan], scores: Array, own: Array, total: Array
) -> LayerPlan:
    def in_order(values: Array, fill: int) -> Array:
        padded = jnp.concatenate([values, jnp.full((1, *values.shape[1:]), fill, values.dtype)])
        return padded[phase.nodes[layer]]

    owners = phase.owners[layer]
    parts = [p.counting for p, q in zip(ports, phase.ports, strict=True) if q.layer == layer]
    lanes = max([1, *(part.shape[-1] for part in parts)])
    parts = [jnp.broadcast_to(part, (*part.shape[:2], lanes)) for part in parts]
    slot = jnp.concatenate([jnp.zeros((len(owners), 0, lanes), own.dtype), *parts], 1)
    total = in_order(total, 1)
    weight = slot / total[jnp.arange(len(owners))[:, None], owners]
    is_real = (owners < total.shape[1] - 1)[..., None]
    return LayerPlan(
        in_order(scores, 0), in_order(own, 1), total, slot, jnp.where(is_real, weight, 0)
    )


def make_plan(graph: Graph, scores: Scores, counting: Counting, temperature: Array) -> Plan:
    offset, spans, count = scores.constant, jnp.zeros_like(temperature), 0
    groups = {}
    for name, group_factors in scores.factors.items():
        outer, values = graph.groups[name].outer[:, None], group_factors.values
        top = finite(_extreme(values))
        values = values - per_row(top, values)
        limit = MAX_SPAN[values.dtype.itemsize] * temperature * counting.factors[name]
        in_range = jnp.all((_extreme(-values) < limit) | ~outer, axis=0)
        groups[name] = replace(group_factors, values=values), counting.factors[name], in_range
        offset = offset + jnp.where(outer, top, 0).sum(0)
        spans = spans + jnp.where(outer, _extreme(-finite(values)), 0).sum(0)
        count += outer.sum()

    layers = {}
    for layer, nodes in scores.nodes.items():
        offset = offset + (top := peak(nodes)).sum((0, 1))
        own = counting.nodes[layer]
        lanes = max([own.shape[-1], *(c.shape[-1] for c in counting.factors.values())])
        wide_own = jnp.broadcast_to(own, (len(own), lanes))
        layers[layer] = nodes - top, own, plus_factors(graph, layer, wide_own, counting.factors)

    phases = []
    for phase in graph.sweep.phases:
        ports = [_plan_port(graph, p, *groups[p.group], temperature) for p in phase.ports]
        plans = {layer: _plan_layer(phase, layer, ports, *parts) for layer, parts in layers.items()}
        phases.append(PhasePlan(tuple(ports), plans))
    convex = functools.reduce(jnp.logical_and, ((c > 0).all(0) for c in counting.nodes.values()))
    scale = jnp.where(spans > 0, spans / jnp.maximum(count, 1).astype(spans.dtype), 1)
    return Plan(tuple(phases), temperature, offset, scale, convex)
