"""Population annealing (Hukushima and Iba, 2003): sequential Monte Carlo over temperatures.

Many labellings start at random and cool together. At each temperature they are resampled by their
scores and take a sweep of Gibbs sampling. That weighs distant modes against each other, where a
sampler that fixes one variable at a time may commit to the wrong one.

A *term* is a dense table of scores on a few variables, and a *slot* is one variable of one term.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from latentsp.algorithms.sampling.particles import SamplerRun, resampled
from latentsp.graphs.colouring import colour
from latentsp.model.tables import Term

# The standard deviation of the log-weights that one step of cooling should give. A smaller one
# loses fewer labellings to resampling, and takes more steps.
WEIGHT_SPREAD = 0.2
# While cooling, what is forbidden scores this much below the lowest score, so that moves can cross.
BARRIER = 20.0


class _ColourClass(NamedTuple):
    """Variables with no term in common, and the indices that resample all of them at once.

    Each of their slots reads the vector of scores at `starts + other_strides @ states`.
    """

    variables: np.ndarray
    other_strides: sparse.csr_array  # (slots, all variables) of the term's other variables
    starts: np.ndarray  # (states, slots, 1) the index for each state, if the others are in state 0
    incidence: sparse.csr_array  # (variables, slots) adds up each variable's slots
    padding: np.ndarray  # (states, variables, 1) -inf for states that a variable lacks, else 0


class Population:
    """A model, laid out so that NumPy can score and resample many labellings at once.

    All the terms' tables lie in one vector of scores. For (variables, labellings) states, each
    term's entry is at `starts + strides @ states`. Variables are numbered as they come in `order`.
    """

    def __init__(self, terms: Sequence[Term], order: Sequence[int]) -> None:
        rank_of = {variable: rank for rank, variable in enumerate(order)}
        self.scores = np.concatenate([term.table.ravel() for term in terms])
        floor = self.scores[self.scores > -np.inf].min(initial=0) - BARRIER
        self.soft_scores = np.maximum(self.scores, floor)  # what is forbidden gets a finite cost
        self.starts = np.cumsum([0, *(term.table.size for term in terms)])[:-1, None]
        # For each slot: its term, its variable, and that variable's stride and number of states.
        slots = [
            (number, rank_of[variable], np.prod(table.shape[axis + 1 :], dtype=int), count)
            for number, (scope, table) in enumerate(terms)
            for axis, (variable, count) in enumerate(zip(scope, table.shape, strict=True))
        ]
        owners, variables, strides, counts = np.array(slots).T
        self.strides = sparse.csr_array((strides, (owners, variables)), (len(terms), len(order)))
        self.counts = np.ones(len(order), int)
        self.counts[variables] = counts

        # Colour the variables so that no two in one term are alike. Scopes are stacked by arity.
        arities = np.bincount(owners)[owners]
        scopes = [variables[arities == n].reshape(-1, n) for n in np.unique(arities)]
        colours = colour(len(order), scopes, guess=np.zeros(len(order), int))  # from scratch
        self.colour_classes = []
        for number in range(colours.max() + 1):
            members = np.flatnonzero(colours == number)
            chosen = colours[variables] == number  # the members' slots
            states = np.arange(self.counts[members].max())[:, None]
            other_strides = sparse.csr_array(self.strides[owners[chosen]] * (colours != number))
            other_strides.eliminate_zeros()
            # A state that a variable lacks reads its last state's score, and `padding` forbids it.
            offsets = strides[chosen] * np.minimum(states, counts[chosen] - 1)
            starts = self.starts[owners[chosen]] + offsets[..., None]
            padding = np.where(states < self.counts[members], 0, -np.inf)[..., None]
            member_and_slot = members.searchsorted(variables[chosen]), np.arange(chosen.sum())
            incidence = sparse.csr_array((np.ones(chosen.sum()), member_and_slot))
            self.colour_classes.append(
                _ColourClass(members, other_strides, starts, incidence, padding)
            )

    @property
    def lookups(self) -> float:
        """Roughly how many scores one labelling looks up in one run.

        The number of cooling steps follows the spread of the scores, which grows as the square root
        of the model's size, here the logarithm of its number of labellings. The 2 scales that
        guess, and the 4 allows for drawing the new states. The result only plans the run's size.
        """
        in_a_sweep = sum(c.starts.size + 4 * c.padding.size for c in self.colour_classes)
        return in_a_sweep * 2 * np.sqrt(np.log(self.counts).sum()) / WEIGHT_SPREAD

    def _sweep(self, states: np.ndarray, beta: float, rng: np.random.Generator) -> None:
        """Gibbs-sample the (variables, labellings) states in place, at inverse temperature beta."""
        for variables, other_strides, starts, incidence, padding in self.colour_classes:
            offsets = other_strides @ states
            by_state = [incidence @ self.soft_scores.take(offsets + start) for start in starts]
            scores = padding + by_state  # (states, variables, labellings)
            # Draw each new state by inverting its cumulative distribution.
            cumulative = np.exp(beta * (scores - scores.max(0)))
            for state in range(1, len(cumulative)):  # cumsum is slow along a short first axis
                cumulative[state] += cumulative[state - 1]
            draws = rng.random(cumulative.shape[1:]) * cumulative[-1]
            states[variables] = (cumulative[:-1] <= draws).sum(0)

    def run(self, size: int, rng: np.random.Generator, deadline: float) -> SamplerRun | None:
        """One run with `size` labellings. None if `time.monotonic` passes the deadline."""
        # At inverse temperature β = 0, labellings are uniform and Z is their number.
        states = rng.integers(self.counts[:, None], size=(len(self.counts), size))
        log_partition, beta = np.log(self.counts).sum(), 0.0
        while beta < 1:
            if time.monotonic() > deadline:
                return None
            scores = self.soft_scores.take(self.strides @ states + self.starts).sum(0)
            # The log-weights are step × score, so this step gives them a spread of `WEIGHT_SPREAD`.
            # Once all the labellings agree, their spread says nothing, so β may at most double.
            step = min(WEIGHT_SPREAD / max(scores.std(), WEIGHT_SPREAD), beta or 1, 1 - beta)
            beta += step
            weights = np.exp(step * (scores - scores.max()))
            log_partition += step * scores.max() + np.log(weights.mean())
            states = states.take(resampled(weights, rng), 1)
            self._sweep(states, beta, rng)
        # Hard constraints were only costs while cooling, so drop the labellings that break one.
        is_allowed = self.scores.take(self.strides @ states + self.starts).min(0) > -np.inf
        if not is_allowed.any():
            return SamplerRun(-np.inf, np.zeros((len(states), self.counts.max())))
        marginals = [(states[:, is_allowed] == k).mean(1) for k in range(self.counts.max())]
        return SamplerRun(log_partition + np.log(is_allowed.mean()), np.transpose(marginals))
