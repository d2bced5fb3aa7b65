"""Bayesian networks on frames with holes, against their joint table."""

import pickle

import numpy as np
import pandas as pd
import pytest
from oracles import approx
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import latentsp as lsp
from latentsp.estimators import BayesianNetwork
from latentsp.estimators.network import completions, em

LAWN = [("rain", "lawn"), ("hose", "lawn"), ("month", "rain")]


def random_network(seed, size=6, zeros=0.0):
    rng = np.random.default_rng(seed)
    names, counts = (
        list(rng.permutation(list("abcdefgh"[:size])).tolist()),
        rng.integers(1, 4, size),
    )
    net = BayesianNetwork()
    net.states_, net.parents_, net.probabilities_ = {}, {}, {}
    for i, name in enumerate(names):
        parents = rng.permutation(i)[: rng.integers(4)]
        table = rng.exponential(size=(*counts[parents], counts[i])) ** 2
        table[..., 1:][rng.random(table[..., 1:].shape) < zeros] = 0
        net.states_[name] = [f"{name}{k}" for k in range(counts[i])]
        net.parents_[name] = tuple(names[j] for j in parents)
        net.probabilities_[name] = table / table.sum(-1, keepdims=True)
    net.edges = [(parent, name) for name in names for parent in net.parents_[name]]
    return net


def axes_of(net, name):
    return [list(net.states_).index(x) for x in (*net.parents_[name], name)]


def joint(net, row=()):
    """The probability of each completion of a row, together with its known cells."""
    terms = [x for name in net.states_ for x in (net.probabilities_[name], axes_of(net, name))]
    for name, state in dict(row).items():
        if not pd.isna(state):
            terms += [
                np.array([x == state for x in net.states_[name]]) * 1.0,
                axes_of(net, name)[-1:],
            ]
    return np.einsum(*terms, range(len(net.states_)))


def with_holes(net, count, share, seed=0):
    frame = net.sample(count, seed)
    frame = frame.astype({name: pd.CategoricalDtype(own) for name, own in net.states_.items()})
    return frame.mask(np.random.default_rng(seed).random(frame.shape) < share)


def lawn(count=200):
    rng = np.random.default_rng(0)
    month, hose = rng.integers(1, 4, count), rng.random(count) < 0.3
    rain = rng.random(count) < month / 4
    wet = np.where((rain | hose) ^ (rng.random(count) < 0.1), "wet", "dry")
    return pd.DataFrame({"month": month, "rain": rain, "hose": hose, "lawn": wet})


@pytest.mark.parametrize("seed", range(12))
def test_queries_and_scores_equal_the_joint_table(seed):
    net = random_network(seed, zeros=0.3 * (seed % 2))
    frame = with_holes(net, 8, seed / 12, seed)
    joints = [joint(net, row) for _, row in frame.iterrows()]
    assert net.score(frame) == approx(np.mean([np.log(own.sum()) for own in joints]), abs=1e-9)
    for axis, (name, own) in enumerate(zip(net.states_, joints, strict=False)):
        found, expected = net.query(name, frame.iloc[axis]), np.einsum(own, range(6), [axis])
        assert list(found) == net.states_[name]
        np.testing.assert_allclose(list(found.values()), expected / own.sum(), atol=1e-5)


def assert_is_a_fixed_point_of_em(net, frame):
    posteriors = sum((own := joint(net, row)) / own.sum() for _, row in frame.iterrows())
    for name, table in net.probabilities_.items():
        counts = np.einsum(posteriors, range(posteriors.ndim), axes_of(net, name)) + net.prior
        np.testing.assert_allclose(table, counts / counts.sum(-1, keepdims=True), atol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_fit_ends_at_a_fixed_point_of_em(seed):
    truth = random_network(seed)
    frame = with_holes(truth, 60, 0.1 * seed, seed)
    net = BayesianNetwork(truth.edges, tolerance=1e-10, max_steps=5000).fit(frame)
    assert_is_a_fixed_point_of_em(net, frame)
    assert net.status_ == lsp.Status.OK and (np.diff(net.objective_) < 1e-9).all()


def test_rows_with_many_completions_pass_messages(monkeypatch):
    monkeypatch.setattr(completions, "SMALLEST_LIMIT", 200)
    monkeypatch.setattr(completions, "LARGEST_LIMIT", 200)
    truth = random_network(3)
    frame = with_holes(truth, 60, 0.4)
    assert_is_a_fixed_point_of_em(BayesianNetwork(truth.edges, tolerance=1e-7).fit(frame), frame)
    expected = np.mean([np.log(joint(truth, row).sum()) for _, row in frame.iterrows()])
    assert truth.score(frame) == approx(expected)


def test_complete_rows_give_the_smoothed_counts():
    frame = lawn()
    net = BayesianNetwork(LAWN, prior=2).fit(frame)
    counts = pd.crosstab([frame["rain"], frame["hose"]], frame["lawn"]) + 2
    pd.testing.assert_frame_equal(net.table("lawn"), counts.div(counts.sum(axis=1), axis=0))
    doubled = BayesianNetwork(LAWN, prior=4).fit(frame, sample_weight=np.full(len(frame), 2))
    pd.testing.assert_frame_equal(doubled.table("rain"), net.table("rain"))


def test_a_frame_gives_the_same_network_however_it_is_held(tmp_path):
    frame = lawn().convert_dtypes()
    frame = frame.mask(np.random.default_rng(1).random(frame.shape) < 0.2)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    expected = BayesianNetwork(LAWN).fit(frame).query("month", {"lawn": "wet", "hose": False})
    assert list(expected) == [1, 2, 3]
    for form in (
        frame[frame.columns[::-1]].sample(frac=1, random_state=0),
        frame.astype("category"),
        frame.astype(object).where(frame.notna(), None),
        frame.astype(object).where(frame.notna(), "").to_dict("records"),
        pd.read_csv(tmp_path / "rows.csv"),
    ):
        found = BayesianNetwork(LAWN).fit(form).query("month", {"lawn": "wet", "hose": False})
        assert found == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_hidden_cause_is_found(seed):
    rng = np.random.default_rng(seed)
    truth = BayesianNetwork(edges := [("cause", name) for name in "abcdef"])
    truth.states_ = {name: [0, 1, 2] for name in ["cause", *"abcdef"]}
    truth.parents_ = {"cause": ()} | dict.fromkeys("abcdef", ("cause",))
    truth.probabilities_ = {"cause": np.array([0.5, 0.3, 0.2])}
    truth.probabilities_ |= {name: rng.dirichlet([0.5] * 3, 3) for name in "abcdef"}
    train, test = (with_holes(truth, 3000, 0.1, k).drop(columns="cause") for k in (0, 1))
    net = BayesianNetwork(edges, hidden={"cause": 3}).fit(train)
    assert net.score(test) == approx(truth.score(test), rel=0.005)
    assert BayesianNetwork().fit(train).score(test) < 1.02 * truth.score(test)


def test_predict_fills_each_hole_with_its_likeliest_state():
    net = random_network(5)
    frame = with_holes(net, 20, 0.5).iloc[:, :0:-1].set_axis(range(100, 80, -1))
    filled = net.predict(frame)
    assert list(filled.columns[:-1]) == list(frame.columns) and filled.index.equals(frame.index)
    for label, row in frame.iterrows():
        for axis, (name, states) in enumerate(net.states_.items()):
            best = np.einsum(joint(net, row), range(6), [axis]).argmax()
            assert filled.loc[label, name] == states[best]


@pytest.mark.parametrize("method", ["score", "predict"])
def test_a_warning_names_the_method_that_was_called(method, monkeypatch):
    e_step, net = em.DistinctRows.e_step, random_network(0)
    monkeypatch.setattr(
        em.DistinctRows, "e_step", lambda *x: e_step(*x)._replace(status=lsp.Status.NOT_CONVERGED)
    )
    with pytest.warns(lsp.StatusWarning, match=f"^{method}: did not converge"):
        getattr(net, method)(net.sample(3))


def test_samples_have_the_joint_distribution():
    net = random_network(1, size=4, zeros=0.3)
    counts = np.zeros(joint(net).shape)
    for states, count in net.sample(40_000).value_counts().items():
        counts[*map(list.index, net.states_.values(), states)] = count
    np.testing.assert_allclose(counts / 40_000, joint(net), atol=0.01)
    assert not counts[joint(net) == 0].any()


def test_a_variable_may_have_many_parents():
    frame = pd.DataFrame(np.random.default_rng(0).random((300, 15)) < 0.5)
    net = BayesianNetwork([(i, 14) for i in range(14)]).fit(frame.mask(np.eye(300, 15) > 0))
    given = frame.iloc[20].drop(14)
    assert net.query(14, given)[bool(frame.iloc[20, 14])] == approx(1.25 / 1.5)


def test_a_network_is_stored_whole_and_works_in_a_search(tmp_path):
    frame = lawn().mask(np.eye(200, 4) > 0)
    start = BayesianNetwork([*LAWN, ("soil", "lawn")], hidden={"soil": ["clay", "sand"]})
    net = GridSearchCV(start, {"prior": [0.5, 500]}, cv=2).fit(frame).best_estimator_
    assert net.prior == 0.5
    lsp.save(tmp_path / "net.npz", net)
    for copy in lsp.load(tmp_path / "net.npz"), pickle.loads(pickle.dumps(net)):
        assert copy.get_params() == net.get_params() and copy.states_ == net.states_
        assert copy.score(frame) == net.score(frame) and copy.status_ == net.status_
        pd.testing.assert_frame_equal(copy.table("lawn"), net.table("lawn"))


def test_errors_name_their_cause():
    frame, net = lawn(), BayesianNetwork(LAWN).fit(lawn())
    net.probabilities_["lawn"][0, 0] = 1, 0
    impossible = {"rain": False, "hose": False, "lawn": "wet"}
    for words, call in {
        "cycle.*'lawn'": lambda: BayesianNetwork([*LAWN, ("lawn", "month")]).fit(frame),
        "'sun' is not a column.*hidden": lambda: BayesianNetwork([("sun", "rain")]).fit(frame),
        "pairs of names": lambda: BayesianNetwork(["ab"]).fit(frame),
        "prior": lambda: BayesianNetwork(LAWN, prior=0).fit(frame),
        "no rows": lambda: BayesianNetwork(LAWN).fit(frame[:0]),
        "'x' has 300 distinct": lambda: BayesianNetwork().fit({"x": np.arange(300) / 7}),
        "'grass' is not a variable": lambda: net.query("grass"),
        "'damp' is not a state of 'lawn'": lambda: net.query("rain", {"lawn": "damp"}),
        "evidence.*impossible": lambda: net.query("month", impossible),
        "row 1 is impossible": lambda: net.score([impossible | {"lawn": "dry"}, impossible]),
        "row 0 is impossible": lambda: net.predict([impossible]),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()
    with pytest.warns(lsp.StatusWarning, match="max_steps"):
        BayesianNetwork(LAWN, max_steps=1).fit(frame.mask(np.eye(200, 4) > 0))


def test_edges_from_an_iterator_serve_every_fit():
    frame = pd.DataFrame({"rain": [True, True, False], "lawn": ["wet", "wet", "dry"]})
    net = BayesianNetwork(zip(["rain"], ["lawn"], strict=True)).fit(frame)
    for fitted in (clone(net).fit(frame), net.fit(frame)):
        assert fitted.parents_ == {"rain": (), "lawn": ("rain",)}
