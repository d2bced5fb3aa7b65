"""Join a stack of loopy graphs into their disjoint union, so that one sweep serves them all.

The graphs are given as *skeletons*: the arrays of indices that the algorithms loop over. These hold
the factors in *families*, whose `children` are each factor's nodes (the variables or regions that
it sends messages to). A *sweep* updates every message once, in the steps of a *schedule*. It takes
the nodes colour by colour, and nodes of one colour share no factor.
"""

from dataclasses import replace

import numpy as np

from latentsp.core.sizes import padded_size
from latentsp.graphs.schedule import ScheduleSizes, assign_steps, make_schedule
from latentsp.graphs.skeleton import Skeleton


def disjoint_union(stack: Skeleton, ids: np.ndarray, states: int) -> Skeleton:
    """The skeleton of the union of the graphs `ids`, in that order, computed on the host.

    The arrays of `stack` have a first axis of graphs, and `states` is the length of a message.
    Nodes and factors keep their padding, so each graph has an equal part of every array, but the
    schedule passes no message for padding. Nodes keep their colours, so each graph is swept in the
    order that it would be alone.
    """

    def concatenated(x: np.ndarray) -> np.ndarray:
        return x[ids].reshape(len(ids) * x.shape[1], *x.shape[2:])

    def renumbered(children: np.ndarray) -> np.ndarray:
        """The factors' nodes, with each graph's nodes numbered after those of the graph before."""
        graph_of_factor = np.repeat(np.arange(len(ids), dtype=np.int32), children.shape[1])
        nodes = concatenated(children)
        return np.where(nodes >= 0, nodes + graph_of_factor[:, None] * stack.num_nodes, -1)

    # `rooted` and `as_root` count the spanning forests in which a node is a factor's parent, or a
    # root. Like the other values for each node or factor, they are the same in the union.
    families = (
        replace(family, children=renumbered(family.children), rooted=concatenated(family.rooted))
        for family in stack.families
    )
    union = Skeleton(
        families=tuple(families),
        is_variable=concatenated(stack.is_variable),
        colours=concatenated(stack.colours),
        rank=concatenated(stack.rank),
        degrees=concatenated(stack.degrees),
        as_root=concatenated(stack.as_root),
        num_regions=stack.num_regions[ids].sum(dtype=np.int32),  # variables plus factors
        num_forests=None,  # the graphs differ in it, so the union has no single number
        schedule=None,
        walk=None,  # only a forest has this order of computation
        has_long_sums=stack.has_long_sums,  # some node has very many messages to add up
    )
    # Round the sizes up, so that similar unions share a compiled program.
    assignment = assign_steps(union, states)
    steps, members, widths = assignment.sizes  # the steps, and the nodes and messages in each
    sizes = ScheduleSizes(steps, padded_size(members), tuple(map(padded_size, widths)))
    return replace(union, schedule=make_schedule(union, assignment, sizes))
