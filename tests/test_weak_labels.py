"""Soft labels, bounds on a whole data set's shares, and tags that train the edges second."""

import jax
import numpy as np
import optax
import oracles
import pytest
from helpers import cpu_mesh, graph_of, noisy_examples, segmenter, tagger, zeros
from oracles import approx, assert_trees_close
from scipy import optimize

import latentsp as lsp


def with_scores(model, scores):
    return model.potentials | {"unary": model.potentials["unary"] + scores}


def test_a_likelihood_is_added_to_the_clamped_problem():
    graph = graph_of(oracles.loopy())

    @jax.jit
    def solve(potentials, scores, t):
        def loss(potentials, scores):
            return lsp.loss(graph, potentials, lsp.Likelihood(scores), temperature=t)

        return jax.value_and_grad(loss, (0, 1))(potentials, scores)

    for seed in range(20):
        rng, model = np.random.default_rng(seed), oracles.loopy(seed)
        scores = rng.normal(size=model.potentials["unary"].shape) * (seed % 4) ** 2
        scores[:, 1:][rng.random(scores[:, 1:].shape) < 0.2 * (seed % 3)] = -np.inf
        t = rng.choice([0.3, 1.0, 2.0])
        (free, b), (clamped, d) = (
            model.enumerate(with_scores(model, x), None, t) for x in (0, scores)
        )
        value, (of_potentials, of_scores) = solve(model.potentials, scores, t)
        assert value == approx(free - clamped, abs=1e-3)
        assert_trees_close(of_potentials, {name: b[name] - d[name] for name in b})
        np.testing.assert_allclose(of_scores, -d["unary"], atol=1e-4)
    assert np.isnan(solve(model.potentials, scores * np.nan, t)[0])


def test_a_likelihood_is_evidence_in_every_query():
    model = oracles.loopy(1)
    graph, scores = (
        graph_of(model),
        np.random.default_rng(0).normal(size=graph_of(model).shapes["unary"]),
    )
    seen, (value, marginals) = lsp.Likelihood(scores), model.enumerate(with_scores(model, scores))
    for query in lsp.infer, lsp.exact:
        result = query(graph, model.potentials, seen)
        assert result.log_partition == approx(value, abs=1e-4)
        assert_trees_close(result.marginals, marginals)
    best = model.scores(with_scores(model, scores)).max()
    assert lsp.decode(graph, model.potentials, seen).score == approx(best, abs=1e-4)
    weighted = (model.enumerate()[1]["unary"] * np.exp(scores)).sum(1)
    assert lsp.marginal_loss(graph, model.potentials, seen) == approx(
        -np.log(weighted).sum(), abs=1e-4
    )


@pytest.mark.parametrize(
    "scores", [[[0, np.nan]] * 2, [[0, np.inf]] * 2, [[-np.inf] * 2] * 2, [[0, 0]], np.eye(2) > 0]
)
def test_a_bad_likelihood_names_its_example(scores):
    with pytest.raises(ValueError, match="example 1"):
        lsp.dataset(lsp.chain(2, 2), None, [None, lsp.Likelihood(scores)])


def path(params, x):
    model = oracles.Model([3] * len(x), {"edges": np.c_[: len(x) - 1, 1 : len(x)]})
    model.potentials = {
        "unary": x @ params["emit"],
        "edges": np.tile(params["pair"], (len(x) - 1, 1, 1)),
    }
    return model


def test_kinds_of_label_mix_and_shares_of_the_whole_data_set_equal_enumeration(tmp_path):
    rng, (x, y) = np.random.default_rng(0), noisy_examples([4, 3, 4, 3], hidden=0.8)
    params, soft = (
        jax.tree.map(lambda w: rng.normal(size=w.shape), zeros()),
        rng.normal(size=(3, 3)),
    )
    mask, weights = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1], [1, 1, 1]], bool), [1, 2, 0.5, 1]
    low, high = np.array([0.45, 0, 0]), np.array([1, 1, 0.1])
    sizes = [np.exp(rng.normal(size=len(own))) for own in x]
    scores = [
        np.where(path(params, x[0]).mask(y[0]), 0, -np.inf),
        soft,
        np.where(mask, 0, -np.inf),
        0,
    ]

    def terms(params, nu):
        for own, added, weight, size in zip(x, scores, weights, sizes, strict=True):
            model, promised = path(params, own), nu[:3] @ low - nu[3:] @ high
            tilt = size[:, None] * (nu[:3] - nu[3:] - promised)
            yield weight * (
                model.enumerate()[0] - model.enumerate(with_scores(model, added + tilt))[0]
            )

    best = optimize.minimize(lambda nu: -sum(terms(params, nu)), np.ones(6), bounds=[(0, None)] * 6)
    assert best.x[0] > 0.1 or best.x[5] > 0.1
    labels, graphs = [y[0], lsp.Likelihood(soft), mask, None], [lsp.chain(len(own), 3) for own in x]
    data = lsp.dataset(
        graphs, x, labels, weights, pad_inputs=True, shares=lsp.Shares(None, low, high, sizes)
    )
    lsp.save(tmp_path / "data", data)
    options = {
        "optimizer": optax.sgd(1.0),
        "regularization": 0,
        "mesh": cpu_mesh(2),
    }
    fit = lsp.train(tagger, params, lsp.load(tmp_path / "data"), max_steps=1, **options)
    assert fit.objective[0] == approx(-best.fun, abs=1e-3)
    direction = jax.tree.map(lambda w: rng.normal(size=w.shape), params)
    slope = oracles.slope(lambda p: sum(terms(p, best.x)), params, direction)
    assert oracles.dot(optax.tree.sub(params, fit.params), direction) == approx(slope, abs=5e-3)


def test_on_a_loop_shares_teach_a_state_that_no_label_names_and_the_run_resumes(tmp_path):
    x, truth = noisy_examples([16] * 8, hidden=0)
    marks = [np.where((y > 0) & (np.arange(16) % 2 == 0), y, -1) for y in truth]
    share = np.mean(np.equal(truth, 0))
    bounds = lsp.Shares(at_least=[share, 0, 0], at_most=[share, 1, 1])
    data, options = lsp.dataset(lsp.grid((2, 8), 3), x, marks, shares=bounds), {"counting": "trw"}
    whole = lsp.train(segmenter, zeros(), data, **options)
    assert whole.status == lsp.Status.OK
    assert np.mean(np.equal((np.array(x) @ whole.params["emit"]).argmax(2), truth)) > 0.65
    lsp.save(
        tmp_path / "half",
        lsp.train(segmenter, zeros(), data, callback=lambda _: True, check_every=3, **options),
    )
    half = lsp.load(tmp_path / "half")
    resumed = lsp.train(segmenter, half.params, data, state=half.state, **options)
    np.testing.assert_array_equal(resumed.params["emit"], whole.params["emit"])
    for name, value in {"batch_size": 2, "temperature": 0, "criterion": "marginals"}.items():
        with pytest.raises(ValueError, match=f"shares cannot be trained with {name}"):
            lsp.train(segmenter, zeros(), data, **{name: value})


@pytest.mark.parametrize(
    "shares, cause",
    [
        (lsp.Shares(at_least=[0.7, 0.7]), "sums to more than 1"),
        (lsp.Shares(at_least=[0, 0.8]), "allow state 1 less room"),
        (lsp.Shares(at_least=[np.nan, 0]), "NaN"),
        (lsp.Shares(at_least=[0.5]), "shape"),
        (lsp.Shares([0, 0], at_least=[0.5, 0]), "cannot have labels"),
        (lsp.Shares(at_least=[0.5, 0], sizes=[[1, 1], [1, -1]]), "example 1"),
    ],
)
def test_bad_shares_of_a_data_set_are_refused(shares, cause):
    with pytest.raises(ValueError, match=f"shares.*{cause}"):
        lsp.dataset(lsp.chain(2, 2), None, [[0, -1], None], shares=shares)


def test_edges_come_second_keep_their_constraints_and_resume(tmp_path):
    """The optimum of Program 1 gives a whole chain now one of its states and now another."""
    rng = np.random.default_rng(0)
    truth = np.array(
        [np.repeat(np.sort(rng.permutation(3)[:2]), [n, 10 - n]) for n in rng.integers(2, 9, 60)]
    )
    x = np.eye(3)[truth] + 0.8 * rng.normal(size=(*truth.shape, 3))
    shares = np.eye(3)[truth].mean(1)
    data = lsp.dataset(lsp.chain(10, 3), x, lsp.Shares(at_least=shares, at_most=shares))

    def rising(params, x):
        return tagger(
            params | {"pair": params["pair"] + np.tril(np.full((3, 3), -np.inf, np.float32), -1)}, x
        )

    start = zeros() | {"pair": np.eye(3)}
    whole = lsp.train(rising, start, data)
    alone = np.mean(x.argmax(2) == truth)
    assert whole.status == lsp.Status.OK
    assert np.mean(np.equal(lsp.predict(rising, whole, data), truth)) > alone + 0.1
    lsp.save(
        tmp_path / "half", lsp.train(rising, start, data, callback=lambda _: True, check_every=2)
    )
    half = lsp.load(tmp_path / "half")
    resumed = lsp.train(rising, half.params, data, state=half.state)
    np.testing.assert_array_equal(resumed.params["pair"], whole.params["pair"])
