"""F1 scores for taggers, in the form that scikit-learn's `scoring=` takes."""

import itertools
from collections.abc import Iterator
from typing import Any

from sklearn.metrics import f1_score

from latentsp.core.containers import listed
from latentsp.estimators.labels import as_list, check_counts, options

OPENS, CLOSES = "BSU", "ESLU"
PREFIXES = {"O", *map("".join, itertools.product("BIESLU", ("", "-", "_")))}


def _guesses(estimator: Any, X: Any, y: Any) -> Iterator[tuple[list, list]]:
    """Through `predict`, so that pipelines and searches can be scored too."""
    from_x, given = (list(map(as_list, listed(part, "y"))) for part in (estimator.predict(X), y))
    check_counts(list(map(len, from_x)), given, "y")
    return zip(from_x, given, strict=True)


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
    codes: dict = {}
    pairs = [
        [codes.setdefault(c, len(codes)) for c in (*options(label), guess)]
        for example in _guesses(estimator, X, y)
        for guess, label in zip(*example, strict=True)
        if label is not None and (not isinstance(label, frozenset) or len(label) == 1)
    ]
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    if not (kept := [code for label, code in codes.items() if label not in ignored]):
        raise ValueError("there is no known label to score against")
    return float(f1_score(*zip(*pairs, strict=True), labels=kept, average=average, zero_division=0))


def chunks(tags: list) -> set[tuple[int, int, str]]:
    """(start, end, kind). A tag that cannot continue a chunk begins one, as in CoNLL's scoring."""
    found, start, kind = set(), 0, None
    for place, tag in enumerate([*tags, "O"]):
        if not isinstance(tag, str) or tag[:2] not in PREFIXES:
            raise ValueError(
                f'chunk_f1 needs every tag, as "O" or with a prefix such as "B-NP"; got {tag!r}'
            )
        own = None if tag == "O" else tag[2:]
        if own != kind or tag[0] in OPENS or place and tags[place - 1][0] in CLOSES:
            if kind is not None:
                found.add((start, place, kind))
            start, kind = place, own
    return found


def chunk_f1(estimator: Any, X: Any, y: Any) -> float:
    """F1 over whole chunks or entities, as a scorer: `GridSearchCV(..., scoring=chunk_f1)`.

    Args:
        estimator, X, y: a fitted `ChainCRF`, and sequences with all their tags, in the IOB, BIO,
            BIOES or BILOU scheme.

    Returns:
        A number from 0 to 1. A chunk counts if its kind and both its ends are right.

    Raises:
        ValueError: if a tag is unknown or in no such scheme, or if there is no chunk at all.

    >>> from latentsp.estimators import ChainCRF, chunk_f1
    >>> X = [[{"word": "the"}, {"word": "cat"}], [{"word": "a"}, {"word": "dog"}]]
    >>> tagger = ChainCRF().fit(X, [["B-NP", "I-NP"], ["B-NP", None]])
    >>> chunk_f1(tagger, X, [["B-NP", "I-NP"], ["B-NP", "O"]])
    0.5
    """
    pairs = [(chunks(guesses), chunks(given)) for guesses, given in _guesses(estimator, X, y)]
    if not (total := sum(len(guesses) + len(given) for guesses, given in pairs)):
        raise ValueError("there is no chunk to score")
    return 2 * sum(len(guesses & given) for guesses, given in pairs) / total
