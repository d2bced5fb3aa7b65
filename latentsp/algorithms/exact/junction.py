"""Exact inference on a loopy graph whose junction tree fits in memory.

This is variable elimination as one compiled loop, which `graphs.cliques` plans. To eliminate a
variable, the tables that hold it are added two at a time. Each such *sum* has a *message*, which is
the sum with the variable eliminated. A later sum reads either the sum itself or its message.

Every sum is cut into *tiles* of one shape: all the states of its variable, by a few *rows*, which
are joint states of its other variables. A step of the loop computes a fixed number of tiles. All
tables live in one flat array, and a *place* is an index into it. The array has a last axis of
*lanes*, for the examples that share the graph under `vmap`.

The *value* is t ln Σ exp(score / t) at temperature t, and a `ring` is sum-product or max-product on
scores. `finite` replaces -inf by 0. `take` reads a fill value at a negative index (padding),
and `add_at` and `set_at` skip it.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from latentsp.algorithms.base import Adjoint
from latentsp.algorithms.bound import ROUNDINGS
from latentsp.algorithms.exact.recursion import Recursion, Sums, UnrolledThrough
from latentsp.core import loops
from latentsp.core.arrays import SKIP_PADDING, add_at, resize, rows_at, set_at, take
from latentsp.core.axes import PerLane, PerNode, PerState, Scalar
from latentsp.core.lanes import add_lane, drop_lane, lane_sum, over_lanes
from latentsp.core.numerics import largest
from latentsp.core.semirings import NEARLY_ZERO, LogDomain, MaxPlus, Semiring, finite, softmax
from latentsp.core.slicing import vmap_in_slices
from latentsp.factors.table import Table
from latentsp.graphs.cliques import CONSTANTS
from latentsp.graphs.skeleton import NOWHERE, Cliques
from latentsp.model.model import Model, Scores

# (places, lanes): the model's scores, and then each tile followed by its part of the message.
# Arrays of beliefs have the same layout.
Flat = Array
Carry = TypeVar("Carry", bound=tuple)


class _TileStep(NamedTuple):
    """The tiles that one step of the loop computes."""

    start: Scalar  # the place in the flat array at which they begin
    sums: Array  # (tiles,) the sum that each is part of; -1 for padding
    places: Array  # (2, tiles, states, rows) of the two entries to add; negative for padding


def _cliques(model: Model) -> Cliques:
    """The plan of the sums and their tiles, which is kept with the graph's other index arrays."""
    assert model.skeleton.cliques is not None
    return model.skeleton.cliques


def _flattened(model: Model, scores: Scores) -> Array:
    """The start of the flat array: -inf and 0, the nodes' scores, and each factor's dense table."""
    parts = [jnp.array(CONSTANTS, scores.nodes.dtype), scores.nodes]
    # A family is an array of factors of one kind and shape. `children` has a row for each factor.
    for (family, kind, _), entries in zip(model.factors, scores.entries, strict=True):
        if not isinstance(kind, Table):  # look up a structured factor's score at every joint state
            states = jnp.stack(jnp.indices(family.form.shape, jnp.int32, sparse=False), -1)
            entries = entries[:, kind._entry_of(states, entries.shape[1]).ravel()]
        parts.append(jnp.broadcast_to(entries, (len(family.children), entries.shape[1])))
    return jnp.concatenate([part.ravel() for part in parts])


def _scan_steps(
    cliques: Cliques,
    update: Callable[[Carry, _TileStep], Carry],
    carry: Carry,
    like: Array | tuple[Array, ...],
    reverse: bool,
) -> Carry:
    """Apply `update` at each step, in the order of elimination or its `reverse`.

    The carry's first array has the flat array's layout. `like` holds the arrays that `update`
    closes over, which the scan must know of under `shard_map`.
    """
    end, step_size = len(carry[0]), cliques.sums.shape[1] * math.prod(cliques.tile_shape)
    # The tiles fill the last `num_entries` places, one step after another.
    starts = jnp.arange(end - cliques.num_entries, end, step_size, dtype=jnp.int32)
    # An input entry's place is the total of three offsets: its tile's, its state's and its row's.
    # Axis 1 of each is for the two inputs of a sum. The offset `NOWHERE` makes any total negative.
    tile_offsets = jnp.stack([side.tiles for side in cliques.inputs], 1)
    state_offsets = jnp.stack([side.states for side in cliques.inputs], 1)
    row_offsets = jnp.stack([side.rows for side in cliques.inputs], 1)

    def one_step(carry: Carry, step: tuple) -> tuple[Carry, None]:
        start, sums, by_tile = step
        by_state = take(state_offsets, sums, NOWHERE).swapaxes(0, 1)
        by_row = take(row_offsets, sums, NOWHERE).swapaxes(0, 1)
        places = by_tile[:, :, None, None] + by_state[..., None] + by_row[:, :, None]
        return update(carry, _TileStep(start, sums, places)), None

    steps = starts, cliques.sums, tile_offsets
    return loops.scan(one_step, carry, steps, like=(like, cliques), reverse=reverse)[0]


def _tiles_of(cliques: Cliques, flat: Flat, step: _TileStep) -> tuple[Array, Array]:
    """A step's sums, as (tiles, states, rows, lanes), and messages, as (tiles, 1, rows, lanes)."""
    shape = len(step.sums), *cliques.tile_shape
    size = math.prod(shape)
    tiles = lax.dynamic_slice_in_dim(flat, step.start, size, allow_negative_indices=False)
    tiles = tiles.reshape(*shape, flat.shape[-1])
    return tiles[:, :-1], tiles[:, -1:]


def _upward(cliques: Cliques, given: Flat, ring: Semiring) -> tuple[Flat, Array]:
    """Extend the `given` scores by every sum and message; and return terms that sum to the value.

    Each sum is read less its peak, so that the scores stay small however deep the tree is. The
    terms are those peaks, and the messages of the roots, which have no variables left.
    """
    # (sums, 2): the earlier sum that each input comes from, or -1 for the model's scores.
    sources = jnp.stack([side.sources for side in cliques.inputs], 1)

    def add_and_eliminate(carry: tuple[Flat, Array], step: _TileStep) -> tuple[Flat, Array]:
        flat, peaks = carry
        input_peaks = finite(take(peaks, rows_at(sources, step.sums).T))[:, :, None, None]
        first, second = rows_at(flat, step.places) - input_peaks  # padding reads -inf, at place 0
        tables = first + second
        message = ring.total(tables, 1)
        tiles = jnp.concatenate([tables, message[:, None]], 1).reshape(-1, flat.shape[-1])
        flat = lax.dynamic_update_slice_in_dim(
            flat, tiles, step.start, 0, allow_negative_indices=False
        )
        return flat, peaks.at[step.sums].max(largest(message)[:, 0], **SKIP_PADDING)

    flat = resize(given, [len(given) + cliques.num_entries])
    peaks = jnp.full((len(cliques.roots), given.shape[-1]), -jnp.inf, given.dtype)
    flat, peaks = _scan_steps(cliques, add_and_eliminate, (flat, peaks), given, reverse=False)
    is_root = cliques.roots[:, None] >= 0  # `roots` has the place of a root's message, or else -1
    is_real = cliques.inputs[0].rows[:, :1] >= 0  # a sum that is padding has no first row
    return flat, jnp.where(is_root, take(flat, cliques.roots), jnp.where(is_real, peaks, 0))


def _for_both_inputs(step: _TileStep, values: Array) -> Array:
    """Repeat a value for each entry of a step's sums, for the two entries that were added there."""
    return jnp.broadcast_to(values[None], (*step.places.shape, values.shape[-1]))


def _sum_out(cliques: Cliques, data: tuple[Flat, PerLane]) -> tuple[Sums, Flat]:
    """The value's terms and the belief in each score, from `data` = (flat scores, temperature).

    Beliefs flow down from the roots as probabilities, so they agree even where labellings tie.
    """
    scores, temperature = data
    t = temperature[None]
    given = jnp.broadcast_to(scores, jnp.broadcast_shapes(scores.shape, t.shape))
    flat, terms = _upward(cliques, given, LogDomain(t))

    def descend(carry: tuple[Flat], step: _TileStep) -> tuple[Flat]:
        (beliefs,) = carry
        # A later sum has read this sum or its message, and has passed its beliefs back to that.
        of_sum, of_message = _tiles_of(cliques, beliefs, step)
        tables, _ = _tiles_of(cliques, flat, step)
        of_sum += of_message * softmax(tables, t)[0]
        return (add_at(beliefs, step.places, _for_both_inputs(step, of_sum)),)

    start = set_at(jnp.zeros_like(flat), cliques.roots, 1)
    (beliefs,) = _scan_steps(cliques, descend, (start,), (flat, t), reverse=True)
    # For the bound on the value's rounding: the expected magnitude of all the entries, times the
    # number of roundings that is allowed for in each.
    size = ROUNDINGS * lane_sum(beliefs * abs(finite(flat)))
    return Sums(terms, size), beliefs[: len(given)]


_sum_out_in_lanes = over_lanes(_sum_out)  # takes one example; under `vmap` the batch becomes lanes


def _with_beliefs(model: Model, sum_out: Callable) -> tuple[Sums, Scores]:
    """Run a form of `_sum_out` on a model, and return the beliefs in the shapes of its scores."""
    # Flattening is linear, so its transpose adds each belief to the score that it was copied from.
    given, pull_back = jax.vjp(functools.partial(_flattened, model), model.scores)
    sums, beliefs = sum_out(_cliques(model), (given, model.temperature))
    return sums, replace(pull_back(beliefs)[0], constant=jnp.ones_like(model.scores.constant))


def _conditionals(cliques: Cliques, flat: Flat, step: _TileStep) -> Array:
    """Each sum less its message: the scores of its variable's states given the others' states."""
    tables, message = _tiles_of(cliques, flat, step)
    return tables - finite(message)


def _totals(cliques: Cliques, flat: Flat, t: Scalar | None) -> Flat:
    """t ln(belief) for every entry of the flat array, or its max-marginal if t is None.

    An entry's belief is a total over the entries that it was added into. That is accumulated as a
    running logsumexp: `tops` holds the largest term so far, and `masses` the total relative to
    that term. The result cannot be differentiated.
    """

    def descend(carry: tuple[Flat, Flat], step: _TileStep) -> tuple[Flat, Flat]:
        tops, masses = carry
        of_sum, of_message = _tiles_of(cliques, tops, step)
        if t is not None:
            sum_mass, message_mass = _tiles_of(cliques, masses, step)
            of_sum = of_sum + t * jnp.log(sum_mass)
            of_message = of_message + t * jnp.log(message_mass)
        # A later sum has read either this sum or its message, and the other is still at -inf.
        of_sum = jnp.maximum(of_sum, of_message + _conditionals(cliques, flat, step))
        terms = _for_both_inputs(step, of_sum)
        old_tops = take(tops, step.places)
        tops = tops.at[step.places].max(terms, **SKIP_PADDING)
        if t is None:
            return tops, masses
        new_tops = finite(take(tops, step.places))
        rescaled = take(masses, step.places) * jnp.exp((old_tops - new_tops) / t)
        masses = set_at(masses, step.places, rescaled)
        return tops, add_at(masses, step.places, jnp.exp((terms - new_tops) / t))

    tops = set_at(jnp.full_like(flat, -jnp.inf), cliques.roots, 0)
    tops, masses = _scan_steps(cliques, descend, (tops, jnp.exp(tops)), flat, reverse=True)
    return tops if t is None else tops + t * jnp.log(masses)


def _differentiable_totals(cliques: Cliques, flat: Flat, t: Scalar) -> Flat:
    """t ln(belief) for every entry of the flat array, with derivatives in the scores and in t.

    The values are found first, as constants. A second pass then sends down each belief as a ratio
    to its constant value. Every ratio is about 1, so none underflows, and the derivative of its
    logarithm is that of the log-belief.
    """
    totals = _totals(cliques, lax.stop_gradient(flat), lax.stop_gradient(t))
    log_beliefs = totals / lax.stop_gradient(t)

    def descend(carry: tuple[Flat], step: _TileStep) -> tuple[Flat]:
        (ratios,) = carry
        conditionals, of_inputs = _conditionals(cliques, flat, step), take(log_beliefs, step.places)

        def to_inputs(ratio: Array, log_belief: Array) -> Array:
            """Weight an entry's ratio by the fraction of each input's belief that it supplies."""
            log_fraction = log_belief[None] - finite(of_inputs)
            excess = lax.stop_gradient(jnp.maximum(log_fraction, 0))  # positive only by rounding
            return ratio[None] * jnp.exp(log_fraction - excess)

        of_sum, of_message = _tiles_of(cliques, log_beliefs, step)
        of_message += jnp.where(conditionals > -jnp.inf, finite(conditionals) / t, -jnp.inf)
        sum_ratio, message_ratio = _tiles_of(cliques, ratios, step)
        sent = to_inputs(sum_ratio, of_sum) + to_inputs(message_ratio, of_message)
        return (add_at(ratios, step.places, sent),)

    start = set_at(jnp.zeros_like(flat), cliques.roots, 1)
    (ratios,) = _scan_steps(cliques, descend, (start,), (flat, t), reverse=True)
    log_ratios = jnp.log(jnp.where(ratios > 0, ratios, 1))
    # The term in brackets is 0, and supplies only the derivative.
    with_derivative = finite(log_beliefs) + (log_ratios - lax.stop_gradient(log_ratios))
    return jnp.where(totals > -jnp.inf, t * with_derivative, -jnp.inf)


def _backtrack(data: tuple[Cliques, Array, Scalar | None], noise: PerState) -> tuple[PerNode, Sums]:
    """Give each variable its best state, noise included, in the reverse order of elimination.

    `data` is the plan, the flat scores without lanes, and the temperature, or None for maxima.
    """
    cliques, given, t = data
    ring = MaxPlus() if t is None else LogDomain(t[None])
    flat, terms = drop_lane(_upward(cliques, given[:, None], ring))
    height, rows = cliques.tile_shape
    states = height - 1  # the last line of a tile is its message
    state_offsets = rows * jnp.arange(states, dtype=jnp.int32)

    def choose(labels: PerNode, clique: tuple) -> tuple[PerNode, Scalar]:
        """Read the variable's scores from its last sum, with its neighbours at their labels."""
        variable, start, neighbours, strides = clique
        place = start + (take(labels, neighbours) * strides).sum(dtype=jnp.int32)
        scores = rows_at(flat, place + state_offsets)
        state = lax.argmax(scores + rows_at(noise, variable)[:states], 0, jnp.int32)
        return set_at(labels, variable, state), abs(finite(scores[state]))

    # A variable's clique is its last sum. Each has a first place, other variables, and their
    # strides in the flat array.
    by_clique = cliques.variables, cliques.starts, cliques.neighbours, cliques.strides
    start = jnp.zeros(len(noise), jnp.int32)
    labels, sizes = loops.scan(choose, start, by_clique, like=(flat, noise), reverse=True)
    # This bounds the rounding: no table is positive, so no partial sum is larger than the last.
    # `additions` counts the sums that built each clique.
    return labels, Sums(terms, ROUNDINGS * (sizes * cliques.additions.astype(sizes.dtype)).sum())


@dataclass(frozen=True)
class JunctionTree(Recursion):
    """Variable elimination. Under `vmap` it takes a large batch in slices, to bound its memory.

    These methods override those of `Recursion`, through which queries and training call them.
    """

    @property
    def adjoint(self) -> Adjoint:
        """Differentiate the beliefs with one lane, under JAX's plain `vmap`.

        The custom batching rules, which make lanes and slice a batch, have no reverse-mode
        derivative.
        """

        def in_one_lane(cliques: Cliques, data: tuple) -> tuple[Sums, Array]:
            return drop_lane(_sum_out(cliques, add_lane(data)))

        return UnrolledThrough(lambda model: _with_beliefs(model, in_one_lane))

    def for_every_belief(self, model: Model) -> Model:
        """Copy a shared table to every factor, for a caller that wants each one's own beliefs."""
        return model.with_every_row()

    def sum_out(self, model: Model) -> tuple[Sums, Scores]:
        """Terms that add up to the value, and the beliefs."""

        def in_slices(cliques: Cliques, data: tuple) -> tuple[Sums, Array]:
            # Both go in the first argument, since `vmap_in_slices` counts memory only for that.
            solve = vmap_in_slices(lambda both, _: _sum_out_in_lanes(*both), cliques.num_entries)
            return solve((cliques, data), ())

        return _with_beliefs(model, in_slices)

    def totals(self, model: Model, ring: Semiring) -> PerState:
        """The nodes' log-marginals or max-marginals, peaking at 0."""
        cliques = _cliques(model)
        flat, _ = _upward(cliques, _flattened(model, model.scores)[:, None], ring)
        if isinstance(ring, LogDomain):
            t = jnp.maximum(ring.temperature[0], NEARLY_ZERO)
            totals = _differentiable_totals(cliques, flat, t)
        else:
            totals = _totals(cliques, flat, t=None)
        # In the flat array, the nodes come straight after the constants.
        nodes = totals[len(CONSTANTS) :][: model.nodes.size].reshape(model.nodes.shape)
        is_variable = model.skeleton.is_variable[:, None]
        return jnp.where(is_variable, nodes - finite(largest(nodes)), -jnp.inf)

    def backtrack(self, model: Model, ring: Semiring, noise: PerState) -> tuple[PerNode, Sums]:
        """The best labelling or, with sums and Gumbel noise, a sample; and the value's terms."""
        cliques = _cliques(model)
        t = ring.temperature[0] if isinstance(ring, LogDomain) else None
        solve = vmap_in_slices(_backtrack, cliques.num_entries)
        return solve((cliques, _flattened(model, model.scores), t), noise)
