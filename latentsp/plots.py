"""Plots of training and of beliefs. They need the extra "plot"."""

from typing import Any

import numpy as np


def _axes(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError('plots need matplotlib: install the "plot" extra') from None
    return pyplot.subplots()[1]


def plot_objective(fit: Any, *, ax: Any = None) -> Any:
    """Draw the objective of a `Fit` or a fitted estimator against the step. Returns the axes."""
    values = fit.objective_ if hasattr(fit, "objective_") else fit.objective[: int(fit.steps) + 1]
    ax = _axes(ax)
    ax.plot(np.asarray(values))
    ax.set(xlabel="step", ylabel="objective", yscale="log" if np.min(values) > 0 else "linear")
    return ax


def plot_beliefs(marginals: Any, shape: tuple[int, int] | None = None, *, ax: Any = None) -> Any:
    """Draw each pixel as its states' colours, mixed by belief. Returns the axes.

    `marginals` is (height, width, K), or (height × width, K) with `shape`.
    """
    beliefs = np.asarray(marginals)
    if shape is not None and beliefs.ndim == 2 and len(beliefs) == shape[0] * shape[1]:
        beliefs = beliefs.reshape(*shape, -1)
    if beliefs.ndim != 3:
        raise ValueError(
            f"expected (height, width, K) marginals, or (N, K) and their shape; got {beliefs.shape}"
        )
    ax = _axes(ax)
    from matplotlib import colormaps

    states = beliefs.shape[2]
    colours = (
        colormaps["tab10"](np.arange(states))
        if states <= 10
        else colormaps["turbo"](np.linspace(0, 1, states))
    )
    # A pixel with no belief at all is white.
    ax.imshow(np.clip(1 - beliefs @ (1 - colours[:, :3]), 0, 1), interpolation="nearest")
    ax.set_axis_off()
    return ax
