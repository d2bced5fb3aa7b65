"""The files that go with a model in the UAI competitions' format: evidence and queries.

In an evidence file, a *sample* is a count n, followed by n pairs of a variable and its state.
"""

import itertools
import warnings
from typing import Any

import numpy as np

from latentsp.graphs.graph import Graph
from latentsp.io.files import PathLike, writing_text
from latentsp.io.tokens import Tokens
from latentsp.model.evidence import check_evidence, only_plain


def _sample_ends(words: list[str], start: int) -> list[int]:
    """The index after each sample, or [] if the words from `start` on are not whole samples."""
    ends = []  # below, the bound on a word's length keeps `int` from parsing a huge string
    while start < len(words) and words[start].isdecimal() and len(words[start]) < 20:
        start += 1 + 2 * int(words[start])
        ends.append(start)
    return ends if start == len(words) else []


def _holds_several_samples(lines: list[list[str]]) -> bool:
    """Whether the words are two or more samples, perhaps after a count of them.

    The same words can also be one sample: `2 1 1 0 0` is two observations, or the samples `1 1 0`
    and `0`. The line breaks then decide. Read as one sample, a file in which each sample starts a
    line would have a break between a variable and its state.
    """
    words = list(itertools.chain(*lines))
    line_ends = set(itertools.accumulate(map(len, lines)))
    # Where the samples would end if the first word starts one, and if it counts them.
    bare, counted = _sample_ends(words, 0), _sample_ends(words, 1)
    is_count_right = len(counted) > 1 and words[0] == str(len(counted))
    if is_count_right and len(bare) != 1:  # it cannot be one sample
        return True
    has_layout = len(lines) < len(words)  # with a break after every word, the breaks say nothing
    is_laid_out = any(len(ends) > 1 and line_ends.issuperset(ends) for ends in (bare, counted))
    return is_laid_out and (is_count_right or has_layout)


def read_evidence(path: PathLike, graph: Graph) -> np.ndarray:
    """Read a UAI evidence file: `count variable state ...`, perhaps led by a sample count of 1.

    Args:
        path: of the file.
        graph: the model's.

    Returns:
        (N,) states with -1 for unknown.

    Raises:
        ValueError: if the file is malformed, holds several samples, or does not fit the graph.
        OSError: if it cannot be opened.

    >>> from pathlib import Path
    >>> import latentsp as lsp
    >>> _ = Path("chain.evid").write_text("1  2 0")
    >>> lsp.read_evidence("chain.evid", lsp.chain(3, 2)).tolist()
    [-1, -1, 0]
    """
    # `Tokens` takes the file's words in order. `integer(what, low, high)` checks the next one's
    # range, and `fail` raises a `ValueError` that names the line.
    tokens, size = Tokens(path), graph.num_variables
    lines = [words for line in tokens.text.splitlines() if (words := line.split())]
    if _holds_several_samples(lines):
        tokens.fail(
            "this is laid out as several samples; give each a file of its own. If it is a single "
            "sample, put it all on one line"
        )
    # A sample has an odd number of words, so in an even number the first counts the samples.
    if lines and lines[0][0] == "1" and tokens.remaining % 2 == 0:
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
    """Write a UAI evidence file.

    Args:
        path: of the file.
        graph: the model's.
        evidence: (N,) states with -1 for unknown.

    Raises:
        ValueError: if the evidence is a mask of allowed states, or does not fit the graph.
        TypeError: for `Shares` (bounds on the states' frequencies) or a soft `Likelihood`.
        OSError: if the file cannot be written.

    >>> from pathlib import Path
    >>> import latentsp as lsp
    >>> lsp.write_evidence("chain.evid", lsp.chain(3, 2), [-1, -1, 0])
    >>> Path("chain.evid").read_text().strip()
    '1 2 0'
    """
    states = check_evidence(graph, only_plain(evidence, "an evidence file"))  # raises those errors
    if states is None or states.ndim != 1:
        raise ValueError("an evidence file holds single states: give (N,) integers, not a mask")
    (observed,) = np.nonzero(states >= 0)
    with writing_text(path) as file:  # written atomically
        print(len(observed), *np.column_stack([observed, states[observed]]).ravel(), file=file)


def read_query(path: PathLike, graph: Graph) -> np.ndarray:
    """Read a UAI query file, `count variable ...`: the variables that marginal MAP maximises over.

    Args:
        path: of the file.
        graph: the model's.

    Returns:
        Their indices, in file order. The others are summed out: give a mask of those as the
        argument `hidden` of `decode` or `exact`.

    Raises:
        ValueError: if the file is malformed, or a variable is repeated or out of range.
        OSError: if it cannot be opened.

    >>> from pathlib import Path
    >>> import latentsp as lsp
    >>> _ = Path("chain.query").write_text("2  2 0")
    >>> lsp.read_query("chain.query", lsp.chain(3, 2)).tolist()
    [2, 0]
    """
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
