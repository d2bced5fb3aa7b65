"""The default optimizer reaches the optimum, or does not say OK."""

import itertools
import warnings

import jax
import numpy as np
import pytest
import stored_runs
from helpers import chain_data, grid_data, noisy_examples, segmenter, tagger, zeros
from oracles import LinearChains, approx
from scipy import optimize

import latentsp as lsp
from latentsp.estimators import ChainCRF

COLUMNS = 12
START = zeros(COLUMNS) | {"bias": np.zeros(3)}


def biased(params, x):
    return {"unary": x @ params["emit"] + params["bias"][None], "edges": params["pair"]}


def chains(seed=0):
    """30 chains of 10, whose first three columns are useful."""
    x, y = map(np.array, noisy_examples([10] * 30, 0, seed))
    return np.dstack([x, np.random.default_rng(seed).normal(size=(30, 10, COLUMNS - 3))]), y


def oracle_for(x, y, strength=1.0):
    return LinearChains(np.dstack([x, np.ones(y.shape)]), y, strength)


def excess(oracle, emit, bias, pair):
    """How far these weights are above SciPy's optimum, in float64, as a share of it."""
    return oracle(np.vstack([emit, bias], dtype=float), np.float64(pair))[0] / oracle.minimum() - 1


def trained(x, y, start=START, **options):
    return lsp.train(biased, start, lsp.dataset(lsp.chain(10, 3), x, y), **options)


def only(column, value):
    return value * (np.arange(COLUMNS) == column)


RAW_FEATURES = {
    "loud noise": lambda x: x * (1 + only(3, 1e4)),
    "years": lambda x: x * (1 + only(0, 9)) + only(0, 2000) + only(3, 1990),
    "seconds since 1970": lambda x: x * (1 + only(0, 3e7)) + only(0, 1.7e9),
    "all large": lambda x: x * 1e4,
}


@pytest.mark.parametrize("name", RAW_FEATURES)
def test_features_as_they_come_reach_the_optimum(name):
    x, y = chains()
    x = RAW_FEATURES[name](x)
    oracle, fit, estimator = oracle_for(x, y), trained(x, y), ChainCRF().fit(x, y)
    assert fit.status == lsp.Status.OK and excess(oracle, **fit.params) < 1e-4
    assert excess(oracle, *(estimator.params_[k] for k in ("unary", "bias", "edges"))) < 1e-4


def test_rescaled_and_shifted_columns_reach_the_optimum_or_say_so():
    statuses = []
    for seed in range(24):
        rng, (x, y) = np.random.default_rng(seed), chains(seed)
        shifts = (rng.random(COLUMNS) < 0.3) * 10 ** rng.uniform(-2, (8, 3)[seed % 2], COLUMNS)
        x, strength = (x + shifts) * 10 ** rng.uniform(-5, 5, COLUMNS), 10 ** rng.uniform(-3, 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit = trained(x, y, regularization=strength)
        statuses.append(int(fit.status))
        if fit.status == lsp.Status.OK:
            assert excess(oracle_for(x, y, strength), **fit.params) < 1e-3
        else:
            assert "centre any feature" in str(caught[0].message)
    assert not any(statuses[1::2]) and any(statuses)  # float32 can hold only the smaller shifts


def test_a_random_start_that_large_features_saturate_is_not_taken_for_an_optimum():
    x, y = chains()
    x = RAW_FEATURES["seconds since 1970"](x)
    with pytest.warns(lsp.StatusWarning, match="stopped short"):
        assert trained(x, y, lsp.perturb(jax.random.key(0), START)).objective[0] > 1e9
    plain, hidden = (ChainCRF(states_per_label=n).fit(x, y).objective_[-1] for n in (1, 2))
    assert hidden < 1.2 * plain


def test_l1_with_l2_gives_a_generic_solvers_optimum_and_its_zeros():
    x, y = chains()
    x = x * (1 + only(0, 9) + only(3, 1e4)) + only(0, 2000)
    oracle, sizes = (
        oracle_for(x, y, 0.5),
        np.append(np.sqrt((x**2).mean((0, 1))), np.ones(4))[:, None],
    )

    def of_both_signs(parts):
        positive, negative = parts.reshape(2, -1, 3) / sizes
        value, *gradients = oracle(*np.split(positive - negative, [COLUMNS + 1]))
        gradient = np.vstack(gradients)
        return value + 3 * (positive + negative).sum(), (
            np.array([3 + gradient, 3 - gradient]) / sizes
        ).ravel()

    options = {"ftol": 1e-15, "gtol": 1e-7, "maxcor": 50}
    best = optimize.minimize(
        of_both_signs, np.zeros(96), jac=True, bounds=[(0, None)] * 96, options=options
    )
    estimator = ChainCRF(regularization=0.5, l1=3.0).fit(x, y)
    weights = np.vstack([estimator.params_[k] for k in ("unary", "bias", "edges")])
    assert estimator.objective_[-1] == approx(best.fun, rel=1e-4)
    assert (weights == 0).sum() > 10
    # Adding a number to a whole row changes only the penalty. For the two huge features that is a
    # millionth of the objective, so SciPy's zeros in their rows vary with the number of threads.
    rows = sizes[:, 0] < 1000
    assert (~rows).sum() == 2
    np.testing.assert_array_equal(weights[rows] == 0, best.x.reshape(2, -1, 3).sum(0)[rows] == 0)


@pytest.mark.parametrize(("cost", "strength"), [(1, 1.0), (1e-3, 1000.0), (300, 0.01)])
def test_temperature_zero_reaches_a_structured_svms_optimum(cost, strength):
    """The quadratic programme has a slack for each chain, and a constraint for each labelling."""
    rows, margins = [], []
    examples = list(zip(*noisy_examples([4] * 8, 0), strict=True))
    for number, (x, y) in enumerate(examples):

        def features(labels, x=x):
            chosen = np.eye(3)[list(labels)]
            return np.append(x.T @ chosen, chosen[:-1].T @ chosen[1:])

        for labels in itertools.product(range(3), repeat=4):
            rows.append(np.append(features(y) - features(labels), np.eye(8)[number]))
            margins.append((y != labels).sum())
    best = optimize.minimize(  # in units of the cost
        lambda v: cost * strength * v[:18] @ v[:18] / 2 + v[18:].sum(),
        np.append(np.zeros(18), np.full(8, 4)),
        constraints=optimize.LinearConstraint(rows, margins),
        method="SLSQP",
        tol=1e-9,
    )
    options = {"temperature": 0.0, "task_loss": cost * (1 - np.eye(3)), "regularization": strength}
    fit = lsp.train(tagger, zeros(), chain_data([4] * 8, 0), **options)
    assert best.success and fit.status == lsp.Status.OK and fit.objective[0] == approx(32 * cost)
    assert fit.objective[-1] == approx(cost * best.fun, rel=5e-4)
    weights = np.append(fit.params["emit"], fit.params["pair"])
    np.testing.assert_allclose(weights / cost, best.x[:18], atol=0.02)


@pytest.mark.parametrize("counting", ["trw", "uniform"])
def test_low_temperatures_do_as_well_as_cooling_by_hand(counting):
    data, options = grid_data(hidden=0.6), {"task_loss": "hamming", "counting": counting}
    by_hand = lsp.train(segmenter, zeros(), data, **options)
    for temperature in 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.0:
        options["temperature"] = temperature
        by_hand = lsp.train(segmenter, by_hand.params, data, state=by_hand.state, **options)
        if temperature in (0.1, 0.01, 0.0):
            fit = lsp.train(segmenter, zeros(), data, **options)
            assert fit.status == lsp.Status.OK
            assert fit.objective[-1] == approx(by_hand.objective[-1], rel=0.005)


@pytest.mark.filterwarnings("ignore::latentsp.StatusWarning")
def test_strongly_coupled_svms_reach_one_optimum_with_either_counting():
    """At temperature 0 with all labels known, the two minimise the same convex objective."""
    stripes = np.tile(np.arange(20) // 4, (6, 10))
    intensity = stripes - 2 + np.random.default_rng(0).uniform(-2, 2, stripes.shape)
    inputs = np.stack([intensity, np.ones_like(intensity)], -1)
    data = lsp.dataset(lsp.grid((10, 20), 5), inputs, stripes)
    options = {"temperature": 0.0, "task_loss": "hamming", "regularization": 0.1}
    trw, uniform = (
        lsp.train(segmenter, zeros(2, 5), data, counting=counting, **options)
        for counting in ("trw", "uniform")
    )
    assert uniform.status == lsp.Status.OK
    assert trw.objective[-1] == approx(uniform.objective[-1], rel=0.01)


@pytest.mark.filterwarnings("ignore:train. did not converge")
def test_a_run_stopped_while_it_cools_reports_the_true_objective_and_resumes_exactly():
    data, options = grid_data(hidden=0.6), {"task_loss": "hamming", "temperature": 0.05}
    options["counting"] = "trw"
    whole = lsp.train(segmenter, zeros(), data, **options)
    for steps in 5, 14, 23:
        half = lsp.train(segmenter, zeros(), data, max_steps=steps, **options)
        rest = lsp.train(segmenter, half.params, data, state=half.state, **options)
        assert half.status == lsp.Status.NOT_CONVERGED and steps + rest.steps == whole.steps
        np.testing.assert_array_equal(rest.params["pair"], whole.params["pair"])
        cold = lsp.train(segmenter, half.params, data, max_steps=0, sweeps_per_step=100, **options)
        assert half.objective[-1] == approx(cold.objective[0], rel=0.01)


@pytest.mark.filterwarnings("ignore:train. did not converge")
@pytest.mark.parametrize("kind", ["loopy", "regions"])
def test_program_2_never_raises_the_objective(kind):
    """Claim 2 of paper A: positive counting numbers and temperature, and d solved each time."""
    model, make, _ = stored_runs.RUNS["lbfgs" if kind == "loopy" else kind]
    options = {"counting": "uniform", "sweeps_per_step": 1, "solver": lsp.Solver(2000, 1e-5)}
    for seed, temperature in enumerate([1.0, 0.3, 0.1]):
        start = lsp.perturb(jax.random.key(seed), zeros(), scale=0.3)
        fit = lsp.train(
            model,
            start,
            make(),
            temperature=temperature,
            task_loss="hamming",
            max_steps=40,
            **options,
        )
        assert np.diff(fit.objective).max() <= 1e-4 and fit.objective[-1] < 0.9 * fit.objective[0]


def test_validation_does_not_end_a_run_that_is_still_warm():
    options = {"task_loss": "hamming", "temperature": 0.05, "patience": 1, "check_every": 1}
    fit = lsp.train(
        tagger, zeros(), chain_data([4] * 8, 0), validation=chain_data([4] * 8, 0, 1), **options
    )
    assert (np.diff(fit.validation[:10]) > 0).any() and fit.steps > 20


def test_messages_that_never_converge_are_not_ok():
    options = {"task_loss": "hamming", "solver": lsp.Solver(5, 1e-12), "tolerance": 1e-9}
    with pytest.warns(lsp.StatusWarning, match="stopped short"):
        fit = lsp.train(segmenter, zeros(), grid_data(hidden=0.6), counting="trw", **options)
    assert fit.status == lsp.Status.STALLED and fit.steps < 300
