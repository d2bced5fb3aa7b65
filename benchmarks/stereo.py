"""Tsukuba stereo.

288×384 pixels and 16 disparities. The data cost is the summed colour difference, capped at 60; the
smoothness cost is 20 × min(|a − b|, 2). A pixel is wrong if it is not occluded and is off by more
than 1. Times run from the costs to the labels, with the defaults.
"""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from maxflow.fastmin import aexpansion_grid

import latentsp as lsp
from benchmarks.harness import Context, table, timed

LABELS, WEIGHT, CUTOFF = 16, 20.0, 2


def data_costs(pair: dict) -> np.ndarray:
    left, right = pair["left"].astype(float), pair["right"].astype(float)
    shifted = (right[:, np.maximum(np.arange(right.shape[1]) - d, 0)] for d in range(LABELS))
    return np.stack([abs(left - image).sum(2).clip(max=60) for image in shifted], -1)


def solve(costs: np.ndarray) -> object:
    graph = lsp.grid(costs.shape[:2], LABELS)
    smoothness = dict.fromkeys(graph.scopes, lsp.TruncatedLinear(WEIGHT, cutoff=CUTOFF))
    return lsp.decode(graph, {"unary": -costs.reshape(-1, LABELS), **smoothness})


def run(context: Context) -> Iterator[str]:
    pair = context.load("middlebury/tsukuba.npz")
    costs, states = data_costs(pair), np.arange(LABELS)
    smooth = WEIGHT * np.minimum(abs(states[:, None] - states), CUTOFF)
    best, seconds = timed(solve, costs)
    answers = {
        "latentsp": (np.asarray(best.labels).reshape(costs.shape[:2]), seconds),
        "alpha-expansion": timed(aexpansion_grid, costs, smooth),
    }
    rows = []
    for name, (d, seconds) in answers.items():
        energy = (
            np.take_along_axis(costs, d[..., None], 2).sum()
            + smooth[d[1:], d[:-1]].sum()
            + smooth[d[:, 1:], d[:, :-1]].sum()
        )
        wrong = (abs(d - pair["disparity"]) > 1)[pair["mask_nonocc"]].mean()
        rows.append(
            [
                name,
                f"{energy:,.0f}",
                f"{energy / -float(best.bound) - 1:.2%}",
                f"{wrong:.2%}",
                f"{seconds:.1f}",
            ]
        )
    yield table(
        ["", "energy", f"above our bound of {-best.bound:,.0f}", "wrong pixels", "seconds"], rows
    )

    figure = Figure(figsize=(12, 2.6), layout="constrained")
    images = {
        "left": pair["left"],
        "truth": pair["disparity"],
        **{name: d for name, (d, _) in answers.items()},
    }
    for ax, (title, image) in zip(figure.subplots(1, 4), images.items(), strict=True):
        ax.imshow(image, vmin=0, vmax=LABELS - 1)
        ax.set(title=title, xticks=[], yticks=[])
    yield context.picture(figure, "stereo")
