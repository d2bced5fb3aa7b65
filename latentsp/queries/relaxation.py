"""Decoding by one compiled algorithm: an exact one, or else by rounding the linear relaxation.

An algorithm returns a `Best`: labels, a bound on all scores, and the *excess*, which is the most by
which another labelling can beat them. It works on a *prepared* problem, whose model is *centred*:
the best score of each variable and factor is 0. This file scores the labels on the given model, and
decides whether they are proved optimal.

A *penalty* is a huge finite negative score. `Shares` are evidence that bounds the fraction of the
variables in each state. In marginal MAP the *hidden* variables are summed out, and the others are
the *outputs*.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms import rounding
from latentsp.algorithms.base import Algorithm, Best, Problem
from latentsp.algorithms.bound import raised
from latentsp.algorithms.message_passing.block_descent import BlockDescent
from latentsp.algorithms.message_passing.wavefront import Wavefront
from latentsp.algorithms.search.backtracking import find_feasible
from latentsp.algorithms.settings import Settings
from latentsp.algorithms.shares.moves import misses_bounds, moved_within_bounds
from latentsp.algorithms.two_temperatures import hidden_nodes, solve_with_two_temperatures
from latentsp.core.arrays import is_concrete, namespace, resize, to_host
from latentsp.core.axes import HostOrDevice, PerNode, Scalar
from latentsp.core.compiling import quick_jit
from latentsp.core.numerics import epsilon
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree, static
from latentsp.core.semirings import finite
from latentsp.core.status import Status, flag, nan_on_bad_input, worst
from latentsp.graphs.graph import Graph
from latentsp.model.evidence import CheckedLabel, one_hot_scores
from latentsp.model.model import Model
from latentsp.model.potentials import Checked, with_low_arity_tables
from latentsp.model.tables import Tables

# A labelling counts as optimal if its excess is within so many roundings of its own terms. A
# larger number proves more labellings, and each less precisely.
PROOF_ROUNDINGS = 4096  # if the algorithm has shown, factor by factor, that rounding is the cause
GAP_ROUNDINGS = 64  # if all that is known is the gap between the score and the bound
LIKELY = 0.9  # marginal MAP keeps the states with at least this fraction of the highest belief


@pytree
class Decoding:
    """The result of `decode`.

    Attributes:
        labels: (N,) states; -1 for padding and for variables that were summed out.
        score: the labelling's score, -inf if it breaks a hard constraint.
        bound: at least every labelling's score.
        gap: the most by which another labelling could beat this one; 0 if it is `optimal`.
        optimal: whether the labelling is proved the best, up to the rounding of its own terms.
        status: a `Status` value.
        method: the name of the method that gave the labelling.
        is_exact: whether that method is exact on this model. Another may still prove its answer.

    >>> import latentsp as lsp
    >>> best = lsp.decode(lsp.grid((2, 2), 2), {"horizontal": lsp.Potts(1.0)})
    >>> float(best.score), bool(best.optimal), best.method
    (2.0, True, 'minimum cut')
    """

    labels: Array
    score: Array
    bound: Array
    optimal: Array
    status: Array
    method: str = static(default="")
    is_exact: HostOrDevice = np.False_

    __repr__ = brief_repr

    @property
    def gap(self) -> Array:
        """The most by which a better labelling could beat this one: 0 if it is `optimal`."""
        return jnp.where(self.optimal | (self.bound == self.score), 0, self.bound - self.score)


def _as_decoding(best: Best, score: Scalar, magnitude: Scalar, optimal: Scalar) -> Decoding:
    """Add the bound and the status. `magnitude` is the sum of the sizes of the score's terms."""
    fixed_score, magnitude = lax.stop_gradient((score, magnitude))
    is_feasible = fixed_score > -jnp.inf
    score_rounding = epsilon(magnitude) * jnp.nan_to_num(magnitude)
    # The score plus the excess is a second upper bound, which may be tighter than the algorithm's.
    # `raised` allows for one more rounding, that of this sum.
    above_score = raised(fixed_score + (best.excess + score_rounding), 1)
    bound = jnp.minimum(best.bound, jnp.where(is_feasible, above_score, jnp.inf))
    bound = jnp.maximum(bound, fixed_score)
    status = worst(  # the gravest of the statuses whose conditions hold
        flag(~best.converged & ~optimal, Status.NOT_CONVERGED),
        flag(~is_feasible, Status.NO_LABELLING),
        flag(bound == -jnp.inf, Status.INFEASIBLE),
    )
    return Decoding(best.labels, score, bound, optimal & is_feasible, status)


def _magnitude(model: Model, labels: PerNode) -> Scalar:
    """The sum of the absolute values of a labelling's finite terms."""
    nodes, factors = model.terms(labels)
    return abs(finite(jnp.concatenate([nodes, *factors]))).sum()


def _is_rounding(excess: Scalar, model: Model, magnitude: Scalar, roundings: int) -> Scalar:
    """Whether the excess is within so many roundings of the magnitude, plus 1 for each term."""
    # `num_regions` counts the terms: the variables and the factors.
    scale = magnitude + model.skeleton.num_regions.astype(magnitude.dtype)
    return excess <= roundings * epsilon(magnitude) * scale


def _scored(model: Model, centred: Model, best: Best) -> Decoding:
    """Score the labelling on the model as given, and decide whether it is proved optimal."""
    # The tolerance follows the smaller magnitude. An offset enlarges it in the given model, and a
    # huge score that no labelling can reach does so in the centred one.
    magnitude = _magnitude(model, best.labels)
    smaller = jnp.minimum(magnitude, _magnitude(centred, best.labels))
    # `is_tight` is the algorithm's finding that rounding alone accounts for the excess.
    optimal = best.is_tight & _is_rounding(best.excess, model, smaller, PROOF_ROUNDINGS)
    # `offset_size` adds up the magnitudes that went into the model's constant, which rounds too.
    return _as_decoding(best, model.score(best.labels), magnitude + model.offset_size, optimal)


def _scored_within_bounds(problem: Problem, centred: Model, best: Best) -> Decoding:
    """Score the labelling, after changing it if need be to meet the bounds of any `Shares`.

    A labelling that had to be changed loses its proof. If it still misses, it gets NO_LABELLING.
    """
    if (bounds := lax.stop_gradient(problem.bounds)) is None:
        return _scored(problem.model, centred, best)
    excess = jnp.where(misses_bounds(bounds, best.labels), jnp.inf, best.excess)
    labels = moved_within_bounds(lax.stop_gradient(centred), bounds, best.labels)
    result = _scored(problem.model, centred, best._replace(labels=labels, excess=excess))
    status = worst(result.status, flag(misses_bounds(bounds, labels), Status.NO_LABELLING))
    return replace(result, status=status)


def _scored_with_hidden(
    algorithm: Algorithm, problem: Problem, hidden: PerNode, best: Best
) -> Decoding:
    """Score a labelling for marginal MAP: clamp the outputs, and sum out the hidden variables."""
    model, labels = problem.model, jnp.where(hidden, -1, best.labels)
    # Unary scores of -inf for all but each output's label. A label of -1 allows every state.
    clamps = one_hot_scores(jnp.where(model.skeleton.is_variable, labels, -1), model.nodes)
    clamped = algorithm.prepare(problem._replace(model=model.with_nodes(model.nodes + clamps)))
    score = algorithm.evaluate(clamped).value  # ln Z given the outputs
    excess = jnp.maximum(best.bound - lax.stop_gradient(score), 0)
    magnitude = abs(finite(score - clamped.model.scores.constant))
    # Message passing only estimates that score, and so proves nothing.
    is_exact = not algorithm.keeps_messages
    optimal = _is_rounding(excess, model, magnitude, GAP_ROUNDINGS) & is_exact
    return _as_decoding(best._replace(labels=labels, excess=excess), score, abs(score), optimal)


def _marginal_map(algorithm: Algorithm, problem: Problem, hidden: PerNode) -> Best:
    """Approximately the best outputs, with the hidden variables summed out."""
    # ln Z, which sums over the outputs too, is an upper bound on the score of any of them.
    model, all_summed = problem.model, algorithm.solve(problem)
    bound = algorithm.bound(model, all_summed, algorithm.beliefs(model, all_summed))
    # Solve again with the outputs at temperature 0, and the hidden variables still at 1.
    warm_start = problem._replace(start=all_summed.messages)
    solution, beliefs = solve_with_two_temperatures(
        algorithm, warm_start, jnp.zeros_like(bound), hidden
    )
    # The outputs' best states may tie, so a joint labelling chooses consistently among them.
    is_likely = hidden[:, None] | (beliefs >= LIKELY * beliefs.max(1, keepdims=True))
    restricted = model.with_nodes(jnp.where(is_likely, model.nodes, -jnp.inf))
    best = algorithm.best(algorithm.prepare(problem._replace(model=restricted)))
    # If the labels need a repair, its search tries the states of highest `preference` first.
    return best._replace(bound=bound, converged=solution.converged, preference=beliefs)


@quick_jit("algorithm")  # `jax.jit`, tuned to compile quickly; the algorithm is static
def _decode(
    algorithm: Algorithm, problem: Problem, prepared: Problem, hidden: PerNode | None
) -> tuple[Decoding, Best]:
    """Find labels on the centred, `prepared` problem, and score them on the original one."""
    fixed = lax.stop_gradient(prepared)
    if hidden is None:
        best = algorithm.best(fixed)
        return _scored_within_bounds(problem, fixed.model, best), best
    best = _marginal_map(algorithm, fixed, hidden)
    return _scored_with_hidden(algorithm, problem, hidden, best), best


@quick_jit("algorithm")
def _polish(
    algorithm: Algorithm, problem: Problem, hidden: PerNode | None, found: Best
) -> Decoding:
    """Improve the feasible labels that backtracking found, a variable at a time, and score them."""
    centred = problem.model.centred()
    labels = rounding.improve(centred, found.labels)  # iterated conditional modes
    excess = found.bound - problem.model.score(labels)
    is_tight = _is_rounding(excess, centred, _magnitude(centred, labels), GAP_ROUNDINGS)
    best = found._replace(
        labels=labels, excess=excess, is_tight=is_tight, converged=jnp.array(True)
    )
    if hidden is None:
        return _scored_within_bounds(problem, centred, best)
    return _scored_with_hidden(algorithm, problem, hidden, best)


def decoding(
    graph: Graph,
    potentials: Checked,
    evidence: CheckedLabel,
    settings: Settings,
    hidden: HostOrDevice,
    repairs: bool = True,
) -> Decoding:
    """`decode` for checked arguments, by the one algorithm that the settings choose.

    If `repairs` is set and the arguments are concrete, a labelling that breaks a hard constraint is
    repaired by backtracking on the host.
    """
    if hidden is not None:  # marginal MAP adds to the factors' scores, so it needs dense tables
        potentials, hidden = with_low_arity_tables(graph, potentials), hidden_nodes(graph, hidden)
    algorithm, problem = settings.pose(graph, potentials, evidence)
    # On a regular grid, general message passing gives way to a version that is specialised to it.
    if algorithm == BlockDescent() and hidden is None and graph.lattice:
        algorithm = Wavefront.on(graph)
    result, best = to_host(_decode(algorithm, problem, algorithm.prepare(problem), hidden))
    # A gap this large suggests that rounding the beliefs broke a hard constraint, or paid a penalty
    # that stands for one. `best.penalty` is the cost from which a score counted as forbidden.
    if repairs and is_concrete(result) and result.bound - result.score >= best.penalty / 2:
        tables = Tables.of(graph, potentials, evidence)
        # The search tries each variable's states in order of preference. This crops the padding.
        preference = resize(best.preference, tables.unary.shape)
        found = find_feasible(tables, preference, best.penalty)
        if found.labels is not None:
            repaired = best._replace(labels=resize(found.labels, best.labels.shape))
            result = to_host(_polish(algorithm, problem, hidden, repaired))
        elif found.is_proof and best.penalty == np.inf:  # the -inf scores alone forbid everything
            result = replace(result, bound=result.score, status=np.int32(Status.INFEASIBLE))
    # Bad values that were traced could not raise an error, so `settings.status` flags them.
    status = worst(result.status, settings.status(graph, potentials, evidence))
    labels = result.labels[: graph.num_variables]
    labels = namespace(labels, graph).where(graph.num_states > 0, labels, -1)  # NumPy's, or JAX's
    score, bound = nan_on_bad_input(status, (result.score, result.bound))
    optimal = result.optimal & (status == Status.OK.value)
    # With hidden variables or `Shares` even an exact algorithm approximates, unless it has a proof.
    is_plain = hidden is None and problem.bounds is None
    is_exact = (optimal | is_plain) & settings.is_exact
    return Decoding(labels, score, bound, optimal, status, algorithm.name, is_exact)
