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

NAMES = [
    *("first_answers", "letters", "ocr", "snakes", "sweeps", "conll", "small_sets"),
    *(
        "layer",
        "neural_tagger",
        "exact_training",
        "deep_ocr",
        "word50",
        "blending",
        "multilabel",
        "horses",
        "msrc",
        "shares_step",
        "volume",
    ),
    *("uai_exact", "uai_marginals", "uai_map", "stereo", "grabcut", "large_grid", "scaling"),
]
PREAMBLE = """# Figures

`python -m benchmarks` wrote this page; [benchmarks.md](benchmarks.md) says how to run it. Times
include compilation unless a section says otherwise. They come from a shared virtual machine, on
which the same loop can take up to twice as long from one minute to the next.
"""


def hardware() -> str:
    device, info = jax.devices()[0], Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cpu = f"{cores} core{'s' * (cores > 1)} of {model[1] if model else platform.machine()}"
    return f"{cpu if device.platform == 'cpu' else device.device_kind}, jax {jax.__version__}"


def section(name: str, context: Context) -> str:
    module = importlib.import_module(f"benchmarks.{name}")
    title, _, method = (module.__doc__ or "").partition("\n\n")
    parts = [
        f"## {title.rstrip('.')}",
        f"`python -m benchmarks {name} --data DATA` on {hardware()}.",
        method.strip(),
    ]
    print(*parts, sep="\n\n", end="\n\n", flush=True)
    for part in module.run(context):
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(NAMES)}"
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--pgmax", metavar="PYTHON", help="the Python of an environment with PGMax")
    parser.add_argument(
        "--pystruct", metavar="PYTHON", help="the Python of an environment with PyStruct"
    )
    parser.add_argument("--dino", metavar="MODEL", help="facebook/dinov2-small, or its folder")
    parser.add_argument(
        "--update", type=Path, metavar="PAGE", help="rewrite these sections of docs/figures.md"
    )
    parser.add_argument(
        "--pictures", type=Path, default=Path("docs/pictures"), help="default: %(default)s"
    )
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(NAMES)):
        parser.error(f"unknown benchmark {unknown[0]}; choose from {', '.join(NAMES)}")
    if not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    warnings.simplefilter("ignore", lsp.StatusWarning)  # fixed budgets are deliberate here
    context = Context(options.data, options.pictures, options.pgmax, options.pystruct, options.dino)
    for name in options.names or NAMES:
        text = section(name, context)
        if options.update:
            update(options.update, name, text)


if __name__ == "__main__":
    main()
