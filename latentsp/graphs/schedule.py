"""Arrange a sweep of message passing as rectangular tables, with a row for each step of a loop.

A graph's *skeleton* lists its *nodes* (variables, and any regions inside factors) and its factors,
in *families* that are each one array. Nodes of one *colour* share no factor, unless it is
*high-arity*: on so many variables that a colour for each would be too slow.

A *step* updates its *members*, which are nodes that share no low-arity factor. It computes the
message in each of their *slots*, where a slot is one position of one factor. A *port* is the slots
of a family that one array operation computes, and its *width* is the number of columns that it
takes in each step. Shorter rows are padded with -1.

For example, take the square whose factors 0 to 3 are the edges (0, 1), (1, 2), (2, 3) and (3, 0).
It has two colours, and so two steps, and one port of width 4:

            members      each slot's factor    position       node
    step 0  0  2  -1     0  1  2  3            0  1  0  1     0  2  2  0
    step 1  1  3  -1     0  1  2  3            1  0  1  0     1  1  3  3

Messages are stored in the order of these slots, so a step writes one contiguous slice. Factor 0 has
its two messages at indices 0 and 4, and each is the *source* that the other's update reads.

`assign_steps` decides where each node and slot goes, and `make_schedule` fills in the tables.
"""

from typing import NamedTuple

import jax
import numpy as np

from latentsp.core.arrays import namespace, set_at, take
from latentsp.core.axes import Axes, HostOrDevice
from latentsp.graphs.indices import rank_within
from latentsp.graphs.ordering import TooLargeError, neighbours_of
from latentsp.graphs.skeleton import Form, Port, Schedule, Skeleton

# Starting a step takes as long as computing this many entries of its messages.
STEP_COST = 1_500
# The most entries in the messages of one step. This bounds the step's temporary arrays.
MAX_STEP_ENTRIES = 2**21
# How many colours, and how many ways to cut each, suggest a width for the steps. More may find less
# padding, but take longer to compare.
WIDTH_CANDIDATES = 64


class ScheduleSizes(NamedTuple):
    """The array sizes of a schedule. Graphs that agree in them can share a compiled sweep."""

    steps: int
    members: int  # the most nodes in a step, not counting the last column, which is always padding
    widths: Axes  # for each port, the most slots in a step


class StepAssignment(NamedTuple):
    """The step (row) and the column that each node and each slot takes in a schedule's tables."""

    steps: HostOrDevice  # (nodes,) each node's step; a slot is in the same step as its node
    node_columns: HostOrDevice  # (nodes,) among the members of the step
    slot_columns: list[HostOrDevice]  # for each port, (factors, its positions), within the port

    @property
    def sizes(self) -> ScheduleSizes:
        """The smallest tables that hold this assignment."""
        steps, members, *widths = (int(x.max(initial=0)) + 1 for x in jax.tree.leaves(self))
        return ScheduleSizes(steps, members, tuple(widths))


def _nodes_by_port(skeleton: Skeleton) -> list[HostOrDevice]:
    """For each port, (factors, the port's positions): the node of each slot, or -1 for none."""
    # `children` is each factor's node at each position, and `ports` splits up those positions.
    return [f.children[:, np.array(port)] for f in skeleton.families for port in f.form.ports]


def assign_columns(skeleton: Skeleton, steps: np.ndarray) -> StepAssignment:
    """Given each node's step, number the nodes of each step from 0, and each port's slots too."""
    slot_columns = []
    for nodes in _nodes_by_port(skeleton):
        columns = np.full(nodes.shape, -1, np.int32)
        columns[nodes >= 0] = rank_within(steps[nodes[nodes >= 0]])  # counts earlier equal values
        slot_columns.append(columns)
    return StepAssignment(steps, rank_within(steps), slot_columns)


def _steps_per_colour(
    colour_loads: np.ndarray, least_width: int, states: int, num_steps: int | None
) -> np.ndarray:
    """Choose how many steps to cut each colour into, given each colour's number of slots.

    All steps are padded to one width. Wide steps waste work on the small colours, and narrow steps
    are many, each with a fixed cost. With `num_steps`, this takes the narrowest width that needs no
    more steps than that. Otherwise it takes the width with the least estimated time.
    """
    # A candidate width cuts one of the largest colours into 1, 2, 3... equal parts.
    # Allow enough further cuts to reach `num_steps`, or to get under MAX_STEP_ENTRIES.
    extra_cuts = num_steps or colour_loads.max() * states // MAX_STEP_ENTRIES
    cuts = np.arange(1, 1 + WIDTH_CANDIDATES + extra_cuts)
    largest_loads = np.unique(colour_loads)[-WIDTH_CANDIDATES:, None]
    widths = np.unique(np.ceil(largest_loads / cuts).clip(least_width))
    steps = np.ceil(colour_loads / widths[:, None]).astype(int)  # (widths, colours)
    if num_steps:
        costs = np.where(steps.sum(1) <= num_steps, widths, np.inf)
    else:
        costs = steps.sum(1) * (widths * states + STEP_COST)
        costs[1:][widths[1:] * states > MAX_STEP_ENTRIES] = np.inf  # the narrowest always stays
    return steps[costs.argmin()]


def assign_steps(skeleton: Skeleton, states: int, num_steps: int | None = None) -> StepAssignment:
    """Cut each colour into steps of about equal work.

    Nodes of one colour are independent and the colours keep their order, so the cuts do not change
    the result of a sweep. `states` is the length of a message, and `num_steps` limits the steps.
    """
    # A node's load is its number of slots. A node without a factor still takes a column.
    colours, loads = skeleton.colours, np.maximum(skeleton.degrees, 1)
    colour_loads = np.bincount(colours, loads, minlength=1)
    colour_steps = _steps_per_colour(colour_loads, loads.max(initial=1), states, num_steps)

    # Lay the nodes' loads end to end, colour by colour. A node whose midpoint lies some fraction of
    # the way through its colour goes that fraction of the way through the colour's steps.
    order, midpoints = np.argsort(colours, kind="stable"), np.empty(len(colours))
    midpoints[order] = np.cumsum(loads[order]) - loads[order] / 2
    colour_starts = np.cumsum(colour_loads) - colour_loads
    fractions = (midpoints - colour_starts[colours]) / colour_loads[colours]
    first_steps = np.cumsum(colour_steps) - colour_steps
    steps = (first_steps[colours] + fractions * colour_steps[colours]).astype(np.int32)

    return assign_columns(skeleton, steps)


def assign_steps_within(skeleton: Skeleton, sizes: ScheduleSizes) -> StepAssignment:
    """Fit a graph into tables of given sizes, so that it can reuse another graph's program.

    This is first-fit packing: each node takes the first step that has enough free columns and holds
    none of its neighbours. Raises TooLargeError if that fails.
    """
    num_nodes, degrees = skeleton.num_nodes, skeleton.degrees
    # A node needs one column among the members, and in each port one for each of its slots there.
    slots = (np.bincount(x[x >= 0], minlength=num_nodes) for x in _nodes_by_port(skeleton))
    needs = np.stack([np.ones(num_nodes, int), *slots], 1)
    capacity = np.array([sizes.members, *sizes.widths])
    low_arity = (family for family in skeleton.families if not family.form.is_high_arity)
    scopes = (tuple(row) for f in low_arity for row in f.children[f.is_real].tolist())
    neighbours = neighbours_of(range(-1, num_nodes), scopes)  # sets; -1 pads the scopes

    # Nodes of one colour share no factor, so taking them colour by colour nearly always succeeds.
    # The second attempt goes by degree alone. In both, nodes without a factor come last.
    for order in np.lexsort((-degrees, skeleton.colours)), np.argsort(-degrees):
        order = order[np.argsort(degrees[order] == 0, kind="stable")]
        # Nodes start in an extra, dummy step. Node -1 stays there, which closes it to the others.
        steps = np.full(num_nodes + 1, sizes.steps, np.int32)
        free_columns = np.tile(capacity, (sizes.steps + 1, 1))
        for node in order.tolist():
            fits = (free_columns >= needs[node]).all(1)
            fits[steps[[*neighbours[node], -1]]] = False
            if not fits.any():
                break
            steps[node] = step = fits.argmax()
            free_columns[step] -= needs[node]
        else:
            return assign_columns(skeleton, steps[:-1])
    # The user sees this from `pad_graphs(..., like=)`, whose `like` supplied the sizes.
    raise TooLargeError(
        f"its factors do not fit the {sizes.steps} steps of a sweep of `like`; pad it together "
        "with those graphs, or give them a denser companion"
    )


def _sources(
    form: Form, stored_at: HostOrDevice, rows: HostOrDevice, positions: HostOrDevice, zero: int
) -> HostOrDevice:
    """For each slot of a port, the indices of the messages in its factor's other slots.

    `rows` and `positions` are (steps, width), and name the slots. `stored_at` is (factors,
    positions), and gives the index of each message. Padding reads the message at index `zero`.
    """
    xp, num_positions = namespace(stored_at, rows), len(form.children)
    # A high-arity factor gets no list, because the lists would grow as the square of its arity.
    others = np.arange(0 if form.is_high_arity else num_positions - 1, dtype=np.int32)[None, None]
    others = others + (others >= positions[..., None]).astype(np.int32)  # skip the slot itself
    flat = xp.where(rows[..., None] >= 0, rows[..., None] * num_positions + others, -1)
    return take(stored_at.ravel(), flat, zero)


def make_schedule(skeleton: Skeleton, assignment: StepAssignment, sizes: ScheduleSizes) -> Schedule:
    """Fill in a schedule's tables, in NumPy or, if the graph is traced, in JAX."""
    xp = namespace(skeleton, assignment)  # `jax.numpy` if any array is JAX's, else `numpy`
    total_width, num_members = sum(sizes.widths), sizes.members + 1
    zero_message = sizes.steps * total_width  # stored after all the others, for padding to read

    def table(columns: int, places: HostOrDevice, values: HostOrDevice, fill: int) -> HostOrDevice:
        """A (steps, columns) table with `values` at the flat indices `places`; -1 is skipped."""
        empty = np.full(sizes.steps * columns, fill, np.int32)
        return set_at(empty, places, values).reshape(sizes.steps, columns)

    each_port = zip(_nodes_by_port(skeleton), assignment.slot_columns, sizes.widths, strict=True)
    no_slots = np.zeros((sizes.steps, 0), np.int32)  # to concatenate, even if there is no factor
    ports, stored_by_family, owners_by_port = [], [], []
    first_column = 0  # of the current port, since the ports of a step lie side by side
    for family_index, family in enumerate(skeleton.families):
        port_tables, stored_by_port = [], []
        for port_positions in family.form.ports:
            # `nodes`, `columns`, `steps` and `places` are (factors, the port's positions).
            nodes, columns, width = next(each_port)
            steps = take(assignment.steps, nodes)  # a gather in which index -1 reads 0
            places = xp.where(nodes >= 0, steps * width + columns, -1)

            # Invert that map: for each step and column, the slot's factor, position and node. The
            # node is given as a column of the step's members; padding gets the last column.
            factors = np.arange(len(nodes), dtype=np.int32)[:, None]
            rows = table(width, places, xp.broadcast_to(factors, nodes.shape), -1)
            positions = table(
                width, places, np.array([port_positions], np.int32), port_positions[0]
            )
            port_tables.append((rows, positions))
            node_columns = take(assignment.node_columns, nodes)
            owners_by_port.append(table(width, places, node_columns, sizes.members))

            stored_at = steps * total_width + first_column + columns
            stored_by_port.append(xp.where(nodes >= 0, stored_at, zero_message))
            first_column += width

        # An update reads the factor's other messages, which may belong to any port of the family.
        stored_by_family.append(xp.concatenate(stored_by_port, axis=1))
        for number, (rows, positions) in enumerate(port_tables):
            sources = _sources(family.form, stored_by_family[-1], rows, positions, zero_message)
            ports.append(Port(rows, positions, sources, family_index, number))

    node_places = assignment.steps * num_members + assignment.node_columns
    members = table(num_members, node_places, np.arange(len(node_places), dtype=np.int32), -1)
    owners = xp.concatenate([no_slots, *owners_by_port], axis=1)
    slot_nodes = xp.take_along_axis(members, owners, 1)
    slot_positions = xp.concatenate([no_slots, *(port.positions for port in ports)], axis=1)
    return Schedule(
        members=members,
        owners=owners,  # (steps, width) each slot's node, as a column of `members`
        nodes=slot_nodes,
        is_first=(slot_nodes >= 0) & (slot_positions == 0),  # picks one slot of each factor
        ports=tuple(ports),
        slots=tuple(stored_by_family),  # (factors, positions) where each message is stored
        places=node_places,  # each node's index in the flattened `members`
    )


def schedule_of(skeleton: Skeleton) -> Schedule:
    """The skeleton's schedule. A forest is seldom swept and stores none, so it gets one here.

    That schedule has a step for each colour, and a column for every node and slot in every step.
    This wastes columns, but no shape depends on an array's values, so the forest may be traced.
    """
    if skeleton.schedule is not None:
        return skeleton.schedule
    assert skeleton.walk is not None  # a forest's own order, which records its number of colours
    node_columns = np.arange(skeleton.num_nodes, dtype=np.int32)
    slot_columns = [
        np.arange(nodes.size, dtype=np.int32).reshape(nodes.shape)
        for nodes in _nodes_by_port(skeleton)
    ]
    assignment = StepAssignment(skeleton.colours, node_columns, slot_columns)
    widths = tuple(columns.size for columns in slot_columns)
    sizes = ScheduleSizes(skeleton.walk.num_colours, skeleton.num_nodes, widths)
    return make_schedule(skeleton, assignment, sizes)
