"""Replace a file in one step, so that a crash leaves either the old one or the new one."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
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
