"""CoNLL-2000 chunking with sparse features.

Both taggers get the same dicts, with 335,674 features: words and tags in a window of five, their
pairs, and tag triples. `regularization=2` is CRFsuite's `c2=1`, and `l1` its `c1`. Otherwise both
have their defaults: weights for the features and tags that occur together, and a stop when ten
steps gain less than 1e-5. With tags unknown, CRFsuite trains on the unbroken tagged runs. Times and
the process's peak memory include the handling of the dicts.
"""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

from benchmarks.crfsuite import Crfsuite
from benchmarks.harness import Context, in_new_process, peak_memory, table, timed
from latentsp.estimators import ChainCRF

SINGLES = [(i,) for i in range(-2, 3)]
WINDOWS = {
    0: [*SINGLES, (-1, 0), (0, 1)],
    1: [*SINGLES, *((i, i + 1) for i in range(-2, 2)), *((i, i + 1, i + 2) for i in range(-2, 1))],
}
TEMPLATES = {
    f"{'wt'[column]}{offsets}": (column, offsets)
    for column, windows in WINDOWS.items()
    for offsets in windows
}


def read_tokens(path: Path) -> list[list[list[str]]]:
    """Each sentence's words, with their parts of speech and their chunk tags."""
    blocks = path.read_text().strip().split("\n\n")
    return [[line.split() for line in block.splitlines()] for block in blocks]


def read(path: Path) -> tuple[list[list[dict]], list[list[str]]]:
    sentences = read_tokens(path)

    def features(tokens: list[list[str]], i: int) -> dict:
        return {
            name: "|".join(tokens[i + o][column] for o in offsets)
            for name, (column, offsets) in TEMPLATES.items()
            if i + offsets[0] >= 0 and i + offsets[-1] < len(tokens)
        } | {"first": "yes" if i == 0 else "no"}

    tags = [[token[2] for token in s] for s in sentences]
    return [[features(s, i) for i in range(len(s))] for s in sentences], tags


def chunks(sentences: list[list[str]]) -> set[tuple]:
    found = set()
    for number, tags in enumerate(sentences):
        start, kind = 0, ""
        for i, tag in enumerate([*tags, "O"]):
            if not (tag.startswith("I-") and tag[2:] == kind):
                found |= {(number, start, i, kind)} if kind else set()
                start, kind = i, tag[2:]
    return found


def f1(predicted: list[list[str]], truth: list[list[str]]) -> float:
    guesses, answers = chunks(predicted), chunks(truth)
    return 200 * len(guesses & answers) / (len(guesses) + len(answers))


def measure(folder: Path, is_peer: bool, unknown: float, l1: float) -> list[str]:
    (x, y), (x_test, y_test) = read(folder / "train.txt"), read(folder / "test.txt")
    rng = np.random.default_rng(0)
    y = [[None if rng.random() < unknown else tag for tag in tags] for tags in y]
    if is_peer:
        pairs = (zip(*sentence, strict=True) for sentence in zip(x, y, strict=True))
        runs = [
            list(run)
            for own in pairs
            for known, run in groupby(own, lambda p: p[1] is not None)
            if known
        ]
        x, y = ([[pair[side] for pair in run] for run in runs] for side in (0, 1))
        tagger, seconds = timed(Crfsuite, x, y, False, l1)
        weights = tagger.num_weights
    else:
        tagger, seconds = timed(ChainCRF(regularization=2.0, l1=l1).fit, x, y)
        weights = sum(map(np.count_nonzero, tagger.params_.values()))
    predicted, cold = timed(tagger.predict, x_test)
    singly = timed(lambda: all(tagger.predict([sentence]) for sentence in x_test))[1]
    name = "CRFsuite" if is_peer else "latentsp"
    return [
        name,
        f"{unknown:.0%}",
        f"{l1:g}",
        f"{f1(predicted, y_test):.2f}",
        f"{weights:,}",
        f"{seconds:.0f}",
        f"{peak_memory() / 1e9:.2f}",
        f"{cold:.2f}",
        f"{1e3 * singly / len(x_test):.2f}",
    ]


def run(context: Context) -> Iterator[str]:
    rows = [
        in_new_process(measure, context.data / "conll2000", peer, share, l1)
        for share, l1 in ((0, 0.0), (0.7, 0.0), (0, 1.0))
        for peer in (False, True)
    ]
    header = "", "tags unknown", "`l1`", "chunk F1", "weights not 0", "training (s)", "memory (GB)"
    yield table([*header, "the test set, first call (s)", "one sentence (ms)"], rows)
