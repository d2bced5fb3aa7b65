"""A volume with a hundredth of its labels.

64×64×64 voxels in four smooth random regions, seen through one-hot features with noise of standard
deviation 1. `GridCRF(pairwise="potts")` trains on one volume with 1% of its labels, in a new
process, and is tested on another. The baseline is the best state of each voxel alone.
"""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from benchmarks.harness import Context, in_new_process, peak_memory, table, timed
from latentsp.estimators import GridCRF


def volume(seed: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    truth = ndimage.gaussian_filter(rng.normal(size=(size, size, size, 4)), (6, 6, 6, 0)).argmax(3)
    return np.eye(4)[truth] + rng.normal(size=(*truth.shape, 4)), truth


def measure(size: int) -> list[str]:
    (x, truth), (x_test, y_test) = volume(0, size), volume(1, size)
    labels = np.where(np.random.default_rng(2).random(truth.shape) < 0.01, truth, None)
    crf, seconds = timed(GridCRF(pairwise="potts", tolerance=1e-2, max_steps=30).fit, [x], [labels])
    correct = (np.mean(guess == y_test) for guess in (x_test.argmax(3), crf.predict([x_test])[0]))
    return [
        *(f"{share:.1%}" for share in correct),
        f"{crf.n_iter_}",
        f"{seconds:.0f}",
        f"{peak_memory() / 1e9:.2f}",
    ]


def run(context: Context) -> Iterator[str]:
    header = "each voxel alone", "test voxels", "steps", "training (s)", "memory (GB)"
    yield table(header, [in_new_process(measure, 64)])
