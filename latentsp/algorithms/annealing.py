"""Simulated annealing: several Gibbs samplers at once, on the steps of a sweep, as they cool."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.algorithms.contest import Contest, Method
from latentsp.core.arrays import at_step, rows_at, set_at, take
from latentsp.core.axes import HostOrDevice, Scalar
from latentsp.core.compiling import quick_jit
from latentsp.core.numerics import largest, quick_exp
from latentsp.graphs.skeleton import Port
from latentsp.model.model import Model

CHAINS, MAX_SWEEPS, WORK = 8, 2000, 3e8  # the last in scores looked up
# Each chain's first temperature, in spreads of a variable's scores; and its last, as a share.
HOTTEST, COOLEST = np.geomspace(1, 0.1, CHAINS), 0.03
SOFTENED = 8  # typical gaps


def _slot_scores(model: Model, port: Port, step: Scalar, labels: Array) -> Array:
    """(width, states, chains): each slot's factor, with its other variables at their labels."""
    family, kind, entries = model.factors[port.family]
    rows, positions = at_step((port.rows, port.positions), step)
    states = take(labels, rows_at(family.children, rows)).swapaxes(1, 2)[:, None]
    is_own = positions[:, None] == np.arange(family.form.arity, dtype=np.int32)[None]
    options = np.arange(model.nodes.shape[1], dtype=np.int32)[None, :, None, None]
    places = kind._entry_of(jnp.where(is_own[:, None, None], options, states), entries.shape[1])
    return rows_at(
        entries.ravel(), (rows % len(entries) * entries.shape[1])[:, None, None] + places
    )


@quick_jit(runs_long=True)
def _anneal(model: Model, key: Array, labels: Array, hottest: Array, sweeps: Scalar) -> Array:
    assert (schedule := model.skeleton.schedule) is not None
    steps, size = schedule.members.shape
    below = np.tri(model.nodes.shape[1], dtype=model.nodes.dtype)

    def one_sweep(number: Scalar, labels: Array) -> Array:
        progress = number.astype(hottest.dtype) / sweeps.astype(hottest.dtype)
        sharpness = 1 / (hottest * COOLEST**progress)[None, None]
        draws = jax.random.uniform(jax.random.fold_in(key, number), labels.shape, hottest.dtype)

        def update(step: Scalar, labels: Array) -> Array:
            members, owners = at_step((schedule.members, schedule.owners), step)
            slots = jnp.concatenate([_slot_scores(model, p, step, labels) for p in schedule.ports])
            scores = jnp.zeros((size, *slots.shape[1:]), slots.dtype).at[owners].add(slots)
            scores += rows_at(model.nodes, members)[..., None]
            totals = jnp.einsum(
                "jk,mkc->mjc", below, quick_exp((scores - largest(scores)) * sharpness)
            )
            is_passed = totals <= rows_at(draws, members)[:, None] * totals[:, -1:]
            return set_at(labels, members, is_passed[:, :-1].sum(1, dtype=jnp.int32))

        return lax.fori_loop(0, steps, update, labels)

    return lax.fori_loop(np.int32(0), sweeps, one_sweep, labels)


@dataclass(frozen=True)
class Annealing(Method):
    make_model: Callable[[], Model]  # centred, on the host

    name = "annealing"

    @functools.cached_property
    def model(self) -> Model:
        return self.make_model()

    def suits(self, contest: Contest) -> bool:
        if not contest.is_worth_listing:
            return False
        forms = (family.form for family in self.model.skeleton.families)
        return not any(form.is_wide or form.regions for form in forms)

    def run(self, contest: Contest) -> None:
        model, tables = self.model, contest.tables
        assert (schedule := model.skeleton.schedule) is not None
        # A hard constraint costs a few ordinary scores, so that the chains can cross it while hot.
        floor = -SOFTENED * tables.typical_gap
        entries: list[HostOrDevice] = []
        for x in model.scores.entries:
            is_soft = x > -contest.penalty
            entries.append(np.where(is_soft, x, x[is_soft].min(initial=floor)))
        model = replace(model, scores=replace(model.scores, entries=tuple(entries)))
        spread = tables.typical_gap * np.sqrt(model.skeleton.degrees.sum() / len(tables.counts))
        work = CHAINS * schedule.owners.size * model.nodes.shape[1]
        labels = np.tile(model.nodes.argmax(1).astype(np.int32)[:, None], CHAINS)
        key, sweeps = (
            contest.rng.integers(2**32, size=2, dtype=np.uint32),
            np.int32(np.clip(WORK / work, 5, MAX_SWEEPS)),
        )
        found = _anneal(model, key, labels, (spread * HOTTEST).astype(model.nodes.dtype), sweeps)
        for own in np.minimum(np.asarray(found).T[:, : len(tables.counts)], tables.counts - 1):
            contest.candidates.append(own)
            contest.offer(own, self.name)
