"""Snakes on a loopy grid.

Each pixel sees the colours of its 3×3 patch, and each edge its two colours and its direction;
11 labels; C = 0.1. Five sweeps a step and 25 steps were chosen on 50 held-out training images.
Times cover features and training. PyStruct runs its own example's
settings (one-slack SVM, C = 0.1), with AD3 for inference.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import block_diag

import latentsp as lsp
from benchmarks.harness import NOT_RUN, Context, accuracy, hide, run_peer, table, timed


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


def features(colours: np.ndarray) -> dict[str, np.ndarray]:
    framed = np.pad(colours, 1, constant_values=colours[0, 0])  # the corner is background
    patches = np.lib.stride_tricks.sliding_window_view(framed, (3, 3)).reshape(-1, 9)
    x = {
        "unary": np.eye(colours.max(initial=5) + 1, dtype=np.float32)[patches].reshape(
            len(patches), -1
        )
    }
    for name, edges in lsp.grid(colours.shape, 11).scopes.items():
        x[name] = np.eye(6, dtype=np.float32)[colours.ravel()[edges]].reshape(len(edges), 12)
    return x


def grids(images: list[np.ndarray], labels: list[np.ndarray] | None = None) -> object:
    return lsp.dataset(
        [lsp.grid(x.shape, 11) for x in images],
        list(map(features, images)),
        labels,
        pad_inputs=True,
    )


def fit(images: list[np.ndarray], labels: list[np.ndarray], **options: object) -> object:
    start = {
        "unary": np.zeros((54, 11)),
        "horizontal": np.zeros((12, 11, 11)),
        "vertical": np.zeros((12, 11, 11)),
    }
    return lsp.train(
        lsp.linear,
        start,
        grids(images, labels),
        **({"regularization": 0.1, "max_steps": 25, "sweeps_per_step": 5} | options),
    )


def pystruct(python: str, splits: list[tuple[list, list]]) -> list[str]:
    arrays = {}
    for split, (images, labels) in zip(("train", "test"), splits, strict=True):
        for i, (image, y) in enumerate(zip(images, labels, strict=True)):
            x, scopes = features(image), lsp.grid(image.shape, 11).scopes
            arrays[f"{split}_{i}_nodes"], arrays[f"{split}_{i}_labels"] = x["unary"], y
            arrays[f"{split}_{i}_edges"] = np.concatenate(
                [scopes["horizontal"], scopes["vertical"]]
            )
            arrays[f"{split}_{i}_edge_features"] = block_diag(x["horizontal"], x["vertical"])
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
