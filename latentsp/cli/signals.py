"""End the command on Ctrl-C, whatever it is doing.

Python's `KeyboardInterrupt` cannot be relied on for that. It is not raised until compiled code
returns, an extension module that is being imported turns it into an `ImportError`, and JAX's
garbage-collection callback swallows it.

This module imports no third-party package, so that it can act before JAX is loaded.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

INTERRUPTED = 130  # the exit code that a shell reports for SIGINT
CLOSED_PIPE = 141  # the exit code that a shell reports for SIGPIPE


def exit_interrupted(*_: object) -> NoReturn:
    """Exit at once, skipping Python's shutdown, which would wait for a thread that is computing."""
    os._exit(INTERRUPTED)


@contextlib.contextmanager
def on_interrupt(handler: Callable[..., None]) -> Iterator[None]:
    """Handle Ctrl-C with `handler` inside the `with` statement."""
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def cover_imports() -> None:
    """If this process is the `latentsp` command, make Ctrl-C end it, even during slow imports.

    Python imports the whole package before it runs any of the command, so the package's
    `__init__` calls this first. A program that merely imports the package is not affected.
    """
    # While `python -m NAME` imports its module, `sys.argv[0]` is "-m". The original command line
    # has NAME at that place, counting from the end.
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
    if Path(program).name in ("latentsp", "latentsp.exe"):
        signal.signal(signal.SIGINT, exit_interrupted)
