"""Random labellings, and the k best."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.graphs.graph import Graph
from latentsp.inference import engine, forest
from latentsp.inference.engine import Settings
from latentsp.inference.evidence import check_evidence
from latentsp.inference.infer import DEFAULT_SOLVER, input_status, poison, raise_or_warn
from latentsp.inference.potentials import Potentials, check_potentials
from latentsp.inference.rounding import independent_sets
from latentsp.inference.scores import Scores, build_scores, conditional_scores, labelling_score
from latentsp.inference.semirings import LogDomain, peak
from latentsp.inference.solver import Solver
from latentsp.inference.status import Status, flag, worst
from latentsp.inference.summary import summary
from latentsp.pytree import pytree


@pytree
class Labelling:
    """The result of `sample`; from `k_best`, `labels` and `score` have a leading axis of k.

    Attributes:
        labels: (N,) states; -1 for padding, and throughout if the score is -inf.
        score: the labelling's score.
        status: a `Status` value.
    """

    labels: Array
    score: Array
    status: Array

    __repr__ = summary


def _labelling(graph: Graph, labels: Array, score: Array, status: Array) -> Labelling:
    failure = Status.INFEASIBLE if graph.is_forest else Status.NO_LABELLING
    status = worst(status, flag(score.max() == -jnp.inf, failure))
    labels = jnp.where((graph.num_states > 0) & (score[..., None] > -jnp.inf), labels, -1)
    return Labelling(labels, poison(status, score), status)


def sample(
    key: Array,
    graph: Graph,
    potentials: Potentials,
    evidence: Any = None,
    *,
    temperature: Any = 1.0,
    sweeps: Any = 100,
    initial: Any = None,
) -> Labelling:
    """Draw one labelling with probability ∝ exp(score / temperature); `vmap` over keys for more.

    The draw is exact on a forest. Elsewhere it is the state of a Gibbs sampler after `sweeps`
    passes over the colours, started from the (N,) labels `initial`, or at random where they are -1.
    Gibbs moves change one variable at a time, so strong couplings and hard constraints can trap it.
    """
    potentials, evidence = check_potentials(graph, potentials), check_evidence(graph, evidence)
    initial = check_evidence(graph, initial, "initial")
    if initial is not None and initial.ndim != 1:
        raise ValueError("initial must be (N,) integers, not a mask")
    settings = engine.check_settings(graph, temperature, None, Solver(sweeps))
    result = _sample(key, graph, potentials, evidence, initial, settings)
    raise_or_warn(result.status, "sample", graph, potentials)
    return result


@jax.jit
def _sample(
    key: Array,
    graph: Graph,
    potentials: Potentials,
    evidence: Array | None,
    initial: Array | None,
    settings: Settings,
) -> Labelling:
    scores = build_scores(graph, potentials, evidence)
    fixed, temperature = lax.stop_gradient(
        (scores, settings.temperature.astype(scores.unary.dtype))
    )

    def noise(index: Array | int) -> Array:
        gumbel = jax.random.gumbel(
            jax.random.fold_in(key, index), fixed.unary.shape, fixed.unary.dtype
        )
        return temperature * gumbel

    if graph.is_forest:
        ring = LogDomain(temperature[None])
        labels = forest.backtrack(
            graph, fixed, forest.upward(graph, fixed, ring)[0], ring, noise(0)
        )
    else:
        colours = independent_sets(graph)

        def gibbs_sweep(index: Array, labels: Array) -> Array:
            perturbation = noise(index + 1)

            def update(colour: Array, labels: Array) -> Array:
                options = conditional_scores(graph, fixed, labels)
                options = jnp.where(
                    (options > -jnp.inf).any(1, keepdims=True), options, fixed.unary
                )
                drawn = (options - peak(options) + perturbation).argmax(1).astype(jnp.int32)
                return jnp.where(colours == colour, drawn, labels)

            return lax.fori_loop(0, colours.max() + 1, update, labels)

        labels = (fixed.unary + noise(0)).argmax(1).astype(jnp.int32)
        if initial is not None:
            labels = jnp.where((initial >= 0) & (graph.num_states > 0), initial, labels)
        labels = lax.fori_loop(0, settings.solver.max_sweeps, gibbs_sweep, labels)
    status = input_status(graph, potentials, evidence, settings)
    return _labelling(graph, labels, labelling_score(graph, scores, labels), status)


def k_best(graph: Graph, potentials: Potentials, evidence: Any = None, *, k: int) -> Labelling:
    """The k best labellings of a forest, best first. If they run out, scores are -inf."""
    potentials, evidence = check_potentials(graph, potentials), check_evidence(graph, evidence)
    if not graph.is_forest:
        raise ValueError("k_best needs a factor graph without cycles")
    if not isinstance(k, int) or k < 1:
        raise ValueError(f"k must be a positive integer; got {k!r}")
    result = _k_best(
        graph, potentials, evidence, engine.check_settings(graph, 0.0, None, DEFAULT_SOLVER), k
    )
    raise_or_warn(result.status, "k_best", graph, potentials)
    return result


def _runner_up(graph: Graph, scores: Scores, allowed: Array, labels: Array) -> tuple[Array, Array]:
    """The best `allowed` score after that of `labels`, and a state that sets it apart."""
    scores = scores.with_unary(jnp.where(allowed, scores.unary, -jnp.inf))
    regrets = forest.max_marginals(graph, scores).at[jnp.arange(len(labels)), labels].set(-jnp.inf)
    return labelling_score(graph, scores, labels) + regrets.max(), regrets.argmax()


@functools.partial(jax.jit, static_argnames="k")
def _k_best(
    graph: Graph, potentials: Potentials, evidence: Array | None, settings: Settings, k: int
) -> Labelling:
    """Keep a partition of the labellings with each part's best found; split the most promising."""
    scores = build_scores(graph, potentials, evidence)
    fixed = lax.stop_gradient(scores)
    size, states = fixed.unary.shape

    def split(new: Array, carry: tuple) -> tuple:
        allowed, labels, exists, (values, choices) = carry
        old = values.argmax()
        variable, state = jnp.divmod(choices[old], states)
        with_state = allowed[old].at[variable].set(jnp.arange(states) == state)
        allowed = allowed.at[new].set(with_state).at[old, variable, state].set(False)
        best = forest.best_labelling(
            graph, fixed.with_unary(jnp.where(with_state, fixed.unary, -jnp.inf))
        )
        labels, exists = labels.at[new].set(best), exists.at[new].set(values[old] > -jnp.inf)
        both = jnp.stack([old.astype(new.dtype), new])
        value, choice = jax.vmap(functools.partial(_runner_up, graph, fixed))(
            allowed[both], labels[both]
        )
        value = jnp.where(exists[new], value, -jnp.inf)
        return allowed, labels, exists, (values.at[both].set(value), choices.at[both].set(choice))

    allowed, first = jnp.ones((k, size, states), bool), forest.best_labelling(graph, fixed)
    labels, exists = jnp.tile(first, (k, 1)), jnp.arange(k) == 0
    if size:
        value, choice = _runner_up(graph, fixed, allowed[0], first)
        start = allowed, labels, exists, (jnp.where(exists, value, -jnp.inf), jnp.full(k, choice))
        _, labels, exists, _ = lax.fori_loop(1, k, split, start)
    totals = jnp.where(
        exists, jax.vmap(functools.partial(labelling_score, graph, scores))(labels), -jnp.inf
    )
    return _labelling(graph, labels, totals, input_status(graph, potentials, evidence, settings))
