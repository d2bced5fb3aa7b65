"""Blending against converged inference.

The second-order Word50-style model on its first 500 words, with uniform counting, temperature 1 and
full-batch Adam at one constant rate, so the objective is the dual that both runs minimise. The
target is what 20 sweeps a step reach in 60 steps. Compilation is not counted.
"""

import time
from collections.abc import Iterator

import numpy as np
import optax
from matplotlib.figure import Figure

import latentsp as lsp
from benchmarks.harness import Context, table
from benchmarks.networks import init_mlp
from benchmarks.sequences import model, with_tables, words
from benchmarks.word50 import make_words


def run(context: Context) -> Iterator[str]:
    (x, y), _ = make_words(context)
    data, start, adam = (
        words(x[:500], y[:500], 2),
        with_tables(init_mlp([400, 128, 26]), 2),
        optax.adam(3e-3),
    )

    def curve(sweeps: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
        clock = []
        options = {
            "counting": "uniform",
            "solver": lsp.Solver(tolerance=0.0),
            "optimizer": adam,
            "check_every": 1,
        }
        began = time.perf_counter()
        fit = lsp.train(
            model,
            start,
            data,
            sweeps_per_step=sweeps,
            max_steps=steps,
            callback=lambda _: clock.append(time.perf_counter()),
            **options,
        )
        return np.array(clock) - began, np.asarray(fit.objective[1:])

    curve(1, 2)
    curves = {20: curve(20, 60), 1: curve(1, 120)}
    figure, rows = Figure(figsize=(5, 3.5), layout="constrained"), []
    ax = figure.subplots()
    for sweeps, (seconds, values) in curves.items():
        ax.semilogy(seconds, values, label=f"sweeps a step: {sweeps}")
        reached = np.flatnonzero(values <= curves[20][1].min())
        rows.append(
            [
                sweeps,
                *(
                    [reached[0] + 1, f"{seconds[reached[0]]:.1f}"]
                    if reached.size
                    else ["not reached"] * 2
                ),
            ]
        )
    ax.set(xlabel="seconds", ylabel="objective")
    ax.legend()
    yield table(["sweeps a step", "steps to the target", "seconds"], rows)
    yield context.picture(figure, "blending")
