"""Answer a question about a UAI model, exactly if that fits."""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from latentsp.algorithms.elimination import Elimination
from latentsp.algorithms.solver import Solver
from latentsp.core.status import Status, warn
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.ordering import TooLargeError
from latentsp.io.uai import read_uai
from latentsp.io.uai_queries import read_evidence, read_query
from latentsp.queries.decode import decode
from latentsp.queries.exact import plan_elimination
from latentsp.queries.infer import infer
from latentsp.queries.mini_buckets import mini_buckets


@dataclass
class Answer:
    """Scores and bounds are natural logarithms."""

    method: str
    quality: str  # exact, bounded, unconverged, interrupted, infeasible, or no labelling found
    log_partition: float | None = None
    marginals: np.ndarray | None = None
    labels: np.ndarray | None = None
    score: float | None = None
    bound: float | None = None


@dataclass
class Question:
    task: str
    graph: Graph
    potentials: dict
    evidence: np.ndarray | None
    query: np.ndarray | None

    @property
    def hidden(self) -> np.ndarray | None:
        return (
            None
            if self.query is None
            else ~np.isin(np.arange(self.graph.num_variables), self.query)
        )


def _notice_evidence(model: Path) -> None:
    """Other solvers read such a file by themselves."""
    plain = model.with_suffix("") if model.suffix.lower() in (".gz", ".xz") else model
    beside = Path(f"{model}.evid"), Path(f"{plain}.evid"), plain.with_suffix(".evid")
    if found := [path for path in beside if path.is_file()]:
        warn(f"{found[0]} is not used; pass it with --evidence to condition on it")


def read_question(options: argparse.Namespace) -> Question:
    graph, potentials = read_uai(options.model)
    evidence = read_evidence(options.evidence, graph) if options.evidence else None
    if not options.evidence:
        _notice_evidence(Path(options.model))
    query = read_query(options.query, graph) if options.query else None
    return Question(options.task, graph, potentials, evidence, query)


def _by_elimination(question: Question, elimination: Elimination) -> Answer:
    answer = Answer(f"variable elimination, width {elimination.width}", "exact")
    if question.task == "partition":
        answer.log_partition = float(elimination.log_partition())
    elif question.task == "marginals":
        total, marginals = elimination.marginals()
        answer.log_partition, answer.marginals = float(total), marginals[UNARY]
    else:
        total, answer.labels = elimination.best()
        answer.score = answer.bound = float(total)
    if -np.inf in (answer.log_partition, answer.score):
        return Answer(answer.method, "infeasible")
    return answer


def _by_messages(question: Question, options: argparse.Namespace) -> Answer:
    graph, solver = question.graph, Solver(options.max_sweeps, options.tolerance)
    model = graph, question.potentials, question.evidence
    if question.task in ("partition", "marginals"):
        result = infer(*model, counting=options.counting, solver=solver)
        status, is_exact = result.status, graph.is_forest and options.counting != "uniform"
        answer = Answer(
            f"message passing, {options.counting} counting, {int(result.sweeps)} sweeps", ""
        )
        answer.log_partition, answer.bound = float(result.log_partition), float(result.bound)
        answer.marginals = (
            np.asarray(result.marginals[UNARY]) if question.task == "marginals" else None
        )
    else:
        best = decode(
            *model,
            hidden=question.hidden,
            solver=solver,
            seconds=options.seconds,
            seed=options.seed,
        )
        status, is_exact = best.status, bool(best.optimal)
        answer = Answer(best.method, "", labels=np.asarray(best.labels))
        answer.score, answer.bound = float(best.score), float(best.bound)
    if status == Status.INFEASIBLE:
        return Answer(answer.method, "infeasible")
    if status == Status.NO_LABELLING:
        return Answer(answer.method, "no labelling found", bound=answer.bound)
    answer.quality = "unconverged" if status != Status.OK else "exact" if is_exact else "bounded"
    answer.quality = "interrupted" if status == Status.INTERRUPTED else answer.quality
    return answer


def _by_buckets(question: Question) -> Answer:
    found = mini_buckets(question.graph, question.potentials, question.evidence)
    if found.status == Status.INFEASIBLE:
        return Answer("mini-buckets", "infeasible")
    marginals, bound = (
        found.marginals[UNARY] if question.task == "marginals" else None,
        float(found.bound),
    )
    return Answer(
        "mini-buckets", "exact" if found.is_exact else "bounded", bound, marginals, bound=bound
    )


def answer(
    question: Question, options: argparse.Namespace, announce: Callable[[str], None]
) -> Answer:
    if options.method == "buckets":
        announce("matching mini-buckets")
        return _by_buckets(question)
    if options.method != "messages":
        try:
            announce("choosing an elimination order")
            model = question.graph, question.potentials, question.evidence
            elimination = plan_elimination(*model, int(options.max_memory * 2**30), question.hidden)
            announce(f"eliminating, at width {elimination.width}")
            return _by_elimination(question, elimination)
        except TooLargeError:
            if options.method == "exact":
                raise
    is_sum = question.task in ("marginals", "partition")
    announce("passing messages" if is_sum else "searching; Ctrl-C prints the best so far")
    found = _by_messages(question, options)
    if options.method == "auto" and is_sum and found.bound is not None:
        with contextlib.suppress(TooLargeError):
            announce("matching mini-buckets")
            other = _by_buckets(question)
            return other if other.bound is None or other.bound < found.bound else found
    return found
