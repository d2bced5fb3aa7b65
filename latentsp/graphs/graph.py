"""The compiled graph: index arrays and the static facts about them.

Every graph has two levels. *Factors* are the outer regions. *Nodes* are the regions that have
parents: the variables, and in a region graph the inner regions too. Nodes come in *layers* of one
shape each; the variables are the layer "unary". A *slot* is one (node, factor) pair, and holds one
message. An index of -1 marks padding.
"""

import math
from typing import Any

from latentsp.pytree import pytree, static

Index = Any  # an integer or boolean array: NumPy on the host, a tracer under jit
Axes = tuple[int, ...]

UNARY = "unary"
# Wider factors are not coloured apart, which would take a colour for each variable.
MAX_NARROW_ARITY = 12


@pytree
class Group:
    """Factors of one arity, whose scores arrive in one array."""

    scopes: Index  # (F, arity)
    real: Index  # (F,) not padding
    outer: Index  # (F,) takes part as a factor: neither merged away nor inside another region
    inner: Index  # (F,) takes part as a node
    rooted: Index  # (F, arity) the number of spanning forests in which this variable is the parent
    regions: dict[str, Index]  # layer -> (F, positions) the inner regions that the factor holds
    shape: Axes = static()  # of one table
    region_axes: tuple[tuple[str, tuple[Axes, ...]], ...] = static()  # the axes of each position

    @property
    def size(self) -> int:
        return self.scopes.shape[-2]

    @property
    def arity(self) -> int:
        return len(self.shape)

    @property
    def is_wide(self) -> bool:
        return self.arity > MAX_NARROW_ARITY

    @property
    def children(self) -> dict[str, Index]:
        """Layer -> (F, positions): the nodes that each factor exchanges messages with."""
        return {UNARY: self.scopes, **self.regions}

    @property
    def axes(self) -> dict[str, tuple[Axes, ...]]:
        """Layer -> for each position, the table's axes that the child there spans."""
        return {UNARY: tuple((j,) for j in range(self.arity)), **dict(self.region_axes)}


@pytree
class Merge:
    """Rows of one group that are added to rows of another, because the variables are the same."""

    source_rows: Index
    target_rows: Index
    source: str = static()
    target: str = static()
    axes: Axes = static()  # transposes a source table into the target's order


@pytree
class Port:
    """The slots of one phase whose messages are the same computation."""

    rows: Index  # (steps, W) into the group's rows, repeated for each of `positions`
    sources: dict[str, Index]  # layer -> (steps, W, others) the factor's other slots
    group: str = static()
    layer: str = static()
    positions: Axes = static()


@pytree
class Phase:
    """Steps of one shape. A step updates nodes that share no factor."""

    nodes: dict[str, Index]  # layer -> (steps, V); the last column is always padding
    owners: dict[str, Index]  # layer -> (steps, W) each slot's column in `nodes`, port after port
    ports: tuple[Port, ...]


@pytree
class Sweep:
    """The order of updates on a loopy graph. Messages are stored in this order."""

    phases: tuple[Phase, ...]
    slots: dict[str, dict[str, Index]]  # group -> layer -> (F, positions); absent is the last slot
    places: dict[str, Index]  # layer -> (N,) each node's place among the phases' nodes

    def num_slots(self, layer: str) -> int:
        """The rows of a layer's message array, including the last, which stays zero."""
        return 1 + sum(math.prod(phase.owners[layer].shape[-2:]) for phase in self.phases)


@pytree
class Graph:
    """A compiled graphical model's structure. Build one with `factor_graph`, `chain` or `grid`.

    `num_states`, `num_variables`, `max_states`, `scopes` and `shapes` are public; the other
    attributes may change between releases.
    """

    num_states: Index  # (N,); 0 for a variable that is padding
    groups: dict[str, Group]
    merges: tuple[Merge, ...]
    colours: dict[str, Index]  # layer -> (N,); nodes of one colour share no narrow factor
    rank: Index  # (N,) each variable's place in a breadth-first order
    depth: Index  # (N,) and its distance from that search's root
    num_forests: Index  # () the spanning forests that `Group.rooted` counts
    sweep: Sweep
    descent: dict[str, Index]  # on a forest, group -> (steps, W) factors from the roots down
    max_states: int = static()
    factors: tuple[str, ...] = static()  # the groups with outer rows
    layers: tuple[str, ...] = static()  # "unary", then the groups with inner rows
    is_region_graph: bool = static()
    is_forest: bool = static()
    is_chain: bool = static()  # one group, whose row i joins variables i and i + 1
    is_ragged: bool = static()  # some variable has fewer than `max_states` states

    @property
    def num_variables(self) -> int:
        return self.num_states.shape[-1]

    @property
    def scopes(self) -> dict[str, Index]:
        """Group -> (F, arity): the variables of each factor."""
        return {name: group.scopes for name, group in self.groups.items()}

    @property
    def shapes(self) -> dict[str, Axes]:
        """The shape of the potentials under each key."""
        tables = {name: (group.size, *group.shape) for name, group in self.groups.items()}
        return {UNARY: (self.num_variables, self.max_states), **tables}

    def __repr__(self) -> str:
        groups = "".join(f", {name}={group.size}" for name, group in self.groups.items())
        return f"Graph(variables={self.num_variables}, states={self.max_states}{groups})"
