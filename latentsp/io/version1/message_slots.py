"""Where the first release kept each message, so that saved ones can be put in factor order.

A *slot* is one position of one factor, and holds the message from the node there. A *layer* is the
nodes of one shape: the variables, or some inner regions (sets of variables inside a factor). A
*group* is the factors under one name. A *port* is the slots whose messages were computed together,
and a schedule *step* is the nodes that were updated together.

That release stored each layer's messages as (slots, states), ordered by step and then by port. The
schedule depended on all the graphs that were padded together. This file is a frozen copy of that
numbering, constants included: never change it.
"""

from collections.abc import Sequence

import numpy as np

from latentsp.core.arrays import namespace, resize
from latentsp.core.axes import Axes
from latentsp.graphs.graph import Graph
from latentsp.graphs.indices import join, rank_within

_Port = tuple[str, str, Axes]  # a group of factors, a layer, and positions whose nodes are in it
_Steps = dict[str, np.ndarray]  # layer -> each node's schedule step
_Slots = dict[tuple[str, str], np.ndarray]  # (group, layer) -> (F, positions) rows; -1 for none


def _ports(graph: Graph) -> list[_Port]:
    """A port for each position; but one for all positions of a square or a high-arity factor."""
    ports: list[_Port] = []
    for name in graph.factors:  # the groups that have any factor
        group = graph.groups[name]
        is_one_port = group.is_high_arity or (group.arity == 2 and len(set(group.shape)) == 1)
        for layer, axes in group.axes.items():  # `axes` has an item for each position in the layer
            every = tuple(range(len(axes)))
            parts = [every] if is_one_port else [(position,) for position in every]
            ports += [(name, layer, part) for part in parts]
    return ports


def _targets(graph: Graph, port: _Port) -> np.ndarray:
    """The node of each of the port's slots, position after position; -1 if there is none."""
    name, layer, positions = port
    # `children[layer]` is (rows, positions) nodes, and `outer` marks the rows that are factors.
    nodes = graph.groups[name].children[layer].T[list(positions)]
    return np.where(graph.groups[name].outer, nodes, -1).ravel()


def _balanced_steps(graph: Graph, ports: list[_Port]) -> _Steps:
    """Split the nodes of each colour into schedule steps of about equal work.

    Nodes of one colour can be updated together. A node's work is 1 plus its number of messages.
    """
    work = {layer: np.ones(len(colours), int) for layer, colours in graph.colours.items()}
    for port in ports:
        nodes = _targets(graph, port)
        work[port[1]] += np.bincount(nodes[nodes >= 0], minlength=len(work[port[1]]))
    colours, load = (join(part[layer] for layer in graph.layers) for part in (graph.colours, work))
    per_colour = np.bincount(colours, load, minlength=1)
    num_steps = np.ceil(per_colour / max(per_colour.mean(), load.max(initial=1))).astype(int)
    # The nodes of a colour go to its steps in rotation, the busiest first.
    by_load = np.argsort(-load, kind="stable")
    rank = np.empty_like(by_load)
    rank[by_load] = rank_within(colours[by_load])  # numbers the nodes of each colour from 0
    steps = (np.cumsum(num_steps) - num_steps)[colours] + rank % num_steps[colours]
    splits = np.cumsum([len(work[layer]) for layer in graph.layers])[:-1]
    return dict(zip(graph.layers, np.split(steps, splits), strict=True))


def _num_steps(schedules: list[_Steps]) -> int:
    return 1 + max(int(x.max(initial=0)) for steps in schedules for x in steps.values())


def _numbering(graphs: Sequence[Graph]) -> tuple[list[_Slots], dict[str, int]]:
    """For each graph, the stored row of each slot; and the number of rows that each layer had."""
    first, ports = graphs[0], _ports(graphs[0])
    # A short schedule was unrolled, with a step for each colour. A longer one ran as a loop.
    # The limits 2,000, 8 and 2 are that release's own, and must be matched to get its numbering.
    schedules = [graph.colours for graph in graphs]
    is_large = sum(group.scopes.size for group in first.groups.values()) > 2_000
    is_unrolled = _num_steps(schedules) * len(ports) <= (8 if is_large else 2)
    if not is_unrolled:
        schedules = [_balanced_steps(graph, ports) for graph in graphs]
    num_steps = _num_steps(schedules)

    numbered: list[_Slots] = [{} for _ in graphs]
    num_rows = {}
    for layer in first.layers:
        layer_ports = [port for port in ports if port[1] == layer]
        # By graph and then by port: each slot's node, and the schedule step of each real slot.
        targets = [[_targets(graph, port) for port in layer_ports] for graph in graphs]
        slot_steps = [
            [steps[layer][nodes[nodes >= 0]] for nodes in by_port]
            for steps, by_port in zip(schedules, targets, strict=True)
        ]
        # Each (step, port) had as many rows as any graph needed; in a loop, as any step needed.
        used = [[np.bincount(x, minlength=num_steps) for x in by_port] for by_port in slot_steps]
        widths = np.array(used, int).reshape(len(graphs), -1, num_steps).max(0).T  # (steps, ports)
        if not is_unrolled:
            widths[:] = widths.max(0)
        starts = (np.cumsum(widths) - widths.ravel()).reshape(widths.shape)
        num_rows[layer] = 1 + int(widths.sum())  # with a last row of zeros, for padding to read

        for slots, graph_targets, graph_steps in zip(numbered, targets, slot_steps, strict=True):
            for index, (name, _, positions) in enumerate(layer_ports):
                # The slots of one (step, port) took consecutive rows from its start.
                nodes, step = graph_targets[index], graph_steps[index]
                rows = np.full(nodes.shape, -1)
                rows[nodes >= 0] = starts[step, index] + rank_within(step)
                # The port's positions become further columns of its group's table.
                earlier = slots.get((name, layer), np.zeros((first.groups[name].size, 0), int))
                slots[name, layer] = np.hstack([earlier, rows.reshape(len(positions), -1).T])
    return numbered, num_rows


def in_factor_order(
    graphs: Sequence[Graph], graph_ids: np.ndarray, saved: dict[str, np.ndarray]
) -> dict[str, np.ndarray] | None:
    """Reorder the first release's messages into (examples, factors, positions, states) by group.

    `saved` has (examples, slots, states) for each layer, and `graph_ids` gives each example's
    graph. The result is None if the shapes show that the messages are not these graphs'.
    """
    first, (numbered, rows) = graphs[0], _numbering(graphs)
    expected = {k: (len(graph_ids), rows[k], np.prod(first.shapes[k][1:])) for k in first.layers}
    if {layer: x.shape for layer, x in saved.items()} != expected:
        return None
    examples, messages = np.arange(len(graph_ids))[:, None, None], {}
    for name in first.factors:
        parts = []
        for layer in first.groups[name].axes:
            slots = np.stack([of_graph[name, layer] for of_graph in numbered])[graph_ids]
            part = saved[layer][examples, slots]  # the last row, which -1 picks, was all zeros
            # Pad to the longest message.
            parts.append(resize(part, (*part.shape[:3], first.node_states)))
        messages[name] = namespace(parts).concatenate(parts, 2)  # in NumPy or JAX, as the parts are
    return messages
