"""From beliefs on a loopy graph to a good labelling: round them, and then improve the result.

The graph's index arrays are in `model.skeleton`. Its factors are stored in *families*, whose
`children` are their (factors, positions) nodes, and a *slot* is one position of one factor. Some
nodes are not variables, but padding or the inner regions of a region graph. A label of -1 marks a
variable that is not decided yet, and a child of -1 is padding.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from latentsp.core import loops
from latentsp.core.arrays import take
from latentsp.core.axes import Incoming, PerNode, PerState, Scalar
from latentsp.core.numerics import largest
from latentsp.model.evidence import one_hot_scores
from latentsp.model.model import Model

# A variable with a higher belief is fixed without regard to its neighbours. A lower threshold
# leaves fewer to decide in turn, and risks more conflicts.
CONFIDENT = 0.9
MAX_IMPROVING_PASSES = 100  # over all the variables, which bounds the time that `improve` takes
UNCOLOURED = -2  # a variable that still needs a colour, since -1 marks what is no variable
HASH_MULTIPLIER = 0x9E3779B1  # about 2³² over the golden ratio, which scatters consecutive numbers


def best_state(scores: PerState) -> PerNode:
    return lax.argmax(scores, 1, jnp.int32)


def _is_at_flagged_slot(model: Model, flags: list[Array] | list[bool]) -> PerNode:
    """Whether each node is at a flagged slot. Each family's flags broadcast to its slots."""
    counts = jnp.zeros(model.skeleton.num_nodes, jnp.int32)
    return model.plus_slots(counts, [jnp.asarray(x, jnp.int32) for x in flags]) > 0  # per node


def _comes_first(model: Model, undecided: PerNode, rank: PerNode) -> PerNode:
    """The undecided variables that have no undecided neighbour of a lower rank."""
    last = 2**31 - 1  # the largest int32, for decided variables and padding
    rank = jnp.where(undecided, rank.astype(jnp.int32), last)
    slot_ranks = [take(rank, family.children, last) for family in model.skeleton.families]
    must_wait = [ranks > ranks.min(1, keepdims=True) for ranks in slot_ranks]
    return undecided & ~_is_at_flagged_slot(model, must_wait)


def independent_sets(model: Model) -> PerNode:
    """Colour the variables so that no two of one colour share a factor. Other nodes get -1.

    The graph's own colours ignore high-arity factors, which have too many variables to keep apart
    in a sweep of message passing. So their variables get new colours here.
    """
    skeleton = model.skeleton
    colours = jnp.where(skeleton.is_variable, skeleton.colours, -1)
    is_high_arity = [family.form.is_high_arity for family in skeleton.families]
    if not any(is_high_arity):
        return colours
    needs_colour = _is_at_flagged_slot(model, is_high_arity)
    # In the nodes' order, each factor of a chain would wait for the one before. In a scrambled
    # order, the variables of factors that are far apart come first together, and share a colour.
    indices = jnp.arange(len(colours), dtype=jnp.uint32)
    scrambled = indices * np.uint32(HASH_MULTIPLIER) % np.uint32(2**31)

    def add_a_colour(colours: PerNode) -> PerNode:
        chosen = _comes_first(model, colours == UNCOLOURED, scrambled)
        return jnp.where(chosen, colours.max(initial=-1) + 1, colours)

    start = jnp.where(needs_colour, UNCOLOURED, colours)
    return loops.while_loop(lambda colours: (colours == UNCOLOURED).any(), add_a_colour, start)


def round_beliefs(
    model: Model, beliefs: PerState, messages: tuple[Incoming, ...], ordinary_limit: Scalar
) -> PerNode:
    """Fix the confident variables at once, and the rest in turn, each given those before it.

    They go in the breadth-first order `skeleton.rank`, except that a *forced* variable goes first:
    one whose states but one would all break a constraint, or score more than `ordinary_limit` below
    the best. `messages` are each family's λ, from the variables to the factors.
    """
    is_variable = model.skeleton.is_variable

    def decide_some(labels: PerNode) -> PerNode:
        # A decided variable sends its factors 0 at its label and -inf elsewhere. The others send λ.
        clamps, incoming = one_hot_scores(labels, model.nodes), []
        for family, lam in zip(model.skeleton.families, messages, strict=True):
            is_undecided = take(labels, family.children, -1)[..., None] < 0
            incoming.append(jnp.where(is_undecided, lam, take(clamps, family.children)))
        totals, undecided = model.max_marginals(incoming), is_variable & (labels < 0)
        num_viable = ((totals > -jnp.inf) & (totals >= largest(totals) - ordinary_limit)).sum(1)
        forced = undecided & (num_viable == 1)
        ready = jnp.where(forced.any(), forced, _comes_first(model, undecided, model.skeleton.rank))
        # A variable whose neighbours leave it no state goes by its unary scores alone.
        scores = jnp.where(num_viable[:, None] > 0, totals, model.nodes)
        return jnp.where(ready, best_state(scores), labels)

    is_confident = is_variable & (largest(beliefs)[:, 0] > CONFIDENT)
    labels = jnp.where(is_confident, best_state(beliefs), -1)
    return loops.while_loop(lambda labels: (is_variable & (labels < 0)).any(), decide_some, labels)


def improve(model: Model, labels: PerNode) -> PerNode:
    """Change single variables while that raises the score (iterated conditional modes).

    Each turn updates the variables of one colour, which share no factor. The loop ends once every
    colour in a row has had an idle turn, in which no variable moved.
    """
    colours = independent_sets(model)
    num_colours = colours.max(initial=0) + 1

    def take_turn(carry: tuple[PerNode, Scalar, Scalar]) -> tuple[PerNode, Scalar, Scalar]:
        labels, turn, idle_turns = carry
        scores = model.conditionals(labels)  # of each state, with the other variables as they are
        current = jnp.take_along_axis(scores, labels[:, None], 1, mode="clip")[:, 0]
        moves = (largest(scores)[:, 0] > current) & (colours == turn % num_colours)
        labels = jnp.where(moves, best_state(scores), labels)
        return labels, turn + 1, jnp.where(moves.any(), 0, idle_turns + 1)

    def is_unfinished(carry: tuple[PerNode, Scalar, Scalar]) -> Scalar:
        _, turn, idle_turns = carry
        return (idle_turns < num_colours) & (turn < MAX_IMPROVING_PASSES * num_colours)

    return loops.while_loop(is_unfinished, take_turn, (labels, jnp.int32(0), jnp.int32(0)))[0]
