"""Show each public data set's terms, download it, check its hash and convert it."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pooch

from benchmarks.datasets.catalogue import SETS, DataSet
from benchmarks.datasets.download import WrongHash, download


def describe(name: str, data_set: DataSet) -> str:
    origins = ", ".join(f"{o.repository} at {o.commit[:7]}" for o in data_set.origins)
    return f"{name}\n  {data_set.credit}\n  Terms: {data_set.terms}\n  From GitHub: {origins}"


def install(data_set: DataSet, folder: Path, cache: Path) -> None:
    converted = data_set.convert(*(download(origin, cache) for origin in data_set.origins))
    for name, content in converted.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            np.savez_compressed(path, **content)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.datasets", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="the folder to fill")
    parser.add_argument(
        "names", nargs="*", default=[], metavar="NAME", help=f"default: all of {', '.join(SETS)}"
    )
    parser.add_argument("--cache", type=Path, help="where downloads stay; default: DATA/.downloads")
    parser.add_argument("--terms", action="store_true", help="show the terms and download nothing")
    options = parser.parse_intermixed_args(arguments)
    if unknown := sorted(set(options.names) - set(SETS)):
        parser.error(f"unknown data set {unknown[0]}; choose from {', '.join(SETS)}")
    pooch.get_logger().setLevel("WARNING")  # or it prints a line for each of hundreds of files
    failed = []
    for name in options.names or SETS:
        print(describe(name, SETS[name]), flush=True)
        if options.terms:
            continue
        try:
            install(SETS[name], options.data / name, options.cache or options.data / ".downloads")
        except (OSError, WrongHash) as error:  # the errors of requests are OSErrors
            print(f"  Failed: {error}", file=sys.stderr, flush=True)
            failed.append(name)
        else:
            print(f"  Checked, and written to {options.data / name}", flush=True)
    if failed:
        sys.exit(f"Could not get {', '.join(failed)}.")


if __name__ == "__main__":
    main()
