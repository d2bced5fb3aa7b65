"""Read text files, compressed or not, as words and numbers, with errors that name the line."""

import itertools
import re
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from latentsp.io.files import PathLike, read_text

MAX_CHARACTERS = 2**28  # of a file once decompressed, which bounds the memory that reading takes
BLOCK = 2**20  # characters that are split into words at once, since words take far more memory
_SPACE = re.compile(r"\s")


class Tokens:
    """A file's whitespace-separated words, taken in order.

    `position` counts the words that have been taken. In the methods, `what` describes the expected
    words for an error message, as in "the number of variables".
    """

    def __init__(self, path: PathLike) -> None:
        self.path, self.position = path, 0
        self.text = read_text(path, MAX_CHARACTERS)
        if (comment := self.text.find("#")) >= 0:
            self._fail_at(
                comment,
                "the format has no comments. pyAgrum writes them, and also orders its tables "
                "differently, so removing them would give a wrong model; export the tables with "
                "the last variable of each scope changing fastest",
            )
        self.count = sum(len(chunk.split()) for _, chunk in self._chunks())
        self._words = itertools.chain.from_iterable(chunk.split() for _, chunk in self._chunks())

    def _chunks(self) -> Iterator[tuple[int, str]]:
        """The text in chunks that end between words, each with the index of its first character."""
        start = 0
        while start < len(self.text):
            space = _SPACE.search(self.text, start + BLOCK)
            end = space.end() if space else len(self.text)
            yield start, self.text[start:end]
            start = end

    @property
    def remaining(self) -> int:
        return self.count - self.position

    def _fail_at(self, character: int, cause: str) -> NoReturn:
        line = 1 + self.text.count("\n", 0, character)
        raise ValueError(f"{self.path}, line {line}: {cause}")

    def fail(self, cause: str, position: int | None = None) -> NoReturn:
        """Raise, naming the line of the word at `position`: by default the last one taken."""
        index = max(0, min(self.position - 1 if position is None else position, self.count - 1))
        for start, chunk in self._chunks():
            if index < (count := len(chunk.split())):
                word = next(itertools.islice(re.finditer(r"\S+", chunk), index, None))
                self._fail_at(start + word.start(), cause)
            index -= count
        self._fail_at(0, cause)

    def expect(self, count: int, what: str) -> None:
        """Fail unless at least `count` words remain."""
        if count > self.remaining:
            cause = f"the file ends in {what}: expected {count} more values, found {self.remaining}"
            self.fail(cause, self.count)

    def take(self, count: int, what: str) -> list[str]:
        self.expect(count, what)
        self.position += count
        return list(itertools.islice(self._words, count))

    def integers(self, count: int, what: str, low: int, high: int) -> list[int]:
        """The next `count` words, each an integer from `low` to `high`."""
        words = self.take(count, what)
        for offset, word in enumerate(words):
            # The bound on the length keeps `int` from parsing a huge string.
            is_integer = word.isascii() and word.isdigit() and len(word) < 20
            if not is_integer or not low <= int(word) <= high:
                # A large upper bound is a limit of this reader's, and not a rule of the format.
                limit = "the limit of " if is_integer and int(word) > high >= 2**16 else ""
                self.fail(
                    f"{what}: expected an integer from {low} to {limit}{high:,}; found "
                    f"{word[:40]!r}",
                    self.position - count + offset,
                )
        return [int(word) for word in words]

    def integer(self, what: str, low: int, high: int) -> int:
        return self.integers(1, what, low, high)[0]

    def floats(self, words: list[str], what: str) -> np.ndarray:
        """The words that were taken last, as numbers."""
        try:
            return np.array(words, np.float64)
        except ValueError:
            offset = next(i for i, word in enumerate(words) if not _is_float(word))
            cause = f"{what}: expected a number; found {words[offset][:40]!r}"
            self.fail(cause, self.position - len(words) + offset)


def _is_float(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
