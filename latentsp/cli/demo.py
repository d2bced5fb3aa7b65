"""`latentsp demo`: learn to segment a noisy photograph from a tenth of its labels."""

from pathlib import Path

import numpy as np
from jax import Array
from scipy import ndimage
from scipy.cluster.vq import kmeans2

from latentsp.data.dataset import dataset
from latentsp.graphs.builders import grid
from latentsp.learning.predict import predict_marginals
from latentsp.learning.train import train
from latentsp.plots import plot_beliefs, plot_objective

CLASSES = 4  # the colour clusters that serve as true labels
HIDDEN_FRACTION = 0.9  # the chance that a pixel's label is withheld from training
NOISE = 0.25  # the standard deviation of the noise added to colours that run from 0 to 1
TITLES = ("input", "given labels", "inferred hidden labels", "prediction on new noise", "objective")


def _photograph(step: int) -> tuple[np.ndarray, np.ndarray]:
    """Matplotlib's portrait of Grace Hopper, and a label for each pixel from clustering colours.

    Only every `step`-th row and column is kept. The shapes are (height, width, 3) and (pixels,).
    """
    from matplotlib import cbook, image

    full = image.imread(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))) / 255
    picture = full[::step, ::step]
    smooth = ndimage.median_filter(picture, (5, 5, 1))  # over 5 × 5 pixels, in each channel alone
    _, labels = kmeans2(smooth.reshape(-1, 3), CLASSES, minit="++", seed=0)
    return picture, labels


def _model(params: dict, colours: Array) -> dict:
    """Scores for each pixel from its colour, and one symmetric table for all neighbours."""
    unary = colours @ params["colour"] + params["bias"][None]
    # The grid names its two sets of edges "horizontal" and "vertical". All share this table.
    table = params["pair"] + params["pair"].T
    return {"unary": unary, "horizontal": table, "vertical": table}


def run_demo(figure: Path, show_progress: bool, step: int = 6) -> None:
    """Train a per-pixel model and a grid model, print their accuracies, and save a figure.

    The photograph is shrunk by the factor `step`.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError('the demo needs matplotlib: install the "demo" extra') from None
    if not figure.resolve().parent.is_dir():
        raise FileNotFoundError(f"cannot write {figure}: its folder does not exist")
    picture, truth = _photograph(step)
    shape, rng = (picture.shape[0], picture.shape[1]), np.random.default_rng(0)
    # Two noisy copies of the centred colours: one to train on, and one to test on.
    seen, unseen = picture.reshape(-1, 3) - 0.5 + rng.normal(0, NOISE, (2, truth.size, 3))
    given = np.where(rng.random(truth.size) < HIDDEN_FRACTION, -1, truth)  # -1 marks a hidden label
    print(
        f"Training on a noisy {shape[0]}x{shape[1]} photograph with {np.mean(given < 0):.0%} of "
        "its labels hidden."
    )

    lattice = grid(shape, CLASSES)
    data, test = dataset(lattice, [seen], [given]), dataset(lattice, [unseen])  # one example each
    shapes = {"colour": (3, CLASSES), "bias": (CLASSES,), "pair": (CLASSES, CLASSES)}
    start = {name: np.zeros(size) for name, size in shapes.items()}
    # The per-pixel baseline is the same model with its table held at zero by a strong regulariser,
    # so that both fits share one compilation.
    baseline = train(_model, start, data, regularization={"colour": 1, "bias": 1, "pair": 1e9})
    # Stop once ten steps lower the objective by less than 3%, which keeps the demo short.
    fit = train(_model, baseline.params, data, tolerance=3e-2, progress=show_progress)

    # Each result is (pixels, classes). With `evidence`, the given labels are held fixed.
    (per_pixel,) = predict_marginals(_model, baseline.params, test)
    (inferred,) = predict_marginals(_model, fit.params, data, evidence=[given])
    (predicted,) = predict_marginals(_model, fit.params, test)
    print("Accuracy on a copy with new noise:")
    print(f"  per pixel      {np.mean(per_pixel.argmax(1) == truth):.1%}")
    print(f"  with the grid  {np.mean(predicted.argmax(1) == truth):.1%}")

    canvas = Figure(figsize=(15, 3.6), layout="constrained")
    axes = canvas.subplots(1, len(TITLES))
    axes[0].imshow(np.clip(seen + 0.5, 0, 1).reshape(*shape, 3))
    axes[0].set_axis_off()
    given_one_hot = given[:, None] == np.arange(CLASSES)  # a hidden pixel's row is all false
    for ax, beliefs in zip(axes[1:4], (given_one_hot, inferred, predicted), strict=True):
        plot_beliefs(beliefs, shape, ax=ax)  # draws (pixels, classes) probabilities as an image
    plot_objective(fit, ax=axes[4])  # the training objective, step by step
    for ax, title in zip(axes, TITLES, strict=True):
        ax.set_title(title)
    canvas.savefig(figure, dpi=90)
    print(f"Saved {figure}")
