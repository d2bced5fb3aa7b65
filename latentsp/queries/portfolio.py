"""Outside `jit`, decode a loopy graph by a series of methods, until one proves a labelling best.

Each method that `suits` the model is `run` on one `SearchState`, whose `offer` keeps the best
labelling so far, and whose `tighten` keeps the least upper bound. It holds the model as NumPy
`tables`, which are *centred*: each variable's and factor's best score is moved into
`tables.constant`, which the search's score and bound leave out.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from latentsp.algorithms.exact.recursion import Recursion
from latentsp.algorithms.message_passing.block_descent import BlockDescent
from latentsp.algorithms.search.annealing import SimulatedAnnealing
from latentsp.algorithms.search.backtracking import Backtracking
from latentsp.algorithms.search.base import Method, SearchState, StateT
from latentsp.algorithms.search.by_buckets import Eliminating, MiniBuckets, NeighbourhoodSearch
from latentsp.algorithms.search.cuts import Expansion, MinimumCut
from latentsp.algorithms.settings import Settings
from latentsp.core.arrays import to_host
from latentsp.core.status import Status
from latentsp.graphs.graph import Graph
from latentsp.graphs.padded_sizes import with_padded_sizes
from latentsp.model.evidence import CheckedLabel
from latentsp.model.model import Model
from latentsp.model.potentials import Checked, dtype_of
from latentsp.queries.relaxation import Decoding, decoding

MAX_SWEPT_ENTRIES = 1e9  # the table entries that message passing may read, if other methods follow
FEWEST_SWEEPS = 50  # no budget of work or time cuts message passing to fewer sweeps than this
# The names that exact methods report. `Recursion` is the base of the compiled exact algorithms.
EXACT_METHODS = MinimumCut.name, Eliminating.name, Recursion.name

# A listener, which the command line sets. `decode` and `estimate` pass it a function that returns
# their result so far, as a `Decoding`, an `Estimate` or None. After Ctrl-C, another thread can call
# that function even while this one is held up in compiled code.
on_search: ContextVar[Callable[[Callable[[], Any]], None]] = ContextVar("on_search")


class DecodingProblem(NamedTuple):
    """The checked arguments of `decode`."""

    graph: Graph
    potentials: Checked
    evidence: CheckedLabel
    settings: Settings  # the solver's limits, and the compiled algorithm that suits the graph


def sweep_work(graph: Graph) -> int:
    """The table entries that one sweep of message passing reads, padding included; at least 1."""
    assert (schedule := graph.skeleton.schedule) is not None
    work = 1
    # A port is a batch of messages from one array of factors, with an element of `rows` for each.
    # Every such message reads one padded table, of `tile_size` entries.
    for port in schedule.ports:
        form = graph.skeleton.families[port.family].form
        work += port.rows.size * form.tile_size(form.ports[port.number])
    return work


@dataclass
class Relaxation(Method[SearchState]):
    """The compiled decoder that also runs under `jit`: message passing, unless it can be exact."""

    problem: DecodingProblem

    def suits(self, search: SearchState) -> bool:
        return True

    def run(self, search: SearchState) -> None:
        graph, potentials, evidence, settings = self.problem
        # A regular grid has a decoder of its own, which needs its exact shape. Other graphs are
        # padded to standard sizes, so that they can share a compiled program.
        graph = to_host(graph) if graph.lattice else with_padded_sizes(graph)
        asked = sweeps = settings.solver.max_sweeps
        if search.is_affordable:  # other methods will follow, so leave time for them
            budget = max(MAX_SWEPT_ENTRIES / sweep_work(graph), FEWEST_SWEEPS)
            sweeps = np.int32(min(asked, budget))
        settings = replace(settings, solver=replace(settings.solver, max_sweeps=sweeps))
        # Labels that break a constraint are not repaired here, since `Backtracking` follows.
        result = decoding(graph, potentials, evidence, settings, hidden=None, repairs=False)
        labels = np.maximum(result.labels, 0)  # the search gives padding state 0, not -1
        search.offer(labels, result.method)
        search.tighten(float(result.bound) - search.tables.constant)
        search.candidates.append(labels)  # a start for the neighbourhood search
        search.is_proved = bool(result.optimal)
        if sweeps == asked and result.status == Status.NOT_CONVERGED:
            search.status = Status.NOT_CONVERGED  # the caller's `max_sweeps` was too few


def _as_decoding(search: SearchState, graph: Graph, dtype: np.dtype) -> Decoding:
    """The search's best labelling as a result for the user, with the constant added back."""
    tables, is_feasible = search.tables, search.score > -np.inf
    bound, status = max(search.bound, search.score), search.status
    if bound > -np.inf:  # allow for the rounding of the scores, and of the bound, to `dtype`
        bound += tables.constant + search.rounding_margin(bound)
    if not is_feasible and status != Status.INTERRUPTED:
        status = Status.NO_LABELLING if bound > -np.inf else Status.INFEASIBLE
    labels = tables.unary.argmax(1) if search.labels is None else search.labels
    fields: tuple = (
        np.where(graph.num_states > 0, labels, -1).astype(np.int32),  # -1 for padding
        np.asarray(search.score + tables.constant, dtype),
        np.asarray(bound, dtype),
        np.asarray(search.is_optimal),
        np.int32(Status.OK if search.is_optimal else status),
    )
    is_exact = search.method in EXACT_METHODS
    return replace(Decoding(*fields), method=search.method, is_exact=np.bool_(is_exact))


def methods_for(problem: DecodingProblem) -> list[Method[SearchState]]:
    """The methods in their order: exact ones, then those that bound, then those that improve."""
    graph, potentials, evidence, settings = problem

    def model_for_annealing() -> Model:
        # The sampler follows the schedule of message passing. A model keeps that only if it is
        # built for such an algorithm, so `pose` is asked to build it for `BlockDescent`.
        with_schedule = replace(settings, algorithm=BlockDescent())
        _, posed = with_schedule.pose(with_padded_sizes(graph), potentials, evidence)
        return posed.model.centred()

    return [
        MinimumCut(),
        Eliminating(),
        Relaxation(problem),
        MiniBuckets(),
        Backtracking(),
        Expansion(),
        SimulatedAnnealing(model_for_annealing),
        NeighbourhoodSearch(),
    ]


def run_methods(
    state: StateT, methods: list[Method[StateT]], as_result: Callable[[StateT], Any]
) -> None:
    """Run each method that suits the model, until it is solved, the time ends, or Ctrl-C.

    A listener gets its result so far from `as_result`.
    """
    if notify := on_search.get(None):  # its thread reads a copy, since the methods may go on
        notify(lambda: as_result(replace(state, status=Status.INTERRUPTED)))
    try:
        for method in methods:
            if not state.should_stop and method.suits(state):
                method.run(state)
    except KeyboardInterrupt:
        if state.labels is None:  # there is no answer to return yet
            raise
        state.status = Status.INTERRUPTED


def by_portfolio(problem: DecodingProblem, seconds: float | None, seed: int) -> Decoding:
    """The best labelling that the methods find, and the least bound."""
    graph, dtype = to_host(problem.graph), dtype_of(problem.potentials)
    search = SearchState.start(graph, problem.potentials, problem.evidence, seconds, seed)
    search.tighten(search.tables.unary.max(1).sum())  # -inf if a variable has no allowed state
    run_methods(search, methods_for(problem), lambda so_far: _as_decoding(so_far, graph, dtype))
    return _as_decoding(search, graph, dtype)
