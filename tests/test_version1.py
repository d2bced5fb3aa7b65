"""What d1be472 stored still opens, predicts the same, and resumes with its messages."""

import pickle
import subprocess
import sys
from dataclasses import replace

import jax
import joblib
import numpy as np
import pytest
import stored_runs
from helpers import chain_data, grid_data, segmenter, tagger
from oracles import approx, assert_trees_close
from stored_runs import FIXTURES, RUNS, small_model
from test_estimators import problem

import latentsp as lsp
from latentsp.io.version1 import runs
from latentsp.learning.optimizers import lbfgs, preconditioner

pytestmark = pytest.mark.filterwarnings("ignore:train. did not converge")


@pytest.mark.parametrize("name", RUNS)
def test_a_half_finished_run_resumes_with_its_messages(name):
    stored = lsp.load(FIXTURES / "version1_runs.lsp")[name]
    half = stored["half"]
    rest = stored_runs.train(name, half.params, half.state)
    assert rest.objective[0] == approx(stored["objective"][0], rel=2e-5)
    if name == "adam":
        np.testing.assert_allclose(rest.objective, stored["objective"], rtol=2e-5)
        assert_trees_close(rest.params, stored["params"], 2e-3)
    else:  # the default optimizer steps in other units, and its curvature pairs keep it on pace
        moves, changes, weights, *counters = half.state.optimizer
        no_pairs = replace(half.state, optimizer=(moves, changes, 0 * weights, *counters))
        assert rest.objective[-1] == approx(stored["objective"][-1], rel=1e-3)
        assert rest.objective[1] < stored_runs.train(name, half.params, no_pairs).objective[1]

    forgotten = replace(half.state, messages=tuple(0 * x for x in half.state.messages))
    cold = stored_runs.train(name, half.params, forgotten)
    assert abs(cold.objective[0] - rest.objective[0]) > 10 * abs(
        rest.objective[0] - stored["objective"][0]
    )


def test_a_history_longer_than_todays_keeps_its_newest_pairs(monkeypatch):
    half = lsp.load(FIXTURES / "version1_runs.lsp")["lbfgs"]["half"]
    monkeypatch.setattr(lbfgs, "LONGEST_HISTORY", 2)
    monkeypatch.setattr(lbfgs, "SHORTEST_HISTORY", 2)
    units = preconditioner.identity_preconditioner(half.params)
    memory, _ = runs._from_first_lbfgs.__wrapped__(
        half.state.optimizer, half.params, units, np.float32(1)
    )
    moves, _, _, added, *_ = half.state.optimizer
    np.testing.assert_allclose(
        memory.pairs.moves * memory.units[None], moves[added - 2 : added], rtol=1e-5
    )


def test_messages_are_saved_by_factor(tmp_path):
    half = lsp.load(FIXTURES / "version1_runs.lsp")["lbfgs"]["half"]
    lsp.save(tmp_path / "run", stored_runs.train("lbfgs", half.params, half.state).state)
    saved = lsp.load(tmp_path / "run").messages
    assert [x.shape for x in saved.values()] == [(6, 6, 2, 3)] * 4
    assert sum("horizontal" in name for name in saved) == 2


def test_under_jit_old_messages_are_converted_or_refused():
    stored = lsp.load(FIXTURES / "version1_runs.lsp")["adam"]
    half, (model, data, options) = stored["half"], RUNS["adam"]
    trainer, data = lsp.Trainer(model, **stored_runs.FEW_SWEEPS, **options), data()
    *_, info = jax.jit(lambda state: trainer.update(half.params, state, data))(half.state)
    assert info.objective == approx(stored["objective"][1], rel=2e-5)
    with pytest.raises(ValueError, match="once outside jit"):
        jax.jit(trainer.update)(half.params, half.state, data)
    graph, potentials, result, *_ = pickle.loads((FIXTURES / "version1_values.pickle").read_bytes())
    with pytest.raises(ValueError, match="once outside jit"):
        jax.jit(lambda *x: lsp.infer(*x, counting="trw", messages=result.messages))(
            graph, potentials
        )


def test_a_chain_and_a_loopy_run_from_the_first_fixture_go_on():
    stored = lsp.load(FIXTURES / "version1.lsp")
    for fit, model, data in (
        (stored["fit"], tagger, chain_data()),
        (stored["loopy"], segmenter, grid_data()),
    ):
        resumed = lsp.train(model, fit.params, data, state=fit.state)
        assert resumed.objective[0] == approx(fit.objective[-1], abs=1e-4)
        assert resumed.objective[-1] < fit.objective[-1]
    assert stored["estimator"].predict([[{"word": "a"}, {"word": "owl"}]]) == [["DET", "NOUN"]]


@pytest.mark.parametrize(("load", "suffix"), [(lsp.load, "lsp"), (joblib.load, "joblib")])
def test_each_estimator_predicts_the_same(load, suffix):
    fitted = load(FIXTURES / f"version1_estimators.{suffix}")
    assert len(fitted) == 5
    for estimator, labels, probabilities in fitted.values():
        X, _ = problem(type(estimator))
        np.testing.assert_array_equal(estimator.predict(X), labels)
        np.testing.assert_allclose(estimator.predict_proba(X), probabilities, atol=2e-4)


def assert_warm(graph, potentials, stored):
    with pytest.warns(lsp.StatusWarning):
        result = lsp.infer(
            graph, potentials, counting="trw", messages=stored.messages, solver=lsp.Solver(1, 0.0)
        )
    assert_trees_close(result.marginals, {"unary": stored.marginals["unary"]}, 2e-4)


def test_a_saved_graph_and_result_warm_start_inference(tmp_path):
    graph, potentials = small_model()
    like = graph, lsp.infer(graph, potentials, counting="trw")
    stored_graph, stored = lsp.load(FIXTURES / "version1_inference.lsp", like=like)
    assert_warm(stored_graph, potentials, stored)

    first, second = (
        lsp.factor_graph([2] * 4, {"e": [(0, 1), (1, 2), (2, 0), (i, 3)]}) for i in (0, 2)
    )
    lsp.save(tmp_path / "graph", first)
    model = {"unary": np.arange(8.0).reshape(4, 2) ** 2 / 20, "e": np.eye(2)}
    loaded = lsp.load(tmp_path / "graph", like=second)
    assert lsp.infer(loaded, model).log_partition == lsp.infer(first, model).log_partition


def test_pickled_values_open_even_before_the_package_is_imported():
    path = FIXTURES / "version1_values.pickle"
    graph, potentials, result, best, exact, solver, status, fit, data = pickle.loads(
        path.read_bytes()
    )
    assert_warm(graph, potentials, result)
    assert lsp.decode(graph, potentials).score == approx(best.score) == approx(exact.score)
    assert solver.max_sweeps == 7 and status is lsp.Status.STALLED and fit.state.step == 4
    np.testing.assert_array_equal(
        *(lsp.predict(segmenter, fit.params, x) for x in (data, grid_data()))
    )
    first = b"clatentsp.inference.structured\nPotts\n."
    subprocess.run([sys.executable, "-c", f"import pickle; pickle.loads({first})"], check=True)
