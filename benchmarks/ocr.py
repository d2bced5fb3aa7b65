"""OCR letters with a linear chain.

Nine folds train and fold 1 tests; 128 pixels and a bias; `regularization=2`. Times run from the
pixel arrays to the trained model.
"""

from collections.abc import Iterator

import numpy as np

import latentsp as lsp
from benchmarks.crfsuite import Crfsuite
from benchmarks.harness import Context, accuracy, hide, table, timed

Words = tuple[list[np.ndarray], list[np.ndarray]]  # pixels and labels


def load_words(context: Context, folds: set[int]) -> Words:
    letters = context.load("ocr_letters/letters.npz")
    pixels = letters["pixels"].reshape(-1, 128).astype(np.float32)
    pixels = np.pad(pixels, ((0, 0), (0, 1)), constant_values=1)
    words = (
        np.split(rows, letters["offsets"][1:-1]) for rows in (pixels, letters["labels"].astype(int))
    )
    x, y = (
        [word for word, fold in zip(part, letters["folds"], strict=True) if fold in folds]
        for part in words
    )
    return x, y


def model(params: dict, x: np.ndarray) -> dict:
    return {"unary": x @ params["emit"], "edges": params["transition"]}


def chains(x: list[np.ndarray], y: list[np.ndarray] | None = None) -> object:
    return lsp.dataset([lsp.chain(len(word), 26) for word in x], x, y, pad_inputs=True)


def fit(x: list[np.ndarray], y: list[np.ndarray]) -> object:
    start = {"emit": np.zeros((129, 26)), "transition": np.zeros((26, 26))}
    return lsp.train(model, start, chains(x, y), regularization=2.0)


def run(context: Context) -> Iterator[str]:
    (x, y), (x_test, y_test) = load_words(context, set(range(10)) - {1}), load_words(context, {1})
    rows = []
    for name, labels in ("latentsp", y), ("latentsp, 90% of labels hidden", hide(y, 0.9)):
        result, seconds = timed(fit, x, labels)
        correct = accuracy(lsp.predict(model, result.params, chains(x_test), joint=True), y_test)
        likeliest = accuracy(lsp.predict(model, result.params, chains(x_test)), y_test)
        scores = f"{result.objective[-1]:.2f}", f"{correct:.1%}", f"{likeliest:.1%}"
        rows.append([name, *scores, f"{seconds:.1f}"])

    def named(words: list[np.ndarray]) -> list:
        return [
            [list(map(str, np.flatnonzero(letter).tolist())) for letter in word] for word in words
        ]

    peer, seconds = timed(lambda: Crfsuite(named(x), y, all_states=True))
    correct = accuracy([np.array(word, int) for word in peer.predict(named(x_test))], y_test)
    rows.insert(1, ["CRFsuite", f"{peer.objective:.2f}", f"{correct:.1%}", "", f"{seconds:.1f}"])
    yield table(
        ["", "objective", "test letters, best labelling", "likeliest letters", "seconds"], rows
    )
