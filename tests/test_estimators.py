import joblib
import numpy as np
import pytest
from helpers import noisy_examples
from matplotlib.figure import Figure
from oracles import approx
from scipy import sparse
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.utils import estimator_checks

import latentsp as lsp
from latentsp.estimators import ChainCRF, GraphCRF, GridCRF, HiddenCRF, MultiLabelCRF

NAMES = np.array(["a", "b", "c", None])
SENTENCES = [
    [{"word": "the", "title": False}, {"word": "cat", "length": 0.3}],
    [{"word": "a"}, {"word": "dog", "near": {"left": "a"}}, ["word:runs"]],
    [],
]
TAGS = [["DET", "NOUN"], ["DET", {"NOUN", ("VERB", 3)}, ("VERB", 3)], []]

WITHOUT_DATA = [
    *("no_attributes_set_in_init", "get_params_invariance", "set_params", "estimator_repr"),
    *("parameters_default_constructible", "estimator_tags_renamed", "valid_tag_types"),
]
LEAST_SCORES = {ChainCRF: 0.65, GraphCRF: 0.65, GridCRF: 0.65, HiddenCRF: 0.9, MultiLabelCRF: 0.75}


def sequences(count=12, length=6):
    inputs, labels = noisy_examples([length] * count)
    return inputs, [NAMES[y].tolist() for y in labels]


def problem(kind):
    X, y = sequences()
    if kind is GraphCRF:
        edges = np.array([(0, 1), (1, 2), (2, 3), (2, 4), (4, 5)])
        return [(x, edges, np.ones((5, 1))) for x in X], y
    if kind is GridCRF:
        return [x.reshape(2, 3, 3) for x in X], [
            np.array(labels, object).reshape(2, 3) for labels in y
        ]
    if kind is HiddenCRF:
        return [x + 2 * (i % 2) for i, x in enumerate(X)], ["low", "high"] * 6
    if kind is MultiLabelCRF:
        table = np.random.default_rng(0).normal(size=(60, 3))
        return table, np.where(table[:, ::-1] > 1.5, np.nan, table > 0)
    return X, y


@pytest.mark.parametrize("kind", [ChainCRF, GraphCRF, GridCRF, HiddenCRF, MultiLabelCRF])
def test_scikit_learns_tools_and_saving_work(kind, tmp_path):
    (X, y), estimator, halves = problem(kind), kind(regularization=0.5), KFold(2)
    assert repr(clone(estimator)) == f"{kind.__name__}(regularization=0.5)"
    for check in WITHOUT_DATA:
        getattr(estimator_checks, f"check_{check}")(kind.__name__, estimator)
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    scores = cross_val_score(estimator, X, y, cv=halves, error_score="raise")
    search = GridSearchCV(
        estimator, {"regularization": [0.5, 1e4]}, cv=halves, error_score="raise", refit=False
    ).fit(X, y)
    assert scores.mean() > LEAST_SCORES[kind] and search.cv_results_["mean_test_score"][
        0
    ] == approx(scores.mean())

    X, y = X[: len(X) // 2], y[: len(y) // 2]
    estimator.fit(X, y)
    joblib.dump(estimator, tmp_path / "joblib")
    lsp.save(tmp_path / "ours", estimator)
    for copy in joblib.load(tmp_path / "joblib"), lsp.load(tmp_path / "ours"):
        np.testing.assert_array_equal(copy.predict_proba(X), estimator.predict_proba(X))
        assert copy.get_params() == estimator.get_params() and copy.score(X, y) == estimator.score(
            X, y
        )
    assert len(estimator.strongest_features(2)) == len(estimator.strongest_transitions(2)) == 2
    assert (
        len(lsp.plot_objective(estimator, ax=Figure().subplots()).lines[0].get_ydata())
        == estimator.n_iter_ + 1
    )


ROUNDING = dict.fromkeys(
    ["sample_weight_equivalence_on_dense_data", "sample_weight_equivalence_on_sparse_data"],
    "training is in float32, and the check asks for seven digits",
)
NOT_BINARY = dict.fromkeys(
    [
        *("estimators_dtypes", "sample_weights_pandas_series", "sample_weights_not_an_array"),
        *("sample_weights_shape", "sample_weights_not_overwritten", "estimator_sparse_array"),
        *("estimator_sparse_matrix", "classifier_data_not_an_array", "classifiers_one_label"),
        *("classifiers_one_label_sample_weights", "classifiers_classes", "classifiers_train"),
        *("classifiers_regression_target", "class_weight_classifiers", "fit2d_1feature"),
        "classifier_not_supporting_multiclass",
    ],
    "the check's y is one column of classes, and not a table of 0 and 1",
)


def expected_failures(estimator):
    reasons = ROUNDING | (NOT_BINARY if isinstance(estimator, MultiLabelCRF) else {})
    return {f"check_{name}": reason for name, reason in reasons.items()}


# The checks that are known to fail are left out, since each would first compile a fit.
CHECKS = [
    pytest.param(estimator, check, id=f"{type(estimator).__name__}-{name}")
    for given in (HiddenCRF(states_per_label=1), MultiLabelCRF())
    for estimator, check in estimator_checks.estimator_checks_generator(given)
    if (name := getattr(check, "func", check).__name__) not in expected_failures(given)
]


@pytest.mark.parametrize(("estimator", "check"), CHECKS)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_symmetric_tables_and_eight_neighbours():
    X, y = problem(GraphCRF)
    fitted = GraphCRF(symmetric=True).fit(X, y)
    turned = [(x, edges[:, ::-1], features) for x, edges, features in X]
    np.testing.assert_allclose(fitted.predict_proba(turned), fitted.predict_proba(X), atol=1e-5)
    stripes = np.add.outer(np.arange(4), np.arange(4)) // 2 % 2  # constant along antidiagonals
    images = [np.zeros((4, 4))] * 2
    grid = GridCRF(neighbours=8).fit(images, [stripes, 1 - stripes])
    agreement = {k: np.trace(w.sum(0)) for k, w in grid.params_.items() if w.ndim == 3}
    assert agreement["antidiagonal"] > 0 > agreement["diagonal"]


def test_chains_of_one_are_logistic_regression_dense_or_sparse_with_weights():
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(40, 3)), rng.integers(3, size=40), rng.random(40)
    with_bias = np.column_stack([X, np.ones(40)])
    expected = (
        LogisticRegression(fit_intercept=False, tol=1e-8)
        .fit(with_bias, y, weights)
        .predict_proba(with_bias)
    )
    for rows in list(X[:, None]), [sparse.csr_matrix(x) for x in X]:
        fitted = ChainCRF().fit(rows, y[:, None], weights)
        np.testing.assert_allclose(np.concatenate(fitted.predict_proba(rows)), expected, atol=2e-3)


def test_dict_features_any_labels_and_constraints():
    tagger = ChainCRF(regularization=0.1).fit(SENTENCES, TAGS)
    new = [[{"word": "a", "unseen": 1.0}, {"word": "owl"}, {"word": "runs"}], []]
    assert tagger.predict(new) == [["DET", "NOUN", ("VERB", 3)], []]
    assert {"word:the", "title", "length", "near:left:a"} <= set(tagger.vocabulary_)
    assert tagger.strongest_transitions(1)[0][:2] == ("DET", "NOUN")
    assert tagger.predict(new, known=[["NOUN", None, {"DET", "NOUN"}], []])[0][0] == "NOUN"
    assert tagger.predict(new, forbidden=[("DET", "NOUN")])[0][:2] != ["DET", "NOUN"]
    with pytest.raises(ValueError, match="'ADJ' is not one of the fitted classes"):
        tagger.predict(new, forbidden=[("DET", "ADJ")])


def test_without_all_pairs_unseen_weights_stay_zero_and_the_rest_are_optimal():
    rng = np.random.default_rng(0)
    x, y = rng.random((30, 8)) * (rng.random((30, 8)) < 0.2), rng.integers(-1, 3, 30)
    rows, labels = [sparse.csr_array(row[None]) for row in x], NAMES[y, None]
    tagger = ChainCRF(all_pairs=False, warm_start=True).fit(rows, labels)
    weights, truth = tagger.params_["unary"], y[:, None] == np.arange(3)
    seen = x.T @ truth > 0
    assert not seen.all() and ((weights != 0) == seen).all()
    errors = (softmax(x @ weights + tagger.params_["bias"], 1) - truth) * (y[:, None] >= 0)
    np.testing.assert_allclose((x.T @ errors + weights)[seen], 0, atol=2e-3)
    with pytest.warns(lsp.StatusWarning):  # a warm start keeps the old pairs
        tagger.set_params(max_steps=0).fit(rows[:2], labels[:2])
    np.testing.assert_array_equal(tagger.params_["unary"], weights)


def test_tagging_compiles_nothing(compilations):
    tagger = ChainCRF().fit(*sequences())
    before = len(compilations)
    for length in range(1, 33):
        assert tagger.predict_proba([np.zeros((length, 3))])[0].shape == (length, 3)
    assert len(compilations) == before


def test_class_weights_warm_starts_and_failed_fits():
    X, y = sequences()
    plain, weighted = (
        ChainCRF(warm_start=True).fit(X, y),
        ChainCRF(class_weight={"b": 10}).fit(X, y),
    )
    assert (
        np.mean(weighted.predict_proba(X), (0, 1))[1]
        > np.mean(plain.predict_proba(X), (0, 1))[1] + 0.1
    )
    last, before = plain.objective_[-1], plain.predict(X)
    assert plain.fit(X, y).objective_[0] == approx(last, rel=1e-5)
    with pytest.raises(ValueError, match="example 1: the features hold NaN"):
        plain.set_params(warm_start=False).fit([X[0], X[1] * np.nan], [["x"] * 6] * 2)
    assert plain.predict(X) == before
    assert ChainCRF(temperature=0.0, task_loss="hamming").fit(X, y).score(X, y) > 0.75


def test_a_hidden_crf_sees_order_and_joins_a_graphs_components():
    rise = np.linspace(-1, 1, 6)[:, None] + 0.2 * np.random.default_rng(0).normal(size=(20, 6, 1))
    X, y = [*rise, *rise[:, ::-1]], ["up"] * 20 + ["down"] * 20
    assert HiddenCRF(states_per_label=2).fit(X, y).score(X, y) > 0.9
    graphs = [(np.array([[0.0], [0.0], [sign]]), np.array([(0, 1)])) for sign in (1, -1, 2, -2)]
    assert HiddenCRF(states_per_label=1).fit(graphs, [1, 0, 1, 0]).predict(graphs).tolist() == [
        1,
        0,
        1,
        0,
    ]


def test_a_new_users_slips_are_named():
    X, y = SENTENCES[:2], TAGS[:2]
    tagger = ChainCRF(regularization=0.1).fit(SENTENCES, TAGS)
    slips = {
        "example 1 needs 3 labels and y has 2": lambda: ChainCRF().fit(X, [y[0], y[0]]),
        "X has 2 examples and y has 1": lambda: tagger.score(X, y[:1]),
        r"example 0 is a dict; for one example, pass \[example\]": lambda: tagger.predict(X[0]),
        "row 0 is the string 'the'": lambda: ChainCRF().fit([["the", "cat"]], y[:1]),
    }
    for message, slip in slips.items():
        with pytest.raises(ValueError, match=message):
            slip()
