"""Horses from a few strokes, and from their proportions.

Weizmann horses at 36×48. *Plain* features are colour, position, its squares and saturation; *rich*
ones are products of colours, blurred colours, height and distance from the centre. Ten images get
three strokes on the horse and three beside it, in each of four draws. Logistic regression is
scikit-learn's, on the same pixels. With *proportions*, images 0 to 99 have only their share of
horse. Cells give the intersection over union on images 200 to 259, with the defaults.
"""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from sklearn.linear_model import LogisticRegression

import latentsp as lsp
from benchmarks.harness import Context, table
from latentsp.estimators import GridCRF

SHAPE, TEST, DRAWS = (36, 48), slice(200, 260), 4


def features(colours: np.ndarray, kind: str) -> np.ndarray:
    axes = (np.linspace(-1, 1, n) for n in colours.shape[:2])
    place = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    if kind == "plain":
        return np.dstack([colours, place, place**2, np.ptp(colours, 2)])
    products = colours**2, colours * np.roll(colours, 1, 2)
    blurred = ndimage.gaussian_filter(colours, (2, 2, 0))
    return np.dstack([colours, *products, blurred, place[..., 0], (place**2).sum(2)])


def load(context: Context, kind: str) -> tuple[np.ndarray, np.ndarray]:
    horses, images, masks = context.load("weizmann_horses/horses.npz"), [], []
    for image, mask, (h, w) in zip(horses["images"], horses["masks"], horses["sizes"], strict=True):
        zoom = SHAPE[0] / h, SHAPE[1] / w
        images.append(features(ndimage.zoom(image[:h, :w] / 255, (*zoom, 1), order=1), kind))
        masks.append(ndimage.zoom(mask[:h, :w], zoom, order=0, mode="nearest"))
    return np.float32(images), np.array(masks, int)


def strokes(truth: np.ndarray, rng: np.random.Generator) -> np.ma.MaskedArray:
    """Three for each class: up to eleven pixels along a row or a column, inside its region."""
    is_drawn = np.zeros(truth.shape, bool)
    for state in np.unique(truth[truth >= 0]):
        inside = ndimage.binary_erosion(truth == state)
        for centre in rng.permutation(np.argwhere(inside))[:3]:
            reach = 5 * np.eye(2, dtype=int)[rng.integers(2)]
            line = tuple(map(slice, np.maximum(centre - reach, 0), centre + reach + 1))
            is_drawn[line] |= inside[line]
    return np.ma.array(truth, mask=~is_drawn)


def overlap(predicted: list, truth: np.ndarray) -> float:
    guesses = np.reshape(predicted, truth.shape)
    return float((guesses & truth).sum() / (guesses | truth).sum())


def from_strokes(x: np.ndarray, y: np.ndarray, draw: int) -> list[float]:
    rng, ids = np.random.default_rng(draw), slice(10 * draw, 10 * draw + 10)
    drawn = [strokes(truth, rng) for truth in y[ids]]
    is_drawn = ~np.array([own.mask for own in drawn])
    peer = LogisticRegression(max_iter=1000).fit(x[ids][is_drawn], y[ids][is_drawn])
    guesses = [peer.predict(x[TEST].reshape(-1, x.shape[-1]))]
    guesses += [
        GridCRF(pairwise=p).fit(x[ids], drawn).predict(x[TEST]) for p in ("tables", "potts")
    ]
    return [overlap(own, y[TEST]) for own in guesses]


def from_proportions(x: np.ndarray, y: np.ndarray) -> list[float]:
    shares = ([1 - truth.mean(), truth.mean()] for truth in y[:100])
    labels = [lsp.Shares(at_least=p, at_most=p) for p in shares]
    peer = LogisticRegression(max_iter=1000).fit(x[:100].reshape(-1, x.shape[-1]), y[:100].ravel())
    guesses = GridCRF().fit(x[:100], labels).predict(x[TEST])
    return [
        overlap(own, y[TEST]) for own in (guesses, peer.predict(x[TEST].reshape(-1, x.shape[-1])))
    ]


def run(context: Context) -> Iterator[str]:
    data, rows = {kind: load(context, kind) for kind in ("plain", "rich")}, []
    for kind, (x, y) in data.items():
        scores = np.array([from_strokes(x, y, draw) for draw in range(DRAWS)])
        each = (", ".join(f"{score:.3f}" for score in own) for own in scores.T)
        rows.append(
            [kind, *(f"{mean:.3f} ({own})" for mean, own in zip(scores.mean(0), each, strict=True))]
        )
    yield table(["strokes", "logistic regression", "`GridCRF`", 'with `"potts"`'], rows)
    scores = from_proportions(*data["plain"])
    header = "", "`GridCRF` from proportions", "logistic regression on all labels"
    yield table(header, [["plain", *(f"{score:.3f}" for score in scores)]])
