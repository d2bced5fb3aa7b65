"""Small stand-ins for public data sets, drawn at random with a fixed seed."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import latentsp as lsp

PHRASES = {  # each kind's possible parts of speech
    "NP": ["DT NN", "DT JJ NN", "NN", "NN NN", "JJ NN", "PRP"],
    "VP": ["VB", "MD VB", "RB VB"],
    "PP": ["IN"],
    "ADVP": ["RB", "RB RB"],
}
CLAUSES = ["NP VP NP", "NP VP NP NP", "NP VP PP NP", "NP ADVP VP", "PP NP NP VP NP ADVP"]
PARTS = sorted({part for forms in PHRASES.values() for form in forms for part in form.split()})


def sentence(rng: np.random.Generator) -> Iterator[str]:
    """Lines of a word, its part of speech and its chunk tag. The first two can mislead."""
    for kind in " ".join(rng.choice(CLAUSES, rng.integers(1, 4))).split():
        for i, part in enumerate(rng.choice(PHRASES[kind]).split()):
            word = (3 * PARTS.index(part) + rng.zipf(1.5)) % 500
            seen = rng.choice(PARTS) if rng.random() < 0.2 else part
            yield f"w{word} {seen} {'I' if i else 'B'}-{kind}\n"


def chunked_text(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name, count in ("train", 1000), ("test", 300):
        text = "\n".join("".join(sentence(rng)) for _ in range(count))
        (folder / f"{name}.txt").write_text(text)


def uai_models(folder: Path) -> None:
    rng, root = np.random.default_rng(0), folder / "uai2014"
    triples = np.array([rng.choice(40, 3, replace=False) for _ in range(60)])
    graphs = {
        "grid_10x10": lsp.grid((10, 10), 3),
        "grid_30x30": lsp.grid((30, 30), 2),
        "triples_40": lsp.factor_graph(np.full(40, 2), {"triples": triples}),
    }
    (root / "map").mkdir(parents=True)
    for name, graph in graphs.items():
        potentials = {key: rng.normal(size=shape) for key, shape in graph.shapes.items()}
        lsp.write_uai(root / f"map/{name}.uai", graph, potentials)
    (root / "index.tsv").write_text("file\n" + "".join(f"map/{name}.uai\n" for name in graphs))
