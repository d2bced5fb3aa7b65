"""`latentsp solve`: answer a question about a model file, exactly if that fits in memory."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from latentsp.algorithms.exact.elimination import Elimination
from latentsp.algorithms.solver import Solver
from latentsp.core.status import Status, warn
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.ordering import TooLargeError
from latentsp.io.bif import read_bif
from latentsp.io.files import plain_suffix
from latentsp.io.uai import read_uai
from latentsp.io.uai_queries import read_evidence, read_query
from latentsp.queries.decode import Decoding, decode
from latentsp.queries.estimate import Estimate, estimate
from latentsp.queries.exact import plan_elimination
from latentsp.queries.infer import infer
from latentsp.queries.mini_buckets import mini_buckets
from latentsp.queries.portfolio import on_search

GIB = 2**30  # bytes in the unit of --max-memory


@dataclass
class SolveAnswer:
    """What the command prints. The field names are the keys of its JSON output.

    A field is None if the task does not give it. Scores and bounds are natural logarithms.
    """

    method: str  # how the answer was found, in words
    quality: str  # exact, bounded, unconverged, interrupted, infeasible, or no labelling found
    log_partition: float | None = None
    marginals: np.ndarray | None = None  # (variables, states)
    labels: np.ndarray | None = None  # (variables,), with -1 for a variable that is summed out
    score: float | None = None  # of the labels
    bound: float | None = None  # an upper bound on ln Z, or on the best score


@dataclass
class SolveQuestion:
    """The model and the task, as read from the command's files and options."""

    task: str  # marginals, partition, map or marginal-map
    graph: Graph
    potentials: dict  # the scores (log weights), under the names of the graph's groups of factors
    evidence: np.ndarray | None  # each variable's observed state, or -1
    query: np.ndarray | None  # for marginal-map, the variables to maximise over
    states: dict[str, list[str]] | None = None  # for a BIF file, the state names of each variable

    @property
    def model(self) -> tuple[Graph, dict, np.ndarray | None]:
        """The first three arguments of every query."""
        return self.graph, self.potentials, self.evidence

    @property
    def hidden(self) -> np.ndarray | None:
        """For marginal-map, a mask of the variables to sum out: all that are not in the query."""
        if self.query is None:
            return None
        return ~np.isin(np.arange(self.graph.num_variables), self.query)


@dataclass
class SolveProgress:
    """What the solving thread has done so far, for the main thread to show."""

    stage: str = "reading"
    question: SolveQuestion | None = None
    best_so_far: Callable[[], SolveAnswer | None] = lambda: None  # called after Ctrl-C

    def follow_search(self, as_answer: Callable[[Any], SolveAnswer | None]) -> None:
        """Have `best_so_far` give `as_answer` of the running search's latest result, if any."""

        def follow(latest: Callable[[], Any]) -> None:
            self.best_so_far = lambda: as_answer(found) if (found := latest()) else None

        # `decode` and `estimate` find `follow` in this context variable, and call it with a
        # function that gives their best result yet.
        on_search.set(follow)


def _warn_of_unused_evidence(model: Path) -> None:
    """Warn of a .evid file beside the model, because other solvers would read it unasked."""
    plain = model.with_suffix("") if model.suffix.lower() in (".gz", ".xz") else model
    beside = Path(f"{model}.evid"), Path(f"{plain}.evid"), plain.with_suffix(".evid")
    if found := [path for path in beside if path.is_file()]:
        warn(f"{found[0]} is not used; pass it with --evidence to condition on it")


def _parse_observations(pairs: list[str], states: dict[str, list[str]]) -> np.ndarray:
    """Turn the NAME=STATE arguments of `--observe` into each variable's state, or -1 for none."""
    indices = {
        f"{name}={state_name}": (variable, state)
        for variable, name in enumerate(states)
        for state, state_name in enumerate(states[name])
    }
    evidence = np.full(len(states), -1)
    for pair in pairs:
        if pair not in indices:
            name = pair.partition("=")[0]
            known = (
                f"the states of {name} are {states[name]}"
                if name in states
                else f"the variables are {list(states)}"
            )
            raise ValueError(f"--observe {pair}: expected NAME=STATE, and {known}")
        variable, state = indices[pair]
        if evidence[variable] not in (-1, state):
            raise ValueError(f"--observe {pair}: that variable is observed in another state too")
        evidence[variable] = state
    return evidence


def _read_question(options: argparse.Namespace) -> SolveQuestion:
    """Read the model, and any evidence and query, that the options name."""
    states = None
    if plain_suffix(options.model) == ".bif":
        network = read_bif(options.model)
        # The layout is the network as a factor graph, and arranges its log probabilities to fit.
        layout = network.layout()
        graph, potentials, states = layout.graph, layout.potentials(network.logs), network.states
    else:
        log_base = math.e if options.log_base is None else options.log_base
        graph, potentials = read_uai(options.model, log_base=log_base, as_given=options.as_given)
    evidence = None
    if options.evidence:
        evidence = read_evidence(options.evidence, graph)
    elif options.observe and states:
        evidence = _parse_observations(options.observe, states)
    else:
        _warn_of_unused_evidence(Path(options.model))
    query = read_query(options.query, graph) if options.query else None
    return SolveQuestion(options.task, graph, potentials, evidence, query, states)


def _by_elimination(question: SolveQuestion, elimination: Elimination) -> SolveAnswer:
    """The exact answer, from a variable elimination that has been planned already."""
    answer = SolveAnswer(f"variable elimination, width {elimination.width}", "exact")
    if question.task == "partition":
        answer.log_partition = float(elimination.log_partition())
    elif question.task == "marginals":
        total, marginals = elimination.marginals()
        answer.log_partition, answer.marginals = float(total), marginals[UNARY]  # per variable
    else:
        total, answer.labels = elimination.best()
        answer.score = answer.bound = float(total)
    if -np.inf in (answer.log_partition, answer.score):
        return SolveAnswer(answer.method, "infeasible")
    return answer


def _with_quality(answer: SolveAnswer, status: Status, is_exact: bool) -> SolveAnswer:
    """Set the answer's quality from a solver's status, and drop values that then mean nothing.

    INFEASIBLE proves that every labelling is forbidden. NO_LABELLING says only that no allowed one
    was found, so the bound still holds. Callers leave `quality` empty for this to fill in.
    """
    if status == Status.INFEASIBLE:
        return SolveAnswer(answer.method, "infeasible")
    if status == Status.NO_LABELLING:
        return SolveAnswer(answer.method, "no labelling found", bound=answer.bound)
    if status == Status.OK:
        return replace(answer, quality="exact" if is_exact else "bounded")
    return replace(answer, quality="interrupted" if status == Status.INTERRUPTED else "unconverged")


def _by_messages(question: SolveQuestion, options: argparse.Namespace) -> SolveAnswer:
    """ln Z, an upper bound on it, and the marginals if they are asked for, by message passing."""
    solver = Solver(options.max_sweeps, options.tolerance)  # when to stop
    result = infer(*question.model, counting=options.counting, solver=solver)
    answer = SolveAnswer(
        f"message passing, {options.counting} counting, {int(result.sweeps)} sweeps",
        quality="",
        log_partition=float(result.log_partition),
        marginals=np.asarray(result.marginals[UNARY]) if question.task == "marginals" else None,
        bound=float(result.bound),
    )
    # Counting numbers weight the local entropies that approximate the joint one. On a forest the
    # tree-reweighted and Bethe choices give the true entropy, and the uniform one does not.
    is_exact = question.graph.is_forest and options.counting != "uniform"
    return _with_quality(answer, Status(int(result.status)), is_exact)


def _from_decoding(best: Decoding) -> SolveAnswer:
    """The answer from a result of `decode`, whose `optimal` says that no labelling is better."""
    labels, score, bound = np.asarray(best.labels), float(best.score), float(best.bound)
    answer = SolveAnswer(best.method, quality="", labels=labels, score=score, bound=bound)
    return _with_quality(answer, Status(int(best.status)), bool(best.optimal))


def _by_search(
    question: SolveQuestion, options: argparse.Namespace, progress: SolveProgress
) -> SolveAnswer:
    """The best labelling that `decode` finds. Meanwhile `progress` can give the best so far."""
    # A score of -inf means that it has no allowed labelling so far.
    progress.follow_search(lambda best: _from_decoding(best) if best.score > -np.inf else None)
    best = decode(
        *question.model,
        hidden=question.hidden,
        solver=Solver(options.max_sweeps, options.tolerance),
        seconds=options.seconds,
        seed=options.seed,
    )
    return _from_decoding(best)


def _from_estimate(question: SolveQuestion, found: Estimate) -> SolveAnswer:
    """The answer from a result of `estimate` or `mini_buckets`, which approximate ln Z."""
    marginals = found.marginals[UNARY] if question.task == "marginals" else None
    answer = SolveAnswer(found.method, "", found.log_partition, marginals, bound=float(found.bound))
    return _with_quality(answer, Status(int(found.status)), bool(found.is_exact))


def _by_estimate(
    question: SolveQuestion, options: argparse.Namespace, progress: SolveProgress
) -> SolveAnswer:
    """ln Z and the marginals from `estimate`. Meanwhile `progress` can give the best so far."""
    progress.follow_search(lambda found: _from_estimate(question, found))
    max_bytes = options.max_memory * GIB
    found = estimate(*question.model, options.seconds, options.seed, max_bytes=max_bytes)
    return _from_estimate(question, found)


def answer(options: argparse.Namespace, progress: SolveProgress) -> SolveAnswer:
    """Read the question and answer it by `options.method`, keeping `progress` up to date.

    The method "auto" tries exact elimination, and approximates only if that needs too much memory.
    """
    question = progress.question = _read_question(options)
    if options.method == "buckets":
        progress.stage = "matching mini-buckets"  # their beliefs are matched to tighten a bound
        return _from_estimate(question, mini_buckets(*question.model))
    if options.method != "messages":
        try:
            progress.stage = "choosing an elimination order"
            max_bytes = int(options.max_memory * GIB)
            elimination = plan_elimination(*question.model, max_bytes, question.hidden)
            progress.stage = f"eliminating, at width {elimination.width}"
            return _by_elimination(question, elimination)
        except TooLargeError:  # no order of elimination was found that fits in --max-memory
            if options.method == "exact":
                raise
    if question.task in ("map", "marginal-map"):
        progress.stage = "searching; Ctrl-C prints the best so far"
        return _by_search(question, options, progress)
    if options.method == "messages":
        progress.stage = "passing messages"
        return _by_messages(question, options)
    progress.stage = "estimating; Ctrl-C prints the best so far"
    return _by_estimate(question, options, progress)
