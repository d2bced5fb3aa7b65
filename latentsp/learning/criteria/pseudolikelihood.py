"""The pseudo-likelihood (Besag, 1975): each label's probability given all the others.

It needs no inference, so its cost does not depend on the graph's treewidth. It is consistent: with
enough examples from a model of the same form, its optimum is that model.
"""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.algorithms.settings import Settings
from latentsp.core.arrays import add_at, is_concrete, rows_at
from latentsp.core.axes import PerState, Scalar
from latentsp.core.pytree import pytree
from latentsp.core.status import Status, flag, worst
from latentsp.data.batches import Bucket
from latentsp.graphs.graph import UNARY, Graph
from latentsp.learning.criteria.base import NO_MESSAGES, Criterion, Example, ExampleLoss
from latentsp.model.evidence import allowed_states, is_plain, with_evidence
from latentsp.model.potentials import Checked, by_row, dtype_of


def conditional_scores(graph: Graph, potentials: Checked, labels: Array) -> PerState:
    """(N, K) the sum of the scores that involve each variable, with the others at their labels.

    `potentials` maps a name to a factor object, such as a table or Potts weights. The graph's
    *group* of that name lists the variables of those factors, as its (factors, arity) `scopes`.
    """
    scores = jnp.zeros(graph.shapes[UNARY], dtype_of(potentials))
    for name, potential in potentials.items():
        if name == UNARY:
            scores += potential._parameters  # the object's one array, here (N, K)
        elif (group := graph.groups[name]).size and group.arity:
            # (factors, entries) the scores that each factor can take, such as a flattened table.
            # There is only one row if all the factors share it.
            entries = jnp.asarray(potential._entries(by_row(graph.shapes[name], potential)))
            # (arity, K) the states to try at each position. A position with fewer than K states
            # repeats its last one, and the repeats are masked at the end.
            states = np.minimum.outer(np.array(group.shape) - 1, np.arange(graph.max_states))
            varies = np.eye(group.arity, dtype=bool)[None, :, None]
            given = rows_at(labels, group.scopes)[:, None, None]
            # (factors, the position that varies, its state, arity) the joint states to look up.
            joint = jnp.where(varies, states[None, :, :, None].astype(np.int32), given)
            rows = np.arange(group.size, dtype=np.int32)[:, None, None] % len(entries)
            # `_entry_of` gives the column of `entries` that holds each joint state's score.
            factor_scores = entries[rows, potential._entry_of(joint, entries.shape[1])]
            variables = jnp.where(group.real[:, None], group.scopes, -1)  # -1 skips padding
            scores = add_at(scores, variables, factor_scores)
    return with_evidence(graph, scores, evidence=None)  # -inf for the states that a variable lacks


@pytree
class Pseudolikelihood(Criterion):
    """−ε Σ_i ln p(y_i | the other labels), where p ∝ exp(θ / ε)."""

    settings: Settings  # holds the temperature ε, and can check the inputs

    @classmethod
    def of(cls, settings: Settings, bucket: Bucket) -> Self:
        """The criterion for a bucket of examples, if its labels and the temperature suit it."""
        labels = [batch.labels for batch in bucket.batches]
        # Traced labels cannot be inspected here, so `term` gives a status if they are incomplete.
        may_be_complete = bucket.is_complete or not is_concrete(labels)
        # Plain labels are states or masks. A complete bucket has one label for every variable.
        if not (all(map(is_plain, labels)) and may_be_complete):
            raise ValueError(
                'criterion="pseudolikelihood" needs a single label for every variable, since it '
                'conditions on them; with hidden or weak labels, use criterion="program"'
            )
        if is_concrete(settings.temperature) and settings.temperature == 0:
            raise ValueError('criterion="pseudolikelihood" needs a temperature above 0')
        return cls(settings)

    def at_temperature(self, temperature: Scalar) -> Self:
        """The same criterion at the temperature that training asks for."""
        return replace(self, settings=replace(self.settings, temperature=temperature))

    def term(self, example: Example, is_complete: bool = False) -> ExampleLoss:
        """One example's loss, which training sums. It keeps no messages for the next step."""
        graph, potentials, labels, *_ = example
        is_label = allowed_states(graph, labels)  # (N, K), one-hot if the labels are complete
        scores = conditional_scores(graph, potentials, is_label.argmax(1).astype(jnp.int32))
        temperature = self.settings.temperature.astype(scores.dtype)
        log_conditionals = jax.nn.log_softmax(scores / temperature)
        value = -temperature * jnp.where(is_label, log_conditionals, 0).sum()
        status = worst(
            self.settings.status(graph, potentials, labels),  # bad scores, labels or settings
            flag((is_label.sum(1) != 1).any(), Status.BAD_LABELS),
            flag((is_label & (scores == -jnp.inf)).any(), Status.INFEASIBLE),
        )
        return ExampleLoss(value, NO_MESSAGES, status)
