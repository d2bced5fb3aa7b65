"""Snakes on a loopy grid.

Each pixel sees the colours of its 3×3 patch, and each edge its two colours and its direction;
11 labels; C = 0.1. Five sweeps a step and 25 steps were chosen on 50 held-out training images.
Times cover features and training. PyStruct runs a one-slack SVM on the same features, with C = 0.1
and `tol=0.1`, in one process and with AD3 throughout; a faster set-up of it has taken 80 s.
"""

import functools
from collections.abc import Iterator

import numpy as np

import latentsp as lsp
from benchmarks.harness import NOT_RUN, Context, accuracy, hide, run_peer, table, timed

COLOURS = 6  # five, and the black that pads the stored arrays


def load(context: Context) -> list[tuple[list, list]]:
    """Colour indices and labels, to train and to test."""
    snakes = context.load("snakes/snakes.npz")
    palette = np.unique(snakes["x_train"].reshape(-1, 3) @ [65536, 256, 1])
    splits = []
    for split in "train", "test":
        colours = np.searchsorted(palette, snakes[f"x_{split}"] @ [65536, 256, 1])
        sizes = snakes[f"size_{split}"]
        x, y = (
            [image[:h, :w] for image, (h, w) in zip(part, sizes, strict=True)]
            for part in (colours, snakes[f"y_{split}"])
        )
        splits.append((x, [labels.ravel().astype(int) for labels in y]))
    return splits


@functools.cache
def lattice(shape: tuple[int, int]) -> lsp.Graph:
    """A grid with one group of edges: the horizontal ones, then the vertical ones."""
    pixel = np.arange(shape[0] * shape[1]).reshape(shape)
    ends = (pixel[:, :-1], pixel[:, 1:]), (pixel[:-1], pixel[1:])
    edges = np.concatenate([np.stack(pair, -1).reshape(-1, 2) for pair in ends])
    return lsp.factor_graph(np.full(pixel.size, 11), {"edges": edges})


def features(colours: np.ndarray) -> dict[str, np.ndarray]:
    framed = np.pad(colours, 1, constant_values=colours[0, 0])  # the corner is background
    patches = np.lib.stride_tricks.sliding_window_view(framed, (3, 3)).reshape(-1, 9)
    edges = lattice(colours.shape).scopes["edges"]
    ends = colours.ravel()[edges] + COLOURS * (np.diff(edges) > 1)  # vertical edges count apart
    return {
        "unary": np.eye(COLOURS, dtype=np.float32)[patches].reshape(len(patches), -1),
        "edges": np.eye(2 * COLOURS, dtype=np.float32)[ends].reshape(len(edges), -1),
    }


def grids(images: list[np.ndarray], labels: list[np.ndarray] | None = None) -> object:
    graphs = [lattice(x.shape) for x in images]
    return lsp.dataset(graphs, list(map(features, images)), labels, pad_inputs=True)


def fit(images: list[np.ndarray], labels: list[np.ndarray]) -> object:
    start = {"unary": np.zeros((9 * COLOURS, 11)), "edges": np.zeros((4 * COLOURS, 11, 11))}
    options = {"regularization": 0.1, "max_steps": 25, "sweeps_per_step": 5}
    return lsp.train(lsp.linear, start, grids(images, labels), **options)


def pystruct(python: str, splits: list[tuple[list, list]]) -> list[str]:
    arrays = {}
    for split, (images, labels) in zip(("train", "test"), splits, strict=True):
        for i, (image, y) in enumerate(zip(images, labels, strict=True)):
            x, edges = features(image), lattice(image.shape).scopes["edges"]
            parts = {"nodes": x["unary"], "edges": edges, "edge_features": x["edges"], "labels": y}
            arrays |= {f"{split}_{i}_{name}": part for name, part in parts.items()}
    result = run_peer(python, "run_pystruct.py", **arrays)
    return [f"{result['accuracy']:.2%}", f"{result['seconds']:.1f}"]


def run(context: Context) -> Iterator[str]:
    (images, labels), (test_images, test_labels) = splits = load(context)
    rows = []
    for name, given in (
        ("latentsp", labels),
        ("latentsp, half the labels hidden", hide(labels, 0.5)),
    ):
        result, seconds = timed(fit, images, given)
        correct = accuracy(lsp.predict(lsp.linear, result.params, grids(test_images)), test_labels)
        rows.append([name, f"{correct:.2%}", f"{seconds:.1f}"])
    rows.insert(
        1,
        ["PyStruct", *(pystruct(context.pystruct, splits) if context.pystruct else [NOT_RUN] * 2)],
    )
    yield table(["", "test pixels", "seconds"], rows)
