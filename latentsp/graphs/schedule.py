"""Lay out the order of message updates. Graphs scheduled together get arrays of one shape."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentsp.graphs.arrays import join, rank_within
from latentsp.graphs.graph import Axes, Graph, Phase, Port, Sweep

# A phase for each colour runs fastest; one phase that loops over the colours compiles fastest.
MAX_UNROLLED_PORTS = 8
SMALL = 2_000


class _PortKey(NamedTuple):
    group: str
    layer: str
    positions: Axes


class _Members(NamedTuple):
    """Nodes or slots, with the step of each and its column within that step."""

    ids: np.ndarray
    step: np.ndarray
    column: np.ndarray


def _port_keys(graph: Graph) -> list[_PortKey]:
    keys = []
    for name in graph.factors:
        group = graph.groups[name]
        mirrored = group.arity == 2 and len(set(group.shape)) == 1
        for layer, axes in group.axes.items():
            if group.is_wide or mirrored:
                keys.append(_PortKey(name, layer, tuple(range(len(axes)))))
            else:
                keys.extend(_PortKey(name, layer, (j,)) for j in range(len(axes)))
    return keys


def _targets(graph: Graph, key: _PortKey) -> np.ndarray:
    """The node of each of the port's rows, position after position; -1 if there is none."""
    group = graph.groups[key.group]
    nodes = group.children[key.layer].T[list(key.positions)]
    return np.where(group.outer, nodes, -1).ravel()


def _balanced_steps(graph: Graph, keys: list[_PortKey]) -> dict[str, np.ndarray]:
    """Deal each colour's nodes into steps of about equal work, so that padding stays small."""
    work = {layer: np.ones(len(colours), int) for layer, colours in graph.colours.items()}
    for key in keys:
        nodes = _targets(graph, key)
        work[key.layer] += np.bincount(nodes[nodes >= 0], minlength=len(work[key.layer]))
    colours, load = (join(part[layer] for layer in graph.layers) for part in (graph.colours, work))
    per_colour = np.bincount(colours, load, minlength=1)
    pieces = np.ceil(per_colour / max(per_colour.mean(), load.max(initial=1))).astype(int)
    by_load = np.argsort(-load, kind="stable")
    turn = np.empty_like(by_load)
    turn[by_load] = rank_within(colours[by_load])
    steps = (np.cumsum(pieces) - pieces)[colours] + turn % pieces[colours]
    splits = np.cumsum([len(work[layer]) for layer in graph.layers])[:-1]
    return dict(zip(graph.layers, np.split(steps, splits), strict=True))


def _members(ids: np.ndarray, step: np.ndarray) -> _Members:
    return _Members(ids, step, rank_within(step))


def _table(members: _Members, steps: range, width: int) -> np.ndarray:
    """The ids of the members in `steps`, as a (steps, width) array."""
    inside = (members.step >= steps.start) & (members.step < steps.stop)
    table = np.full((len(steps), width), -1, np.int32)
    table[members.step[inside] - steps.start, members.column[inside]] = members.ids[inside]
    return table


def _sources(graph: Graph, key: _PortKey, rows: np.ndarray, slots: dict) -> dict[str, np.ndarray]:
    """For each row of a port, the slots that its factor reads."""
    group = graph.groups[key.group]
    if group.is_wide:  # all of its messages are computed at once, from `Sweep.slots`
        return {}
    sources = {}
    for layer, table in slots[key.group].items():
        others = [np.delete(table, j, 1) if layer == key.layer else table for j in key.positions]
        sources[layer] = np.concatenate(others)[np.maximum(rows, 0)]
    return sources


def _lay_out(
    graph: Graph, keys: list[_PortKey], members: dict, phases: list[range], widths: list[dict]
) -> Sweep:
    """One graph's sweep, given the members of each layer and port and their common widths."""
    slots = {
        name: {layer: np.full(ids.T.shape, -1, np.int32) for layer, ids in group.children.items()}
        for name, group in graph.groups.items()
        if name in graph.factors
    }
    places = {layer: np.zeros(len(graph.colours[layer]), np.int32) for layer in graph.layers}
    num_slots, num_places = dict.fromkeys(graph.layers, 0), dict.fromkeys(graph.layers, 0)
    drafts = []
    for steps, width in zip(phases, widths, strict=True):
        nodes = {layer: _table(members[layer], steps, width[layer] + 1) for layer in graph.layers}
        rows = {key: _table(members[key], steps, width[key]) for key in keys if width[key]}
        owners = {}
        for layer, table in nodes.items():
            places[layer][table[table >= 0]] = num_places[layer] + np.flatnonzero(table >= 0)
            num_places[layer] += table.size
            ports = {key: ids for key, ids in rows.items() if key.layer == layer}
            total = sum(width[key] for key in ports)
            owners[layer] = np.full((len(steps), total), width[layer], np.int32)
            start = 0
            for key, ids in ports.items():
                step, column = np.nonzero(ids >= 0)
                ids, column = ids[step, column], column + start
                owners[layer][step, column] = members[layer].column[_targets(graph, key)[ids]]
                by_position = slots[key.group][layer][key.positions[0] :].reshape(-1)
                by_position[ids] = num_slots[layer] + step * total + column
                start += width[key]
            num_slots[layer] += owners[layer].size
        drafts.append((nodes, owners, rows))
    for by_layer in slots.values():
        for layer, table in by_layer.items():
            by_layer[layer] = np.ascontiguousarray(np.where(table < 0, num_slots[layer], table).T)

    def port(key: _PortKey, rows: np.ndarray) -> Port:
        return Port(rows, _sources(graph, key, rows, slots), *key)

    built = [Phase(n, o, tuple(port(*item) for item in rows.items())) for n, o, rows in drafts]
    return Sweep(tuple(built), slots, places)


def _sweeps(graphs: Sequence[Graph]) -> list[Sweep]:
    keys = _port_keys(graphs[0])

    def count(steps: list[dict[str, np.ndarray]]) -> int:
        return 1 + max(int(step.max(initial=0)) for one in steps for step in one.values())

    steps = [graph.colours for graph in graphs]
    size = sum(group.scopes.size for group in graphs[0].groups.values())
    if count(steps) * len(keys) <= (MAX_UNROLLED_PORTS if size > SMALL else 2):
        phases = [range(step, step + 1) for step in range(count(steps))]
    else:
        steps = [_balanced_steps(graph, keys) for graph in graphs]
        phases = [range(count(steps))]

    everyone = []
    for graph, step in zip(graphs, steps, strict=True):
        members: dict = {layer: _members(np.arange(len(s)), s) for layer, s in step.items()}
        for key in keys:
            nodes = _targets(graph, key)
            rows = np.flatnonzero(nodes >= 0)
            members[key] = _members(rows, step[key.layer][nodes[rows]])
        everyone.append(members)
    counts = {
        key: np.max([np.bincount(m[key].step, minlength=count(steps)) for m in everyone], axis=0)
        for key in everyone[0]
    }
    widths = [{key: int(n[list(phase)].max()) for key, n in counts.items()} for phase in phases]
    return [_lay_out(g, keys, m, phases, widths) for g, m in zip(graphs, everyone, strict=True)]


def _descents(graphs: Sequence[Graph]) -> list[dict[str, np.ndarray]]:
    """Order each forest's factors by depth. A level wider than the mean takes several steps."""
    names = graphs[0].factors
    height = 1 + max(int(graph.depth.max(initial=0)) for graph in graphs)
    width = {name: -(-graphs[0].groups[name].size // max(height - 1, 1)) for name in names}
    everyone, num_steps = [], 1
    for graph in graphs:
        levels, pieces = {}, np.zeros(height, int)
        for name in names:
            rows = np.flatnonzero(graph.groups[name].outer)
            levels[name] = _members(rows, graph.depth[graph.groups[name].scopes[rows]].min(1))
            np.maximum.at(pieces, levels[name].step, levels[name].column // width[name] + 1)
        first = np.cumsum(pieces) - pieces
        everyone.append(
            {
                name: _Members(rows, first[level] + column // width[name], column % width[name])
                for name, (rows, level, column) in levels.items()
            }
        )
        num_steps = max(num_steps, int(pieces.sum()))
    return [{n: _table(one[n], range(num_steps), width[n]) for n in names} for one in everyone]


def schedule(graphs: Sequence[Graph]) -> list[Graph]:
    """Fill in `sweep` and `descent` for graphs whose other arrays already share their shapes."""
    descents = _descents(graphs) if graphs[0].is_forest else [{} for _ in graphs]
    parts = zip(graphs, _sweeps(graphs), descents, strict=True)
    return [replace(graph, sweep=sweep, descent=descent) for graph, sweep, descent in parts]
