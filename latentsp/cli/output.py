"""Print an answer for a person, for a program, or for the UAI competition.

A `SolveQuestion` is the model's graph and the task, with the names of the `states` if the file had
any. A `SolveAnswer` has the `method` and the `quality` in words, and None for each missing value.
"""

import json
import math

from latentsp.cli.solve import SolveAnswer, SolveQuestion

MAX_VARIABLES_SHOWN = 20  # in the text format, which should fit on a screen


def _printable(name: object) -> str:
    """Escape a name from a model file if it holds control characters that a terminal would obey."""
    text = str(name)
    return text if text.isprintable() else repr(text)


def _by_name(question: SolveQuestion, answer: SolveAnswer) -> tuple[dict | None, dict | None]:
    """The labels as {variable: state}, and the marginals as {variable: {state: probability}}.

    Either is None if the answer lacks it. A model without names has numbers in their place.
    """
    states: dict = question.states or dict(enumerate(map(range, question.graph.num_states)))
    labels = marginals = None
    if answer.labels is not None:
        # A variable that marginal MAP sums out has the label -1, and is left out.
        pairs = zip(states, answer.labels, strict=True)
        labels = {name: states[name][label] for name, label in pairs if label >= 0}
    if answer.marginals is not None:
        rows = zip(states, answer.marginals.tolist(), strict=True)
        # Rows are padded to the largest number of states, and `zip` drops the padding.
        marginals = {name: dict(zip(states[name], row, strict=False)) for name, row in rows}
    return labels, marginals


def as_text(question: SolveQuestion, answer: SolveAnswer) -> str:
    """A summary for a person, with the labels or marginals of the first few variables."""
    # A graph holds its factors in named groups.
    factors = sum(group.size for group in question.graph.groups.values())
    lines = [
        f"model    {question.graph.num_variables} variables, {factors} factors",
        f"method   {answer.method}",
        f"answer   {answer.quality}",
    ]
    for name, value in (
        ("ln Z", answer.log_partition),
        ("score", answer.score),  # the labels' unnormalised log probability
        ("bound", answer.bound),  # an upper bound on ln Z, or on the best score
    ):
        if value is not None:
            lines.append(f"{name:8} {value:.6f}  (log10 {value / math.log(10):.6f})")
    labels, marginals = _by_name(question, answer)
    per_variable = []
    if labels is not None:
        per_variable = [f"{_printable(name)}={_printable(state)}" for name, state in labels.items()]
        lines.append("labels   " + " ".join(per_variable[:MAX_VARIABLES_SHOWN]))
    if marginals is not None:
        for name, row in marginals.items():
            cells = (
                f"{_printable(state)}={p:.4f}" if question.states else f"{p:.4f}"
                for state, p in row.items()
            )
            per_variable.append(f"{_printable(name):>8} " + " ".join(cells))
        lines += ["variable marginals", *per_variable[:MAX_VARIABLES_SHOWN]]
    omitted = len(per_variable) - MAX_VARIABLES_SHOWN
    if omitted > 0:
        lines.append(f"... and {omitted} more; --format json or uai prints them all")
    return "\n".join(lines)


def as_json(question: SolveQuestion, answer: SolveAnswer) -> str:
    """One JSON object. Labels and marginals are keyed by name if the model has names."""
    fields = {"task": question.task} | {
        key: value for key, value in vars(answer).items() if value is not None
    }
    if answer.labels is not None:
        fields["labels"] = answer.labels.tolist()
    if answer.marginals is not None:
        rows = zip(answer.marginals.tolist(), question.graph.num_states, strict=True)
        fields["marginals"] = [row[:count] for row, count in rows]
    if question.states:
        named = zip(("labels", "marginals"), _by_name(question, answer), strict=True)
        fields |= {key: value for key, value in named if value is not None}
    return json.dumps(fields)


def as_uai(question: SolveQuestion, answer: SolveAnswer) -> str:
    """The UAI competition's result format, or "" if there is no answer that it can hold."""
    if question.task == "partition":  # the logarithm of the partition function, to base 10
        # None means Z = 0.
        log_partition = -math.inf if answer.log_partition is None else answer.log_partition
        return f"PR\n{log_partition / math.log(10):.10g}"
    if answer.marginals is not None:  # each variable's number of states, and then its marginals
        rows = (
            f"{count} " + " ".join(f"{p:.8g}" for p in row[:count])
            for count, row in zip(question.graph.num_states, answer.marginals, strict=True)
        )
        return f"MAR\n{question.graph.num_variables} {' '.join(rows)}"
    if answer.labels is None:
        return ""
    if question.query is None:  # the number of variables, and then the state of each
        return "MPE\n" + " ".join(map(str, [len(answer.labels), *answer.labels]))
    # Only marginal MAP has query variables: their number, and then each with its state.
    pairs = (f"{variable} {answer.labels[variable]}" for variable in question.query)
    return "MMAP\n" + " ".join([str(len(question.query)), *pairs])


FORMATS = {"text": as_text, "json": as_json, "uai": as_uai}
