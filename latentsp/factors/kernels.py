"""How the loop computes μ for the slots of one step, with lanes.

A *unit* is what a kernel works on: a slot, or for `FactorByFactor` a whole factor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from latentsp.core.arrays import at_slots, at_step, rows_at
from latentsp.core.axes import OfSlots, Scalar
from latentsp.core.semirings import LogDomain, Semiring
from latentsp.graphs.skeleton import Port


class Kernel:
    # Whether `contract` is linear in the entries and in its inputs, and so can use probabilities.
    is_bilinear: ClassVar[bool] = False

    def per_unit(self, port: Port, values: Array) -> Array:
        """(steps, units, ...) from (factors or 1, ...)."""
        return rows_at(values, port.rows)

    def entries(self, port: Port, entries: Array) -> Array:
        """Each unit's entries, from (factors or 1, entries, lanes), as `contract` wants them."""
        return self.per_unit(port, entries)

    def sources(self, port: Port, slots: Array) -> Array:
        """(steps, units, positions read): the stored messages that each unit reads."""
        return port.sources

    def inputs(self, port: Port, step: Scalar, messages: Array) -> Array:
        """Combine the (units, positions read, states, lanes) messages, as scores."""
        return messages

    def contract(
        self, ring: Semiring, port: Port, step: Scalar, entries: Array, inputs: Array
    ) -> OfSlots:
        """μ from every step's entries, of which a kernel slices this step's as suits it."""
        raise NotImplementedError


def _in_each_lane(messages: Callable, ring: Semiring, entries: Array, incoming: Array) -> Array:
    temperatures = (ring.temperature,) if isinstance(ring, LogDomain) else ()
    arrays = entries, incoming, *temperatures
    lanes = max(x.shape[-1] for x in arrays)

    def one_lane(entries: Array, incoming: Array, *temperature: Array) -> Array:
        return messages(LogDomain(*temperature) if temperature else ring, entries, incoming)

    spread = (jnp.broadcast_to(x, (*x.shape[:-1], lanes)) for x in arrays)
    return jax.vmap(one_lane, -1, -1)(*spread)


@dataclass(frozen=True)
class SlotBySlot(Kernel):
    """For each slot, compute all of its factor's messages, and keep one."""

    messages: Callable

    def inputs(self, port: Port, step: Scalar, messages: Array) -> Array:
        # A message does not depend on the input at its own position, so any will do there.
        positions = jnp.arange(messages.shape[1] + 1, dtype=jnp.int32)[None]
        source = positions - (positions > at_step(port.positions, step)[:, None]).astype(jnp.int32)
        return jnp.take_along_axis(messages, source[..., None, None], 1, mode="clip")

    def contract(
        self, ring: Semiring, port: Port, step: Scalar, entries: Array, inputs: Array
    ) -> OfSlots:
        mu = _in_each_lane(self.messages, ring, at_step(entries, step), inputs)
        return at_slots(mu, jnp.arange(len(mu), dtype=jnp.int32), at_step(port.positions, step))


@dataclass(frozen=True)
class FactorByFactor(Kernel):
    """Compute all of the family's messages at once: a wide factor has many slots in one step."""

    messages: Callable

    def per_unit(self, port: Port, values: Array) -> Array:
        return jnp.broadcast_to(values, (len(port.rows), *values.shape))

    def sources(self, port: Port, slots: Array) -> Array:
        return self.per_unit(port, slots)

    def contract(
        self, ring: Semiring, port: Port, step: Scalar, entries: Array, inputs: Array
    ) -> OfSlots:
        return at_slots(
            _in_each_lane(self.messages, ring, at_step(entries, step), inputs),
            *at_step((port.rows, port.positions), step),
        )
