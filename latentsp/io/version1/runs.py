"""Bring training runs that were stored in format version 1 to the current layout.

Version 1 held an optimizer's arrays and the messages as two flat tuples. They can be named only
against the parameters and the data, so such a state stays as it is until a run resumes from it.
Two releases wrote that version. The first named no optimizer, and stored messages in the order in
which its schedule computed them, rather than by factor.

The current layout holds `Arrays`: dicts from each leaf's path to the leaf, as `named` makes them. A
state's `kind` is its optimizer's name. The *step rule* of L-BFGS accepts or rejects each trial step
and decides when to stop, from a `DescentHistory`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from latentsp.core.arrays import full, is_concrete, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.core.pytree import select
from latentsp.data.batches import Dataset
from latentsp.graphs.graph import UNARY, Graph
from latentsp.io.version1.message_slots import in_factor_order
from latentsp.learning.evaluation.objective import Store
from latentsp.learning.optimizers import adam, lbfgs, optax_states
from latentsp.learning.optimizers.descent import DescentHistory
from latentsp.learning.optimizers.preconditioner import Preconditioner, flat
from latentsp.learning.state import (
    MIGRATIONS,
    VERSION,
    Arrays,
    Migration,
    TrainState,
    named,
    tree_from_same_shapes,
)
from latentsp.model import messages
from latentsp.model.messages import Messages

# The paths of the second release's L-BFGS arrays, in stored order. The step rule's arrays follow.
_LBFGS = (
    *(".metric.scales", ".metric.block", ".metric.root", ".metric.inverse"),
    *(".metric.temperature", ".metric.kappa", ".metric.size", ".metric.is_resolved"),
    *(".pairs.turn", ".pairs.moves", ".pairs.changes", ".pairs.weights"),
    *(".units", ".squares", ".params", ".gradient"),
)
# The first release's L-BFGS has no name, and is recognised by the number of axes of its arrays.
_FIRST_LBFGS_RANKS = [2, 2, 1, 0, 1, 0, 0, 0, 0]
_MISFIT = "the state comes from another optimizer, or from parameters of other shapes"
_NEEDS_THE_GRAPH = (
    "these messages were saved by the first release, and cannot be converted while the graph is "
    "traced: use them once outside jit, and go on with the messages or the state of that result"
)


def _is_count(array: Array) -> bool:
    return array.shape == () and jnp.issubdtype(array.dtype, jnp.integer)


def _named_like(template: optax.OptState, leaves: Sequence[Array]) -> Arrays:
    """Give an optax optimizer's stored arrays the paths that they have in the template state.

    A run may resume with a schedule in place of a constant rate, or the reverse, and only a
    schedule has a step count. So if the shapes differ, schedules' counts are skipped on both sides.
    """
    links, _ = optax_states.flatten_chain(template)  # the state of each link of an `optax.chain`
    expected = named(links)
    if [x.shape for x in expected.values()] == [x.shape for x in leaves]:
        return dict(zip(expected, leaves, strict=True))
    # Drop the states of learning rates, which are empty or hold only a schedule's count.
    without_rates = jax.tree.map(
        lambda node: None if optax_states.is_rate_state(node) else node,
        links,
        is_leaf=optax_states.is_rate_state,
    )
    rest, arrays = list(leaves), {}
    for name, wanted in named(without_rates).items():
        while rest and _is_count(rest[0]) and not _is_count(wanted):
            del rest[0]
        if not rest:
            raise ValueError(_MISFIT)
        arrays[name] = rest.pop(0)
    if not all(map(_is_count, rest)):
        raise ValueError(_MISFIT)
    return arrays


def _check_parts(state: TrainState, kind: str) -> None:
    """Raise if the saved optimizer has a part with a state that the resuming one lacks.

    The second release listed the optimizer's functions, as in "scale_by_adam in optax 0.2.9".
    `kind` lists classes of states instead, such as "ScaleByAdamState".
    """
    saved = state.kind.partition(" in ")[0]
    for function in re.findall(r"scale_by_\w+|trace", saved):
        part = function.title().replace("_", "")
        fields = getattr(getattr(optax, f"{part}State", None), "_fields", ())
        if fields and part not in kind:
            raise ValueError(f"the state comes from another optimizer: {saved}, not {kind}")


@jax.jit
def _from_first_lbfgs(
    leaves: tuple[Array, ...],
    params: optax.Params,
    preconditioner: Preconditioner,
    temperature: Array,
) -> tuple[lbfgs.LbfgsState, DescentHistory]:
    """Convert the first release's L-BFGS state, so that the curvature it has learned is kept.

    Its ring buffer of pairs (a move, and the change in the gradient) was not preconditioned, and
    may be longer than the current one.
    """
    # `metric` maps moves and gradients to the coordinates in which pairs are now kept.
    fresh = lbfgs.init(params)._replace(metric=preconditioner)
    moves, changes, weights, num_added, recent_values, _, _, smoothing, _ = leaves
    if moves.shape[1:] != fresh.units.shape:
        raise ValueError(_MISFIT)
    # Take the newest pairs that fit, oldest first. A pair's weight is 1 / (move · change), or 0 if
    # it was never filled.
    kept = min(len(weights), len(fresh.pairs.weights))
    newest = (num_added + jnp.arange(-kept, 0, dtype=jnp.int32)) % len(weights)
    moves = jax.vmap(preconditioner.transform_move)(moves[newest].astype(float))
    changes = jax.vmap(preconditioner.transform_gradient)(changes[newest].astype(float))
    weights = weights[newest].astype(float)
    # The current L-BFGS also scales each parameter by a unit, estimated from running sums of
    # `squares` of the pairs. The last pair supplies them, if it was filled; else the units stay 0.
    refined = lbfgs.DiagonalScaling().units(fresh.squares, moves[-1], changes[-1])
    units, squares = select(weights[-1] > 0, refined, (fresh.units, fresh.squares))
    # Put the kept pairs at the end of empty buffers. The first field, `turn`, is a counter.
    buffers = (
        jnp.concatenate([empty[kept:], rows])
        for empty, rows in zip(fresh.pairs[1:], (moves, changes, weights), strict=True)
    )
    pairs = lbfgs.Pairs(fresh.pairs.turn, *buffers).rescaled(jnp.where(units > 0, units, 1))
    # Only at temperature 0 did that release train at a higher one, which it called `smoothing`.
    temperature = jnp.where(temperature > 0, temperature, smoothing.astype(float))
    # `recent` is the latest objectives. `trust` scales the inverse curvature, so 1 keeps it.
    history = DescentHistory.fresh(temperature)._replace(recent=recent_values, trust=full((), 1))
    return fresh._replace(pairs=pairs, units=units, squares=squares), history


def _second_history(*leaves: Array) -> DescentHistory:
    """Convert the arrays that the second release stored for the step rule of L-BFGS.

    Its `phase` numbered the kinds of evaluation: 1 was a trial, which moves the weights, and 4 a
    check, which lets the messages converge. `effort` multiplies a trial's rounds of message
    passing. That release had none, so it is 1. The other fields carry over as they are.
    """
    recent, temperature, *unchanged, phase, trust, has_lagged = leaves
    was_trial, was_check, effort = phase == 1, phase == 4, np.int32(1)
    return DescentHistory._make(
        (recent, temperature, was_trial, was_check, *unchanged, effort, trust, has_lagged)
    )


def _from_plain_adam(state: TrainState, params: optax.Params) -> adam.AdamState:
    """Convert the old default for minibatches: `optax.adam` with the same schedule of rates.

    It had no preconditioner, so the run goes on with the identity.
    """
    template = jax.eval_shape(optax.adam(lambda _: 1.0).init, params)
    _check_parts(state, optax_states.kind_of(template))
    if [x.shape for x in jax.tree.leaves(template)] != [x.shape for x in state.optimizer]:
        raise ValueError(_MISFIT)
    count, mu, nu = jax.tree.unflatten(jax.tree.structure(template), state.optimizer)[0]
    # The current Adam keeps each moment as one flat vector over all the parameters.
    return adam.init(params)._replace(moments=optax.ScaleByAdamState(count, flat(mu), flat(nu)))


def _by_factor(
    data: Dataset, template: Store, leaves: Sequence[HostOrDevice]
) -> list[HostOrDevice]:
    """Reorder the messages that the first release kept for a data set, to be `template`'s leaves.

    A data set is buckets, whose graphs are padded to one shape, and each bucket is batches. For
    each batch, `template` has None or two sets of messages: of inference without and with the
    labels. For each set that is not empty, `leaves` has an (examples, slots, states) array for each
    layer: the variables, or a group of regions inside factors. A slot is a position of a factor.
    """
    saved, converted = iter(leaves), []
    for bucket, batches in zip(data.buckets, template, strict=True):
        # These give the index of each example's graph in the bucket.
        graph_ids = [batch.graph_ids for batch in bucket.batches]
        if not is_concrete(bucket.graphs, graph_ids):  # they are traced
            raise ValueError(_NEEDS_THE_GRAPH)
        on_host = replace(bucket, graphs=to_host(bucket.graphs))
        graphs = [on_host.graph(index) for index in range(len(bucket.sizes))]  # one size per graph
        for ids, problems in zip(to_host(graph_ids), batches, strict=True):
            for _ in (kept for kept in problems or () if kept.arrays):
                # This takes the next few of the saved arrays, one for each layer.
                by_layer = dict(zip(sorted(graphs[0].layers), saved, strict=False))
                converted += jax.tree.leaves(in_factor_order(graphs, ids, by_layer))
    return converted


class _Version1(Migration):
    """Converts a `TrainState` of version 1, when a run resumes from it.

    Training looks this up in `MIGRATIONS` by the state's version, and calls the methods below.
    """

    def for_optax(self, state: TrainState, template: optax.OptState) -> TrainState:
        """Convert the state for a user's optax optimizer, whose own state is like `template`."""
        kind = optax_states.kind_of(template)
        if state.kind == lbfgs.KIND:
            return state  # the caller refuses it, as another optimizer's
        _check_parts(state, kind)
        arrays = _named_like(template, state.optimizer)
        return replace(state, optimizer=arrays, kind=kind, version=VERSION)

    def for_default(
        self,
        state: TrainState,
        params: optax.Params,
        make_preconditioner: Callable[[], Preconditioner],
        temperature: Array,
    ) -> TrainState:
        """Convert the state for the default L-BFGS or Adam. `stopping` is the step rule's part."""
        leaves, kind = state.optimizer, lbfgs.KIND
        if state.kind == lbfgs.KIND:  # only the second release named its optimizer
            arrays = dict(zip(_LBFGS, leaves, strict=False))
            history = named(_second_history(*leaves[len(_LBFGS) :]))
        elif not state.kind and [x.ndim for x in leaves] == _FIRST_LBFGS_RANKS:
            converted = _from_first_lbfgs(leaves, params, make_preconditioner(), temperature)
            arrays, history = map(named, converted)
        else:
            arrays, history, kind = named(_from_plain_adam(state, params)), {}, adam.KIND
        return replace(state, optimizer=arrays, stopping=history, kind=kind, version=VERSION)

    def saved_messages(self, state: TrainState, data: Dataset, template: Store) -> Store | None:
        """The saved messages, arranged like `template`; None if they do not fit the data."""
        leaves = state.messages
        if any(leaf.ndim == 3 for leaf in leaves):  # the first release's (examples, slots, states)
            leaves = _by_factor(data, template, leaves)
        paths = named(template)
        if len(paths) != len(leaves):
            return None
        return tree_from_same_shapes(template, dict(zip(paths, leaves, strict=True)))


def _messages_by_factor(graph: Graph, old: Messages) -> Messages | None:
    """Reorder the messages of one inference by the first release; None for any other messages.

    That release keyed its arrays by what receives the messages, with "unary" for the variables.
    Later ones key them by the factors' names, which cannot be "unary".
    """
    if UNARY not in old.arrays:
        return None
    if not is_concrete(graph):
        raise ValueError(_NEEDS_THE_GRAPH)
    saved = {layer: x[None] for layer, x in to_host(old.arrays).items()}  # a batch of one example
    arrays = in_factor_order([to_host(graph)], np.zeros(1, int), saved)
    return None if arrays is None else Messages({name: x[0] for name, x in arrays.items()})


def register_migrations() -> None:
    """Let training and inference convert version 1, although they cannot import `latentsp.io`."""
    MIGRATIONS[1] = _Version1()
    messages.MIGRATIONS.append(_messages_by_factor)
