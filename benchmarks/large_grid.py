"""A million-variable Potts grid.

16 labels and random unaries, through `infer` with all its results, each size in a new process. Time
for a sweep is the difference between calls of 21 sweeps and of 1, each the best of three. Memory is
the process's peak.
"""

from collections.abc import Iterator

import jax
import numpy as np

import latentsp as lsp
from benchmarks.harness import Context, in_new_process, peak_memory, table, timed


def measure(side: int) -> list[str]:
    graph, building = timed(lsp.grid, (side, side), 16)
    graph = jax.device_put(graph)  # or each call would copy its index arrays
    unary = jax.numpy.asarray(
        np.random.default_rng(0).standard_normal((side * side, 16), np.float32)
    )
    potentials = {"unary": unary, **dict.fromkeys(graph.scopes, lsp.Potts(1.0))}

    def seconds(sweeps: int) -> float:
        return timed(lsp.infer, graph, potentials, solver=lsp.Solver(sweeps, 0.0))[1]

    one, many = np.min([[seconds(1), seconds(21)] for _ in range(3)], axis=0)
    sweep = (many - one) / 20
    return [
        f"{side}×{side}",
        f"{building:.1f}",
        f"{1e3 * sweep:.0f}",
        f"{1e9 * sweep / side**2:.0f}",
        f"{peak_memory() / 1e9:.2f}",
    ]


def run(context: Context) -> Iterator[str]:
    rows = [in_new_process(measure, side) for side in (324, 1024)]
    yield table(
        ["grid", "building (s)", "a sweep (ms)", "for each variable (ns)", "memory (GB)"], rows
    )
