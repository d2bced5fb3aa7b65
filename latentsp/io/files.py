"""Read and write files: text that may be compressed, and anything in one step.

A file is replaced in one step, so that a crash leaves either the old one or the new one.
"""

import contextlib
import gzip
import lzma
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

PathLike = str | os.PathLike
_COMPRESSORS: dict[str, Callable] = {".gz": gzip.open, ".xz": lzma.open}


def _opener(path: PathLike) -> Callable:
    """The `open` of gzip or xz if the name ends in .gz or .xz, and otherwise Python's own."""
    return _COMPRESSORS.get(Path(path).suffix.lower(), open)


def read_text(path: PathLike, limit: int) -> str:
    """The whole file, unless it has more than `limit` characters."""
    try:
        with _opener(path)(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text; if compressed, name it .gz or .xz") from None
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{path}: cannot be decompressed: {error}") from None
    if len(text) > limit:
        raise ValueError(f"{path}: longer than the limit of {limit:,} characters")
    return text


def plain_suffix(path: PathLike) -> str:
    """The suffix in lower case, ignoring compression: ".uai" for "model.UAI.gz"."""
    return Path(Path(path).name.lower().removesuffix(".gz").removesuffix(".xz")).suffix


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        # The old file may be private, so the draft is private until it gets that file's mode.
        if target.exists():
            draft.touch(0o600)
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())  # the contents must reach the disk before the new name does
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def writing_text(path: PathLike) -> Iterator[IO[str]]:
    """Yield a UTF-8 file that replaces `path`. That final name decides the compression."""
    with replacing(path) as draft, _opener(path)(draft, "wt", encoding="utf-8") as file:
        yield file
