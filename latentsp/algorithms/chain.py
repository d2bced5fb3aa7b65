"""The forest that matters most. A chain needs no index arrays, and a step is a matrix product."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms.adjoints import Adjoint
from latentsp.algorithms.base import Algorithm, Best, Problem, Solution
from latentsp.algorithms.forest import Forest, Recursion
from latentsp.core.axes import PerState, Scalar
from latentsp.core.lanes import any_in_batch
from latentsp.core.numerics import accurate_sum, quick_exp
from latentsp.core.semirings import (
    NEARLY_ZERO,
    LogDomain,
    MaxPlus,
    Probabilities,
    Semiring,
    finite,
    log_softmax,
    range_of,
)
from latentsp.factors.table import Table
from latentsp.model.model import Model, Scores

AGREEMENT = 1e-5  # between two totals, that shows underflow to have been harmless


class Links(NamedTuple):
    unary: PerState
    tables: Array  # (nodes - 1 or 1, states, states)
    is_real: Array  # (nodes - 1,)

    @classmethod
    def of(cls, model: Model) -> "Links":
        ((family, _, entries),) = model.factors
        return cls(model.nodes, entries.reshape(len(entries), *family.form.shape), family.is_real)

    def reversed(self) -> "Links":
        return Links(self.unary[::-1], self.tables[::-1].swapaxes(1, 2), self.is_real[::-1])


def forward(ring: Semiring, links: Links, leak: float = 0) -> tuple[PerState, Array]:
    """The forward recursion: each node's normalised α, and the total that it had.

    `leak` is added to every α on the way.
    """

    def step(alpha: Array, row: tuple) -> tuple[Array, tuple[Array, Array]]:
        unary, is_real, *own = row
        arriving = jnp.where(is_real, ring.through(alpha, *own or [shared]), ring.one)
        alpha, total = ring.normalised(ring.times(arriving, unary) + leak)
        return alpha, (alpha, total)

    # A shared table stays outside the loop. In the log domain a step's K² terms are not stored.
    shared, own = links.tables[0], [links.tables] * (len(links.tables) > 1)
    first, total = ring.normalised(links.unary[0] + leak)
    stepper: Callable = jax.checkpoint(step) if isinstance(ring, LogDomain) else step
    _, (alphas, totals) = lax.scan(stepper, first, (links.unary[1:], links.is_real, *own))
    return jnp.concatenate([first[None], alphas]), jnp.concatenate([total[None], totals])


def _with_probabilities(links: Links, temperature: Scalar) -> tuple[Array, Scalar]:
    """The terms of the value, and whether underflow may have spoilt them."""
    limits, is_warm = range_of(links.unary), temperature > NEARLY_ZERO
    sharpness = 1 / jnp.where(is_warm, temperature, 1)  # some examples of a batch may be at 0
    # Flat arrays get the exp that suits a large batch, whose size cannot be seen from here.
    scaled = (jnp.where(x > -jnp.inf, finite(x) * sharpness, x) for x in links[:2])
    unary, tables = (quick_exp(x.ravel()).reshape(x.shape) for x in scaled)
    weights = Links(unary, tables, links.is_real)
    totals = forward(Probabilities(), weights)[1]

    def differs_with_a_leak(weights: Links, totals: Array) -> Scalar:
        """Underflow only loses weight, and the leak adds more than that: the truth is between."""
        upper = forward(Probabilities(), weights, leak=float(jnp.e**limits.floor))[1]
        return (upper > totals * (1 + AGREEMENT)).any()

    # If no table spans much, every state gets enough weight at each step to outweigh what is lost.
    is_steep = lax.stop_gradient(links.tables.min() * sharpness) < limits.trusted / 2
    probed = lax.stop_gradient((weights, totals))
    is_spoilt = lax.cond(
        any_in_batch(is_steep), differs_with_a_leak, lambda *_: jnp.array(False), *probed
    )
    is_spoilt |= ~is_warm | (totals.min() <= limits.least_total)
    return temperature * jnp.log(totals), is_spoilt


@jax.checkpoint  # or `cond` would store this branch's residuals even when it is not taken
def _with_logs(links: Links, temperature: Scalar) -> Recursion:
    alphas, terms = forward(LogDomain(temperature[None]), links)
    return Recursion(lax.stop_gradient(alphas), terms)


def _recursion(model: Model) -> Recursion:
    """By probabilities, which round in proportion to nothing but their totals; or else by logs."""
    links, t = Links.of(model), model.temperature
    zeros = Recursion(jnp.zeros_like(links.unary), jnp.zeros_like(links.unary[:, 0]))
    # The `cond` also stops XLA from fusing the gradient into the model's transposes, which is slow.
    skipped = zeros.terms, jnp.array(True)
    terms, is_spoilt = lax.cond(
        any_in_batch(t > 0), _with_probabilities, lambda *_: skipped, links, t
    )
    needs_logs = any_in_batch(is_spoilt)
    careful = lax.cond(needs_logs, _with_logs, lambda *_: zeros, links, model.temperature)
    return careful._replace(terms=jnp.where(needs_logs, careful.terms, terms))


@dataclass(frozen=True)
class Chain(Algorithm):
    """The forward algorithm. Differentiating it gives the backward one."""

    @property
    def adjoint(self) -> Adjoint:
        return Adjoint()

    def suited_to(self, model: Model) -> Algorithm:
        square = (model.nodes.shape[1],) * 2
        kinds = [isinstance(k, Table) and k.form.shape == square for k in model.kinds]
        return self if kinds == [True] else Forest()

    def solve(self, problem: Problem) -> Solution:
        recursion = _recursion(problem.model)
        return Solution.exact(
            problem.model.scores.constant + accurate_sum(recursion.terms), recursion
        )

    def lagrangian(self, model: Model, solution: Solution) -> Scalar:
        return model.scores.constant + finite(_recursion(model).terms).sum()

    def bound(self, model: Model, solution: Solution, beliefs: Scores) -> Scalar:
        return solution.state.bound(model, beliefs.nodes)

    def log_beliefs(self, model: Model, solution: Solution) -> PerState:
        ring, links = LogDomain(model.temperature[None]), Links.of(model)
        alphas, betas = forward(ring, links)[0], forward(ring, links.reversed())[0][::-1]
        return log_softmax(alphas + (betas - finite(links.unary)), ring.temperature)

    def best(self, problem: Problem) -> Best:
        """The Viterbi algorithm."""
        _, tables, is_real = links = Links.of(problem.model)
        recursion = Recursion(*forward(MaxPlus(), links))
        alphas, tables, is_real = recursion.subtrees, jnp.asarray(tables), jnp.asarray(is_real)

        def back(state: Scalar, edge: Scalar) -> tuple[Scalar, Scalar]:
            column = jnp.where(is_real[edge], tables[edge % len(tables), :, state], 0)
            return lax.argmax(alphas[edge] + column, 0, jnp.int32), state

        last, edges = (
            lax.argmax(alphas[-1], 0, jnp.int32),
            jnp.arange(len(is_real), dtype=jnp.int32),
        )
        first, rest = lax.scan(back, last, edges, reverse=True)
        return recursion.best(problem.model, jnp.append(first, rest))
