"""Bayesian networks in the Bayesian Interchange Format, version 0.15 (Cozman, 1998).

A file declares the states of each variable, and gives its probabilities for each setting of its
parents. A *row* is the variable's distribution for one such setting:

    variable wet { type discrete [ 2 ] { yes, no }; }
    probability ( wet | rain ) { (yes) 0.9, 0.1; (no) 0.2, 0.8; }
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from latentsp.io.files import PathLike, read_text, writing_text
from latentsp.model.network import Network, ancestral_order, check_size

MAX_CHARACTERS = 2**25  # of a file once decompressed, which bounds the time and memory to read it
ROUNDING = 0.02  # by which a row that was written with few digits may miss a sum of 1
_PUNCTUATION = frozenset("{}()[],;|")
# The quantifiers ++ and *+ never backtrack, which keeps matching quick on a malformed file.
# A word has no space, punctuation or quotation mark, and no slash that would open a comment.
_WORD = r"""(?:[^\s{}()\[\],;|"/]|/(?![/*]))++"""
_GAP = re.compile(r"(?:\s++|//[^\n]*+|/\*.*?\*/)*+", re.DOTALL)  # white space and comments
_TOKEN = re.compile(rf'"[^"\n]*+"|[{{}}()\[\],;|]|{_WORD}')  # a quotation, punctuation or a word
_PROPERTY = re.compile(r'(?:"[^"\n]*+"|[^;])*+;')  # up to a semicolon outside quotation marks

_Numbers = tuple[int, list[float]]  # where a statement starts in the file, and its probabilities


class _Scanner:
    """Takes a file's words, quotations and punctuation in order.

    `token` is the next of them, or "" at the end of the file, and `start` is its index in the text.
    """

    def __init__(self, path: PathLike) -> None:
        self.path, self.text = path, read_text(path, MAX_CHARACTERS)
        self._move_to(0)

    def _move_to(self, place: int) -> None:
        """Make the first token at or after this index of the text the next one."""
        self.start = _GAP.match(self.text, place).end()  # type: ignore[union-attr]
        found = _TOKEN.match(self.text, self.start)
        if not found and self.start < len(self.text):
            self.fail("a comment or a quotation is not closed")
        self.token = found[0] if found else ""

    def fail(self, cause: str, place: int | None = None) -> NoReturn:
        line = 1 + self.text.count("\n", 0, self.start if place is None else place)
        raise ValueError(f"{self.path}, line {line}: {cause}")

    def expected(self, what: str) -> NoReturn:
        found = repr(self.token[:40]) if self.token else "the end of the file"
        self.fail(f"expected {what}; found {found}")

    def skip(self, token: str) -> bool:
        """Take the next token if it is this one, and say whether it was."""
        if is_next := self.token == token:
            self._move_to(self.start + len(token))
        return is_next

    def take(self, *tokens: str) -> None:
        """Take exactly these tokens, or fail."""
        for token in tokens:
            if not self.skip(token):
                self.expected(repr(token))

    def word(self, what: str) -> str:
        """Take a word or a quotation. `what` describes it for the error if there is none."""
        if not (token := self.token) or token in _PUNCTUATION:
            self.expected(what)
        self.skip(token)
        return token.strip('"')

    def names(self, end: str, count: int | None = None) -> list[str]:
        """Take a list of names, and the token `end` that closes it.

        Files separate names by commas or by spaces, and some have spaces inside a name. So commas
        alone separate the names if that gives the expected `count`, and otherwise spaces do too.
        """
        phrases: list[list[str]] = [[]]  # the words between one separator and the next
        while not self.skip(end):
            if self.skip(",") or self.skip("|"):
                phrases.append([])
            else:
                phrases[-1].append(self.word(f"a name or {end!r}"))
        if len(phrases := list(filter(None, phrases))) == count:
            return list(map(" ".join, phrases))
        return [word for phrase in phrases for word in phrase]

    def probabilities(self) -> list[float]:
        """Take a list of probabilities, and the semicolon that closes it."""
        values = []
        while not self.skip(";"):
            if not self.skip(","):
                try:
                    values.append(float(self.token))
                except ValueError:
                    self.expected("a probability or ';'")
                if not 0 <= values[-1] <= 1 + ROUNDING:
                    self.expected("a probability from 0 to 1")
                self.skip(self.token)
        return values

    def statements(self) -> Iterator[int]:
        """Go through a pair of braces, and yield the index at which each statement starts.

        The caller must take each statement's tokens. `property` statements are skipped.
        """
        self.take("{")
        while not self.skip("}"):
            if self.token != "property":
                yield self.start
            elif rest := _PROPERTY.match(self.text, self.start):
                self._move_to(rest.end())
            else:
                self.fail("a property must end with ';'")


@dataclass
class _Conditional:
    """One variable's `probability` declaration, as the file gives it."""

    place: int  # where it starts in the file
    parents: tuple[str, ...]
    table: _Numbers | None = None  # all the probabilities in one list
    default: _Numbers | None = None  # the row for any setting of the parents that has no other
    rows: dict[tuple[str, ...], _Numbers] = field(default_factory=dict)  # by the parents' states


def _read_states(scanner: _Scanner, name: str) -> list[str]:
    """Read the body of a `variable` declaration: `{ type discrete [ 2 ] { yes, no }; }`."""
    states = None
    for place in scanner.statements():
        scanner.take("type", "discrete", "[")
        if not re.fullmatch("[0-9]{1,9}", scanner.token):  # at most 9 digits, which fits 32 bits
            scanner.expected("the number of states")
        count = int(scanner.word("the number of states"))
        scanner.take("]", "{")
        states = scanner.names("}", count)
        scanner.skip(";")
        if not 0 < count == len(states) == len(set(states)):
            scanner.fail(f"{name!r} must list {count or 'some'} distinct states", place)
    return states or scanner.fail(f"the variable {name!r} has no type")


def _read_conditional(scanner: _Scanner) -> tuple[str, _Conditional]:
    """Read `( variable | parents ) { ... }`, and return the variable's name with the rest."""
    place = scanner.start
    scanner.take("(")
    if not (names := scanner.names(")")) or len(set(names)) < len(names):
        scanner.fail("expected a variable, and then its parents once each", place)
    conditional = _Conditional(place, tuple(names[1:]))
    for place in scanner.statements():
        if scanner.skip("table"):
            conditional.table = place, scanner.probabilities()
        elif scanner.skip("default"):
            conditional.default = place, scanner.probabilities()
        elif scanner.skip("("):
            given = tuple(scanner.names(")", len(conditional.parents)))
            row = scanner.probabilities()
            _, first_row = conditional.rows.setdefault(given, (place, row))
            if first_row != row:
                scanner.fail(f"{names[0]!r} has two different rows for {given}", place)
        else:
            scanner.expected("table, default, a row, or '}'")
    return names[0], conditional


def _as_table(
    scanner: _Scanner, name: str, conditional: _Conditional, states: dict[str, list[str]]
) -> np.ndarray:
    """The variable's probabilities, with an axis for each parent and then one for its own state.

    A single row overrides the `table` statement, which overrides the `default`. Rows must sum to
    nearly 1, and are normalised. The scanner serves only to report errors.
    """
    table = np.full([len(states[x]) for x in (*conditional.parents, name)], np.nan)

    def counted(statement: _Numbers, count: int) -> np.ndarray:
        place, values = statement
        if len(values) != count:
            scanner.fail(f"{name!r} needs {count} probabilities here, and has {len(values)}", place)
        return np.array(values)

    if conditional.default:
        table[...] = counted(conditional.default, table.shape[-1])
    if conditional.table:  # in this list the variable's own state changes slowest
        by_state = counted(conditional.table, table.size).reshape(table.shape[-1], -1)
        table[...] = by_state.T.reshape(table.shape)
    indices = [{state: k for k, state in enumerate(states[x])} for x in conditional.parents]
    for given, row in conditional.rows.items():
        position = tuple(map(dict.get, indices, given))
        if len(given) != len(indices) or None in position:
            scanner.fail(f"{given} are not states of the parents {conditional.parents}", row[0])
        table[position] = counted(row, table.shape[-1])
    sums = table.sum(-1, keepdims=True)
    if len(bad := np.argwhere(~(abs(sums - 1) <= ROUNDING))):  # a missing row is still NaN
        given = tuple(states[x][k] for x, k in zip(conditional.parents, bad[0], strict=False))
        total = sums[tuple(bad[0])]
        fault = "is missing" if math.isnan(total) else f"sums to {total:g}, not to 1"
        scanner.fail(f"the row of {name!r} for {given} {fault}", conditional.place)
    return table / sums


def read_bif(path: PathLike) -> Network:
    """Read a network. A malformed file raises a `ValueError`, with the line where possible."""
    scanner = _Scanner(path)
    states: dict[str, list[str]] = {}
    conditionals: dict[str, _Conditional] = {}
    while scanner.token:
        place = scanner.start
        if scanner.skip("network"):
            while scanner.token != "{":
                scanner.word("the network's name")
            for _ in scanner.statements():
                scanner.expected("a property or '}'")
        elif scanner.skip("variable"):
            if (name := scanner.word("a variable's name")) in states:
                scanner.fail(f"the variable {name!r} is declared twice", place)
            states[name] = _read_states(scanner, name)
        elif scanner.skip("probability"):
            name, conditional = _read_conditional(scanner)
            if conditionals.setdefault(name, conditional) is not conditional:
                scanner.fail(f"the probabilities of {name!r} are given twice", place)
        elif not scanner.skip(";"):
            scanner.expected("network, variable or probability")
    for name, conditional in conditionals.items():
        if unknown := [x for x in (name, *conditional.parents) if x not in states]:
            scanner.fail(f"the variable {unknown[0]!r} is not declared", conditional.place)
    try:
        if missing := [name for name in states if name not in conditionals]:
            raise ValueError(f"the variable {missing[0]!r} has no probabilities")
        if not states:
            raise ValueError("there is no variable")
        parents = {name: conditionals[name].parents for name in states}
        check_size(states, parents)  # raises if the tables would be too large to allocate
        ancestral_order(parents)  # raises if there is a cycle
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    tables = {name: _as_table(scanner, name, conditionals[name], states) for name in states}
    return Network(states, parents, tables)  # a plain record of these three dicts


def _as_words(names: Iterable, what: str) -> list[str]:
    """The names as text, in quotation marks wherever they would be read as something else."""
    texts = list(map(str, names))
    if len(set(texts)) < len(texts):
        raise ValueError(f"as text, {what} are not distinct: {texts}")
    for text in texts:
        if re.search('["\n\r]', text):
            raise ValueError(f"BIF cannot hold the quotation mark or line break in {text!r}")
    return [text if re.fullmatch(_WORD, text) else f'"{text}"' for text in texts]


def _lines(network: Network) -> Iterator[str]:
    """The lines of a BIF file: every `variable` declaration, and then every `probability`."""
    names = dict(zip(network.states, _as_words(network.states, "the variables"), strict=True))
    states = {x: _as_words(s, f"the states of {x!r}") for x, s in network.states.items()}
    yield from ("network unknown {", "}")  # the format needs a name, and a `Network` has none
    for name, words in states.items():
        yield f"variable {names[name]} {{"
        yield f"  type discrete [ {len(words)} ] {{ {', '.join(words)} }};"
        yield "}"
    for name, parents in network.parents.items():
        given = f" | {', '.join(map(names.__getitem__, parents))}" if parents else ""
        yield f"probability ( {names[name]}{given} ) {{"
        for index in np.ndindex((table := network.tables[name]).shape[:-1]):
            row = ", ".join(states[x][k] for x, k in zip(parents, index, strict=True))
            numbers = ", ".join(map(repr, table[index].tolist()))
            yield f"  ({row}) {numbers};" if parents else f"  table {numbers};"
        yield "}"


def write_bif(path: PathLike, network: Network) -> None:
    """Write a network, through a temporary file that replaces `path` only once it is whole."""
    text = "".join(f"{line}\n" for line in _lines(network))
    if len(text) > MAX_CHARACTERS:  # `read_bif` would refuse the file
        raise ValueError(f"{path} would be longer than the limit of {MAX_CHARACTERS:,} characters")
    with writing_text(path) as file:
        file.write(text)
