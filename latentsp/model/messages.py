"""Messages as users hold and save them, and their conversion to and from the algorithms' arrays.

Users hold them by *group*, a named set of factors, in an order that no schedule of updates affects.
The algorithms take them by *family*, a set of groups that `pack_rows` joins into one array.

A factor has a message at each *position*: one for each of its variables, and in a region graph one
for each *inner region*, a smaller set of variables inside it that gets messages as a variable does.
Every message is padded to `graph.node_states`, the most states that any of those has.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from latentsp.core.arrays import namespace, resize
from latentsp.core.axes import Axes, HostOrDevice, Incoming
from latentsp.core.pytree import pytree
from latentsp.graphs.graph import Graph
from latentsp.model.packing import pack_rows, unpack_rows

# A cold start passes zeros in the shape of real messages, so that it shares a compiled program with
# a warm start. Above this many entries, memory matters more, and one row of zeros stands for all.
MAX_ZEROS = 2**25


@pytree
class Messages:
    """An opaque warm start, from `infer`. Exact inference needs none, and leaves it empty.

    It is a pytree with no public attributes. One whose shapes do not fit the graph raises a
    `ValueError` where it is used.

    >>> import latentsp as lsp
    >>> graph = lsp.chain(3, 2)
    >>> earlier = lsp.infer(graph, {"edges": [[1.0, 0], [0, 1]]})
    >>> later = lsp.infer(graph, {"edges": [[1.1, 0], [0, 1]]}, messages=earlier.messages)
    >>> bool(later.converged)
    True
    """

    arrays: dict[str, HostOrDevice]  # group -> (factors, positions, states)


# Converters for messages that an older release saved. `latentsp.io` adds one for each old layout.
# A converter returns None for messages in any other layout.
MIGRATIONS: list[Callable[[Graph, Messages], Messages | None]] = []


@pytree
class WithMultipliers(Messages):
    """The warm start of a problem with `Shares`, which bound the fraction in each state."""

    # (states + 1,) the Lagrange multiplier of each state's bounds. The last number scales the
    # curvature that the search for the multipliers assumes, and is 0 for a cold start.
    multipliers: HostOrDevice


def with_multipliers(messages: Messages, multipliers: HostOrDevice | None) -> Messages:
    return messages if multipliers is None else WithMultipliers(messages.arrays, multipliers)


def pack_multipliers(graph: Graph, messages: Messages, dtype: DTypeLike) -> HostOrDevice:
    """The multipliers to start from: those that came with the messages, or else zeros."""
    if not isinstance(messages, WithMultipliers):
        return np.zeros(graph.node_states + 1, dtype)
    if messages.multipliers.shape != (graph.node_states + 1,):
        raise ValueError("these messages come from another graph, with other numbers of states")
    return messages.multipliers.astype(dtype)


def message_shapes(graph: Graph) -> dict[str, Axes]:
    """(factors, positions, states) for each group that sends messages.

    `graph.factors` names those groups. `group.axes` lists the positions of a factor's variables
    under one key, and those of its inner regions under others.
    """
    shapes: dict[str, Axes] = {}
    for name in graph.factors:
        group = graph.groups[name]
        positions = sum(map(len, group.axes.values()))  # a factor's variables and inner regions
        shapes[name] = (group.size, positions, graph.node_states)
    return shapes


def zero_messages(graph: Graph, dtype: DTypeLike) -> Messages:
    return Messages({name: np.zeros(shape, dtype) for name, shape in message_shapes(graph).items()})


def check_messages(graph: Graph, messages: Messages | None) -> Messages:
    """Check a user's warm start, and convert it if it has an old layout. None gives no messages."""
    if messages is None:
        return Messages({})
    if not isinstance(messages, Messages):
        raise TypeError(f"messages must be an earlier result's; got {type(messages).__name__}")
    for migrated in MIGRATIONS:
        messages = migrated(graph, messages) or messages
    shapes = {name: array.shape for name, array in messages.arrays.items()}
    if shapes and shapes != message_shapes(graph):
        raise ValueError(
            f"these messages come from another graph: their shapes are {shapes}, "
            f"expected {message_shapes(graph)}"
        )
    return messages


def pack_messages(graph: Graph, messages: Messages, dtype: DTypeLike) -> tuple[Incoming, ...]:
    """Each family's (factors, positions, states) messages, or zeros for a cold start."""
    if messages.arrays:
        return tuple(x.astype(dtype) for x in pack_rows(graph, messages.arrays))
    # A family's `children` are the (factors, positions) indices of the messages' receivers.
    shapes = [(*family.children.shape, graph.node_states) for family in graph.skeleton.families]
    if sum(map(math.prod, shapes)) > MAX_ZEROS:
        shapes = [(1, *shape[1:]) for shape in shapes]
    return tuple(namespace(graph).zeros(shape, dtype) for shape in shapes)


def unpack_messages(graph: Graph, families: Sequence[Incoming]) -> Messages:
    """Undo `pack_messages`. An exact algorithm gives no arrays, and the result is then empty."""
    shapes = message_shapes(graph)
    rows = unpack_rows(graph, families) if families else {}
    return Messages({name: resize(x, shapes[name]) for name, x in rows.items()})
