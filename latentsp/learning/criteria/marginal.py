"""A loss on the approximate marginals, differentiated through inference (Domke, 2013)."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp

from latentsp.algorithms.settings import Settings
from latentsp.algorithms.solver import Solver
from latentsp.core.arrays import resize
from latentsp.core.axes import Scalar
from latentsp.core.pytree import pytree
from latentsp.core.semirings import soft_maximum
from latentsp.core.status import worst
from latentsp.graphs.graph import UNARY
from latentsp.learning.criteria.base import NO_MESSAGES, Criterion, Example, ExampleLoss
from latentsp.model.evidence import as_label, refuse_shares, unlabelled, with_evidence

# This criterion's default solver takes exactly 10 sweeps. The gradient goes back through every one,
# so more of them would cost time and memory.
TRUNCATED = Solver(unroll=10)


@pytree
class Marginal(Criterion):
    """−Σ log b_i(label_i) over the labelled variables, where b is the beliefs without the labels.

    No messages are kept: every evaluation sweeps from zero messages, as prediction will.
    """

    settings: Settings  # the temperature, counting numbers, solver and algorithm of inference

    @property
    def is_exact(self) -> bool:
        """An algorithm that keeps no messages is an exact one."""
        return not self.settings.algorithm.keeps_messages

    def at_temperature(self, temperature: Scalar) -> Self:
        """The same criterion at the temperature that training asks for."""
        return replace(self, settings=replace(self.settings, temperature=temperature))

    def term(self, example: Example, is_complete: bool = False) -> ExampleLoss:
        """One example's loss, which training sums. Complete labels get no special treatment."""
        graph, potentials, labels, *_ = example
        refuse_shares(labels, "a loss on the marginals")  # raises for bounds on states' frequencies
        algorithm, problem = self.settings.pose(graph, potentials, None)  # with no evidence
        problem = algorithm.prepare(problem)  # shifts the scores, for precision
        # `evaluate` makes only the value differentiable; `follow` does that for the beliefs.
        solution = algorithm.adjoint.follow(algorithm, problem, algorithm.evaluate(problem))
        log_beliefs = resize(algorithm.log_beliefs(problem.model, solution), graph.shapes[UNARY])
        # A label may allow several states or weight them, so take a logsumexp over the states.
        weighted = with_evidence(graph, log_beliefs, labels)
        log_masses = soft_maximum(weighted, jnp.ones(1, weighted.dtype))[:, 0]
        # Soft labels, which have `_scores`, count even where they favour no state.
        has_no_label = unlabelled(graph, labels) & (as_label(labels)._scores() is None)
        value = -jnp.where(has_no_label, 0, log_masses).sum()
        status = self.settings.status(graph, potentials, labels)
        return ExampleLoss(value, NO_MESSAGES, worst(status, self.settings.outcome(solution)))
