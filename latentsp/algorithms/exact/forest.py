"""Exact inference on a forest: one pass up from the leaves, and one down from the roots.

Each factor has one parent node, which is the nearest to the root, and its other nodes are its
children. A pass is a scan over the depths, which `model.skeleton.walk` plans. It takes the factors
of each *family*, which are of one kind and shape, as one array. A `ring` is the arithmetic of the
messages: sum-product or max-product, on scores.

An index of -1 is padding, for which `take` reads a fill value, and `add_at` and `set_at` do
nothing. `peak` is the maximum over the states, and `finite` replaces -inf by 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from latentsp.algorithms.bound import ROUNDINGS
from latentsp.algorithms.exact.recursion import Recursion, Sums
from latentsp.algorithms.rounding import best_state
from latentsp.core import loops
from latentsp.core.arrays import add_at, rows_at, set_at, take
from latentsp.core.axes import PerNode, PerState, Scalar
from latentsp.core.numerics import join_long_sum, largest, split_for_long_sum, summed
from latentsp.core.semirings import LogDomain, Semiring, finite, peak, softmax
from latentsp.factors.base import Factor
from latentsp.model.evidence import as_mask, one_hot_scores
from latentsp.model.model import Model, Scores


class _TreeLevel(NamedTuple):
    """Factors of one family that lie at the same depth, and so can be processed together."""

    kind: Factor  # which knows how to compute their messages
    entries: Array  # (factors, entries) their scores
    nodes: Array  # (factors, positions)
    is_parent: Array  # (factors, positions)

    @property
    def parent(self) -> Array:
        """(factors,) each factor's parent node."""
        return jnp.where(self.is_parent, self.nodes, -1).max(1)

    @property
    def children(self) -> Array:
        """(factors, positions) each factor's nodes, with -1 in place of the parent."""
        return jnp.where(self.is_parent, -1, self.nodes)

    def to_parent(self, ring: Semiring, below: Array) -> Array:
        """Each factor's message to its parent, as (factors, states).

        `below` is (factors, positions, states), and holds the scores of the children's subtrees.
        """
        mu = self.kind._messages(ring, self.entries, below)  # to every position
        return jnp.where(self.is_parent[..., None], mu, 0).sum(1)


def _scan_levels(
    model: Model, update: Callable[[Array, _TreeLevel], tuple], carry: Array, upwards: bool = False
) -> tuple[Array, list[Array]]:
    """Scan `update(carry, level) -> (carry, output)` from the roots down, or else `upwards`.

    Returns the last carry, and for each family its outputs, stacked over the steps.
    """

    def one_step(carry: Array, rows_by_family: tuple[Array, ...]) -> tuple[Array, list[Array]]:
        outputs = []
        for (family, kind, entries), rows in zip(model.factors, rows_by_family, strict=True):
            # Despite its name, `family.children` holds all of a factor's nodes, the parent too.
            # `family.rooted` is positive at the parent's position.
            level_entries, nodes = rows_at(entries, rows), take(family.children, rows, -1)
            is_parent = take(family.rooted, rows) > 0
            carry, output = update(carry, _TreeLevel(kind, level_entries, nodes, is_parent))
            outputs.append(output)
        return carry, outputs

    # For each family, `walk.rows` lists the factors that each step takes, in order of depth.
    assert (walk := model.skeleton.walk) is not None
    return loops.scan(one_step, carry, walk.rows, reverse=upwards) if walk.rows else (carry, [])


def _is_root(model: Model) -> PerNode:
    """Whether each node is a root. `walk.roots` gives the root of each node's tree."""
    assert (walk := model.skeleton.walk) is not None
    return walk.roots == jnp.arange(len(walk.roots), dtype=jnp.int32)


def _upward(model: Model, ring: Semiring) -> tuple[PerState, Array]:
    """Each node's scores for its subtree, peaking at 0; and terms that add up to the value.

    The terms are the roots' totals, and every peak that was subtracted to keep the scores small.
    """

    def in_parts(x: Array) -> Array:
        """Add an axis of parts, which `join_long_sum` later adds up and shifts to peak at 0.

        There is one part, unless some node sums so many messages that rounding grows. Then there
        are three: the whole number and the next bits, which both add up exactly, and the rest.
        """
        return split_for_long_sum(x) if model.skeleton.has_long_sums else x[:, None]

    def climb(sums: Array, level: _TreeLevel) -> tuple[Array, Array]:
        """Add each factor's message to its parent's running sum, in (nodes, parts, states)."""
        below, _ = join_long_sum(take(sums, level.children), 2)
        mu = level.to_parent(ring, below)
        # Shift the message to peak at 0 among the states that its parent still allows.
        is_allowed = take(sums, level.parent)[:, 0] > -jnp.inf
        top = peak(jnp.where(is_allowed, mu, -jnp.inf))
        return add_at(sums, level.parent, in_parts(mu - top)), top

    sums, message_peaks = _scan_levels(model, climb, in_parts(model.nodes), upwards=True)
    subtrees, node_peaks = join_long_sum(sums)
    at_roots = jnp.where(_is_root(model), ring.total(subtrees, 1), 0)
    return subtrees, jnp.concatenate([at_roots, *(x.ravel() for x in (node_peaks, *message_peaks))])


def _downward(model: Model, ring: Semiring, subtrees: PerState) -> PerState:
    """Each node's scores for the whole forest, peaking at 0: log-marginals, or max-marginals."""

    def descend(whole: PerState, level: _TreeLevel) -> tuple[PerState, None]:
        below = take(subtrees, level.children)
        # A parent sends a factor its whole scores, less the message that it got from that factor.
        above = take(whole, level.parent) - finite(level.to_parent(ring, below))
        incoming = jnp.where(level.is_parent[..., None], above[:, None], below)
        totals = incoming + level.kind._messages(ring, level.entries, incoming)
        return set_at(whole, level.children, totals - peak(totals, 2)), None

    # A root's subtree is its whole tree, so its scores are final from the start.
    return _scan_levels(model, descend, subtrees - peak(subtrees))[0]


def _beliefs(model: Model, ring: LogDomain, subtrees: PerState) -> Scores:
    """The beliefs of the nodes and the factors, given the upward pass's scores of the subtrees.

    They flow down as probabilities, so they agree with each other even where labellings tie.
    """

    def descend(nodes: PerState, level: _TreeLevel) -> tuple[PerState, Array]:
        def to_parent(entries: Array, below: Array) -> Array:
            return level._replace(entries=entries).to_parent(ring, below)

        # A message's derivatives are probabilities given the parent's state. Pulling the parent's
        # beliefs back through it therefore gives the factor's beliefs and the children's.
        _, pull_back = jax.vjp(to_parent, level.entries, take(subtrees, level.children))
        factors, children = pull_back(take(nodes, level.parent))
        return add_at(nodes, level.children, children), factors

    roots = jnp.where(_is_root(model)[:, None], softmax(subtrees, ring.temperature)[0], 0)
    nodes, by_level = _scan_levels(model, descend, roots)
    # The factors' beliefs come in the order of the scan. Put each in its factor's row.
    # Factors may share one row of scores, so `with_every_row` supplies the full shapes.
    assert (walk := model.skeleton.walk) is not None
    families = zip(model.with_every_row().scores.entries, walk.rows, by_level, strict=True)
    entries = tuple(set_at(jnp.zeros_like(like), rows, beliefs) for like, rows, beliefs in families)
    return Scores(nodes, entries, jnp.ones((), nodes.dtype))  # the constant's belief is 1


def _backtrack(model: Model, ring: Semiring, subtrees: PerState, noise: PerState) -> PerNode:
    """From the roots down, give each node its best state, noise included, given those chosen."""

    def descend(labels: PerNode, level: _TreeLevel) -> tuple[PerNode, None]:
        below, level_noise = take(subtrees, level.nodes), take(noise, level.nodes)

        def choose(position: Scalar, states: Array) -> Array:
            """Fill one column of the (factors, positions) states, where -1 is not yet chosen."""
            # A node that is chosen sends 0 for its state, and -inf for the others.
            incoming = jnp.where(states[..., None] < 0, below, one_hot_scores(states, below))
            mu = level.kind._messages(ring, level.entries, incoming)
            best = best_state((mu + incoming + level_noise)[:, position])
            old = states[:, position]
            return states.at[:, position].set(jnp.where(old < 0, best, old))

        # Only the parent is known. The children depend on each other, so they are chosen in turn.
        states = take(labels, jnp.where(level.is_parent, level.nodes, -1), -1)
        states = loops.fori_loop(0, level.nodes.shape[1], choose, states)
        return set_at(labels, level.children, states), None

    return _scan_levels(model, descend, best_state(subtrees + noise))[0]


def sums_of(model: Model, terms: Array, subtrees: PerState, beliefs: PerState) -> Sums:
    """The value's `terms`, with the sizes of the partial sums, from which rounding is bounded.

    A node's size is the magnitude of its subtree's score, averaged under its beliefs. That score
    is rounded `ROUNDINGS` times in any case, and more often the more messages the node adds up.
    """
    sizes = summed(beliefs * abs(finite(subtrees)))[:, 0]
    roundings = ROUNDINGS + model.degrees() / 2
    return Sums(terms, (sizes * roundings).sum(), largest(sizes, 0)[0])


@dataclass(frozen=True)
class Forest(Recursion):
    """Belief propagation on a graph with no loops, for factors of any kind.

    `Recursion` builds every query from these three methods.
    """

    def sum_out(self, model: Model) -> tuple[Sums, Scores]:
        """Terms that add up to the value, ε ln Σ exp(θ / ε) at temperature ε; and the beliefs."""
        ring = LogDomain(model.temperature[None])
        subtrees, terms = _upward(model, ring)
        beliefs = _beliefs(model, ring, subtrees)
        return sums_of(model, terms, subtrees, beliefs.nodes), beliefs

    def totals(self, model: Model, ring: Semiring) -> PerState:
        """Each node's log-marginals or max-marginals, peaking at 0."""
        subtrees, _ = _upward(model, ring)
        return _downward(model, ring, subtrees)

    def backtrack(self, model: Model, ring: Semiring, noise: PerState) -> tuple[PerNode, Sums]:
        """The best labelling or, with sums and Gumbel noise, a sample; and the value's terms."""
        subtrees, terms = _upward(model, ring)
        labels = _backtrack(model, ring, subtrees, noise)
        chosen = as_mask(labels, subtrees.shape[1]).astype(subtrees.dtype)
        return labels, sums_of(model, terms, subtrees, chosen)
