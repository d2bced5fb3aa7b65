"""The training loss of a model with its edges left out.

Some labels only say which states occur in an example, or bound the fraction of its variables in
each state (`Shares`). Edges could meet those without reading the input, so training starts with
this loss. It is the log-partition function of the *free problem*, over all labellings, less that of
the *clamped problem*, over those that agree with the labels.

Bounds are enforced in the clamped problem by Lagrange multipliers. Those for one example's `Shares`
are found here, and are kept between steps in the place of messages. Those for bounds on the whole
data set are found by the caller, and arrive as extra unary scores.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np
from jax import lax
from jax.typing import DTypeLike

from latentsp.algorithms.settings import Settings, check_settings
from latentsp.algorithms.solver import Solver
from latentsp.core.arrays import full
from latentsp.core.axes import Axes, PerState, Scalar
from latentsp.core.pytree import pytree
from latentsp.core.status import worst
from latentsp.data.batches import Bucket
from latentsp.graphs.builders import factor_graph
from latentsp.graphs.graph import UNARY, Graph
from latentsp.learning.criteria.base import Criterion, Example, ExampleLoss, Labels, MessagePair
from latentsp.learning.criteria.program1 import (
    clamped_value_and_d,
    initial_multipliers,
    loss_with_gradient_b_minus_d,
    solve_for_d,
    sweep_for_b,
)
from latentsp.model.build import merge_potentials
from latentsp.model.messages import Messages, with_multipliers
from latentsp.model.potentials import Checked, add_potentials

# With no edges there are no messages. This only limits the search for the multipliers.
SOLVER = Solver(max_sweeps=100, tolerance=1e-3)


@pytree
class Unaries(Criterion):
    """The loss of independent variables, with the free problem at temperature 1.

    The clamped problem may be at a lower temperature, which sharpens its beliefs. That is the same
    as giving it smaller counting numbers, ĉ < c in the notation of Schwing et al. (2012).
    """

    edgeless: Graph  # as many variables as the examples' padded graphs have, and no factor
    free: Settings  # the temperature and the solver of each problem
    clamped: Settings

    @classmethod
    def of(cls, clamped_temperature: float, bucket: Bucket) -> Self:
        """The criterion for a bucket, which holds examples whose graphs are padded to one shape."""
        size, states = bucket.graph(0).shapes[UNARY]
        edgeless = factor_graph(np.full(size, states))
        free = check_settings(edgeless, temperature=1.0, counting=None, solver=SOLVER)
        return cls(edgeless, free, replace(free, temperature=full((), clamped_temperature)))

    def at_temperature(self, temperature: Scalar) -> Self:
        """Both temperatures are fixed when the criterion is built."""
        return self

    def initial_messages(
        self, graph: Graph, labels: Labels, is_complete: bool, dtype: DTypeLike
    ) -> MessagePair:
        """Where each problem starts: no messages, and for the clamped one multipliers of zero."""
        empty = Messages({})
        return empty, with_multipliers(empty, initial_multipliers(self.edgeless, labels, dtype))

    def extra_potentials(self, shapes: Mapping[str, Axes], labels: Labels) -> tuple[Checked, ...]:
        """Extra scores for the free and the clamped problem. There are none, until the caller adds
        the data set's multipliers to the clamped problem's.
        """
        return {}, {}

    def _without_edges(self, example: Example) -> Example:
        """The example with only its unaries, into which any factors on one variable are merged."""
        merged = merge_potentials(example.graph, example.potentials, evidence=None).potentials
        # `is_ragged` says that some variables may have fewer states than others.
        graph = replace(self.edgeless, num_states=example.graph.num_states, is_ragged=True)
        return example._replace(graph=graph, potentials={UNARY: merged[UNARY]})

    def clamped_problem(self, example: Example) -> tuple[Scalar, PerState]:
        """The clamped value and beliefs, by which the caller labels variables or counts states."""
        return clamped_value_and_d(self.clamped, self._without_edges(example))

    def term(self, example: Example, is_complete: bool = False) -> ExampleLoss:
        """One example's loss, which training sums, and the multipliers for its next warm start."""
        graph, unaries, labels, (_, clamped_extra), (_, start), _ = self._without_edges(example)
        clamped_unaries = add_potentials(graph.shapes, unaries, clamped_extra)
        # `pose` gives the algorithm for a problem, and its input.
        posed_free = self.free.pose(graph, unaries, None)
        posed_clamped = self.clamped.pose(graph, clamped_unaries, labels, start)
        # b and d are the two problems' beliefs, which are the gradients of their values.
        free, clamped = sweep_for_b(*posed_free), solve_for_d(*posed_clamped)
        value = loss_with_gradient_b_minus_d(free, clamped)
        kept = with_multipliers(Messages({}), lax.stop_gradient(clamped.multipliers))
        status = self.free.status(example.graph, example.potentials, labels)
        return ExampleLoss(value, (Messages({}), kept), worst(status, free.status, clamped.status))
