"""What went wrong, as a value that survives `jit`."""

import enum
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


class Status(enum.IntEnum):
    """The outcome of a call. Results hold it as an integer array: `result.status == Status.OK`."""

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

    @property
    def advice(self) -> str:
        """What happened, and what to try."""
        return _ADVICE[self]


_ADVICE = {
    Status.OK: "all is well",
    Status.NOT_CONVERGED: (
        "did not converge: raise max_sweeps (or max_steps in training), or loosen the tolerance"
    ),
    Status.STALLED: (
        "training stopped because no step lowers the objective while the messages have not "
        'converged: raise sweeps_per_step or the temperature, or try counting="uniform"'
    ),
    Status.INTERRUPTED: "interrupted: this is the last finished step, and its state can resume",
    Status.NO_LABELLING: "no feasible labelling was found, although one may exist",
    Status.INFEASIBLE: "infeasible: the -inf scores and the evidence forbid every labelling",
    Status.NOT_FINITE: "the objective or its gradient is not finite: lower the learning rate",
    Status.BAD_SCORES: "the potentials hold NaN or +inf",
    Status.BAD_LABELS: "a label or evidence value is out of range",
    Status.BAD_SETTING: "a temperature, counting number, weight or regularization is out of range",
}


class StatusWarning(UserWarning):
    """A result whose status is not OK, outside `jit`."""


def flag(condition: ArrayLike, status: Status) -> jax.Array:
    """`status` where `condition` holds. Combine flags with `worst`."""
    return jnp.where(condition, jnp.int32(status), jnp.int32(Status.OK))


@jax.jit
def worst(*statuses: jax.Array) -> jax.Array:
    return jnp.stack(statuses).max(0)


def is_concrete(*trees: object) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def report(status: ArrayLike, where: str) -> None:
    """Raise for a bad value and warn for any other trouble, unless the status is traced."""
    if not is_concrete(status):
        return
    outcome = Status(int(np.asarray(status).max(initial=0)))
    if outcome >= Status.BAD_SCORES:
        raise ValueError(f"{where}: {outcome.advice}")
    if outcome != Status.OK:
        warnings.warn(f"{where}: {outcome.advice}", StatusWarning, stacklevel=3)
