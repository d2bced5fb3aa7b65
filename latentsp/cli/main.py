"""The `latentsp` command."""

import argparse
import contextlib
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from latentsp.algorithms.solver import DEFAULT_SOLVER
from latentsp.cli import output, solve
from latentsp.core.status import StatusWarning
from latentsp.model.counting import NAMES

EXIT_CODES = {
    "exact": 0,
    "bounded": 0,
    "infeasible": 3,
    "unconverged": 4,
    "no labelling found": 4,
    "interrupted": 130,
}
EXIT_HELP = (
    "exit codes: 0 answered; 1 bad input; 2 bad usage; 3 infeasible; 4 unconverged or no "
    "labelling found; 130 interrupted"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="latentsp", description="Inference and learning on graphical models."
    )
    parser.add_argument("--version", action="version", version=version("latentsp"))
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser(
        "demo", help="learn to segment a photograph with 90%% of its labels hidden"
    )
    demo.add_argument(
        "--figure", type=Path, default=Path("latentsp-demo.png"), help="default: %(default)s"
    )

    add = commands.add_parser(
        "solve", help="answer a question about a UAI model", epilog=EXIT_HELP
    ).add_argument
    add("model", help="a .uai or .LG file, perhaps with .gz or .xz")
    add("--evidence", metavar="FILE")
    add(
        "--task",
        choices=["marginals", "partition", "map", "marginal-map"],
        default="marginals",
        help="default: %(default)s",
    )
    add("--query", metavar="FILE", help="the variables to maximise over, for marginal-map")
    add("--format", choices=list(output.FORMATS), default="text", help="default: %(default)s")
    add(
        "--method",
        choices=["auto", "exact", "messages", "buckets"],
        default="auto",
        help="default: exact if it fits; buckets is for marginals and partition",
    )
    add(
        "--max-memory",
        type=float,
        default=2.0,
        metavar="GIB",
        help="for exact answers; default: %(default)s",
    )
    add("--seconds", type=float, metavar="S", help="search this long for the best labelling")
    add("--seed", type=int, default=0, help="of that search; default: %(default)s")
    add("--counting", choices=NAMES, default="trw", help="default: %(default)s")
    add(
        "--max-sweeps",
        type=int,
        default=DEFAULT_SOLVER.max_sweeps,
        metavar="N",
        help="default: %(default)s",
    )
    add(
        "--tolerance",
        type=float,
        default=DEFAULT_SOLVER.tolerance,
        metavar="X",
        help="default: %(default)s",
    )
    return parser


@contextlib.contextmanager
def _status_line() -> Iterator[Callable[[str], None]]:
    """On a terminal, show the current stage and the time so far. Yields the stage's setter."""
    stages, start, done = ["reading"], time.monotonic(), threading.Event()

    def draw() -> None:
        while not done.wait(0.2):
            print(
                f"\r\033[K{stages[-1]} ({time.monotonic() - start:.0f} s)",
                end="",
                file=sys.stderr,
                flush=True,
            )
        print("\r\033[K", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=draw, daemon=True)
    if sys.stderr.isatty():
        thread.start()
    try:
        yield stages.append
    finally:
        done.set()
        if thread.is_alive():
            thread.join()


def _solve(options: argparse.Namespace) -> int:
    with _status_line() as announce, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("ignore", StatusWarning)  # the answer states its own quality
        question = solve.read_question(options)
        answer = solve.answer(question, options, announce)
    for warning in caught:
        print(f"latentsp: warning: {warning.message}", file=sys.stderr)
    print(output.FORMATS[options.format](question, answer))
    if options.format == "uai":
        print(f"latentsp: {answer.quality}, by {answer.method}", file=sys.stderr)
    return EXIT_CODES[answer.quality]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "solve":
        if (options.task == "marginal-map") != bool(options.query):
            parser.error("--task marginal-map and --query go together")
        if options.method == "buckets" and options.task not in ("marginals", "partition"):
            parser.error("--method buckets is for --task marginals or partition")
        if not 0 < options.max_memory < float("inf"):
            parser.error("--max-memory must be a positive number")
    try:
        if options.command == "solve":
            return _solve(options)
        from latentsp.cli.demo import run_demo  # its imports would slow every other command

        run_demo(options.figure, sys.stderr.isatty())
    except (ValueError, OSError, ImportError) as error:
        print(f"latentsp: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
