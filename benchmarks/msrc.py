"""MSRC-21 from all labels, a tenth of them, boxes and tags.

The data set's standard split, with about 100 SLIC superpixels an image, and a linear model. *Plain*
features are colour, texture and position, of a superpixel and of its neighbours. *DINOv2* features
are the frozen patches of `facebook/dinov2-small`, pooled; they need the pip extra "dino", and
`--dino` with the model's name or folder. Edges have two Potts weights, constant and by colour
contrast. Settings were chosen on a quarter of the training images. Training with edges takes 120
minibatches of 16.

A *box* bounds a class's pixels: the class is forbidden outside it, and must fill a part of it.
*Tags* name the classes that occur in an image. *As sets*, each superpixel may be any of them. *As
shares*, each must also cover at least 0.6 of an even share of the image. Cells give two test
accuracies: over all pixels, and then the mean over classes.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import optax
from scipy import ndimage, sparse
from skimage import color, segmentation

import latentsp as lsp
from benchmarks.harness import NOT_RUN, Context, table

CLASSES, FILL = 21, 0.4
STRENGTHS = {"plain": 10.0, "DINOv2": 1000.0}
MINIBATCHES = {
    "batch_size": 16,
    "max_steps": 120,
    "solver": lsp.Solver(75, 1e-2),
    "sweeps_per_step": 5,
}
ADAM = optax.adam(optax.cosine_decay_schedule(0.03, MINIBATCHES["max_steps"]))


class Image(NamedTuple):
    pixels: np.ndarray
    labels: np.ndarray
    regions: lsp.Superpixels

    @property
    def tags(self) -> np.ndarray:
        return np.isin(np.arange(CLASSES), self.labels)


def load(context: Context) -> tuple[list[Image], np.ndarray, np.ndarray]:
    data, images = context.load("msrc21/msrc21.npz"), []
    for pixels, labels, (h, w) in zip(data["images"], data["labels"], data["sizes"], strict=True):
        segments = segmentation.slic(pixels[:h, :w], 110, compactness=20)
        images.append(Image(pixels[:h, :w], labels[:h, :w], lsp.Superpixels.from_image(segments)))
    return images, data["train"], data["test"]


def plain_features(image: Image) -> np.ndarray:
    lab, pool = color.rgb2lab(image.pixels), image.regions.pool
    filtered = [
        np.log1p(abs(ndimage.gaussian_filter(lab[..., 0], sigma, order)) * sigma ** sum(order))
        for sigma in (0.7, 2)
        for order in ((0, 1), (1, 0), (0, 2), (2, 0), (1, 1))
    ]
    mean, texture = pool(lab), pool(np.stack(filtered, -1))
    y, x = pool(np.moveaxis(np.indices(lab.shape[:2]), 0, -1) / lab.shape[:2] - 0.5).T
    products = (mean[:, :, None] * mean[:, None])[:, *np.triu_indices(3)]
    own = np.column_stack(
        [mean, np.log1p(np.maximum(pool(lab**2) - mean**2, 0)), texture, products]
    )
    links = sparse.coo_array((image.regions.boundaries, image.regions.edges.T), (len(own),) * 2)
    around = (links + links.T) @ own / (links + links.T).sum(1)[:, None]
    return np.column_stack([own, around, y, y**2, x**2])


def dino_features(name: str) -> Callable[[Image], np.ndarray]:
    import torch
    from transformers import AutoModel

    network, mean, std = (
        AutoModel.from_pretrained(name),
        (0.485, 0.456, 0.406),
        (0.229, 0.224, 0.225),
    )

    def features(image: Image) -> np.ndarray:
        shape = image.labels.shape
        patches = [round(size / 8) for size in shape]
        x = torch.tensor((image.pixels / 255 - mean) / std, dtype=torch.float32).permute(2, 0, 1)[
            None
        ]
        x = torch.nn.functional.interpolate(x, [14 * n for n in patches], mode="bicubic")
        with torch.no_grad():
            grid = network(x).last_hidden_state[:, 1:].mT.reshape(1, -1, *patches)
        maps = torch.nn.functional.interpolate(grid, shape, mode="bilinear")[0]
        return image.regions.pool(maps.permute(1, 2, 0).numpy())

    return features


def boxes(image: Image) -> lsp.Shares:
    inside = np.zeros((*image.labels.shape, CLASSES))
    for state, box in enumerate(ndimage.find_objects(image.labels + 1)):
        if box:
            inside[*box, state] = 1
    cover, sizes = image.regions.pool(inside), image.regions.sizes
    allowed = cover > np.minimum(0.3, cover.max(0) / 2)
    # Where boxes overlap they share the room. What lies in no box says nothing.
    room = sizes @ (allowed / np.maximum(allowed.sum(1, keepdims=True), 1)) / sizes.sum()
    return lsp.Shares(
        allowed | ~allowed.any(1, keepdims=True), at_least=2 * FILL * room, sizes=sizes
    )


def a_tenth(image: Image) -> np.ndarray:
    labels = image.regions.vote(image.labels)
    return np.where(np.random.default_rng(image.pixels.sum()).random(len(labels)) < 0.1, labels, -1)


SUPERVISION: dict[str, Callable[[Image], Any]] = {
    "all labels": lambda image: image.regions.vote(image.labels),
    "a tenth of them": a_tenth,
    "boxes": boxes,
    "tags as sets": lambda image: np.tile(image.tags, (len(image.regions.sizes), 1)),
    "tags as shares": lambda image: lsp.Shares.from_tags(image.tags, sizes=image.regions.sizes),
}


def contrast(image: Image) -> np.ndarray:
    ends = image.regions.pool(color.rgb2lab(image.pixels))[image.regions.edges]
    distances = np.square(ends[:, 0] - ends[:, 1]).sum(1)
    return np.stack([np.ones_like(distances), np.exp(-distances / distances.mean())], 1)


def model(params: dict, x: dict) -> dict:
    edges = {"edges": lsp.Potts(x["edges"] @ params["edges"])} if "edges" in x else {}
    return {"unary": x["unary"] @ params["unary"] + params["bias"], **edges}


class Task:
    """The images with one kind of features, split into those that train and those that test."""

    def __init__(
        self, images: list[Image], rows: list[np.ndarray], train: np.ndarray, test: np.ndarray
    ) -> None:
        self.images, self.test = images, test
        self.train = [i for i in train if images[i].tags.any()]
        known = np.concatenate([rows[i] for i in train])
        self.rows = [((x - known.mean(0)) / known.std(0)).astype(np.float32) for x in rows]

    @functools.cached_property
    def graphs(self) -> dict[bool, list[lsp.Graph]]:
        loose = [lsp.factor_graph([CLASSES] * len(x)) for x in self.rows]
        return {False: loose, True: [image.regions.graph(CLASSES) for image in self.images]}

    def dataset(self, ids: Any, has_edges: bool, supervision: str | None = None) -> lsp.Dataset:
        inputs = [
            {"unary": self.rows[i]} | ({"edges": contrast(self.images[i])} if has_edges else {})
            for i in ids
        ]
        labels = supervision and [SUPERVISION[supervision](self.images[i]) for i in ids]
        return lsp.dataset(
            [self.graphs[has_edges][i] for i in ids], inputs, labels, pad_inputs=True
        )

    def scores(self, params: dict, data: lsp.Dataset) -> str:
        guesses, counts = (
            lsp.predict(model, params, data, solver=lsp.Solver(30, 1e-2)),
            np.zeros((2, CLASSES)),
        )
        for guess, (_, truth, regions) in zip(
            guesses, (self.images[i] for i in self.test), strict=True
        ):
            for row, mask in enumerate([regions.to_pixels(guess) == truth, truth >= 0]):
                counts[row] += np.bincount(truth[mask], minlength=CLASSES)
        return f"{counts[0].sum() / counts[1].sum():.1%} / {np.mean(counts[0] / counts[1]):.1%}"

    def zeros(self) -> dict:
        return {"unary": np.zeros((self.rows[0].shape[1], CLASSES)), "bias": np.zeros(CLASSES)}

    def cells(self, strength: float) -> Iterator[list[str]]:
        """Without edges and with them."""
        unseen = [self.dataset(self.test, has_edges) for has_edges in (False, True)]
        for name in SUPERVISION:
            train = functools.partial(lsp.train, model, regularization=strength)
            loose = train(
                self.zeros(), self.dataset(self.train, False, name), tolerance=1e-3
            ).params
            # From tags, `train` brings the edges in by itself. Otherwise a warm start saves time.
            start, optimizer = (self.zeros(), None) if "tags" in name else (loose, ADAM)
            data, start = self.dataset(self.train, True, name), start | {"edges": np.zeros(2)}
            joined = train(start, data, optimizer=optimizer, **MINIBATCHES).params
            yield [self.scores(*pair) for pair in zip((loose, joined), unseen, strict=True)]


def run(context: Context) -> Iterator[str]:
    images, train, test = load(context)
    extractors = {"plain": plain_features, "DINOv2": context.dino and dino_features(context.dino)}
    for kind, extract in extractors.items():
        cells: Any = [[NOT_RUN] * 2] * len(SUPERVISION)
        if extract:
            cells = Task(images, list(map(extract, images)), train, test).cells(STRENGTHS[kind])
        rows = ([name, *own] for name, own in zip(SUPERVISION, cells, strict=True))
        yield table([f"{kind} features", "no edges", "with edges"], rows)
