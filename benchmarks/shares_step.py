"""The cost of a training step with `Shares`.

The first 64 training images of the MSRC benchmark, with plain features and tags. Each model first
takes 30 Adam steps on all of them, and the time is that of 10 more, the best of two rounds in turn.
"""

from collections.abc import Iterator

import numpy as np
import optax

import latentsp as lsp
from benchmarks import msrc
from benchmarks.harness import Context, table, timed

OPTIONS = {"optimizer": optax.adam(0.02), "regularization": 10.0}


def compare(task: msrc.Task, has_edges: bool) -> list[str]:
    start, runs = task.zeros() | ({"edges": np.full(2, 0.5)} if has_edges else {}), []
    for name in "tags as sets", "tags as shares":
        data = task.dataset(task.train[:64], has_edges, name)
        runs.append((lsp.train(msrc.model, start, data, max_steps=30, **OPTIONS), data))

    def step(fit: lsp.Fit, data: lsp.Dataset) -> float:
        more = {"state": fit.state, "max_steps": 10, **OPTIONS}
        return timed(lsp.train, msrc.model, fit.params, data, **more)[1] / 11

    sets, shares = np.min([[step(*run) for run in runs] for _ in range(2)], 0)
    return [f"{1e3 * sets:.0f}", f"{1e3 * shares:.0f}", f"{shares / sets:.2f}×"]


def run(context: Context) -> Iterator[str]:
    images, train, _ = msrc.load(context)
    images, ids = [images[i] for i in train[:64]], np.arange(64)
    task = msrc.Task(images, list(map(msrc.plain_features, images)), ids, ids)
    rows = ([name, *compare(task, bool(i))] for i, name in enumerate(["no edges", "with edges"]))
    yield table(["", "sets of labels (ms)", "`Shares` (ms)", "ratio"], rows)
