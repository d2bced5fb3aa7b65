"""From beliefs on a loopy graph to a good labelling."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from latentsp.core import loops
from latentsp.core.arrays import take
from latentsp.core.axes import Incoming, PerNode, PerState, Scalar
from latentsp.core.numerics import largest
from latentsp.model.evidence import one_hot_scores
from latentsp.model.model import Model

CONFIDENT = 0.9
MAX_IMPROVING_PASSES = 100


def best_state(scores: PerState) -> PerNode:
    return lax.argmax(scores, 1, jnp.int32)


def _is_in(model: Model, slots: list) -> PerNode:
    """Whether each node is at a slot for which its family's (factors, positions) flag is set."""
    counts = jnp.zeros(model.skeleton.num_nodes, jnp.int32)
    return model.plus_slots(counts, [jnp.asarray(flags, jnp.int32) for flags in slots]) > 0


def _comes_first(model: Model, undecided: PerNode, rank: PerNode) -> PerNode:
    """The undecided variables that have no undecided neighbour of a lower rank."""
    last = 2**31 - 1
    rank = jnp.where(undecided, rank.astype(jnp.int32), last)
    ranks = [take(rank, family.children, last) for family in model.skeleton.families]
    return undecided & ~_is_in(model, [own > own.min(1, keepdims=True) for own in ranks])


def independent_sets(model: Model) -> PerNode:
    """Colours that differ within every factor, wide ones included; -1 for what is no variable."""
    skeleton = model.skeleton
    colours = jnp.where(skeleton.is_variable, skeleton.colours, -1)
    if not any(family.form.is_wide for family in skeleton.families):
        return colours
    in_wide = _is_in(model, [family.form.is_wide for family in skeleton.families])
    # In a scrambled order, the variables of factors that are far apart come first together.
    scrambled = (
        jnp.arange(len(colours), dtype=jnp.uint32) * np.uint32(0x9E3779B1) % np.uint32(2**31)
    )

    def one_more(colours: PerNode) -> PerNode:
        chosen = _comes_first(model, colours == -2, scrambled)
        return jnp.where(chosen, colours.max(initial=-1) + 1, colours)

    return loops.while_loop(lambda c: (c == -2).any(), one_more, jnp.where(in_wide, -2, colours))


def round_beliefs(
    model: Model, beliefs: PerState, messages: tuple[Incoming, ...], ordinary: Scalar
) -> PerNode:
    """Fix the confident variables at once, and the rest in turn, each given those before it.

    A variable goes first if all its states but one would lose more than an `ordinary` gap.
    """
    is_variable = model.skeleton.is_variable

    def decide(labels: PerNode) -> PerNode:
        clamps, incoming = one_hot_scores(labels, model.nodes), []
        for family, lam in zip(model.skeleton.families, messages, strict=True):
            is_free = take(labels, family.children, -1)[..., None] < 0
            incoming.append(jnp.where(is_free, lam, take(clamps, family.children)))
        totals, undecided = model.max_marginals(incoming), is_variable & (labels < 0)
        options = ((totals > -jnp.inf) & (totals >= largest(totals) - ordinary)).sum(1)
        forced = undecided & (options == 1)
        ready = jnp.where(forced.any(), forced, _comes_first(model, undecided, model.skeleton.rank))
        return jnp.where(
            ready, best_state(jnp.where(options[:, None] > 0, totals, model.nodes)), labels
        )

    is_confident = is_variable & (largest(beliefs)[:, 0] > CONFIDENT)
    labels = jnp.where(is_confident, best_state(beliefs), -1)
    return loops.while_loop(lambda labels: (is_variable & (labels < 0)).any(), decide, labels)


def improve(model: Model, labels: PerNode) -> PerNode:
    """Change single variables while that raises the score (iterated conditional modes)."""
    colours = independent_sets(model)
    num_colours = colours.max(initial=0) + 1

    def update(carry: tuple[PerNode, Scalar, Scalar]) -> tuple[PerNode, Scalar, Scalar]:
        labels, turn, idle = carry
        options = model.conditionals(labels)
        now = jnp.take_along_axis(options, labels[:, None], 1, mode="clip")[:, 0]
        moves = (largest(options)[:, 0] > now) & (colours == turn % num_colours)
        return (
            jnp.where(moves, best_state(options), labels),
            turn + 1,
            jnp.where(moves.any(), 0, idle + 1),
        )

    def is_unfinished(carry: tuple[PerNode, Scalar, Scalar]) -> Scalar:
        return (carry[2] < num_colours) & (carry[1] < MAX_IMPROVING_PASSES * num_colours)

    return loops.while_loop(is_unfinished, update, (labels, jnp.int32(0), jnp.int32(0)))[0]
