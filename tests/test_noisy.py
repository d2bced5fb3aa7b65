"""Training on minibatches, on streams and under dropout: what it learns, and when it says OK."""

import itertools

import jax
import numpy as np
import optax
import pytest
from helpers import cpu_mesh, noisy_examples, zeros
from oracles import LinearChains, approx, assert_trees_close

import latentsp as lsp

GRAPH, START, COLUMN = lsp.chain(5, 3), zeros(4) | {"bias": np.zeros(3)}, np.eye(4)
X, Y = map(np.array, noisy_examples([5] * 240, hidden=0))
X = np.dstack([X, np.random.default_rng(0).normal(size=Y.shape)])
DATA, SGD = lsp.dataset(GRAPH, X, Y), optax.sgd(1e-3)


def biased(params, x):
    return {"unary": x @ params["emit"] + params["bias"][None], "edges": params["pair"]}


def excess(params, x=X, strength=1.0):
    """How far these weights are above SciPy's optimum, in float64, as a share of it."""
    oracle = LinearChains(np.dstack([x, np.ones(Y.shape)]), Y, strength)
    weights = np.vstack([params["emit"], params["bias"]], dtype=float), np.float64(params["pair"])
    return oracle(*weights)[0] / oracle.minimum() - 1


def minibatches(x=X):
    return [
        lsp.dataset(GRAPH, x[i : i + 24], Y[i : i + 24], np.full(24, 10.0))
        for i in range(0, 240, 24)
    ]


RAW_FEATURES = {
    "ordinary": (X, 1.0),
    "offset": (X + 2000 * COLUMN[0], 1.0),
    "years": (X * (1 + 9 * COLUMN[0]) + 2000 * COLUMN[0] + 1990 * COLUMN[3], 1e-3),
    "seconds since 1970": (X * (1 + 3e7 * COLUMN[0]) + 1.7e9 * COLUMN[0], 1.0),
    "all large": (X * 1e4, 1.0),
    "all small": (X * 1e-4, 1e-9),
}


@pytest.mark.parametrize("name", RAW_FEATURES)
def test_minibatches_reach_the_optimum_with_features_as_they_come(name):
    x, strength = RAW_FEATURES[name]
    fit = lsp.train(biased, START, lsp.dataset(GRAPH, x, Y), batch_size=24, regularization=strength)
    assert fit.status == lsp.Status.OK and excess(fit.params, x, strength) < 0.01
    assert fit.objective.shape == (fit.steps + 1,)


def test_an_endless_stream_of_raw_features_stops_at_the_optimum():
    x = RAW_FEATURES["offset"][0]
    fit = lsp.train(biased, START, itertools.cycle(minibatches(x)))
    assert fit.status == lsp.Status.OK and fit.steps < 5000 and excess(fit.params, x) < 0.01


def test_a_network_that_starts_with_no_jacobian_takes_ordinary_steps():
    def network(params, x):
        return {"unary": jax.nn.tanh(x @ params["first"]) @ params["second"]}

    start = {"first": np.random.default_rng(0).normal(size=(4, 8)), "second": np.zeros((8, 3))}
    fit = lsp.train(network, start, DATA, batch_size=24, regularization=1e-8, max_steps=5)
    assert 0 < abs(fit.params["first"] - start["first"].astype(np.float32)).max() < 0.2


def test_a_run_is_not_ok_for_having_taken_its_steps():
    short = lsp.train(biased, START, DATA, batch_size=24, max_steps=150)
    assert short.steps == 150 and short.status == lsp.Status.NOT_CONVERGED
    long = lsp.train(biased, START, DATA, batch_size=24, max_steps=4000)
    assert long.steps == 4000 and long.status == lsp.Status.OK and excess(long.params) < 0.01
    other = lsp.dataset(GRAPH, -X, Y)
    moved = lsp.train(biased, long.params, other, batch_size=24, max_steps=20, state=long.state)
    assert moved.status == lsp.Status.NOT_CONVERGED


@pytest.mark.parametrize(("rate", "is_ok"), [(1e-7, False), (0.01, True), (1.0, False)])
def test_a_flat_objective_is_ok_only_near_the_optimum(rate, is_ok, standard_promotion):
    """Too low a rate leaves a large gradient, and too high a one leaves the weights jittering."""
    fit = lsp.train(biased, START, DATA, batch_size=24, optimizer=optax.adam(rate))
    assert fit.status == (lsp.Status.OK if is_ok else lsp.Status.NOT_CONVERGED)
    assert (excess(fit.params) < 0.02) == is_ok


def test_minibatches_give_the_same_run_under_jit_and_on_four_devices():
    x, options = RAW_FEATURES["offset"][0], {"batch_size": 24, "max_steps": 2000}
    data, mesh = lsp.dataset(GRAPH, x, Y), cpu_mesh(4)
    traced = jax.jit(lambda start: lsp.train(biased, start, data, **options))(START)
    spread = lsp.train(biased, START, data, mesh=mesh, **options)
    np.testing.assert_allclose(traced.objective[:20], spread.objective[:20], rtol=0.01)
    for fit in traced, spread:
        assert fit.status == lsp.Status.OK and excess(fit.params, x) < 0.01


def test_a_parameter_called_key_earns_no_ok():
    def model(params, x, key):
        return biased(params, x)

    assert lsp.train(model, START, DATA, max_steps=20).status == lsp.Status.NOT_CONVERGED
    fit = lsp.train(model, START, DATA)
    assert fit.status == lsp.Status.OK and excess(fit.params) < 0.01


def test_the_default_length_follows_the_data_and_nothing_is_ok_within_an_epoch():
    data = lsp.dataset(GRAPH, np.tile(X, (5, 1, 1)), np.tile(Y, (5, 1)))
    best = lsp.train(biased, START, data, batch_size=2, regularization=5.0)
    assert best.status == lsp.Status.OK and best.steps >= 3 * 600 and excess(best.params) < 0.01
    options = {"batch_size": 2, "regularization": 5.0, "max_steps": 500}
    for validation in None, DATA:
        fit = lsp.train(biased, best.params, data, validation=validation, **options)
        assert fit.steps == 500 and fit.status == lsp.Status.NOT_CONVERGED


@pytest.mark.parametrize("count", [1, 3])
def test_every_minibatch_of_a_stream_is_learned_from(count):
    parts, expected = minibatches()[:count], START
    for part in parts:
        expected = lsp.train(biased, expected, part, optimizer=SGD, max_steps=1).params
    for stream in iter(parts), (part for part in parts):
        fit = lsp.train(biased, START, stream, optimizer=SGD)
        assert fit.steps == count and fit.status == lsp.Status.NOT_CONVERGED and fit.is_exact
        assert_trees_close(fit.params, expected, 1e-6)


def test_a_stream_longer_than_500_minibatches_is_read_to_its_end():
    stream = (part for part in minibatches() * 60)
    assert lsp.train(biased, START, stream, optimizer=SGD).steps == 600


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_resumed_run_equals_an_unbroken_one_and_skips_no_minibatch(is_stream, tmp_path):
    def source():
        return itertools.cycle(minibatches()) if is_stream else DATA

    options, data = {} if is_stream else {"batch_size": 24}, source()
    whole = lsp.train(biased, START, source(), max_steps=450, **options)
    lsp.save(tmp_path / "run", lsp.train(biased, START, data, max_steps=133, **options))
    half = lsp.load(tmp_path / "run")
    rest = lsp.train(biased, half.params, data, max_steps=317, state=half.state, **options)
    jax.tree.map(
        np.testing.assert_array_equal, (rest.params, rest.state), (whole.params, whole.state)
    )
    assert rest.objective[-1] == approx(whole.objective[-1])
