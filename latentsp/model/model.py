"""`Model`, the one representation of a graph and its scores that every algorithm works on.

The *skeleton* is the graph without names. Its *nodes* receive messages: they are the variables and
then, in a region graph, the *inner regions*, sets of variables that lie inside a factor. Its
factors come in *families*, each of which is one array with a row for each factor. A row's *entries*
are the scores that the factor can take: its table, or two numbers for Potts. A family's `children`
are the (factors, positions) indices of each factor's nodes, and `is_real` is False for padding.

A *penalty* is a huge finite negative score, such as -1e9, which rounds away the scores that it is
added to. `model.shrinking` later replaces it by a moderate one, so what was rounded away is kept.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.core import loops
from latentsp.core.arrays import add_at, constant, namespace, set_at, take
from latentsp.core.axes import Entries, HostOrDevice, Incoming, PerFactor, PerNode, PerState, Scalar
from latentsp.core.lanes import any_in_batch
from latentsp.core.numerics import accurate_sum, epsilon, sum_in_three_parts, summed, two_sum
from latentsp.core.pytree import pytree
from latentsp.core.semirings import MaxPlus, finite, peak
from latentsp.factors.base import Factor
from latentsp.factors.table import Table
from latentsp.graphs.skeleton import Family, Skeleton
from latentsp.model.counting import Counting
from latentsp.model.evidence import as_mask, one_hot_scores

# A finite score counts as a penalty if it lies at least this far below the best of its node or
# factor. Adding a score that lies nearer to the best rounds no other score away.
LEAST_PENALTY = 256


@pytree
class Scores:
    """The scores θ of a model's nodes and factors. Beliefs are held in the same shape.

    A state that a node lacks, or that evidence rules out, scores -inf. A node that is padding has
    state 0 alone. A factor that is padding or was merged away holds harmless entries.
    """

    nodes: PerState
    entries: tuple[Entries, ...]  # for each family; a single row if its factors all agree
    constant: Scalar  # added to the score of every labelling


class Factors(NamedTuple):
    """One family of factors, with its kind and its scores."""

    family: Family  # which nodes each factor holds
    kind: Factor  # such as `Table` or `Potts`; it computes messages from the entries
    entries: Entries


def _centred(x: Array, lost: Array | None) -> tuple[Array, Array, list[Array]]:
    """Subtract from each row of scores its maximum, and keep track of rounding errors.

    `lost` is what rounding has taken from x so far. It has a first axis of two parts if it comes
    from adding up duplicate factors. The results are the centred rows, what rounding has taken
    from them in all, and a list of (rows, 1) offsets whose sum was subtracted.
    """
    top = peak(x)  # each row's maximum, or 0 if the whole row is -inf
    x, error = two_sum(x, -top)  # the rounded sum, and its exact rounding error
    if lost is None or lost.ndim == 2:
        return x, error if lost is None else lost + error, [top]

    def restored(x: Array, error: Array) -> tuple[Array, Array, list[Array]]:
        """With a huge offset gone, x can hold what was lost. Add it back, and centre again."""
        tops = []
        for part in lost:
            x, first = two_sum(x, error)
            x, second = two_sum(x, part)
            tops.append(peak(x))
            x, third = two_sum(x, -tops[-1])
            error = first + second + third
        return x, error, tops

    def kept(x: Array, error: Array) -> tuple[Array, Array, list[Array]]:
        """Leave x as it is, and count what was lost as part of its error."""
        return x, error + lost.sum(0), [namespace(x).zeros_like(top)] * len(lost)

    # Restoring is worth its cost only if more was lost than ordinary scores can lose.
    is_large = (abs(lost) > LEAST_PENALTY * epsilon(x)).any()
    if namespace(x, lost) is np:
        x, error, tops = (restored if is_large else kept)(x, error)
    else:  # one test for all the examples of a `vmap`, which would otherwise run both branches
        x, error, tops = loops.cond(any_in_batch(is_large), restored, kept, x, error)
    return x, error, [top, *tops]


@pytree
class Model:
    """All that defines one inference problem: a graph, scores θ, temperature ε and numbers c."""

    skeleton: Skeleton
    kinds: tuple[Factor, ...]  # each family's kind of factor, as a potential without its array
    scores: Scores
    temperature: Scalar
    counting: Counting  # the counting numbers c, which weight each node's and factor's entropy
    is_reweighted: Scalar  # whether the upper bound on ln Z may use the tree-reweighted entropy
    # The sum of the magnitudes that went into `scores.constant`. Bounds allow for its rounding.
    offset_size: Scalar
    remainder: HostOrDevice  # (2,) two numbers whose sum rounding took from `scores.constant`
    # What rounding took from each of `arrays`, or zeros that broadcast to that. Beside a penalty
    # such as -1e9 this can be a whole ordinary score, which is put back when the penalty is shrunk.
    # None if no penalty is left to shrink. Until the model is centred, what was lost in adding up
    # duplicate factors is in two parts on a first axis, the larger first.
    lost: tuple[Array, ...] | None

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The nodes' scores, and then each family's."""
        return self.nodes, *self.scores.entries

    @property
    def nodes(self) -> PerState:
        return self.scores.nodes

    @property
    def factors(self) -> list[Factors]:
        parts = zip(self.skeleton.families, self.kinds, self.scores.entries, strict=True)
        return [Factors(*part) for part in parts]

    def with_nodes(self, nodes: PerState) -> Self:
        return replace(self, scores=replace(self.scores, nodes=nodes))

    def with_every_row(self) -> Self:
        """The same model with no entries shared, so that their gradient has every factor's row."""
        rows = (jnp.broadcast_to(x, (len(f.children), x.shape[1])) for f, _, x in self.factors)
        return replace(self, scores=replace(self.scores, entries=tuple(rows)))

    @np.errstate(over="ignore", invalid="ignore")  # NumPy must be as silent as JAX is
    def centred(self) -> Self:
        """The same model with the best score of every node and factor moved into the constant.

        Large offsets then cost the algorithms no precision.
        """
        xp = namespace(self)
        # For each of `arrays`, the rows whose best score counts: all nodes, and the real factors.
        masks = [True, *(family.is_real for family in self.skeleton.families)]
        lost_before = self.lost or [None] * len(masks)
        rows, lost, tops = [], [], [self.scores.constant[None]]
        for x, earlier, is_real in zip(self.arrays, lost_before, masks, strict=True):
            x, error, peaks = _centred(x, earlier)
            rows.append(x)
            lost.append(error)
            tops += [xp.where(is_real, top[:, 0], 0) for top in peaks]
        offsets = xp.concatenate(tops)
        # Huge offsets may cancel, so they are summed in three parts, of which two are exact.
        coarse, fine, rest = sum_in_three_parts(xp.append(offsets, self.remainder))
        scores = Scores(rows[0], tuple(rows[1:]), (coarse + fine) + rest)
        # In NumPy it is known whether there is a penalty, so a model without one compiles less.
        may_shrink = xp is jnp or any((finite(x) <= -LEAST_PENALTY).any() for x in rows)
        return replace(
            self,
            scores=scores,
            offset_size=self.offset_size + abs(offsets[1:]).sum(),
            # What the new constant could not hold. The function `constant` stops its gradient.
            remainder=constant(xp.stack([(coarse - scores.constant) + fine, rest])),
            lost=tuple(lost) if self.lost and may_shrink else None,
        )

    def plus_slots(self, nodes: Array, values: list[Array]) -> Array:
        """Add each family's (factors, positions, ...) values to the nodes at those positions."""
        for family, of_family in zip(self.skeleton.families, values, strict=True):
            nodes = add_at(nodes, family.children, of_family)
        return nodes

    def degrees(self) -> PerNode:
        """The number of factors that hold each node, as floats."""
        return self.skeleton.degrees.astype(self.nodes.dtype)

    def node_states(self, labels: PerNode) -> PerNode:
        """Every node's state, given the variables': inner regions agree, and padding is at 0."""
        states = jnp.where(self.skeleton.is_variable, labels, 0)
        for family, kind, _ in self.factors:
            if family.form.regions:  # a factor's children are its variables, then inner regions
                assert isinstance(kind, Table)  # a region graph's factors are all written out
                of_variables = take(states, family.children[:, : family.form.arity])
                states = set_at(states, family.children, kind._node_states(of_variables))
        return states

    def terms(self, labels: PerNode) -> tuple[PerNode, list[PerFactor]]:
        """The score of a complete labelling in each node and in each factor."""
        states, factors = self.node_states(labels), []
        for family, kind, entries in self.factors:
            joint_states = take(states, family.children[:, : family.form.arity])
            # The remainder gives row 0 to all the factors if they share a single row.
            rows = jnp.arange(len(joint_states), dtype=jnp.int32) % len(entries)
            scores = jnp.asarray(entries)[rows, kind._entry_of(joint_states, entries.shape[1])]
            factors.append(jnp.where(family.is_real, scores, 0))
        # Select with a mask and not a gather. XLA can then fuse the gradient with the beliefs
        # from which a loss subtracts it.
        chosen = jnp.where(as_mask(states, self.nodes.shape[1]), self.nodes, 0)
        return summed(chosen)[:, 0], factors  # `summed` adds over the states, and keeps that axis

    def addends(self, labels: PerNode) -> Array:
        """A vector whose sum is the labelling's score. The model's constant comes first."""
        nodes, factors = self.terms(labels)
        return jnp.concatenate([self.scores.constant[None], nodes, *factors])

    def score(self, labels: PerNode) -> Scalar:
        return accurate_sum(self.addends(labels))

    def max_marginals(self, incoming: list[Incoming]) -> PerState:
        """Each node's scores plus its factors' max-sum messages, given what each factor is sent."""
        pairs = zip(self.factors, incoming, strict=True)
        mus = [kind._messages(MaxPlus(), entries, sent) for (_, kind, entries), sent in pairs]
        return self.plus_slots(self.nodes, mus)

    def conditionals(self, labels: PerNode) -> PerState:
        """For each variable and state, the scores that involve it, with the others at their labels.

        If the labels are a mask, each factor counts with its best score among the states allowed.
        """
        # Messages of 0 at the labels and -inf elsewhere make a factor's maximum its score there.
        families, sent = self.skeleton.families, one_hot_scores(labels, self.nodes)
        if any(family.form.regions for family in families):
            # An inner region divides its scores evenly among the factors that hold it.
            divided = self.nodes / jnp.maximum(self.degrees(), 1)[:, None]
            sent = jnp.where(self.skeleton.is_variable[:, None], sent, divided)

        def incoming(family: Family) -> Incoming:
            """A factor with fewer variables than its family has state 0 at the other positions."""
            positions, states = np.indices((family.children.shape[1], sent.shape[1]))
            is_other_state = (positions < family.form.arity) & (states > 0)
            is_forbidden = (family.children < 0)[..., None] & is_other_state[None]  # -1: no node
            return jnp.where(is_forbidden, -jnp.inf, take(sent, family.children))

        return self.max_marginals(list(map(incoming, families)))
