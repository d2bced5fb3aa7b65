"""The *skeleton* of a graph: the arrays of indices that the algorithms loop over.

A skeleton holds none of the names that the user chose, so graphs that differ only in their names
share a compiled program. An index of -1 is padding. These words name its parts:

node      What receives messages: a variable, or an inner region (one that lies inside a factor).
family    Factors that are stored in one array and processed together.
position  Which of a factor's nodes is meant. The node there is a *child* of the factor.
slot      One position of one factor. It holds one message.
port      Positions of a family whose messages are computed by the same array operation.
sweep     One round of message passing, which updates every message once.
step      One iteration of a compiled loop. In a sweep, it updates nodes that share no factor.

For example, the triangle with edges (0, 1), (1, 2) and (0, 2) has three nodes, and one family whose
`children` are those three rows. It has six slots, all in the one port (0, 1). Every two nodes share
a factor, so a sweep has three steps, each with one node and two slots.

A `HostOrDevice` is a NumPy or JAX array, and `Axes` is a tuple of ints. `@pytree` makes a frozen
dataclass whose fields are a pytree's leaves, apart from the `static()` ones. Graphs get pickled, so
the names of these classes and of their fields must not change.
"""

import math
from typing import NamedTuple

from latentsp.core.axes import Axes, HostOrDevice
from latentsp.core.pytree import pytree, static

# A factor on more variables than this is *high-arity*. Its variables may be updated in the same
# step, because keeping them apart would take a step for each one.
MAX_LOW_ARITY = 12
# An offset that marks padding. Adding it to an index, once or twice, gives a negative index that
# still fits in 32 bits.
NOWHERE = -(2**30)


class Child(NamedTuple):
    """Which part of a factor's table the node at one position covers.

    A variable covers one axis, and an inner region covers an axis for each of its variables.
    """

    axes: Axes  # of the factor's table
    shape: Axes  # the node's states are the entries of an array of this shape, flattened


class Form(NamedTuple):
    """The static description that all the factors of a family have in common.

    A factor's positions are its variables, one for each axis of its table, and then its inner
    regions. For edges between variables of 3 states, the form is `Form((3, 3), (), ((0, 1),))`.
    """

    shape: Axes  # of one factor's dense table
    regions: tuple[Child, ...]  # the inner regions; none in a factor graph
    ports: tuple[Axes, ...]  # the positions, split into the sets that are computed together

    @property
    def arity(self) -> int:
        return len(self.shape)

    @property
    def is_high_arity(self) -> bool:
        return self.arity > MAX_LOW_ARITY

    @property
    def children(self) -> tuple[Child, ...]:
        """The node at each position: the variables, and then the inner regions."""
        variables = (Child((axis,), (size,)) for axis, size in enumerate(self.shape))
        return *variables, *self.regions

    def others(self, position: int) -> Axes:
        """The axes of the table that are summed out for the message to this position."""
        return tuple(a for a in range(self.arity) if a not in self.children[position].axes)

    def tile(self, positions: Axes) -> tuple[Axes, Axes]:
        """The shape of a port's *tile*, as (the axes that are summed out, the axes that are kept).

        A tile is a factor's table, transposed so that the receiving node's axes come last, and
        padded to a shape that fits all of these positions. For a (2, 5) table, position 0 alone
        needs ((5,), (2,)), and positions 0 and 1 together need ((5,), (5,)).
        """
        summed = ([self.shape[axis] for axis in self.others(j)] for j in positions)
        kept = (self.children[j].shape for j in positions)
        return tuple(map(max, zip(*summed, strict=True))), tuple(map(max, zip(*kept, strict=True)))

    def tile_size(self, positions: Axes) -> int:
        """The number of entries in the padded table that `tile` describes."""
        return math.prod(map(math.prod, self.tile(positions)))


@pytree
class Family:
    """Factors of one form, with a row for each factor and a column for each of its nodes."""

    children: HostOrDevice  # (factors, positions) the node at each position; -1 for none
    # (factors, positions) the number of the graph's rooted spanning forests that hold the factor
    # with this node as its parent, the node nearest to the root.
    rooted: HostOrDevice
    form: Form = static()

    @property
    def is_real(self) -> HostOrDevice:
        """(factors,) False for a row that is padding, merged into another, or an inner region."""
        return self.children[:, 0] >= 0

    def rho(self, num_forests: HostOrDevice) -> HostOrDevice:
        """(factors,) the tree-reweighting weight ρ: the fraction of the forests that hold a factor.

        The result has the dtype of `num_forests`, so give that as a float.
        """
        return self.rooted.sum(1).astype(num_forests.dtype) / num_forests


@pytree
class Port:
    """The messages that one array operation computes in each step of a sweep.

    Each column is a slot, that is, one position of one factor. `width` is the most slots that this
    port has in any step.
    """

    rows: HostOrDevice  # (steps, width) the slot's factor, as a row of the family; -1 for padding
    positions: HostOrDevice  # (steps, width) the slot's position in that factor
    # (steps, width, positions - 1) where the messages in the factor's other slots are stored. They
    # are the inputs of this slot's update. For a high-arity family, the last axis is empty.
    sources: HostOrDevice
    family: int = static()  # an index into `Skeleton.families`
    number: int = static()  # an index into that family's `form.ports`


@pytree
class Schedule:
    """A sweep of message passing, as rectangular tables with a row for each step.

    A step updates its *members*, which are nodes that share no low-arity factor, and the messages
    in all their slots. `width` counts a step's slots, with the ports side by side. Messages are
    stored in the order of the flattened (steps, width) table, followed by one that stays zero.
    """

    members: HostOrDevice  # (steps, members) nodes, padded with -1; the last column is always -1
    owners: HostOrDevice  # (steps, width) each slot's node, as a column of `members`
    nodes: HostOrDevice  # (steps, width) each slot's node, as a node's index; -1 for padding
    is_first: HostOrDevice  # (steps, width) the slot is at position 0; this counts a factor once
    ports: tuple[Port, ...]
    # For each family, (factors, positions): the index of each slot among the stored messages.
    slots: tuple[HostOrDevice, ...]
    places: HostOrDevice  # (nodes,) the index of each node in the flattened `members`


@pytree
class Walk:
    """The order in which to process a forest's factors, from the roots down to the leaves.

    The factors of one step have parents at the same depth, so they can be processed together.
    """

    rows: tuple[HostOrDevice, ...]  # for each family, (steps, width) its factors; -1 for padding
    roots: HostOrDevice  # (nodes,) the root of each node's tree
    num_colours: int = static()  # the steps that a sweep needs, if the forest is ever swept


@pytree
class Inputs:
    """Where each sum of a `Cliques` plan reads one of the two tables that it adds.

    All tables lie in one flat array. For one tile, one state of the variable being eliminated, and
    one row of the tile, the index to read is the total of `tiles`, `states` and `rows`.
    """

    tiles: HostOrDevice  # (steps, tiles) the index to read for the tile's first state and row
    states: HostOrDevice  # (sums, states) offsets; NOWHERE for a state that the variable lacks
    rows: HostOrDevice  # (sums, rows) offsets; NOWHERE for a row that is padding
    sources: HostOrDevice  # (sums,) the earlier sum that made the table; -1 for the model's scores


@pytree
class Cliques:
    """A junction tree, as a plan for variable elimination in one loop. `graphs.cliques` makes it.

    A *sum* adds two tables that hold the variable being eliminated. The variable's last sum is its
    clique. Every sum is cut into *tiles* of one shape: the variable's states by a few *rows*, which
    are joint states of the other variables. A step computes a fixed number of tiles, and writes
    them into one flat array that holds every table.
    """

    sums: HostOrDevice  # (steps, tiles) the sum that each tile is part of; -1 for padding
    inputs: tuple[Inputs, Inputs]
    # (sums,) for a clique with no other variable, the flat index of its scalar message; else -1.
    roots: HostOrDevice
    # The remaining fields have a row for each clique, in the order of elimination. Decoding and
    # sampling read them backwards.
    variables: HostOrDevice  # (nodes,) the variable that the clique eliminates; -1 for padding
    starts: HostOrDevice  # (nodes,) the index at which the clique starts in the flat array
    neighbours: HostOrDevice  # (nodes, neighbours) the clique's other variables; -1 for padding
    strides: HostOrDevice  # (nodes, neighbours) the stride of each of them in the flat array
    additions: HostOrDevice  # (nodes,) the number of sums that built it, to bound rounding error

    @property
    def tile_shape(self) -> Axes:
        """(states + 1, rows). The extra state holds the message: the variable summed out."""
        return self.inputs[0].states.shape[-1] + 1, self.inputs[0].rows.shape[-1]

    @property
    def num_entries(self) -> int:
        """The size of all the tiles together, padding included."""
        return math.prod((*self.sums.shape[-2:], *self.tile_shape))


@pytree
class Skeleton:
    """A graph's nodes and factors, and the order in which the algorithms process them.

    The nodes are numbered with the variables first, and then any inner regions.

    A forest has a `walk`. A loopy graph has a `schedule` for passing messages, and also `cliques`
    if it is narrow enough to solve exactly. A loopy graph from `junction_tree` has only `cliques`.
    """

    families: tuple[Family, ...]
    is_variable: HostOrDevice  # (nodes,) False for inner regions and for padding
    colours: HostOrDevice  # (nodes,) nodes of one colour share no low-arity factor
    rank: HostOrDevice  # (nodes,) each variable's place in a breadth-first or junction-tree order
    degrees: HostOrDevice  # (nodes,) the number of factors that hold each node
    as_root: HostOrDevice  # (nodes,) the number of spanning forests in which the node is a root
    num_regions: HostOrDevice  # () the number of variables plus the number of real factors
    num_forests: HostOrDevice  # () the number of spanning forests behind `as_root` and `rooted`
    schedule: Schedule | None
    walk: Walk | None
    cliques: Cliques | None = None
    # Some node has so many factors that a plain floating-point sum of its messages is inaccurate.
    has_long_sums: bool = static(default=False)

    @property
    def num_nodes(self) -> int:
        return self.colours.shape[-1]
