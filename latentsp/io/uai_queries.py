"""What goes with a UAI model: evidence, queries and results."""

import math
import re
import warnings
from typing import Any

import numpy as np

from latentsp.graphs.graph import Graph
from latentsp.io.atomic import replacing
from latentsp.io.tokens import PathLike, Tokens, open_text
from latentsp.model.evidence import check_evidence, refuse_shares


def read_evidence(path: PathLike, graph: Graph) -> np.ndarray:
    """Read `count variable state ...`, perhaps led by a sample count of 1, as (N,) evidence."""
    tokens, size = Tokens(path), graph.num_variables
    if re.match(r"\s*1\s", tokens.text) and tokens.remaining % 2 == 0:
        tokens.take(1, "the sample count")
    count = tokens.integer("the number of observed variables", 0, size)
    if count and tokens.remaining > 2 * count:
        tokens.fail(
            f"{count} observations need {2 * count} values, but {tokens.remaining} follow; "
            "a file with several samples must be split"
        )
    evidence = np.full(size, -1, np.int32)
    for _ in range(count):
        variable = tokens.integer("an observed variable", 0, size - 1)
        last = int(graph.num_states[variable]) - 1
        state = tokens.integer(f"the state of variable {variable}", 0, last)
        if evidence[variable] not in (-1, state):
            tokens.fail(f"variable {variable} is observed as both {evidence[variable]} and {state}")
        evidence[variable] = state
    if tokens.remaining:
        warnings.warn(f"{path}: ignored {tokens.remaining} values after a count of 0", stacklevel=2)
    return evidence


def write_evidence(path: PathLike, graph: Graph, evidence: Any) -> None:
    """Write (N,) evidence, with -1 for unknown."""
    states = check_evidence(graph, refuse_shares(evidence, "an evidence file"))
    if states is None or states.ndim != 1:
        raise ValueError("an evidence file holds single states: give (N,) integers, not a mask")
    (observed,) = np.nonzero(states >= 0)
    with replacing(path) as draft, open_text(draft, "w", path) as file:
        print(len(observed), *np.column_stack([observed, states[observed]]).ravel(), file=file)


def read_query(path: PathLike, graph: Graph) -> np.ndarray:
    """Read `count variable ...`: the variables that marginal MAP maximises over, in file order."""
    tokens, size = Tokens(path), graph.num_variables
    count = tokens.integer("the number of query variables", 0, size)
    variables = tokens.integers(count, "the query variables", 0, size - 1)
    if len(set(variables)) < count:
        tokens.fail("a query variable is listed twice")
    if tokens.remaining:
        tokens.fail(
            f"{tokens.remaining} values follow the {count} query variables", tokens.position
        )
    return np.array(variables, np.int32)


def format_marginals(graph: Graph, unary: np.ndarray) -> str:
    rows = (
        f"{count} " + " ".join(f"{p:.8g}" for p in row[:count])
        for count, row in zip(graph.num_states, unary, strict=True)
    )
    return f"MAR\n{graph.num_variables} {' '.join(rows)}"


def format_partition(log_partition: float) -> str:
    return f"PR\n{log_partition / math.log(10):.10g}"


def format_map(labels: np.ndarray) -> str:
    return "MAP\n" + " ".join(map(str, [len(labels), *labels]))


def format_marginal_map(query: np.ndarray, labels: np.ndarray) -> str:
    pairs = np.column_stack([query, labels[query]]).ravel()
    return "MMAP\n" + " ".join(map(str, [len(query), *pairs]))
