"""Converters for the sets that come as image files."""

import datetime
import io
import string
from pathlib import PurePosixPath

import numpy as np
from PIL import Image
from PIL.Image import Resampling

from benchmarks.datasets.arrays import SPLITS, padded, sizes
from benchmarks.datasets.download import Files

GRABCUT = "106024.jpg", "153077.jpg", "208001.jpg", "llama.bmp", "teddy.jpg", "flower.jpg"
GRABCUT_NAMES = [PurePosixPath(file).stem for file in GRABCUT]
MSRC_LICENCE = "MSR Cambridge EULA for Digital Images_download.rtf"
MSRC_NOTICE = """These are not the original images. On {date} they were reduced to 128 pixels on the
longer side, and their labels became class numbers, with horse and mountain as unknown.
LICENSE.rtf allows non-commercial use only.
"""


def read(content: bytes, mode: str | None = "RGB") -> np.ndarray:
    """Pixels in one of Pillow's modes, or with None as they are stored."""
    image = Image.open(io.BytesIO(content))
    return np.asarray(image.convert(mode) if mode else image)


def resized(image: np.ndarray, shape: tuple[int, ...], method: Resampling) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize((shape[1], shape[0]), method))


def reduced_shape(image: np.ndarray, longer_side: int) -> tuple[int, ...]:
    return tuple(round(n * longer_side / max(image.shape[:2])) for n in image.shape[:2])


def horses(files: Files) -> dict:
    """A mask is a JPEG of another size than its photograph, and sets the proportions of both."""
    names, images, masks = sorted({PurePosixPath(path).stem for path in files}), [], []
    for name in names:
        is_horse = read(files[f"figure_ground/{name}.jpg"], "L") > 127
        shape = reduced_shape(is_horse, 96)
        images.append(resized(read(files[f"rgb/{name}.jpg"]), shape, Resampling.LANCZOS))
        masks.append(resized(np.float32(is_horse), shape, Resampling.BOX) > 0.5)
    arrays = {"images": padded(images, 0, np.uint8), "masks": padded(masks, -1, np.int8)}
    return {"horses.npz": arrays | {"sizes": sizes(images), "names": np.array(names)}}


def tsukuba(files: Files) -> dict:
    scale, largest = map(int, files["info.txt"].split())
    arrays = {
        "left": read(files["imL.png"]),
        "right": read(files["imR.png"]),
        "disparity": np.float32(read(files["groundtruth.png"], "L") / scale),
        "max_disparity": np.int32(largest),
    }
    masks = {f"mask_{n}": read(files[f"{n}.png"], "L") == 255 for n in ("all", "nonocc", "disc")}
    return {"tsukuba.npz": arrays | masks}


def chars74k(files: Files) -> dict:
    classes = string.digits + string.ascii_uppercase + string.ascii_lowercase
    rows = dict(line.split(",") for line in files["trainLabels.csv"].decode().split()[1:])
    arrays = {
        "images": np.stack([read(files[f"trainResized/{i}.Bmp"], "L") for i in rows]),
        "labels": np.uint8([classes.index(character) for character in rows.values()]),
        "classes": np.array(list(classes)),
        "ids": np.array(list(rows), np.int32),
    }
    return {"chars74k_20x20.npz": arrays}


def msrc21(photographs: Files, truth: Files, lists: Files) -> dict:
    train, test = (lists[f"imageseg_{split}.txt"].decode().split() for split in SPLITS)
    names = [PurePosixPath(file).stem for file in train + test]
    rows = map(str.split, lists["imageseg_label_color_map.txt"].decode().strip().splitlines())
    colours = {name: list(map(int, rgb)) for _, _, *rgb, name, _ in rows if name != "void"}
    images, labels = [], []
    for name in names:
        image, painted = read(photographs[f"{name}.bmp"]), read(truth[f"GroundTruth/{name}_GT.bmp"])
        shape = reduced_shape(image, 128)
        images.append(resized(image, shape, Resampling.LANCZOS))
        painted = resized(painted, shape, Resampling.NEAREST)
        matches = (painted[:, :, None] == list(colours.values())).all(3)
        labels.append(np.where(matches.any(2), matches.argmax(2), -1))
    indices = np.arange(len(names), dtype=np.int32)
    arrays = {
        "images": padded(images, 0, np.uint8),
        "labels": padded(labels, -1, np.int8),
        "sizes": sizes(images),
        "names": np.array(names),
        "classes": np.array(list(colours)),
        "train": indices[: len(train)],
        "test": indices[len(train) :],
    }
    notice = MSRC_NOTICE.format(date=datetime.date.today()).encode()
    return {"msrc21.npz": arrays, "LICENSE.rtf": truth[MSRC_LICENCE], "NOTICE.txt": notice}


def grabcut(photographs: Files, scribbles: Files) -> dict:
    """Masks and scribbles become 1 for the object, 0 for the background and -1 for unknown."""
    arrays = {"names": np.array(GRABCUT_NAMES)}
    for name, file in zip(GRABCUT_NAMES, GRABCUT, strict=True):
        mask = read(photographs[f"segmentation/{name}.bmp"], "L")
        arrays[f"{name}_image"] = read(photographs[f"data/{file}"])
        arrays[f"{name}_mask"] = np.int8(np.select([mask == 255, mask == 0], [1, 0], -1))
        arrays[f"{name}_scribbles"] = np.int8([-1, 1, 0])[read(scribbles[f"{name}-anno.png"], None)]
    return {"grabcut.npz": arrays}
