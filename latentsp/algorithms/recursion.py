"""What the exact algorithms share: each is one recursion, over any semiring."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from latentsp.algorithms.adjoints import Adjoint, Unrolled
from latentsp.algorithms.base import Algorithm, Best, Problem, Solution
from latentsp.algorithms.bound import ROUNDINGS, entropy_rounding, raised, raised_total
from latentsp.core.axes import PerNode, PerState, Scalar
from latentsp.core.numerics import accurate_sum, epsilon
from latentsp.core.semirings import LogDomain, MaxPlus, Semiring, finite, log_softmax
from latentsp.model.model import Model, Scores


class Sums(NamedTuple):
    terms: Array  # that add up to the value, without the model's constant
    size: Scalar  # of the partial sums on the way, each times its number of roundings

    @property
    def rounding(self) -> Scalar:
        return epsilon(self.size) * (self.size + ROUNDINGS * abs(finite(self.terms)).sum())


class State(NamedTuple):
    sums: Sums
    beliefs: Scores
    entropy: Scalar


def expected(beliefs: Scores, scores: Scores) -> Scalar:
    """<b, θ>."""

    def product(b: Array, theta: Array) -> Scalar:
        if b.ndim == 2 and len(b) == len(theta) == 1:  # a batch sums a shared row quicker by `dot`
            return jnp.dot(b[0], finite(theta[0]), precision="highest")
        return (b * finite(theta)).sum()

    return jax.tree.reduce(jnp.add, jax.tree.map(product, beliefs, scores))


def solution_of(model: Model, sums: Sums, beliefs: Scores) -> Solution:
    value, t = model.scores.constant + accurate_sum(sums.terms), model.temperature
    spare = finite(value) - expected(beliefs, model.scores)
    entropy = jnp.where(t > 0, spare / jnp.where(t > 0, t, 1), 0)
    return Solution.exact(value, State(sums, beliefs, entropy))


@dataclass(frozen=True)
class Recursion(Algorithm):
    """A subclass supplies `sum_out`, `totals` and `backtrack`."""

    name = "dynamic programming"

    def sum_out(self, model: Model) -> tuple[Sums, Scores]:
        """The value at the model's temperature, and the beliefs."""
        raise NotImplementedError

    def totals(self, model: Model, ring: Semiring) -> PerState:
        """Over all labellings with each state, peaking at 0: log-marginals, or max-marginals."""
        raise NotImplementedError

    def backtrack(self, model: Model, ring: Semiring, noise: PerState) -> tuple[PerNode, Sums]:
        """Fix the variables in turn, each at its best state given those already fixed.

        With Gumbel `noise` times the ring's temperature, that draws an exact sample.
        """
        raise NotImplementedError

    @property
    def adjoint(self) -> Adjoint:
        return Unrolled()

    @functools.partial(jax.jit, static_argnums=0)  # its derivative reuses the trace
    def solve(self, problem: Problem) -> Solution:
        return solution_of(problem.model, *self.sum_out(problem.model))

    def evaluate_together(self, problems: Sequence[Problem]) -> list[Solution]:
        """Side by side, since each takes the same steps."""

        def evaluate(nodes: PerState) -> Solution:
            model = problems[0].model.with_nodes(nodes)
            return self.evaluate(self.prepare(problems[0]._replace(model=model)))

        solutions = jax.vmap(evaluate)(jnp.stack([problem.model.nodes for problem in problems]))
        return [jax.tree.map(lambda x, i=i: x[i], solutions) for i in range(len(problems))]

    def lagrangian(self, model: Model, solution: Solution) -> Scalar:
        """<b, θ> + ε H(b)."""
        state = solution.state
        return expected(state.beliefs, model.scores) + model.temperature * state.entropy

    def bound(self, model: Model, solution: Solution, beliefs: Scores) -> Scalar:
        sums = solution.state.sums
        return raised(
            raised_total(model, [sums.terms]) + (sums.rounding + entropy_rounding(model)), 1
        )

    def log_beliefs(self, model: Model, solution: Solution) -> PerState:
        ring = LogDomain(model.temperature[None])
        return log_softmax(self.totals(model, ring), ring.temperature)

    def best(self, problem: Problem) -> Best:
        model = problem.model
        labels, sums = self.backtrack(model, MaxPlus(), jnp.zeros_like(model.nodes))
        excess, yes = sums.rounding, jnp.array(True)
        bound = raised(raised_total(model, [sums.terms]) + excess, 1)
        return Best(labels, bound, excess, yes, yes, model.nodes, jnp.full_like(excess, jnp.inf))
