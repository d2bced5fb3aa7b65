"""Answer a question about a UAI model, exactly if that fits."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from latentsp.graphs.graph import UNARY, Graph
from latentsp.inference.decode import decode
from latentsp.inference.elimination import Elimination, small_host_model
from latentsp.inference.host_model import TooLargeError
from latentsp.inference.infer import infer
from latentsp.inference.solver import Solver
from latentsp.inference.status import Status
from latentsp.io.uai import read_uai
from latentsp.io.uai_queries import read_evidence, read_query


@dataclass
class Answer:
    """Scores and bounds are natural logarithms."""

    method: str
    quality: str  # exact, bounded, unconverged, infeasible, or no labelling found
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


def read_question(options: argparse.Namespace) -> Question:
    graph, potentials = read_uai(options.model)
    evidence = read_evidence(options.evidence, graph) if options.evidence else None
    query = read_query(options.query, graph) if options.query else None
    return Question(options.task, graph, potentials, evidence, query)


def _exactly(question: Question, max_bytes: int, announce: Callable[[str], None]) -> Answer:
    announce("choosing an elimination order")
    model = small_host_model(question.graph, question.potentials, question.evidence, max_bytes)
    last = set() if question.query is None else set(question.query.tolist())
    elimination = Elimination(model, max_bytes, last)
    answer = Answer(f"variable elimination, width {elimination.width}", "exact")
    announce(answer.method)
    if question.task == "partition":
        answer.log_partition = float(elimination.log_partition())
    elif question.task == "marginals":
        total, marginals = elimination.marginals(question.graph)
        answer.log_partition, answer.marginals = float(total), marginals[UNARY]
    else:
        total, answer.labels = elimination.best(
            range(len(model.num_states)) if question.query is None else last
        )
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
        hidden = None
        if question.query is not None:
            hidden = ~np.isin(np.arange(graph.num_variables), question.query)
        best = decode(*model, hidden=hidden, solver=solver)
        status, is_exact = best.status, bool(best.optimal)
        answer = Answer("message passing and rounding", "", labels=np.asarray(best.labels))
        answer.score, answer.bound = float(best.score), float(best.bound)
    if status == Status.INFEASIBLE:
        return Answer(answer.method, "infeasible")
    if status == Status.NO_LABELLING:
        return Answer(answer.method, "no labelling found", bound=answer.bound)
    answer.quality = "unconverged" if status != Status.OK else "exact" if is_exact else "bounded"
    return answer


def answer(
    question: Question, options: argparse.Namespace, announce: Callable[[str], None]
) -> Answer:
    if options.method != "messages":
        try:
            return _exactly(question, int(options.max_memory * 2**30), announce)
        except TooLargeError:
            if options.method == "exact":
                raise
    announce("passing messages")
    return _by_messages(question, options)
