"""Cut the sweeps of graphs that are stacked into steps of one width, with little padding.

A sweep of message passing updates the nodes (variables, and any regions inside factors) colour by
colour, where nodes of one colour share no factor. It runs as *steps* of a compiled loop, all padded
to the widest. A node's *load* is its number of messages. In a small graph the colours' loads differ
a lot, so with a step for each colour half the work would be padding.

But a node need only wait for its own neighbours of lower colours, and any order that respects this
gives the same messages. So each step is filled with nodes that are ready, whatever their colours,
first those with the longest chain of nodes waiting for them. This is list scheduling (Hu, 1961).
"""

from collections.abc import Sequence

import numpy as np

from latentsp.graphs.skeleton import Skeleton

WIDENING = 1.05  # the factor between one width that is tried and the next


def _precedences(skeletons: Sequence[Skeleton], colours: np.ndarray) -> np.ndarray:
    """(2, pairs): a node, and one that waits for it. Nodes are numbered through all the graphs."""
    pairs = [np.zeros((2, 0), int)]
    offsets = skeletons[0].num_nodes * np.arange(len(skeletons))[:, None, None]
    # A skeleton is a graph's index arrays. It holds the factors in families, whose `children` are
    # (factors, positions): each factor's nodes, or -1.
    for families in zip(*(skeleton.families for skeleton in skeletons), strict=True):
        children = np.stack([family.children for family in families])
        nodes = np.where(children >= 0, children + offsets, -1).reshape(-1, children.shape[-1])
        # Each node of a factor waits for the one before it in the order of their colours.
        order = np.argsort(np.where(nodes >= 0, colours[nodes], -1), axis=1)
        nodes = np.take_along_axis(nodes, order, 1)
        consecutive = np.stack([nodes[:, :-1].ravel(), nodes[:, 1:].ravel()])
        pairs.append(consecutive[:, consecutive[0] >= 0])
    return np.concatenate(pairs, 1)


def list_schedule(skeletons: Sequence[Skeleton], num_steps: int) -> np.ndarray:
    """(graphs, nodes) each node's step, out of `num_steps` that are as narrow as could be found.

    The skeletons must have one shape, no high-arity factor, and no more colours than steps.
    """
    colours = np.concatenate([skeleton.colours for skeleton in skeletons])
    earlier, later = _precedences(skeletons, colours)
    chain_lengths = np.zeros(len(colours), int)
    # Colours rise along a chain of waiting nodes, so this many passes find the longest.
    for _ in range(colours.max(initial=0)):
        np.maximum.at(chain_lengths, earlier, chain_lengths[later] + 1)
    loads = np.stack([np.maximum(skeleton.degrees, 1) for skeleton in skeletons])
    priority = np.lexsort((-loads, -chain_lengths.reshape(loads.shape)))

    # Start from a lower bound on a step's load, and widen it until every node gets a step.
    width = max(loads.sum(1).max() / num_steps, loads.max())
    while True:
        width *= WIDENING
        steps = np.full(loads.shape, -1, np.int32)
        for step in range(num_steps):
            is_waiting = steps.ravel() < 0
            is_ready = is_waiting.copy()
            is_ready[later[is_waiting[earlier]]] = False
            # In each graph, take the ready nodes in order of priority until the step is full.
            ready_loads = np.take_along_axis(is_ready.reshape(loads.shape) * loads, priority, 1)
            graphs, ranks = np.nonzero((ready_loads > 0) & (ready_loads.cumsum(1) <= width))
            steps[graphs, priority[graphs, ranks]] = step
        if steps.min() >= 0:
            return steps
