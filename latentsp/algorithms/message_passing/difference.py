"""The training loss and its gradient b − d, computed from the messages that a sweep left.

The *free problem* is inference with no labels, and its beliefs are b. The *clamped problem* is
inference with the known labels fixed, and its beliefs are d. Both lie on one axis of *lanes*: first
the free problem of each example, and then the clamped ones.

A node r and a factor p have scores θ and counting numbers c, and ε is the temperature. Messages λ
go from nodes to factors, and μ the other way. A *family* is factors that are stored as one array:
`entries` are their scores, and `children` their (factors, positions) nodes. A *slot* is one
position of one factor. `finite(x)` is x with 0 in place of -inf.

Most arrays here are (states, lanes, rows), where a row is a node or a factor. The rows come last
because there may be only two lanes, which are too few for vector instructions. Everything is
computed with logarithms, so the residual also checks sweeps that used probabilities.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms.message_passing.plan import by_node
from latentsp.core import loops
from latentsp.core.arrays import rows_at
from latentsp.core.axes import Scalar, Stored
from latentsp.core.numerics import over_first
from latentsp.core.semirings import finite, softmax_over_first
from latentsp.model.model import Factors, Model
from latentsp.model.shrinking import is_resolved


class Difference(NamedTuple):
    """The free problem less the clamped one."""

    value: Scalar  # +inf if either problem is infeasible
    beliefs: tuple[Array, ...]  # b − d, for the nodes and then for each family's entries
    residual: Scalar  # the most by which a factor's marginal differs from a node's belief


def b_minus_d(beliefs: Array, lanes: int) -> Array:
    """The loss's gradient in the scores θ (Lemma 2 in the supplement of Schwing et al., 2012).

        ∂/∂θ_r [A(θ) − A(θ, clamped to the labels)] = b_r − d_r

    A is the approximate log-partition function. The lemma's Eq. 29 multiplies this by ∂θ/∂w, which
    JAX does here, and adds the regulariser's gradient. The first `lanes` lanes of the (states,
    lanes, rows) beliefs are b and the rest are d. If only one problem was swept, its beliefs are
    returned as they are.
    """
    if beliefs.shape[-2] == lanes:
        return beliefs
    b, d = beliefs[..., :lanes, :], beliefs[..., lanes:, :]
    return b - d


def measure_difference(
    model: Model, lam: Stored, totals: Array, lanes: int, graphs: int
) -> Difference:
    """The difference of the two Lagrangians, and b − d, given the last sweep's `totals` θ_r + Σ μ.

    Each problem has `lanes` lanes, and the model is a disjoint union of `graphs` graphs of one
    size. The value is (lanes, graphs). The residual has a row for every lane of both problems.
    `lam` and `totals` are in the order of the sweep's `schedule`. `by_node` reorders the totals,
    and `schedule.slots` gives each slot's row of `lam`.
    """
    schedule, temperature = model.skeleton.schedule, model.temperature
    assert schedule is not None
    beliefs, terms = _of_nodes(model, by_node(schedule, totals))
    value = _value_difference(terms, lanes, graphs)
    gradients = [_rows_first(b_minus_d(beliefs, lanes))]
    residual = jnp.zeros((len(terms), graphs), temperature.dtype)

    always = ~(temperature[0] < 0)  # true, but XLA cannot know that; see `_copy_with_rows_last`
    families = zip(model.factors, model.counting.factors, schedule.slots, strict=True)
    for factors, counting, slots in families:
        family = factors.family
        slot_beliefs, slot_lam = (
            _copy_with_rows_last(always, rows_at(x, rows))
            for x, rows in ((_rows_first(beliefs), family.children), (lam, slots))
        )
        factor_beliefs, terms, mismatches = _of_factors(
            factors, temperature[None] * counting, slot_beliefs, slot_lam
        )
        value += _value_difference(terms, lanes, graphs)
        # A row that is not `is_real` is padding, or was merged into another factor.
        gradient = jnp.where(family.is_real[None, None], b_minus_d(factor_beliefs, lanes), 0)
        if len(factors.entries) == 1:  # the factors share one table, so their gradients add up
            gradient = _by_graph(gradient, graphs).sum(-1)
        gradients.append(_rows_first(gradient))
        # A term so huge that its rounding hides other scores counts as the worst mismatch, 1.
        mismatches = jnp.where(is_resolved(abs(finite(terms)), temperature[:, None]), mismatches, 1)
        residual = jnp.maximum(residual, _by_graph(mismatches, graphs).max(-1, initial=0))
    return Difference(jnp.where(abs(value) < jnp.inf, value, jnp.inf), tuple(gradients), residual)


def _of_nodes(model: Model, totals: Array) -> tuple[Array, Array]:
    """The nodes' beliefs, and their (lanes, nodes) terms <b_r, θ_r> + ε c_r H(b_r) of the value.

    `totals` is θ_r + Σ μ, as (nodes, states, lanes). A node with no allowed state gives -inf.
    """
    counting, totals, scores = model.counting, _rows_last(totals), _rows_last(model.nodes)
    temperatures = _rows_last(model.temperature[None] * counting.totals)  # ε (c_r + Σ c_p)
    beliefs, logsumexps = softmax_over_first(totals, temperatures)
    # This is −ε c_r log b_r, since ε (c_r + Σ c_p) log b_r is the total less its logsumexp.
    surprisals = _rows_last(counting.nodes / counting.totals)[None] * (
        finite(logsumexps)[None] - finite(totals)
    )
    terms = over_first(lax.add, beliefs * (finite(scores) + surprisals))
    return beliefs, jnp.where(logsumexps > -jnp.inf, terms, logsumexps)


def _of_factors(
    factors: Factors, temperatures: Array, slot_beliefs: Array, slot_lam: Array
) -> tuple[Array, Array, Array]:
    """A family's beliefs, its terms of the value, and how far each factor is from its nodes.

    A factor's term is ε c_p logsumexp((θ_p + Σ λ) / (ε c_p)) − Σ_r <b_r, λ_{r→p}>, where
    `temperatures` is ε c_p. `slot_beliefs` and `slot_lam` hold b_r and λ_{r→p}, as (positions,
    states, lanes, factors). The last result is the largest difference between one of the factor's
    marginals and the node's belief.
    """
    family, kind, entries = factors
    # The kind of factor gives each factor's logsumexp, its belief, and its marginal at each node.
    terms, beliefs, marginals = kind._read(_rows_last(temperatures), _rows_last(entries), slot_lam)
    mismatches = jnp.zeros_like(terms)
    positions = zip(slot_beliefs, slot_lam, marginals, family.children.T, strict=True)
    for belief, lam, marginal, nodes in positions:  # a node of -1 is padding
        terms -= jnp.where(nodes[None] >= 0, over_first(lax.add, belief * finite(lam)), 0)
        mismatch = jnp.where(nodes[None] >= 0, over_first(lax.max, abs(marginal - belief)), 0)
        mismatches = lax.max(mismatches, mismatch)
    return beliefs, jnp.where(family.is_real[None], terms, 0), mismatches


def _value_difference(terms: Array, lanes: int, graphs: int) -> Array:
    """Each graph's free terms less its clamped ones, as (lanes, graphs).

    The terms are subtracted before they are summed, so that no large sums need cancel.
    """
    if len(terms) != lanes:
        terms = terms[:lanes] - terms[lanes:]
    return _by_graph(terms, graphs).sum(-1)


def _by_graph(x: Array, graphs: int) -> Array:
    """Split a last axis of rows into (graphs, the rows of one graph)."""
    return x.reshape(*x.shape[:-1], graphs, x.shape[-1] // graphs)


def _rows_first(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 0)


def _rows_last(x: Array) -> Array:
    return jnp.moveaxis(x, 0, -1)


def _copy_with_rows_last(always: Scalar, x: Array) -> Array:
    """`_rows_last` in memory too. XLA would only rename the axes, so a branch forces a copy."""
    return loops.unfused(always, lambda x: x, _rows_last(x).ravel()).reshape(*x.shape[1:], len(x))
