"""Time to a first answer.

Each time is one call in a new process with no disk cache, from a built graph to the finished
result, so it is mostly tracing and compilation. It is the best of three, taken in turn. Scores on
the 64×64 grid and on Cora are random, with one table for each edge. `train` takes one step on two
grids with a ninth of their labels hidden. PGMax runs 200 damped sweeps and gives no bound; its time
includes building its message-passing functions, but not its graph. It is given the models that are
pairwise.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import latentsp as lsp
from benchmarks.harness import NOT_RUN, Context, in_new_process, pgmax, table, timed

ROUNDS = 3
GRID, CORA, TRAIN = "`infer`, grid, 8 states", "`infer`, Cora, 7 states", "`train`, the same grid"
FILES = {
    "`infer`, Pedigree_11": "uai2014/mar_pr/Pedigree_11.uai",
    "`infer`, water": "uai_other/toulbar2/water.uai",
}


def problem(name: str, data: Path) -> tuple[lsp.Graph, dict]:
    if name in FILES:
        return lsp.read_uai(data / FILES[name])
    graph, scale, rng = lsp.grid((64, 64), 8), 1.0, np.random.default_rng(0)
    if name == CORA:
        edges = np.load(data / "citation/cora.npz")["edges"]
        graph, scale = lsp.factor_graph(np.full(edges.max() + 1, 7), {"edges": edges}), 0.3
    return graph, {
        key: rng.normal(0, 1.0 if key == "unary" else scale, shape)
        for key, shape in graph.shapes.items()
    }


def grid_model(pair: jax.Array, unary: jax.Array) -> dict:
    return {"unary": unary, "horizontal": pair, "vertical": pair}


def first_and_second(name: str, data: Path) -> list[float]:
    warnings.simplefilter("ignore", lsp.StatusWarning)
    jax.devices()
    graph, potentials = problem(name, data)
    if name != TRAIN:
        return [timed(lsp.infer, graph, potentials)[1] for _ in range(2)]
    rng = np.random.default_rng(0)
    examples = lsp.dataset(graph, rng.normal(size=(2, 4096, 8)), rng.integers(-1, 8, (2, 4096)))
    pair = np.zeros((8, 8))
    return [timed(lsp.train, grid_model, pair, examples, max_steps=1)[1] for _ in range(2)]


def run(context: Context) -> Iterator[str]:
    ours, theirs = {name: [] for name in (GRID, CORA, *FILES, TRAIN)}, {GRID: [], CORA: []}
    for _ in range(ROUNDS):
        for name, times in ours.items():
            times.append(in_new_process(first_and_second, name, context.data))
            if context.pgmax and name in theirs:
                options = {"sweeps": [200], "damping": 0.5, "repeats": 0}
                result = pgmax(context.pgmax, *problem(name, context.data), **options)
                theirs[name].append(result["setup"] + result["first"][0])
    rows = [
        [
            name,
            *(f"{x:.2f}" for x in np.min(times, axis=0)),
            f"{min(theirs[name]):.2f}" if theirs.get(name) else NOT_RUN,
        ]
        for name, times in ours.items()
    ]
    yield table(["call", "first (s)", "second (s)", "PGMax, first (s)"], rows)
