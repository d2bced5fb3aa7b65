"""Factors scored by how many of their variables are not in state 0.

A variable is *off* in state 0 and *on* in any other. A factor's *entries* are its scores for the
counts 0, 1, ..., M of variables that are on, where the last count stands for M or more. Messages
come from a forward and a backward recursion over the variables, whose state is the count so far.
They are computed in a semiring, `ring`, so that one code serves sum-product and max-product.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from latentsp.core import loops
from latentsp.core.axes import Axes, Entries, HostOrDevice, Incoming
from latentsp.core.pytree import pytree
from latentsp.core.semirings import Semiring, shifted
from latentsp.factors.base import Factor
from latentsp.factors.constraints import Constraint, as_bits


def _next_count(x: Array) -> Array:
    """At each count on the last axis, x at the next count. The last count is its own successor."""
    return jnp.concatenate([x[..., 1:], x[..., -1:]], -1)


def _totals_by_count(ring: Semiring, entries: Entries, incoming: Incoming) -> tuple[Array, Array]:
    """The forward and backward totals of the incoming messages, each (factors, positions, counts).

    before[f, j, c] is the total over the states of the variables before position j in which c are
    on. after[f, j, c] is the total over the states of the variables after j, times the entry of the
    final count, if c variables are on up to and including j.
    """
    # With a single state no variable can be on, which is the value `ring.zero`.
    on_states = incoming[..., 1:] if incoming.shape[2] > 1 else jnp.full_like(incoming, ring.zero)
    # Each variable's value for being off and for being on, as (positions, factors, 1) to scan over.
    off = incoming[..., 0].T[..., None]
    on = ring.total(on_states, 2).T[..., None]
    last = jnp.broadcast_to(entries, (len(incoming), entries.shape[1]))
    first = jnp.full_like(last, ring.zero).at[:, 0].set(ring.one)

    def forward(before: Array, variable: tuple[Array, Array]) -> tuple[Array, Array]:
        if_off, if_on = variable
        # A variable that is on shifts each count up by one, except that the last stays where it is.
        capped = jnp.full_like(before, ring.zero).at[:, -1].set(before[:, -1])
        raised = (ring.times(x, if_on) for x in (shifted(ring, before, 1), capped))
        return ring.plus(ring.times(before, if_off), *raised), before

    def backward(after: Array, variable: tuple[Array, Array]) -> tuple[Array, Array]:
        if_off, if_on = variable
        raised = ring.times(_next_count(after), if_on)
        return ring.plus(ring.times(after, if_off), raised), after

    before = loops.scan(forward, first, (off, on))[1]
    after = loops.scan(backward, last, (off, on), reverse=True)[1]
    return before.swapaxes(0, 1), after.swapaxes(0, 1)


class _AllowedCounts:
    """A hard constraint on how many of the variables in `scope` are on, that is, not in state 0."""

    def __init__(self, scope: Sequence[int], allowed: np.ndarray) -> None:
        self.scope = scope
        entry_of_count = np.minimum(np.arange(len(scope) + 1), len(allowed) - 1)
        self.counts = as_bits(allowed[entry_of_count])  # bit c is set if the count c is allowed

    def revise(self, domains: list[int]) -> list[int]:
        """Remove the states that lead to no allowed count, for the search for a feasible labelling.

        A variable's *domain* is an integer whose bit k is set if state k is still possible.
        """
        on = sum(not d & 1 for d in domains)  # these have lost state 0
        undecided = sum(d & 1 and d > 1 for d in domains)  # these can still be either off or on
        # Bit k is set if the count is allowed when exactly k of the undecided variables are on.
        reachable = (self.counts >> on) & ((2 << undecided) - 1)
        if not reachable:
            return [0] * len(domains)
        may_be_off = reachable & ((1 << undecided) - 1)  # some such k leaves one of them off
        may_be_on = reachable >> 1  # some such k is above 0
        keep = (1 if may_be_off else 0) | (~1 if may_be_on else 0)  # state 0, and all the others
        return [d & keep if d & 1 and d > 1 else d for d in domains]


@pytree
class Cardinality(Factor):
    """Potentials that depend only on how many of a factor's variables are not in state 0.

    Give it in place of a group's tables. All of a factor's messages together cost arity × M. Its
    marginals are a `Cardinality` of each count's probability. Scores of another shape raise a
    `ValueError` where it is used.

    Attributes:
        scores: (M + 1,), or (F, M + 1) for the group's F factors: the score of each count from 0.
            The last stands for M or more.

    >>> import latentsp as lsp
    >>> graph = lsp.factor_graph([2] * 3, {"all": [(0, 1, 2)]})
    >>> lsp.exact(graph, {"all": lsp.Cardinality([0, 0, 5, 0])}, [0, -1, -1]).labels.tolist()
    [0, 1, 1]
    """

    scores: ArrayLike

    @classmethod
    def at_most_one(cls) -> "Cardinality":
        """The constraint that at most one variable is not in state 0.

        Returns:
            A `Cardinality` for factors of any arity.

        >>> import latentsp as lsp
        >>> lsp.Cardinality.at_most_one().scores.tolist()
        [0.0, 0.0, -inf]
        """
        return cls(np.array([0, 0, -np.inf], np.float32))

    @classmethod
    def exactly_one(cls) -> "Cardinality":
        """The constraint that exactly one variable is not in state 0.

        Returns:
            A `Cardinality` for factors of any arity.

        >>> import latentsp as lsp
        >>> lsp.Cardinality.exactly_one().scores.tolist()
        [-inf, 0.0, -inf]
        """
        return cls(np.array([-np.inf, 0, -np.inf], np.float32))

    @classmethod
    def at_least_one(cls) -> "Cardinality":
        """The constraint that some variable is not in state 0: a logical OR.

        Returns:
            A `Cardinality` for factors of any arity.

        >>> import latentsp as lsp
        >>> lsp.Cardinality.at_least_one().scores.tolist()
        [-inf, 0.0]
        """
        return cls(np.array([-np.inf, 0], np.float32))

    # The hooks of `Factor`, which the algorithms call. `shape` is that of one factor's dense table.

    def _row_shape(self, shape: Axes) -> Axes:
        """The shape of one factor's scores, (M + 1,), whatever its arity."""
        return np.shape(self.scores)[-1:]

    def _check(self, shape: Axes) -> None:
        if self._row_shape(shape) in ((), (0,)):
            raise ValueError("Cardinality needs a score for each count")

    def _entry_of(self, states: HostOrDevice, count: int) -> HostOrDevice:
        """Which of the `count` entries each (..., positions) joint state takes."""
        return (states > 0).sum(-1, dtype=np.int32).clip(max=count - 1)

    def _messages(self, ring: Semiring, entries: Entries, incoming: Incoming) -> Incoming:
        """The (factors, positions, states) messages to the variables, from those that they send."""
        before, after = _totals_by_count(ring, entries, incoming)
        # A variable that is off passes the count on unchanged. In any other state it adds one.
        off = ring.total(ring.times(before, after), 2)
        on = ring.total(ring.times(before, _next_count(after)), 2)
        return jnp.stack([off] + [on] * (incoming.shape[2] - 1), 2)

    def _constraint(self, scope: Sequence[int], shape: Axes, allowed: np.ndarray) -> Constraint:
        """One factor as a hard constraint, given a flag for each entry that is `allowed`."""
        return _AllowedCounts(scope, allowed)
