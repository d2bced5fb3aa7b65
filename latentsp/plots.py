"""Plots of training and of beliefs. They need matplotlib, which the extra "plot" installs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:  # matplotlib and scikit-learn are optional
    from matplotlib.axes import Axes
    from sklearn.base import BaseEstimator

    from latentsp.learning.fit import Fit


def _axes(ax: Axes | None) -> Axes:
    """The given axes, or else those of a new figure."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError('plots need matplotlib: install the "plot" extra') from None
    return pyplot.subplots()[1]


def plot_objective(fit: Fit | BaseEstimator, *, ax: Axes | None = None) -> Axes:
    """Draw the objective of a training run against the step.

    Args:
        fit: a `Fit`, or a fitted estimator.
        ax: matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes. The scale is logarithmic if every value is positive.

    Raises:
        ImportError: without matplotlib, which the extra "plot" installs.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]}, [[0, -1, 1]])
    >>> params = {"unary": np.zeros((3, 2)), "edges": np.zeros((2, 2))}
    >>> lsp.plot_objective(lsp.train(lsp.linear, params, data)).get_ylabel()
    'objective'
    """
    values = fit.objective_ if hasattr(fit, "objective_") else fit.objective[: int(fit.steps) + 1]
    ax = _axes(ax)
    ax.plot(np.asarray(values))
    ax.set(xlabel="step", ylabel="objective", yscale="log" if np.min(values) > 0 else "linear")
    return ax


def plot_beliefs(
    marginals: ArrayLike, shape: tuple[int, int] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw each pixel as its states' colours, mixed by belief.

    Args:
        marginals: (height, width, K) for K states, or (height × width, K) with `shape`.
        shape: (height, width).
        ax: matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if the marginals have neither form.
        ImportError: without matplotlib, which the extra "plot" installs.

    >>> import latentsp as lsp
    >>> marginals = lsp.exact(lsp.grid((2, 2), 2), {}, [0, -1, -1, 1]).marginals["unary"]
    >>> lsp.plot_beliefs(marginals, (2, 2)).figure.savefig("beliefs.png")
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
    # Mix each colour's difference from white, so that a pixel with no belief at all is white.
    ax.imshow(np.clip(1 - beliefs @ (1 - colours[:, :3]), 0, 1), interpolation="nearest")
    ax.set_axis_off()
    return ax
