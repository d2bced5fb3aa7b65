"""Start the default optimizer, afresh or from a saved state of any release."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from latentsp.core.arrays import full, namespace, to_host
from latentsp.core.pytree import select
from latentsp.learning import metric
from latentsp.learning.lbfgs import LbfgsState, Pairs, init, refined
from latentsp.learning.loop import Source
from latentsp.learning.penalty import Penalty
from latentsp.learning.state import TrainState, saved_optimizer
from latentsp.learning.stopping import COOLING, Record

KIND = "latentsp's L-BFGS"


def surveyed(
    source: Source, penalty: Penalty, params: Any, temperature: Array, may_cool: Any
) -> metric.Metric:
    """The metric at the temperature where training starts: the task loss's, if far higher."""
    found, temperature = to_host((source.survey(params, metric.plan(params)[0]), temperature))
    xp = namespace(found, temperature, may_cool)
    warm = found.typical_cost()
    cools = (temperature < COOLING * warm) & (may_cool | (temperature == 0))
    first = xp.where(cools, warm, temperature)
    return metric.measure(found, penalty, params, xp.where(first > 0, first, 1).astype(first.dtype))


def _fresh(params: Any, units: metric.Metric) -> tuple[LbfgsState, Record]:
    return init(params)._replace(metric=units), Record.at(units.temperature)


def _is_version1(state: TrainState) -> bool:
    """The first release named no optimizer. Its L-BFGS is known by the ranks of its arrays."""
    ranks = [leaf.ndim for leaf in state.optimizer]
    return not state.kind and ranks == [2, 2, 1, 0, 1, 0, 0, 0, 0]


def wrote(state: TrainState) -> bool:
    return state.kind == KIND or _is_version1(state)


def start(
    source: Source,
    penalty: Penalty,
    params: Any,
    temperature: Array,
    may_cool: Any,
    state: TrainState | None,
) -> tuple[LbfgsState, Record]:
    if state is not None and not _is_version1(state):
        template = jax.eval_shape(lambda: _fresh(params, metric.plain_metric(params)))
        return saved_optimizer(state, template, KIND)
    units = surveyed(source, penalty, params, temperature, may_cool)
    if state is None:
        return _fresh(params, units)
    return from_version1(state, params, units, temperature)


@jax.jit
def from_version1(
    state: TrainState, params: Any, units: metric.Metric, temperature: Array
) -> tuple[LbfgsState, Record]:
    """Its ring of pairs was in the weights' own units, and may be longer than ours."""
    memory, record = _fresh(params, units)
    length, history = len(state.optimizer[2]), len(memory.pairs.weights)
    rows = jnp.zeros((length, len(memory.units)), float)
    counters = record.recent, record.trust, record.rests, record.temperature, record.has_lagged
    old = saved_optimizer(state, (rows, rows, rows[:, 0], record.rests, *counters), KIND)
    moves, changes, weights, added, recent, _, _, smoothing, _ = old
    newest = (added + jnp.arange(-history, 0, dtype=jnp.int32)) % length  # oldest first
    moves = jax.vmap(units.of_move)(moves[newest])
    changes, weights = jax.vmap(units.of_gradient)(changes[newest]), weights[newest]
    found = refined(memory.squares, moves[-1], changes[-1])
    own, squares = select(weights[-1] > 0, found, (memory.units, memory.squares))
    pairs = Pairs(memory.pairs.turn, moves, changes, weights).in_units(jnp.where(own > 0, own, 1))
    temperature = jnp.where(temperature > 0, temperature, smoothing)  # only 0 was smoothed
    record = record._replace(recent=recent, temperature=temperature, trust=full((), 1))
    return memory._replace(pairs=pairs, units=own, squares=squares), record
