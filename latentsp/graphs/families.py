"""Join groups into families. Each port of a family costs a compilation, and padding costs time."""

import math

import numpy as np

from latentsp.core.arrays import resize
from latentsp.graphs.graph import UNARY, Graph, Group
from latentsp.graphs.skeleton import Child, Family, Form

# Groups of one shape are joined up to this many table entries. Their potentials may then be of
# different kinds, and have to be written out as tables.
MAX_JOINED_ENTRIES = 2**24
# A sweep may do this much more work, as entries and as a ratio, to spare compiling another port.
SPARE_WORK, MAX_WASTE = 2**19, 32


def _work(form: Form, groups: list[Group]) -> int:
    """The table entries that a sweep reads."""
    slots = (sum(j < g.arity or j >= form.arity for j in port) * g.size * form.tile_size(port)
             for g in groups for port in form.ports)  # fmt: skip
    return sum(slots)


def _is_affordable(work: int, least: int) -> bool:
    return work <= min(least + SPARE_WORK, MAX_WASTE * least)


def _form(graph: Graph, groups: list[Group]) -> Form:
    arity = max(group.arity for group in groups)
    shapes = ((*group.shape, *[1] * (arity - group.arity)) for group in groups)
    shape = tuple(map(max, zip(*shapes, strict=True)))
    regions: list[Child] = []
    ports = [tuple(range(arity))]
    for layer, positions in groups[0].region_axes:
        ports.append(tuple(arity + len(regions) + j for j in range(len(positions))))
        regions += [Child(axes, graph.groups[layer].shape) for axes in positions]
    form = Form(shape, tuple(regions), tuple(ports))
    if len(groups) > 1 or form.is_wide:
        return form
    # Positions with very different numbers of states are cheaper apart.
    apart = form._replace(ports=tuple((j,) for port in ports for j in port))
    work, least = _work(form, groups), _work(apart, groups)
    return form if work <= 3 * least or _is_affordable(work, least) else apart


def _can_join(graph: Graph, groups: list[Group]) -> bool:
    if any(group.is_wide or group.region_axes != groups[0].region_axes for group in groups):
        return False
    form = _form(graph, groups)
    work = _work(form, groups)
    if len({group.shape for group in groups}) == 1:
        entries = sum(group.size for group in groups) * math.prod(form.shape)
        return entries <= MAX_JOINED_ENTRIES and form == _form(graph, groups[:1])
    least = sum(_work(_form(graph, [group]), [group]) for group in groups)
    return not form.regions and work <= 8 * SPARE_WORK and _is_affordable(work, least)


def choose_families(graph: Graph) -> tuple[tuple[str, ...], ...]:
    """The names of each family's groups. They depend on the graph's shapes alone."""
    families: list[list[str]] = []
    for name in sorted(graph.factors, key=lambda name: -math.prod(graph.groups[name].shape)):
        fitting = (f for f in families if _can_join(graph, [graph.groups[n] for n in (*f, name)]))
        if (family := next(fitting, None)) is None:
            families.append(family := [])
        family.append(name)
    return tuple(map(tuple, families))


def make_family(graph: Graph, names: tuple[str, ...]) -> Family:
    """These groups' rows, one group after another."""
    groups = [graph.groups[name] for name in names]
    form, first_nodes = _form(graph, groups), graph.first_nodes
    children, rooted = [], []
    for group in groups:
        ids = {UNARY: group.scopes} | {name: group.regions[name] for name, _ in group.region_axes}
        nodes = np.hstack([np.where(x < 0, -1, x + first_nodes[k]) for k, x in ids.items()])
        shape = group.size, len(form.children)
        children.append(resize(np.where(group.outer[:, None], nodes, -1), shape, -1))
        rooted.append(resize(group.rooted, shape))
    return Family(np.concatenate(children), np.concatenate(rooted), form)
