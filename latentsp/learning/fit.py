"""What training returns."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from latentsp.core.arrays import namespace, to_host
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree
from latentsp.core.status import poison
from latentsp.learning.loop import Progress
from latentsp.learning.state import TrainState


@pytree
class Fit:
    """The result of `train`.

    Attributes:
        params: the trained parameters; with `validation`, those that did best on it.
        state: pass it to `train`, with `params`, to go on exactly where this run stopped. With
            `validation`, use the `Fit` that a callback got, which has the latest parameters.
        steps: how many this call took.
        status: a `Status` value.
        objective: (max_steps + 1,) Program 1 at the start and after each step; the last value
            repeats after a stop. A minibatch's value is scaled up to the whole data set. While the
            default optimizer cools, all but the first and last are at their step's temperature.
        validation: the mean held-out loss at each check; empty without `validation`.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]}, [[0, -1, 1]])
    >>> params = {"unary": np.zeros((3, 2)), "edges": np.zeros((2, 2))}
    >>> first, *_, last = lsp.train(lsp.linear, params, data).objective.tolist()
    >>> round(first, 2), last < first  # from ln 4
    (1.39, True)
    """

    params: Any
    state: TrainState
    steps: Array
    status: Array
    objective: Array
    validation: Array

    __repr__ = brief_repr


def make_fit(
    progress: Progress,
    state: TrainState,
    status: Array,
    values: Any,
    validation: Sequence[float] = (),
) -> Fit:
    """`values` holds the objective after each step so far."""
    first, step, last, values, status = to_host(
        (progress.first_step, state.step, progress.value, values, status)
    )
    so_far = np.arange(len(values), dtype=np.int32) <= step - first
    objective = poison(status, namespace(step, values).where(so_far, values, last))
    results = step - first, status, objective, np.array(validation, objective.dtype)
    return Fit(progress.search.variables, state, *jax.device_put(results))
