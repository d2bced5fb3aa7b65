"""The linear model that most of the estimators train, and the layout of its weights.

The weights are a dict. "unary" is (features, states), and "bias" is (states,). Every other key
names a group of edges, such as "edges" or "horizontal", whose edges all use the same weights: one
(states, states) table, or (edge features, states, states) if the edges have features. `UNARY` is
the string "unary", and `product` contracts the features' last axis with the weights' first.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from latentsp.estimators.features.rows import FeatureRows
from latentsp.graphs.graph import UNARY
from latentsp.learning.models import product

Weights = dict[str, Any]  # arrays by name
Inputs = dict[str, Any]  # one example's arrays by name: its node features, edge features and so on


def pairwise_model(params: Weights, x: Inputs) -> dict:
    """One example's potentials: unary scores, and pairwise tables for each group of edges.

    Args:
        params: the weights, and optionally two untrained arrays of 0 and -inf. "forbidden" is
            (states, states), and is added to every table. "ends" is (2, states), and is added to
            the unary scores of the first and the last position of a sequence.
        x: "unary", the (variables, features) node features; "offset", which is (states,) and is
            added to the bias; the edge features of any group, under its name; and "ends", which
            flags the first and the last position, if `params` has that key.
    """
    potentials = {UNARY: product(x[UNARY], params[UNARY]) + (params["bias"] + x["offset"])[None]}
    for side, scores in enumerate(params.get("ends", ())):
        potentials[UNARY] += jnp.where(x["ends"][:, side, None], scores[None], 0)
    for group in sorted(params.keys() - {UNARY, "bias", "forbidden", "ends"}):
        tables = product(x[group], params[group]) if group in x else params[group]
        potentials[group] = tables
        if "forbidden" in params:
            potentials[group] += jnp.broadcast_to(params["forbidden"], tables.shape)
    return potentials


def with_end_flags(inputs: list[Inputs], rows: FeatureRows) -> list[Inputs]:
    """Give each sequence the input "ends": (positions, 2) flags of its first and last position."""
    flags_by_example = rows.split(rows.end_flags())
    return [x | {"ends": flags} for x, flags in zip(inputs, flags_by_example, strict=True)]


def edge_weights(params: Weights) -> Weights:
    """The weights of each group of edges."""
    return {name: w for name, w in params.items() if name not in (UNARY, "bias")}


def strongest(
    weights: np.ndarray, count: int, row_names: Sequence, column_names: Sequence
) -> list[tuple[Any, Any, float]]:
    """(row name, column name, weight) for the `count` entries of largest magnitude in a matrix."""
    order = np.argsort(-abs(weights), axis=None, kind="stable")[:count]
    return [
        (row_names[i], column_names[j], float(weights[i, j]))
        for i, j in zip(*np.unravel_index(order, weights.shape), strict=True)
    ]
