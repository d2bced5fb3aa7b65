"""Decide which groups of factors are processed together, trading compile time against padding.

A *group* is the factors that the user gave under one name. A *family* is one or more groups, padded
to one table shape and stored as one array. A *port* is the positions in a family's factors whose
messages one array operation computes. Each port is compiled separately, so fewer ports compile
sooner. But a port pads all its tables to the largest, so fewer ports may do more work in a sweep.

For example, a grid's "horizontal" and "vertical" groups have tables of one shape. They form one
family with the one port (0, 1), and nothing is padded. A few (3, 3) pairs and (3, 3, 3) triples
also form one family, in which a pair has no node at its third position. But a group of (2, 1000)
tables gets the two ports (0,) and (1,), because one port would pad each table to (1000, 1000).

A family's `Form` is its table shape, inner regions and ports. An *inner region* is a set of
variables inside a factor of a region graph. Both it and a variable are *nodes*, which get messages.
"""

import math

import numpy as np

from latentsp.core.arrays import resize
from latentsp.graphs.graph import Graph, Group
from latentsp.graphs.skeleton import Child, Family, Form

# Groups of one shape are joined only up to this many table entries. One may be given as `Potts`
# weights and another as tables, and joining them then means writing all out as dense tables.
MAX_JOINED_ENTRIES = 2**24
# "Work" is the table entries read in a sweep, which updates each message once. To save compiling
# another port, padding may add up to MAX_EXTRA_WORK, and multiply it by at most MAX_WORK_RATIO.
MAX_EXTRA_WORK = 2**19
MAX_WORK_RATIO = 32
# However large a group is, its positions share a port if that multiplies the work by at most this.
CHEAP_WORK_RATIO = 3
# Groups of different shapes are joined only up to this much work, so large groups stay unpadded.
MAX_MIXED_WORK = 2**22


def _work(form: Form, groups: list[Group]) -> int:
    """The table entries that a sweep reads, padding included, if the groups have this form."""
    work = 0
    for group in groups:
        for port in form.ports:
            # A group of lower arity has no message at the positions from its arity to the form's.
            messages = sum(not group.arity <= position < form.arity for position in port)
            # Each message reads one table, padded to fit every position of the port.
            work += messages * group.size * form.tile_size(port)
    return work


def _is_affordable(padded_work: int, least_work: int) -> bool:
    """Whether the work that padding adds is a fair price for compiling fewer ports."""
    return padded_work <= min(least_work + MAX_EXTRA_WORK, MAX_WORK_RATIO * least_work)


def _form(graph: Graph, groups: list[Group]) -> Form:
    """The table shape, inner regions and ports that these groups would have as one family."""
    arity = max(group.arity for group in groups)
    shapes = ((*group.shape, *[1] * (arity - group.arity)) for group in groups)
    shape = tuple(map(max, zip(*shapes, strict=True)))

    # The variables share one port. In a region graph, each layer (group of inner regions) has
    # another, at the positions that follow. `region_axes` gives the axes of the factor's table that
    # the region at each position covers. It is the same in all the groups of a family.
    regions: list[Child] = []
    ports = [tuple(range(arity))]
    for layer, region_axes in groups[0].region_axes:
        ports.append(tuple(arity + len(regions) + j for j in range(len(region_axes))))
        regions += [Child(axes, graph.groups[layer].shape) for axes in region_axes]
    form = Form(shape, tuple(regions), tuple(ports))
    if len(groups) > 1 or form.is_high_arity:  # high arity would mean too many ports to split
        return form

    # If the positions have very different numbers of states, a port for each one is cheaper.
    split = form._replace(ports=tuple((position,) for port in ports for position in port))
    work, split_work = _work(form, groups), _work(split, groups)
    is_cheap = work <= CHEAP_WORK_RATIO * split_work or _is_affordable(work, split_work)
    return form if is_cheap else split


def _can_join(graph: Graph, groups: list[Group]) -> bool:
    """Whether these groups can be one family, without too much padding or memory."""
    # A high-arity group, whose factors are on very many variables, always stays on its own.
    if any(group.is_high_arity or group.region_axes != groups[0].region_axes for group in groups):
        return False
    form = _form(graph, groups)
    if len({group.shape for group in groups}) == 1:
        # The forms differ if a group alone would get a port for each position. Joining undoes that.
        entries = sum(group.size for group in groups) * math.prod(form.shape)
        return entries <= MAX_JOINED_ENTRIES and form == _form(graph, groups[:1])
    work = _work(form, groups)
    separate_work = sum(_work(_form(graph, [group]), [group]) for group in groups)
    return not form.regions and work <= MAX_MIXED_WORK and _is_affordable(work, separate_work)


def choose_families(graph: Graph) -> tuple[tuple[str, ...], ...]:
    """The names of the groups in each family. The choice depends only on the graph's shapes.

    The groups are taken largest table first, and each joins the first family that can take it.
    """
    # `graph.factors` names the groups in which some row is a factor.
    families: list[list[str]] = []
    for name in sorted(graph.factors, key=lambda name: -math.prod(graph.groups[name].shape)):
        for family in families:
            if _can_join(graph, [graph.groups[member] for member in (*family, name)]):
                family.append(name)
                break
        else:
            families.append([name])
    return tuple(map(tuple, families))


def make_family(graph: Graph, names: tuple[str, ...]) -> Family:
    """Concatenate the rows of the named groups, and list the nodes of each row's factor."""
    groups = [graph.groups[name] for name in names]
    form, first_nodes = _form(graph, groups), graph.first_nodes  # where each layer's numbers start
    children, rooted = [], []
    for group in groups:
        shape = group.size, len(form.children)
        children.append(resize(group.nodes(first_nodes), shape, -1))
        # `rooted` counts the spanning forests in which each variable is the factor's parent.
        rooted.append(resize(group.rooted, shape))
    return Family(np.concatenate(children), np.concatenate(rooted), form)
