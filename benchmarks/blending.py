"""A few sweeps a step against converged inference.

The first draw of the letters image with 90% hidden, uniform counting and the default optimizer.
Each training step passes messages in two problems, one free and one clamped to the labels.
Converged inference solves both to a residual of 0.001 in each evaluation. *Program 2*, the
algorithm of Schwing et al. (2012), solves the clamped one and sweeps the free one once, for at most
40 steps. Times are to within 1% and 0.1% of the lowest objective, without compilation. Values from
lagging messages can be too low, so each step's weights are scored afterwards with converged ones.
"""

import time
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

import latentsp as lsp
from benchmarks.harness import Context, table
from benchmarks.letters import Draw, load_image

SWEEPS = {
    "Program 2": 1,
    "2": 2,
    "3, the default": "auto",
    "6": 6,
    "until converged": None,
}
TEMPERATURES = 1.0, 0.5


def curve(draw: Draw, sweeps: object, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """The seconds and the objective after each step."""
    options = {"temperature": temperature, "counting": "uniform", "solver": lsp.Solver(2000, 1e-3)}
    draw.train(sweeps_per_step=sweeps, max_steps=1, **options)
    steps, began = [], time.perf_counter()
    draw.train(
        sweeps_per_step=sweeps,
        max_steps=40 if sweeps == 1 else None,
        callback=lambda fit: steps.append((time.perf_counter() - began, fit.params)),
        check_every=1,
        **options,
    )
    scored = (draw.train(w, sweeps_per_step=None, max_steps=0, **options) for _, w in steps)
    return np.array([t for t, _ in steps]), np.array([fit.objective[0] for fit in scored])


def run(context: Context) -> Iterator[str]:
    image, note = load_image(context)
    yield note
    draw, rows = Draw(image, 0.9, 0), []
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for ax, temperature in zip(figure.subplots(1, 2), TEMPERATURES, strict=True):
        curves = {name: curve(draw, sweeps, temperature) for name, sweeps in SWEEPS.items()}
        best = min(values.min() for _, values in curves.values())
        for name, (seconds, values) in curves.items():
            ax.loglog(seconds, np.maximum(values / best - 1, 1e-5), label=f"sweeps a step: {name}")
            reached = (np.flatnonzero(values <= best * (1 + share)) for share in (0.01, 0.001))
            cells = (
                f"{seconds[i[0]]:.2f} ({i[0] + 1})" if i.size else "not reached" for i in reached
            )
            rows.append([f"{temperature:g}", name, *cells])
        ax.set(
            title=f"temperature {temperature:g}", xlabel="seconds", ylabel="share above the lowest"
        )
    ax.legend()
    yield table(["temperature", "sweeps a step", "seconds (steps) to 1%", "to 0.1%"], rows)
    yield context.picture(figure, "blending")
