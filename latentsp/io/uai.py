"""Models in the format of the UAI inference competitions.

A file holds the word MARKOV or BAYES, the number of variables and the states of each, the number of
factors and the *scope* (the variables) of each, and then each factor's table, with the last
variable changing fastest. A graph instead holds its factors in *groups*, each one array of tables.
"""

import math
import warnings

import numpy as np

from latentsp.core.axes import Axes
from latentsp.graphs.builders import factor_graph
from latentsp.graphs.graph import UNARY, Graph
from latentsp.graphs.indices import corner
from latentsp.io.files import PathLike, plain_suffix, writing_text
from latentsp.io.tokens import Tokens
from latentsp.model.potentials import Potentials
from latentsp.model.tables import Term, checked_tables

# These limits keep a small or damaged file from asking for unbounded memory.
MAX_VARIABLES = 2**24
MAX_FACTORS = 2**24
MAX_ARITY = 32
MAX_ENTRIES = 2**27  # in all the tables together, and in the unaries once padded
# Tables of different shapes are padded into one group if that wastes no more entries than the
# smaller tables have, plus this many. Fewer groups compile sooner.
TOLERATED_PADDING = 20_000
LOG_OF_ZERO = -1e300  # written in place of -inf in a file of logarithms: toulbar2 misreads -inf
PIECE = 2**18  # entries of a table that are converted at once, which bounds the temporary memory
ROUNDING = 0.02  # by which a row that was written with few digits may miss a sum of 1


def holds_logs(path: PathLike) -> bool:
    """Whether the name ends in .LG, which marks a file of logarithms instead of weights."""
    return plain_suffix(path) == ".lg"


def read_uai(
    path: PathLike, *, log_base: float = math.e, as_given: bool = False
) -> tuple[Graph, dict[str, np.ndarray]]:
    """Read a MARKOV or BAYES model in the UAI format.

    Args:
        path: of the file. A name ending in `.gz` or `.xz` is decompressed, and a `.LG` file holds
            logarithms.
        log_base: the base of those, which the format leaves open.
        as_given: accept BAYES tables whose rows do not sum to 1, as when evidence has been
            multiplied in. They are neither normalised nor reordered.

    Returns:
        A graph and its potentials, which are natural logs in float64. Variables keep their numbers.
        Factors on the same variables are added up, and each group is named by its shape, as "3x2".

    Raises:
        ValueError: if the file is malformed or too large, or the rows of a BAYES table do not sum
            to 1; the error gives the line.
        OSError: if it cannot be opened.

    >>> from pathlib import Path
    >>> import latentsp as lsp
    >>> _ = Path("pair.uai").write_text("MARKOV  2  2 2  1  2 0 1  4  1 5 3 3")
    >>> graph, potentials = lsp.read_uai("pair.uai")
    >>> graph, lsp.exact(graph, potentials).labels.tolist()
    (Graph(variables=2, states=2, 2x2=1), [0, 1])
    """
    if not 1 < log_base < math.inf:
        raise ValueError(f"log_base must be above 1; got {log_base}")
    # `Tokens` takes the file's words in order. `integer(what, low, high)` checks the next one's
    # range, and `fail` raises a `ValueError` that names the line.
    tokens = Tokens(path)
    (header,) = tokens.take(1, "the header")
    if header.upper() not in ("MARKOV", "BAYES"):
        tokens.fail(f"expected the header MARKOV or BAYES; found {header[:40]!r}")
    size = tokens.integer("the number of variables", 0, MAX_VARIABLES)
    counts = tokens.integers(size, "the state counts", 1, MAX_ENTRIES)
    if size * max(counts, default=1) > MAX_ENTRIES:
        tokens.fail(f"variables × the largest state count exceeds the limit of {MAX_ENTRIES:,}")

    tables: dict[Axes, np.ndarray] = {}  # by scope; `Axes` is a tuple of ints
    scale = math.log(log_base) if holds_logs(path) else None
    must_sum_to_one = header.upper() == "BAYES" and not as_given
    for index, scope in enumerate(_read_scopes(tokens, counts)):
        start = tokens.position
        table = _read_table(tokens, index, [counts[i] for i in scope], scale)
        if must_sum_to_one and scope and not _sums_to_one(table):
            cause = f"in this BAYES model the rows of table {index} do not sum to 1"
            tokens.fail(f"{cause}. {_advice_on_rows(table)}", start)
        # Factors on the same variables are summed, so their axes are put in one order, largest
        # first. A variable with a single state needs no axis.
        order = sorted(range(len(scope)), key=lambda j: (-counts[scope[j]], scope[j]))
        key = tuple(scope[j] for j in order if counts[scope[j]] > 1)
        table = table.transpose(order).reshape([counts[i] for i in key])
        if tables.setdefault(key, table) is not table:
            tables[key] += table
    if tokens.remaining:
        warnings.warn(
            f"{path}: ignored {tokens.remaining} values after the last table", stacklevel=2
        )
    return _assemble(counts, tables)


def _sums_to_one(scores: np.ndarray) -> bool:
    """Whether exp(scores) sums to about 1 over the last axis. A few rows are taken at a time."""
    rows, step = scores.reshape(-1, scores.shape[-1]), max(PIECE // scores.shape[-1], 1)
    with np.errstate(over="ignore"):
        sums = (np.exp(rows[i : i + step]).sum(1) for i in range(0, len(rows), step))
        return all((abs(row_sums - 1) < ROUNDING).all() for row_sums in sums)


def _advice_on_rows(table: np.ndarray) -> str:
    """What to tell the user about a BAYES table whose rows do not sum to 1."""
    option = "pass as_given=True (in the command, --as-given)"
    if _sums_to_one(table.reshape(table.shape[-1], -1).T):
        return (
            "They would if the child changed slowest, as pgmpy writes it: export the tables with "
            "the last variable of each scope changing fastest. If this file is in that order "
            f"already, {option}"
        )
    return f"If that is meant, as when evidence has been multiplied in, {option}"


def _read_scopes(tokens: Tokens, counts: list[int]) -> list[Axes]:
    """Read the variables of each factor. `counts` holds each variable's number of states."""
    scopes, entries = [], 0
    for index in range(tokens.integer("the number of factors", 0, MAX_FACTORS)):
        arity = tokens.integer(f"the arity of factor {index}", 0, MAX_ARITY)
        scope = tokens.integers(arity, f"the scope of factor {index}", 0, len(counts) - 1)
        if len(set(scope)) < arity:
            tokens.fail(f"the scope of factor {index} lists a variable twice: {scope}")
        entries += math.prod(counts[i] for i in scope)
        if entries > MAX_ENTRIES:
            tokens.fail(
                f"with factor {index}, the tables exceed the limit of {MAX_ENTRIES:,} entries"
            )
        scopes.append(tuple(scope))
    return scopes


def _read_table(
    tokens: Tokens, index: int, shape: list[int], log_scale: float | None
) -> np.ndarray:
    """Read the table of factor `index`, as natural logarithms."""
    what = f"the table of factor {index}"
    size = tokens.integer(f"the size of {what}", 0, MAX_ENTRIES)
    if size != math.prod(shape):
        tokens.fail(f"{what} declares {size} entries, but its scope has {math.prod(shape)}")
    tokens.expect(size, what)  # fail on a short file before allocating the table
    scores = np.empty(size)
    for first in range(0, size, PIECE):
        scores[first : first + PIECE] = _read_scores(
            tokens, min(size - first, PIECE), what, log_scale
        )
    return scores.reshape(shape)


def _read_scores(tokens: Tokens, count: int, what: str, log_scale: float | None) -> np.ndarray:
    """Read `count` entries of a table, as natural logarithms.

    `log_scale` is ln(base) if the file holds logarithms, and None if it holds weights.
    """
    start, words = tokens.position, tokens.take(count, what)
    values = tokens.floats(words, what)
    if log_scale is not None:
        scores = np.where(values <= LOG_OF_ZERO, -np.inf, values) * log_scale
    else:
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = np.log(values)
        # A weight such as 1e-400 is beyond float64, but its logarithm can be found from its text.
        for i in np.flatnonzero((values < 1e-300) | (values == np.inf)).tolist():
            mantissa, _, exponent = words[i].lower().partition("e")
            if exponent and 0 < float(mantissa) < np.inf:
                scores[i] = math.log(float(mantissa)) + float(exponent) * math.log(10)
    if (bad := np.flatnonzero(~(scores < np.inf))).size:  # NaN or +inf
        hint = "; a file of logarithms must be named .LG" if values[bad[0]] < 0 else ""
        tokens.fail(f"{what} holds {words[bad[0]]}{hint}", start + int(bad[0]))
    return scores


def _choose_groups(tables: dict[Axes, np.ndarray]) -> list[tuple[Axes, list[Axes]]]:
    """Sort the tables into a few groups. Returns each group's padded shape, and its scopes.

    Shapes are taken from the largest down. Each joins the group that it makes grow least, or starts
    a new one if that would pad too much. Tables of one variable go to the unaries instead.
    """
    by_shape: dict[Axes, list[Axes]] = {}
    for scope, table in tables.items():
        if len(scope) != 1:
            by_shape.setdefault(table.shape, []).append(scope)
    groups: list[tuple[Axes, list[Axes]]] = []
    for shape in sorted(by_shape, key=math.prod, reverse=True):
        scopes, options = by_shape[shape], []
        for i, (other, members) in enumerate(groups):
            if len(other) == len(shape):
                joint = tuple(map(max, shape, other))
                growth = math.prod(joint) * (len(members) + len(scopes))
                growth -= math.prod(other) * len(members)
                options.append((growth, i, joint))
        # The growth is the new tables' own entries plus padding, which may be as large again.
        if options and min(options)[0] <= 2 * math.prod(shape) * len(scopes) + TOLERATED_PADDING:
            _, i, joint = min(options)
            groups[i] = joint, groups[i][1] + scopes
        else:
            groups.append((shape, scopes))
    return groups


def _assemble(
    counts: list[int], tables: dict[Axes, np.ndarray]
) -> tuple[Graph, dict[str, np.ndarray]]:
    """The graph and its potentials, from the state counts and each scope's table of scores."""
    # The key UNARY holds the variables' own scores, padded to the most states.
    potentials = {UNARY: np.zeros((len(counts), max(counts, default=1)))}
    for scope, table in tables.items():
        if len(scope) == 1:
            potentials[UNARY][scope[0], : len(table)] = table
    groups: dict[str, np.ndarray] = {}
    for shape, scopes in _choose_groups(tables):
        name = "x".join(map(str, shape)) or "constant"
        # Groups of the same shape are told apart by primes: "3x2", then "3x2'".
        name += "'" * sum(other.rstrip("'") == name for other in groups)
        groups[name] = np.array(scopes, np.int32).reshape(len(scopes), len(shape))
        potentials[name] = np.zeros((len(scopes), *shape))
        for row, scope in enumerate(scopes):
            # `corner` indexes the leading part of the padded table in this row.
            potentials[name][corner(row, tables[scope].shape)] = tables[scope]
    return factor_graph(np.array(counts, np.int32), groups), potentials


def _as_weight(score: float) -> str:
    """exp(score) in decimal, with the exponent written out where float64 cannot hold it."""
    if abs(score) < 690 or score == -math.inf:  # exp(690) is about 1e300
        return repr(math.exp(score))
    exponent = math.floor(score / math.log(10))
    return f"{math.exp(score - exponent * math.log(10))!r}e{exponent}"


def _as_logarithm(score: float) -> str:
    return repr(max(score, LOG_OF_ZERO))


def write_uai(path: PathLike, graph: Graph, potentials: Potentials) -> None:
    """Write a MARKOV model in the UAI format.

    Weights beyond the range of float64, such as exp(-1000), are written in full. `read_uai` reads
    them back. Other tools may need `.LG` for those, and may not accept -inf in one.

    Args:
        path: of the file. It gets natural logs if it is named `.LG`, otherwise weights. A further
            `.gz` or `.xz` compresses it.
        graph, potentials: the model's structure and its dict of scores, as for `infer`. Compact
            forms such as `Potts` become dense tables.

    Raises:
        ValueError: as for `infer`, and for more than 2²⁷ table entries.
        OSError: if the file cannot be written.

    >>> import latentsp as lsp
    >>> lsp.write_uai("chain.uai.gz", lsp.chain(3, 2), {"edges": lsp.Potts(1.0)})
    >>> lsp.read_uai("chain.uai.gz")[1]["2x2"][0].round(3).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    tables = checked_tables(graph, potentials, evidence=None, max_entries=MAX_ENTRIES)
    factors = list(tables.terms())  # (scope, unpadded table) for each variable and each factor
    if tables.constant:  # a score that every labelling gets becomes a factor on no variable
        factors.append(Term((), np.array(tables.constant)))
    show = _as_logarithm if holds_logs(path) else _as_weight
    with writing_text(path) as file:
        print("MARKOV", graph.num_variables, sep="\n", file=file)
        # A variable that is padding has no states, and is written with one.
        print(*np.maximum(graph.num_states, 1), file=file)
        print(len(factors), file=file)
        for scope, _ in factors:
            print(len(scope), *scope, file=file)
        for _, table in factors:
            print(f"\n{table.size}\n{' '.join(map(show, table.ravel().tolist()))}", file=file)
