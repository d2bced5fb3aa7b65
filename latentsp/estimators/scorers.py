"""Compare predictions with labels: accuracy for `score`, and F1 scorers for `scoring=`.

A chunk is a run of tokens that a scheme such as BIO tags as one entity or phrase. A tag such as
"B-PER" has a prefix, which gives the token's place in the chunk, and the chunk's kind. A true label
may be a class, a frozenset of possible classes, probabilities (a soft label) or None for unknown;
`candidates` gives the classes that it names.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.metrics import f1_score

from latentsp.core.containers import listed
from latentsp.data.dataset import check_weights
from latentsp.estimators.labels.encoding import ExampleLabels
from latentsp.estimators.labels.schemes import CLOSES, OPENS, split_tag
from latentsp.estimators.labels.shares import is_example_level
from latentsp.estimators.labels.values import (
    VariableLabel,
    as_label_list,
    candidates,
    check_label_counts,
    hardened,
)
from latentsp.estimators.labels.votes import Votes, flatten_votes, with_consensus

Chunk = tuple[int, int, str]  # its first position, the position after its last, and its kind


def _with_true_labels(
    predicted: list[list], labels: list[ExampleLabels]
) -> Iterator[tuple[list, list[VariableLabel]]]:
    """Pair each example's predictions with its true labels: each a class, a set of them or None.

    `Votes`, the labels of several noisy sources, count as their consensus. A soft label is
    `hardened` to its likeliest classes.
    """
    if any(map(is_example_level, labels)):  # These say only which classes occur, or how often.
        raise ValueError("a score needs a label or None for each variable, not tags or Shares")
    sizes = list(map(len, predicted))
    if len(labels) == len(sizes):  # Otherwise the next check raises.
        labels = with_consensus(labels, sizes)
    check_label_counts(sizes, labels, "y")
    true = [[x if type(x) is str else hardened(x) for x in example] for example in labels]
    return zip(predicted, true, strict=True)


def label_hits(predicted: list[list], labels: list[ExampleLabels]) -> list[list[bool]]:
    """For each example and each of its known labels, whether the label allows the prediction."""
    return [
        [guess in candidates(x) for guess, x in zip(guesses, true, strict=True) if x is not None]
        for guesses, true in _with_true_labels(predicted, labels)
    ]


def weighted_accuracy(hits: list[list[bool]], sample_weight: Any) -> float:
    """The fraction of all the examples' `hits` that are True, each with its example's weight."""
    weights = np.asarray(check_weights(sample_weight, len(hits)))  # None gives ones.
    total = weights @ list(map(len, hits))
    if not total:
        raise ValueError("there is no known label to score against")
    return float(weights @ list(map(sum, hits)) / total)


def _read_taggings(predicted: Any, y: Any) -> Iterator[tuple[list, list[VariableLabel]]]:
    """Check predictions and labels as users hold them, and pair them example by example."""

    # Make a checked list of an example's labels, or of each source's labels in `Votes`. Labels of a
    # whole example pass through, for `_with_true_labels` to refuse.
    def read(given: Any) -> ExampleLabels:
        if isinstance(given, Votes):
            return flatten_votes(given, as_label_list)
        return given if is_example_level(given) else as_label_list(given)

    guesses = list(map(as_label_list, listed(predicted, "the predictions")))
    return _with_true_labels(guesses, list(map(read, listed(y, "y"))))


def token_f1(estimator: Any, X: Any, y: Any, *, average: str = "macro", ignore: Any = ()) -> float:
    """F1 over the known labels, as a scorer: `GridSearchCV(..., scoring=token_f1)`.

    Args:
        estimator, X, y: a fitted `ChainCRF` or `GraphCRF`, and examples with their labels. Unknown
            labels and sets of several are left out.
        average: "macro", "micro" or "weighted", over the labels that are given or predicted.
        ignore: labels to leave out of that average, such as `["O"]`.

    Returns:
        A number from 0 to 1.

    Raises:
        ValueError: if no label is known.

    >>> from latentsp.estimators import ChainCRF, token_f1
    >>> X = [[{"word": "the"}, {"word": "cat"}], [{"word": "a"}, {"word": "dog"}]]
    >>> tagger = ChainCRF().fit(X, [["DET", "NOUN"], ["DET", None]])
    >>> token_f1(tagger, X, [["DET", "NOUN"], ["NOUN", "NOUN"]], average="micro")
    0.75
    """
    codes: dict = {}  # a number for each class, since scikit-learn cannot take every type of class
    true_codes, predicted_codes = [], []
    for guesses, labels in _read_taggings(estimator.predict(X), y):
        for guess, label in zip(guesses, labels, strict=True):
            if label is not None and (not isinstance(label, frozenset) or len(label) == 1):
                (true_class,) = candidates(label)
                true_codes.append(codes.setdefault(true_class, len(codes)))
                predicted_codes.append(codes.setdefault(guess, len(codes)))
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    kept = [code for label, code in codes.items() if label not in ignored]
    if not kept:
        raise ValueError("there is no known label to score against")
    return float(
        f1_score(true_codes, predicted_codes, labels=kept, average=average, zero_division=0)
    )


def _prefix_and_kind(tag: object) -> tuple[str, str]:
    """Split "B-PER" into ("B", "PER"), and "O" into ("O", "")."""
    if (parts := split_tag(tag)) is None:
        raise ValueError(f'chunk_f1 needs tags that are "O" or such as "B-NP"; got {tag!r}')
    return parts


def _chunks(tags: list) -> set[Chunk]:
    """The chunks of a tagging. A tag that cannot continue a chunk begins one, as in CoNLL."""
    chunks = set()
    start, open_kind, last_prefix = 0, None, "O"
    # A final "O" closes any chunk that is still open.
    for position, (prefix, kind) in enumerate(map(_prefix_and_kind, [*tags, "O"])):
        # `OPENS` is "BSU", the prefixes of a first token, and `CLOSES` is "ESLU", those of a last.
        if prefix in OPENS + "O" or kind != open_kind or last_prefix in CLOSES:
            if open_kind is not None:
                chunks.add((start, position, open_kind))
            start, open_kind = position, None if prefix == "O" else kind
        last_prefix = prefix
    return chunks


def _comparable_chunks(guesses: list, labels: list[VariableLabel]) -> tuple[set[Chunk], set[Chunk]]:
    """One example's predicted chunks and true chunks, without those that touch no known tag."""
    # A guess is taken as the true tag wherever the label allows it. Otherwise a candidate is taken.
    true_tags = [
        guess if label is None or guess in candidates(label) else min(candidates(label), key=repr)
        for guess, label in zip(guesses, labels, strict=True)
    ]

    def touches_known_tag(chunk: Chunk) -> bool:
        start, end, _ = chunk
        return any(label is not None for label in labels[start:end])

    predicted = set(filter(touches_known_tag, _chunks(guesses)))
    return predicted, set(filter(touches_known_tag, _chunks(true_tags)))


def chunk_f1(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    average: str | None = "micro",
    sample_weight: Any = None,
) -> Any:
    """F1 over whole chunks or entities, as a scorer: `GridSearchCV(..., scoring=chunk_f1)`.

    A chunk counts if its kind and both its ends are right. Where a true tag is unknown the
    prediction is taken to be right, and a chunk that touches no known tag is left out.

    Args:
        estimator, X, y: a fitted `ChainCRF`, and sequences with their tags, in the IOB, BIO, IOBES,
            BILOU or BMES scheme. Or two lists of taggings: `chunk_f1(true, predicted)`.
        average: "micro", "macro" or "weighted", over the kinds of chunk. None gives each kind's.
        sample_weight: one for each sequence.

    Returns:
        A number from 0 to 1, or a dict of them by kind.

    Raises:
        ValueError: if a tag is in no such scheme, or if there is no chunk at all.

    >>> from latentsp.estimators import ChainCRF, chunk_f1
    >>> X = [[{"word": "the"}, {"word": "cat"}], [{"word": "a"}, {"word": "dog"}]]
    >>> tagger = ChainCRF().fit(X, [["B-NP", "I-NP"], ["B-NP", None]])
    >>> chunk_f1(tagger, X, [["B-NP", "I-NP"], ["B-NP", "O"]])
    0.5
    >>> chunk_f1([["B-PER", "O", "B-LOC"]], [["B-PER", "O", "O"]], average=None)
    {'LOC': 0.0, 'PER': 1.0}
    """
    if average not in ("micro", "macro", "weighted", None):
        raise ValueError(f'average must be "micro", "macro", "weighted" or None; got {average!r}')
    if (y is None) == hasattr(estimator, "predict"):
        raise ValueError("call chunk_f1(estimator, X, y), or chunk_f1(true, predicted)")
    if y is None:  # The call was chunk_f1(true, predicted).
        examples = list(_read_taggings(predicted=X, y=estimator))
    else:
        examples = list(_read_taggings(estimator.predict(X), y))
    # For each kind, the weighted numbers of correct chunks, predicted chunks and true chunks.
    counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for example, weight in zip(examples, check_weights(sample_weight, len(examples)), strict=True):
        predicted, true = _comparable_chunks(*example)
        if not weight:
            continue
        for column, chunks in enumerate((predicted & true, predicted, true)):
            for _, _, kind in chunks:
                counts[kind][column] += weight
    if not counts:
        raise ValueError("there is no chunk to score")
    num_correct, num_predicted, num_true = np.array([counts[kind] for kind in sorted(counts)]).T
    scores = 2 * num_correct / (num_predicted + num_true)
    if average is None:
        return dict(zip(sorted(counts), scores.tolist(), strict=True))
    # Weighting each kind's F1 by its denominator gives the F1 of the pooled counts, or "micro".
    weights = {"micro": num_predicted + num_true, "macro": None, "weighted": num_true}[average]
    return float(np.average(scores, weights=weights)) if num_correct.any() else 0.0
