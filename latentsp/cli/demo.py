"""Learn to segment a noisy photograph from a tenth of its labels."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.cluster.vq import kmeans2

from latentsp.data.dataset import dataset
from latentsp.graphs.builders import factor_graph, grid
from latentsp.learning.predict import predict, predict_marginals
from latentsp.learning.train import train
from latentsp.plots import plot_beliefs, plot_objective

CLASSES, HIDDEN, NOISE = 4, 0.9, 0.25


def _photograph(step: int) -> tuple[np.ndarray, np.ndarray]:
    """Matplotlib's portrait of Grace Hopper, and regions found by clustering its clean colours."""
    from matplotlib import cbook, image

    full = image.imread(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))) / 255
    smooth = ndimage.median_filter(full[::step, ::step], (5, 5, 1))
    _, regions = kmeans2(smooth.reshape(-1, 3), CLASSES, minit="++", seed=0)
    return full[::step, ::step], regions


def _per_pixel(params: dict, x: Any) -> dict:
    return {"unary": x @ params["colour"] + params["bias"][None]}


def _with_edges(params: dict, x: Any) -> dict:
    table = params["pair"] + params["pair"].T
    return _per_pixel(params, x) | {"horizontal": table, "vertical": table}


def run_demo(figure: Path, show_progress: bool, step: int = 6) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError('the demo needs matplotlib: install the "demo" extra') from None
    if not figure.resolve().parent.is_dir():
        raise FileNotFoundError(f"cannot write {figure}: its folder does not exist")
    picture, truth = _photograph(step)
    shape, rng = (picture.shape[0], picture.shape[1]), np.random.default_rng(0)
    seen, unseen = picture.reshape(-1, 3) - 0.5 + rng.normal(0, NOISE, (2, truth.size, 3))
    given = np.where(rng.random(truth.size) < HIDDEN, -1, truth)
    print(
        f"Training on a noisy {shape[0]}x{shape[1]} photograph with {np.mean(given < 0):.0%} of "
        "its labels hidden."
    )

    start = {"colour": np.zeros((3, CLASSES)), "bias": np.zeros(CLASSES)}
    loose, lattice = factor_graph(np.full(truth.size, CLASSES)), grid(shape, CLASSES)
    baseline = train(_per_pixel, start, dataset(loose, [seen], [given]))
    start = baseline.params | {"pair": np.zeros((CLASSES, CLASSES))}
    data, test = dataset(lattice, [seen], [given]), dataset(lattice, [unseen])
    fit = train(_with_edges, start, data, tolerance=3e-2, progress=show_progress)

    (plain,) = predict(_per_pixel, baseline.params, dataset(loose, [unseen]))
    (inferred,) = predict_marginals(_with_edges, fit.params, data, evidence=[given])
    (predicted,) = predict_marginals(_with_edges, fit.params, test)
    print("Accuracy on a copy with new noise:")
    print(f"  per pixel      {np.mean(plain == truth):.1%}")
    print(f"  with the grid  {np.mean(predicted.argmax(1) == truth):.1%}")

    canvas = Figure(figsize=(15, 3.6), layout="constrained")
    axes = canvas.subplots(1, 5)
    axes[0].imshow(np.clip(seen + 0.5, 0, 1).reshape(*shape, 3))
    axes[0].set_axis_off()
    for ax, beliefs in zip(
        axes[1:], (given[:, None] == np.arange(CLASSES), inferred, predicted), strict=False
    ):
        plot_beliefs(beliefs, shape, ax=ax)
    plot_objective(fit, ax=axes[4])
    for ax, title in zip(
        axes,
        ("input", "given labels", "inferred hidden labels", "prediction on new noise", "objective"),
        strict=True,
    ):
        ax.set_title(title)
    canvas.savefig(figure, dpi=90)
    print(f"Saved {figure}")
