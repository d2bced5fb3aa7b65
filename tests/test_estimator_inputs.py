"""Estimators on inputs that are easy to get wrong: odd units, weights, constraints and types."""

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import itertools
import json
import re
import sys
import uuid
import zipfile

import jax
import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_class_weight
from stored_values import ESTIMATORS, FIXTURES, loopy_problem, predictions

import latentsp as lsp
from latentsp.estimators import ChainCRF, GraphCRF, GridCRF, HiddenCRF, MultiLabelCRF, Votes

ROWS = [np.array([[1.0], [-1.0]]), np.array([[-2.0], [2.0]])]


def fitted(name):
    """A fitted estimator that costs no compilation."""
    return lsp.load(FIXTURES / "b6fc224_estimators.lsp")[name][0]


def model_inputs(estimator, X):
    X = estimator._listed(X)
    graphs, inputs = estimator._examples(X, estimator._read(X), False)
    offset = {"offset": np.zeros(estimator._num_states, np.float32)}
    return graphs, [x | offset for x in estimator._with_contrast(graphs, inputs)]


@pytest.mark.filterwarnings("ignore:train. did not converge")
@pytest.mark.parametrize("form", ["grid", "dense graph", "sparse graph"])
def test_contrast_does_not_depend_on_a_features_unit(form):
    rng, truth = np.random.default_rng(0), np.arange(144).reshape(12, 12) % 12 > 5
    image = np.stack([truth, rng.normal(size=truth.shape), np.ones(truth.shape)], -1)
    edges = lsp.grid((12, 12), 2).scopes["horizontal"]
    crosses = np.diff(truth.ravel()[edges])[:, 0]

    def similarity(units):
        # With one class there is nothing to train, and the contrast is measured all the same.
        X, y, crf = [image * units], [0 * truth], GridCRF()
        if form != "grid":
            rows = X[0].reshape(-1, 3)
            X = [(sparse.csr_array(rows) if form == "sparse graph" else rows, edges)]
            y, crf = [[0] * 144], GraphCRF(pairwise="potts")
        (x,) = model_inputs(crf.fit(X, y), X)[1]
        return x["horizontal" if form == "grid" else "edges"][:, 1]

    plain = similarity([1, 1, 1])
    assert plain[crosses].mean() < 0.1 and plain[~crosses].mean() > 0.75
    for units in [1, 1000, 1], [1e-6, 1, 1e20]:
        np.testing.assert_allclose(similarity(units), plain, atol=1e-5)


def test_contrast_counts_an_example_as_often_as_its_weight():
    X, y = loopy_problem(GridCRF())
    weighted = GridCRF().fit(X[:3], 0 * y[:3], [2, 1, 0])
    repeated = GridCRF().fit([X[0], X[0], X[1]], 0 * y[:3])
    np.testing.assert_allclose(weighted.contrast_, repeated.contrast_)


def weighted_logistic(X, y, weights):
    """Probabilities from scikit-learn, with the same penalty on weights and bias."""
    with_bias = np.column_stack([X, np.ones(len(X))])
    model = LogisticRegression(fit_intercept=False, tol=1e-8).fit(with_bias, y, weights)
    return model.predict_proba(with_bias)


def test_balanced_classes_count_the_sample_weights():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 3)), rng.integers(3, size=40)
    weights, rows = np.array([0.01, 0.1, 0.3])[y], list(X[:, None])
    expected = compute_class_weight("balanced", classes=np.arange(3), y=y, sample_weight=weights)
    balanced, named = (
        ChainCRF(class_weight=option).fit(rows, y[:, None], weights).predict_proba(rows)
        for option in ("balanced", dict(enumerate(expected)))
    )
    np.testing.assert_allclose(balanced, named, atol=1e-4)
    assert np.mean(balanced, 0)[0, 0] > weighted_logistic(X, y, weights).mean(0)[0] + 0.1
    with pytest.raises(ValueError, match='partial_fit cannot take class_weight="balanced"'):
        ChainCRF(class_weight="balanced").partial_fit(rows, y[:, None])


@pytest.mark.parametrize("task_loss", [None, "hamming"])
def test_each_of_several_labels_is_balanced_by_itself(task_loss):
    """One label is rare and the other common. Pooled, they would look balanced already."""
    y = np.array(list(itertools.product([1, 0, 0, 0], [0, 1, 1, 1, 1])))
    crf = MultiLabelCRF(class_weight="balanced", task_loss=task_loss, regularization=1e-3)
    found = crf.fit(np.zeros((len(y), 1)), y).predict_proba(np.zeros((1, 1)))[0]
    if task_loss is None:
        np.testing.assert_allclose(found, 0.5, atol=0.01)
        return
    # The labels are independent, so each bias minimises its own label's softmax margin.
    bias = np.linspace(-3, 3, 6001)
    for column, probability in zip(y.T, found, strict=True):
        costs = compute_class_weight("balanced", classes=np.arange(2), y=column)
        losses = np.logaddexp(0, bias + costs[0]), np.logaddexp(0, costs[1] - bias)
        best = bias[(np.bincount(column) @ np.array(losses)).argmin()]
        assert probability == pytest.approx(softmax([0, best])[1], abs=0.02)


def assert_full_precision(function, *arguments):
    for platform in "cuda", "tpu":
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products and all("[HIGHEST, HIGHEST]" in line for line in products)


def summed(model):
    """Its value and gradient hold the products of the forward and the backward pass."""
    return jax.value_and_grad(
        lambda params, x: sum((leaf**2).sum() for leaf in jax.tree.leaves(model(params, x)))
    )


def test_linear_multiplies_in_full_precision_on_accelerators():
    assert_full_precision(summed(lsp.linear), {"unary": np.ones((3, 2))}, {"unary": np.eye(3)})
    assert_full_precision(summed(lsp.linear), np.ones(3), {"unary": np.ones((4, 2, 3))})


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_multiply_in_full_precision_on_accelerators(name):
    crf = fitted(name)
    _, inputs = model_inputs(crf, loopy_problem(crf)[0])
    assert_full_precision(summed(crf._model), crf.params_, inputs[0])


@pytest.mark.parametrize("name", ["ChainCRF", "GraphCRF", "GridCRF potts"])
@pytest.mark.parametrize("joint", [None, False])
def test_no_prediction_takes_a_forbidden_pair(name, joint):
    """Neighbours must differ, and with no features both ways of doing so are equally likely."""
    crf, pairs = fitted(name), [(0, 1), (1, 3), (3, 2), (2, 0)]
    crf.params_ = {key: 0 * w for key, w in crf.params_.items()}
    rows = np.zeros((4, 2))
    X = {"ChainCRF": rows, "GraphCRF": (rows, pairs), "GridCRF potts": rows.reshape(2, 2, 2)}[name]
    labels = np.ravel(crf.predict([X], forbidden=[(0, 0), (1, 1)], joint=joint))
    edges = [(0, 1), (1, 2), (2, 3)] if name == "ChainCRF" else pairs
    assert all(labels[a] != labels[b] for a, b in edges)


def test_forbidden_pairs_hold_where_rounding_would_break_them():
    """Colour a strip of triangles, whose nodes are shuffled, with three colours."""
    crf, rng = fitted("GraphCRF"), np.random.default_rng(0)
    crf.classes_, crf.counting_, crf._joint_counting = np.arange(3), "trw", "trw"
    crf.params_ = {"unary": np.eye(2, 3), "bias": np.zeros(3), "edges": np.zeros((3, 3))}
    edges = rng.permutation(12)[np.array([(i, j) for j in range(12) for i in range(j)[-2:]])]
    X = [(rng.normal(size=(12, 2)), edges) for _ in range(20)]
    for joint in True, False:
        labels = np.array(crf.predict(X, forbidden=[(c, c) for c in range(3)], joint=joint))
        assert (labels[:, edges[:, 0]] != labels[:, edges[:, 1]]).all()


def test_an_old_estimator_is_exact_on_narrow_graphs_once_it_is_fitted_again():
    crf = fitted("GraphCRF")
    X, y = loopy_problem(crf)

    def error():
        graphs, inputs = model_inputs(crf, X)
        truth = lsp.exact(graphs[0], crf._model(crf.params_, inputs[0])).marginals["unary"]
        return abs(crf.predict_proba(X)[0] - truth).max()

    assert error() > 5e-3
    crf.fit(X, y)
    assert error() < 1e-5


@pytest.mark.parametrize("name", ["GraphCRF", "GridCRF potts", "HiddenCRF"])
def test_new_parameters_wait_for_the_next_fit(name):
    crf = fitted(name)
    before = predictions(crf)
    changes = {"temperature": 0.0, "counting": "uniform", "states_per_label": 4}
    changes |= {"symmetric": True, "neighbours": 8, "pairwise": "tables"}
    crf.set_params(**{key: x for key, x in changes.items() if key in crf.get_params()})
    np.testing.assert_equal(predictions(crf), before)


def test_edges_from_an_iterator_last_through_every_round_on_votes():
    rows, edges = np.array([[1.0], [0.0], [-1.0]]), [(0, 1), (1, 2)]
    y = [Votes({"first": list("uud"), "second": list("udd")})]
    from_list, from_iterator = (GraphCRF().fit([(rows, e)], y) for e in (edges, iter(edges)))
    np.testing.assert_allclose(from_iterator.params_["edges"], from_list.params_["edges"])


def test_a_hidden_crf_fills_in_labels_as_it_predicts_with_class_weights():
    X = np.array([[-1.0], [-0.2], [0.2], [1.0]])
    crf = HiddenCRF(class_weight={"a": 20}, states_per_label=1).fit(X, list("abab"))
    assert crf.predict(X).tolist() == crf.predict_labels(X, [None] * 4).tolist() == list("aaaa")
    y = [None, "b", {"a", "b"}, {"a": 0.001, "b": 0.999}]
    assert crf.predict_labels(X, y).tolist() == list("abab")


def test_a_masked_label_in_shares_is_unknown():
    crf = fitted("ChainCRF")
    X, labels = loopy_problem(crf)[0][:1], np.ma.array([1, 1, 1, 0], mask=[0, 1, 1, 0])
    masked, unknown = (
        crf.predict_proba(X, known=[lsp.Shares(own, at_most=[1, 1])])
        for own in (labels, labels.filled(-1))
    )
    np.testing.assert_array_equal(masked, unknown)


def saved_and_loaded(value, folder):
    lsp.save(folder / "file", value)
    return lsp.load(folder / "file")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


Span = collections.namedtuple("Span", "kind length")
LABELS = [
    (Colour.RED, Colour.BLUE),
    (datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC)),
    (datetime.time(1, 2, 3, 4), datetime.timedelta(-1, 2, 3)),
    (decimal.Decimal("0.1"), fractions.Fraction(1, 3)),
    (1j, uuid.UUID(int=5)),
    (pd.Timestamp("2020-01-02 03:04:05.000000006"), pd.Timedelta(7)),
    (pd.Interval(0, 1.5), pd.Period("2020-03", "M")),
    (np.str_("a"), np.bytes_(b"b")),
    (np.datetime64("2020-01-02"), Span("NP", 2)),
]


@pytest.mark.parametrize("labels", LABELS, ids=lambda labels: type(labels[0]).__name__)
def test_any_common_type_of_label_is_saved(labels, tmp_path):
    y = [list(labels), list(labels[::-1])]
    assert saved_and_loaded(ChainCRF().fit(ROWS, y), tmp_path).predict(ROWS) == y


def test_labels_that_would_need_their_own_code_are_named(tmp_path):
    Tag = dataclasses.make_dataclass("Tag", ["name"], frozen=True)
    for label, message in (
        (Tag("a"), "store the estimator by joblib"),
        (
            enum.Enum("Local", "A").A,
            "outside any function",
        ),
    ):
        with pytest.raises(TypeError, match=rf"cannot save value.classes_\[0\].*{message}"):
            lsp.save(tmp_path / "file", ChainCRF().fit(ROWS, [[label] * 2] * 2))


def test_loading_an_enum_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "colours.py").write_text("import enum\nColour = enum.Enum('Colour', 'RED')")
    monkeypatch.syspath_prepend(tmp_path)
    node = {"value": "enum", "parts": ["colours", "Colour", "RED"]}
    with zipfile.ZipFile(tmp_path / "file", "w") as archive:
        manifest = {"format": "latentsp", "version": 2, "value": node}
        archive.writestr("manifest.json", json.dumps(manifest))
    with pytest.raises(ValueError, match="first import that enum from colours"):
        lsp.load(tmp_path / "file")
    assert "colours" not in sys.modules


@pytest.mark.parametrize(
    "options",
    [
        {"random_state": np.random.RandomState(3), "counting": np.str_("trw")},
        {"random_state": np.random.RandomState(np.random.PCG64(3)), "norm": np.float32(2)},
        {"class_weight": pd.Series({"b": 2.0, "a": 0.5}, name="weights")},
        {"class_weight": collections.Counter("abb")},
        {"task_loss": pd.DataFrame([[0, 3], [1, 0]], ["b", "a"], ["b", "a"])},
    ],
    ids=["RandomState", "PCG64", "Series", "Counter", "DataFrame"],
)
def test_any_parameter_that_fit_accepts_is_saved(options, tmp_path):
    y = [["a", "b"], ["b", "a"]]
    original = ChainCRF(**copy.deepcopy(options)).fit(ROWS, y)
    loaded = saved_and_loaded(original, tmp_path)
    for name in options:
        first, second = getattr(original, name), getattr(loaded, name)
        if name == "random_state":
            assert first.random_sample(3).tolist() == second.random_sample(3).tolist()
        else:
            assert first.equals(second) if hasattr(first, "equals") else first == second
    assert loaded.predict(ROWS) == y
    np.testing.assert_equal(loaded.fit(ROWS, y).params_, original.params_)


def test_metadata_requests_are_saved(tmp_path):
    crf = fitted("ChainCRF")
    with sklearn.config_context(enable_metadata_routing=True):
        crf.set_fit_request(sample_weight="importance").set_score_request(sample_weight=False)
        crf.set_predict_request(known=True)
    routing = saved_and_loaded(crf, tmp_path).get_metadata_routing()
    assert routing.fit.requests == {"sample_weight": "importance"}
    assert routing.score.requests == {"sample_weight": False} and routing.predict.requests["known"]
