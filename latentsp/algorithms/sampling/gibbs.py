"""Draw a labelling with probability ∝ exp(score / temperature), exactly or by Gibbs sampling.

Both use the Gumbel-max trick: the best state after adding Gumbel noise is a draw from the softmax.
Variables of one *colour* have no factor in common, so a Gibbs sampler updates them together.
`model.nodes` holds the (nodes, states) unary scores, and `peak` and `largest` are each row's
maximum, as a column. `loops` has `lax`'s loops, adapted to run inside `shard_map`.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from latentsp.algorithms.exact.recursion import Recursion
from latentsp.algorithms.rounding import best_state, independent_sets
from latentsp.core import loops
from latentsp.core.axes import PerNode, PerState, Scalar
from latentsp.core.numerics import largest
from latentsp.core.semirings import LogDomain, float_limits, peak
from latentsp.model.model import Model


def _noise(key: Array, model: Model, index: Scalar | int) -> PerState:
    """Gumbel noise for every state, times the temperature. Each `index` gives a new draw."""
    gumbel = jax.random.gumbel(jax.random.fold_in(key, index), model.nodes.shape, model.nodes.dtype)
    return model.temperature * gumbel


def exact_sample(algorithm: Recursion, key: Array, model: Model) -> PerNode:
    """Sum the variables out, and then draw each one given those already drawn."""
    ring = LogDomain(model.temperature[None])  # sum-product on scores, at this temperature
    return algorithm.backtrack(model, ring, _noise(key, model, 0))[0]


def _coalesced(key: Array, model: Model, colours: PerNode, sweeps: Scalar) -> PerNode:
    """The labelling that Gibbs sampling reaches from every start within `sweeps`, or else all -1.

    This is a bounding chain. It follows all starts at once, under the same noise, by keeping a
    mask of the states that each variable may be in. The starts have met once each has one state.
    """
    # Minima are found as maxima of the negated scores. These are capped, lest +inf meet -inf.
    cap = -float_limits(model.nodes).lowest  # huge, but safe to add up: 1e32 in float32
    negated = replace(model, scores=jax.tree.map(lambda x: jnp.minimum(-x, cap), model.scores))

    def one_sweep(carry: tuple[Scalar, Array]) -> tuple[Scalar, Array]:
        number, possible = carry
        noise = _noise(key, model, number)

        def update(colour: Scalar, possible: Array) -> Array:
            # Bounds on each state's score, whichever possible states the neighbours are in. Given a
            # mask, `conditionals` adds to the unary each factor's best score within that mask.
            high, low = model.conditionals(possible), -negated.conditionals(possible)
            low, top = jnp.minimum(low, high), peak(high)
            # A state may be drawn if, at its highest, it beats every state at its lowest.
            may_win = (high > -jnp.inf) & (high - top + noise >= largest(low - top + noise))
            return jnp.where((colours == colour)[:, None], may_win, possible)

        return number + 1, loops.fori_loop(jnp.int32(0), colours.max() + 1, update, possible)

    def has_coalesced(possible: Array) -> Scalar:
        return ((possible.sum(1) == 1) | (colours < 0)).all()  # only variables have a colour

    def goes_on(carry: tuple[Scalar, Array]) -> Scalar:
        number, possible = carry
        return (number < sweeps) & ~has_coalesced(possible)

    start = jnp.int32(0), model.nodes > -jnp.inf
    # `like` only tells `shard_map` over which devices the carry varies.
    _, possible = loops.while_loop(goes_on, one_sweep, start, like=(model.scores, key))
    return jnp.where(has_coalesced(possible), best_state(possible.astype(jnp.int8)), -1)


def gibbs_sample(
    key: Array, model: Model, sweeps: Scalar, initial: PerNode
) -> tuple[PerNode, Scalar]:
    """A Gibbs sampler's labelling after `sweeps`, and whether it provably forgot its start.

    If all starts meet within that many sweeps, the sampler takes as many again from where they met,
    so that meeting early favours no labelling. Otherwise it starts from `initial`, or at random
    where that is -1.
    """
    colours = independent_sets(model)  # (nodes,) and -1 for a node that is not a variable
    # The indices from 0 to `sweeps` are used below, so the next one gives independent noise.
    met = _coalesced(jax.random.fold_in(key, sweeps + 1), model, colours, sweeps)

    def one_sweep(index: Scalar, labels: PerNode) -> PerNode:
        noise = _noise(key, model, index + 1)

        def update(colour: Scalar, labels: PerNode) -> PerNode:
            scores = model.conditionals(labels)  # of each state, with the neighbours as they are
            # A variable whose neighbours forbid all its states is drawn by its unaries alone.
            scores = jnp.where((scores > -jnp.inf).any(1, keepdims=True), scores, model.nodes)
            return jnp.where(colours == colour, best_state(scores - peak(scores) + noise), labels)

        return loops.fori_loop(jnp.int32(0), colours.max() + 1, update, labels)

    labels = jnp.where(initial >= 0, initial, best_state(model.nodes + _noise(key, model, 0)))
    labels = jnp.where(met >= 0, met, labels)
    return loops.fori_loop(jnp.int32(0), sweeps, one_sweep, labels), (met >= 0).all()
