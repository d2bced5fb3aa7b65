"""`Criterion`, the base class of training criteria, and the values that it takes and returns.

A criterion is the loss of one example. Most compare two inference problems on the example's graph:
the *free problem* ranges over all labellings, and the *clamped problem* over those that agree with
the labels. Under *blending*, messages get only a few sweeps between two steps of the weights.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from latentsp.core.axes import Axes, HostOrDevice, PerState, Scalar
from latentsp.graphs.graph import Graph
from latentsp.model.messages import Messages
from latentsp.model.potentials import Checked

# One example's labels: (N,) states with -1 for unknown, an (N, K) mask, a `Likelihood` (a score for
# each state), or `Shares` (bounds on the fraction of the variables in each state).
Labels = Any
MessagePair = tuple[Messages, Messages]  # the free problem's messages, then the clamped problem's
NO_MESSAGES = Messages({}), Messages({})
# A check of convergence raises the number of sweeps no higher than this, which bounds the time lost
# on messages that will never converge.
MAX_CHECK_SWEEPS = 2000


class Example(NamedTuple):
    """What a criterion needs to know of one example."""

    graph: Graph
    potentials: Checked  # the scores θ from the user's model: a dict of factor objects by name
    labels: Labels
    extras: tuple[Checked, ...]  # the result of `Criterion.extra_potentials`
    messages: MessagePair  # from which the sweeps start
    graph_id: Scalar | int = 0  # the graph's index among those that were padded to its shape


class ExampleLoss(NamedTuple):
    """What a criterion returns for one example."""

    value: Scalar  # differentiable in the example's potentials
    messages: MessagePair  # a warm start for the example's next evaluation
    status: Scalar  # a `Status` value


class Effort(NamedTuple):
    """How much message passing the optimizer asks of one evaluation of the objective."""

    factor: Scalar  # multiplies the number of sweeps of a blended step
    is_check: Scalar  # this evaluation checks convergence, so its messages should converge
    residual: Scalar  # sweeps may stop at this residual, even if the solver's tolerance is smaller
    # The run cools towards a temperature so low that neither problem can converge, so the clamped
    # problem gets only as many sweeps as the free one.
    is_cooled: Scalar

    def sweep_limit(self, sweeps: Scalar, check_factor: int) -> Scalar:
        """`sweeps`, or in a check of convergence up to `check_factor` times as many."""
        raised = jnp.minimum(sweeps, MAX_CHECK_SWEEPS // check_factor) * check_factor
        return jnp.where(self.is_check, jnp.maximum(raised, sweeps), sweeps)


class Criterion:
    """A loss for one example.

    A subclass is a pytree of checked options. It must supply `at_temperature` and `term`. The
    defaults of the other methods suit a criterion that has no task loss and keeps no messages.
    """

    def at_temperature(self, temperature: Scalar) -> Self:
        """The same criterion at another temperature, so that training can cool."""
        raise NotImplementedError

    def term(self, example: Example, is_complete: bool = False) -> ExampleLoss:
        """The example's term of the objective. `is_complete` promises one label a variable."""
        raise NotImplementedError

    @property
    def is_exact(self) -> bool:
        """Whether the free problem is solved exactly, and not by passing messages."""
        return False

    def extra_potentials(self, shapes: Mapping[str, Axes], labels: Labels) -> tuple[Checked, ...]:
        """Scores made from the labels, such as a task loss: none, or one set for each problem.

        They are made before the example is padded, so a user's function sees the labels as given.
        """
        return ()

    def without_extras(self) -> Self:
        """The criterion without the options that only `extra_potentials` reads.

        Those may hold a user's function, and each new function would make `term` compile again.
        """
        return self

    def initial_messages(
        self, graph: Graph, labels: Labels, is_complete: bool, dtype: DTypeLike
    ) -> MessagePair:
        """Zeros in the shapes of the messages that `term` returns for labels of this form."""
        return NO_MESSAGES

    def needs_labels(self) -> HostOrDevice:
        """Whether an example with no label has a constant loss, and so teaches nothing."""
        return np.True_

    def with_effort(self, effort: Effort) -> Self:
        """The same criterion, with the sweeps and the tolerance that the optimizer asks for."""
        return self

    def clamped_problem(self, example: Example) -> tuple[Scalar, PerState]:
        """The clamped problem's value, and its variables' (N, K) beliefs.

        Training needs these to meet bounds on the states' shares over a whole data set.
        """
        raise ValueError('a data set with shares needs criterion="program"')
