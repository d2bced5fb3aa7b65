"""The training runs whose halves are stored in fixtures/version1_runs.lsp.

Commit d1be472 wrote that file and the others of version 1, by running this one. The runs cover each
layout that its messages could have, and take so few sweeps that the objective depends on them.
"""

import pickle
import warnings
from pathlib import Path

import joblib
import numpy as np
import optax
from helpers import grid_data, noisy_examples, segmenter, zeros

import latentsp as lsp

FIXTURES = Path(__file__).parent / "fixtures"
FEW_SWEEPS = {"sweeps_per_step": 1, "solver": lsp.Solver(2, 1e-6), "counting": "uniform"}
STEPS = 4


def with_squares(params, x):
    pair = params["pair"]
    return segmenter(params, x) | {"squares": pair[:, None, None, :] * np.ones((3, 3, 3, 3))}


def with_triples_and_a_count(params, x):
    pair = params["pair"]
    return {
        "unary": x @ params["emit"],
        "edges": pair,
        "triples": pair[:, None, :] + pair[None],
        "all": lsp.Cardinality(pair[0]),
    }


def _examples(graphs):
    return lsp.dataset(graphs, *noisy_examples([graph.num_variables for graph in graphs]))


def _regions():
    regions = {**lsp.grid((2, 3), 3).scopes, "squares": lsp.grid_squares((2, 3))}
    return _examples([lsp.region_graph([3] * 6, regions)] * 2)


def _higher_order():
    groups = {
        "edges": [(i, (i + 1) % 14) for i in range(14)] + [(1, 0)],
        "triples": [(0, 5, 9), (9, 3, 12)],
        "all": [range(14)],
    }
    return _examples([lsp.factor_graph([3] * 14, groups)] * 2)


RUNS = {
    "lbfgs": (segmenter, grid_data, {}),
    "adam": (segmenter, grid_data, {"optimizer": optax.adam(0.1)}),
    "large": (segmenter, lambda: _examples([lsp.grid((23, 24), 3)]), {}),
    "ragged": (
        segmenter,
        lambda: _examples([lsp.grid(s, 3) for s in ((3, 4), (2, 2), (4, 2))]),
        {},
    ),
    "regions": (with_squares, _regions, {}),
    "higher_order": (with_triples_and_a_count, _higher_order, {}),
}


def train(name, params, state=None, steps=STEPS):
    model, data, options = RUNS[name]
    return lsp.train(model, params, data(), state=state, max_steps=steps, **FEW_SWEEPS, **options)


def small_model():
    rng = np.random.default_rng(0)
    potentials = {"unary": rng.normal(size=(9, 3)), "vertical": rng.normal(size=(3, 3))}
    return lsp.grid((3, 3), 3), potentials | {"horizontal": lsp.Potts(2.0)}


def write():
    from test_estimators import ChainCRF, GraphCRF, GridCRF, HiddenCRF, MultiLabelCRF, problem

    runs = {}
    for name in RUNS:
        half = train(name, zeros())
        rest = train(name, half.params, half.state)
        runs[name] = {"half": half, "objective": rest.objective, "params": rest.params}
    lsp.save(FIXTURES / "version1_runs.lsp", runs)

    fitted = {}
    for kind in ChainCRF, GraphCRF, GridCRF, HiddenCRF, MultiLabelCRF:
        X, y = problem(kind)
        estimator = kind(regularization=0.5).fit(X, y)
        answers = np.array(estimator.predict(X)), np.array(estimator.predict_proba(X))
        fitted[kind.__name__] = estimator, *answers
    lsp.save(FIXTURES / "version1_estimators.lsp", fitted)
    joblib.dump(fitted, FIXTURES / "version1_estimators.joblib")

    graph, potentials = small_model()
    result = lsp.infer(graph, potentials)
    lsp.save(FIXTURES / "version1_inference.lsp", (graph, result))
    others = lsp.decode(graph, potentials), lsp.exact(graph, potentials), lsp.Solver(7)
    values = graph, potentials, result, *others, lsp.Status.STALLED, runs["adam"]["half"]
    (FIXTURES / "version1_values.pickle").write_bytes(pickle.dumps((*values, grid_data())))


if __name__ == "__main__":
    warnings.simplefilter("ignore", lsp.StatusWarning)
    write()
