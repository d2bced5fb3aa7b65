"""Kernels: the code with which the message-passing loop computes μ, the factors' messages to nodes.

A *slot* is one position of one factor, and holds one message. A *port* is a set of slots that one
kernel serves. The loop visits one *schedule step* at a time, which is a set of nodes that are
updated together, and asks each kernel for μ in the `width` slots that its port has at those nodes.
Scores and messages have a last axis of *lanes*, which are problems that are solved side by side.

The two kernels here work for any kind of factor, by calling its `_messages` method. That takes a
semiring, such as max-product, the factors' *entries*, which are the scores that each can take, and
the messages into them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from latentsp.core.arrays import at_slots, at_step, rows_at
from latentsp.core.axes import Entries, Incoming, OfSlots, PerSlot, Scalar
from latentsp.core.semirings import LogDomain, Semiring
from latentsp.graphs.skeleton import Port

# A kind's `_messages`: all the messages out of each factor, from all the messages into it.
MessageFunction = Callable[[Semiring, Entries, Incoming], Incoming]


class Kernel:
    """Computes the messages μ for the slots of one port, one schedule step at a time.

    Before the loop, `per_unit`, `entries` and `sources` arrange the data by schedule step. In each
    schedule step, the loop gathers the incoming messages and calls `inputs` and then `contract`.

    A *unit* is one row of a kernel's work: by default a slot, whose factor is in `port.rows` and
    whose position is in `port.positions`, both of shape (steps, width).
    """

    # Whether `contract` is linear in the entries and linear in the inputs. If so, the loop may
    # exponentiate both and use the faster `Probabilities` semiring.
    is_bilinear: ClassVar[bool] = False

    def per_unit(self, port: Port, values: Array) -> Array:
        """Give each unit its factor's values: (factors or 1, ...) becomes (steps, units, ...)."""
        return rows_at(values, port.rows)  # values[port.rows]; padding reads row 0

    def entries(self, port: Port, entries: Array) -> Array:
        """Arrange (factors or 1, entries, lanes) scores as (steps, units, ..., lanes)."""
        return self.per_unit(port, entries)

    def sources(self, port: Port, slots: PerSlot) -> Array:
        """(steps, units, positions read): the rows of the stored messages that each unit reads.

        `slots` gives the row of every slot's message. By default a slot reads the messages at its
        factor's other positions.
        """
        return port.sources

    def inputs(self, port: Port, step: Scalar, messages: Array) -> Array:
        """Prepare the (units, positions read, states, lanes) messages for `contract`.

        The messages and the result are scores, whichever semiring `contract` will use.
        """
        return messages

    def contract(
        self, ring: Semiring, port: Port, step: Scalar, entries: Array, inputs: Array
    ) -> OfSlots:
        """The (width, states, lanes) messages μ in the slots of schedule step number `step`.

        `inputs` are for this schedule step alone. `entries` are for all of them, so that each
        kernel can slice them in the way that compiles best.
        """
        raise NotImplementedError


def _in_each_lane(
    messages: MessageFunction, ring: Semiring, entries: Array, incoming: Array
) -> Array:
    """Map `messages` over the last axis of the entries, the incoming messages and any temperature.

    A last axis of size 1 is broadcast.
    """
    # `LogDomain`, which is sum-product on scores, is the only semiring with a temperature.
    temperatures = (ring.temperature,) if isinstance(ring, LogDomain) else ()
    arrays = entries, incoming, *temperatures
    lanes = max(x.shape[-1] for x in arrays)

    def one_lane(entries: Array, incoming: Array, *temperature: Array) -> Array:
        return messages(LogDomain(*temperature) if temperature else ring, entries, incoming)

    broadcast = (jnp.broadcast_to(x, (*x.shape[:-1], lanes)) for x in arrays)
    return jax.vmap(one_lane, -1, -1)(*broadcast)


@dataclass(frozen=True)
class SlotBySlot(Kernel):
    """For each slot, compute all of its factor's messages, and keep the one at its position."""

    messages: MessageFunction

    def inputs(self, port: Port, step: Scalar, messages: Array) -> Array:
        """Spread the messages from each slot's other positions over all of its factor's positions.

        The slot's own position gets a copy of another message, which does not affect its μ.
        """
        positions = jnp.arange(messages.shape[1] + 1, dtype=jnp.int32)[None]
        is_after_slot = positions > at_step(port.positions, step)[:, None]
        source = positions - is_after_slot.astype(jnp.int32)
        return jnp.take_along_axis(messages, source[..., None, None], 1, mode="clip")

    def contract(
        self, ring: Semiring, port: Port, step: Scalar, entries: Array, inputs: Array
    ) -> OfSlots:
        """Each slot's μ. `at_step(x, i)` is `x[i]`, and `at_slots(x, i, j)` is `x[i, j]`."""
        mu = _in_each_lane(self.messages, ring, at_step(entries, step), inputs)
        return at_slots(mu, jnp.arange(len(mu), dtype=jnp.int32), at_step(port.positions, step))


@dataclass(frozen=True)
class FactorByFactor(Kernel):
    """In each schedule step, compute every message of every factor, and keep the ones asked for.

    A high-arity factor has many slots in one schedule step, and `SlotBySlot` would repeat its work
    for each. Here a unit is a whole factor, which reads the messages at all of its positions.
    """

    messages: MessageFunction

    def per_unit(self, port: Port, values: Array) -> Array:
        """Repeat the values of all the factors for every schedule step."""
        num_steps = len(port.rows)
        return jnp.broadcast_to(values, (num_steps, *values.shape))

    def sources(self, port: Port, slots: PerSlot) -> Array:
        """(steps, factors, positions): every schedule step reads all the stored messages."""
        return self.per_unit(port, slots)

    def contract(
        self, ring: Semiring, port: Port, step: Scalar, entries: Array, inputs: Array
    ) -> OfSlots:
        """Compute μ in every slot, and pick out the slots of this schedule step."""
        mu = _in_each_lane(self.messages, ring, at_step(entries, step), inputs)
        factors, positions = at_step((port.rows, port.positions), step)
        return at_slots(mu, factors, positions)
