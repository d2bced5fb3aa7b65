"""Train PyStruct on graphs with edge features. Runs on Python 3.6: see docs/benchmarks.md.

Usage: run_pystruct.py DATA.npz RESULT.npz
"""

import sys
import time
import warnings

import numpy as np
from pystruct.learners import OneSlackSSVM
from pystruct.models import EdgeFeatureGraphCRF


def examples(arrays, split):
    count = sum(key.startswith(split) and key.endswith("labels") for key in arrays)
    parts = ("nodes", float), ("edges", int), ("edge_features", float)
    x = [
        tuple(arrays[f"{split}_{i}_{part}"].astype(kind) for part, kind in parts)
        for i in range(count)
    ]
    return x, [arrays[f"{split}_{i}_labels"] for i in range(count)]


def main(source, target):
    warnings.filterwarnings("ignore", "Creating an ndarray from ragged")
    arrays = dict(np.load(source))
    learner = OneSlackSSVM(
        EdgeFeatureGraphCRF(inference_method="ad3"), inference_cache=50, C=0.1, tol=0.1
    )
    training = examples(arrays, "train")
    start = time.perf_counter()
    learner.fit(*training)
    seconds = time.perf_counter() - start
    x, y = examples(arrays, "test")
    np.savez(
        target, seconds=seconds, accuracy=np.mean(np.hstack(learner.predict(x)) == np.hstack(y))
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
