"""Bounds on shares give the constrained problem's answers, and teach from tags."""

import functools

import jax
import numpy as np
import optax
import oracles
import pytest
from helpers import as_if_wide, cpu_mesh, graph_of, tagger, zeros
from oracles import approx, assert_trees_close, dot, slope, within_shares

import latentsp as lsp
from latentsp.estimators import GraphCRF, GridCRF


def drawn(make, seed):
    """A model whose edges may be very strong, and bounds that some distribution meets."""
    rng = np.random.default_rng(seed)
    model = make(seed, rng.choice([0.1, 3]))
    for name, tables in model.potentials.items():
        if name != "unary" and tables.ndim == 3:
            tables += rng.choice([0, 4, 12]) * np.eye(*tables.shape[1:])
    size, states = model.potentials["unary"].shape
    allowed = (rng.random((size, states)) < 0.8) & (np.arange(states) < np.c_[model.num_states])
    allowed[:, 0] = True
    sizes, beliefs = np.exp(rng.normal(size=size)), rng.random((size, states)) ** 3 * allowed
    met = sizes @ (beliefs / beliefs.sum(1, keepdims=True)) / sizes.sum()
    low, high = [(met, met), (0.8 * met, 1 + 0 * met), (0 * met, met + 0.05)][seed % 3]
    return model, (low, high.clip(max=1), sizes, allowed)


def shares_of(low, high, sizes, allowed):
    return lsp.Shares(allowed, low, high, sizes)


@pytest.mark.parametrize("make", [oracles.path, oracles.forest, oracles.loopy])
def test_loss_marginals_and_gradient_are_the_constrained_problems(make):
    graph = graph_of(make())

    @jax.jit
    def solve(potentials, shares, t):
        loss = jax.value_and_grad(lambda p: lsp.loss(graph, p, shares, temperature=t))(potentials)
        return *loss, lsp.infer(graph, potentials, shares, temperature=t)

    for seed in range(12):
        (model, bounds), t = drawn(make, seed), [1.0, 0.2][seed % 2]
        value, tilted = within_shares(model, *bounds, t)
        (free, b), d = model.enumerate(temperature=t), model.enumerate(tilted, bounds[3], t)[1]
        loss, gradient, result = solve(model.potentials, shares_of(*bounds), t)
        assert result.status == lsp.Status.OK and result.bound >= value - 1e-6
        assert loss == approx(free - value, abs=1e-3) and result.log_partition == approx(
            value, abs=1e-3
        )
        assert_trees_close(result.marginals, d, 3e-3)
        assert_trees_close(gradient, {name: b[name] - d[name] for name in b}, 3e-3)

    slack = lsp.Shares(bounds[3], 0 * bounds[0], 1 + 0 * bounds[0], bounds[2])
    plain = model.enumerate()[0] - model.enumerate(allowed=bounds[3])[0]
    assert solve(model.potentials, slack, 1.0)[0] == approx(plain, abs=1e-4)
    for bad in bounds[0] + 0.6, bounds[0] * np.nan:
        loss, _, result = solve(model.potentials, shares_of(bad, *bounds[1:]), 1.0)
        assert np.isnan(loss) and result.status == lsp.Status.BAD_LABELS


def test_on_a_loop_the_bounds_hold_and_a_warm_start_keeps_its_multipliers():
    graph = as_if_wide(lsp.grid((3, 3), 3))
    for seed in range(6):
        model, (low, high, sizes, allowed) = drawn(lambda *x: oracles.lattice(*x, states=3), seed)
        shares = lsp.Shares(allowed, low, high, sizes)
        result = lsp.infer(graph, model.potentials, shares, solver=lsp.Solver(tolerance=1e-3))
        met = sizes @ result.marginals["unary"] / sizes.sum()
        assert (low - 1.1e-3 <= met).all() and (met <= high + 1.1e-3).all()
        assert result.bound >= within_shares(model, low, high, sizes, allowed)[0]
        again = lsp.infer(
            graph,
            model.potentials,
            shares,
            solver=lsp.Solver(tolerance=3e-3),
            messages=result.messages,
        )
        assert again.sweeps <= max(result.sweeps // 2, 5)


def test_a_round_whose_step_is_rejected_counts_its_sweeps():
    """A round on a chain is one sweep, and edges this strong make the first step overshoot."""
    potentials = {"unary": np.tile([0, 1.0], (8, 1)), "edges": 4 * np.eye(2)}
    shares = lsp.Shares(at_most=[1, 0.3])
    with pytest.warns(lsp.StatusWarning):
        result = lsp.infer(lsp.chain(8, 2), potentials, shares, solver=lsp.Solver(max_sweeps=4))
    assert result.status == lsp.Status.NOT_CONVERGED and result.sweeps == 4


def test_marginals_follow_the_multipliers_in_their_derivative(float64):
    (model, bounds), direction = drawn(oracles.path, 1), oracles.path(2).potentials

    @jax.jit
    def entropy(potentials):
        return lsp.entropy(
            graph_of(model), potentials, shares_of(*bounds), solver=lsp.Solver(tolerance=1e-11)
        )

    gradient = jax.jit(jax.grad(entropy))(model.potentials)
    assert dot(gradient, direction) == approx(slope(entropy, model.potentials, direction), rel=1e-4)


def shares_of_labellings(model, sizes):
    """An array with an axis for each variable, and a last one for the share of each state."""
    states = np.eye(max(model.num_states))[np.moveaxis(np.indices(model.num_states), 0, -1)]
    return np.einsum("...nk,n->...k", states, sizes / sizes.sum())


@pytest.mark.parametrize("wide", [False, True])
def test_a_decoded_labelling_meets_its_bounds_or_the_status_says_that_it_does_not(wide):
    graph, found, possible = graph_of(oracles.loopy()), 0, 0
    decode = jax.jit(functools.partial(lsp.decode, as_if_wide(graph) if wide else graph))
    for seed in range(45):
        model, (low, high, sizes, allowed) = drawn(oracles.loopy, seed)
        low, high = (0.6 * low, high) if seed % 3 else (low, high)
        shares, scores = shares_of_labellings(model, sizes), model.scores(allowed=allowed)
        meets = ((shares >= low - 2e-5) & (shares <= high + 2e-5)).all(-1) & (scores > -np.inf)
        best = decode(model.potentials, shares_of(low, high, sizes, allowed))
        own, top = tuple(best.labels), scores[meets].max(initial=-np.inf)
        assert meets[own] == (best.status != lsp.Status.NO_LABELLING) and best.bound >= top
        assert best.score == approx(scores[own], abs=1e-4)
        assert not best.optimal or meets[own] and scores[own] == top
        found, possible = found + meets[own], possible + meets.any()
    assert found > possible / 2 > 10  # with unequal sizes this is bin packing, and moves are greedy


def test_bounds_that_hold_in_expectation_but_not_in_the_best_labelling_are_met():
    """Each variable is 1 with probability 0.45, so the bound needs no multiplier."""
    graph, unary = lsp.chain(200, 2), np.c_[np.zeros(200), np.linspace(-0.3, -0.1, 200)]
    best = lsp.decode(graph, {"unary": unary}, shares := lsp.Shares(at_least=[0, 0.4]))
    assert best.labels.tolist() == [0] * 120 + [1] * 80 and not best.optimal
    with pytest.warns(lsp.StatusWarning, match="no feasible labelling"):
        lsp.k_best(graph, {"unary": unary}, shares, k=2)


def test_samples_meet_the_bounds_on_average():
    model, bounds = drawn(oracles.path, 4)
    graph, shares = graph_of(model), shares_of(*bounds)
    keys = jax.random.split(jax.random.key(0), 2000)
    labels = jax.vmap(lambda key: lsp.sample(key, graph, model.potentials, shares).labels)(keys)
    assert (bounds[2] @ np.eye(3)[labels].mean(0) / bounds[2].sum() > bounds[0] - 0.03).all()


@pytest.mark.parametrize(
    "shares, cause",
    [
        (lsp.Shares(at_least=[0.5, 0.4, 0.2]), "sums to more than 1"),
        (lsp.Shares([0, 0, 1, 1], at_least=[0, 0, 0.1]), "allow state 2 less room"),
        (lsp.Shares([0, 0, -1, -1], at_most=[0.3, 1, 1]), "give state 0 more room"),
        (lsp.Shares(at_most=[1, np.nan, 1]), "state 1 are NaN"),
        (lsp.Shares(at_least=[0.5, 0, 0], at_most=[0.4, 1, 1]), "above at_most"),
        (lsp.Shares(sizes=[1, -1, 1, 1]), "sizes"),
        (lsp.Shares(at_least=[0.5, 0.5]), r"shape \(3,\)"),
        (lsp.Shares.from_tags([False] * 3), "no tag"),
        (lsp.Shares.from_tags([True, True, False], labels=[2, 0, 1, -1]), "variable 0 no state"),
        (lsp.Shares([-1, -1, 2, 2], at_least=[0.4, 0.4, 0]), "these bounds together"),
    ],
)
def test_bounds_that_cannot_be_met_name_their_example(shares, cause):
    with pytest.raises(ValueError, match=f"example 1.*{cause}"):
        lsp.dataset(lsp.chain(4, 3), np.zeros((2, 4, 3)), [None, shares])


def halves(sizes, seed=0):
    """Chains whose two halves have different states, their noisy features, and their tags."""
    rng = np.random.default_rng(seed)
    truth = [np.repeat(rng.permutation(3)[:2], size // 2) for size in sizes]
    inputs = [np.eye(3)[y] + 0.5 * rng.normal(size=(len(y), 3)) for y in truth]
    return inputs, truth, [lsp.Shares.from_tags(np.isin(range(3), y)) for y in truth]


def test_strong_edges_do_not_make_training_on_tags_diverge():
    x, truth, tags = halves([10] * 30)
    data = lsp.dataset(lsp.chain(10, 3), x, tags)
    fit = lsp.train(tagger, zeros() | {"pair": 8 * np.eye(3)}, data)
    assert fit.status == lsp.Status.OK and 0 < fit.objective[-1] < fit.objective[0]
    assert np.mean(np.equal(lsp.predict(tagger, fit.params, data), truth)) > 0.85


def test_one_data_set_mixes_labels_and_resumes_on_a_mesh_in_minibatches(tmp_path):
    sizes = [6, 8] * 4
    x, truth, tags = halves(sizes)
    labels = [truth[0], np.where(np.arange(8) % 3, -1, truth[1]), None, *tags[3:]]
    data = lsp.dataset([lsp.chain(n, 3) for n in sizes], x, labels, pad_inputs=True)
    options = {
        "batch_size": 4,
        "optimizer": optax.adam(0.1),
        "mesh": cpu_mesh(2),
    }
    whole = lsp.train(tagger, zeros(), data, max_steps=20, **options)
    lsp.save(tmp_path / "half", lsp.train(tagger, zeros(), data, max_steps=10, **options))
    half = lsp.load(tmp_path / "half")
    assert any(leaf.any() for leaf in half.state.messages.values())
    resumed = lsp.train(tagger, half.params, data, max_steps=10, state=half.state, **options)
    np.testing.assert_array_equal(resumed.params["emit"], whole.params["emit"])
    evidence = [lsp.Shares(at_least=[0, 0, 0.9])] + [None] * 7
    beliefs = lsp.predict_marginals(tagger, whole.params, data, evidence=evidence)
    assert beliefs[0][:, 2].mean() == approx(0.9, abs=1e-3) and beliefs[1].shape == (8, 3)


def test_a_volume_joins_each_voxel_to_its_neighbours():
    for neighbours, reach in (4, 1), (8, 2):
        graph = lsp.grid((2, 3, 4), 2, neighbours=neighbours)
        places = np.argwhere(np.ones((2, 3, 4)))
        steps = abs(places[:, None] - places[None])
        expected = (steps.sum(2) == 1) | (steps == [0, 1, 1]).all(2) & (reach == 2)
        edges = np.sort(np.concatenate(list(graph.scopes.values())), axis=1)
        assert sorted(edges.tolist()) == np.argwhere(np.triu(expected)).tolist()


def test_superpixels_agree_with_a_loop_over_pixels():
    rng = np.random.default_rng(0)
    segments, labels = rng.choice([-1, 3, 4, 90], (3, 4, 5)), rng.integers(-1, 3, (3, 4, 5))
    regions, values = lsp.Superpixels.from_image(segments), rng.normal(size=(3, 4, 5, 2))
    pixels = lsp.grid(segments.shape, 1).scopes.values()
    pairs = np.sort(segments.ravel()[np.concatenate(list(pixels))], axis=1).tolist()
    for (a, b), length in zip(
        np.array([3, 4, 90])[regions.edges].tolist(), regions.boundaries, strict=True
    ):
        assert pairs.count([a, b]) == length
    for row, name in enumerate([3, 4, 90]):
        own = segments == name
        np.testing.assert_allclose(regions.pool(values)[row], values[own].mean(0))
        assert regions.vote(labels)[row] == np.bincount(labels[own & (labels >= 0)]).argmax()
    np.testing.assert_array_equal(regions.to_pixels([3, 4, 90]), segments)
    assert regions.graph(5).shapes["edges"] == (3, 5, 5)


def test_estimators_learn_volumes_from_tags_with_edge_features():
    x, truth, _ = halves([8] * 32)
    names = np.array(["sea", "sky", "sand"])
    volumes = [(own.reshape(2, 2, 2, 3), {"depth": np.ones((1, 2, 2, 1))}) for own in x]
    crf = GridCRF(pairwise="potts", tolerance=1e-2).fit(volumes, [set(names[y]) for y in truth])
    assert crf.params_["depth"].shape == (3,)
    assert crf.score(volumes, [names[y].reshape(2, 2, 2) for y in truth]) > 0.8
    with pytest.raises(ValueError, match="edge features"):
        crf.predict([volumes[0][0]])


def test_a_graph_estimator_takes_shares_and_contrast():
    x, truth, tags = halves([8] * 12)
    X = [(own, lsp.chain(8, 3).scopes["edges"]) for own in x]
    crf = GraphCRF(pairwise="potts", tolerance=1e-2).fit(X, tags)
    assert crf.classes_.tolist() == [0, 1, 2] and crf.score(X, truth) > 0.8
    with pytest.raises(ValueError, match="a score needs"):
        crf.score(X, tags)
