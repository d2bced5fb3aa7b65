"""When to stop passing messages."""

import numpy as np

from latentsp.core.arrays import as_array, is_concrete
from latentsp.core.axes import HostOrDevice
from latentsp.core.pytree import pytree, static


@pytree
class Solver:
    """When to stop passing messages. Changing the first two fields does not recompile.

    Exact inference, as on a forest, ignores it. A field that is out of range raises a `ValueError`
    where the solver is used, or sets a status if it is traced.

    Attributes:
        max_sweeps: the most sweeps to take; a sweep updates every message once.
        tolerance: stop once no belief differs from a factor's marginal by more than this. With 0,
            exactly `max_sweeps` sweeps are taken, with no cooling from a higher temperature;
            expect the status NOT_CONVERGED.
        unroll: if given, take exactly this many plain sweeps instead, and differentiate marginals
            through them. Otherwise marginals are differentiated implicitly, at the fixed point.

    >>> import latentsp as lsp
    >>> solver = lsp.Solver(max_sweeps=100, tolerance=1e-3)
    >>> int(lsp.infer(lsp.chain(3, 2), {}, solver=solver).sweeps)  # a chain needs only one
    1
    """

    max_sweeps: HostOrDevice = 2000  # an int, or a scalar array
    tolerance: HostOrDevice = 1e-4  # a float, or a scalar array
    unroll: int | None = static(default=None)


DEFAULT_SOLVER = Solver()


def check_solver(solver: Solver) -> Solver:
    """Check each field that is not traced, and make the first two arrays of fixed types."""
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be a Solver; got {type(solver).__name__}")
    if is_concrete(solver.max_sweeps) and not (
        np.asarray(solver.max_sweeps).dtype.kind in "iu" and 1 <= solver.max_sweeps < 2**31
    ):
        raise ValueError(f"max_sweeps must be a positive integer; got {solver.max_sweeps}")
    if is_concrete(solver.tolerance) and not solver.tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more; got {solver.tolerance}")
    if solver.unroll is not None and not (isinstance(solver.unroll, int) and solver.unroll >= 1):
        raise ValueError(f"unroll must be a positive integer; got {solver.unroll}")
    sweeps, tolerance = as_array(solver.max_sweeps, np.int32), as_array(solver.tolerance, float)
    return Solver(sweeps, tolerance, solver.unroll)
