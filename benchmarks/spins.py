"""Finding couplings by the pseudo-likelihood.

40 binary variables have 30 couplings of ±1 between random pairs, and the model that learns has all
780 pairs. A coupling is the score that a pair gains by agreeing. The 4,000 samples come from
`sample`, which is exact on the true graph. scikit-learn regresses each variable on all the others,
with the same penalty, and the two estimates of each coupling are averaged.
"""

import itertools
from collections.abc import Iterator

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression

import latentsp as lsp
from benchmarks.harness import Context, table, timed

SPINS, COUPLINGS, SAMPLES = 40, 30, 4000
PAIRS = np.array(list(itertools.combinations(range(SPINS), 2)))


def model(params: dict, _: None) -> dict:
    return {"unary": params["unary"], "edges": params["couplings"][:, None, None] * np.eye(2)}


def by_regression(samples: np.ndarray) -> np.ndarray:
    weights = np.zeros((SPINS, SPINS))
    for spin, is_other in enumerate(~np.eye(SPINS, dtype=bool)):
        fitted = LogisticRegression(C=2).fit(2 * samples[:, is_other] - 1, samples[:, spin])
        weights[spin, is_other] = fitted.coef_[0]
    return (weights + weights.T)[*PAIRS.T] / 2


def run(context: Context) -> Iterator[str]:
    rng, truth = np.random.default_rng(0), np.zeros(len(PAIRS))
    truth[rng.choice(len(PAIRS), COUPLINGS, replace=False)] = rng.choice([-1, 1], COUPLINGS)
    start = {"unary": np.zeros((SPINS, 2)), "couplings": np.zeros(len(PAIRS))}
    true_graph = lsp.factor_graph([2] * SPINS, {"edges": PAIRS[truth != 0]})
    potentials = model(start | {"couplings": truth[truth != 0]}, None)
    keys = jax.random.split(jax.random.key(0), SAMPLES)
    samples = np.asarray(jax.vmap(lambda key: lsp.sample(key, true_graph, potentials).labels)(keys))
    data = lsp.dataset(lsp.factor_graph([2] * SPINS, {"edges": PAIRS}), labels=samples)

    def trained(**options: float) -> np.ndarray:
        fit = lsp.train(model, start, data, criterion="pseudolikelihood", **options)
        return np.asarray(fit.params["couplings"])

    results = {
        "pseudo-likelihood": timed(trained),
        **{f"with `l1={l1}`": timed(trained, l1=l1) for l1 in (60, 150)},
        "logistic regressions": timed(by_regression, samples),
    }
    yield table(
        ["", "largest error, true couplings", "the other pairs", "pairs not 0", "seconds"],
        (
            [
                name,
                *(f"{abs(found - truth)[own].max():.2f}" for own in (truth != 0, truth == 0)),
                np.count_nonzero(found),
                f"{seconds:.1f}",
            ]
            for name, (found, seconds) in results.items()
        ),
    )
