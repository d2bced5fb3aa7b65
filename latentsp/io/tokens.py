"""Read a text file of numbers, and say where it goes wrong."""

import gzip
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np

PathLike = str | os.PathLike
MAX_CHARACTERS = 2**28
BLOCK = 2**20  # characters whose words are in memory at once
_SPACE = re.compile(r"\s")
_COMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open}


def open_text(path: PathLike, mode: str, name: PathLike | None = None) -> IO[str]:
    """Open a file as text, through gzip or xz if its name (or `name`) ends in .gz or .xz."""
    opener = _COMPRESSORS.get(Path(name or path).suffix.lower(), open)
    return opener(path, f"{mode}t", encoding="utf-8-sig" if mode == "r" else "utf-8")


class Tokens:
    """A file's whitespace-separated words, taken in order."""

    def __init__(self, path: PathLike) -> None:
        self.path, self.position = path, 0
        try:
            with open_text(path, "r") as file:
                self.text = file.read(MAX_CHARACTERS + 1)
        except UnicodeDecodeError:
            raise ValueError(f"{path}: not UTF-8 text; if compressed, name it .gz or .xz") from None
        except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{path}: cannot be decompressed: {error}") from None
        if len(self.text) > MAX_CHARACTERS:
            raise ValueError(f"{path}: longer than the limit of {MAX_CHARACTERS:,} characters")
        if (comment := self.text.find("#")) >= 0:
            self._fail_at(
                comment,
                "the format has no comments. pyAgrum writes them, and also orders its tables "
                "differently, so removing them would give a wrong model; export the tables with "
                "the last variable of each scope changing fastest",
            )
        self.count = sum(len(block.split()) for _, block in self._blocks())
        self._words = itertools.chain.from_iterable(block.split() for _, block in self._blocks())

    def _blocks(self) -> Iterator[tuple[int, str]]:
        """Where each starts, and its text. None ends within a word."""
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
        for start, block in self._blocks():
            if index < (count := len(block.split())):
                word = next(itertools.islice(re.finditer(r"\S+", block), index, None))
                self._fail_at(start + word.start(), cause)
            index -= count
        self._fail_at(0, cause)

    def expect(self, count: int, what: str) -> None:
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
            is_integer = word.isascii() and word.isdigit() and len(word) < 20
            if not is_integer or not low <= int(word) <= high:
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
