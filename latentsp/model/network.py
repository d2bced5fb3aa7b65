"""A Bayesian network with named variables and states, and the factor graph that stands for it.

Each conditional probability table becomes a factor. Tables of similar shape are padded and stacked
into a *group*, a set of factors whose scores are one array.
"""

import graphlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latentsp.core.axes import HostOrDevice
from latentsp.graphs.builders import factor_graph
from latentsp.graphs.graph import Graph
from latentsp.graphs.indices import corner  # indexes the unpadded part of one stacked table

MAX_ENTRIES = 2**24  # in all the tables together, so that a network cannot exhaust memory
MAX_PARENTS = 24  # of one variable; even binary parents fill MAX_ENTRIES at this number
# A table joins a group if the group then holds at most this many entries of padding. Fewer groups
# compile sooner, and less padding runs faster.
TOLERATED_PADDING = 2000

VariableName = Any  # anything hashable, such as a string or a data frame's column label


def ancestral_order(parents: Mapping[VariableName, Collection]) -> list[VariableName]:
    """The variables, each after its parents."""
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        raise ValueError(
            f"the edges form a cycle: {' → '.join(map(repr, error.args[1]))}"
        ) from None


def check_size(
    states: Mapping[VariableName, Collection], parents: Mapping[VariableName, Collection]
) -> None:
    """Refuse a network whose tables would be too large, before any of them is allocated."""
    entries = 0
    for name, its_parents in parents.items():
        if len(its_parents) > MAX_PARENTS:
            raise ValueError(f"{name!r} has more than the limit of {MAX_PARENTS} parents")
        entries += math.prod(len(states[variable]) for variable in (*its_parents, name))
        if entries > MAX_ENTRIES:
            raise ValueError(
                f"with that of {name!r}, the tables exceed the limit of {MAX_ENTRIES:,} entries"
            )


class Layout(NamedTuple):
    """A network's factor graph, and where its potentials find the network's probabilities."""

    graph: Graph
    # By group, in the shape of its potentials: indices into `Network.entries`, or -1 for padding.
    places: dict[str, np.ndarray]

    def potentials(self, logs: HostOrDevice) -> dict[str, HostOrDevice]:
        """The potentials, given the logarithms of `Network.entries`. Inference ignores padding."""
        return {name: logs[places] for name, places in self.places.items()}


class _IndexedTable(NamedTuple):
    """One conditional probability table as a factor."""

    scope: np.ndarray  # the number of the variable on each axis
    places: np.ndarray  # in the table's shape, indices into `Network.entries`


@dataclass(frozen=True)
class Network:
    """A Bayesian network. Its three dicts have the variables' names as keys, in the same order."""

    states: dict[VariableName, list]  # the names of each variable's states
    parents: dict[VariableName, tuple]
    tables: dict[VariableName, np.ndarray]  # an axis for each parent, and then one for the variable

    @property
    def entries(self) -> np.ndarray:
        """The probabilities of all the tables, in one vector."""
        return np.concatenate([table.ravel() for table in self.tables.values()])

    @property
    def logs(self) -> np.ndarray:
        """The logarithms of `entries`, with -inf for a probability of 0."""
        with np.errstate(divide="ignore"):
            return np.log(self.entries)

    def by_table(self, values: np.ndarray) -> dict[VariableName, np.ndarray]:
        """Cut a vector that is ordered like `entries` into the shapes of the tables."""
        ends = np.cumsum([table.size for table in self.tables.values()])
        pairs = zip(self.tables.items(), np.split(values, ends[:-1]), strict=True)
        return {name: flat.reshape(table.shape) for (name, table), flat in pairs}

    def scopes(self) -> dict[VariableName, list[int]]:
        """The number of the variable on each axis of each table."""
        numbers = {name: number for number, name in enumerate(self.states)}
        return {
            name: [numbers[variable] for variable in (*parents, name)]
            for name, parents in self.parents.items()
        }

    def ancestors_of(self, names: Collection[VariableName]) -> "Network":
        """The network of these variables and their ancestors.

        It gives them the same distribution, because the other tables sum to 1.
        """
        kept = set(names)
        for name in reversed(ancestral_order(self.parents)):
            kept.update(self.parents[name] if name in kept else ())

        def restricted(by_name: dict) -> dict:
            return {name: value for name, value in by_name.items() if name in kept}

        return Network(restricted(self.states), restricted(self.parents), restricted(self.tables))

    def layout(self) -> Layout:
        """The factor graph with a factor for each table, in few groups."""
        factors = []
        numbered = self.by_table(np.arange(len(self.entries), dtype=np.int32))
        for name, scope in self.scopes().items():
            # With the longest axes first, more tables have similar shapes.
            axes = np.argsort([-size for size in numbered[name].shape], kind="stable")
            factors.append(_IndexedTable(np.take(scope, axes), numbered[name].transpose(axes)))
        # Sorting puts similar shapes side by side. Each table joins the last group, if it fits.
        groups: list[list[_IndexedTable]] = []
        for factor in sorted(factors, key=lambda x: (x.places.ndim, x.places.shape)):
            if groups and _padding([*groups[-1], factor]) <= TOLERATED_PADDING:
                groups[-1].append(factor)
            else:
                groups.append([factor])
        scopes = {
            f"tables {i}": np.array([factor.scope for factor in group])
            for i, group in enumerate(groups)
        }
        graph, places = factor_graph(list(map(len, self.states.values())), scopes), {}
        for name, group in zip(scopes, groups, strict=True):
            places[name] = np.full(graph.shapes[name], -1, np.int32)
            for row, factor in enumerate(group):
                places[name][corner(row, factor.places.shape)] = factor.places
        return Layout(graph, places)


def _padding(factors: list[_IndexedTable]) -> float:
    """The entries of padding if these tables are stacked; infinite if their arities differ."""
    shapes = {factor.places.shape for factor in factors}
    if len(set(map(len, shapes))) > 1:
        return math.inf
    largest = math.prod(map(max, zip(*shapes, strict=True)))
    return sum(largest - factor.places.size for factor in factors)
