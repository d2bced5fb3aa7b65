"""The estimators on weak labels, tag schemes, and what is hard for a tagger's inputs."""

import datetime
import itertools

import numpy as np
import pandas as pd
import pytest
from oracles import approx
from sklearn.model_selection import GridSearchCV, KFold

import latentsp as lsp
from latentsp.estimators import (
    ChainCRF,
    GridCRF,
    HiddenCRF,
    MultiLabelCRF,
    Votes,
    chunk_f1,
    token_f1,
)
from latentsp.estimators.labels import schemes
from latentsp.estimators.labels.strokes import are_strokes


def corpus(size=60, seed=0):
    """Sentences of one length, each with a name of one or two words."""
    rng, X, y = np.random.default_rng(seed), [], []
    for _ in range(size):
        words, tags = [f"w{i}" for i in rng.integers(12, size=7)], ["O"] * 7
        start, length = rng.integers(0, 6), rng.integers(1, 3)
        words[start : start + length] = [f"first{rng.integers(4)}", f"last{rng.integers(4)}"][
            :length
        ]
        tags[start : start + length] = ["B-PER", "I-PER"][:length]
        X.append([{"word": word} for word in words])
        y.append(tags)
    return X, y


X, Y = corpus()
HALF_MARKED = [[None if t == "O" or i % 2 else t for t in tags] for i, tags in enumerate(Y)]
ALL_TAGS = {"B-PER", "I-PER", "O"}


@pytest.fixture(scope="module")
def tagger():
    return ChainCRF().fit(X, Y)


@pytest.mark.parametrize("unknown", [None, ALL_TAGS])
def test_entities_alone_are_refused_with_the_remedy(unknown):
    with pytest.raises(ValueError, match="class_shares={'O'"):
        ChainCRF().fit(X, [[t or unknown for t in tags] for tags in HALF_MARKED])


def test_the_share_of_o_teaches_it_and_the_model_is_saved(tmp_path):
    share = np.mean(np.equal(Y, "O"))
    fitted = ChainCRF(class_shares={"O": (share - 0.01, share + 0.01)}, all_pairs=False)
    lsp.save(tmp_path / "tagger", fitted.fit(X, HALF_MARKED))
    fitted = lsp.load(tmp_path / "tagger")
    assert fitted.status_ == lsp.Status.OK and chunk_f1(fitted, *corpus(seed=1)) > 0.9
    for bad in (
        {"O": 1.2},
        {"O": (0.9, 0.1)},
        {"O": np.nan},
        0.8,
        {"O": 0.99},
        {"O": 0.8, "B-PER": 0.3},
    ):
        with pytest.raises(ValueError, match="class_shares"):
            ChainCRF(class_shares=bad).fit(X, HALF_MARKED)


def test_marked_entities_stay_whole_beside_an_example_with_votes():
    share, unknown = np.mean(np.equal(Y, "O")), [None] * 7
    tagger = ChainCRF(class_shares={"O": (share - 0.01, share + 0.01)}, all_pairs=False)
    alone, beside_votes = (
        tagger.fit(X, [*HALF_MARKED[:-1], last]).params_["unary"]
        for last in (unknown, Votes({"silent": unknown}))
    )
    np.testing.assert_allclose(beside_votes, alone, atol=0.1)  # abstentions say next to nothing


def test_the_objective_of_soft_labels_is_their_likelihood():
    def softened(tag, place):
        return [{tag: 0.6}, {tag: 0.9, "B-PER" if tag == "O" else "O": 0.1}, tag, None][place % 4]

    y = [[softened(tag, i) for i, tag in enumerate(tags)] for tags in Y]
    fitted = ChainCRF(temperature=0.5).fit(X, y)
    classes, total = fitted.classes_.tolist(), 0
    codes = np.indices([3] * 7).reshape(7, -1).T
    allowed = np.array([is_bio(tags) for tags in fitted.classes_[codes]])
    for x, labels in zip(X, y, strict=True):
        rest = (1 - sum(x.values()) if isinstance(x, dict) else 0 for x in labels)
        table = [
            [
                own.get(c, left / 2) / max(own.values())
                if isinstance(own, dict)
                else own in (c, None)
                for c in classes
            ]
            for own, left in zip(labels, rest, strict=True)
        ]
        unary = fitted.params_["unary"][[fitted.vocabulary_[f"word:{r['word']}"] for r in x]]
        scores = (unary + fitted.params_["bias"])[range(7), codes].sum(1)
        scores += fitted.params_["edges"][codes[:, :-1], codes[:, 1:]].sum(1)
        weights = np.exp(scores / 0.5) * allowed
        total -= 0.5 * np.log(
            weights @ np.array(table, float)[range(7), codes].prod(1) / weights.sum()
        )
    penalty = sum(np.square(w).sum() for w in fitted.params_.values()) / 2
    assert fitted.objective_[-1] == approx(total + penalty, rel=1e-4)
    assert fitted.score(X, y) > 0.9 and token_f1(fitted, X, y) > 0.8


@pytest.mark.parametrize(
    "label",
    [
        {"O": -0.1},
        {"O": 0.7, "B-PER": 0.7},
        {"O": np.nan},
        {},
        {"O": "high"},
        dict.fromkeys(ALL_TAGS, 0.1),
    ],
)
def test_bad_probabilities_name_their_example(label):
    with pytest.raises(ValueError, match="example 1"):
        ChainCRF().fit(X[:3], [Y[0], [label] * 7, [*ALL_TAGS, *"OOOO"]])


def workers(skills):
    rng = np.random.default_rng(0)

    def work(tags, skill):
        return [t if rng.random() < skill else rng.choice([*sorted(ALL_TAGS), None]) for t in tags]

    return [Votes({s: work(tags, s) for s in rng.permutation(skills)[:3].tolist()}) for tags in Y]


def test_votes_give_the_order_of_their_sources_and_cleaner_labels(tmp_path):
    skills, splits = [0.2, 0.45, 0.7, 0.95], KFold(2)
    y = [Y[0], *workers(skills)[1:]]
    search = GridSearchCV(ChainCRF(), {"regularization": [1, 1e4]}, cv=splits, error_score="raise")
    assert search.fit(X, y).best_params_ == {"regularization": 1}
    lsp.save(tmp_path / "tagger", search.best_estimator_)
    fitted = lsp.load(tmp_path / "tagger")
    found = [fitted.sources_[skill] for skill in skills]
    assert np.all(np.diff([own["accuracy"] for own in found]) > 0)
    assert found[-1]["recall"]["O"] > 0.9 and found[0]["precision"]["I-PER"] < 0.5
    assert (
        np.all(np.diff(fitted.objective_) < 1e-3) and len(fitted.objective_) == fitted.n_iter_ + 1
    )
    assert chunk_f1(Y, fitted.predict_labels(X, y)) > 0.9 and chunk_f1(fitted, X, y) > 0.5
    with pytest.raises(ValueError, match="example 0.*'stranger' had no votes"):
        fitted.predict_labels(X[:1], [Votes({"stranger": Y[0]})])


def test_rules_that_seldom_fire_need_not_say_what_their_o_means():
    def rule(x, tags, name):
        return tags if {"word": name} in x else ["O"] * len(x)

    y = [
        Votes({i: rule(x, tags, f"first{i}") for i in range(4)})
        for x, tags in zip(X, Y, strict=True)
    ]
    assert chunk_f1(ChainCRF().fit(X, y), X, Y) > 0.95


@pytest.mark.parametrize("votes", [{"a": ["O"]}, {"a": "O" * 7}, {"a": [ALL_TAGS] * 7}, [Y[1]]])
def test_bad_votes_name_their_example(votes):
    with pytest.raises(ValueError, match="example 1"):
        ChainCRF().fit(X[:2], [Y[0], Votes(votes)])


def is_bio(tags):
    return all(b != "I-PER" or a != "O" for a, b in itertools.pairwise(["O", *tags]))


def test_the_scheme_holds_in_every_prediction(tagger):
    odd = [[{"word": w} for w in words] for words in itertools.product(["last0", "w1"], repeat=3)]
    assert tagger.scheme_ == "BIO"
    for joint in True, False:
        assert all(map(is_bio, tagger.predict(odd, joint=joint)))
    assert all(own[0, 1] == 0 for own in tagger.predict_proba(odd))
    (listed,) = tagger.k_best(odd[:1], 27)
    assert len(listed) == 13 and all(is_bio(tags) for tags, _ in listed)
    assert sum(chance for _, chance in listed) == approx(1, abs=1e-5)
    expected = sum(chance * (np.c_[tags] == tagger.classes_) for tags, chance in listed)
    np.testing.assert_allclose(tagger.predict_proba(odd[:1])[0], expected, atol=1e-5)
    assert tagger.probability(odd[:1], [["I-PER", None, None]]) == 0
    bounded = tagger.predict_proba(odd[:1], known=[lsp.Shares([None, None, "O"], {"B-PER": 0.3})])
    assert bounded[0][0, 1] == 0 and bounded[0][2, 2] == approx(1) and bounded[0][:, 0].sum() > 0.89
    for pair in (None, "I-PER"), ("O", "I-LOC"):
        with pytest.raises(ValueError, match="None|I-LOC"):
            tagger.predict(odd, forbidden=[pair])


@pytest.mark.parametrize(
    "tags, scheme",
    [
        ("B I O B", "BIO"),
        ("B_X I_X O B_Y", "BIO"),
        ("B-X I-X E-X O S-Y", "IOBES"),
        ("B-X L-X O U-X", "IOBES"),
        ("B M E S", "BMES"),
        ("O I-X I-X B-X", None),  # entities open with I
        ("B O I B", None),  # letters
        ("B M B", None),
        ("S M L", None),
        ("B-X I-X O PER", None),
        ("B E S B", None),
    ],
)
def test_a_scheme_is_recognised_only_where_the_labels_obey_it(tags, scheme):
    classes, codes = np.unique(tags.split(), return_inverse=True)
    assert schemes.chosen("auto", classes, [np.eye(len(classes), dtype=bool)[codes]]) == scheme


def test_the_rules_of_iobes_allow_the_taggings_whose_chunks_are_all_closed():
    classes = np.array(["B-X", "I-X", "E-X", "S-X", "B-Y", "E-Y", "O"])
    taggings = list(itertools.product(range(7), repeat=3))
    broken = schemes.Rules.of("IOBES", classes).broken_by(
        [np.eye(7, dtype=bool)[[*x]] for x in taggings]
    )
    pattern = "(O|S-X|B-X(I-X)*E-X|B-YE-Y)*"
    is_valid = pd.Series(["".join(classes[[*x]]) for x in taggings]).str.fullmatch(pattern)
    assert broken.tolist() == np.flatnonzero(~is_valid).tolist()


def test_a_named_scheme_refuses_labels_that_break_it():
    with pytest.raises(ValueError, match="example 1.*BIO"):
        ChainCRF(scheme="BIO").fit(X[:2], [Y[0], ["B-PER", "O", "I-PER", *"OOOO"]])
    for scheme in "BMES", "bio":
        with pytest.raises(ValueError, match="scheme"):
            ChainCRF(scheme=scheme).fit(X, Y)


def test_chunk_f1_takes_every_scheme_partial_tags_weights_and_two_lists():
    true, guessed = (
        [["B-X", "M-X", "E-X", "S-Y"], ["B-Y", "O"]],
        [["B-X", "M-X", "E-X", "O"], ["B-Y", "O"]],
    )
    assert chunk_f1(true, guessed) == approx(4 / 5)
    assert chunk_f1(true, guessed, average=None) == {"X": 1, "Y": approx(2 / 3)}
    assert chunk_f1(true, guessed, average="macro") == approx(5 / 6)
    assert chunk_f1(true, guessed, average="weighted") == approx(7 / 9)
    assert chunk_f1(true, guessed, sample_weight=[1, 2]) == chunk_f1(
        true + true[1:], guessed + guessed[1:]
    )
    assert chunk_f1([["B-X", None, None, "O"]], [["B-X", "I-X", "B-Y", "O"]]) == 1
    assert chunk_f1([["B-X", None, "O", "B-X"]], [["B-X", "O", "B-Y", "O"]]) == 0.5


def test_partial_fit_adds_a_class(tagger):
    grown = ChainCRF(class_weight={"B-LOC": 2, "absent": 3}).fit(X, Y)
    np.testing.assert_allclose(grown.params_["unary"], tagger.params_["unary"], atol=1e-5)
    places = [[{"word": "in"}, {"word": "rome"}]] * 20
    grown.partial_fit(places, [["O", "B-LOC"]] * 20)
    assert grown.predict(places[:1]) == [["O", "B-LOC"]] and grown.score(X, Y) > 0.95


def test_running_out_of_steps_gives_advice_in_the_estimators_own_terms():
    with pytest.warns(lsp.StatusWarning, match="raise max_steps") as caught:
        fitted = ChainCRF(max_steps=2).fit(X, Y)
    assert fitted.status_ == lsp.Status.NOT_CONVERGED and "sweeps" not in str(caught[0].message)


def test_slips_in_labels_and_weights_are_refused_by_name():
    with pytest.raises(ValueError, match="example 0.*-100.*None"):
        ChainCRF().fit(X[:1], np.array([[0, 1, -100, 0, 0, 0, 0]]))
    for weights in [[1.0] * 7] * 2, [[1.0] * 7, [1.0] * 6]:
        with pytest.raises(ValueError, match="one number for each example"):
            ChainCRF().fit(X[:2], Y[:2], weights)
    with pytest.raises(ValueError, match="cannot take Votes"):
        HiddenCRF().fit(X[:2], [Votes({"a": 0}), Votes({"a": 1})])
    with pytest.raises(ValueError, match="class_shares={0"):
        MultiLabelCRF().fit(np.eye(3), [[1, None], [None, 1], [None, None]])


def test_odd_features_are_taken_or_refused_by_name(tagger):
    strings = pd.array(["first0", "x"], dtype="string")
    assert tagger.predict([[{"word": strings, 3: "a", ("b", 1): 2.0}]]) == [["B-PER"]]
    shifted = pd.DataFrame({"before": pd.Series(["a", "b"]).shift()}).to_dict("records")
    odd = (
        datetime.date(2020, 1, 1),
        b"a",
        1j,
        [1.0, None],
        [[1.0], [1.0, 2.0]],
        np.array([{}]),
        pd.NA,
    )
    for rows in shifted, *([{"before": value}] for value in odd):
        with pytest.raises((TypeError, ValueError), match="before"):
            tagger.predict([rows])


def test_strokes_are_told_from_labels_that_are_missing_at_random():
    rng, graph = np.random.default_rng(0), lsp.grid((30, 30), 2)
    rows, columns = np.indices((30, 30))
    truth = np.eye(2, dtype=bool)[(columns >= 15).astype(int)]

    def given(is_known):
        return [(truth | ~is_known[..., None]).reshape(-1, 2)]

    assert are_strokes([graph], given(np.isin(columns, (4, 22)) & (rows > 5)))
    assert not are_strokes([graph], given(rows < 10))
    assert not any(
        are_strokes([graph], given(rng.random((30, 30)) < p)) for p in np.linspace(0, 1, 40)
    )


def test_from_strokes_the_edges_smooth_and_leave_the_unaries_alone():
    rng = np.random.default_rng(0)
    rows, columns = np.indices((24, 24))
    truth, is_drawn = (columns >= 12).astype(int), np.isin(columns, (4, 19))
    image, unseen = truth + rng.normal(0, 0.6, (2, 24, 24))
    crf = GridCRF().fit([image], [np.ma.array(truth, mask=~is_drawn)])
    assert np.mean(crf.predict([unseen])[0] == truth) > np.mean((unseen > 0.5) == truth) + 0.05
