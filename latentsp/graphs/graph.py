"""`Graph`, the structure of a model: its factors as the user named them, and what is derived.

A *group* is the factors that the user gave under one name, with a row for each. Every graph has two
levels. *Factors* are the outer regions, which lie inside no other. *Nodes* are the regions that lie
inside factors and exchange messages with them: the variables, and in a region graph the inner
regions too. Nodes come in *layers* of one shape each. The variables are the layer "unary", and each
group with inner regions is another. The *skeleton* is the same structure without names, as the
arrays of indices that the algorithms loop over.

In the shapes below, N is the number of variables, and F is the number of rows in a group. A
`HostOrDevice` is a NumPy or JAX array. `@pytree` makes a frozen dataclass whose fields are a
pytree's leaves, apart from the `static()` ones, on which `jit` specialises.
"""

import itertools
import math

import numpy as np

from latentsp.core.axes import Axes, HostOrDevice
from latentsp.core.pytree import pytree, static
from latentsp.graphs.skeleton import MAX_LOW_ARITY, Skeleton

UNARY = "unary"  # the key of the variables' scores, and the name of their layer


@pytree
class Group:
    """The F factors that the user gave under one name. Their scores arrive in one array."""

    scopes: HostOrDevice  # (F, arity) the variables of each row
    real: HostOrDevice  # (F,) the row is not padding
    outer: HostOrDevice  # (F,) the row is a factor: not merged away, nor inside another region
    inner: HostOrDevice  # (F,) the row lies inside another region, and so is a node
    # (F, arity) the number of the graph's rooted spanning forests that hold the factor with this
    # variable as its parent, the one nearest the root. Tree-reweighting takes its weights from it.
    rooted: HostOrDevice
    # Only in a region graph: the name of another group -> (F, positions) the rows of that group
    # that lie inside each factor, or -1. A position is one choice of the factor's axes.
    regions: dict[str, HostOrDevice]
    shape: Axes = static()  # of one factor's table
    # For each key of `regions`, a pair: that name, and the table's axes at each position.
    region_axes: tuple[tuple[str, tuple[Axes, ...]], ...] = static()

    @property
    def size(self) -> int:
        return self.scopes.shape[-2]  # F; counted from the end, as a stack of graphs adds an axis

    @property
    def arity(self) -> int:
        return len(self.shape)

    @property
    def is_high_arity(self) -> bool:
        """Whether the factors have too many variables to give each a colour of its own."""
        return self.arity > MAX_LOW_ARITY

    @property
    def children(self) -> dict[str, HostOrDevice]:
        """Layer -> (F, positions): the nodes that each factor exchanges messages with."""
        return {UNARY: self.scopes, **self.regions}

    @property
    def axes(self) -> dict[str, tuple[Axes, ...]]:
        """Layer -> for each position, the axes of the table that the node there covers."""
        return {UNARY: tuple((j,) for j in range(self.arity)), **dict(self.region_axes)}

    def nodes(self, first_nodes: dict[str, int]) -> np.ndarray:
        """(F, positions) each factor's nodes, numbered across all layers; -1 for none.

        `children` numbers them within each layer, and `first_nodes` says where each layer starts.
        A row that is not a factor (padding, merged away, or an inner region) gets no nodes.
        """
        layers = ((self.children[layer], first_nodes[layer]) for layer in self.axes)
        nodes = np.hstack([np.where(ids < 0, -1, ids + first) for ids, first in layers])
        return np.where(self.outer[:, None], nodes, -1)


@pytree
class Merge:
    """Rows of one group whose tables are added to other rows, which have the same variables."""

    source_rows: HostOrDevice  # padded with -1
    target_rows: HostOrDevice  # the row that each source row is added to
    source: str = static()  # the name of a group
    target: str = static()  # the name of a group, which may be the same one; or "unary"
    axes: Axes = static()  # transposes a source table into the target's order


@pytree
class Graph:
    """A compiled graphical model's structure. Build one with `factor_graph`, `chain` or `grid`.

    It is a pytree, so it can be an argument of a jitted function. Only the attributes below are
    public; the others may change between releases.

    Attributes:
        num_states: (N,) each variable's number of states; 0 for one that is padding.
        num_variables: N, padding included.
        max_states: K, the most states that a variable has.
        scopes: for each group, the (F, arity) variables of its factors.
        shapes: for "unary" and each group, the shape of its potentials.

    >>> import latentsp as lsp
    >>> graph = lsp.chain(3, 2)
    >>> graph.num_states.tolist(), graph.shapes
    ([2, 2, 2], {'unary': (3, 2), 'edges': (2, 2, 2)})
    """

    # Unpickling calls `Graph.__setstate__`, which latentsp/io/old_names.py attaches to this class.
    # It rebuilds the derived fields of a graph that an earlier release pickled.

    num_states: HostOrDevice  # (N,); 0 for a variable that is padding
    groups: dict[str, Group]  # the factors, under the names that the user gave
    merges: tuple[Merge, ...]  # which factors are added to others on the same variables
    # Layer -> a colour for each of its nodes. Nodes of one colour share no low-arity factor.
    colours: dict[str, HostOrDevice]
    rank: HostOrDevice  # (N,) each variable's place in a breadth-first search
    depth: HostOrDevice  # (N,) each variable's distance from its root in that search
    num_forests: HostOrDevice  # () the number of spanning forests that `Group.rooted` counts
    max_states: int = static()
    factors: tuple[str, ...] = static()  # the names of the groups that have outer rows
    layers: tuple[str, ...] = static()  # "unary", then the names of the groups with inner rows
    is_region_graph: bool = static()
    is_forest: bool = static()
    # The factors are one group, whose row i joins variable i + 1 to the last unpadded one before.
    is_chain: bool = static()
    is_ragged: bool = static()  # some variable has fewer than `max_states` states
    # `graphs.layout` fills in the next three fields, and `elimination_order`, from the others.
    skeleton: Skeleton = None  # type: ignore[assignment]
    # For each family (an array of factors in the skeleton), the names of the groups that it joins.
    families: tuple[tuple[str, ...], ...] = static(default=())
    is_one_of_many: bool = static(default=False)  # it was padded to the shapes of other graphs
    # It came from `junction_tree`, so it is solved exactly even if the options ask for approximate
    # inference. `rank` is then the reverse of an order of elimination, as it always is in a forest.
    is_junction_tree: bool = static(default=False)
    lattice: Axes = static(default=())  # (height, width) of a large 4-neighbour grid, for decoding
    # (N,) variables, padded with -1. None for a forest, and for a graph too wide to solve exactly.
    elimination_order: HostOrDevice = None

    @property
    def is_narrow(self) -> bool:
        """Whether the graph can be solved exactly: as a forest, or through its junction tree."""
        return self.is_forest or self.elimination_order is not None

    @property
    def num_variables(self) -> int:
        return self.num_states.shape[-1]

    @property
    def scopes(self) -> dict[str, HostOrDevice]:
        """Group -> (F, arity): the variables of each factor."""
        return {name: group.scopes for name, group in self.groups.items()}

    @property
    def shapes(self) -> dict[str, Axes]:
        """The shape of the potentials under each key."""
        tables = {name: (group.size, *group.shape) for name, group in self.groups.items()}
        return {UNARY: (self.num_variables, self.max_states), **tables}

    @property
    def first_nodes(self) -> dict[str, int]:
        """Layer -> the index of its first node, when all layers are numbered one after another."""
        sizes = (self.shapes[layer][0] for layer in self.layers)
        return dict(zip(self.layers, itertools.accumulate(sizes, initial=0), strict=False))

    @property
    def node_states(self) -> int:
        """The most states that a node has. An inner region's are its variables' joint states."""
        return max(math.prod(self.shapes[layer][1:]) for layer in self.layers)

    def __repr__(self) -> str:
        groups = "".join(f", {name}={group.size}" for name, group in self.groups.items())
        return f"Graph(variables={self.num_variables}, states={self.max_states}{groups})"
