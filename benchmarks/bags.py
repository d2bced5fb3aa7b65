"""OCR letters from bags of letters.

Each word of fold 1 has only the proportions of its letters, as `Shares`; fold 0 tests. The model is
the linear chain above, and `train` has its defaults but for `regularization=2`.
"""

from collections.abc import Iterator

import numpy as np

import latentsp as lsp
from benchmarks.harness import Context, accuracy, table, timed
from benchmarks.ocr import chains, fit, load_words, model


def run(context: Context) -> Iterator[str]:
    (x, y), (x_test, y_test), rows = load_words(context, {1}), load_words(context, {0}), []
    shares = (np.bincount(word, minlength=26) / len(word) for word in y)
    bags = [lsp.Shares(at_least=own, at_most=own) for own in shares]
    for name, labels in ("bags of letters", bags), ("all labels", y):
        result, seconds = timed(fit, x, labels)
        correct = accuracy(lsp.predict(model, result, chains(x_test)), y_test)
        rows.append([name, f"{correct:.1%}", f"{seconds:.0f}"])
    yield table(["", "test letters", "seconds"], rows)
