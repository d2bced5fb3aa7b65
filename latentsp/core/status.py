"""Report what went wrong as an integer in the result, because compiled code cannot raise.

Outside `jit`, `report` turns that integer into an exception or a warning.

A *penalty* is a huge negative score, such as -1e9, that stands for a hard constraint.
"""

import enum
import functools
import inspect
import os
import traceback
import warnings
from pathlib import Path

import jax
import numpy as np
from jax.typing import ArrayLike

from latentsp.core.arrays import is_concrete, namespace
from latentsp.core.axes import HostOrDevice, PyTree


class Status(enum.IntEnum):
    """The outcome of a call. Results hold it as an integer array: `result.status == Status.OK`.

    With concrete arguments the three BAD ones raise a `ValueError` instead, and the other failures
    issue a `StatusWarning`. Under `jit` the BAD ones make the values NaN.

    Attributes:
        OK: all is well.
        NOT_CONVERGED: the sweeps or the steps ran out, or rounding hides the answer.
        STALLED: no step lowers the training objective, although this is no optimum.
        INTERRUPTED: by Ctrl-C; the result is the best labelling so far, or the last step.
        NO_LABELLING: none within the hard constraints was found, although one may exist.
        INFEASIBLE: the -inf scores and the evidence forbid every labelling.
        NOT_FINITE: the training objective or its gradient is NaN or infinite.
        BAD_SCORES: the potentials hold NaN or +inf.
        BAD_LABELS: a label is out of range, `Shares` cannot be met, or training has no label.
        BAD_SETTING: an option, such as the temperature, is out of range.
        DIVERGED: the training objective ended far above its start.
        advice: for each status, a text that explains it and says what to try.

    >>> import latentsp as lsp
    >>> lsp.Status(int(lsp.infer(lsp.chain(3, 2), {}).status)).advice
    'all is well'
    """

    OK = 0
    NOT_CONVERGED = 1
    STALLED = 2
    INTERRUPTED = 3
    NO_LABELLING = 4
    INFEASIBLE = 5
    NOT_FINITE = 6
    BAD_SCORES = 7
    BAD_LABELS = 8
    BAD_SETTING = 9
    DIVERGED = 10

    @property
    def advice(self) -> str:
        """What happened, and what to try."""
        return _ADVICE[self]


_ADVICE = {
    Status.OK: "all is well",
    Status.NOT_CONVERGED: (
        "did not converge: raise max_sweeps (unroll if it is set, or max_steps in training), or "
        "loosen the tolerance. If a huge penalty must be paid, rounding may hide the other scores: "
        "use float64, or smaller penalties"
    ),
    Status.STALLED: (
        "training stopped short of an optimum, because no step lowers the objective: centre any "
        "feature that varies little about a large value, start from smaller weights, or use "
        'float64; on a loopy graph, raise sweeps_per_step or the temperature, or try "uniform"'
    ),
    Status.INTERRUPTED: "interrupted: this is the best labelling so far, or the last finished step",
    Status.NO_LABELLING: "no feasible labelling was found, although one may exist",
    Status.INFEASIBLE: "infeasible: the -inf scores and the evidence forbid every labelling",
    Status.NOT_FINITE: "the objective or its gradient is not finite: lower the learning rate",
    Status.BAD_SCORES: "the potentials hold NaN or +inf",
    Status.BAD_LABELS: "a label or evidence value is out of range, or training has no label at all",
    Status.BAD_SETTING: "a temperature, counting number, weight or regularization is out of range",
    Status.DIVERGED: "the objective ended far above its start: lower the learning rate",
}


class StatusWarning(UserWarning):
    """Issued outside `jit` for a result whose status is not OK, with that status's advice.

    >>> import warnings
    >>> import latentsp as lsp
    >>> with warnings.catch_warnings(action="error", category=lsp.StatusWarning):
    ...     lsp.exact(lsp.chain(3, 2), {"edges": [[0, -float("inf")], [0, 0]]}, [0, 1, -1])
    Traceback (most recent call last):
    latentsp.core.status.StatusWarning: exact: infeasible: ...
    """


def flag(condition: ArrayLike, status: Status) -> HostOrDevice:
    """`status` where `condition` holds, and OK elsewhere. Combine such flags with `worst`."""
    return namespace(condition).where(condition, np.int32(status), np.int32(Status.OK))


def worst(*statuses: HostOrDevice) -> HostOrDevice:
    """The status with the highest number, which is the one to report when several apply."""
    return functools.reduce(namespace(statuses).maximum, statuses)


def is_bad_input(status: HostOrDevice) -> HostOrDevice:
    """Whether the status is BAD_SCORES, BAD_LABELS or BAD_SETTING."""
    return (status >= int(Status.BAD_SCORES)) & (status <= int(Status.BAD_SETTING))


def nan_on_bad_input(status: HostOrDevice, values: PyTree) -> PyTree:
    """Turn the values into NaN if the status says that they were computed from bad input."""
    if is_concrete(status) and not is_bad_input(status):
        return values
    # Multiplying makes the gradient NaN too, where selecting would make it 0.
    nan_or_one = namespace(status).where(is_bad_input(status), np.nan, 1)
    return jax.tree.map(lambda x: x * nan_or_one.astype(x.dtype), values)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the nearest caller outside this package."""
    package = str(Path(__file__).parents[1]) + os.sep
    frames = traceback.walk_stack(inspect.currentframe())
    levels_outside = (
        level
        for level, (frame, _) in enumerate(frames, 1)
        if not frame.f_code.co_filename.startswith(package)
    )
    warnings.warn(message, category, stacklevel=next(levels_outside, 1))


def report(status: ArrayLike, where: str) -> None:
    """Raise a `ValueError` for bad input, and warn of any other failure. Do nothing if traced.

    Of an array of statuses, the worst is reported. `where` names the call, and starts the message.
    """
    if not is_concrete(status):
        return
    outcome = Status(int(np.asarray(status).max(initial=0)))
    if is_bad_input(outcome):
        raise ValueError(f"{where}: {outcome.advice}")
    if outcome != Status.OK:
        warn(f"{where}: {outcome.advice}", StatusWarning)
