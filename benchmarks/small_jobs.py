"""A parameter search on 500 sentences.

Four strengths of L2 are fitted on each of three folds of CoNLL-2000's first 500 sentences, with the
features above. Each row is from a new process, with compilation and the handling of the dicts
included. On data this small our default weights every pair of a feature and a tag, and CRFsuite's
only those that occur together. The row below each gives it the other's model.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.model_selection import KFold

from benchmarks.conll import f1, read
from benchmarks.crfsuite import Crfsuite
from benchmarks.harness import Context, in_new_process, table, timed
from latentsp.estimators import ChainCRF


def ours(x: list, y: list, c2: float, all_pairs: bool | None = None) -> ChainCRF:
    return ChainCRF(regularization=2 * c2, all_pairs=all_pairs).fit(x, y)


def measure(folder: Path, fit: Callable) -> list[str]:
    (x, y), scores, seconds = read(folder / "train.txt"), [], []
    for c2 in 0.01, 0.1, 1, 10:
        for folds in KFold(3).split(range(500)):
            known, held_out = ([[own[i] for i in ids] for own in (x, y)] for ids in folds)
            tagger, own = timed(fit, *known, c2=c2)
            scores.append(f1(tagger.predict(held_out[0]), held_out[1]))
            seconds.append(own)
    best = np.reshape(scores, (4, 3)).mean(1).max()
    return [*(f"{t:.1f}" for t in (sum(seconds), seconds[0], np.median(seconds))), f"{best:.2f}"]


def run(context: Context) -> Iterator[str]:
    fits = {
        "latentsp": ours,
        "with `all_pairs=False`": partial(ours, all_pairs=False),
        "CRFsuite": partial(Crfsuite, all_states=False),
        "with `feature.possible_states`": partial(Crfsuite, all_states=True),
    }
    folder = context.data / "conll2000"
    rows = [[name, *in_new_process(measure, folder, fit)] for name, fit in fits.items()]
    yield table(["", "twelve fits (s)", "the first", "the median", "best mean F1"], rows)
