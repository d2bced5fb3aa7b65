"""Hidden labels on the letters image.

A 20×40 image with five labels; intensity is label − 2 plus noise uniform in ±2. Ten training and
ten test images, features (intensity, 1), one symmetric table, C = 0.1, and the Hamming task loss.
Every run starts from zero weights with the defaults, and all share one compilation, which is not
counted. Cooling by hand goes through 1, 0.5, 0.3, 0.2, 0.1, 0.05, 0.03, 0.02, 0.01 and 0, each run
to its end from the last one's state. Its objectives and the defaults' are recomputed by `loss`. The
plot is one draw.
"""

from collections.abc import Iterator

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import latentsp as lsp
from benchmarks.harness import Context, accuracy, hide, table, timed

SHARES, TEMPERATURES = (0, 0.5, 0.9), (1.0, 0.3, 0.1, 0.01, 0.0)
BY_HAND = (1.0, 0.5, 0.3, 0.2, 0.1, 0.05, 0.03, 0.02, 0.01, 0.0)
ZEROS, STRENGTH = {"emit": np.zeros((2, 5)), "pair": np.zeros((5, 5))}, 0.1


def block_letters() -> np.ndarray:
    """The word HOLE in labels 0 to 3, with strokes three pixels wide, on a background of 4."""
    image = np.full((20, 40), 4)
    glyphs = "101 101 111 101 101", "111 101 101 101 111", "10 10 10 10 11", "11 10 11 10 11"
    for label, (left, glyph) in enumerate(zip((2, 13, 24, 32), glyphs, strict=True)):
        strokes = np.kron([list(map(int, row)) for row in glyph.split()], np.ones((3, 3), int))
        image[2:17, left : left + strokes.shape[1]][strokes == 1] = label
    return image


def load_image(context: Context) -> tuple[np.ndarray, str]:
    """The data folder's image, or else a generated one and a note that says so."""
    if context.data and (path := context.data / "letters_image.txt").exists():
        return np.loadtxt(path, int), ""
    return block_letters(), "The image is generated, as no `letters_image.txt` was given."


def model(params: dict, x: np.ndarray) -> dict:
    pair = (params["pair"] + params["pair"].T) / 2
    return {"unary": x @ params["emit"], "horizontal": pair, "vertical": pair}


class Draw:
    """Noisy copies of the image, with a share of the training labels hidden."""

    def __init__(self, image: np.ndarray, share: float, seed: int) -> None:
        self.graph, self.truth = lsp.grid(image.shape, 5), [image.ravel()] * 10
        noise = np.random.default_rng(seed).uniform(-2, 2, (2, 10, image.size))
        self.seen, self.unseen = np.stack([image.ravel() - 2 + noise, np.ones_like(noise)], -1)
        self.labels = np.array(hide(self.truth, share, seed + 1000))
        self.data = lsp.dataset(self.graph, self.seen, self.labels)

    def train(self, start: dict = ZEROS, **options: object) -> object:
        return lsp.train(
            model, start, self.data, regularization=STRENGTH, task_loss="hamming", **options
        )

    def test_error(self, params: dict, **options: object) -> float:
        data = lsp.dataset(self.graph, self.unseen)
        guesses = lsp.predict(model, params, data, solver=lsp.Solver(200, 1e-3), **options)
        return 1 - accuracy(guesses, self.truth)

    def objective(self, params: dict, **options: object) -> float:
        def loss(x: np.ndarray, y: np.ndarray) -> jax.Array:
            return lsp.loss(self.graph, model(params, x), y, task_loss="hamming", **options)

        penalty = STRENGTH * optax.tree.norm(params, squared=True) / 2
        return float(jax.vmap(loss)(self.seen, self.labels).sum() + penalty)


def temperatures(image: np.ndarray) -> str:
    draws, runs = [Draw(image, 0.9, seed) for seed in range(5)], {t: [] for t in TEMPERATURES}
    draws[0].train(max_steps=1)
    for draw in draws:
        for t, own in runs.items():
            fit, seconds = timed(draw.train, temperature=t)
            own.append(
                (draw.test_error(fit.params, temperature=t), seconds, fit.status == lsp.Status.OK)
            )
    rows = []
    for t, own in runs.items():
        errors, seconds, is_ok = np.array(own).T
        ratios = seconds / np.array(runs[1.0])[:, 1]
        cells = (
            ", ".join(f"{e:.1%}" for e in errors),
            f"{errors.mean():.1%}",
            f"{seconds.mean():.1f}",
        )
        rows.append([f"{t:g}", *cells, f"{ratios.max():.1f}×", f"{is_ok.sum():.0f} of 5"])
    header = "temperature", "test error with 90% hidden, five draws", "mean", "mean seconds"
    return table([*header, "at most, against temperature 1", "status OK"], rows)


def cooling(draw: Draw) -> str:
    rows = []
    for counting in "trw", "uniform":
        params, state, cells = ZEROS, None, []
        for t in BY_HAND:
            options = {"temperature": t, "counting": counting}
            fit = draw.train(params, state=state, **options)
            params, state = fit.params, fit.state
            if t in TEMPERATURES[1:]:
                both = draw.train(**options).params, params
                cells.append(" / ".join(f"{draw.objective(w, **options):.2f}" for w in both))
        rows.append([counting, *cells])
    return table(["objective: default / by hand", *(f"{t:g}" for t in TEMPERATURES[1:])], rows)


def plot(image: np.ndarray) -> Figure:
    figure, draws = (
        Figure(figsize=(9, 3.5), layout="constrained"),
        [Draw(image, s, 0) for s in SHARES],
    )
    for ax, counting in zip(figure.subplots(1, 2, sharey=True), ("trw", "uniform"), strict=True):
        for t in 1.0, 0.1, 0.01, 0.0:
            options = {"temperature": t, "counting": counting}
            curve = [
                100 * draw.test_error(draw.train(**options).params, **options) for draw in draws
            ]
            ax.plot(100 * np.array(SHARES), curve, "o-", label=f"temperature {t:g}")
        ax.set(title=counting, xlabel="labels hidden (%)", ylabel="test error (%)")
    ax.legend()
    return figure


def run(context: Context) -> Iterator[str]:
    image, note = load_image(context)
    yield note
    yield temperatures(image)
    yield cooling(Draw(image, 0.9, 0))
    yield context.picture(plot(image), "letters")
