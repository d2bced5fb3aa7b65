"""Counting numbers c: the weight of each region's entropy in the variational objective.

A factor p has c_p, and a *node* r has c_r. The nodes are what factors send messages to: the
variables, and in a region graph the *inner regions*, sets of variables that lie inside a factor.

    "uniform"  c_p = 1, and c_r = 1, as in Schwing et al. (2012) and Chen et al. (2015).
    "bethe"    c_p = 1, and c_r = 1 − Σ c_p over the factors that hold r.
    "trw"      c_p = ρ_p, the fraction of the graph's spanning forests that hold p; c_r as above.

A user may also give numbers for "unary" and for each *group*, a named set of factors. The
algorithms want them in the order of the graph's *skeleton*, its index arrays: one array for all the
nodes (`pack_nodes`), and one for each *family*, a set of groups that are joined (`pack_rows`).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from latentsp.core.arrays import add_at, as_array, is_concrete, namespace, take, to_host
from latentsp.core.axes import HostOrDevice, PerFactor, PerNode
from latentsp.core.pytree import pytree
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.skeleton import Skeleton
from latentsp.model.packing import pack_nodes, pack_rows

NAMES = ("trw", "uniform", "bethe")  # the rules that a user can ask for by name
CountingArgument = str | Mapping[str, Any] | None  # a name, numbers by key, or the default


@pytree
class Counting:
    """The counting numbers of one graph. Padding, and any other unused row, counts 1."""

    nodes: PerNode
    factors: tuple[PerFactor, ...]  # for each family
    totals: PerNode  # each node's number plus those of the factors that hold it
    overshoots: PerNode  # how much of a change in a node's belief its factors send back reversed


def with_factors(skeleton: Skeleton, nodes: PerNode, factors: tuple[PerFactor, ...]) -> PerNode:
    """Each node's number plus those of the factors that hold it."""
    for family, numbers in zip(skeleton.families, factors, strict=True):
        shape = family.children.shape  # the nodes of each factor; `add_at` skips the padding, -1
        spread = namespace(numbers).broadcast_to(numbers[:, None], shape)
        nodes = add_at(nodes, family.children, spread)
    return nodes


def _overshoots(totals: PerNode, sums: PerNode, squares: PerNode) -> PerNode:
    """How strongly each node's update can set off an oscillation.

    With s = c_p / (c_r + Σ c_p), up to s (1 − s) of a change in a node's belief comes back reversed
    through each factor p. The sum of these is the *overshoot*. It is below 1 for positive counting
    numbers and 0 for Bethe's, but for tree-reweighted ones it grows with the node's degree.
    `totals`, `sums` and `squares` are c_r + Σ c_p, Σ c_p and Σ c_p².
    """
    return (sums - squares / totals) / totals


@pytree
class CountingRule:
    """A checked `counting` argument: either the name of a rule, or the user's numbers.

    The name is held as an array, so that all the named rules share one compiled program.
    """

    arrays: dict[str, HostOrDevice]  # the user's numbers by key; empty for a named rule
    name: HostOrDevice  # an index into NAMES; -1 if the user gave numbers

    def is_named(self, name: str) -> HostOrDevice:
        return self.name == NAMES.index(name)

    def equals(self, other: "CountingRule") -> HostOrDevice:
        """Whether the two rules have the same name, or the same numbers."""
        if self.arrays.keys() != other.arrays.keys():
            return np.False_
        same = [(self.arrays[key] == other.arrays[key]).all() for key in self.arrays]
        return namespace(self, other).array([self.name == other.name, *same]).all()

    def _given(self, graph: Graph, dtype: np.dtype) -> dict[str, HostOrDevice]:
        """A number for every row of every key: the user's, or all 1 for a named rule."""
        xp, numbers = namespace(self.arrays), {}
        default = np.float32(0 if self.arrays else 1)  # a key that the user left out adds nothing
        for name, shape in graph.shapes.items():
            numbers[name] = xp.broadcast_to(self.arrays.get(name, default), shape[:1]).astype(dtype)
        # Factors on the same variables are merged into one region, so the user's numbers add.
        for merge in graph.merges if self.arrays else ():
            extra = take(numbers[merge.source], merge.source_rows)
            numbers[merge.target] = add_at(numbers[merge.target], merge.target_rows, extra)
        return numbers

    def numbers(self, graph: Graph, dtype: np.dtype) -> Counting:
        """The counting numbers that this rule gives on a graph."""
        skeleton, given = graph.skeleton, self._given(graph, dtype)
        xp, factors = namespace(self, skeleton), []
        # The name may be traced, so `where` selects the rule and not `if`.
        for family, of_family in zip(skeleton.families, pack_rows(graph, given), strict=True):
            rho = family.rho(skeleton.num_forests.astype(dtype))  # ρ_p for each factor
            chosen = xp.where(self.is_named("trw"), rho, of_family)
            factors.append(xp.where(family.is_real, chosen, 1))  # 1 for padding and duplicates
        nodes = pack_nodes(graph, given)
        # Σ c_p and Σ c_p², over the factors p that hold each node.
        sums, squares = (
            with_factors(skeleton, xp.zeros_like(nodes), tuple(c**power for c in factors))
            for power in (1, 2)
        )
        nodes = xp.where(self.is_named("trw") | self.is_named("bethe"), 1 - sums, nodes)
        # The nodes are the variables and then all rows of the groups `graph.layers[1:]`. Unused
        # ones count 1: variables with no states, which are padding, and rows that are not `inner`.
        is_inner_region = {name: graph.groups[name].inner for name in graph.layers[1:]}
        takes_part = {UNARY: graph.num_states > 0} | is_inner_region
        nodes = xp.where(pack_nodes(graph, takes_part), nodes, 1)
        totals = nodes + sums
        with np.errstate(all="ignore"):  # `is_bad` reports numbers that are out of range
            return Counting(nodes, tuple(factors), totals, _overshoots(totals, sums, squares))

    def is_bad(self, graph: Graph) -> HostOrDevice:
        """Whether any of the user's numbers is not finite and positive.

        On a factor graph, only the sum of a variable's number and its factors' has to be.
        """
        if not self.arrays:
            return np.False_
        c = self.numbers(graph, next(iter(self.arrays.values())).dtype)
        of_nodes = c.nodes if graph.is_region_graph else c.totals
        every = namespace(c).concatenate([of_nodes, *c.factors])
        return ~((every > 0) & (every < np.inf)).all()


def default_counting(graph: Graph) -> str:
    """The rule if the caller names none. "trw" would overcount a region graph's nested regions."""
    return "uniform" if graph.is_region_graph else "trw"


def check_counting(graph: Graph, counting: CountingArgument) -> CountingRule:
    """Check a user's `counting` argument. The values of traced numbers are left to `is_bad`."""
    if counting is None:
        counting = default_counting(graph)
    if isinstance(counting, str) and counting in NAMES:
        if graph.is_region_graph and counting != "uniform":
            raise ValueError(
                f"counting={counting!r} overcounts nested regions; a region graph takes "
                '"uniform" or positive arrays'
            )
        return CountingRule({}, np.int32(NAMES.index(counting)))
    if not isinstance(counting, Mapping):
        raise ValueError(f"counting must be one of {NAMES}, or arrays by group; got {counting!r}")

    # Factors on one variable or none are not regions of their own, and so need no numbers.
    needed = {UNARY, *(name for name, g in graph.groups.items() if g.arity > 1 and g.size)}
    if unknown := sorted(set(counting) - set(graph.shapes)):
        raise ValueError(f"unknown counting key {unknown[0]!r}; the graph has {list(graph.shapes)}")
    if missing := sorted(needed - set(counting)):
        raise ValueError(
            f"counting lacks the key {missing[0]!r}; give numbers for {sorted(needed)}"
        )
    arrays = {name: as_array(values, float) for name, values in counting.items()}
    for name, values in arrays.items():
        if values.shape not in ((), graph.shapes[name][:1]):
            raise ValueError(
                f"counting[{name!r}] has shape {values.shape}; "
                f"expected {graph.shapes[name][:1]} or a scalar"
            )
    rule = CountingRule(arrays, np.int32(-1))
    if is_concrete(rule, graph) and to_host(rule).is_bad(to_host(graph)):
        raise ValueError(
            "counting numbers must be finite and positive; on a factor graph a variable's may be "
            "negative, if its sum with those of its factors is positive"
        )
    return rule
