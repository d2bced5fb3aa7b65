"""One sweep a step against converged inference.

The first draw of the letters image with 90% hidden, uniform counting and the default optimizer, so
every run lowers the same dual. All solve the clamped problems to a residual of 0.001 in each step.
The first row is Program 2 as printed. Times are to within 1% and 0.1% of the lowest objective that
any run reached, without compilation.
"""

import time
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

import latentsp as lsp
from benchmarks.harness import Context, table
from benchmarks.letters import Draw, load_image

SWEEPS = {"1": 1, "20, the default": 20, "until converged": 2000}
TEMPERATURES = 1.0, 0.5


def curve(draw: Draw, sweeps: int, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    """The seconds and the objective after each step."""
    clock, began = [], time.perf_counter()
    fit = draw.train(
        temperature=temperature,
        counting="uniform",
        solver=lsp.Solver(2000, 1e-3),
        sweeps_per_step=sweeps,
        callback=lambda _: clock.append(time.perf_counter()),
        check_every=1,
    )
    return np.array(clock[: fit.steps]) - began, np.asarray(fit.objective)[1 : fit.steps + 1]


def run(context: Context) -> Iterator[str]:
    image, note = load_image(context)
    yield note
    draw, rows = Draw(image, 0.9, 0), []
    curve(draw, 20, 1.0)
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
