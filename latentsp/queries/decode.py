"""The best labelling, and how far from optimal it can be."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms import rounding
from latentsp.algorithms.base import Algorithm, Best, Problem
from latentsp.algorithms.bound import raised
from latentsp.algorithms.search import find_feasible
from latentsp.algorithms.settings import Settings, check_settings
from latentsp.algorithms.solver import DEFAULT_SOLVER, Solver
from latentsp.algorithms.two_temperatures import hidden_nodes, sharpen
from latentsp.core.arrays import is_concrete, namespace, resize, to_host
from latentsp.core.axes import HostOrDevice, PerNode, Scalar
from latentsp.core.compiling import quick_jit
from latentsp.core.numerics import epsilon
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree
from latentsp.core.semirings import finite
from latentsp.core.status import Status, flag, poison, report, worst
from latentsp.graphs.graph import Graph
from latentsp.model.build import merge_potentials
from latentsp.model.evidence import check_evidence, check_hidden, one_hot_scores
from latentsp.model.model import Model
from latentsp.model.potentials import Checked, Potentials, check_potentials, with_narrow_tables
from latentsp.queries.dispatch import ask

# A proof counts only if its rounding is within this many of the labelling's own. It can be far more
# when the model has huge scores that no labelling can reach.
MAX_PROOF_ROUNDINGS = 4096
LIKELY = 0.9  # of a variable's highest belief: the states among which marginal MAP then chooses


@pytree
class Decoding:
    """The result of `decode`.

    Attributes:
        labels: (N,) states; -1 for padding and for variables that were summed out.
        score: the labelling's score, -inf if it breaks a hard constraint.
        bound: at least every labelling's score.
        optimal: whether the labelling is proved the best, up to the rounding of its own terms.
        status: a `Status` value.
    """

    labels: Array
    score: Array
    bound: Array
    optimal: Array
    status: Array

    __repr__ = brief_repr

    @property
    def gap(self) -> Array:
        """The most by which a better labelling could beat this one: 0 if it is `optimal`."""
        return jnp.where(self.optimal | (self.bound == self.score), 0, self.bound - self.score)


def decode(
    graph: Graph,
    potentials: Potentials,
    evidence: Any = None,
    *,
    hidden: Any = None,
    solver: Solver = DEFAULT_SOLVER,
) -> Decoding:
    """Find the labelling with the highest score: exactly on a forest, otherwise with a bound.

    On a loopy graph this solves the linear relaxation, rounds variable by variable so that ties
    stay consistent, and improves the result locally. If that breaks a hard constraint, it searches
    for a feasible labelling by bounded backtracking, except under `jit` or `vmap`.

    Args:
        graph, potentials, evidence, solver: as for `infer`.
        hidden: an (N,) mask of variables to sum out at temperature 1 (marginal MAP). The score
            is then `infer`'s log-partition function given the labels.

    >>> from latentsp import chain
    >>> decode(chain(2, 2), {"edges": jnp.log(jnp.array([[0.0, 5], [3, 3]]))}).labels.tolist()
    [0, 1]
    """
    potentials, evidence = check_potentials(graph, potentials), check_evidence(graph, evidence)
    settings = check_settings(graph, 1.0, None, solver)
    result = ask(decoding, graph, potentials, evidence, settings, check_hidden(graph, hidden))
    report(result.status, "decode")
    return result


def _concluded(best: Best, score: Scalar, size: Scalar, count: Scalar) -> Decoding:
    """`size` is the sum of the magnitudes of the score's terms, of which there are `count`."""
    plain, size = lax.stop_gradient((score, size))
    is_feasible, margin = plain > -jnp.inf, epsilon(size) * jnp.nan_to_num(size)
    is_precise = best.excess <= MAX_PROOF_ROUNDINGS * (margin + epsilon(size) * count)
    optimal = is_feasible & best.is_tight & is_precise
    above_score = jnp.where(is_feasible, raised(plain + (best.excess + margin), 1), jnp.inf)
    bound = jnp.maximum(jnp.minimum(best.bound, above_score), plain)
    status = worst(
        flag(~best.converged & ~optimal, Status.NOT_CONVERGED),
        flag(~is_feasible, Status.NO_LABELLING),
        flag(bound == -jnp.inf, Status.INFEASIBLE),
    )
    return Decoding(best.labels, score, bound, optimal, status)


def _scored(model: Model, best: Best) -> Decoding:
    nodes, factors = model.terms(best.labels)
    size = abs(finite(jnp.concatenate([model.offset_size[None], nodes, *factors]))).sum()
    count = model.skeleton.is_variable.sum().astype(size.dtype)
    return _concluded(best, model.score(best.labels), size, count)


def _summed_out(algorithm: Algorithm, problem: Problem, hidden: PerNode, best: Best) -> Decoding:
    """The outputs' score is the value with them clamped, which on a loop is itself an estimate."""
    model, labels = problem.model, jnp.where(hidden, -1, best.labels)
    clamps = one_hot_scores(jnp.where(model.skeleton.is_variable, labels, -1), model.nodes)
    clamped = algorithm.prepare(problem._replace(model=model.with_nodes(model.nodes + clamps)))
    score = algorithm.evaluate(clamped).value
    excess = best.bound - lax.stop_gradient(score)
    size = abs(finite(score)) + model.skeleton.is_variable.sum().astype(score.dtype)
    is_tight = (excess <= 64 * epsilon(score) * size) & (not algorithm.keeps_messages)
    best = best._replace(labels=labels, excess=jnp.maximum(excess, 0), is_tight=is_tight)
    return _concluded(best, score, size, size)


def _marginal_map(algorithm: Algorithm, problem: Problem, hidden: PerNode) -> Best:
    model, everything = problem.model, algorithm.solve(problem)
    bound = algorithm.bound(model, everything, algorithm.beliefs(model, everything))
    warm = problem._replace(start=everything.messages)
    solution, beliefs = sharpen(algorithm, warm, jnp.zeros_like(bound), hidden)
    is_likely = hidden[:, None] | (beliefs >= LIKELY * beliefs.max(1, keepdims=True))
    narrowed = model.with_nodes(jnp.where(is_likely, model.nodes, -jnp.inf))
    best = algorithm.best(algorithm.prepare(problem._replace(model=narrowed)))
    return best._replace(bound=bound, converged=solution.converged, preference=beliefs)


@quick_jit("algorithm")
def _decode(
    algorithm: Algorithm, problem: Problem, prepared: Problem, hidden: PerNode | None
) -> tuple[Decoding, Best]:
    fixed = lax.stop_gradient(prepared)
    if hidden is None:
        return _scored(problem.model, best := algorithm.best(fixed)), best
    best = _marginal_map(algorithm, fixed, hidden)
    return _summed_out(algorithm, problem, hidden, best), best


@quick_jit("algorithm")
def _polish(
    algorithm: Algorithm, problem: Problem, hidden: PerNode | None, found: Best
) -> Decoding:
    """Improve and score labels that the search found."""
    labels = rounding.improve(problem.model.centred(), found.labels)
    excess = found.bound - problem.model.score(labels)
    is_tight = excess <= 64 * epsilon(excess) * (abs(found.bound) + 1)
    best = found._replace(
        labels=labels, excess=excess, is_tight=is_tight, converged=jnp.array(True)
    )
    return (
        _scored(problem.model, best)
        if hidden is None
        else _summed_out(algorithm, problem, hidden, best)
    )


def decoding(
    graph: Graph,
    potentials: Checked,
    evidence: HostOrDevice,
    settings: Settings,
    hidden: HostOrDevice,
) -> Decoding:
    if hidden is not None:
        potentials, hidden = with_narrow_tables(graph, potentials), hidden_nodes(graph, hidden)
    algorithm, problem = settings.pose(graph, potentials, evidence)
    result, best = to_host(_decode(algorithm, problem, algorithm.prepare(problem), hidden))
    # Rounding may have broken a hard constraint, or paid a penalty that stands for one.
    if is_concrete(result) and result.bound - result.score >= best.penalty / 2:
        merged, preference = merge_potentials(graph, potentials, evidence), best.preference
        outcome = find_feasible(
            graph, merged, resize(preference, graph.shapes["unary"]), best.penalty
        )
        if outcome.labels is not None:
            found = best._replace(labels=resize(outcome.labels, best.labels.shape))
            result = to_host(_polish(algorithm, problem, hidden, found))
        elif outcome.is_proof and best.penalty == np.inf:
            result = replace(result, bound=result.score, status=np.int32(Status.INFEASIBLE))
    status = worst(result.status, settings.status(graph, potentials, evidence))
    labels = result.labels[: graph.num_variables]
    labels = namespace(labels, graph).where(graph.num_states > 0, labels, -1)
    score, bound = poison(status, (result.score, result.bound))
    return Decoding(labels, score, bound, result.optimal & (status == Status.OK.value), status)
