"""The settings of the message loop, and what it hands back for a warm start."""

from typing import Any

import jax
import numpy as np

from latentsp.graphs.graph import Graph
from latentsp.inference.status import is_concrete
from latentsp.inference.tables import layer_shape
from latentsp.pytree import pytree, static


@pytree
class Solver:
    """When to stop passing messages. Changing the first two fields does not recompile.

    Attributes:
        max_sweeps: the most sweeps to take; a sweep updates every message once.
        tolerance: stop once no belief differs from a parent's marginal by more than this.
            With 0, exactly `max_sweeps` sweeps are taken, and there is no annealing.
        unroll: if given, take exactly this many plain sweeps instead, and differentiate marginals
            through them. Otherwise marginals are differentiated implicitly, at the fixed point.
    """

    max_sweeps: Any = 2000
    tolerance: Any = 1e-4
    unroll: int | None = static(default=None)


@pytree
class Messages:
    """An opaque warm start. Exact inference on a forest needs none, and leaves it empty."""

    arrays: dict[str, Any]  # layer -> (slots, states)


def check_solver(solver: Solver) -> Solver:
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be a Solver; got {type(solver).__name__}")
    if is_concrete(solver.max_sweeps) and not (
        np.asarray(solver.max_sweeps).dtype.kind in "iu" and 1 <= solver.max_sweeps < 2**31
    ):
        raise ValueError(f"max_sweeps must be a positive integer; got {solver.max_sweeps}")
    if is_concrete(solver.tolerance) and not solver.tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more; got {solver.tolerance}")
    if solver.unroll is not None and not (isinstance(solver.unroll, int) and solver.unroll >= 1):
        raise ValueError(f"unroll must be a positive integer; got {solver.unroll}")
    as_array = jax.numpy.asarray
    return Solver(
        as_array(solver.max_sweeps, "int32"), as_array(solver.tolerance, float), solver.unroll
    )


def message_shapes(graph: Graph) -> dict[str, tuple[int, int]]:
    return {
        layer: (graph.sweep.num_slots(layer), int(np.prod(layer_shape(graph, layer))))
        for layer in graph.layers
    }


def check_messages(graph: Graph, messages: Messages | None) -> Messages:
    if messages is None:
        return Messages({})
    if not isinstance(messages, Messages):
        raise TypeError(f"messages must be an earlier result's; got {type(messages).__name__}")
    shapes = {layer: array.shape for layer, array in messages.arrays.items()}
    if shapes and shapes != message_shapes(graph):
        raise ValueError(
            f"these messages come from another graph: their shapes are {shapes}, "
            f"expected {message_shapes(graph)}"
        )
    return messages
