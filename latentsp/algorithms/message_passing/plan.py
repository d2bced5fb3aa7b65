"""Gather the scores θ, the counting numbers c and the messages λ into the order of a sweep.

This is done once, so that the loop reads its arrays straight through. A sweep follows a `Schedule`,
a table of *steps*, each of which updates some nodes (its `members`) and their *slots*. A slot is
one position of one factor p, and holds the message λ from the node r there (`schedule.nodes`); μ is
the message back. A *family* is factors that are stored as one array, and a *port* is those of its
slots whose μ is the same computation. A port lists each slot's factor (`rows`) and its position.
The last axis of every array holds the *lanes*: examples that share the graph.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms.message_passing.damping import Damping
from latentsp.core.arrays import IN_BOUNDS, at_slots, resize, rows_at
from latentsp.core.axes import OfSlots, PerLane, Scalar, Stored
from latentsp.core.lanes import lane_max
from latentsp.core.numerics import positive_log, scaled_exp
from latentsp.core.semirings import Semiring, float_limits
from latentsp.factors.kernels import Kernel
from latentsp.graphs.schedule import schedule_of
from latentsp.graphs.skeleton import Port, Schedule
from latentsp.model.model import Model


class PortPlan(NamedTuple):
    """All that one port's μ needs. A unit is a slot, or a whole factor if it has many variables."""

    kernel: Kernel  # how this kind of factor computes its messages
    port: Port  # which slots these are, in each step
    sources: Array  # (steps, units, positions read) the stored messages that each unit reads
    counting: Array  # (steps, units, lanes) c_p
    entries: Array  # (steps, units, ..., lanes) θ_p
    weights: Array | None  # `as_weights` of θ_p / (ε c_p), if the kernel can use probabilities
    temperature: Array  # (steps, units, lanes) ε c_p, at which the weights were made
    inverse_temperature: Array

    def inputs(self, step: Scalar, messages: Array) -> Array:
        """Combine the messages that each unit reads into the form that `contract` takes."""
        return self.kernel.inputs(self.port, step, messages)

    def contract(self, ring: Semiring, step: Scalar, entries: Array, inputs: Array) -> OfSlots:
        """For each slot, total the entries times the inputs over the factor's other nodes."""
        return self.kernel.contract(ring, self.port, step, entries, inputs)


class Plan(NamedTuple):
    """A model in the order of its schedule. A step has `members` nodes and `width` slots."""

    schedule: Schedule
    ports: tuple[PortPlan, ...]
    scores: Array  # (steps, members, states, lanes) θ_r
    node_counting: Array  # (steps, members, lanes) c_r
    total_counting: Array  # (steps, members, lanes) c_r + Σ c_p
    factor_counting: Array  # (steps, width, lanes) c_p
    counting_ratio: Array  # (steps, width, lanes) c_p / (c_r + Σ c_p)
    step_sizes: Array  # (steps, width, lanes) the fraction of its update that the slot's node takes
    has_long_sums: bool  # some node has so many messages that their plain sum would be inaccurate
    can_underflow: np.ndarray  # (width,) the slots whose kernel can use probabilities
    temperature: PerLane
    is_convex: PerLane  # all the counting numbers are positive, so the dual is convex
    ordinary_limit: PerLane  # a larger magnitude is taken to come from a penalty, such as -1e9

    @property
    def num_steps(self) -> int:
        return len(self.scores)


def as_weights(exponents: Array) -> Array:
    """exp, scaled up by a power of 2 so that the product of two results cannot underflow.

    A finite exponent is first raised to a floor. So a weight errs only upwards, and only -inf
    gives 0. The floating type decides the floor, and the power (`doublings`).
    """
    limits = float_limits(exponents)
    return scaled_exp(exponents, limits.doublings, limits.floor)


def log_of_weights(mass: Array) -> Array:
    """The logarithm of a sum of products of two `as_weights`, with their scaling taken off."""
    return jnp.where(mass > 0, positive_log(mass, 2 * float_limits(mass).doublings), -jnp.inf)


def _join_ports(parts: list[Array], empty_shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Join the ports' (steps, width, ..., lanes) arrays. With no port, give an empty array."""
    lanes = max([empty_shape[-1], *(x.shape[-1] for x in parts)])
    parts = parts or [jnp.zeros(empty_shape, dtype)]
    return lax.concatenate([jnp.broadcast_to(x, (*x.shape[:-1], lanes)) for x in parts], 1)


def _plan_port(model: Model, schedule: Schedule, port: Port) -> PortPlan:
    """Have the factors' kind choose a kernel, which then arranges their arrays by step and unit."""
    family, kind, entries = model.factors[port.family]
    kernel = kind._kernel(family.form, port.number)
    entries = kernel.entries(port, entries)
    counting = kernel.per_unit(port, model.counting.factors[port.family])
    # The weights are not used at temperature 0, where 1 stands in to avoid a division by 0.
    temperature = jnp.where(model.temperature > 0, model.temperature, 1)[None, None] * counting
    inverse, weights = 1 / temperature, None
    if kernel.is_bilinear:  # μ is then a sum of products, which can use exponentiated tables
        weights = as_weights(entries * lax.expand_dims(inverse, range(2, entries.ndim - 1)))
    sources = kernel.sources(port, schedule.slots[port.family])
    return PortPlan(kernel, port, sources, counting, entries, weights, temperature, inverse)


def make_plan(model: Model, ordinary_limit: PerLane, damping: Damping) -> Plan:
    """Plan a model with lanes. Padding copies the first node or factor, and is never counted."""
    schedule, counting = schedule_of(model.skeleton), model.counting
    ports = tuple(_plan_port(model, schedule, port) for port in schedule.ports)
    by_port = [rows_at(counting.factors[port.family], port.rows) for port in schedule.ports]
    factor_counting = _join_ports(by_port, (len(schedule.members), 0, 1), model.nodes.dtype)
    counting_ratio = factor_counting / rows_at(counting.totals, schedule.nodes)
    widths = [port.rows.shape[1] for port in schedule.ports]
    has_weights = np.array([port.weights is not None for port in ports], bool)
    return Plan(
        schedule=schedule,
        ports=ports,
        scores=rows_at(model.nodes, schedule.members),
        node_counting=rows_at(counting.nodes, schedule.members),
        total_counting=rows_at(counting.totals, schedule.members),
        factor_counting=factor_counting,
        counting_ratio=counting_ratio,
        step_sizes=damping.node_step_sizes(rows_at(counting.overshoots, schedule.nodes)),
        has_long_sums=model.skeleton.has_long_sums,
        can_underflow=np.repeat(has_weights, widths),
        temperature=model.temperature,
        # The factors' counting numbers are always positive, so only the nodes' are tested.
        is_convex=lane_max(jnp.where(counting.nodes > 0, 0, 1).astype(factor_counting.dtype)) == 0,
        ordinary_limit=ordinary_limit,
    )


def into_schedule(schedule: Schedule, messages: tuple[Array, ...], like: Array) -> Stored:
    """Store each family's (factors, positions, states, lanes) messages in one array, by step.

    `like` has the shape and type of one message. A last row of zeros is added, for padding to read.
    """
    parts = [at_slots(messages[port.family], port.rows, port.positions) for port in schedule.ports]
    stored = _join_ports(parts, (len(schedule.members), 0, *like.shape), like.dtype)
    num_slots = schedule.owners.size  # `owners` is (steps, width)
    return resize(stored.reshape(num_slots, *stored.shape[2:]), [num_slots + 1])


def out_of_schedule(schedule: Schedule, lam: Stored) -> tuple[Array, ...]:
    """The inverse of `into_schedule`: each family's messages."""
    return tuple(rows_at(lam, slots) for slots in schedule.slots)  # each slot's row of `lam`


def by_node(schedule: Schedule, of_members: Array) -> Array:
    """Reorder a (steps, members, ...) array as (nodes, ...). `places` has the nodes' indices."""
    return of_members.reshape(-1, *of_members.shape[2:]).at[schedule.places].get(**IN_BOUNDS)


def starting_messages(model: Model, schedule: Schedule, lam: Stored) -> Stored:
    """Adapt earlier messages to this model: -inf where its nodes forbid a state, and else finite.

    A -inf that was left by other scores or labels could otherwise keep a state forbidden.
    """
    scores = resize(rows_at(model.nodes, schedule.nodes.ravel()), [len(lam)])
    return jnp.where(scores > -jnp.inf, jnp.where(jnp.isfinite(lam), lam, 0), -jnp.inf)
