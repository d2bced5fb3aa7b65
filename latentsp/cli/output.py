"""Print an answer for a person, for a program, or for the UAI competition."""

import json
import math

from latentsp.cli.solve import Answer, Question
from latentsp.io import uai_queries

SHOWN = 20  # variables in the readable summary


def as_text(question: Question, answer: Answer) -> str:
    factors = sum(group.size for group in question.graph.groups.values())
    lines = [
        f"model    {question.graph.num_variables} variables, {factors} factors",
        f"method   {answer.method}",
        f"answer   {answer.quality}",
    ]
    for name, value in (
        ("ln Z", answer.log_partition),
        ("score", answer.score),
        ("bound", answer.bound),
    ):
        if value is not None:
            lines.append(f"{name:8} {value:.6f}  (log10 {value / math.log(10):.6f})")
    shown = []
    if answer.labels is not None:
        shown = [f"{i}={state}" for i, state in enumerate(answer.labels) if state >= 0]
        lines.append("labels   " + " ".join(shown[:SHOWN]))
    if answer.marginals is not None:
        rows = zip(answer.marginals, question.graph.num_states, strict=True)
        shown = [
            f"{i:>8} " + " ".join(f"{p:.4f}" for p in row[:n]) for i, (row, n) in enumerate(rows)
        ]
        lines += ["variable marginals", *shown[:SHOWN]]
    if len(shown) > SHOWN:
        lines.append(f"... and {len(shown) - SHOWN} more; --format json or uai prints them all")
    return "\n".join(lines)


def as_json(question: Question, answer: Answer) -> str:
    fields = {"task": question.task} | {
        key: value for key, value in vars(answer).items() if value is not None
    }
    if answer.labels is not None:
        fields["labels"] = answer.labels.tolist()
    if answer.marginals is not None:
        rows = zip(answer.marginals.tolist(), question.graph.num_states, strict=True)
        fields["marginals"] = [row[:count] for row, count in rows]
    return json.dumps(fields)


def as_uai(question: Question, answer: Answer) -> str:
    """Empty if there is no answer that the format can hold."""
    if question.task == "partition":
        return uai_queries.format_partition(
            -math.inf if answer.log_partition is None else answer.log_partition
        )
    if answer.marginals is not None:
        return uai_queries.format_marginals(question.graph, answer.marginals)
    if answer.labels is None:
        return ""
    if question.query is None:
        return uai_queries.format_map(answer.labels)
    return uai_queries.format_marginal_map(question.query, answer.labels)


FORMATS = {"text": as_text, "json": as_json, "uai": as_uai}
