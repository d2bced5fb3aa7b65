"""Hidden labels on the letters image.

A 20×40 image with five labels; intensity is label − 2 plus noise uniform in ±2. Ten training and
ten test images, features (intensity, 1), one symmetric table, C = 0.1. The table uses the defaults.
The plot is one draw of at most 40 steps, with the Hamming task loss below temperature 1.
That stops temperature 0 before its smoothing has cooled.
"""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

import latentsp as lsp
from benchmarks.harness import Context, accuracy, hide, table

SHARES = (0, 0.5, 0.9, 0.95)


def model(params: dict, x: np.ndarray) -> dict:
    pair = (params["pair"] + params["pair"].T) / 2
    return {"unary": x @ params["emit"], "horizontal": pair, "vertical": pair}


def test_error(
    image: np.ndarray, share: float, seed: int, max_steps: int = 500, **options: object
) -> float:
    graph, truth = lsp.grid(image.shape, 5), [image.ravel()] * 10
    intensity = image.ravel() - 2 + np.random.default_rng(seed).uniform(-2, 2, (2, 10, image.size))
    seen, unseen = np.stack([intensity, np.ones_like(intensity)], -1)
    data = lsp.dataset(graph, seen, hide(truth, share, seed + 1000))
    start = {"emit": np.zeros((2, 5)), "pair": np.zeros((5, 5))}
    task_loss = 1 - np.eye(5) if options.get("temperature", 1) < 1 else np.zeros((5, 5))
    fit = lsp.train(
        model, start, data, regularization=0.1, task_loss=task_loss, max_steps=max_steps, **options
    )
    return 1 - accuracy(
        lsp.predict(
            model, fit.params, lsp.dataset(graph, unseen), solver=lsp.Solver(200, 1e-3), **options
        ),
        truth,
    )


def run(context: Context) -> Iterator[str]:
    image = np.loadtxt(context.data / "letters_image.txt", int)
    errors = [test_error(image, 0.9, seed) for seed in range(5)]
    yield table(
        ["hidden", "test error in five draws", "mean"],
        [["90%", ", ".join(f"{e:.1%}" for e in errors), f"{np.mean(errors):.1%}"]],
    )
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for ax, counting in zip(figure.subplots(1, 2, sharey=True), ("trw", "uniform"), strict=True):
        for temperature in 1.0, 0.1, 0.01, 0.0:
            curve = [
                test_error(image, share, 0, 40, temperature=temperature, counting=counting)
                for share in SHARES
            ]
            ax.plot(
                100 * np.array(SHARES),
                100 * np.array(curve),
                "o-",
                label=f"temperature {temperature:g}",
            )
        ax.set(title=counting, xlabel="labels hidden (%)", ylabel="test error (%)")
    ax.legend()
    yield context.picture(figure, "letters")
