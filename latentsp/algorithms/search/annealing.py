"""Simulated annealing: several Gibbs samplers, or chains, run side by side as they cool.

A sweep reuses the schedule of message passing, which is among the graph's index arrays in
`model.skeleton`. Each step of it updates variables that have no factor in common. Factors of one
kind and shape are stored as one array, a *family*. A *slot* is one position of one factor, and a
*port* holds those of a family's slots that need the same computation.

The model is centred: each variable's and each factor's best score is 0. The scale of the other
scores is `typical_gap`, the median of their distances below 0.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms.search.base import Method, SearchState
from latentsp.core.arrays import at_step, rows_at, set_at, take
from latentsp.core.axes import HostOrDevice, Scalar
from latentsp.core.compiling import quick_jit
from latentsp.core.numerics import largest, quick_exp
from latentsp.graphs.skeleton import Port
from latentsp.model.model import Model

CHAINS = 8  # more chains try more temperatures, but each gets fewer sweeps
MAX_LOOKUPS = 3e8  # of scores, by all chains together; this sets the number of sweeps
MIN_SWEEPS = 5  # however large the model is
MAX_SWEEPS = 2000  # however small it is
# Each chain's first temperature, as a multiple of the typical spread of a variable's scores.
FIRST_TEMPERATURES = np.geomspace(1, 0.1, CHAINS)
COOLING = 0.03  # a chain's last temperature, as a fraction of its first
# Breaking a hard constraint costs only this many typical gaps, so that hot chains can cross it.
CONSTRAINT_COST = 8


def _slot_scores(model: Model, port: Port, step: Scalar, labels: Array) -> Array:
    """(slots, states, chains): a factor's score for each state of the variable in one of its slots.

    The factor's other variables are at their (nodes, chains) `labels`. The slots are those that
    the port holds in this step of the schedule.
    """
    family, kind, entries = model.factors[port.family]  # `entries` has a row of scores per factor
    factors, positions = at_step((port.rows, port.positions), step)  # each is (slots,)
    # `children` lists each factor's variables. `take` and `rows_at` index rows, and accept the -1
    # of padding. The next arrays broadcast to (slots, states, chains, positions).
    current = take(labels, rows_at(family.children, factors)).swapaxes(1, 2)[:, None]
    is_updated = positions[:, None] == np.arange(family.form.arity, dtype=np.int32)[None]
    options = np.arange(model.nodes.shape[1], dtype=np.int32)[None, :, None, None]
    joint_states = jnp.where(is_updated[:, None, None], options, current)
    columns = kind._entry_of(joint_states, entries.shape[1])  # each joint state's entry in a row
    row_starts = factors % len(entries) * entries.shape[1]  # the factors may share one row
    return rows_at(entries.ravel(), row_starts[:, None, None] + columns)


@quick_jit(runs_long=True)  # `jax.jit`, with compiler options that suit a long loop
def _anneal(model: Model, key: Array, labels: Array, temperatures: Array, sweeps: Scalar) -> Array:
    """Gibbs-sample the (nodes, chains) `labels`, cooling geometrically from `temperatures`."""
    assert (schedule := model.skeleton.schedule) is not None
    steps, step_size = schedule.members.shape
    dtype = temperatures.dtype
    triangle = np.tri(model.nodes.shape[1], dtype=model.nodes.dtype)  # multiplying by it is cumsum

    def one_sweep(number: Scalar, labels: Array) -> Array:
        progress = number.astype(dtype) / sweeps.astype(dtype)
        inverse_temperatures = 1 / (temperatures * COOLING**progress)[None, None]
        draws = jax.random.uniform(jax.random.fold_in(key, number), labels.shape, dtype)

        def update(step: Scalar, labels: Array) -> Array:
            # `members` are the step's variables, and `owners` gives each slot's index among them.
            members, owners = at_step((schedule.members, schedule.owners), step)
            slots = jnp.concatenate([_slot_scores(model, p, step, labels) for p in schedule.ports])
            scores = jnp.zeros((step_size, *slots.shape[1:]), slots.dtype).at[owners].add(slots)
            scores += rows_at(model.nodes, members)[..., None]  # the unary scores
            # Draw each new state by inverting its cumulative distribution.
            weights = quick_exp((scores - largest(scores)) * inverse_temperatures)
            cumulative = jnp.einsum("jk,mkc->mjc", triangle, weights)
            is_passed = cumulative <= rows_at(draws, members)[:, None] * cumulative[:, -1:]
            return set_at(labels, members, is_passed[:, :-1].sum(1, dtype=jnp.int32))

        return lax.fori_loop(0, steps, update, labels)

    return lax.fori_loop(np.int32(0), sweeps, one_sweep, labels)


def _softened(model: Model, search: SearchState) -> Model:
    """The model with its factors' hard constraints and huge penalties raised to ordinary costs."""
    floor = -CONSTRAINT_COST * search.tables.typical_gap
    softened: list[HostOrDevice] = []
    for entries in model.scores.entries:
        is_ordinary = entries > -search.penalty_threshold  # neither -inf nor a score like -1e9
        lowest = entries[is_ordinary].min(initial=floor)  # so that no ordinary score is worse
        softened.append(np.where(is_ordinary, entries, lowest))
    return replace(model, scores=replace(model.scores, entries=tuple(softened)))


@dataclass(frozen=True)
class SimulatedAnnealing(Method[SearchState]):
    """Anneals from each variable's best unary state, and offers every chain's last labelling.

    `decode` calls `run` if `suits` is true. `search.offer` keeps the best labelling so far, and
    `search.candidates` are the starts for a later local search.
    """

    make_model: Callable[[], Model]  # builds the centred model in NumPy, only if it is needed

    name = "annealing"

    @functools.cached_property
    def model(self) -> Model:
        return self.make_model()

    def suits(self, search: SearchState) -> bool:
        """The sampler handles neither region graphs nor factors on very many variables."""
        if not search.is_affordable:  # the model is too large for the time that the caller gave
            return False
        forms = (family.form for family in self.model.skeleton.families)
        return not any(form.is_high_arity or form.regions for form in forms)

    def run(self, search: SearchState) -> None:
        model, counts = _softened(self.model, search), search.tables.counts  # states per variable
        assert (schedule := model.skeleton.schedule) is not None
        # A variable's score has a term for each of its factors, so it spreads as their square root.
        mean_degree = model.skeleton.degrees.sum() / len(counts)
        spread = search.tables.typical_gap * np.sqrt(mean_degree)
        temperatures = (spread * FIRST_TEMPERATURES).astype(model.nodes.dtype)
        # Every chain reads a score for each slot and state. `owners` has an element for each slot.
        lookups_per_sweep = CHAINS * schedule.owners.size * model.nodes.shape[1]
        sweeps = np.int32(np.clip(MAX_LOOKUPS / lookups_per_sweep, MIN_SWEEPS, MAX_SWEEPS))
        start = np.tile(model.nodes.argmax(1).astype(np.int32)[:, None], CHAINS)
        key = search.rng.integers(2**32, size=2, dtype=np.uint32)
        chains = np.asarray(_anneal(model, key, start, temperatures, sweeps)).T
        # The model is padded, so drop its extra variables and keep each state within range.
        for labels in np.minimum(chains[:, : len(counts)], counts - 1):
            search.candidates.append(labels)
            search.offer(labels, self.name)
