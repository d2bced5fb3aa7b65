"""Factors that list a score for every joint state, and what all kinds of factor share."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from latentsp.graphs.graph import UNARY, Axes, Graph
from latentsp.inference.elementary import MAX_UNROLLED
from latentsp.inference.semirings import LogDomain, Probabilities, Semiring
from latentsp.pytree import pytree, static


class Child(NamedTuple):
    """Where a node sits in a factor."""

    axes: Axes  # of the factor's table
    shape: Axes  # of the node's layer; its messages are flattened from this


Layout = dict[str, tuple[Child, ...]]  # layer -> the child at each position
Incoming = dict[str, Array]  # layer -> (rows, positions, states, *lanes)


def layer_shape(graph: Graph, layer: str) -> Axes:
    return (graph.max_states,) if layer == UNARY else graph.groups[layer].shape


def layout_of(graph: Graph, group: str) -> Layout:
    return {
        layer: tuple(Child(axes, layer_shape(graph, layer)) for axes in positions)
        for layer, positions in graph.groups[group].axes.items()
    }


def without(layout: Layout, layer: str, position: int) -> Layout:
    return layout | {layer: layout[layer][:position] + layout[layer][position + 1 :]}


def resize(x: Array, shape: Axes, fill: float = 0) -> Array:
    """Crop or pad the axes that follow the first."""
    if x.shape[1 : 1 + len(shape)] == shape:
        return x
    change = [(0, size - own, 0) for size, own in zip(shape, x.shape[1:], strict=False)]
    rest = [(0, 0, 0)] * (x.ndim - 1 - len(shape))
    return lax.pad(x, jnp.array(fill, x.dtype), [(0, 0, 0), *change, *rest])


def _contract(ring: Semiring, matrix: Array, vector: Array, axis: int) -> Array:
    """Total each matrix, weighted by its vector, over axis 1 or 2. Axis 1 is faster."""
    size = vector.shape[1]
    if isinstance(ring, Probabilities) and matrix.shape[3:] == (1,) and size > MAX_UNROLLED:
        return jnp.einsum(
            "rjk,rjl->rkl", matrix[..., 0].swapaxes(1, axis), vector, precision="highest"
        )
    if size > MAX_UNROLLED or (isinstance(ring, LogDomain) and size > 2):
        return ring.total(ring.times(matrix, jnp.expand_dims(vector, 3 - axis)), axis)
    # Slicing before multiplying keeps XLA from storing the K² products.
    parts = (lax.index_in_dim(matrix, j, axis, keepdims=False) for j in range(size))
    return ring.plus(*(ring.times(part, vector[:, j, None]) for j, part in enumerate(parts)))


@pytree
class Table:
    """Dense scores."""

    values: Array  # (rows or 1, *shape, *lanes)
    shape: Axes = static()

    def _spread(self, message: Array, child: Child) -> Array:
        """Give a child's (rows, states, *lanes) message the table's axes."""
        rows, lanes = len(message), message.shape[2:]
        message = message.reshape(rows, *child.shape, *lanes)
        message = resize(message, tuple(self.shape[axis] for axis in child.axes))
        order = sorted(range(len(child.axes)), key=child.axes.__getitem__)
        message = jnp.moveaxis(message, [1 + i for i in order], range(1, 1 + len(order)))
        sizes = (size if axis in child.axes else 1 for axis, size in enumerate(self.shape))
        return message.reshape(rows, *sizes, *lanes)

    def joint(self, ring: Semiring, incoming: Incoming, layout: Layout) -> Array:
        """θ_p + Σ λ, for every joint state."""
        terms = self.values
        for layer, children in layout.items():
            for position, child in enumerate(children):
                terms = ring.times(terms, self._spread(incoming[layer][:, position], child))
        return terms

    def message(self, ring: Semiring, others: Incoming, layout: Layout, target: Child) -> Array:
        """μ: the joint scores given the `others`, totalled onto the target's states."""
        if len(self.shape) == 2 and list(layout) == [UNARY]:
            other = 1 - target.axes[0]
            vector = resize(others[UNARY][:, 0], (self.shape[other],))
            result = _contract(ring, self.values, vector, 1 + other)
            lanes = result.shape[2:]
        else:
            terms = self.joint(ring, others, layout)
            kept = len(target.axes)
            terms = jnp.moveaxis(terms, [1 + axis for axis in target.axes], range(1, 1 + kept))
            lanes = terms.shape[1 + len(self.shape) :]
            summed = math.prod(terms.shape[1 + kept : 1 + len(self.shape)])
            result = ring.total(terms.reshape(*terms.shape[: 1 + kept], summed, *lanes), 1 + kept)
        result = resize(result, target.shape, ring.one)
        return result.reshape(len(result), math.prod(target.shape), *lanes)

    def messages(self, ring: Semiring, incoming: Incoming, layout: Layout) -> Array:
        """μ for each of the factor's variables, as (rows, arity, states, *lanes)."""
        results = []
        for position, child in enumerate(layout[UNARY]):
            others = incoming | {UNARY: jnp.delete(incoming[UNARY], position, 1)}
            results.append(self.message(ring, others, without(layout, UNARY, position), child))
        return jnp.stack(results, 1)

    def total(self, ring: Semiring, incoming: Incoming, layout: Layout) -> Array:
        """The total over all joint states, as (rows,)."""
        terms = self.joint(ring, incoming, layout)
        return ring.total(terms.reshape(len(terms), math.prod(self.shape)), 1)

    def mirror(self) -> "Table":
        """A square table as its second variable sees it."""
        return Table(self.values.swapaxes(1, 2), self.shape)

    def dense(self, shape: Axes) -> Array:
        return self.values
