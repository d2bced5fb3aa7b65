"""Exact inference on a chain: the forward-backward and Viterbi algorithms.

A chain is a forest that needs no index arrays, and whose steps are matrix products. Sums are first
taken over probabilities, which is fastest, and again over logarithms if underflow may matter. A
`ring` supplies the arithmetic of either, or of max-product: `times`, `over` (division), `total` (a
sum over an axis) and `through` (a vector times a matrix).

The *value* is t ln Σ exp(score / t), at temperature t. *Lanes* are a last axis of examples: a
function under `over_lanes` is called on one example, and sees the batch of a `vmap` as its lanes.
Its first argument is for a graph's index arrays, and is empty here.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms.base import Adjoint, Algorithm, Problem, Solution
from latentsp.algorithms.exact.forest import Forest, sums_of
from latentsp.algorithms.exact.recursion import (
    Recursion,
    ShrunkResult,
    Sums,
    UnrolledThrough,
    expected_score,
)
from latentsp.core import loops
from latentsp.core.arrays import at_step, resize
from latentsp.core.axes import PerNode, PerState, Scalar
from latentsp.core.lanes import add_lane, any_in_batch, drop_lane, num_lanes, over_lanes
from latentsp.core.numerics import epsilon, quick_exp, summed
from latentsp.core.semirings import (
    MAX_STATES_IN_LANES,
    NEARLY_ZERO,
    LogDomain,
    MaxPlus,
    Probabilities,
    Semiring,
    finite,
    float_limits,
    peak,
    softmax,
)
from latentsp.factors.table import Table
from latentsp.model.evidence import as_mask
from latentsp.model.model import Model, Scores
from latentsp.model.shrinking import Shrinkage


class ChainArrays(NamedTuple):
    """A chain's scores; or, in the same shapes, their exponentials or its beliefs."""

    unary: PerState
    tables: Array  # (edges, states, states), or (1, states, states) if all edges share one
    is_real: Array  # (edges,) False for padding, across which the state is simply copied

    @classmethod
    def of(cls, model: Model) -> "ChainArrays":
        ((family, _, entries),) = model.factors  # one array of edges, with a flat table in each row
        # A padding node must accept whichever state is copied to it, so its scores become 0. A
        # chain of nothing but padding keeps its scores, which allow exactly one labelling.
        is_variable = model.skeleton.is_variable
        unary = jnp.where((is_variable | ~is_variable.any())[:, None], model.nodes, 0)
        return cls(unary, entries.reshape(len(entries), *family.form.shape), family.is_real)

    def reversed(self) -> "ChainArrays":
        return ChainArrays(self.unary[::-1], self.tables[::-1].swapaxes(1, 2), self.is_real[::-1])

    def as_scores(self) -> Scores:
        """Beliefs in the layout of a model's scores. The constant's belief is always 1."""
        entries = self.tables.reshape(len(self.tables), -1)
        return Scores(self.unary, (entries,), jnp.ones((), entries.dtype))


def _forward_in_lanes(ring: Semiring, chain: ChainArrays, margin: float = 0) -> Array:
    """The forward messages α, as (nodes, states, lanes). Each includes its node's unary.

    To stay in range, each α is divided by the total of the α before it. Then `margin` is added,
    which makes up for any weight that underflow has lost.
    """

    def step(alpha: Array, row: tuple) -> tuple[Array, Array]:
        unary, is_real, *edge_table = row
        table = edge_table[0] if edge_table else shared_table
        total = ring.total(alpha[None], 1)
        # Scores are normalised before they meet the table, so that a huge penalty just paid does
        # not round the table's scores away. Probabilities are normalised afterwards.
        sent = alpha if isinstance(ring, Probabilities) else ring.over(alpha, total)
        arriving = jnp.where(is_real[None], ring.through(sent, table), sent)
        arriving = ring.over(arriving, total) if isinstance(ring, Probabilities) else arriving
        return ring.times(arriving, unary) + margin, alpha

    # The scan runs over the tables only if each edge has its own.
    shared_table = chain.tables[0]
    edge_tables = [chain.tables] if len(chain.tables) > 1 else []
    # Derivatives in the log domain recompute a step's K² terms, to avoid storing them.
    body: Callable = jax.checkpoint(step) if isinstance(ring, LogDomain) else step
    unary = jnp.broadcast_to(chain.unary, (*chain.unary.shape[:2], num_lanes(chain)))
    # A step outputs the α that it was given, so one more step of padding outputs the last α.
    rows = tuple(resize(x, [len(unary)]) for x in (unary[1:], chain.is_real, *edge_tables))
    return loops.scan(body, unary[0] + margin, rows)[1]


@over_lanes
def _forward_maxima(_: tuple, chain: ChainArrays) -> Array:
    """Max-product α of one example. Under `vmap`, the batch becomes the lanes."""
    return _forward_in_lanes(MaxPlus(), chain)


def _forward(ring: Semiring, chain: ChainArrays) -> tuple[PerState, Array]:
    """Each node's normalised α, as scores; and the normalisers, which add up to the value."""
    # With many states, max-product is quicker vectorised along them than along the examples.
    if isinstance(ring, MaxPlus) and chain.unary.shape[1] <= MAX_STATES_IN_LANES:
        alphas = _forward_maxima((), chain)
    else:
        with_lane = LogDomain(ring.temperature[None]) if isinstance(ring, LogDomain) else ring
        alphas = drop_lane(_forward_in_lanes(with_lane, add_lane(chain)))
    totals = ring.total(alphas, 1)
    return alphas - finite(totals)[:, None], totals


def _underflow_margin(like: Array) -> float:
    """A tiny weight that is added to every α: more than underflow can have taken from it."""
    return math.exp(float_limits(like).floor)  # e^-79 in float32, and e^-690 in float64


@over_lanes
def _both_ways(_: tuple, weights: ChainArrays) -> tuple[tuple[Array, ...], ...]:
    """On exponentiated scores, the pair (normalised α, normalisers) forwards and backwards."""
    # Scaling by a power of 2 is exact, and keeps products of small weights from underflowing.
    # `doublings` is small enough for the product of two scaled weights not to overflow.
    scale = 2.0 ** float_limits(weights.unary).doublings

    def one_way(chain: ChainArrays) -> tuple[Array, Array]:
        alphas = _forward_in_lanes(Probabilities(), chain, scale * _underflow_margin(chain.unary))
        totals = summed(alphas)
        return alphas / totals, totals[:, 0] / scale

    weights = weights._replace(unary=scale * weights.unary)
    return one_way(weights), tuple(x[::-1] for x in one_way(weights.reversed()))


def _with_probabilities(chain: ChainArrays, t: Scalar) -> tuple[Array, ChainArrays, Scalar]:
    """Forward-backward on exponentiated scores, at temperature t.

    Returns terms that add up to the value, the beliefs, and a bound on the probability that
    underflow can have put in the wrong place.
    """
    inverse_t, is_real = 1 / jnp.where(t > NEARLY_ZERO, t, 1), chain.is_real[:, None]
    # `quick_exp` chooses its method by the array's shape. Flat arrays get the one that suits a
    # large batch, whose size `vmap` hides from this code.
    unary, tables = (
        quick_exp(x.ravel() * inverse_t).reshape(x.shape) for x in (chain.unary, chain.tables)
    )
    weights = ChainArrays(unary, tables, chain.is_real)
    (alphas, alpha_totals), (betas, beta_totals) = _both_ways((), weights)

    # β includes its node's unary, so a node's belief is β times the message from the left.
    senders, is_shared = alphas[:-1], len(tables) <= 1
    sending = "ta,sab->tb" if is_shared else "ta,tab->tb"
    arriving = jnp.einsum(sending, senders, tables, precision="highest")
    arriving = jnp.pad(jnp.where(is_real, arriving, senders), ((1, 0), (0, 0)), constant_values=1)
    mass = summed(arriving * betas)  # (nodes, 1) each belief's normaliser

    # Underflow only loses weight, and each pass adds a margin to every state that exceeds the
    # loss. So a node's error is at most those margins, relative to the weight of all labellings
    # there. At temperature 0, or with normalisers too small to divide by, a node's error is 1.
    least_total = float_limits(mass).least_total
    is_in_range = (t > NEARLY_ZERO) & (jnp.minimum(alpha_totals, beta_totals) > least_total)
    margins = 2 * _underflow_margin(mass) * unary.shape[1]  # two passes, and every state
    error = jnp.where(is_in_range, margins / (mass[:, 0] * beta_totals), 1).sum()

    betas = betas / mass
    receivers = jnp.where(is_real, betas[1:], 0)
    pairing = "ta,tb->ab" if is_shared else "ta,tb->tab"  # a shared table sums over its edges
    pairs = jnp.einsum(pairing, senders, receivers, precision="highest")
    beliefs = arriving * betas, tables * pairs.reshape(tables.shape)
    # The margins gave forbidden states a tiny belief, which must be exactly 0.
    nodes, edges = (jnp.where(b > error, b, 0) for b in beliefs)
    return t * jnp.log(alpha_totals), ChainArrays(nodes, edges, chain.is_real), error


def _with_logs(model: Model) -> tuple[Sums, Scores]:
    """The value's terms and the beliefs, by a forward pass on scores, which cannot underflow.

    The backward pass carries probabilities, so that the beliefs agree with each other even where
    labellings tie at temperature 0.
    """
    chain, t = ChainArrays.of(model), model.temperature[None]
    alphas, terms = _forward(LogDomain(t), chain)

    @jax.checkpoint
    def back(carry: tuple[Array, Array], row: tuple) -> tuple[tuple[Array, Array], Array]:
        """From a node's belief, find those of the edge and the node before it."""
        (belief, edges), (alpha, is_real, edge) = carry, row
        scores = alpha[:, None] + at_step(chain.tables, edge)
        conditional = softmax(scores[None], t)[0][0]  # P(earlier state | later state)
        pairs = jnp.where(is_real, conditional * belief[None], 0)
        earlier = jnp.where(is_real, summed(pairs)[:, 0], belief)
        edges = lax.dynamic_update_index_in_dim(edges, at_step(edges, edge) + pairs, edge, 0)
        return (earlier, edges), belief

    # If the edges share a table, all these rows are 0, and their beliefs add up there.
    table_rows = np.arange(len(chain.is_real), dtype=np.int32) % len(chain.tables)
    start = softmax(alphas[-1:], t)[0][0], jnp.zeros_like(chain.tables)
    rows = alphas[:-1], chain.is_real, table_rows
    (first, edges), rest = loops.scan(back, start, rows, reverse=True)
    beliefs = ChainArrays(jnp.concatenate([first[None], rest]), edges, chain.is_real).as_scores()
    return sums_of(model, terms, alphas, beliefs.nodes), beliefs  # `Sums` tracks the rounding too


@dataclass(frozen=True)
class Chain(Recursion):
    """The forward-backward algorithm. A shared table gets the sum of its edges' beliefs.

    These methods override those of `Recursion`, through which queries and training call them.
    """

    @property
    def adjoint(self) -> Adjoint:
        """Differentiate the beliefs in the log domain, since with probabilities that overflows."""
        return UnrolledThrough(self.sum_out)

    def suited_to(self, model: Model) -> Algorithm:
        """The algorithm to run: `Forest`, unless the edges are one array of square tables."""
        square = (model.nodes.shape[1],) * 2
        is_square = [isinstance(kind, Table) and kind.form.shape == square for kind in model.kinds]
        return self if is_square == [True] else Forest()

    def for_every_belief(self, model: Model) -> Model:
        """Copy a shared table to every edge, for a caller that wants each edge's own beliefs."""
        return model.with_every_row()

    def sum_out(self, model: Model) -> tuple[Sums, Scores]:
        """Terms that add up to the value, and the beliefs."""
        return _with_logs(model)

    @functools.partial(jax.jit, static_argnums=0)
    def solve(self, problem: Problem) -> Solution:
        """Use probabilities, unless underflow may have moved the answer by more than rounding."""
        model = problem.model
        terms, beliefs, error = _with_probabilities(ChainArrays.of(model), model.temperature)

        def from_probabilities() -> ShrunkResult:
            # The log domain first shrinks huge penalties, such as -1e9, and tracks the sizes of its
            # partial sums to bound their rounding. Neither is needed here: probabilities suffice
            # only if no such penalty is paid, and round only in proportion to their totals.
            zero, as_scores = jnp.zeros_like(error), beliefs.as_scores()
            mean = expected_score(replace(as_scores, constant=jnp.zeros_like(error)), model.scores)
            sums = Sums(terms, size=zero, largest=zero)
            # `mean` is the expected score, which gives the entropy. True marks the result accurate.
            return ShrunkResult(sums, as_scores, Shrinkage.none(error), mean, jnp.array(True))

        # One decision serves a whole batch, since a batched `cond` would run both branches.
        # Probabilities are kept only if their error is well below the spacing of the floats.
        needs_logs = any_in_batch(~(error < epsilon(error) / 16))
        cast = loops.varying_like(model)  # under `shard_map`, gives both branches one type
        result = loops.cond(
            needs_logs,
            lambda: cast(ShrunkResult.of(model, self.sum_out)),
            lambda: cast(from_probabilities()),
        )
        return result.solution(model)  # adds back the model's constant, and what was shrunk

    def totals(self, model: Model, ring: Semiring) -> PerState:
        """Log-marginals or max-marginals: α + β, less the unary that both of them include."""
        chain = ChainArrays.of(model)
        alphas, betas = _forward(ring, chain)[0], _forward(ring, chain.reversed())[0][::-1]
        totals = alphas + (betas - finite(chain.unary))
        return jnp.where(model.nodes > -jnp.inf, totals - peak(totals), -jnp.inf)

    def backtrack(self, model: Model, ring: Semiring, noise: PerState) -> tuple[PerNode, Sums]:
        """Choose the states from last to first. With maxima and no noise, this is Viterbi."""
        chain = ChainArrays.of(model)
        alphas, terms = _forward(ring, chain)

        def back(state: Scalar, row: tuple) -> tuple[Scalar, Scalar]:
            """From a node's state, choose that of the node before it."""
            alpha, node_noise, is_real, *edge_table = row
            column = (edge_table[0] if edge_table else shared_table)[state]
            best = lax.argmax(alpha + column + node_noise, 0, jnp.int32)
            return jnp.where(is_real, best, state), state

        transposed = jnp.asarray(chain.tables).swapaxes(1, 2)
        shared_table = transposed[0]
        edge_tables = [transposed] if len(transposed) > 1 else []
        last = lax.argmax(alphas[-1] + noise[-1], 0, jnp.int32)
        rows = alphas[:-1], noise[:-1], chain.is_real, *edge_tables
        first, rest = loops.scan(back, last, rows, reverse=True)
        labels = jnp.append(first, rest)
        chosen = as_mask(labels, alphas.shape[1]).astype(alphas.dtype)  # one-hot beliefs
        labels = jnp.where(model.skeleton.is_variable, labels, 0)  # padding has only state 0
        return labels, sums_of(model, terms, alphas, chosen)
