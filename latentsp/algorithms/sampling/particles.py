"""Sequential Monte Carlo, guided by mini-buckets (Lindsten, Helske and Vihola, 2018).

Many partial labellings, the *particles*, grow by one variable at a time, in the reverse of the
order of elimination. The mini-buckets' messages foresee the rest of the model, and resampling
corrects their errors. The estimate of Z is unbiased, so independent runs can be pooled, and their
spread shows the error.
"""

import time
from typing import NamedTuple

import numpy as np
from scipy import special

from latentsp.algorithms.exact.buckets import Buckets


class SamplerRun(NamedTuple):
    """The estimates from one run of a sampler, or from several that are pooled."""

    log_partition: float  # -inf if every particle broke a constraint
    marginals: np.ndarray  # (variables in the order of elimination, states)


def resampled(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling: indices in which each particle recurs in proportion to its weight."""
    cumulative = weights.cumsum()
    points = (np.arange(len(weights)) + rng.random()) * (cumulative[-1] / len(weights))
    last_alive = weights.nonzero()[0][-1]  # rounding may put the last point past this particle
    return cumulative.searchsorted(points, "right").clip(max=last_alive)


def run(
    buckets: Buckets, size: int, rng: np.random.Generator, deadline: float
) -> SamplerRun | None:
    """One run with `size` particles. None if `time.monotonic` passes the deadline.

    The buckets must already hold their messages, from an upward pass at temperature 1.
    """
    counts = buckets.counts  # each variable's number of states, in the order of elimination
    states = np.zeros((len(counts), size), np.min_scalar_type(max(counts)))
    marginals = np.zeros((len(counts), max(counts)))
    weights, log_partition = np.full(size, 1 / size), 0.0
    for rank in reversed(range(len(counts))):
        if time.monotonic() > deadline:
            return None
        # (states, particles): what each state of the next variable would add to each score.
        gains = buckets.sampling_gains(rank, states)
        gains[:, weights == 0] = -np.inf
        if (top := gains.max()) == -np.inf:
            return SamplerRun(-np.inf, marginals)
        # Weight each particle by its total over those states, before one of them is drawn.
        cumulative = np.exp(gains - top).cumsum(0)
        weights = weights * cumulative[-1]
        log_partition = log_partition + top + np.log(weights.sum())
        weights = weights / weights.sum()
        if size * (weights @ weights) > 2:  # the effective sample size is below half of `size`
            chosen = resampled(weights, rng)
            states[rank:], cumulative = states[rank:].take(chosen, 1), cumulative.take(chosen, 1)
            weights = np.full(size, 1 / size)
        # Draw each particle's state by inverting its cumulative distribution.
        states[rank] = (cumulative[:-1] <= rng.random(size) * cumulative[-1]).sum(0)
    for rank, drawn in enumerate(states):
        marginals[rank] = np.bincount(drawn, weights, marginals.shape[1])
    return SamplerRun(log_partition, marginals)


def pooled(runs: list[SamplerRun]) -> SamplerRun:
    """The mean of the runs' estimates of Z, and their marginals weighted by those estimates."""
    logs = np.array([run.log_partition for run in runs])
    marginals = np.tensordot(special.softmax(logs), [run.marginals for run in runs], 1)
    return SamplerRun(float(special.logsumexp(logs) - np.log(len(runs))), marginals)


def variance(runs: list[SamplerRun]) -> float:
    """The jackknife variance of the pooled marginals, summed over their entries."""
    alive = [run for run in runs if run.log_partition > -np.inf]
    if len(alive) < 2:
        return np.inf
    without = np.array([pooled(alive[:i] + alive[i + 1 :]).marginals for i in range(len(alive))])
    return float((len(alive) - 1) * without.var(0).sum())


def plausible_range(runs: list[SamplerRun]) -> tuple[float, float]:
    """The least and the greatest ln Z that the runs support: three standard errors either way.

    If the runs are too few or too scattered for that, the least is 2 below their median. Each
    estimate of Z is unbiased, so by Markov's inequality it exceeds e² Z in under one run in seven,
    and half of them seldom do. The greatest uses ln(1 + error) ≤ error.
    """
    logs = np.array([run.log_partition for run in runs])
    log_mean = special.logsumexp(logs) - np.log(len(runs))
    relative_error = 3 * np.exp(logs - log_mean).std(ddof=1) / np.sqrt(len(runs))
    is_reliable = relative_error < 1 and len(runs) > 3
    least = log_mean + np.log1p(-relative_error) if is_reliable else np.median(logs) - 2
    return float(least), float(log_mean + relative_error)
