"""The interface of an inference algorithm: a `Problem` goes in, and a `Solution` comes out.

For scores θ, temperature ε and counting numbers c (the weights of the entropies), a solution's
*value* is A(θ; ε, c): the exact or approximate ε ln Σ exp(θ / ε). Its gradient in θ is the beliefs
b. A `Model` holds θ, ε, c and the graph, whose factors are stored in arrays called *families*.

A *penalty* is a huge finite negative score, such as -1e9. Paying one would round other scores away,
so an algorithm may *shrink* it to a moderate one that gives the same distribution, and then add the
difference to the value. A `Shrinkage` records the true sizes and the shrunk ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms.solver import Solver
from latentsp.core.arrays import namespace
from latentsp.core.axes import HostOrDevice, Incoming, PerNode, PerState, Scalar
from latentsp.core.numerics import cancelling_sum
from latentsp.core.status import Status, flag, worst
from latentsp.model.model import Model, Scores
from latentsp.model.shrinking import Shrinkage

AlgorithmState = Any  # a pytree of arrays, whose class each algorithm chooses


class Problem(NamedTuple):
    """What an algorithm solves, once `Algorithm.prepare` has been applied to it.

    The last three fields serve particular algorithms, and are None for the others. Their classes
    are not named in the types because they are defined in modules that import this one.
    """

    model: Model
    solver: Solver  # when to stop passing messages
    # Each family's first (factors, positions, states) messages; empty if the algorithm has none.
    start: tuple[Incoming, ...]
    # A `message_passing.penalties.GapScales`, which says which scores count as penalties.
    # `BlockDescent.prepare` fills it in.
    gap_scales: Any = None
    # A `shares.multipliers.Bounds`: the least and greatest *share* of each state, which is the
    # fraction of the variables that take it. The algorithm `Bounded` enforces them.
    bounds: Any = None
    # (states + 1,) the start for `Bounded`: each state's Lagrange multiplier, and a curvature.
    multipliers: HostOrDevice = None


class Solution(NamedTuple):
    """What `Algorithm.solve` found."""

    value: Scalar  # A(θ; ε, c)
    converged: Scalar
    sweeps: Scalar
    messages: tuple[Incoming, ...]  # in the form of `Problem.start`, for a later warm start
    state: AlgorithmState  # whatever else the algorithm needs in order to give beliefs and bounds
    multipliers: HostOrDevice = None  # in the form of `Problem.multipliers`
    shrinkage: Shrinkage | None = None  # how the model's penalties were shrunk to solve it
    addends: Array | None = None  # terms that add up to the value, with the penalties still shrunk

    @classmethod
    def exact(cls, value: Scalar, state: AlgorithmState) -> "Solution":
        """The solution of an exact algorithm, which converges in one sweep and has no messages."""
        return cls(value, jnp.array(True), jnp.int32(1), (), state)

    @classmethod
    def of_labelling(cls, model: Model, labels: PerNode) -> "Solution":
        """The solution with every variable clamped, whose value is the labelling's score."""
        return cls.exact(model.score(labels), None)._replace(addends=model.addends(labels))

    def completed(self, model: Model, shrinkage: Shrinkage) -> "Solution":
        """Add to the value the model's constant, and what shrinking took off the penalties paid.

        `model.remainder` is what rounding took from the constant, which `minus` needs to be exact.
        """
        total, constant = self.value, model.scores.constant
        return self._replace(
            value=shrinkage.restored(total) + constant,
            shrinkage=shrinkage,
            addends=jnp.concatenate([jnp.stack([total, constant]), model.remainder]),
        )

    def shrunk(self, model: Model) -> Model:
        """The model with its penalties as they were when it was solved."""
        return self.shrinkage.of_model(model) if self.shrinkage else model

    def minus(self, other: "Solution") -> Scalar:
        """The difference of the values, in which a huge penalty that both pay cancels exactly."""
        plain = self.value - other.value
        terms = jnp.append(_terms_of_value(self), -_terms_of_value(other))
        exact = lax.stop_gradient(cancelling_sum(terms))
        # The result has the exact difference's value, and the plain one's derivative.
        return jnp.where(jnp.isfinite(plain), exact + (plain - lax.stop_gradient(plain)), plain)

    @property
    def status(self) -> Scalar:
        """OK, NOT_CONVERGED or INFEASIBLE, as a `Status` value."""
        infeasible = flag(self.value == -jnp.inf, Status.INFEASIBLE)
        has_not_converged = namespace(self.converged).logical_not(self.converged)  # NumPy or JAX
        return worst(flag(has_not_converged, Status.NOT_CONVERGED), infeasible)


def _terms_of_value(solution: Solution) -> Array:
    """A vector that adds up to the value, in which no huge term has been added to a small one."""
    addends, shrinkage = solution.addends, solution.shrinkage
    if addends is None:
        return solution.value[None]
    if not shrinkage:
        return addends
    # Only the first addend holds shrunk penalties. `owed` gives the terms that make them true.
    return jnp.append(addends, jnp.stack(shrinkage.owed(addends[0])))


class Best(NamedTuple):
    """The best labelling that an algorithm found, and what it can prove of all the others."""

    labels: PerNode
    bound: Scalar  # no labelling scores more than this
    excess: Scalar  # no labelling beats `labels` by more than this
    is_tight: Scalar  # floating-point rounding alone accounts for the excess
    converged: Scalar
    # These two guide the search for a feasible labelling, which runs if `labels` pays a penalty.
    preference: PerState  # higher for the states that it should try first
    penalty: Scalar  # it takes scores this far below their factor's best as forbidden


class Adjoint:
    """A way to differentiate solutions. This base class uses plain automatic differentiation."""

    def solve(self, algorithm: "Algorithm", problems: Sequence[Problem]) -> list[Solution]:
        """Solve problems that share their factors, so that the values can be differentiated."""
        return [algorithm.solve(problem) for problem in problems]

    def follow(self, algorithm: "Algorithm", problem: Problem, solution: Solution) -> Solution:
        """The same solution, whose state and messages can be differentiated in the problem.

        Use it for derivatives of the beliefs. The result's value need not have a derivative.
        """
        return solution


@dataclass(frozen=True)
class Algorithm:
    """A way to solve models. It is hashable, and is a static argument of compiled programs.

    A subclass supplies `adjoint`, `solve`, `lagrangian` and `bound`, and `best` if it can decode.
    """

    keeps_messages = False  # whether it starts from messages and returns new ones
    name = "message passing"  # as `decode` reports it

    @property
    def adjoint(self) -> Adjoint:
        """How this algorithm's solutions are differentiated."""
        raise NotImplementedError

    def suited_to(self, model: Model) -> "Algorithm":
        """The algorithm to run in place of this one, now that the kinds of factor are known."""
        return self

    def for_every_belief(self, model: Model) -> Model:
        """The model to solve if factors that share one table are each to get a separate belief."""
        return model

    def prepare(self, problem: Problem) -> Problem:
        """Centre the model: shift the best score of each node and factor to 0, for precision.

        This stays in NumPy if the problem is in NumPy, and so compiles nothing.
        """
        return problem._replace(model=problem.model.centred())

    def solve(self, problem: Problem) -> Solution:
        """Solve a prepared problem. Use `evaluate` if the value is to be differentiated."""
        raise NotImplementedError

    def lagrangian(self, model: Model, solution: Solution) -> Scalar:
        """A function that, with the solution held fixed, has the value's gradient in the model."""
        raise NotImplementedError

    def bound(self, model: Model, solution: Solution, beliefs: Scores) -> Scalar:
        """An upper bound on the true ε ln Σ exp(θ / ε), which allows for rounding."""
        raise NotImplementedError

    def log_beliefs(self, model: Model, solution: Solution) -> PerState:
        """The logarithms of the nodes' beliefs, finite even where the beliefs underflow."""
        raise NotImplementedError

    def best(self, problem: Problem) -> Best:
        """Seek the labelling with the highest score in a prepared problem."""
        raise NotImplementedError

    def fixed_point_map(self, model: Model, solution: Solution) -> tuple[Incoming, ...]:
        """For the `Implicit` adjoint: a differentiable map that leaves converged messages alone."""
        raise NotImplementedError

    def state_from_messages(self, model: Model, solution: Solution) -> AlgorithmState:
        """For the `Implicit` adjoint: the state, as a differentiable function of the messages."""
        raise NotImplementedError

    def unbounded(self, problem: Problem) -> tuple["Algorithm", Problem, Scalar]:
        """An algorithm and a problem with the same distribution but no bounds on shares.

        The third result is the status of the search for that problem.
        """
        return self, problem, jnp.int32(Status.OK)

    def evaluate(self, problem: Problem) -> Solution:
        """`solve`, with a value that can be differentiated."""
        return self.adjoint.solve(self, [problem])[0]

    def evaluate_together(self, problems: Sequence[Problem]) -> list[Solution]:
        """Prepare and evaluate problems that share their factors and their temperature."""
        return self.adjoint.solve(self, [self.prepare(problem) for problem in problems])

    def beliefs(self, model: Model, solution: Solution) -> Scores:
        """The nodes' and factors' beliefs: the value's gradient, so in the shape of the scores."""
        return jax.grad(lambda s: self.lagrangian(replace(model, scores=s), solution))(model.scores)
