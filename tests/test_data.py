"""Data as users hold it gives the model that clean data gives, or a refusal with the cause."""

import itertools
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from oracles import approx
from scipy import sparse
from scipy.special import softmax
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score

import latentsp as lsp
from latentsp.estimators import (
    ChainCRF,
    GraphCRF,
    GridCRF,
    HiddenCRF,
    MultiLabelCRF,
    chunk_f1,
    token_f1,
)

COLUMNS = ["x", "y", "z"]


def series(values, dtype=object):
    """With an index that is gapped and runs backwards."""
    values = np.fromiter(values, object) if dtype is object else values
    return pd.Series(values, index=3 * np.arange(len(values))[::-1], dtype=dtype)


def frame(x):
    return pd.DataFrame(x, columns=COLUMNS, index=3 * np.arange(len(x))[::-1])


def examples(seed=0, count=12, length=None):
    rng = np.random.default_rng(seed)
    states = [rng.integers(3, size=length or rng.integers(3, 6)) for _ in range(count)]
    X = [(2 * np.eye(3)[y] + rng.normal(0, 0.5, (len(y), 3))).astype(np.float32) for y in states]
    return X, [[None if rng.random() < 0.2 else "abc"[k] for k in y] for y in states]


OUTER = [list, tuple, iter, series, lambda items: np.fromiter(items, object)]
ROWS = [
    np.ndarray.tolist,
    np.asfortranarray,
    frame,
    lambda x: frame(x).astype("Float64"),
    lambda x: series(list(x)),
    lambda x: iter(x.tolist()),
    sparse.csr_matrix,
    sparse.coo_array,
    np.ma.array,
    lambda x: frame(x).to_dict("records"),
    lambda x: [{"vector": row} for row in x.tolist()],
]
LABELS = [
    tuple,
    iter,
    series,
    lambda y: series(y, "string"),
    lambda y: series(y, "category"),
    lambda y: series(y).to_frame("tag"),
    lambda y: [pd.NA if c is None else np.str_(c) for c in y],
    lambda y: [np.nan if c is None else {c} for c in y],
    lambda y: np.array(y, object)[:, None],
    lambda y: np.ma.array([c or "a" for c in y], mask=[c is None for c in y]),
]


def test_every_container_gives_the_same_tagger():
    (X, y), rng = examples(), np.random.default_rng(0)
    weights = rng.integers(1, 3, len(X))
    clean = ChainCRF().fit(X, y, weights)
    for number, rows in enumerate(ROWS):
        xs, ys, ws = (OUTER[i] for i in rng.integers(len(OUTER), size=3))
        labels = LABELS[number % len(LABELS)]
        tagger = ChainCRF().fit(xs(list(map(rows, X))), ys(list(map(labels, y))), ws(weights))
        assert tagger.classes_.tolist() == ["a", "b", "c"] and tagger.classes_.dtype.kind == "U"
        np.testing.assert_allclose(tagger.params_["unary"], clean.params_["unary"], atol=5e-3)
        assert tagger.score(xs(list(map(rows, X))), ys(list(map(labels, y)))) == clean.score(X, y)


@pytest.mark.parametrize("kind", [HiddenCRF, MultiLabelCRF])
def test_every_container_gives_the_same_model_of_a_table(kind):
    x = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
    y = np.where(x > 1.2, np.nan, x > 0)[:, 0 if kind is HiddenCRF else slice(None)]
    wrap = pd.Series if kind is HiddenCRF else pd.DataFrame
    targets = [
        np.ndarray.tolist,
        iter,
        list,
        np.ma.masked_invalid,
        lambda y: wrap(y).astype("Int64"),
    ]
    estimator = kind(states_per_label=1)
    expected = estimator.fit(x, y).predict_proba(x)
    for rows, labels in zip(ROWS[: None if kind is HiddenCRF else 6], itertools.cycle(targets)):
        found = estimator.fit(rows(x), labels(y)).predict_proba(rows(x))
        np.testing.assert_allclose(found, expected, atol=2e-3)


def test_the_core_pairs_pandas_containers_by_position():
    X, _ = examples(count=3, length=4)
    y, graph = np.array([[0, 1, -1, 2], [2, 2, 0, 1], [1, -1, 0, 0]]), lsp.chain(4, 3)
    clean = lsp.dataset(graph, X, y, [1, 2, 3]).buckets[0].batches[0]
    held = pd.DataFrame(y, index=[5, 0, 2]), np.ma.masked_less(y, 0), series(list(y)), iter(y)
    nullable = [series([None if k < 0 else k for k in row], "Int64") for row in y.tolist()]
    for labels, outer in zip([*held, nullable], OUTER, strict=True):
        data = lsp.dataset(outer([graph] * 3), outer(list(map(frame, X))), labels, outer([1, 2, 3]))
        for name in "inputs", "labels", "weights":
            np.testing.assert_array_equal(
                *(getattr(b, name) for b in (data.buckets[0].batches[0], clean))
            )
    part = lsp.chunked(graph, series(X), series(list(y)), max_bytes=10**6).load(np.arange(3), 3)
    np.testing.assert_array_equal(part.buckets[0].batches[0].inputs, clean.inputs)
    with pytest.raises(ValueError, match="example 1 has the columns"):
        lsp.dataset(graph, [frame(X[0]), frame(X[1])[COLUMNS[::-1]]])
    with pytest.raises(ValueError, match="masked"):
        lsp.dataset(graph, np.ma.masked_less(X, 0))
    with pytest.raises(ValueError, match="must hold numbers"):
        lsp.dataset(graph, [frame(x).assign(word="cat") for x in X])


def test_what_cannot_be_honoured_is_refused_by_name():
    X, y = examples()
    frames, dicts = list(map(frame, X)), [[{"v": row} for row in x] for x in X]
    tagger, embedded = ChainCRF().fit(frames, y), ChainCRF().fit(dicts, y)
    assert tagger.feature_names_in_.tolist() == COLUMNS
    assert list(embedded.vocabulary_) == ["v[0]", "v[1]", "v[2]"]
    refusals = {
        "must be in the same order": lambda: tagger.predict([frames[0][COLUMNS[::-1]]]),
        "example 1 has the columns": lambda: tagger.fit([frames[0], frames[1][["x"]]], y[:2]),
        "column 'word' holds text": lambda: tagger.fit([frames[0].assign(word="cat")], y[:1]),
        "X is one table": lambda: tagger.predict(frames[0]),
        "X must list its items in order": lambda: tagger.predict({"first": frames[0]}),
        "masked": lambda: ChainCRF().fit([np.ma.masked_less(X[0], 0)], y[:1]),
        "beyond float32": lambda: ChainCRF().fit([X[0].astype(float) * 1e300], y[:1]),
        "length 2, and had another": lambda: embedded.predict([[{"v": [0.3, 1.2]}]]),
        "the features are named": lambda: embedded.predict(X),
        "pairs of labels": lambda: tagger.predict(frames, forbidden=np.eye(3, dtype=bool)),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.warns(UserWarning, match="read as a list of names"):
        embedded.predict([[{"v": [0, 1, 0]}]])
    pairs = [("a", "b"), ("b", "b")]
    found = tagger.predict(frames, forbidden=np.array(pairs))
    assert found == tagger.predict(frames, forbidden=pairs) != tagger.predict(frames)


def test_graphs_from_iterators_and_adjacency_matrices_and_labels_with_a_channel():
    X, y = examples(length=4)
    edges = np.array([(0, 1), (1, 2), (1, 3)])
    matrix = sparse.coo_array((np.ones(3), edges.T), (4, 4))
    fitted = GraphCRF().fit([(x, edges) for x in X], y)
    expected = fitted.predict([(x, edges) for x in X])
    for given in edges.tolist(), pd.DataFrame(edges), matrix, matrix + matrix.T:
        assert fitted.predict(zip(X, itertools.repeat(given))) == expected
    with pytest.raises(ValueError, match="has weights"):
        fitted.predict([(X[0], 0.5 * matrix)])
    with pytest.raises(ValueError, match="give it as a SciPy sparse"):
        fitted.predict([(X[0], matrix.toarray().astype(int))])
    images, labels = np.reshape(X, (-1, 1, 4, 3)), np.array(y, object).reshape(-1, 1, 4, 1)
    with_channel, without = (GridCRF().fit(iter(images), own) for own in (labels, labels[..., 0]))
    np.testing.assert_array_equal(with_channel.objective_, without.objective_)


def test_scikit_learns_scorers_work():
    x = np.random.default_rng(0).normal(size=(30, 3))
    y, halves = (x > 0).astype(int), KFold(2)
    classifier = HiddenCRF(states_per_label=1)
    assert cross_val_score(classifier, x, list(y[:, 0]), scoring="accuracy", cv=halves).min() > 0.8
    chances = cross_val_predict(MultiLabelCRF(), x, y, cv=halves, method="predict_proba")
    scores = cross_val_score(MultiLabelCRF(), x, y, scoring="roc_auc", cv=halves)
    assert scores[0] == approx(roc_auc_score(y[:15], chances[:15])) and scores.min() > 0.9
    assert (
        cross_val_score(MultiLabelCRF(), x, y, scoring="average_precision", cv=halves).min() > 0.9
    )
    fitted = MultiLabelCRF().fit(x, pd.DataFrame(y, columns=COLUMNS))
    with pytest.raises(ValueError, match="in training were"):
        fitted.score(x, pd.DataFrame(y, columns=COLUMNS[::-1]))


def test_a_hidden_crfs_class_weight_multiplies_the_odds_once():
    X, y = examples(length=20)[0], [0, 1] * 6
    plain, weighted = (
        HiddenCRF(states_per_label=1, class_weight=own).fit(X, y).predict_proba(X)
        for own in (None, {1: 2})
    )
    np.testing.assert_allclose(weighted[:, 1] / weighted[:, 0], 2 * plain[:, 1] / plain[:, 0])


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_taggings_and_their_probabilities_agree_with_enumeration(scale):
    X, y = examples()
    tagger, pairs = ChainCRF(temperature=0.5).fit(X, y), [("a", "a"), ("c", "b")]
    w = tagger.params_ = {name: scale * own for name, own in tagger.params_.items()}
    X = [X[0][:0], X[0][:1], *X[:4]]
    best, ranked = tagger.predict(X, forbidden=pairs), tagger.k_best(X, 4, forbidden=pairs)
    chances = tagger.probability(X, best, forbidden=pairs)
    table = w["edges"] + np.array([[-np.inf, 0, 0], [0, 0, 0], [0, -np.inf, 0]])
    for index, x in enumerate(X):
        paths = np.array(list(itertools.product(range(3), repeat=len(x))), int)
        scores = (x @ w["unary"] + w["bias"])[np.arange(len(x)), paths].sum(1, float)
        p = softmax((scores := scores + table[paths[:, :-1], paths[:, 1:]].sum(1)) / 0.5)
        order = np.argsort(-scores)[:4]
        assert [tags for tags, _ in ranked[index]] == tagger.classes_[paths[order]].tolist()
        np.testing.assert_allclose([own for _, own in ranked[index]], p[order], atol=1e-5)
        assert best[index] == ranked[index][0][0] and chances[index] == approx(p.max(), abs=1e-5)
    span = [[{"a", "b"}] + [None] * (len(x) - 1)]
    expected = p[paths[:, 0] < 2].sum()
    assert tagger.probability([x], span, forbidden=pairs)[0] == approx(expected, abs=1e-5)
    with pytest.warns(lsp.StatusWarning):
        tagger.predict([x[:2]], known=[["a", "a"]], forbidden=pairs)


@pytest.mark.parametrize("options", [{}, {"task_loss": "hamming", "states_per_label": 2}])
def test_packed_sequences_have_the_objective_of_separate_ones(options):
    X, y = examples()
    X, y = [*X, X[0][:0]], [*y, []]
    weights = np.arange(len(X)) % 3
    tagger = ChainCRF(**options).fit(X, y, weights)
    w, each = tagger.params_, tagger.states_per_label
    costs = options and np.kron(1 - np.eye(3), np.ones((2, 2)))
    total = sum(np.square(own).sum() for own in w.values()) / 2
    for x, labels, weight in zip(X[:-1], y, weights, strict=False):
        mask = np.repeat([[c in (None, k) for k in "abc"] for c in labels], each, 1)
        potentials = {"unary": x @ w["unary"] + w["bias"], "edges": w["edges"]}
        graph = lsp.chain(len(x), 3 * each)
        total += weight * float(
            lsp.loss(graph, potentials, mask, task_loss=costs if options else None)
        )
    assert tagger.objective_[-1] == approx(total, rel=1e-4)


def words(seed, count):
    """Each word has its own tag. Later seeds have other words, and rare tags come and go."""
    rng = np.random.default_rng(seed)
    ids = [20 * seed + rng.integers(20, size=rng.integers(3, 9)) for _ in range(count)]
    tags = [[f"B-{i % 9 if i < 19 or seed else 9}" for i in own] for own in ids]
    return [[{"word": str(i)} for i in own] for own in ids], tags


def test_folds_and_settings_share_one_compilation_and_tagging_needs_none(compilations):
    X, y = words(0, 50)
    tagger = ChainCRF(all_pairs=False).fit(X[:32], y[:32])
    before = len(compilations)
    grid = {"regularization": [0.1, 100]}
    search = GridSearchCV(tagger, grid, cv=3, scoring=chunk_f1, refit=False, error_score="raise")
    assert search.fit(series(X), series(y)).best_params_ == {"regularization": 0.1}
    assert [len(tagger.predict([X[0][:1] * n])[0]) for n in (0, 1, 700)] == [0, 1, 700]
    assert len(compilations) == before and search.best_score_ > 0.95


def test_partial_fit_learns_new_words_and_keeps_the_old():
    first, second, tagger = words(0, 30), words(1, 30), ChainCRF(regularization=0.1)
    tagger.partial_fit(*first, classes=["O"])
    assert tagger.score(*second) < 0.4 and "O" in tagger.classes_
    tagger.partial_fit(*second)
    assert tagger.score(*second) == 1 and tagger.score(*first) > 0.9
    with pytest.raises(ValueError, match="needs 1 labels"):
        tagger.partial_fit([[{"word": "unseen"}]], [["O", "O"]])
    assert "word:unseen" not in tagger.vocabulary_


class Echo:
    predict = staticmethod(list)


def test_f1_over_tokens_and_over_chunks_in_each_scheme():
    truth = ["B-A", "I-A", "O", "B-A", "B-A", "I-B"]  # four chunks
    for guess, expected in {
        "I-A I-A O I-A B-A I-B": 1,
        "B-A E-A O S-A S-A S-B": 1,
        "B-A L-A O U-A U-A U-B": 1,
        "B-A I-A O B-A I-A I-B": 2 * 2 / 7,
        "B-A B-A O O O O": 0,
    }.items():
        assert chunk_f1(Echo, [guess.split()], [truth]) == approx(expected)
    guess = ["B-A", "O", "O", "B-A", "I-A", "I-B"]
    expected = f1_score(truth[1:], guess[1:], average="macro", labels=["B-A", "I-A", "I-B"])
    assert token_f1(Echo, [guess], [[None, *truth[1:]]], ignore=["O"]) == approx(expected)
    for tag, words in (None, "no chunk"), ("NOUN", "needs tags"):
        with pytest.raises(ValueError, match=words):
            chunk_f1(Echo, [["O"]], [[tag]])


def test_saving_keeps_a_files_mode(tmp_path):
    (path := tmp_path / "private").touch()
    path.chmod(0o640)
    lsp.save(path, 1)
    assert path.stat().st_mode & 0o777 == 0o640


ARRAY = {"array": 0, "dtype": "int8", "shape": [1], "kind": "numpy"}


@pytest.mark.parametrize(
    "value",
    [
        {"objects": [], "dtype": "|O", "shape": [10**12], "scalar": False},
        {"objects": [], "dtype": "|O", "shape": [10**30], "scalar": False},
        {"record": "Potts", "fields": []},
        ARRAY | {"shape": [10**30]},
        {"list": [ARRAY, ARRAY]},
    ],
)
def test_an_edited_manifest_is_damaged(tmp_path, value):
    with zipfile.ZipFile(tmp_path / "edited", "w") as archive:
        archive.writestr(
            "manifest.json", json.dumps({"format": "latentsp", "version": 1, "value": value})
        )
        archive.writestr("arrays/0", b"1")
    with pytest.raises(ValueError, match="is damaged"):
        lsp.load(tmp_path / "edited")
