"""Fit a Bayesian network's conditional probability tables by EM.

The E step finds the expected count of every entry of the tables. For a row with few missing cells
it lists the ways to fill them in. For any other row it calls `infer`, which passes messages on the
network's factor graph, and is exact if that graph is *narrow* (has a small treewidth). The M step
normalises the counts.

A `Network` has its tables' probabilities in one vector, `entries`, and their logarithms in `logs`.
Its `by_table` cuts such a vector into tables, and `scopes()` numbers each table's variables.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from latentsp.core.arrays import as_array, resize
from latentsp.core.compiling import quick_jit
from latentsp.core.sizes import power_of_two
from latentsp.core.status import Status
from latentsp.estimators.network.completions import Completions
from latentsp.graphs.junction import junction_tree
from latentsp.graphs.ordering import TooLargeError
from latentsp.model.network import Layout, Network
from latentsp.queries.infer import infer

# The most entries that a junction tree may have, since every row passes through it in every round.
MAX_EXACT_ENTRIES = 2**22
MAX_BATCH_ROWS = 128  # This bounds the memory of one call of `infer`.
MIN_BATCH_ROWS = 16  # Fewer rows are padded to this many, and so reuse one compiled program.
# With hidden variables EM has local optima, so it tries several random starts for a few rounds
# each, and continues the best. More of either takes longer, and is likelier to find a good optimum.
NUM_STARTS = 5
TRIAL_ROUNDS = 15
RANDOM_COUNT_SCALE = 10  # Random counts average this many times the prior, so as to outweigh it.


# This is `jax.jit` with `counting` static. `runs_long` has the compiler optimise it fully.
@quick_jit("counting", runs_long=True)
def _e_step_by_inference(
    layout: Layout, log_entries: Array, codes: Array, weights: Array, counting: str | None
) -> tuple[Array, tuple[Array, Array]]:
    """The expected count of each entry, and the log-likelihood and status of each row of `codes`.

    An entry's expected count is the gradient of the log-likelihood with respect to its logarithm.
    `layout` is the network's factor graph, `codes` has each cell's state or -1 if it is missing,
    and `counting` is None for exact inference or "bethe" for loopy belief propagation.
    """

    def log_likelihood(log_entries: Array) -> tuple[Array, tuple[Array, Array]]:
        potentials = layout.potentials(log_entries)
        # The tables are normalised, so ln Z given a row's known cells is their log-likelihood.
        rows = jax.vmap(lambda row: infer(layout.graph, potentials, row, counting=counting))(codes)
        return (weights * rows.log_partition).sum(), (rows.log_partition, rows.status)

    return jax.grad(log_likelihood, has_aux=True)(log_entries)


class ExpectedCounts(NamedTuple):
    """The result of an E step."""

    counts: np.ndarray  # one for each entry of each table, in one vector
    log_likelihoods: np.ndarray  # of the known cells of each distinct row
    status: int  # the worst `Status` of any row's inference


class DistinctRows:
    """A frame's distinct rows, so that the E step solves identical rows only once.

    Attributes:
        network: gives the variables, their states and their parents.
        codes: (distinct rows, variables) the index of each cell's state, or -1 if it is missing.
        inverse: for each row of the frame, the index of its distinct row.
        weights: for each distinct row, the total sample weight of its copies.
        completions: the ways to fill in those rows that have few missing cells.
        is_complete: for each distinct row, whether it has no missing cell.
    """

    def __init__(self, network: Network, codes: np.ndarray, weights: np.ndarray) -> None:
        self.network = network
        self.codes, self.inverse = np.unique(codes, axis=0, return_inverse=True)
        self.weights = np.bincount(self.inverse, weights)
        self.completions = Completions.of(network, self.codes)
        self.is_complete = (self.codes >= 0).all(1)

    @functools.cached_property
    def layout(self) -> Layout:
        """The network's factor graph or, if that is not narrow, its junction tree if that fits."""
        layout = self.network.layout()
        with contextlib.suppress(TooLargeError):
            if not layout.graph.is_narrow:
                return layout._replace(graph=junction_tree(layout.graph, MAX_EXACT_ENTRIES))
        return layout

    @property
    def counting(self) -> str | None:
        """The option of `infer`: None if the graph is solved exactly, or "bethe" for loopy BP."""
        return None if self.layout.graph.is_narrow else "bethe"

    def observed_counts(self) -> np.ndarray:
        """The count of each entry of each table, over the rows that have all that table's cells."""
        counts = self.network.by_table(np.zeros(len(self.network.entries)))
        for name, scope in self.network.scopes().items():
            cells = self.codes[:, scope]
            is_observed = (cells >= 0).all(1)
            np.add.at(counts[name], tuple(cells[is_observed].T), self.weights[is_observed])
        return np.concatenate([table.ravel() for table in counts.values()])

    def e_step(self, network: Network) -> ExpectedCounts:
        """The expected counts, and the rows' log-likelihoods, under the tables of `network`."""
        log_entries, status = network.logs, int(Status.OK)
        counts, log_likelihoods = self.completions.e_step(log_entries, self.weights)
        # The rows with too many completions go to `infer`, in batches that all have the same size.
        unlisted = np.flatnonzero(~self.completions.is_listed)
        size = min(MAX_BATCH_ROWS, power_of_two(max(len(unlisted), MIN_BATCH_ROWS)))
        for first in range(0, len(unlisted), size):
            batch = unlisted[first : first + size]
            codes = resize(self.codes[batch], [size], -1)  # Padding has no known cell and weight 0.
            weights = as_array(resize(self.weights[batch], [size]), float)
            result = _e_step_by_inference(
                self.layout, as_array(log_entries, float), codes, weights, self.counting
            )
            batch_counts, (batch_log_likelihoods, statuses) = jax.device_get(result)
            counts = counts + batch_counts
            log_likelihoods[batch] = batch_log_likelihoods[: len(batch)]
            status = max(status, int(statuses[: len(batch)].max()))
        return ExpectedCounts(counts, log_likelihoods, status)


def m_step(network: Network, counts: np.ndarray, prior: float) -> Network:
    """The network whose tables are the counts plus the prior, normalised."""
    tables = network.by_table(np.maximum(counts, 0) + prior)  # `prior` is a pseudo-count.
    return replace(
        network, tables={name: x / x.sum(-1, keepdims=True) for name, x in tables.items()}
    )


class EMRun(NamedTuple):
    """The state of EM from one starting point."""

    network: Network  # with the latest tables
    objective: list[float]  # the negative log-posterior before each round so far
    inference_status: int = Status.OK  # of the last E step
    has_converged: bool = False


def _continued(
    run: EMRun, rows: DistinctRows, prior: float, tolerance: float, max_rounds: int
) -> EMRun:
    """Take rounds of EM until the run converges, or has had `max_rounds` in all."""
    while not run.has_converged and len(run.objective) < max_rounds:
        expected = rows.e_step(run.network)
        log_likelihood = rows.weights @ expected.log_likelihoods
        value = float(-log_likelihood - prior * run.network.logs.sum())  # a Dirichlet prior
        gain = run.objective[-1] - value if run.objective else np.inf
        # If no cell is missing, the counts do not depend on the tables, so one round is enough.
        has_converged = abs(gain) <= tolerance * abs(log_likelihood) or rows.is_complete.all()
        network = m_step(run.network, expected.counts, prior)
        run = EMRun(network, [*run.objective, value], expected.status, bool(has_converged))
    return run


def _starting_networks(
    rows: DistinctRows, prior: float, rng: np.random.RandomState
) -> Iterator[Network]:
    """Starts for EM: the observed counts, but random tables where a variable is hidden.

    Without that randomness, EM could never tell a hidden variable's states apart.
    """
    network, counts = rows.network, rows.observed_counts()
    is_hidden = rows.codes.max(0) < 0  # for each variable, whether it is missing in every row
    table_is_random = [is_hidden[scope].any() for scope in network.scopes().values()]
    entry_is_random = np.repeat(table_is_random, [table.size for table in network.tables.values()])
    for _ in range(NUM_STARTS if is_hidden.any() else 1):
        random_counts = RANDOM_COUNT_SCALE * prior * rng.exponential(size=len(counts))
        yield m_step(network, np.where(entry_is_random, random_counts, counts), prior)


def fit_by_em(
    rows: DistinctRows, prior: float, tolerance: float, max_rounds: int, rng: np.random.RandomState
) -> EMRun:
    """Run EM briefly from each starting point, and continue the run with the lowest objective."""
    trials = (
        _continued(EMRun(network, []), rows, prior, tolerance, min(max_rounds, TRIAL_ROUNDS))
        for network in _starting_networks(rows, prior, rng)
    )
    best = min(trials, key=lambda run: run.objective[-1])
    return _continued(best, rows, prior, tolerance, max_rounds)
