"""Factors that list a score for every joint state. A factor's *entries* are its table, flattened.

A factor exchanges messages with one node at each *position*: first its variables and then, in a
region graph, the inner regions that it contains. A `Form` holds the table's shape, and for each
position a `Child` that says which of the table's axes that node spans. A *slot* is one position of
one factor, a *port* is a run of positions whose messages are computed together, and *lanes* are
problems that are solved side by side. `ring` is the semiring: `MaxPlus` for max-product, or
sum-product on scores (`LogDomain`) or on their exponentials.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.core.arrays import at_slots, at_step, namespace, resize
from latentsp.core.axes import Axes, Entries, HostOrDevice, Incoming, OfSlots, PerFactor, Scalar
from latentsp.core.numerics import MAX_UNROLLED, over_first
from latentsp.core.pytree import pytree, static
from latentsp.core.semirings import LogDomain, MaxPlus, Semiring, softmax, softmax_over_first
from latentsp.factors.base import Factor, resize_states
from latentsp.factors.kernels import Kernel
from latentsp.graphs.skeleton import Child, Form, Port

# A sum or maximum over up to this many rows of a table is quicker unrolled, as one fused loop, than
# as a reduction. A log-sum-exp has the lower limit MAX_UNROLLED.
MAX_UNROLLED_ROWS = 8


def _strides(shape: Axes) -> list[int]:
    """How far one step along each axis moves in a flattened array of this shape."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _child_strides(child: Child, arity: int) -> list[int]:
    """Strides that turn a table's joint state into a child's state: 0 on axes that it lacks."""
    strides = dict(zip(child.axes, _strides(child.shape), strict=True))
    return [strides.get(axis, 0) for axis in range(arity)]


def _flat_index(states: HostOrDevice, strides: list[int] | HostOrDevice) -> HostOrDevice:
    """The dot product of (..., arity) joint states with strides that broadcast against them."""
    xp = namespace(states, strides)
    strides = xp.asarray(strides, np.int32)
    strides = strides.reshape((1,) * (states.ndim - strides.ndim) + strides.shape)
    return (states.astype(np.int32) * strides).sum(-1, dtype=np.int32)


@dataclass(frozen=True)
class TileKernel(Kernel):
    """Computes the messages of dense tables, with each slot's table rearranged as a *tile*.

    A tile is a matrix with a column for each state of the slot's node, and a row for each joint
    state of the factor's other variables. The slot's message adds the other nodes' messages to the
    tile, and reduces over the rows. Tiles are padded with -inf to one shape, so one reduction
    serves all the `positions` of a port, which are consecutive.

    The message-passing loop calls `entries` once. Then for each *schedule step*, a set of nodes
    that are updated together, it calls `inputs` and `contract`. `port.rows` and `port.positions`
    are (steps, slots), and hold each slot's factor and its position there.
    """

    form: Form
    positions: Axes

    is_bilinear = True  # linear in the entries and the inputs, so the loop may exponentiate both

    def _joint_states(self) -> Array:
        """(positions, rows, columns, arity): the table's joint state at each place of each tile."""
        row_shape, column_shape = self.form.tile(self.positions)  # large enough for every position
        shape = (*row_shape, *column_shape)
        # Unravel each place into indices on the tile's axes: the other variables, then the node's.
        places = jnp.arange(self.form.tile_size(self.positions), dtype=jnp.int32)[:, None]
        indices = places // np.array([_strides(shape)], np.int32) % np.array([shape], np.int32)
        # For each position, put those indices back in the order of the table's axes.
        table_axes = [(*self.form.others(j), *self.form.children[j].axes) for j in self.positions]
        states = indices[:, np.argsort(table_axes).astype(np.int32)].swapaxes(0, 1)
        return states.reshape(len(table_axes), math.prod(row_shape), math.prod(column_shape), -1)

    def tiles(self, entries: Array) -> Array:
        """Turn (factors, entries, lanes) tables into (factors, positions, rows, columns, lanes)."""
        shape = self.form.shape
        if self.positions == (0, 1) and shape == (shape[0],) * 2:
            # A square table's tiles are its transpose and itself, which is quicker than a gather.
            square = entries.reshape(len(entries), *shape, entries.shape[-1])
            return jnp.stack([square.swapaxes(1, 2), square], 1)
        states = self._joint_states()
        is_inside = (states < np.array(shape, np.int32)[None, None, None]).all(-1)
        tiles = jnp.take(entries, _flat_index(states, _strides(shape)), 1, mode="clip")
        return jnp.where(is_inside[None, ..., None], tiles, -jnp.inf)

    def entries(self, port: Port, entries: Array) -> Array:
        """(steps, slots, rows, columns, lanes): the tile of each slot in each schedule step."""
        return at_slots(self.tiles(entries), port.rows, port.positions - self.positions[0])

    def sum_of_others(self, positions: HostOrDevice, messages: Array) -> Array:
        """For each slot, the sum of the messages from its factor's other nodes, laid out as a tile.

        `positions` is (slots,), and `messages` is (slots, other positions, states, lanes). The
        result is (slots, rows, columns or 1, lanes).
        """
        slots, lanes = len(messages), messages.shape[-1]
        if self.form.regions:
            # An inner region may span any of the tile's axes. So find the state of each other node
            # at each place of the tile, and gather that node's message there.
            strides = np.array([_child_strides(c, self.form.arity) for c in self.form.children])
            other_strides = np.stack([np.delete(strides, j, 0) for j in self.positions])
            states = _flat_index(self._joint_states()[:, None], other_strides[:, :, None, None])
            states = states[positions - self.positions[0]]  # (slots, other nodes, rows, columns)
            flat = states.reshape(*states.shape[:2], -1, 1)
            terms = jnp.take_along_axis(messages, flat, 2, mode="clip")
            return terms.sum(1).reshape(slots, *states.shape[2:], lanes)
        # Each other node is one variable, so the rows are the outer sum of their messages.
        row_shape, _ = self.form.tile(self.positions)
        total = None
        for other, size in enumerate(row_shape):
            message = resize_states(messages[:, other], size, 1)[:, None]
            total = message if total is None else total + message
            total = total.reshape(slots, total.shape[1] * size, 1, lanes)
        assert total is not None
        return total

    def inputs(self, port: Port, step: Scalar, messages: Array) -> Array:
        """`sum_of_others` for the slots of schedule step number `step`."""
        return self.sum_of_others(at_step(port.positions, step), messages)

    def contract(
        self, ring: Semiring, port: Port, step: Scalar, entries: Array, inputs: Array
    ) -> OfSlots:
        """Multiply this schedule step's tiles by the other nodes' messages, and sum the rows."""
        _, slots, rows, *columns_and_lanes = entries.shape
        if rows > (MAX_UNROLLED if isinstance(ring, LogDomain) else MAX_UNROLLED_ROWS):
            return ring.total(ring.times(at_step(entries, step), inputs), 1)

        def row(j: int) -> Array:
            """`entries[step, :, j]` as one slice. XLA does not vectorise a slice of a slice."""
            start = [step, *np.array([0, j, 0, 0], np.int32)]
            sizes = (1, slots, 1, *columns_and_lanes)
            sliced = lax.dynamic_slice(entries, start, sizes, allow_negative_indices=False)
            return sliced.reshape(slots, *columns_and_lanes)

        return ring.plus(*(ring.times(row(j), inputs[:, j]) for j in range(rows)))


@pytree
class Table(Factor):
    """Dense scores. A plain array in a user's potentials is wrapped in one of these.

    The algorithms call the underscored methods that override those of `Factor`. In these,
    `incoming` holds the (factors, positions, states) messages λ from the nodes.
    """

    scores: HostOrDevice  # (factors, *form.shape), or form.shape if all factors have one table
    form: Form = static()

    @classmethod
    def of_shape(cls, scores: HostOrDevice, shape: Axes) -> "Table":
        """Tables of this shape, with no inner regions and with all positions in one port."""
        return cls(scores, Form(shape, (), (tuple(range(len(shape))),)))

    def _row_shape(self, shape: Axes) -> Axes:
        """The shape of one factor's parameters, which here are its whole table."""
        return shape

    def _entry_of(self, states: HostOrDevice, count: int) -> HostOrDevice:
        """The index in the flattened table of each (..., arity) joint state."""
        return _flat_index(states, _strides(self.form.shape))

    def _node_states(self, states: Array) -> Array:
        """The variables' (factors, arity) states, and then the state of each inner region.

        An inner region is a set of variables inside a factor. Its states are their joint states.
        """
        inner = (_flat_index(states, _child_strides(c, self.form.arity)) for c in self.form.regions)
        return jnp.column_stack([states, *inner])

    def _kernel(self, form: Form, port: int) -> Kernel:
        """The code that the message-passing loop runs for port number `port`."""
        if form.is_high_arity:  # tiles would copy an already huge table for every position
            return super()._kernel(form, port)
        return TileKernel(form, form.ports[port])

    def _messages_at(
        self, positions: Axes, ring: Semiring, entries: Entries, incoming: Incoming
    ) -> Array:
        """(factors, len(positions), states): each factor's messages to the nodes at `positions`.

        Every (factor, position) pair is a slot of the tile kernel, which gets a single lane.
        """
        kernel = TileKernel(self.form, positions)
        factors, num_positions, states = incoming.shape
        slots = factors * len(positions)
        every_position = np.arange(num_positions, dtype=np.int32)
        others = np.array([np.delete(every_position, j) for j in positions])
        # For both ends of a pair, reversing does the work of the gather.
        messages = incoming[:, ::-1] if others.tolist() == [[1], [0]] else incoming[:, others]
        messages = messages.reshape(slots, num_positions - 1, states, 1)
        inputs = kernel.sum_of_others(np.tile(np.array(positions, np.int32), factors), messages)
        tiles = kernel.tiles(entries[..., None])
        tiles = jnp.broadcast_to(tiles, (factors, *tiles.shape[1:]))
        tiles = tiles.reshape(slots, *tiles.shape[2:])
        if isinstance(ring, LogDomain) and len(ring.temperature) > 1:
            ring = LogDomain(jnp.repeat(ring.temperature, len(positions)))  # one for each slot
        mu = ring.total(ring.times(tiles[..., 0], inputs[..., 0]), 1)
        return resize_states(mu.reshape(factors, len(positions), mu.shape[-1]), states)

    def _messages(self, ring: Semiring, entries: Entries, incoming: Incoming) -> Incoming:
        """The (factors, positions, states) messages from the factors to all their nodes."""
        by_port = [self._messages_at(port, ring, entries, incoming) for port in self.form.ports]
        return jnp.hstack(by_port)

    def _across(self, entries: Array, given: Array, is_first: Array) -> Array:
        """The max-product message out of one end of a pair, from that `given` to the other end."""
        table = entries.reshape(*self.form.shape, -1)
        # The axes are (states of the given end, states of the receiving end, factors).
        scores = given[:, None] + jnp.where(is_first, table, table.swapaxes(0, 1))
        return MaxPlus().total(scores[None], 1)[0]

    def _joint_scores(self, entries: Entries, incoming: Incoming) -> Entries:
        """θ_p + Σ λ: each factor's table plus all its incoming messages, as (factors, entries)."""
        shape = self.form.shape
        joint = entries.reshape(len(entries), *shape)
        for position, child in enumerate(self.form.children):
            # Give the message an axis for each of the node's variables, of the table's sizes and in
            # the table's order. Then broadcast it along the table's other axes.
            message = resize_states(incoming[:, position], math.prod(child.shape))
            sizes = [shape[axis] for axis in child.axes]
            message = resize(message.reshape(len(message), *child.shape), (len(message), *sizes))
            message = message.transpose(0, *(1 + np.argsort(child.axes)).tolist())
            other_axes = [1 + axis for axis in self.form.others(position)]
            joint = joint + jnp.expand_dims(message, other_axes)
        return joint.reshape(len(joint), math.prod(shape))

    def _total(self, ring: Semiring, entries: Entries, incoming: Incoming) -> PerFactor:
        """For each factor, the semiring's sum of θ_p + Σ λ over its joint states."""
        return ring.total(self._joint_scores(entries, incoming), 1)

    def _beliefs(self, temperature: PerFactor, entries: Entries, incoming: Incoming) -> Entries:
        """The (factors, entries) probabilities ∝ exp((θ_p + Σ λ) / temperature)."""
        return softmax(self._joint_scores(entries, incoming), temperature)[0]

    def _read(
        self, temperature: Array, entries: Array, incoming: Array
    ) -> tuple[Array, Array, Array | tuple[Array, ...]]:
        """Each factor's soft maximum, its belief, and the belief's marginal at each position.

        All come from one softmax of the table plus the (positions, states, lanes, factors) incoming
        messages. Every array ends in the axes (lanes, factors).
        """
        if self.form.regions:  # the code below takes each node to be one axis of the table
            return super()._read(temperature, entries, incoming)
        shape = self.form.shape
        _, states, *lanes_and_factors = incoming.shape
        joint = entries.reshape(*shape, *entries.shape[1:])
        for axis, size in enumerate(shape):
            joint += jnp.expand_dims(incoming[axis, :size], self.form.others(axis))
        beliefs, total = softmax_over_first(joint.reshape(-1, *lanes_and_factors), temperature)

        def marginal(axis: int) -> Array:
            """Sum out the table's earlier axes and then its later ones, and pad the states."""
            table = beliefs.reshape(math.prod(shape[:axis]), shape[axis], -1, *lanes_and_factors)
            without_earlier = over_first(lax.add, table)  # sums over the first axis
            return resize(over_first(lax.add, without_earlier.swapaxes(0, 1)), [states])

        return total, beliefs, tuple(map(marginal, range(len(shape))))
