"""Counting numbers c: the weight of each region's entropy."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.graphs.graph import UNARY, Graph
from latentsp.inference.scores import to_nodes
from latentsp.inference.status import is_concrete
from latentsp.pytree import pytree, static

NAMES = ("trw", "uniform", "bethe")
CountingOption = str | Mapping[str, Any] | None


@pytree
class CountingChoice:
    """A checked `counting` argument. Names are traced, so that they share a compilation."""

    arrays: dict[str, Array]  # by key; empty for a name
    index: Array  # into NAMES; -1 for arrays
    is_exact: bool = static()  # the graph is a forest and these numbers make it exact

    def is_named(self, name: str) -> Array:
        return self.index == NAMES.index(name)


@pytree
class Counting:
    """The numbers themselves. Regions that take no part count 1."""

    nodes: dict[str, Array]  # layer -> (N,)
    factors: dict[str, Array]  # group -> (F,)


def check_counting(graph: Graph, counting: CountingOption) -> CountingChoice:
    if counting is None:
        counting = "uniform" if graph.is_region_graph else "trw"
    if isinstance(counting, str) and counting in NAMES:
        if graph.is_region_graph and counting != "uniform":
            raise ValueError(
                f"counting={counting!r} overcounts nested regions; a region graph takes "
                '"uniform" or positive arrays'
            )
        is_exact = graph.is_forest and counting != "uniform"
        return CountingChoice({}, jnp.asarray(NAMES.index(counting), jnp.int32), is_exact)
    if not isinstance(counting, Mapping):
        raise ValueError(f"counting must be one of {NAMES}, or arrays by group; got {counting!r}")

    needed = {UNARY, *(name for name, g in graph.groups.items() if g.arity > 1 and g.size)}
    if unknown := sorted(set(counting) - set(graph.shapes)):
        raise ValueError(f"unknown counting key {unknown[0]!r}; the graph has {list(graph.shapes)}")
    if missing := sorted(needed - set(counting)):
        raise ValueError(
            f"counting lacks the key {missing[0]!r}; give numbers for {sorted(needed)}"
        )
    arrays = {name: jnp.asarray(values, float) for name, values in counting.items()}
    for name, values in arrays.items():
        if values.shape not in ((), graph.shapes[name][:1]):
            raise ValueError(
                f"counting[{name!r}] has shape {values.shape}; "
                f"expected {graph.shapes[name][:1]} or a scalar"
            )
    choice = CountingChoice(arrays, jnp.asarray(-1, jnp.int32), False)
    numbers = counting_numbers(graph, choice, jnp.result_type(float))
    if is_concrete(bad := has_bad_counting(graph, numbers)) and bad:
        raise ValueError(
            "counting numbers must be finite and positive; on a factor graph a variable's may be "
            "negative, if its sum with those of its factors is positive"
        )
    return choice


def plus_factors(graph: Graph, layer: str, own: Array, factors: dict[str, Array]) -> Array:
    """Each node's number plus those of the factors that hold it."""
    for name, numbers in factors.items():
        if layer in (children := graph.groups[name].children):
            spread = jnp.broadcast_to(numbers[:, None], children[layer].shape + numbers.shape[1:])
            own = to_nodes(graph, name, layer, own, spread)
    return own


def _explicit(graph: Graph, arrays: dict[str, Array], dtype: np.dtype) -> dict[str, Array]:
    """Numbers for every key. Merged factors are one region, whose numbers add."""
    numbers = {
        name: jnp.broadcast_to(arrays.get(name, 0.0), shape[:1]).astype(dtype)
        for name, shape in graph.shapes.items()
    }
    for merge in graph.merges:
        extra = jnp.where(merge.source_rows >= 0, numbers[merge.source][merge.source_rows], 0)
        numbers[merge.target] = numbers[merge.target].at[merge.target_rows].add(extra)
    return numbers


def counting_numbers(graph: Graph, choice: CountingChoice, dtype: np.dtype) -> Counting:
    if choice.arrays:
        numbers = _explicit(graph, choice.arrays, dtype)
    else:
        numbers = {name: jnp.ones(shape[0], dtype) for name, shape in graph.shapes.items()}
    factors = {}
    for name in graph.factors:
        group = graph.groups[name]
        rho = jnp.sum(group.rooted, 1).astype(dtype) / graph.num_forests.astype(dtype)
        factors[name] = jnp.where(
            group.outer, jnp.where(choice.is_named("trw"), rho, numbers[name]), 1
        )
    balanced = plus_factors(graph, UNARY, numbers[UNARY], {name: -c for name, c in factors.items()})
    numbers[UNARY] = jnp.where(
        choice.is_named("trw") | choice.is_named("bethe"), balanced, numbers[UNARY]
    )
    nodes = {
        layer: jnp.where(graph.groups[layer].inner, numbers[layer], 1) for layer in graph.layers[1:]
    }
    return Counting({UNARY: jnp.where(graph.num_states > 0, numbers[UNARY], 1), **nodes}, factors)


def has_bad_counting(graph: Graph, counting: Counting) -> Array:
    positive = [*counting.factors.values()]
    if graph.is_region_graph:
        positive += counting.nodes.values()
    else:
        positive.append(plus_factors(graph, UNARY, counting.nodes[UNARY], counting.factors))
    return ~jnp.stack([jnp.all((c > 0) & (c < jnp.inf)) for c in positive]).all()
