"""Blending against converged inference.

The fully connected yeast model, without dropout, with uniform counting and full-batch Adam at one
constant rate, so the objective is the dual that both runs minimise. The target is what 20 sweeps a
step reach in 100 steps. Compilation is not counted.
"""

import time
from collections.abc import Iterator

import numpy as np
import optax
from matplotlib.figure import Figure

import latentsp as lsp
from benchmarks.harness import Context, table
from benchmarks.multilabel import load, model, untrained

EVERY = 10  # steps between readings of the clock, each of which returns to the host


def run(context: Context) -> Iterator[str]:
    x, y, _, _ = load(context, "yeast")
    graph, start = untrained(x, y, connected=True)
    data, adam = lsp.dataset(graph, x, y), optax.adam(1e-2)

    def without_dropout(params: dict, x: np.ndarray) -> dict:
        return model(params, x, None)

    def curve(sweeps: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
        clock = []
        options = {
            "counting": "uniform",
            "solver": lsp.Solver(tolerance=0.0),
            "optimizer": adam,
            "check_every": EVERY,
        }
        began = time.perf_counter()
        fit = lsp.train(
            without_dropout,
            start,
            data,
            sweeps_per_step=sweeps,
            max_steps=steps,
            callback=lambda _: clock.append(time.perf_counter()),
            **options,
        )
        return np.array(clock) - began, np.asarray(fit.objective[EVERY::EVERY])

    curve(1, EVERY)
    curves = {20: curve(20, 100), 1: curve(1, 200)}
    figure, rows = Figure(figsize=(5, 3.5), layout="constrained"), []
    ax = figure.subplots()
    for sweeps, (seconds, values) in curves.items():
        ax.semilogy(seconds, values, label=f"sweeps a step: {sweeps}")
        reached = np.flatnonzero(values <= curves[20][1].min())
        rows.append(
            [
                sweeps,
                *(
                    [EVERY * (reached[0] + 1), f"{seconds[reached[0]]:.1f}"]
                    if reached.size
                    else ["not reached"] * 2
                ),
            ]
        )
    ax.set(xlabel="seconds", ylabel="objective")
    ax.legend()
    yield table(["sweeps a step", "steps to the target", "seconds"], rows)
    yield context.picture(figure, "blending")
