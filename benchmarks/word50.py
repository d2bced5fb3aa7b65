"""Words from street-view characters, in the style of Word50.

**The data is not that of Chen et al. (2015)**, so the figures are not comparable with their best
rows (20.4% of words for unaries, 47.7% for a first-order chain, 69.4% for second order). Each of 50
five-letter words is spelt with Chars74K glyphs that are rotated, scaled, shifted and laid on
clutter: 10,000 words to train and 2,000 to test, with no glyph in both. One hidden layer of 128,
and two sweeps a step. In every row the network gets 3,000 minibatches of 50 words. C = 100 on the
network was chosen on other held-out glyphs. Cells give words / letters correct in the best
labelling, by `exact`.
"""

from collections.abc import Iterator

import jax
import numpy as np
from scipy import ndimage

import latentsp as lsp
from benchmarks.harness import Context, accuracy, table
from benchmarks.networks import init_mlp
from benchmarks.sequences import model, two_rates, with_tables, word_graph, words

VOCABULARY = """about after again black board brain chair child clean dream drink earth field
first fruit glass green heart horse house judge knife large lemon light money month night ocean
paper plant queen quick river round sheep small sound stone sugar table thing tiger under voice
water wheel world young zebra"""
STEPS, STRENGTHS = 1500, {"network": 100.0, "tables": 1.0}
MODELS = {"first order": (1, None), 'second order, "trw"': (2, "trw"), '"bethe"': (2, "bethe")}


def perturbed(glyph: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    angle, scale, centre = rng.uniform(-0.2, 0.2), rng.uniform(0.9, 1.1), np.full(2, 9.5)
    matrix = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    image = ndimage.affine_transform(
        glyph, matrix, centre - matrix @ centre + rng.uniform(-1, 1, 2), order=1, mode="nearest"
    )
    clutter = ndimage.gaussian_filter(rng.normal(size=glyph.shape), 1.5)
    image = (image - image.mean()) / (image.std() + 1e-6) + 0.4 * clutter / clutter.std()
    return image.ravel().astype(np.float32) / 2


def make_words(context: Context) -> list[tuple[list, list]]:
    """Images and labels, to train, to validate and to test."""
    chars, rng = context.load("chars74k/chars74k_20x20.npz"), np.random.default_rng(0)
    letter = np.where(chars["labels"] >= 10, (chars["labels"].astype(int) - 10) % 26, -1)
    spellings = np.array([[ord(c) - ord("a") for c in word] for word in VOCABULARY.split()])
    parts, splits = np.digitize(rng.random(len(letter)), [0.25, 0.4]), []
    for part, count in (2, 10_000), (1, 1000), (0, 2000):
        pools = [chars["images"][(parts == part) & (letter == k)].astype(float) for k in range(26)]
        y = list(spellings[rng.integers(len(spellings), size=count)])
        splits.append(
            ([np.stack([perturbed(rng.choice(pools[k]), rng) for k in word]) for word in y], y)
        )
    return splits


def run(context: Context) -> Iterator[str]:
    (x, y), _, (x_test, y_test) = make_words(context)
    data = {order: words(x, y, order) for order in range(3)}

    def fit(network: list, optimizer: dict, order: int = 0, counting: str | None = None) -> dict:
        options = {"batch_size": 50, "sweeps_per_step": 2, "regularization": STRENGTHS, **optimizer}
        return lsp.train(
            model, with_tables(network, order), data[order], counting=counting, **options
        ).params

    def cell(params: dict, order: int) -> str:
        scores = jax.device_get(model(params, np.array(x_test)))
        guesses = [
            lsp.exact(word_graph(5, order), scores | {"unary": u}).labels for u in scores["unary"]
        ]
        return (
            f"{np.all(np.equal(guesses, y_test), 1).mean():.1%} / {accuracy(guesses, y_test):.1%}"
        )

    fresh, half, whole = (
        init_mlp([400, 128, 26]),
        two_rates(STEPS, 3e-3),
        two_rates(2 * STEPS, 3e-3),
    )
    unary = fit(fresh, whole)
    methods = {
        "pairwise on frozen unaries": (unary["network"], two_rates(STEPS, 0.0)),
        "joint": (fresh, whole),
        "unaries for half, then joint": (fit(fresh, half)["network"], half),
    }
    rows = [["unary only", cell(unary, 0), "", ""]]
    rows += [
        [name, *(cell(fit(*method, order, counting), order) for order, counting in MODELS.values())]
        for name, method in methods.items()
    ]
    yield table(["", *MODELS], rows)
