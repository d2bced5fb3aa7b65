"""A model as a plain list of float64 tables, for the algorithms that run on the host."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from latentsp.graphs.arrays import corner
from latentsp.graphs.graph import UNARY, Graph
from latentsp.inference.evidence import as_mask, check_evidence
from latentsp.inference.potentials import (
    Potentials,
    as_table,
    check_potentials,
    raise_on_bad_scores,
)
from latentsp.inference.status import is_concrete

Scope = tuple[int, ...]


class TooLargeError(ValueError):
    """The model needs more memory than allowed."""


@dataclass(frozen=True)
class HostModel:
    num_states: list[int]  # padding has one state
    factors: list[tuple[Scope, np.ndarray]]  # first each variable's unaries, evidence included
    origins: list[tuple[str, int]]  # the key and the row of each factor


def host_model(graph: Graph, potentials: Potentials, evidence: Any, max_entries: int) -> HostModel:
    """Check the arguments, and cut every table to its variables' own states."""
    if not is_concrete(graph, potentials, evidence):
        raise TypeError(
            "this function runs on the host, and cannot be used under jit, vmap or grad"
        )
    with jax.enable_x64():
        checked = check_potentials(graph, potentials)
        if (entries := sum(map(math.prod, graph.shapes.values()))) > max_entries:
            raise TooLargeError(
                f"as dense tables the model has 2^{math.log2(entries):.0f} entries; "
                f"the limit is {max_entries:,}"
            )
        raise_on_bad_scores(graph, checked)
        arrays = {name: np.zeros(shape) for name, shape in graph.shapes.items()}
        for name, potential in checked.items():
            arrays[name][:] = as_table(graph.shapes[name], potential)

    padding = np.asarray(graph.num_states) == 0
    evidence = check_evidence(graph, evidence)
    if evidence is not None:
        arrays[UNARY][~as_mask(evidence, graph.max_states)] = -np.inf
    arrays[UNARY][padding] = 0

    counts = np.maximum(np.asarray(graph.num_states), 1).tolist()
    scopes = {(UNARY, i): [i] for i in range(len(counts))}
    for name, group in graph.groups.items():
        rows = np.asarray(group.scopes).tolist()
        scopes |= {(name, row): rows[row] for row in np.flatnonzero(group.real).tolist()}
    tables = [
        (tuple(scope), np.asarray(arrays[name][corner(row, (counts[i] for i in scope))]))
        for (name, row), scope in scopes.items()
    ]
    return HostModel(counts, tables, list(scopes))
