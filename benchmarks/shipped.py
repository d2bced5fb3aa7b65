"""Small stand-ins for public data sets, made from the photographs that scikit-image ships."""

from pathlib import Path

import numpy as np
from skimage import data, measure

# For each photograph, strokes on the object and on the background: top, bottom, left and right.
STROKES = {
    "astronaut": (
        [(60, 160, 220, 226), (300, 440, 160, 166)],
        [(20, 200, 60, 66), (20, 200, 400, 406)],
    ),
    "coffee": (
        [(60, 300, 286, 292), (280, 286, 140, 440)],
        [(10, 390, 20, 26), (10, 390, 570, 576)],
    ),
}


def stereo_pair(folder: Path) -> None:
    """The motorcycle at a quarter of its size, where its disparities are below 16."""
    left, right, disparity = (array[:, :740] for array in data.stereo_motorcycle())
    left, right = (np.uint8(measure.block_reduce(i, (4, 4, 1), np.mean)) for i in (left, right))
    disparity = disparity[2::4, 2::4] / 4
    is_known = np.isfinite(disparity)
    truth = {"disparity": np.where(is_known, disparity, 0), "mask_nonocc": is_known}
    (folder / "middlebury").mkdir()
    np.savez(folder / "middlebury/tsukuba.npz", left=left, right=right, **truth)


def scribbled(name: str) -> tuple[np.ndarray, np.ndarray]:
    """A photograph and its four strokes, at half their size."""
    image = getattr(data, name)()
    scribbles = np.full(image.shape[:2], -1, np.int8)
    for label, strokes in zip((1, 0), STROKES[name], strict=True):
        for top, bottom, left, right in strokes:
            scribbles[top:bottom, left:right] = label
    return image[::2, ::2], scribbles[::2, ::2]
