"""The block update of Lemma 1 and Statement 9: μ, then λ, and the beliefs b of Lemma 2.

Messages are a (slots, states, lanes) array for each layer, holding λ in the order of the sweep.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.graphs.graph import UNARY, Graph, Phase, Port
from latentsp.inference.batching import any_in_batch, lane_sum
from latentsp.inference.elementary import largest, negative_exp, positive_log, summed
from latentsp.inference.plan import LayerPlan, PhasePlan, Plan, PortPlan
from latentsp.inference.semirings import (
    LogDomain,
    MaxPlus,
    Probabilities,
    Semiring,
    entropy,
    finite,
    peak,
    soft_maximum,
    softmax,
)
from latentsp.inference.structured import Factors
from latentsp.inference.tables import Incoming, layout_of, without

Lambdas = dict[str, Array]
Picker = Callable[[Any], Any]  # selects one step from each array of a phase

_IN_BOUNDS: dict = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Arithmetic(NamedTuple):
    """How one pass computes its messages."""

    temperature: Array  # (lanes,)
    choices: dict[str, Array] | None  # group -> log domain 0, max 1, probabilities 2; None is all 0


def choose_arithmetic(graph: Graph, plan: Plan, temperature: Array) -> Arithmetic:
    """The fastest arithmetic that is safe for each group, in every example of the batch."""
    any_positive = any_in_batch(temperature > 0)
    choices = {}
    for phase, phase_plan in zip(graph.sweep.phases, plan.phases, strict=True):
        for port, port_plan in zip(phase.ports, phase_plan.ports, strict=True):
            unsafe = any_in_batch(~port_plan.in_range | (temperature != plan.temperature))
            unsafe |= port_plan.exponentials is None
            choices[port.group] = jnp.where(any_positive, jnp.where(unsafe, 0, 2), 1)
    return Arithmetic(temperature, choices)


def mu(
    graph: Graph, port: Port, plan: PortPlan, pick: Picker, lam: Lambdas, arithmetic: Arithmetic
) -> Array:
    """μ_{p→r} for one step of a port: (W, states, lanes). Each λ is read as if it peaked at 0."""
    group, layout = graph.groups[port.group], layout_of(graph, port.group)
    sources = graph.sweep.slots[port.group] if group.is_wide else pick(port.sources)
    others = {layer: lam[layer].at[slots].get(**_IN_BOUNDS) for layer, slots in sources.items()}
    t = arithmetic.temperature * pick(plan.counting)
    sharpness = 1 / t  # outside the switch, so that XLA can move it out of the loop

    def contract(ring: Semiring, factors: Factors, incoming: Incoming) -> Array:
        if not group.is_wide:
            target = layout[port.layer][port.positions[-1]]
            rest = without(layout, port.layer, port.positions[-1])
            return pick(factors).message(ring, incoming, rest, target)
        rows = jnp.maximum(pick(port.rows), 0)
        if isinstance(ring, LogDomain):
            per_factor = jnp.ones((group.size, t.shape[-1]), t.dtype)
            real = jnp.where(pick(port.rows) >= 0, rows % group.size, group.size)
            ring = LogDomain(per_factor.at[real].set(t, mode="drop"))
        return factors.messages(ring, incoming, layout)[rows % group.size, rows // group.size]

    def normalised() -> Incoming:
        return {layer: x - peak(x, 2) for layer, x in others.items()}

    def with_logs() -> Array:
        return contract(LogDomain(t), plan.factors, normalised())

    def with_maxima() -> Array:
        if group.is_wide or group.arity > 2:
            return contract(MaxPlus(), plan.factors, normalised())
        return contract(MaxPlus(), plan.factors, others) - peak(others[UNARY][:, 0])

    def with_probabilities() -> Array:
        assert plan.exponentials is not None
        weights = {UNARY: negative_exp(normalised()[UNARY] * sharpness[:, None, None])}
        mass = contract(Probabilities(), plan.exponentials, weights)
        return t[:, None] * positive_log(mass)

    if arithmetic.choices is None:
        return with_logs()
    branches = [with_logs, with_maxima] + [with_probabilities] * (plan.exponentials is not None)
    return lax.switch(arithmetic.choices[port.group], branches)


def _plus_slots(scores: Array, owners: Array, values: Array) -> Array:
    scores = jnp.broadcast_to(scores, (*scores.shape[:2], values.shape[-1]))
    return scores.at[owners].add(values, **_IN_BOUNDS)


def new_lambda(plan: LayerPlan, owners: Array, mus: Array) -> Array:
    """λ_{r→p} = c_p / (c_r + Σ c_p) · (θ_r + Σ μ) − μ_{p→r}. A forbidden state stays forbidden."""
    total = _plus_slots(plan.scores, owners, mus).at[owners].get(**_IN_BOUNDS)
    return jnp.where(total > -jnp.inf, plan.weight[:, None] * finite(total) - mus, -jnp.inf)


@dataclass
class _Block:
    """One layer's part of one step."""

    layer: str
    plan: LayerPlan
    nodes: Array
    owners: Array
    mus: Array
    start: Array | int

    def read(self, lam: Lambdas) -> Array:
        return lax.dynamic_slice_in_dim(
            lam[self.layer], self.start, len(self.mus), allow_negative_indices=False
        )


def _blocks(
    graph: Graph,
    phase: Phase,
    plan: PhasePlan,
    starts: dict[str, int],
    step: Array | int,
    lam: Lambdas,
    arithmetic: Arithmetic,
) -> Iterator[_Block]:
    def pick(tree: Any) -> Any:
        take = functools.partial(
            lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False
        )
        return jax.tree.map(lambda x: x[step] if isinstance(step, int) else take(x, step), tree)

    for layer in graph.layers:
        ports = [
            pair for pair in zip(phase.ports, plan.ports, strict=True) if pair[0].layer == layer
        ]
        mus = jnp.concatenate(
            [lam[layer][:0], *(mu(graph, *pair, pick, lam, arithmetic) for pair in ports)]
        )
        start = starts[layer] + step * len(mus)
        nodes, owners = pick((phase.nodes[layer], phase.owners[layer]))
        yield _Block(layer, pick(plan.layers[layer]), nodes, owners, mus, start)


def _over_steps(
    graph: Graph,
    plan: Plan,
    lam: Lambdas,
    arithmetic: Arithmetic,
    visit: Callable[[Lambdas, _Block], tuple[Lambdas, Any]],
) -> tuple[Lambdas, dict[str, list]]:
    """Visit each block in turn. Returns λ and, by layer, each phase's stacked outputs."""
    starts = dict.fromkeys(graph.layers, 0)
    outputs: dict[str, list] = {layer: [] for layer in graph.layers}
    for phase, phase_plan in zip(graph.sweep.phases, plan.phases, strict=True):
        blocks = functools.partial(_blocks, graph, phase, phase_plan, dict(starts))

        def one_step(lam: Lambdas, step: Any, blocks: Callable = blocks) -> tuple[Lambdas, dict]:
            results = {}
            for block in list(blocks(step, lam, arithmetic)):
                lam, results[block.layer] = visit(lam, block)
            return lam, results

        if (num_steps := len(phase.nodes[UNARY])) == 1:
            lam, results = one_step(lam, 0)
            results = jax.tree.map(lambda x: x[None], results)
        else:
            lam, results = lax.scan(one_step, lam, jnp.arange(num_steps, dtype=jnp.int32))
        for layer in graph.layers:
            starts[layer] += phase.owners[layer].size
            outputs[layer].append(results[layer])
    return lam, outputs


def sweep(
    graph: Graph, plan: Plan, lam: Lambdas, arithmetic: Arithmetic, relaxation: Array | None = None
) -> Lambdas:
    """Update every message once. `relaxation` is the share of each update to take."""

    def update(lam: Lambdas, block: _Block) -> tuple[Lambdas, None]:
        def plain() -> Array:
            return new_lambda(block.plan, block.owners, block.mus)

        def damped(share: Array) -> Array:
            new = plain()
            return jnp.where(new > -jnp.inf, share * new + (1 - share) * block.read(lam), new)

        if relaxation is None:
            new = plain()
        elif len(relaxation) > 1:
            new = damped(relaxation)
        else:  # with one lane, XLA vectorises the update only if it is kept apart from the write
            new = lax.cond(any_in_batch(relaxation < 1), damped, lambda _: plain(), relaxation)
        stored = lax.dynamic_update_slice_in_dim(
            lam[block.layer], new, block.start, 0, allow_negative_indices=False
        )
        return lam | {block.layer: stored}, None

    return _over_steps(graph, plan, lam, arithmetic, update)[0]


def normalise(lam: Lambdas) -> Lambdas:
    """Shift each message to peak at 0, which changes no belief."""
    return {layer: x - peak(x) for layer, x in lam.items()}


class Measurement(NamedTuple):
    beliefs: dict[str, Array]  # layer -> (N, states, lanes)
    value: Array  # (lanes,) the dual if it is convex; otherwise the Lagrangian, stationary like it
    residual: Array  # (lanes,) the largest gap between a node's belief and a factor's marginal


def node_beliefs(plan: Plan, block: _Block, lam: Array, temperature: Array) -> tuple[Array, Array]:
    """b_r, and the scores θ_r − Σ λ that are left at the node."""
    total = _plus_slots(block.plan.scores, block.owners, block.mus)
    rest = _plus_slots(block.plan.scores, block.owners, jnp.where(lam > -jnp.inf, -lam, lam))
    rest = jnp.where(total > -jnp.inf, rest, total)
    counting = jnp.where(plan.is_convex, block.plan.own, block.plan.total)
    return softmax(jnp.where(plan.is_convex, rest, total), temperature * counting), rest


def measure(graph: Graph, plan: Plan, lam: Lambdas, arithmetic: Arithmetic) -> Measurement:
    """Read beliefs, value and residual from normalised messages."""
    temperature = arithmetic.temperature

    def read(lam: Lambdas, block: _Block) -> tuple[Lambdas, tuple]:
        own = block.read(lam)
        beliefs, rest = node_beliefs(plan, block, own, temperature)
        node_value = summed(beliefs * finite(rest))[:, 0]
        node_value += temperature * block.plan.own * entropy(beliefs)
        node_value = jnp.where(largest(rest)[:, 0] > -jnp.inf, node_value, -jnp.inf)
        node_value = jnp.where(block.nodes[:, None] >= 0, node_value, 0)
        joint, t = own + block.mus, temperature * block.plan.slot
        gap = largest(abs(softmax(joint, t) - beliefs.at[block.owners].get(**_IN_BOUNDS)))
        gap = jnp.where((block.owners < len(beliefs) - 1)[:, None], gap[:, 0], 0)
        return lam, (
            beliefs,
            node_value,
            soft_maximum(joint, t)[:, 0],
            jnp.maximum(largest(gap, 0)[0], 0),
        )

    def merged(parts: tuple[Array, ...]) -> Array:
        return jnp.concatenate(
            [part.reshape(part.shape[0] * part.shape[1], *part.shape[2:]) for part in parts]
        )

    beliefs, value = {}, plan.offset
    gaps: list[Array] = []
    for layer, outputs in _over_steps(graph, plan, lam, arithmetic, read)[1].items():
        stacked, node_values, slot_values, layer_gaps = zip(*outputs, strict=True)
        beliefs[layer] = merged(stacked)[graph.sweep.places[layer]]
        value = value + lane_sum(merged(node_values))
        gaps += layer_gaps
        for name in graph.factors if layer == UNARY else ():
            totals = merged(slot_values)[graph.sweep.slots[name][UNARY][:, 0]]
            value = value + lane_sum(jnp.where(graph.groups[name].outer[:, None], totals, 0))
    return Measurement(beliefs, value, jnp.concatenate(gaps).max(0))


def forbid_like_nodes(graph: Graph, plan: Plan, lam: Lambdas, lanes: int) -> Lambdas:
    """Start from `lam`, forbidding what the nodes' scores forbid now and nothing else."""
    started = {}
    for layer, old in lam.items():
        parts = []
        for phase, phase_plan in zip(graph.sweep.phases, plan.phases, strict=True):
            owners, scores = phase.owners[layer], phase_plan.layers[layer].scores
            at_slots = scores[jnp.arange(len(owners))[:, None], owners]
            parts.append(at_slots.reshape(owners.size, *scores.shape[2:]))
        scores = jnp.concatenate([*parts, jnp.zeros((1, *parts[0].shape[1:]), old.dtype)])
        new = jnp.where(scores > -jnp.inf, jnp.where(jnp.isfinite(old), old, 0), -jnp.inf)
        started[layer] = jnp.broadcast_to(new, (*new.shape[:2], lanes))
    return started
