"""Entities from half of their marks, and from labelling rules.

NCBI has diseases, and BC5CDR chemicals and diseases. Every tagger has the words, affixes and shapes
in a window of five, and its defaults, except that CRFsuite has `c2=0.5`, our default strength.
Cells give entity F1 on the test set. With *half marked*, each entity of the training set is marked
or not at random, and no token is known to be O. The *share* is the fraction of tokens that lie in
entities, given through `class_shares`. The fits with a wrong share are warm starts, with
`tolerance=1e-3`. The *rules* are the columns that come with the data. *Any rule* takes the
commonest tag other than O. skweak 0.3.3's HMM, with its defaults, labels the training set for
`ChainCRF`.
"""

import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.conll import chunks, f1
from benchmarks.crfsuite import Crfsuite
from benchmarks.harness import NOT_RUN, Context, run_peer, table
from latentsp.estimators import ChainCRF, Votes

SETS = {"NCBI": "ncbi_disease", "BC5CDR": "bc5cdr"}


class Corpus(NamedTuple):
    x: list[list[dict]]
    y: list[list[str]]
    votes: list[Votes]


def features(words: list[str]) -> list[dict]:
    shapes = [re.sub(r"(.)\1+", r"\1", word.translate(_SHAPES)) for word in words]
    lower = ["<", "<", *map(str.lower, words), ">", ">"]
    shapes = ["<", "<", *shapes, ">", ">"]
    return [
        {f"word{o}": lower[i + o] for o in range(-2, 3)}
        | {f"shape{o}": shapes[i + o] for o in range(-2, 3)}
        | {f"prefix{n}": lower[i][:n] for n in (2, 3, 4)}
        | {f"suffix{n}": lower[i][-n:] for n in (2, 3, 4)}
        for i in range(2, len(words) + 2)
    ]


_SHAPES = {
    c: "Xxd"[chr(c).islower() + 2 * chr(c).isdigit()] for c in range(128) if chr(c).isalnum()
}


def read(path: Path) -> Corpus:
    header, _, text = gzip.decompress(path.read_bytes()).decode().partition("\n")
    rules, corpus = header.split("\t")[2:], Corpus([], [], [])
    for block in text.strip("\n").split("\n\n"):
        words, tags, *columns = zip(*(line.split("\t") for line in block.split("\n")), strict=True)
        corpus.x.append(features(list(words)))
        corpus.y.append(list(tags))
        corpus.votes.append(Votes(dict(zip(rules, columns, strict=True))))
    return corpus


def half_marked(y: list[list[str]]) -> list[list[str | None]]:
    rng, marked = np.random.default_rng(0), []
    for tags in y:
        is_kept, own = False, []
        for tag in tags:
            is_kept = rng.random() < 0.5 if tag[0] == "B" else is_kept and tag != "O"
            own.append(tag if is_kept else None)
        marked.append(own)
    return marked


def by_vote(votes: list[Votes], ignored: str | None) -> list[list[str]]:
    """Each token's commonest tag other than the `ignored` one."""

    def commonest(tags: tuple) -> str:
        return max([t for t in tags if t != ignored] or ["O"], key=tags.count)

    return [list(map(commonest, zip(*own.by_source.values(), strict=True))) for own in votes]


def by_skweak(python: str, corpus: Corpus) -> list[list[str]]:
    kinds = sorted({tag[2:] for tags in corpus.y for tag in tags} - {""})
    rules = list(corpus.votes[0].by_source)
    spans = [
        (number, index, start, end, kinds.index(kind))
        for index, rule in enumerate(rules)
        for number, start, end, kind in sorted(chunks([x.by_source[rule] for x in corpus.votes]))
    ]
    ends, words = np.cumsum([0, *map(len, corpus.y)]), [r["word0"] for x in corpus.x for r in x]
    given = {"words": words, "ends": ends, "kinds": kinds, "rules": len(rules), "spans": spans}
    return [
        x.tolist() for x in np.split(run_peer(python, "run_skweak.py", **given)["tags"], ends[1:-1])
    ]


def taggers(context: Context, train: Corpus) -> Iterator[tuple[str, Any]]:
    x, marks = train.x, half_marked(train.y)
    yield "all labels", ChainCRF().fit(x, train.y)
    yield "CRFsuite, all labels", Crfsuite(x, train.y, False, c2=0.5)
    as_outside = [[tag or "O" for tag in tags] for tags in marks]
    yield "CRFsuite, half marked and the rest as O", Crfsuite(x, as_outside, False, c2=0.5)
    share, tagger = np.mean(np.concatenate(train.y) != "O"), ChainCRF(warm_start=True)
    yield (
        "half marked, with the true share",
        tagger.set_params(class_shares={"O": 1 - share}).fit(x, marks),
    )
    for error in 0.1, 0.25, -0.1, -0.25:
        tagger.set_params(class_shares={"O": 1 - (1 + error) * share}, tolerance=1e-3)
        yield f"with a share that is {error:+.0%} off", tagger.fit(x, marks)
    yield "rules: the majority's vote", ChainCRF().fit(x, by_vote(train.votes, None))
    yield "any rule's vote", ChainCRF().fit(x, by_vote(train.votes, "O"))
    yield "skweak's HMM", context.skweak and ChainCRF().fit(x, by_skweak(context.skweak, train))
    yield "`Votes`", ChainCRF().fit(x, train.votes)


def run(context: Context) -> Iterator[str]:
    rows: dict[str, list[str]] = {}
    for folder in SETS.values():
        train, test = (read(context.data / folder / f"{part}.tsv.gz") for part in ("train", "test"))
        for name, tagger in taggers(context, train):
            score = f"{f1(tagger.predict(test.x), test.y):.1f}" if tagger else NOT_RUN
            rows.setdefault(name, [name]).append(score)
    yield table(["", *SETS], rows.values())
