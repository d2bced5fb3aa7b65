"""Converters for the sets that come as pickles or tables."""

import io
from collections.abc import Sequence

import numpy as np
from scipy.io import arff

from benchmarks.datasets.download import Files
from benchmarks.datasets.pickles import unpickle

SPLITS = "train", "test"


def padded(images: Sequence[np.ndarray], fill: int, dtype: type) -> np.ndarray:
    """Each image in the top left of an array as large as the largest."""
    stack = np.full((len(images), *np.max([image.shape for image in images], 0)), fill, dtype)
    for slot, image in zip(stack, images, strict=True):
        slot[: image.shape[0], : image.shape[1]] = image
    return stack


def sizes(images: Sequence[np.ndarray]) -> np.ndarray:
    return np.int16([image.shape[:2] for image in images])


def ocr_letters(files: Files) -> dict:
    data = unpickle(files["letters.pickle"])
    arrays = {
        "pixels": np.concatenate(data["data"]).reshape(-1, 16, 8),
        "labels": np.uint8(np.concatenate(data["labels"])),
        "offsets": np.int32(np.cumsum([0, *map(len, data["labels"])])),
        "folds": np.uint8(data["folds"]),
        "words": np.array(data["word"]),
    }
    return {"letters.npz": arrays}


def snakes(files: Files) -> dict:
    data, arrays = unpickle(files["snakes.pickle"]), {}
    for split in SPLITS:
        arrays[f"x_{split}"] = padded(data[f"X_{split}"], 0, np.uint8)
        arrays[f"y_{split}"] = padded(data[f"Y_{split}"], -1, np.int8)
        arrays[f"size_{split}"] = sizes(data[f"Y_{split}"])
    return {"snakes.npz": arrays}


def scene(files: Files) -> dict:
    data, arrays = unpickle(files["scene.pickle"]), {}
    for split in SPLITS:
        arrays[f"x_{split}"] = np.float32(data[f"X_{split}"])
        arrays[f"y_{split}"] = np.uint8(data[f"y_{split}"])
    return {"scene.npz": arrays}


def yeast(files: Files) -> dict:
    arrays = {}
    for split in SPLITS:
        rows, columns = arff.loadarff(io.StringIO(files[f"yeast-{split}.arff"].decode(), None))
        labels = [name for name in columns if columns[name][0] == "nominal"]
        features = [name for name in columns if name not in labels]
        arrays[f"x_{split}"] = np.float32(rows[features].tolist())
        arrays[f"y_{split}"] = np.uint8(np.array(rows[labels].tolist()) == b"1")
    return {"yeast.npz": arrays | {"label_names": np.array(labels)}}


def cora(files: Files) -> dict:
    """Planetoid stores the test nodes last and shuffled; the 500 after the labelled validate."""
    y, allx, ally, tx, ty, graph = (
        unpickle(files[f"data/ind.cora.{part}"])
        for part in ("y", "allx", "ally", "tx", "ty", "graph")
    )
    test = np.array(files["data/ind.cora.test.index"].split(), np.int32)
    order = np.argsort(test)
    edges = [sorted((i, j)) for i, others in graph.items() for j in others if i != j]
    arrays = {
        "features": np.uint8(np.concatenate([allx.toarray(), tx.toarray()[order]])),
        "labels": np.int8(np.concatenate([ally, ty[order]]).argmax(1)),
        "edges": np.unique(np.int32(edges), axis=0),
        "train": np.arange(len(y), dtype=np.int32),
        "val": np.arange(len(y), len(y) + 500, dtype=np.int32),
        "test": test[order],
    }
    return {"cora.npz": arrays, "LICENSE": files["LICENSE"]}
