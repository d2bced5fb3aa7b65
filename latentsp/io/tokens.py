"""Read a text file of numbers, and say where it goes wrong."""

import gzip
import itertools
import lzma
import os
import re
import zlib
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np

PathLike = str | os.PathLike
MAX_CHARACTERS = 2**28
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
        self.words = self.text.split()

    @property
    def remaining(self) -> int:
        return len(self.words) - self.position

    def fail(self, cause: str, position: int | None = None) -> NoReturn:
        """Raise, naming the line of the word at `position`: by default the last one taken."""
        index = max(
            0, min(self.position - 1 if position is None else position, len(self.words) - 1)
        )
        word = next(itertools.islice(re.finditer(r"\S+", self.text), index, None), None)
        line = 1 + self.text.count("\n", 0, word.start() if word else 0)
        raise ValueError(f"{self.path}, line {line}: {cause}")

    def take(self, count: int, what: str) -> list[str]:
        if count > self.remaining:
            cause = f"the file ends in {what}: expected {count} more values, found {self.remaining}"
            self.fail(cause, len(self.words))
        self.position += count
        return self.words[self.position - count : self.position]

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

    def floats(self, count: int, what: str) -> np.ndarray:
        words = self.take(count, what)
        try:
            return np.array(words, np.float64)
        except ValueError:
            offset = next(i for i, word in enumerate(words) if not _is_float(word))
            cause = f"{what}: expected a number; found {words[offset][:40]!r}"
            self.fail(cause, self.position - count + offset)


def _is_float(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
