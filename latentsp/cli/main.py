"""The `latentsp` command: parse its arguments, run it, and choose its exit code."""

import argparse
import os
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent import futures
from importlib.metadata import version
from pathlib import Path

from latentsp.algorithms.solver import DEFAULT_SOLVER
from latentsp.cli import output, signals, solve
from latentsp.core.status import StatusWarning
from latentsp.io.files import plain_suffix
from latentsp.io.uai import holds_logs
from latentsp.model.counting import NAMES

# The exit code for each quality that an answer can have. "bounded" is approximate, with an upper
# bound. "infeasible" proves that every labelling has probability 0; "no labelling found" does not.
EXIT_CODES = {
    "exact": 0,
    "bounded": 0,
    "infeasible": 3,
    "unconverged": 4,
    "no labelling found": 4,
    "interrupted": signals.INTERRUPTED,
}
EXIT_HELP = (
    "exit codes: 0 answered; 1 bad input; 2 bad usage; 3 infeasible; 4 unconverged or no "
    "labelling found; 130 interrupted; 141 closed pipe"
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

    solve_command = commands.add_parser(
        "solve", help="answer a question about a UAI or BIF model", epilog=EXIT_HELP
    )
    add = solve_command.add_argument
    add("model", help="a .uai, .LG or .bif file, perhaps with .gz or .xz")
    add("--log-base", type=float, metavar="BASE", help="of a .LG file's logarithms; default: e")
    add("--as-given", action="store_true", help="accept BAYES tables whose rows do not sum to 1")
    add("--evidence", metavar="FILE")
    add("--observe", action="append", metavar="NAME=STATE", help="evidence on a .bif; may repeat")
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
        choices=["auto", "exact", "messages", "buckets"],  # "buckets" is weighted mini-buckets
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
    add("--seconds", type=float, metavar="S", help="search or estimate for this long, if not exact")
    add("--seed", type=int, default=0, help="for the search or estimate; default: %(default)s")
    add(
        # The entropy's approximation: tree-reweighted, equal weights for all terms, or Bethe's.
        "--counting",
        choices=NAMES,
        default="trw",
        help="for --method messages; default: %(default)s",
    )
    add(
        # Message passing stops after this many updates of every message, or at the tolerance.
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


def _show_status(text: str) -> None:
    """Replace the terminal's current line by `text`. Print nothing if stderr is redirected."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)  # ESC [ K erases the line


def _wait(future: futures.Future, progress: solve.SolveProgress) -> bool:
    """Show the stage and elapsed time until `future` is done. Return False on Ctrl-C instead."""
    start, interrupted = time.monotonic(), threading.Event()
    with signals.on_interrupt(lambda *_: interrupted.set()):  # a temporary SIGINT handler
        while not interrupted.is_set() and futures.wait([future], timeout=0.1).not_done:
            _show_status(f"{progress.stage} ({time.monotonic() - start:.0f} s)")
    _show_status("")
    return not interrupted.is_set()


def _print(question: solve.SolveQuestion, answer: solve.SolveAnswer, format: str) -> None:
    print(output.FORMATS[format](question, answer), flush=True)
    if format == "uai":  # this format has no place for the quality or the method
        print(f"latentsp: {answer.quality}, by {answer.method}", file=sys.stderr, flush=True)


def _solve(options: argparse.Namespace) -> int:
    """Run `latentsp solve`, print the answer and any warnings, and return the exit code.

    The work is done in a second thread, because Python handles Ctrl-C only when the main thread is
    not in compiled code. After Ctrl-C, this prints the best answer so far and ends the process.
    """
    progress = solve.SolveProgress()  # the solving thread writes to it, and this one reads
    with futures.ThreadPoolExecutor(1) as pool, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("ignore", StatusWarning)  # the answer states its own quality
        future = pool.submit(solve.answer, options, progress)
        is_done = _wait(future, progress)
        try:
            answer = future.result() if is_done else progress.best_so_far()
            for warning in caught:
                print(f"latentsp: warning: {warning.message}", file=sys.stderr)
            if progress.question and answer:
                _print(progress.question, answer, options.format)
        finally:
            if not is_done:
                # Exit here, since leaving `pool` would wait for the thread.
                signals.exit_interrupted()
    assert answer is not None
    return EXIT_CODES[answer.quality]


def _run(arguments: Sequence[str] | None) -> int:
    """Parse the arguments, refuse those that do not go together, and run the subcommand."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "demo":
        from latentsp.cli.demo import run_demo  # its imports would slow every other command

        run_demo(options.figure, sys.stderr.isatty())
        return 0
    if (options.task == "marginal-map") != bool(options.query):
        parser.error("--task marginal-map and --query go together")
    if options.method == "buckets" and options.task not in ("marginals", "partition"):
        parser.error("--method buckets is for --task marginals or partition")
    if options.observe and (options.evidence or plain_suffix(options.model) != ".bif"):
        parser.error("--observe is for a .bif file, and cannot go with --evidence")
    if not 0 < options.max_memory < float("inf"):
        parser.error("--max-memory must be a positive number")
    if options.log_base is not None and not holds_logs(options.model):
        parser.error("--log-base is for a file of logarithms, which must be named .LG")
    if options.log_base is not None and not 1 < options.log_base < float("inf"):
        parser.error("--log-base must be a number above 1")
    return _solve(options)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, by default on `sys.argv`, and return its exit code."""
    try:
        with signals.on_interrupt(signals.exit_interrupted):
            try:
                return _run(arguments)
            finally:
                sys.stdout.flush()  # so that a closed pipe is noticed here, and not at shutdown
    except BrokenPipeError:
        os._exit(signals.CLOSED_PIPE)  # shutdown would flush again, and complain
    except (ValueError, OSError, ImportError) as error:
        print(f"latentsp: error: {error}", file=sys.stderr)
        return 1
