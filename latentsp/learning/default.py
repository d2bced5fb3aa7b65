"""Start the default optimizer, afresh or from a saved state of any release."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.core.arrays import namespace, to_host
from latentsp.core.pytree import select
from latentsp.learning import metric
from latentsp.learning.descent import COOLING, Record
from latentsp.learning.lbfgs import LBFGS, LbfgsState, Pairs, refined
from latentsp.learning.loop import Source
from latentsp.learning.penalty import Penalty
from latentsp.learning.state import TrainState, saved_optimizer

KIND = "latentsp's L-BFGS"


def surveyed(
    source: Source, penalty: Penalty, params: Any, temperature: Array, may_cool: Any
) -> metric.Metric:
    """The metric at the temperature where training starts: the task loss's, if that is far higher."""
    found, temperature = to_host((source.survey(params, metric.plan(params)[0]), temperature))
    xp = namespace(found, temperature, may_cool)
    warm = found.costs / xp.where(found.num_costs > 0, found.num_costs, 1)
    cools = (temperature < COOLING * warm) & (may_cool | (temperature == 0))
    first = xp.where(cools, warm, temperature)
    return metric.measure(found, penalty, params, xp.where(first > 0, first, 1).astype(first.dtype))


def fresh(params: Any, units: metric.Metric) -> tuple[LbfgsState, Record]:
    return LBFGS.init(params)._replace(metric=units), Record.at(units.temperature)  # type: ignore[union-attr]


def saved(state: TrainState, params: Any) -> tuple[LbfgsState, Record]:
    return saved_optimizer(
        state, jax.eval_shape(lambda: fresh(params, metric.plain_metric(params))), KIND
    )


def is_version1(state: TrainState) -> bool:
    return not state.kind and len(state.optimizer) == 9


@jax.jit
def from_version1(
    state: TrainState, params: Any, units: metric.Metric, temperature: Array
) -> tuple[LbfgsState, Record]:
    """Its pairs were in the weights' own units, and it was warmer than asked only at temperature 0."""
    memory, record = fresh(params, units)
    pairs = memory.pairs
    counters = record.recent, record.trust, record.rests, record.temperature, np.True_
    old = saved_optimizer(state, (*pairs[1:], pairs.count, *counters), KIND)
    moves, changes, weights, added, recent, _, _, smoothing, _ = old
    moves, changes = jax.vmap(units.of_move)(moves), jax.vmap(units.of_gradient)(changes)
    newest = (added - 1) % len(weights)
    own, squares = refined(memory.squares, moves[newest], changes[newest])
    own, squares = select(weights[newest] > 0, (own, squares), (memory.units, memory.squares))
    pairs = Pairs(added + 1, moves, changes, weights).in_units(jnp.where(own > 0, own, 1))
    record = record._replace(
        recent=recent, temperature=jnp.where(temperature > 0, temperature, smoothing)
    )
    return memory._replace(pairs=pairs, units=own, squares=squares), record
