"""Factors scored by how many of their variables are not in state 0."""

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
    return jnp.concatenate([x[..., 1:], x[..., -1:]], -1)


def _totals_by_count(ring: Semiring, entries: Entries, incoming: Incoming) -> tuple[Array, Array]:
    """(factors, positions, counts): of the variables before each position, and of those after."""
    rest = incoming[..., 1:] if incoming.shape[2] > 1 else jnp.full_like(incoming, ring.zero)
    off, on = incoming[..., 0].T[..., None], ring.total(rest, 2).T[..., None]
    last = jnp.broadcast_to(entries, (len(incoming), entries.shape[1]))
    first = jnp.full_like(last, ring.zero).at[:, 0].set(ring.one)

    def forward(before: Array, scores: tuple[Array, Array]) -> tuple[Array, Array]:
        capped = jnp.full_like(before, ring.zero).at[:, -1].set(before[:, -1])
        raised = (ring.times(y, scores[1]) for y in (shifted(ring, before, 1), capped))
        return ring.plus(ring.times(before, scores[0]), *raised), before

    def backward(after: Array, scores: tuple[Array, Array]) -> tuple[Array, Array]:
        raised = ring.times(_next_count(after), scores[1])
        return ring.plus(ring.times(after, scores[0]), raised), after

    before = loops.scan(forward, first, (off, on))[1]
    after = loops.scan(backward, last, (off, on), reverse=True)[1]
    return before.swapaxes(0, 1), after.swapaxes(0, 1)


class _AllowedCounts:
    def __init__(self, scope: Sequence[int], allowed: np.ndarray) -> None:
        self.scope = scope
        self.counts = as_bits(allowed[np.minimum(np.arange(len(scope) + 1), len(allowed) - 1)])

    def revise(self, domains: list[int]) -> list[int]:
        on, undecided = sum(not d & 1 for d in domains), sum(d & 1 and d > 1 for d in domains)
        reachable = (self.counts >> on) & ((2 << undecided) - 1)
        keep = (1 if reachable & ((1 << undecided) - 1) else 0) | (-2 if reachable >> 1 else 0)
        return [0 if not reachable else d & keep if d & 1 and d > 1 else d for d in domains]


@pytree
class Cardinality(Factor):
    """Potentials that depend only on how many of a factor's variables are not in state 0.

    Give it in place of a group's tables. All of a factor's messages together cost arity × M. Its
    marginals are a `Cardinality` of each count's probability. Scores of another shape raise a
    `ValueError` where it is used.

    Attributes:
        scores: (M + 1,) or (F, M + 1): the score of each count. The last stands for M or more.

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

    def _row_shape(self, shape: Axes) -> Axes:
        return np.shape(self.scores)[-1:]

    def _check(self, shape: Axes) -> None:
        if self._row_shape(shape) in ((), (0,)):
            raise ValueError("Cardinality needs a score for each count")

    def _entry_of(self, states: HostOrDevice, count: int) -> HostOrDevice:
        return (states > 0).sum(-1, dtype=np.int32).clip(max=count - 1)

    def _messages(self, ring: Semiring, entries: Entries, incoming: Incoming) -> Incoming:
        before, after = _totals_by_count(ring, entries, incoming)
        off = ring.total(ring.times(before, after), 2)
        on = ring.total(ring.times(before, _next_count(after)), 2)
        return jnp.stack([off] + [on] * (incoming.shape[2] - 1), 2)

    def _constraint(self, scope: Sequence[int], shape: Axes, allowed: np.ndarray) -> Constraint:
        return _AllowedCounts(scope, allowed)
