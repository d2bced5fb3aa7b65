"""`Fit`, the result of training, and how it is assembled from the loop's last state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from latentsp.algorithms.solver import Solver
from latentsp.core.arrays import as_array, namespace, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree, static
from latentsp.core.status import nan_on_bad_input
from latentsp.learning.loop import Progress
from latentsp.learning.state import TrainState
from latentsp.model.counting import CountingArgument


@pytree
class Fit:
    """The result of `train`.

    Attributes:
        params: the trained parameters; with `validation`, those that did best on it.
        state: the rest of the run, at the same step as `params`. Pass both to `train`, to go on
            exactly from there.
        steps: the number of steps that this call took.
        status: a `Status` value.
        objective: (max_steps + 1,) the regularised objective at the start and after each step; the
            last value repeats after a stop. A minibatch's value is scaled up to the whole data set.
            If the default optimizer starts at a higher temperature and lowers it, only the first
            and last values are sure to be at `temperature`. Outside `jit`, a run with minibatches,
            a stream or dropout and with `max_steps=None` has (steps + 1,) values.
        validation: the mean held-out loss at each check; empty without `validation`.
        temperature, counting: as given to `train`.
        solver: as given to `train`; or the default one of `criterion="marginals"`.
        is_exact: whether inference without the labels (the free problem) was exact for every
            example.
        allows_exact: whether the run could solve loopy graphs exactly. It cannot if it names any
            counting numbers, or resumes from a state that could not.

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
    temperature: Any = np.float32(1)
    solver: Solver | None = None
    is_exact: bool = static(default=False)
    # `counting` is held in two fields, because only a static one can take a string through `jit`.
    counting_name: str | None = static(default=None)
    counting_arrays: dict[str, Array] | None = None

    __repr__ = brief_repr

    @property
    def counting(self) -> CountingArgument:
        return self.counting_name or self.counting_arrays

    @property
    def allows_exact(self) -> bool:
        return self.state.allows_exact


def with_settings(
    fit: Fit,
    temperature: ArrayLike,
    counting: CountingArgument,
    solver: Solver | None,
    is_exact: bool,
) -> Fit:
    """The fit, with what prediction needs to know of how it was trained."""
    arrays = None
    if isinstance(counting, Mapping):
        arrays = {name: as_array(numbers, float) for name, numbers in counting.items()}
    temperature, arrays = jax.device_put((as_array(temperature, float), arrays))
    return replace(
        fit,
        temperature=temperature,
        solver=solver,
        is_exact=is_exact,
        counting_name=str(counting) if isinstance(counting, str) else None,
        counting_arrays=arrays,
    )


def make_fit(
    progress: Progress,
    state: TrainState,
    status: Array,
    values: HostOrDevice,
    validation: Sequence[float] = (),
) -> Fit:
    """The fit at the loop's carry `progress`. `values` has each step's objective, then filler."""
    first_step, step, last_value, values, status = to_host(
        (progress.first_step, state.step, progress.value, values, status)
    )
    steps = step - first_step
    is_reached = np.arange(len(values), dtype=np.int32) <= steps
    objective = namespace(step, values).where(is_reached, values, last_value)
    objective = nan_on_bad_input(status, objective)  # traced bad input could not raise
    results = steps, status, objective, np.array(validation, objective.dtype)
    # `search.variables` is the current weights, with any running statistics put back among them.
    return Fit(progress.search.variables, state, *jax.device_put(results))
