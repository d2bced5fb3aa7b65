"""Photographs from scribbles: a binary Potts model.

Five Gaussians model each side's colours; log-odds are clipped at 10; Potts weights are
50 exp(−d / 2 mean d) for squared colour differences d; scribbles are evidence. Each time runs from
those arrays to the labels, building the graph included, in a new process. The last row tiles the
first photograph ten times.
"""

from collections.abc import Iterator

import maxflow
import numpy as np
from sklearn.mixture import GaussianMixture

import latentsp as lsp
from benchmarks.harness import Context, in_new_process, peak_memory, table, timed


def arrays(image: np.ndarray, scribbles: np.ndarray, tiles: tuple[int, int]) -> tuple:
    """The log-odds of the object, the weights across and down, and the scribbles."""
    pixels = image.reshape(-1, 3).astype(float)
    sides = (GaussianMixture(5, random_state=0).fit(pixels[scribbles.ravel() == s]) for s in (1, 0))
    odds = np.subtract(*(side.score_samples(pixels) for side in sides)).clip(-10, 10)
    colours = np.tile(image.astype(float), (*tiles, 1))
    distances = [np.square(np.diff(colours, axis=axis)).sum(2) for axis in (1, 0)]
    mean = np.concatenate([d.ravel() for d in distances]).mean()
    weights = (50 * np.exp(-d / (2 * mean)) for d in distances)
    return np.tile(odds.reshape(scribbles.shape), tiles), *weights, np.tile(scribbles, tiles)


def ours(odds: np.ndarray, across: np.ndarray, down: np.ndarray, known: np.ndarray) -> tuple:
    potentials = {"horizontal": lsp.Potts(across.ravel()), "vertical": lsp.Potts(down.ravel())}
    potentials["unary"] = np.stack([0 * odds, odds], -1).reshape(-1, 2)
    best = lsp.decode(lsp.grid(odds.shape, 2), potentials, known.ravel())
    return np.asarray(best.labels).reshape(odds.shape), bool(best.optimal)


def theirs(odds: np.ndarray, across: np.ndarray, down: np.ndarray, known: np.ndarray) -> tuple:
    graph = maxflow.GraphFloat(odds.size, 2 * odds.size)
    nodes, odds = graph.add_grid_nodes(odds.shape), np.where(known < 0, odds, 1e4 * (2 * known - 1))
    for axis, weights in (1, across), (0, down):
        structure = np.zeros((3, 3))
        structure[2 - axis, 1 + axis] = 1
        graph.add_grid_edges(nodes, np.pad(weights, [(0, 1 - axis), (0, axis)]), structure, True)
    graph.add_grid_tedges(nodes, np.maximum(-odds, 0), np.maximum(odds, 0))
    graph.maxflow()
    return graph.get_grid_segments(nodes).astype(int), True


def measure(solve: object, model: tuple) -> tuple:
    (labels, is_proved), seconds = timed(solve, *model)
    cut = sum(
        (w * abs(np.diff(labels, axis=axis))).sum() for axis, w in ((1, model[1]), (0, model[2]))
    )
    return cut + np.maximum(model[0] * (1 - 2 * labels), 0).sum(), is_proved, seconds, peak_memory()


def run(context: Context) -> Iterator[str]:
    data, rows = context.load("grabcut/grabcut.npz"), []
    for name, tiles in [(name, (1, 1)) for name in data["names"]] + [(data["names"][0], (2, 5))]:
        model = arrays(data[f"{name}_image"], data[f"{name}_scribbles"], tiles)
        (energy, is_proved, seconds, memory), peer = (
            in_new_process(measure, f, model) for f in (ours, theirs)
        )
        cells = (
            f"{energy:.2f}",
            f"{peer[0]:.2f}",
            "yes" if is_proved else "no",
            f"{seconds:.2f}",
            f"{peer[2]:.2f}",
        )
        rows.append(
            [
                name,
                "×".join(map(str, model[0].shape)),
                *cells,
                f"{seconds / peer[2]:.0f}×",
                f"{memory / 1e9:.2f}",
            ]
        )
    energies = "our energy", "PyMaxflow's", "proved"
    yield table(
        [
            "photograph",
            "pixels",
            *energies,
            "ours (s)",
            "PyMaxflow (s)",
            "ratio",
            "our memory (GB)",
        ],
        rows,
    )
