"""Methods that estimate the marginals and ln Z on the host, and the choice among their answers.

`estimate` takes each `Method` in order, and calls its `run` on one shared `Estimation` if its
`suits` is true. The deterministic methods each add an `Approximation`, of unknown error. A sampler
makes several independent runs, whose spread shows its own error, so it can judge the others.

Only the *free* variables, which have more than one allowed state, are eliminated or sampled.
"""

import functools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import special

from latentsp.algorithms.sampling import particles
from latentsp.algorithms.sampling.particles import SamplerRun
from latentsp.algorithms.sampling.population import Population
from latentsp.algorithms.search.base import Method, SearchState
from latentsp.algorithms.search.by_buckets import FreeBuckets, buckets_of, without_penalties

DEFAULT_SECONDS = 8.0  # with no deadline, the work is planned as if this much time were left
# Rough speeds of one core, which turn seconds into amounts of work.
MATCHED_PER_SECOND = 3e7  # table entries, in the rounds of mini-buckets described below
ELIMINATED_PER_SECOND = 4e6  # entries that an exact elimination holds
LOOKUPS_PER_SECOND = 1e8  # of one table's score for one particle

LARGEST_CLUSTER = 2**16  # entries of a mini-bucket's table: larger is slower and more accurate
SMALLEST_CLUSTER = 16  # the tables are made no smaller, however short the time is
# Each round is a pass up and down the mini-buckets, which tightens their bound by moment matching:
# it moves scores between the mini-buckets of one variable, so that their beliefs in it agree.
MATCHING_ROUNDS = 6  # more rounds would need smaller tables in the same time

FEWEST_RUNS = 6  # a sampler's time is planned for this many, whose spread shows the error
MOST_RUNS = 32  # in one call of `Sampling.run`, however much time is left
FEWEST_PARTICLES = 64  # in a run, even if that leaves time for fewer runs
MOST_PARTICLES = 2**14  # in a run; further time goes into more runs
MAX_STATES = 2**24  # a run stores a state for each particle and variable, and at most this many

# A sampler's answer needs no other method if the root mean square error of a variable's marginal
# is below this,
PRECISE_ERROR = 0.005
# and if its ln Z is within this of the upper bound. Otherwise all its runs may have missed a mode.
MAX_BOUND_GAP = 5.0
# A sampler has missed some of the mass if the most that it finds plausible for ln Z is this far
# below the least that another does, or below the score of one labelling.
MAX_SHORTFALL = 0.1

# Makes one run, given the number of particles, a generator and a deadline; None if time ran out.
Sampler = Callable[[int, np.random.Generator, float], SamplerRun | None]


class Approximation(NamedTuple):
    """One method's estimate of the marginals and ln Z."""

    method: str
    marginals: np.ndarray  # (N, K)
    log_partition: float  # less `tables.constant`, the score that every labelling gets
    fallback_rank: int = 0  # if there is no sampler to judge by, the lowest rank is chosen
    has_converged: bool = True


@dataclass
class Estimation(SearchState):
    """What the methods have found so far. ln Z lies between `score` and `bound`.

    From `SearchState` it inherits the model, as NumPy `tables`, and `score`, which is that of the
    best labelling passed to `offer`. `tighten` lowers `bound`. Both numbers leave out
    `tables.constant`, into which each variable's and factor's best score was moved.
    """

    bound: float = math.inf
    approximations: list[Approximation] = field(default_factory=list)  # apart from the samplers'
    mini_buckets: FreeBuckets | None = None  # once they are built, the samplers start from them
    runs: dict[str, list[SamplerRun]] = field(default_factory=dict)  # by the sampler's name
    is_exact: bool = False

    @property
    def seconds_left(self) -> float:
        return DEFAULT_SECONDS if self.deadline is None else self.deadline - time.monotonic()

    @property
    def should_stop(self) -> bool:
        """Whether the model is solved or infeasible, or time is up and there is an answer."""
        is_late = self.seconds_left <= 0 and bool(self.approximations)
        return self.is_exact or self.bound == -math.inf or is_late

    def add(self, approximation: Approximation) -> None:
        """Keep an approximation. The score of its likeliest states is a lower bound on ln Z."""
        self.approximations.append(approximation)
        self.offer(approximation.marginals.argmax(1), approximation.method)

    def full_marginals(self, beliefs: Iterable[np.ndarray]) -> np.ndarray:
        """(N, K) marginals, from the free variables' beliefs in their order of elimination."""
        assert self.mini_buckets is not None
        buckets, forced, _ = self.mini_buckets  # `forced` labels the variables that are not free
        marginals = np.eye(self.tables.unary.shape[1])[forced]  # the other variables are certain
        for variable, belief in zip(buckets.order, beliefs, strict=True):
            marginals[variable] = np.pad(belief, (0, marginals.shape[1] - len(belief)))
        return marginals

    def best_sampled(self) -> tuple[Approximation, float] | None:
        """The answer and the variance of the most precise sampler that has not missed mass.

        A sampler has missed mass if all that it finds plausible for ln Z is below a lower bound.
        """
        # The samplers leave out the score of the factors and unaries that hold no free variable.
        fixed_score = self.mini_buckets.fixed_score if self.mini_buckets else 0
        lower_bound, answers = self.score, []
        # After Ctrl-C another thread may call this while runs are being added, so it takes copies.
        for name, runs in list(self.runs.items()):
            runs = runs.copy()
            if (variance := particles.variance(runs)) < math.inf:
                log_partition, beliefs = particles.pooled(runs)
                low, high = particles.plausible_range(runs)
                marginals = self.full_marginals(beliefs)
                answer = Approximation(name, marginals, log_partition + fixed_score)
                answers.append((answer, variance, high + fixed_score))
                lower_bound = max(lower_bound, low + fixed_score)
        least = lower_bound - MAX_SHORTFALL
        sound = ((answer, variance) for answer, variance, high in answers if high >= least)
        return min(sound, key=lambda pair: pair[1], default=None)

    @property
    def is_precise(self) -> bool:
        """Whether a sampler's answer is so good that no other method is needed."""
        if (sampled := self.best_sampled()) is None:
            return False
        answer, variance = sampled  # the variance is summed over all the variables
        if answer.log_partition < self.bound - MAX_BOUND_GAP:
            return False
        return variance < PRECISE_ERROR**2 * self.is_free.sum()

    def best_approximation(self) -> Approximation:
        """The marginals whose squared error is least, as far as the best sampler can tell.

        A method's squared distance from the sampler is about its own squared error plus the
        sampler's variance. So it is better than the sampler if that distance is below twice the
        variance. The sampler's ln Z is used in either case.
        """
        if (sampled := self.best_sampled()) is None:
            return min(self.approximations, key=lambda x: x.fallback_rank)
        answer, variance = sampled
        distances = [np.square(x.marginals - answer.marginals).sum() for x in self.approximations]
        if min(distances) > 2 * variance:
            return answer
        nearest = self.approximations[np.argmin(distances)]
        return nearest._replace(log_partition=answer.log_partition)


def run_mini_buckets(estimation: Estimation, max_entries: float, rounds: int) -> None:
    """Add the bound and the marginals of weighted mini-buckets, with tables of up to this size.

    If no bucket has to be split, one round gives the exact answer.
    """
    built = buckets_of(estimation, estimation.tables, max_entries)
    if not built.buckets.is_exact:  # scores will move between tables, so none may be huge
        # A score such as -1e9 is raised to a floor that is still far below the ordinary scores.
        tables = without_penalties(estimation.tables, estimation.score_floor)
        built = buckets_of(estimation, tables, max_entries)
    estimation.mini_buckets, buckets = built, built.buckets
    for _ in range(1 if buckets.is_exact else rounds):
        # The upward pass bounds ln Z of the free variables, and `fixed_score` adds the others.
        estimation.tighten(buckets.upward(temperature=1) + built.fixed_score)
        if estimation.bound == -math.inf:
            return
        beliefs = list(map(special.softmax, buckets.downward(temperature=1)))
        if estimation.seconds_left <= 0:
            break
    name = "elimination" if buckets.is_exact else "mini-buckets"
    marginals = estimation.full_marginals(beliefs)
    estimation.add(Approximation(name, marginals, estimation.bound, fallback_rank=1))
    estimation.is_exact = buckets.is_exact


@dataclass
class WeightedMiniBuckets(Method[Estimation]):
    """Exact elimination if it fits the time and the memory, or else the largest tables that do."""

    max_bytes: float

    def suits(self, estimation: Estimation) -> bool:
        return estimation.is_within_size_limits  # few enough factors to loop over in Python

    def run(self, estimation: Estimation) -> None:
        # An exact answer is worth a tenth of a second, even if that overruns the deadline.
        in_time = ELIMINATED_PER_SECOND * max(estimation.seconds_left, 0.1)
        in_memory = self.max_bytes / 8  # entries of float64
        needed = estimation.order.entries  # the entries that elimination would hold
        size = math.inf if needed <= min(in_memory, in_time) else float(LARGEST_CLUSTER)
        # Shrink the tables until all the rounds take at most a quarter of the time that is left.
        # `buckets.work` is the cost of one pass over them, in table entries.
        work_per_round = MATCHED_PER_SECOND * estimation.seconds_left / 4 / MATCHING_ROUNDS
        while SMALLEST_CLUSTER < size < math.inf:
            if buckets_of(estimation, estimation.tables, size).buckets.work <= work_per_round:
                break
            size /= 4
        run_mini_buckets(estimation, size, MATCHING_ROUNDS)


@dataclass
class Sampling(Method[Estimation]):
    """Makes independent runs of a sampler, which a subclass supplies."""

    time_fraction: float  # how much of the time that is left it may take

    def make_sampler(self, estimation: Estimation) -> tuple[Sampler, float]:
        """The sampler, and its cost: the table lookups that a run makes for each particle."""
        raise NotImplementedError

    def suits(self, estimation: Estimation) -> bool:
        return estimation.mini_buckets is not None

    def run(self, estimation: Estimation) -> None:
        sampler, lookups = self.make_sampler(estimation)
        seconds = self.time_fraction * estimation.seconds_left
        runs = estimation.runs.setdefault(self.name, [])
        all_particles = LOOKUPS_PER_SECOND * seconds / lookups
        if all_particles < 2 * FEWEST_PARTICLES:  # it takes two runs to measure the error
            return
        # Few large runs are more accurate than many small ones, but the error needs several.
        in_memory = MAX_STATES / estimation.is_free.sum()
        size = int(min(all_particles / FEWEST_RUNS, MOST_PARTICLES, in_memory))
        size = max(size, FEWEST_PARTICLES)
        if estimation.deadline is None:  # the clock must not affect a repeatable result
            count, end = min(round(all_particles / size), MOST_RUNS), math.inf
        else:
            count, end = MOST_RUNS, time.monotonic() + seconds
        for _ in range(count):
            began = time.monotonic()
            if (run := sampler(size, estimation.rng, end)) is None:
                return
            runs.append(run)
            now = time.monotonic()
            if now + (now - began) > end:  # another run as long as this one would not finish
                return


class GuidedSampling(Sampling):
    """Draws one variable at a time, with the mini-buckets' messages as the proposal."""

    name = "sequential Monte Carlo"

    def make_sampler(self, estimation: Estimation) -> tuple[Sampler, float]:
        assert estimation.mini_buckets is not None
        buckets = estimation.mini_buckets.buckets
        clusters = (cluster for bucket in buckets.buckets for cluster in bucket)
        # A cluster is one mini-bucket. Each particle reads its input tables, at an index built from
        # the variables of its scope. The 4 is a rough allowance for the rest of the work.
        lookups = sum(4 + len(cluster.inputs) + len(cluster.scope) for cluster in clusters)
        return functools.partial(particles.run, buckets), lookups


class PopulationAnnealing(Sampling):
    """Cools many whole labellings together, resampling them at each temperature."""

    name = "population annealing"

    def make_sampler(self, estimation: Estimation) -> tuple[Sampler, float]:
        assert estimation.mini_buckets is not None
        buckets, forced, _ = estimation.mini_buckets
        # Raise huge negative scores, such as -1e9, to a floor, and keep the free variables.
        tables = without_penalties(estimation.tables, estimation.score_floor)
        population = Population(tables.given(forced, estimation.is_free), buckets.order)
        return population.run, population.lookups


@dataclass
class MoreSampling(Method[Estimation]):
    """Makes more runs of whichever sampler has done better so far."""

    time_fraction: float  # how much of the time that is left it may take

    def suits(self, estimation: Estimation) -> bool:
        """With a deadline the time is used up. With none, a precise answer is enough."""
        is_enough = estimation.deadline is None and estimation.is_precise
        return estimation.mini_buckets is not None and not is_enough

    def run(self, estimation: Estimation) -> None:
        sampled = estimation.best_sampled()
        is_annealing = sampled is not None and sampled[0].method == PopulationAnnealing.name
        sampling = PopulationAnnealing if is_annealing else GuidedSampling
        sampling(self.time_fraction).run(estimation)
