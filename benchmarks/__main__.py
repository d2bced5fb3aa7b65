"""Run any or all of the benchmarks, and print their tables."""

import argparse
import importlib
import os
import platform
import re
import warnings
from pathlib import Path

import jax

import latentsp as lsp
from benchmarks.harness import Context
from benchmarks.missing import not_installed, skipped_peers
from benchmarks.quick import QUICK

NAMES = """
    hidden first_answers routes letters ocr snakes sweeps stacks conll small_jobs small_sets layer
    neural_tagger exact_training deep_ocr word50 blending multilabel horses entities crowds bags
    scribbles msrc shares_step volume bayesian spins uai_exact uai_marginals estimates uai_map
    stereo grabcut large_grid scaling""".split()  # noqa: SIM905
NEED_NO_DATA = {
    "hidden",
    "letters",
    "stacks",
    "blending",
    "layer",
    "volume",
    "spins",
    "large_grid",
    "scaling",
}
PEERS = {
    "pgmax": "PGMax",
    "pystruct": "PyStruct",
    "skweak": "skweak",
    "pyagrum": "pyAgrum",
    "baseline": "another latentsp",
}
PREAMBLE = """# Figures

`python -m benchmarks` wrote this page; [benchmarks.md](benchmarks.md) says how to run it. Times
include compilation unless a section says otherwise. They come from a shared virtual machine, on
which the same loop can take up to twice as long from one minute to the next.

A *sweep* updates every message once. C is `regularization`, the strength of the L2 penalty. "trw",
"bethe" and "uniform" are values of `counting`: tree-reweighted message passing, loopy belief
propagation, and the convex form with all counting numbers 1.
"""


def hardware() -> str:
    device, info = jax.devices()[0], Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpu = f"{cores} core{'s' * (cores > 1)} of {model[1] if model else platform.machine()}"
    return f"{cpu if device.platform == 'cpu' else device.device_kind}, jax {jax.__version__}"


def section(name: str, context: Context, is_quick: bool) -> str:
    if is_quick:
        title, method, run = QUICK[name]
    else:
        module = importlib.import_module(f"benchmarks.{name}")
        (title, _, method), run = (module.__doc__ or "").partition("\n\n"), module.run
    flag = " --quick" if is_quick else " --data DATA" if context.data else ""
    parts = [
        f"## {title.rstrip('.')}",
        f"`python -m benchmarks {name}{flag}` on {hardware()}.",
        method.strip(),
    ]
    print(*parts, sep="\n\n", end="\n\n", flush=True)
    for part in filter(None, run(context)):
        print(part, end="\n\n", flush=True)
        parts.append(part)
    jax.clear_caches()
    return "\n\n".join(parts)


def update(page: Path, name: str, text: str) -> None:
    pieces = re.split(r"<!-- (\w+) -->", page.read_text() if page.exists() else "")
    sections = dict(zip(pieces[1::2], map(str.strip, pieces[2::2]), strict=True)) | {name: text}
    page.write_text(
        PREAMBLE + "".join(f"\n<!-- {n} -->\n{sections[n]}\n" for n in NAMES if n in sections)
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(NAMES)}"
    )
    parser.add_argument(
        "--data", type=Path, help="a folder filled by python -m benchmarks.datasets"
    )
    parser.add_argument(
        "--quick", action="store_true", help=f"run {', '.join(QUICK)} on small stand-in data"
    )
    for option, peer in PEERS.items():
        parser.add_argument(
            f"--{option}", metavar="PYTHON", help=f"the Python of an environment with {peer}"
        )
    parser.add_argument("--dino", metavar="MODEL", help="facebook/dinov2-small, or its folder")
    parser.add_argument(
        "--update", type=Path, metavar="PAGE", help="rewrite these sections of docs/figures.md"
    )
    parser.add_argument("--pictures", type=Path, help="default: docs/pictures; none with --quick")
    options = parser.parse_args()
    known = list(QUICK) if options.quick else NAMES
    options.names = options.names or known
    if unknown := sorted(set(options.names) - set(known)):
        parser.error(f"unknown benchmark {unknown[0]}; choose from {', '.join(known)}")
    if options.quick:
        for option in "update", "data", "pystruct", "skweak", "pyagrum", "dino", "baseline":
            if getattr(options, option):
                parser.error(f"--{option} is for the full suite, and cannot go with --quick")
    elif options.data is None:
        if needy := [name for name in options.names if name not in NEED_NO_DATA]:
            parser.error(
                f"{needy[0]} needs --data DATA, which `python -m benchmarks.datasets DATA` fills; "
                "--quick needs no data"
            )
    elif not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    return options


def main() -> None:
    options = parse()
    warnings.simplefilter("ignore", lsp.StatusWarning)  # fixed budgets are deliberate here
    pictures = options.pictures or (None if options.quick else Path("docs/pictures"))
    peers = {name: getattr(options, name) for name in (*PEERS, "dino")}
    context = Context(options.data, pictures, **peers)
    for name in options.names:
        if missing := not_installed([name]):
            print(f"Skipped {name}: {missing[0]} is not installed.", end="\n\n", flush=True)
            continue
        text = section(name, context, options.quick)
        if options.update:
            update(options.update, name, text)
    skipped = skipped_peers(options.names, context)
    skipped += ["PyStruct (full suite only)"] if options.quick else []
    print(f"Peers skipped: {', '.join(skipped) or 'none'}.")


if __name__ == "__main__":
    main()
