"""Simulated workers, and the cost of a step with weak labels.

The first 1,500 training sentences of NCBI, with the features above. A worker of skill s misses each
entity with probability 1 − s, and takes a word outside for one with a twentieth of that. Skills are
even steps from 0.4 to 0.95. Each sentence goes to three of the workers. The order is Kendall's τ
between their skills and their estimated accuracies. Times are of a second fit, which compiles
nothing, and include the handling of the dicts and of the labels.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import stats

from benchmarks.conll import f1
from benchmarks.entities import by_vote, half_marked, read
from benchmarks.harness import Context, table, timed
from latentsp.estimators import ChainCRF, Votes

SENTENCES = 1500


def simulated(y: list[list[str]], skills: np.ndarray) -> list[Votes]:
    rng = np.random.default_rng(0)

    def work(tags: list[str], skill: float) -> list[str]:
        is_kept, own = False, []
        for tag in tags:
            is_kept = rng.random() < skill if tag[0] == "B" else is_kept and tag != "O"
            is_wrong = tag == "O" and rng.random() < (1 - skill) / 20
            own.append(tag if is_kept else "B-Disease" if is_wrong else "O")
        return own

    chosen = (rng.permutation(len(skills))[:3].tolist() for _ in y)
    return [
        Votes({w: work(tags, skills[w]) for w in own}) for tags, own in zip(y, chosen, strict=True)
    ]


def run(context: Context) -> Iterator[str]:
    train, test = (read(context.data / f"ncbi_disease/{part}.tsv.gz") for part in ("train", "test"))
    x, y, rows = train.x[:SENTENCES], train.y[:SENTENCES], []

    def measure(name: str, labels: list, skills: Any = (), **options: Any) -> None:
        tagger, seconds = [timed(ChainCRF(**options).fit, x, labels) for _ in range(2)][1]
        found = [tagger.sources_[worker]["accuracy"] for worker in range(len(skills))]
        order = f"{stats.kendalltau(skills, found).statistic:.2f}" if found else ""
        score = f"{f1(tagger.predict(test.x), test.y):.1f}"
        rows.append([name, score, order, tagger.n_iter_, f"{1e3 * seconds / tagger.n_iter_:.0f}"])

    rng = np.random.default_rng(0)
    measure("all labels", y)
    measure("a tenth unknown", [[None if rng.random() < 0.1 else t for t in tags] for tags in y])
    share = np.mean(np.concatenate(y) == "O")
    measure("half marked, with `class_shares`", half_marked(y), class_shares={"O": share})
    for workers in 5, 40:
        skills = np.linspace(0.4, 0.95, workers)
        measure(f"`Votes` of {workers} workers", votes := simulated(y, skills), skills)
    measure("the majority of those", by_vote(votes, None))
    yield table(["", "test F1", "order", "steps", "ms a step"], rows)
