"""What is stored of a graph, and how the rest is worked out again on loading.

A file holds a graph's variables and factors. It omits the skeleton (the arrays that order the
algorithms' computations), so that a later release is free to lay that out differently.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from latentsp.core.pytree import signature
from latentsp.graphs.graph import Graph
from latentsp.graphs.layout import laid_out_again

# The fields that a file omits: the skeleton, which factors share an array in it, and the order of
# exact elimination. `laid_out_again` computes all three from the others.
_PLANNED = ("skeleton", "families", "elimination_order")


def stored_fields(graph: Graph) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(graph))
    return {name: getattr(graph, name) for name in names if name not in _PLANNED}


def are_equal(first: Any, second: Any) -> bool:
    """Whether two pytrees have the same structure and the same values."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return signature(first) == signature(second) and all(np.array_equal(*pair) for pair in pairs)


def stacked(graphs: Sequence[Graph]) -> Graph:
    """Graphs of one shape as a single `Graph`, whose arrays have an extra first axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *graphs)


def plan_in_place(graphs: Sequence[Graph]) -> None:
    """Give the graphs that were read from one file the fields that it omits.

    Graphs that were padded to one shape are planned together, so that they can still be stacked.
    They are changed in place, because the loaded value already refers to them.
    """
    together: dict[Any, list[Graph]] = {}
    for graph in graphs:
        # `is_one_of_many` marks a graph that was padded to match others, which then have the same
        # `signature`: static fields and array shapes. A graph with two axes of state counts is a
        # stack already, and is planned alone.
        is_padded = graph.is_one_of_many and graph.num_states.ndim == 1
        together.setdefault(signature(graph) if is_padded else id(graph), []).append(graph)
    for alike in together.values():
        if len(alike) == 1:
            planned = [laid_out_again(alike[0])]
        else:
            stack = laid_out_again(stacked(alike))
            planned = [jax.tree.map(operator.itemgetter(i), stack) for i in range(len(alike))]
        for graph, complete in zip(alike, planned, strict=True):
            # A graph is frozen, hence `vars`. Planning one alone clears its flag, so keep that.
            vars(graph).update(vars(complete), is_one_of_many=graph.is_one_of_many)
