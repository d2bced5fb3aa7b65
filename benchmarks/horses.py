"""Weizmann horses with a convolutional network.

Images 0 to 199 train and the other 128 test, all resampled to 40×48. Three 3×3 convolutions of 12
channels over colour and position give the unaries, and a weight for each edge of the grid. Adam,
400 minibatches of 8. The likelihood takes five sweeps a step; the marginal loss unrolls five, in
training and in prediction.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

import latentsp as lsp
from benchmarks.harness import Context, accuracy, hide, table, timed
from benchmarks.networks import init_mlp, schedule

SHAPE, WIDTH = (40, 48), 12


def load(context: Context) -> tuple[np.ndarray, np.ndarray]:
    horses, images, masks = context.load("weizmann_horses/horses.npz"), [], []
    position = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in SHAPE), indexing="ij"), -1)
    for image, mask, (h, w) in zip(horses["images"], horses["masks"], horses["sizes"], strict=True):
        zoom = SHAPE[0] / h, SHAPE[1] / w
        colours = ndimage.zoom(image[:h, :w] / 64 - 2, (*zoom, 1), order=1)
        images.append(np.concatenate([colours, position], -1))
        masks.append(ndimage.zoom(mask[:h, :w], zoom, order=0, mode="nearest").ravel())
    return np.float32(images), np.array(masks, int)


def network(layers: list, x: jax.Array) -> jax.Array:
    for weights, bias in layers[:-1]:
        framed = jnp.pad(x, ((1, 1), (1, 1), (0, 0)), "edge")
        patches = [framed[i : i + SHAPE[0], j : j + SHAPE[1]] for i in range(3) for j in range(3)]
        x = jax.nn.relu(jnp.concatenate(patches, -1) @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def per_pixel(layers: list, x: jax.Array) -> dict:
    return {"unary": network(layers, x)[..., :2].reshape(-1, 2)}


def with_grid(layers: list, x: jax.Array) -> dict:
    out = network(layers, x)
    horizontal, vertical = (1 + w.reshape(-1, 1, 1) for w in (out[:, :-1, 2], out[:-1, :, 3]))
    return {
        "unary": out[..., :2].reshape(-1, 2),
        "horizontal": horizontal * jnp.eye(2),
        "vertical": vertical * jnp.eye(2),
    }


def run(context: Context) -> Iterator[str]:
    images, masks = load(context)
    start = [init_mlp([9 * c, WIDTH], seed)[0] for seed, c in enumerate((5, WIDTH, WIDTH))]
    start.append((np.zeros((WIDTH, 4)), np.zeros(4)))
    loose, grid = lsp.factor_graph([2] * masks.shape[1]), lsp.grid(SHAPE, 2)
    unrolled = lsp.Solver(unroll=5)
    methods = {
        "no edges": (per_pixel, loose, {}, lsp.Solver()),
        "grid, likelihood": (
            with_grid,
            grid,
            {"sweeps_per_step": 5, "solver": lsp.Solver(20, 1e-3)},
            lsp.Solver(100, 1e-3),
        ),
        "grid, marginal loss": (
            with_grid,
            grid,
            {"criterion": "marginals", "solver": unrolled},
            unrolled,
        ),
    }
    adam, rows = schedule(400, 1e-2), []
    figure = Figure(figsize=(9, 5), layout="constrained")
    columns = figure.subplots(3, 5).T
    for axes, (name, (model, graph, options, solver)) in zip(
        columns[2:], methods.items(), strict=True
    ):
        rows.append([name])
        for share in 0.0, 0.9:
            data = lsp.dataset(graph, images[:200], hide(masks[:200], share))
            fit, seconds = timed(lsp.train, model, start, data, batch_size=8, **options, **adam)
            marginals = lsp.predict_marginals(
                model, fit.params, lsp.dataset(graph, images[200:]), solver=solver
            )
            rows[-1] += [f"{accuracy(np.argmax(marginals, -1), masks[200:]):.1%}", f"{seconds:.0f}"]
        for ax, beliefs in zip(axes, marginals, strict=False):
            lsp.plot_beliefs(beliefs, SHAPE, ax=ax)
    for left, right, image, mask in zip(*columns[:2], images[200:], masks[200:], strict=False):
        left.imshow(np.clip(image[..., :3] / 4 + 0.5, 0, 1))
        left.set_axis_off()
        lsp.plot_beliefs(np.eye(2)[mask], SHAPE, ax=right)
    for axes, title in zip(columns, ["test image", "truth", *methods], strict=True):
        axes[0].set_title(title)
    figure.suptitle("trained on 10% of the labels")
    yield table(
        ["", "test pixels, all labels", "seconds", "test pixels, 10% of labels", "seconds"], rows
    )
    yield context.picture(figure, "horses")
