"""The one representation that every algorithm works on."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from latentsp.core.arrays import add_at, namespace, set_at, take
from latentsp.core.axes import Entries, Incoming, PerFactor, PerNode, PerState, Scalar
from latentsp.core.numerics import accurate_sum, summed
from latentsp.core.pytree import pytree
from latentsp.core.semirings import MaxPlus, peak
from latentsp.factors.base import Factor
from latentsp.graphs.skeleton import Family, Skeleton
from latentsp.model.counting import Counting
from latentsp.model.evidence import as_mask, one_hot_scores


@pytree
class Scores:
    """θ, or beliefs in its shape.

    A state that a node lacks, or that evidence rules out, is -inf. A node that is padding has state
    0 alone. A factor that is not real holds harmless entries.
    """

    nodes: PerState
    entries: tuple[Entries, ...]  # for each family
    constant: Scalar


class Factors(NamedTuple):
    """One family, with its kind and its scores."""

    family: Family
    kind: Factor
    entries: Entries


@pytree
class Model:
    skeleton: Skeleton
    kinds: tuple[Factor, ...]  # for each family, a potential emptied of its array
    scores: Scores
    temperature: Scalar
    counting: Counting
    is_reweighted: Scalar  # whether the bound may use the tree-reweighted entropy
    offset_size: Scalar  # the sum of the magnitudes that went into `scores.constant`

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

    def centred(self) -> Self:
        """The same model with every region's best score at 0, so that offsets cost no precision."""
        xp = namespace(self)
        masks = [True, *(family.is_real for family in self.skeleton.families)]
        tops, rows = [self.scores.constant[None]], []
        for own, is_real in zip((self.nodes, *self.scores.entries), masks, strict=True):
            top = peak(own)
            rows.append(own - top)
            tops.append(xp.where(is_real, top[:, 0], 0))
        offsets = xp.concatenate(tops)
        scores = Scores(rows[0], tuple(rows[1:]), accurate_sum(offsets))
        return replace(self, scores=scores, offset_size=self.offset_size + abs(offsets[1:]).sum())

    def plus_slots(self, nodes: Array, values: list[Array]) -> Array:
        """Add each family's (factors, positions, ...) values to the nodes at those positions."""
        for family, own in zip(self.skeleton.families, values, strict=True):
            nodes = add_at(nodes, family.children, own)
        return nodes

    def degrees(self) -> PerNode:
        """The number of factors that hold each node, as floats."""
        return self.skeleton.degrees.astype(self.nodes.dtype)

    def node_states(self, labels: PerNode) -> PerNode:
        """Complete the variables' labels: inner regions agree with them, and padding is at 0."""
        states = jnp.where(self.skeleton.is_variable, labels, 0)
        for family, kind, _ in self.factors:
            if family.form.regions:
                own = take(states, family.children[:, : family.form.arity])
                states = set_at(states, family.children, kind._node_states(own))
        return states

    def terms(self, labels: PerNode) -> tuple[PerNode, list[PerFactor]]:
        """The score of a complete labelling in each node and in each factor."""
        states, factors = self.node_states(labels), []
        for family, kind, entries in self.factors:
            own = take(states, family.children[:, : family.form.arity])
            rows = jnp.arange(len(own), dtype=jnp.int32) % len(entries)
            scores = jnp.asarray(entries)[rows, kind._entry_of(own, entries.shape[1])]
            factors.append(jnp.where(family.is_real, scores, 0))
        # A mask, not a gather: its gradient then fuses with the beliefs that it is subtracted from.
        chosen = jnp.where(as_mask(states, self.nodes.shape[1]), self.nodes, 0)
        return summed(chosen)[:, 0], factors

    def score(self, labels: PerNode) -> Scalar:
        nodes, factors = self.terms(labels)
        return accurate_sum(jnp.concatenate([self.scores.constant[None], nodes, *factors]))

    def max_marginals(self, incoming: list[Incoming]) -> PerState:
        """Each node's scores plus what its factors send at temperature 0, given these messages."""
        pairs = zip(self.factors, incoming, strict=True)
        mus = [kind._messages(MaxPlus(), entries, own) for (_, kind, entries), own in pairs]
        return self.plus_slots(self.nodes, mus)

    def conditionals(self, labels: PerNode) -> PerState:
        """The scores that involve each variable, with all the others at their labels."""
        families, sent = self.skeleton.families, one_hot_scores(labels, self.nodes)
        if any(family.form.regions for family in families):  # they share their scores out evenly
            shares = self.nodes / jnp.maximum(self.degrees(), 1)[:, None]
            sent = jnp.where(self.skeleton.is_variable[:, None], sent, shares)
        return self.max_marginals([take(sent, family.children) for family in families])
