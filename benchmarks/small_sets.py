"""Digits and Cora with the estimators.

Digits: odd against even on scikit-learn's 8×8 digits, split in half at random, with `HiddenCRF` and
C = 0.1. Cora: `GraphCRF(symmetric=True)` on the whole graph with 140 labels and the rest hidden,
with C chosen on the 500 validation nodes. Published Cora figures are from the usual comparison
table, and were not rerun.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from benchmarks.harness import Context, table
from latentsp.estimators import GraphCRF, HiddenCRF

PUBLISHED = {
    "features only (MLP)": 55.1,
    "label propagation": 68.0,
    "ICA": 75.1,
    "Planetoid": 75.7,
    "GCN": 81.5,
}


def run(context: Context) -> Iterator[str]:
    pixels, digits = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(pixels / 16, digits % 2, test_size=0.5, random_state=0)
    scores = {
        n: HiddenCRF(states_per_label=n, regularization=0.1).fit(x, y).score(x_test, y_test)
        for n in (1, 5)
    }
    yield table(
        ["digits: hidden states for each class", "test accuracy"],
        [[n, f"{s:.1%}"] for n, s in scores.items()],
    )

    cora = context.load("citation/cora.npz")
    X = [(sparse.csr_array(cora["features"]), cora["edges"])]
    train = [np.where(np.isin(np.arange(2708), cora["train"]), cora["labels"], None)]
    fits = [GraphCRF(symmetric=True, regularization=c).fit(X, train) for c in (0.1, 1.0, 10.0)]
    guesses = [np.array(fit.predict(X, known=train)[0]) == cora["labels"] for fit in fits]
    best = max(range(len(fits)), key=lambda i: guesses[i][cora["val"]].mean())
    ours = [
        f"latentsp, C = {fits[best].regularization:g}",
        f"{guesses[best][cora['test']].mean():.1%}",
    ]
    yield table(
        ["Cora", "test accuracy"],
        [ours, *([f"{k} (published)", f"{v}%"] for k, v in PUBLISHED.items())],
    )
