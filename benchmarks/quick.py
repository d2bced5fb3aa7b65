"""The quick suite: parts of the full one, on small data that needs no download."""

import importlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

import latentsp as lsp
from benchmarks import generated, letters, shipped, sweeps
from benchmarks.harness import Context, table, timed

Run = Callable[[Context], Iterator[str]]


class Quick(NamedTuple):
    title: str
    method: str
    run: Run


def on_stand_in(name: str, write: Callable[[Path], None]) -> Run:
    """The full benchmark of this name, on a temporary data folder that `write` fills."""

    def run(context: Context) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            module = importlib.import_module(f"benchmarks.{name}")
            yield from module.run(replace(context, data=Path(folder)))

    return run


def hidden_labels(_: Context) -> Iterator[str]:
    rows = []
    for share in 0, 0.9:
        draw = letters.Draw(letters.block_letters(), share, 0)
        fit, seconds = timed(draw.train)
        rows.append([f"{share:.0%}", f"{draw.test_error(fit.params):.1%}", f"{seconds:.1f}"])
    yield table(["labels hidden", "test error", "training (s)"], rows)


def one_sweep(context: Context) -> Iterator[str]:
    edges = np.concatenate(list(lsp.grid((64, 64), 2).scopes.values()))
    problem = sweeps.problem(edges, 8, ())
    yield table(sweeps.HEADER, sweeps.per_sweep(context, "grid, 8 states", *problem, (1.0,)))


def chunking(_: Context) -> Iterator[str]:
    from benchmarks.conll import measure  # here, as it needs CRFsuite

    with tempfile.TemporaryDirectory() as folder:
        generated.chunked_text(Path(folder))
        rows = [
            measure(Path(folder), peer, share, 0.0) for share in (0, 0.7) for peer in (False, True)
        ]
    yield table(["", "tags unknown", "chunk F1", "training (s)"], map(itemgetter(0, 1, 3, 5), rows))


def cuts(_: Context) -> Iterator[str]:
    from benchmarks.grabcut import arrays, measure, ours, theirs  # here, as it needs PyMaxflow

    rows = []
    for name in shipped.STROKES:
        model = arrays(*shipped.scribbled(name), (1, 1))
        for solver, solve in ("latentsp", ours), ("PyMaxflow", theirs):
            energy, is_proved, seconds, _ = measure(solve, model)
            rows.append(
                [name, solver, f"{energy:.2f}", "yes" if is_proved else "no", f"{seconds:.2f}"]
            )
    yield table(["photograph", "", "energy", "proved", "seconds"], rows)


QUICK = {
    "letters": Quick(
        "Hidden labels on generated images",
        "Ten noisy copies of a generated 20×40 image of block letters train a grid model, and ten "
        "test it. The first row's time includes compilation.",
        hidden_labels,
    ),
    "sweeps": Quick(
        "Time for one sweep of a generated grid",
        "64×64 variables with a random table for each edge, without compilation. *Fixed* is 200 "
        "sweeps, and *default* runs to convergence.",
        one_sweep,
    ),
    "conll": Quick(
        "Chunking generated text, beside CRFsuite",
        "1,000 sentences from a small random grammar train, and 300 test. Both taggers get the "
        "same dicts and penalty, but CRFsuite weights only the features and tags that occur "
        "together. With tags unknown, it trains on the unbroken tagged runs.",
        chunking,
    ),
    "uai_map": Quick(
        "The best labelling of generated models, beside toulbar2",
        "Tables are random normal scores. A bound in bold proves the optimum. toulbar2 gets our "
        "time, compilation included, with its defaults and with its neighbourhood search (VNS).",
        on_stand_in("uai_map", generated.uai_models),
    ),
    "stereo": Quick(
        "Stereo on scikit-image's motorcycle, beside PyMaxflow",
        "The Middlebury 2014 pair that scikit-image ships, by Scharstein and others, reduced to "
        "125×185 pixels and 16 disparities. A pixel with a known disparity, occluded or not, is "
        "wrong if it is off by more than 1.",
        on_stand_in("stereo", shipped.stereo_pair),
    ),
    "grabcut": Quick(
        "Cutting scikit-image's photographs from scribbles, beside PyMaxflow",
        "Two photographs that scikit-image ships, at half their size, with generated "
        "scribbles and a binary Potts model.",
        cuts,
    ),
}
