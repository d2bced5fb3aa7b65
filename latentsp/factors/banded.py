"""Factors on two variables that are scored by the distance |a - b| between their states.

A factor's *entries* are its scores at the distances 0, 1, ..., cutoff, and the last one also holds
for every greater distance. For a given state, the other variable's states are *near* if they are
less than the cutoff away, and *far* otherwise. All far states have one score, so a message needs
only their total and a few near terms, and never a full table.

Messages are computed in a semiring, `ring`: `Probabilities` is sum-product on exponentiated scores,
`LogDomain` is sum-product on the scores themselves, and `MaxPlus` is max-product on them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from latentsp.core import loops
from latentsp.core.arrays import at_step, namespace
from latentsp.core.axes import Axes, Entries, HostOrDevice, Incoming, OfSlots, Scalar
from latentsp.core.lanes import any_in_batch
from latentsp.core.numerics import largest, over_first
from latentsp.core.pytree import pytree, static
from latentsp.core.semirings import (
    LogDomain,
    MaxPlus,
    Semiring,
    shifted,
    softmax_over_first,
    through_weights,
)
from latentsp.factors.base import Factor
from latentsp.factors.kernels import Kernel
from latentsp.graphs.skeleton import Form, Port

# Up to this many states, the far totals are quicker by a matrix product than by scans.
MAX_STATES_FOR_MATMUL = 64


def _far_by_scans(ring: Semiring, cutoff: int, x: Array) -> Array:
    """For each state on axis 1, the semiring's total of x over the states at least `cutoff` away.

    It joins a running total from the lowest state up with one from the highest state down.
    """

    def accumulate(total: Array, value: Array) -> tuple[Array, Array]:
        total = ring.plus(total, value[:, None])
        return total, total[:, 0]

    start, by_state = jnp.full_like(x[:, :1], ring.zero), jnp.moveaxis(x, 1, 0)
    below, above = (
        jnp.moveaxis(loops.scan(accumulate, start, by_state, reverse=reverse)[1], 0, 1)
        for reverse in (False, True)
    )
    # State k reads below[k - cutoff] and above[k + cutoff], or `ring.zero` beyond either end.
    return ring.plus(shifted(ring, below, cutoff), shifted(ring, above, -cutoff))


def _far_quickly(ring: Semiring, cutoff: int, x: Array) -> Array:
    """The totals of x over each state's far states, without a scan.

    In `Probabilities` this is exact. In `MaxPlus` it counts the near states as far ones too, and in
    `LogDomain` a far total underflows if it is tiny beside a near state. Neither error changes the
    message, provided that no near distance scores less than the far ones.
    """
    if isinstance(ring, MaxPlus):
        return jnp.broadcast_to(largest(x), x.shape)
    a, b = np.indices((x.shape[1],) * 2)
    is_far = (abs(a - b) >= cutoff).astype(x.dtype)

    def total(weights: Array) -> Array:
        return jnp.dot(weights.swapaxes(1, -1), is_far, precision="highest").swapaxes(1, -1)

    # `through_weights` exponentiates the scores, applies `total`, and takes the logarithm again.
    return through_weights(total, x, ring.temperature) if isinstance(ring, LogDomain) else total(x)


def _message_across(ring: Semiring, entries: Array, x: Array) -> Array:
    """The message out of one end of each factor, given the message x into its other end.

    x and the result are (factors, states, ...), and `entries` is (factors or 1, cutoff + 1, ...).
    """
    cutoff, states = entries.shape[1] - 1, x.shape[1]
    if states > MAX_STATES_FOR_MATMUL and not isinstance(ring, MaxPlus):
        far = _far_by_scans(ring, cutoff, x)
    elif isinstance(ring, LogDomain | MaxPlus):
        # The quick totals are wrong if some near distance scores less than the far ones. One test
        # covers all the examples of a `vmap`, which would otherwise run both branches.
        is_repulsive = any_in_batch(lax.stop_gradient(entries < entries[:, -1:]).any())
        by_scans = jax.checkpoint(functools.partial(_far_by_scans, ring, cutoff))
        quickly = jax.checkpoint(functools.partial(_far_quickly, ring, cutoff))
        far = loops.cond(is_repulsive, by_scans, quickly, x)
    else:
        far = _far_quickly(ring, cutoff, x)
    # Each offset d to a near state adds one term: x shifted by d, times the entry at distance |d|.
    reach = min(cutoff, states)
    near = (
        ring.times(shifted(ring, x, d), entries[:, abs(d), None]) for d in range(1 - reach, reach)
    )
    return ring.plus(*near, ring.times(far, entries[:, -1:]))


class _BandKernel(Kernel):
    """For the message-passing loop: computes the message to one end of a factor, and not both."""

    is_bilinear = True  # linear in the entries and the inputs, so the loop may use `Probabilities`

    def contract(
        self, ring: Semiring, port: Port, step: Scalar, entries: Array, inputs: Array
    ) -> OfSlots:
        """The (messages, states, problems) messages that the loop's iteration `step` updates.

        `entries` has a first axis of iterations, and `inputs` is (messages, 1, states, problems).
        """
        from_other_end = inputs[:, 0]
        return _message_across(ring, at_step(entries, step), from_other_end)


class _ByDistance(Factor):
    """A factor on two variables whose one parameter, its weight, scales a function of distance.

    Entry d is the score at distance d, and the last entry holds for all greater distances too.
    Apart from `_multiples`, the methods are the hooks of `Factor`, which the algorithms call.
    """

    def _multiples(self) -> np.ndarray:
        """The entries for a weight of 1."""
        raise NotImplementedError

    def _row_shape(self, shape: Axes) -> Axes:
        """The shape of one factor's parameters: the weight is a scalar."""
        return ()

    def _check(self, shape: Axes) -> None:
        if len(shape) != 2:
            raise ValueError(f"{type(self).__name__} does not fit factors of arity {len(shape)}")

    def _entries(self, parameters: HostOrDevice) -> Entries:
        """The (factors, cutoff + 1) scores, from the (factors,) weights."""
        multiples = self._multiples()[None].astype(parameters.dtype)
        # A weight of -inf times a multiple of 0 must be 0, and not NaN.
        return namespace(parameters).where(multiples == 0, 0, parameters[:, None]) * multiples

    def _gradient(self, of_entries: Entries, row_shape: Axes) -> HostOrDevice:
        """The transpose of `_entries`: from the entries' probabilities, the expected multiple."""
        return (of_entries * self._multiples()[None].astype(of_entries.dtype)).sum(1)

    def _entry_of(self, states: HostOrDevice, count: int) -> HostOrDevice:
        """Which of the `count` entries each (..., 2) pair of states takes."""
        return abs(states[..., 0] - states[..., 1]).clip(max=count - 1)

    def _messages(self, ring: Semiring, entries: Entries, incoming: Incoming) -> Incoming:
        """The (factors, 2, states) messages out of both ends, from those into both ends."""
        # Reversing the two positions gives each end the message that entered at the other.
        across = functools.partial(_message_across, ring, entries)
        return jax.vmap(across, 1, 1)(incoming[:, ::-1])

    def _across(self, entries: Array, given: Array, is_first: Array) -> Array:
        """The (states, factors) max-product message out of one end, from that `given` the other."""
        # Distance is symmetric, so it does not matter whether the given end `is_first`.
        return _message_across(MaxPlus(), entries[None], given[None])[0]

    def _kernel(self, form: Form, port: int) -> Kernel:
        """The code that the message-passing loop runs for these factors."""
        return _BandKernel()


@pytree
class Potts(_ByDistance):
    """Potentials for a group of pairs: `weight` where the two states are equal, otherwise 0.

    Give it in place of the group's tables. Its marginals are a `Potts` of each factor's probability
    of agreeing. Another arity or shape raises a `ValueError` where it is used.

    Attributes:
        weight: a scalar, or (F,) for the group's F factors, of either sign.

    >>> import latentsp as lsp
    >>> lsp.exact(lsp.chain(3, 2), {"edges": lsp.Potts(-1.0)}, [0, -1, -1]).labels.tolist()
    [0, 1, 0]
    """

    weight: ArrayLike

    def _multiples(self) -> np.ndarray:
        return np.array([1, 0])

    def _read(
        self, temperature: Array, entries: Array, incoming: Array
    ) -> tuple[Array, Array, Array | tuple[Array, ...]]:
        """Each factor's soft maximum, its entries' beliefs, and its marginal at each end.

        The base class differentiates the soft maximum, which takes far more time and memory. Here
        one softmax chooses the first end's state, and whether the second end agrees with it. Every
        array ends in the axes (lanes, factors).
        """
        first, second = incoming
        # If the ends differ, the second has its own distribution p with the first's state taken
        # out. Taking out the likeliest state could leave only rounding, so that case has its own p.
        p, total = softmax_over_first(second, temperature)
        states = np.arange(len(p), dtype=p.dtype)[:, None, None]
        is_highest = second == over_first(lax.max, second)[None]
        is_best = states == over_first(lax.max, jnp.where(is_highest, states, 0))[None]
        p_of_rest, total_of_rest = softmax_over_first(
            jnp.where(is_best, -jnp.inf, second), temperature
        )
        others = jnp.where(
            is_best, total_of_rest[None], total[None] + temperature[None] * jnp.log1p(-p)
        )

        scores = [first + second + entries[:1], first + others + entries[1:]]
        choices, totals = softmax_over_first(jnp.concatenate(scores), temperature)
        agrees, differs = jnp.split(choices, 2)

        def all_states(x: Array) -> Array:
            return over_first(lax.add, x)[None]

        renormalised = jnp.where(is_best, 0, differs / (1 - p))
        second_differs = p * (all_states(renormalised) - renormalised)
        second_differs += p_of_rest * all_states(jnp.where(is_best, differs, 0))
        beliefs = jnp.concatenate([all_states(agrees), all_states(differs)])
        return totals, beliefs, (agrees + differs, agrees + second_differs)


@pytree
class TruncatedLinear(_ByDistance):
    """Potentials for a group of pairs: `-weight * min(|a - b|, cutoff)` for states a and b.

    Give it in place of the group's tables. Its marginals are a `TruncatedLinear` of each factor's
    expected score at weight 1. Another arity or shape raises a `ValueError` where it is used.

    Attributes:
        weight: a scalar, or (F,) for the group's F factors. It is finite, of either sign.
        cutoff: a fixed positive integer. A message's cost grows with it.

    >>> import latentsp as lsp
    >>> smooth = {"edges": lsp.TruncatedLinear(0.5, cutoff=3)}
    >>> float(lsp.exact(lsp.chain(3, 9), smooth, [0, 1, 8]).score)  # -0.5 × (1 + 3)
    -2.0
    """

    weight: ArrayLike
    cutoff: int = static()  # not a leaf of the pytree, since it sets the number of entries

    def _multiples(self) -> np.ndarray:
        return -np.arange(self.cutoff + 1)

    def _check(self, shape: Axes) -> None:
        super()._check(shape)
        if not (isinstance(self.cutoff, int | np.integer) and self.cutoff >= 1):
            raise ValueError("cutoff must be a positive integer")

    def _is_bad(self, parameters: HostOrDevice) -> HostOrDevice:
        """The weight must be finite: the entries negate it, so -inf would give scores of +inf."""
        return ~(abs(parameters) < np.inf)
