"""The best labelling, and how far from optimal it can be."""

from typing import Any

import jax
import numpy as np

from latentsp.algorithms.settings import check_settings
from latentsp.algorithms.solver import DEFAULT_SOLVER, Solver
from latentsp.core.arrays import is_outermost, to_host
from latentsp.core.meshes import in_any_mesh
from latentsp.core.status import report
from latentsp.graphs.graph import Graph
from latentsp.model.evidence import check_evidence, check_hidden, refuse_shares
from latentsp.model.potentials import Potentials, check_potentials, raise_on_bad_scores
from latentsp.model.shares import Shares
from latentsp.queries.dispatch import ask
from latentsp.queries.portfolio import Question, by_portfolio
from latentsp.queries.relaxation import Decoding, decoding


@in_any_mesh
def decode(
    graph: Graph,
    potentials: Potentials,
    evidence: Any = None,
    *,
    hidden: Any = None,
    solver: Solver = DEFAULT_SOLVER,
    seconds: float | None = None,
    seed: int = 0,
) -> Decoding:
    """Find the labelling with the highest score: exactly on a forest, otherwise with a bound.

    On a loopy graph this chooses by the model's structure among a minimum cut, elimination, message
    passing, mini-buckets, annealing and a search of neighbourhoods, and stops at a proof. Ctrl-C
    then returns the best so far, with status INTERRUPTED. Under `jit` or `vmap` it only passes
    messages; with `hidden` or `Shares` it does that, and backtracks if a constraint is broken.

    Args:
        graph, potentials, evidence: as for `infer`.
        hidden: an (N,) mask of variables to sum out at temperature 1 (marginal MAP). The score
            is then `infer`'s log-partition function given the labels.
        solver: when to stop passing messages.
        seconds: search for about this long, unless there is a proof sooner. The default is a fixed
            amount of work, so that the result can be repeated.
        seed: of the search.

    Returns:
        A `Decoding`.

    Raises:
        ValueError: as for `infer`, and for `seconds` that are not positive or are under `jit`.
        TypeError: for `hidden` together with `Shares`.

    >>> import latentsp as lsp
    >>> lsp.decode(lsp.chain(3, 2), {"edges": [[0, 1], [1, 0]]}, [1, -1, -1]).labels.tolist()
    [1, 0, 1]
    """
    potentials, evidence = check_potentials(graph, potentials), check_evidence(graph, evidence)
    if hidden is not None:
        refuse_shares(evidence, "marginal MAP")
    settings, hidden = check_settings(graph, 1.0, None, solver), check_hidden(graph, hidden)
    is_on_the_host = is_outermost(graph, potentials, evidence, settings, hidden)
    if seconds is not None and not (is_on_the_host and 0 < seconds < np.inf):
        raise ValueError(
            f"seconds must be a positive number, and works only outside jit; got {seconds}"
        )
    if graph.is_exact or hidden is not None or isinstance(evidence, Shares) or not is_on_the_host:
        result = ask(decoding, graph, potentials, evidence, settings, hidden)
    else:
        raise_on_bad_scores(graph, potentials)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            result = by_portfolio(
                Question(graph, *to_host((potentials, evidence, settings))), seconds, seed
            )
        result = jax.device_put(result)
    report(result.status, "decode")
    return result
