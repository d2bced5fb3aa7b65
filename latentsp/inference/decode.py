"""The best labelling, and how far from optimal it can be."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.graphs.graph import UNARY, Graph
from latentsp.inference import chain, engine, forest, rounding
from latentsp.inference.bound import rounding_margin, upper_bound
from latentsp.inference.counting import check_counting
from latentsp.inference.engine import Settings
from latentsp.inference.evidence import check_evidence, check_hidden, one_hot_scores
from latentsp.inference.infer import DEFAULT_SOLVER, input_status, poison, raise_or_warn, true_bound
from latentsp.inference.loop import FixedPoint
from latentsp.inference.potentials import Potentials, check_potentials
from latentsp.inference.scores import Scores, build_scores, labelling_score
from latentsp.inference.search import find_feasible
from latentsp.inference.semirings import finite
from latentsp.inference.solver import Messages, Solver
from latentsp.inference.status import Status, flag, is_concrete, worst
from latentsp.inference.summary import summary
from latentsp.inference.tempering import sharpen
from latentsp.pytree import pytree


@pytree
class Decoding:
    """The result of `decode`.

    Attributes:
        labels: (N,) states; -1 for padding and for variables that were summed out.
        score: the labelling's score, -inf if it breaks a hard constraint.
        bound: at least every labelling's score.
        optimal: whether the gap is within rounding, which proves the labelling the best.
        status: a `Status` value.
    """

    labels: Array
    score: Array
    bound: Array
    optimal: Array
    status: Array

    __repr__ = summary

    @property
    def gap(self) -> Array:
        """The most by which a better labelling could beat this one."""
        return jnp.where(self.bound == self.score, 0, self.bound - self.score)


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
    settings = engine.check_settings(graph, 1.0, None, solver)
    result, preference = decode_checked(
        graph, potentials, evidence, settings, check_hidden(graph, hidden)
    )
    if is_concrete(result) and result.status == Status.NO_LABELLING:
        result = _after_search(graph, potentials, evidence, settings, hidden, result, preference)
    raise_or_warn(result.status, "decode", graph, potentials)
    return result


def _best_labelling(
    graph: Graph, scores: Scores, settings: Settings
) -> tuple[Array, Array, Array, Array]:
    """Labels, an upper bound (-inf where the labels' own score is one), convergence and beliefs."""
    if graph.is_forest:
        method = chain if chain.applies(graph, scores) else forest
        no_bound = jnp.array(-jnp.inf, scores.unary.dtype)
        return method.best_labelling(graph, scores), no_bound, jnp.array(True), scores.unary
    solver = replace(settings.solver, unroll=None)
    settings = Settings(jnp.zeros(()), check_counting(graph, "uniform"), solver, first_order=True)
    point = engine.solve(graph, scores, settings, Messages({})).detail
    assert isinstance(point, FixedPoint)
    labels = rounding.improve(graph, scores, rounding.round_beliefs(graph, scores, point))
    dual, margin = upper_bound(graph, scores, point.lam)
    return labels, jnp.minimum(dual, point.value) + margin, point.converged, point.beliefs[UNARY]


def _summed_out(graph: Graph, scores: Scores, settings: Settings, labels: Array) -> Array:
    clamped = scores.with_unary(scores.unary + one_hot_scores(labels, scores.unary))
    return engine.evaluate(graph, clamped, settings, Messages({}))[0]


def _conclude(
    graph: Graph, scores: Scores, labels: Array, score: Array, bound: Array, converged: Array
) -> Decoding:
    plain = lax.stop_gradient(score)
    margin = rounding_margin(abs(plain) + abs(finite(lax.stop_gradient(scores.unary))).max(1).sum())
    optimal = (plain > -jnp.inf) & (bound - plain <= 16 * margin)
    bound = jnp.maximum(bound, plain + margin)
    status = worst(
        flag(~converged & ~optimal, Status.NOT_CONVERGED),
        flag(plain == -jnp.inf, Status.NO_LABELLING),
        flag(bound == -jnp.inf, Status.INFEASIBLE),
    )
    return Decoding(jnp.where(graph.num_states > 0, labels, -1), score, bound, optimal, status)


@jax.jit
def decode_checked(
    graph: Graph,
    potentials: Potentials,
    evidence: Array | None,
    settings: Settings,
    hidden: Array | None,
) -> tuple[Decoding, Array]:
    """`decode` without the search, and each variable's preference among its states."""
    scores = build_scores(graph, potentials, evidence)
    fixed = lax.stop_gradient(scores)
    if hidden is None:
        labels, bound, converged, preference = _best_labelling(graph, fixed, settings)
        score = labelling_score(graph, scores, labels)
    else:
        everything = engine.solve(graph, fixed, replace(settings, first_order=True), Messages({}))
        _, solution, preference = sharpen(
            graph, fixed, settings, jnp.zeros(()), hidden, everything.messages
        )
        likely = hidden[:, None] | (preference >= 0.9 * preference.max(1, keepdims=True))
        narrowed = fixed.with_unary(jnp.where(likely, fixed.unary, -jnp.inf))
        labels = jnp.where(hidden, -1, _best_labelling(graph, narrowed, settings)[0])
        score, converged = _summed_out(graph, scores, settings, labels), solution.converged
        bound = true_bound(graph, fixed, settings, everything)
    result = _conclude(graph, scores, labels, score, bound, converged)
    status = worst(result.status, input_status(graph, potentials, evidence, settings))
    score, bound = poison(status, (result.score, result.bound))
    # On a loopy graph a summed-out score is itself an estimate, so it proves nothing.
    optimal = result.optimal & (status == Status.OK) & (hidden is None or graph.is_forest)
    return Decoding(result.labels, score, bound, optimal, status), preference


_build_scores = jax.jit(build_scores)


@jax.jit
def _polish(
    graph: Graph,
    scores: Scores,
    settings: Settings,
    hidden: Array | None,
    labels: Array,
    bound: Array,
) -> Decoding:
    labels = rounding.improve(graph, scores, labels)
    if hidden is None:
        return _conclude(
            graph, scores, labels, labelling_score(graph, scores, labels), bound, jnp.array(True)
        )
    labels = jnp.where(hidden, -1, labels)
    result = _conclude(
        graph, scores, labels, _summed_out(graph, scores, settings, labels), bound, jnp.array(True)
    )
    return replace(result, optimal=jnp.array(False))


def _after_search(
    graph: Graph,
    potentials: Potentials,
    evidence: Array | None,
    settings: Settings,
    hidden: Any,
    failed: Decoding,
    preference: Array,
) -> Decoding:
    scores = _build_scores(graph, potentials, evidence)
    outcome = find_feasible(graph, scores, np.asarray(preference))
    if outcome.labels is not None:
        return _polish(
            graph, scores, settings, check_hidden(graph, hidden), outcome.labels, failed.bound
        )
    if outcome.is_proof:
        return replace(failed, bound=failed.score, status=jnp.int32(Status.INFEASIBLE))
    return failed
