"""Small jobs: a parameter search, and tagging.

The features are those of the CoNLL-2000 benchmark. The search fits four strengths of L2 on each of
three folds of the first 500 sentences. The taggers are then trained on all the sentences, and one
sentence's time is the mean over 500 of the test set, one call each. Each row is from a new process,
with compilation and the handling of the dicts included. On data this small our default weights
every pair of a feature and a tag, and CRFsuite's only those that occur.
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
    (x, y), (x_test, _) = read(folder / "train.txt"), read(folder / "test.txt")
    scores, seconds = [], 0.0
    for c2 in 0.01, 0.1, 1, 10:
        for folds in KFold(3).split(range(500)):
            known, held_out = ([[own[i] for i in ids] for own in (x, y)] for ids in folds)
            tagger, own = timed(fit, *known, c2=c2)
            scores.append(f1(tagger.predict(held_out[0]), held_out[1]))
            seconds += own
    tagger = fit(x, y, c2=1)
    whole = timed(tagger.predict, x_test)[1]
    each = timed(lambda: all(tagger.predict([sentence]) for sentence in x_test[:500]))[1] / 500
    best = np.reshape(scores, (4, 3)).mean(1).max()
    return [f"{seconds:.1f}", f"{best:.2f}", f"{whole:.2f}", f"{1e3 * each:.2f}"]


def run(context: Context) -> Iterator[str]:
    fits = {
        "latentsp": ours,
        "with `all_pairs=False`": partial(ours, all_pairs=False),
        "CRFsuite": partial(Crfsuite, all_states=False),
    }
    yield table(
        [
            "",
            "twelve fits (s)",
            "best mean F1",
            "the test set, first call (s)",
            "one sentence (ms)",
        ],
        (
            [name, *in_new_process(measure, context.data / "conll2000", fit)]
            for name, fit in fits.items()
        ),
    )
