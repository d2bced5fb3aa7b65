"""Pairs scored by the distance between their states, whose messages need no table."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from latentsp.core import loops
from latentsp.core.arrays import at_step, namespace
from latentsp.core.axes import Axes, Entries, HostOrDevice, Incoming, OfSlots, Scalar
from latentsp.core.lanes import any_in_batch
from latentsp.core.numerics import largest
from latentsp.core.pytree import pytree, static
from latentsp.core.semirings import LogDomain, MaxPlus, Semiring, shifted, through_weights
from latentsp.factors.base import Factor
from latentsp.factors.kernels import Kernel
from latentsp.graphs.skeleton import Form, Port

MAX_MULTIPLIED = 64  # up to this many states, a matrix product beats a scan


def _far_by_scans(ring: Semiring, cutoff: int, x: Array) -> Array:
    """For each state, the total of those at least `cutoff` away, from running totals."""

    def accumulate(total: Array, entry: Array) -> tuple[Array, Array]:
        total = ring.plus(total, entry[:, None])
        return total, total[:, 0]

    start, by_state = jnp.full_like(x[:, :1], ring.zero), jnp.moveaxis(x, 1, 0)
    below, above = (
        jnp.moveaxis(loops.scan(accumulate, start, by_state, reverse=reverse)[1], 0, 1)
        for reverse in (False, True)
    )
    return ring.plus(shifted(ring, below, cutoff), shifted(ring, above, -cutoff))


def _far_quickly(ring: Semiring, cutoff: int, x: Array) -> Array:
    """`_far_by_scans`. On scores it errs, but harmlessly if near is never worse than far."""
    if isinstance(ring, MaxPlus):
        return jnp.broadcast_to(largest(x), x.shape)
    a, b = np.indices((x.shape[1],) * 2)
    is_far = (abs(a - b) >= cutoff).astype(x.dtype)

    def total(weights: Array) -> Array:
        return jnp.dot(weights.swapaxes(1, -1), is_far, precision="highest").swapaxes(1, -1)

    return through_weights(total, x, ring.temperature) if isinstance(ring, LogDomain) else total(x)


def _across(ring: Semiring, entries: Array, x: Array) -> Array:
    """The message out of one end, given the (rows, states, *lanes) message into the other."""
    cutoff, states = entries.shape[1] - 1, x.shape[1]
    if states > MAX_MULTIPLIED and not isinstance(ring, MaxPlus):
        far = _far_by_scans(ring, cutoff, x)
    elif isinstance(ring, LogDomain | MaxPlus):
        repels = any_in_batch(lax.stop_gradient(entries < entries[:, -1:]).any())
        ways = (functools.partial(way, ring, cutoff) for way in (_far_by_scans, _far_quickly))
        far = loops.cond(repels, *map(jax.checkpoint, ways), x)
    else:
        far = _far_quickly(ring, cutoff, x)
    reach = min(cutoff, states)
    near = (
        ring.times(shifted(ring, x, d), entries[:, abs(d), None]) for d in range(1 - reach, reach)
    )
    return ring.plus(*near, ring.times(far, entries[:, -1:]))


class _BandKernel(Kernel):
    is_bilinear = True

    def contract(
        self, ring: Semiring, port: Port, step: Scalar, entries: Array, inputs: Array
    ) -> OfSlots:
        return _across(ring, at_step(entries, step), inputs[:, 0])


class _ByDistance(Factor):
    """Entry d is the score at distance d, and the last one holds for all greater distances."""

    def _multiples(self) -> np.ndarray:
        """The entries for a weight of 1."""
        raise NotImplementedError

    def _row_shape(self, shape: Axes) -> Axes:
        return ()

    def _check(self, shape: Axes) -> None:
        if len(shape) != 2:
            raise ValueError(f"{type(self).__name__} does not fit factors of arity {len(shape)}")

    def _entries(self, parameters: HostOrDevice) -> Entries:
        multiples = self._multiples()[None].astype(parameters.dtype)
        return namespace(parameters).where(multiples == 0, 0, parameters[:, None]) * multiples

    def _gradient(self, of_entries: Entries, row_shape: Axes) -> HostOrDevice:
        return (of_entries * self._multiples()[None].astype(of_entries.dtype)).sum(1)

    def _entry_of(self, states: HostOrDevice, count: int) -> HostOrDevice:
        return abs(states[..., 0] - states[..., 1]).clip(max=count - 1)

    def _messages(self, ring: Semiring, entries: Entries, incoming: Incoming) -> Incoming:
        across = functools.partial(_across, ring, entries)
        return jax.vmap(across, 1, 1)(incoming[:, ::-1])

    def _across(self, entries: Array, given: Array, is_first: Array) -> Array:
        return _across(MaxPlus(), entries[None], given[None])[0]

    def _kernel(self, form: Form, port: int) -> Kernel:
        return _BandKernel()


@pytree
class Potts(_ByDistance):
    """Potentials for a group of pairs: `weight` where the two states are equal, otherwise 0.

    Give it in place of the group's tables. Its marginals are a `Potts` of each factor's probability
    of agreeing. Another arity or shape raises a `ValueError` where it is used.

    Attributes:
        weight: a scalar or (F,), of either sign.

    >>> import latentsp as lsp
    >>> lsp.exact(lsp.chain(3, 2), {"edges": lsp.Potts(-1.0)}, [0, -1, -1]).labels.tolist()
    [0, 1, 0]
    """

    weight: ArrayLike

    def _multiples(self) -> np.ndarray:
        return np.array([1, 0])


@pytree
class TruncatedLinear(_ByDistance):
    """Potentials for a group of pairs: `-weight * min(|a - b|, cutoff)` for states a and b.

    Give it in place of the group's tables. Its marginals are a `TruncatedLinear` of each factor's
    expected score at weight 1. Another arity or shape raises a `ValueError` where it is used.

    Attributes:
        weight: a finite scalar or (F,), of either sign.
        cutoff: a fixed positive integer. A message's cost grows with it.

    >>> import latentsp as lsp
    >>> smooth = {"edges": lsp.TruncatedLinear(0.5, cutoff=3)}
    >>> float(lsp.exact(lsp.chain(3, 9), smooth, [0, 1, 8]).score)  # -0.5 × (1 + 3)
    -2.0
    """

    weight: ArrayLike
    cutoff: int = static()

    def _multiples(self) -> np.ndarray:
        return -np.arange(self.cutoff + 1)

    def _check(self, shape: Axes) -> None:
        super()._check(shape)
        if not (isinstance(self.cutoff, int | np.integer) and self.cutoff >= 1):
            raise ValueError("cutoff must be a positive integer")

    def _is_bad(self, parameters: Any) -> HostOrDevice:
        return ~(abs(parameters) < np.inf)
