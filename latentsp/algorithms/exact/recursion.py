"""What the compiled exact algorithms have in common: each is one recursion, over any semiring.

A *penalty* is a huge finite negative score, such as -1e9, which would round the other scores away.
The recursions therefore run on a *shrunk* model, whose penalties are moderate but give the same
distribution, and the difference is added to the value afterwards. If the scores that are paid are
still so large that rounding hides the others, the solution is marked as not converged.

Scores θ and beliefs b are both held as `Scores`: an array for the nodes, one for each array of
factors, and a constant. At temperature ε the *value* is ε ln Σ exp(θ / ε). `finite` zeroes -inf.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms.adjoints import Unrolled
from latentsp.algorithms.base import Adjoint, Algorithm, Best, Problem, Solution
from latentsp.algorithms.bound import ROUNDINGS, entropy_rounding, pays_little, rounded_up_total
from latentsp.core.axes import PerNode, PerState, Scalar
from latentsp.core.numerics import accurate_sum, epsilon, largest
from latentsp.core.semirings import LogDomain, MaxPlus, Semiring, finite, log_softmax
from latentsp.model.model import LEAST_PENALTY, Model, Scores
from latentsp.model.shrinking import ACCURACY, Shrinkage, is_resolved


class Sums(NamedTuple):
    """A recursion's value as separate terms, and what is needed to bound its rounding error."""

    terms: Array  # these add up to the value, without the model's constant
    size: Scalar  # Σ over the recursion's partial sums of magnitude × number of roundings
    largest: Scalar | None = None  # the largest such magnitude; None if it was not tracked

    @property
    def rounding(self) -> Scalar:
        """A bound on the value's rounding error. Each term may be rounded `ROUNDINGS` times."""
        return epsilon(self.size) * (self.size + ROUNDINGS * abs(finite(self.terms)).sum())


class RecursionState(NamedTuple):
    """What an exact algorithm keeps in `Solution.state`, for the gradient and the bound."""

    sums: Sums
    beliefs: Scores
    entropy: Scalar


def expected_score(beliefs: Scores, scores: Scores) -> Scalar:
    """<b, θ>, in which a forbidden entry, whose belief is 0, adds nothing."""

    def product(b: Array, theta: Array) -> Scalar:
        # For one table that all factors share, `dot` is quicker under `vmap`.
        if b.ndim == 2 and len(b) == len(theta) == 1:
            return jnp.dot(b[0], finite(theta[0]), precision="highest")
        return (b * finite(theta)).sum()

    return jax.tree.reduce(jnp.add, jax.tree.map(product, beliefs, scores))


def _mean_score(model: Model, beliefs: Scores) -> Scalar:
    """<b, θ> without the model's constant."""
    # The derivative of a zero belief, times a huge score, would overflow. So such scores become 0.
    scores = jax.tree.map(lambda b, x: jnp.where(b > 0, x, 0), beliefs, model.scores)
    return expected_score(beliefs, replace(scores, constant=jnp.zeros_like(scores.constant)))


def _flat(arrays: Iterable[Array]) -> Array:
    return jnp.concatenate([x.ravel() for x in arrays])


def _is_accurate(model: Model, sums: Sums, beliefs: Scores) -> Scalar:
    """Whether the scores that are paid are too small for their rounding to move the marginals."""
    belief_arrays = beliefs.nodes, *beliefs.entries
    b = _flat(belief_arrays)
    pairs = zip(model.arrays, belief_arrays, strict=True)  # the scores, in the same order
    scores = _flat(jnp.broadcast_to(x, belief.shape) for x, belief in pairs)
    uncertainty = 2 * abs(b - jnp.round(b))  # 0 for a belief of 0 or 1, and 1 for a half
    # A score that every labelling pays is a constant, and matters only by making a partial sum
    # large. If the largest partial sum is known, only the uncertain scores need to count.
    weights = jnp.minimum(b, 1) if sums.largest is None else uncertainty
    rows = weights * abs(finite(scores)), uncertainty, jnp.where(scores < 0, scores, -jnp.inf)
    # Each row's maximum. The third is the negative score nearest to 0, the easiest to round away.
    paid, most_uncertain, least_negative = largest(jnp.stack(rows))[:, 0]
    paid = paid if sums.largest is None else jnp.maximum(paid, sums.largest)
    # Rounding errors add up like a random walk, so n sums as large as `paid` act as √n × paid. Here
    # n × paid is the total magnitude of the partial sums, `sums.size / ROUNDINGS`.
    size = jnp.sqrt(paid * jnp.maximum(sums.size / ROUNDINGS, paid))
    # If all the scores are huge, rounding hides none of them, and one labelling has all the weight.
    is_certain = (most_uncertain < ACCURACY) & (-least_negative > epsilon(paid) * paid)
    # It also suffices that no score paid is large enough to count as a penalty, or that rounding a
    # sum of this size moves no probability by more than `ACCURACY`, the error allowed in one.
    return (paid < LEAST_PENALTY) | is_resolved(size, model.temperature) | is_certain


class ShrunkResult(NamedTuple):
    """What a recursion found for a model whose huge penalties were shrunk to moderate ones."""

    sums: Sums
    beliefs: Scores
    shrinkage: Shrinkage  # how the penalties were shrunk, from which the true value follows
    mean_score: Scalar  # <b, θ> of the shrunk scores, without the constant
    is_accurate: Scalar  # False if rounding may have moved the marginals

    @classmethod
    def of(cls, model: Model, sum_out: Callable[[Model], tuple[Sums, Scores]]) -> "ShrunkResult":
        """Shrink the model's penalties, and run `sum_out` on the result."""
        shrinkage = Shrinkage.of(model)
        shrunk = shrinkage.of_model(model)
        sums, beliefs = sum_out(shrunk)
        is_accurate = jnp.array(True)
        if model.nodes.size:  # a model with no variables has nothing to round
            is_accurate = _is_accurate(*lax.stop_gradient((shrunk, sums, beliefs)))
        return cls(sums, beliefs, shrinkage, _mean_score(shrunk, beliefs), is_accurate)

    def solution(self, model: Model) -> Solution:
        """The solution of the original model, with its constant and its penalties restored."""
        total, t = accurate_sum(self.sums.terms), model.temperature
        entropy_term = finite(total) - self.mean_score  # since the value is <b, θ> + t H(b)
        entropy = jnp.where(t > 0, entropy_term / jnp.where(t > 0, t, 1), 0)
        solution = Solution.exact(total, RecursionState(self.sums, self.beliefs, entropy))
        return solution._replace(converged=self.is_accurate).completed(model, self.shrinkage)


@dataclass(frozen=True)
class UnrolledThrough(Unrolled):
    """Differentiates the beliefs through `sum_out`, for a recursion whose `solve` will not do."""

    sum_out: Callable[[Model], tuple[Sums, Scores]]

    def differentiable(self, algorithm: Algorithm, problem: Problem) -> Solution:
        """The solution of a model whose penalties are shrunk already, as `Unrolled` leaves them."""
        model = problem.model
        sums, beliefs = self.sum_out(model)
        no_shrinkage, mean_score = Shrinkage.none(model.temperature), _mean_score(model, beliefs)
        result = ShrunkResult(sums, beliefs, no_shrinkage, mean_score, jnp.array(True))
        return result.solution(model)


@dataclass(frozen=True)
class Recursion(Algorithm):
    """An exact algorithm. A subclass supplies `sum_out`, `totals` and `backtrack`.

    From those, the other methods implement `Algorithm`, the interface that queries and training
    call. A `ring` is the arithmetic: `LogDomain` for sums of probabilities, `MaxPlus` for maxima.
    """

    name = "dynamic programming"

    def sum_out(self, model: Model) -> tuple[Sums, Scores]:
        """The value at the model's temperature, and the beliefs."""
        raise NotImplementedError

    def totals(self, model: Model, ring: Semiring) -> PerState:
        """For each node and state, the ring's total over the labellings that have that state.

        These are log-marginals or max-marginals, shifted so that each node's peak is 0.
        """
        raise NotImplementedError

    def backtrack(self, model: Model, ring: Semiring, noise: PerState) -> tuple[PerNode, Sums]:
        """Fix the variables in turn, each at its best state given those already fixed.

        The `noise` is added to the scores of each choice. Gumbel noise times the ring's
        temperature draws an exact sample.
        """
        raise NotImplementedError

    @property
    def adjoint(self) -> Adjoint:
        """The beliefs are differentiated through the steps of the recursion."""
        return Unrolled()

    @functools.partial(jax.jit, static_argnums=0)  # so that its derivative reuses the trace
    def solve(self, problem: Problem) -> Solution:
        """The value and the beliefs, for a model whose nodes' and factors' best scores are 0."""
        return ShrunkResult.of(problem.model, self.sum_out).solution(problem.model)

    def unbounded(self, problem: Problem) -> tuple[Algorithm, Problem, Scalar]:
        """The algorithm and the problem that `sample` and `k_best` use, and a status of OK.

        The name is for algorithms that must first remove bounds on the states' frequencies. This
        one only shrinks the penalties, which keeps the distribution and the labellings' order.
        """
        shrunk = Shrinkage.of(problem.model).of_model(problem.model)
        return super().unbounded(problem._replace(model=shrunk))

    def evaluate_together(self, problems: Sequence[Problem]) -> list[Solution]:
        """Solve problems that differ only in their nodes' scores, as one batch under `vmap`."""

        def evaluate(nodes: PerState) -> Solution:
            model = problems[0].model.with_nodes(nodes)
            # `prepare` shifts the best scores to 0, and `evaluate` is a differentiable `solve`.
            return self.evaluate(self.prepare(problems[0]._replace(model=model)))

        solutions = jax.vmap(evaluate)(jnp.stack([problem.model.nodes for problem in problems]))
        return [jax.tree.map(lambda x, i=i: x[i], solutions) for i in range(len(problems))]

    def lagrangian(self, model: Model, solution: Solution) -> Scalar:
        """<b, θ> + ε H(b), whose gradient in θ and ε, with b held fixed, is the value's."""
        state = solution.state
        return expected_score(state.beliefs, model.scores) + model.temperature * state.entropy

    def bound(self, model: Model, solution: Solution, beliefs: Scores) -> Scalar:
        """The exact value, raised by the most that rounding can have taken from it."""
        sums, shrinkage = solution.state.sums, solution.shrinkage
        assert shrinkage is not None
        # This adds up the terms, the constant and what shrinking took off, rounding upwards. The
        # last argument is the error so far: that of the sums, and that of exp and log.
        return rounded_up_total(
            model, shrinkage, [sums.terms], sums.rounding + entropy_rounding(model)
        )

    def log_beliefs(self, model: Model, solution: Solution) -> PerState:
        """The nodes' log-marginals, in which the penalties have their true sizes again."""
        ring, shrinkage = LogDomain(model.temperature[None]), Shrinkage.of(model)
        totals = self.totals(shrinkage.of_model(model), ring)
        return log_softmax(shrinkage.restored(totals), ring.temperature)

    def best(self, problem: Problem) -> Best:
        """The best labelling. It counts as proved unless it pays a score that hides the others."""
        shrinkage = Shrinkage.of(problem.model)
        model = shrinkage.of_model(problem.model)
        labels, sums = self.backtrack(model, MaxPlus(), jnp.zeros_like(model.nodes))
        excess = sums.rounding  # another labelling can be better only by rounding
        is_proved = pays_little(model, labels)
        return Best(
            labels,
            bound=rounded_up_total(model, shrinkage, [sums.terms], excess),  # on every score
            excess=excess,
            is_tight=is_proved,  # rounding alone accounts for the excess
            converged=is_proved,
            preference=model.nodes,  # ranks the states, should a search have to repair the labels
            penalty=jnp.full_like(excess, jnp.inf),  # no finite score was taken as forbidden
        )
