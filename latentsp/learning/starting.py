"""Choose the optimizer and its step rule, and start them afresh or from a saved state.

The optimizer proposes updates of the weights. The step rule accepts or rejects them, and ends the
run. A run is *noisy* if its objective differs from step to step, as with minibatches or dropout.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from latentsp.core.arrays import full, resize, to_host
from latentsp.core.axes import HostOrDevice
from latentsp.learning.evaluation.sources import Source
from latentsp.learning.optimizers import adam, lbfgs, optax_states
from latentsp.learning.optimizers.descent import Descent, DescentHistory
from latentsp.learning.optimizers.preconditioner import (
    Preconditioner,
    estimate_preconditioner,
    first_temperature,
    num_probes,
)
from latentsp.learning.optimizers.regulariser import Regulariser
from latentsp.learning.optimizers.step_rules import EveryStep, RuleHistory
from latentsp.learning.optimizers.stepper import Stepper
from latentsp.learning.optimizers.stopping import WINDOW
from latentsp.learning.optimizers.trend import ByWindows, Trend
from latentsp.learning.state import (
    Arrays,
    TrainState,
    check_kind,
    migration,
    named,
    tree_from_arrays,
    tree_from_same_shapes,
)

DefaultState = Any  # an `LbfgsState` or an `AdamState`, whose field `metric` is a `Preconditioner`
# The optimizer with its step rule, the optimizer's state, and what the rule recalls of past steps.
StepperAndStates = tuple[Stepper, optax.OptState, RuleHistory]


def preconditioner_for(
    source: Source,
    regulariser: Regulariser,
    params: optax.Params,
    temperature: Array,
    may_cool: HostOrDevice,
) -> Preconditioner:
    """A linear change of the weights that evens out the curvature at the starting temperature."""
    survey = source.survey(params, num_probes(params))  # random products with the scores' Jacobian
    first = first_temperature(survey, temperature, may_cool)  # above `temperature` if the run cools
    return estimate_preconditioner(survey, to_host(regulariser).curvatures(params), params, first)


def stored(
    optimizer: optax.GradientTransformation, optimizer_state: optax.OptState
) -> tuple[str, Arrays]:
    """An optimizer's name, and its state's arrays by their paths, as a `TrainState` holds them."""
    if optimizer is lbfgs.LBFGS:
        return lbfgs.KIND, named(optimizer_state)
    if optimizer is adam.ADAM:
        return adam.KIND, named(optimizer_state)
    links, _ = optax_states.flatten_chain(optimizer_state)  # the parts of an `optax.chain`
    return optax_states.kind_of(optimizer_state), named(links)


@dataclass(frozen=True)
class Start:
    """What an optimizer and its step rule are made from. `begin` makes them."""

    params: optax.Params
    source: Source  # of the examples
    regulariser: Regulariser
    temperature: Array
    tolerance: Array
    may_cool: HostOrDevice  # the run may start above `temperature`, and lower it in stages
    is_noisy: bool  # the objective differs from step to step
    window: int  # the steps over which a noisy run's objective is averaged
    least_steps: int  # a noisy run takes so many steps even if its objective has stopped falling

    def begin(
        self, optimizer: optax.GradientTransformation | None, state: TrainState | None
    ) -> StepperAndStates:
        """Use the user's optimizer if there is one, and otherwise the default Adam or L-BFGS."""
        if optimizer is not None:
            return self._users_optimizer(optimizer, state)
        if state is not None:  # an earlier release may have saved it in another layout
            state = migration(state).for_default(
                state, self.params, self._preconditioner, self.temperature
            )
        if self.is_noisy or (state is not None and state.kind == adam.KIND):
            return self._adam(state)
        return self._lbfgs(state)

    def _preconditioner(self) -> Preconditioner:
        return preconditioner_for(
            self.source, self.regulariser, self.params, self.temperature, self.may_cool
        )

    def _restored(
        self, state: TrainState, kind: str, optimizer: optax.GradientTransformation
    ) -> DefaultState:
        """The saved state of a default optimizer.

        Its arrays keep their saved shapes, so a run resumes even after a release has changed a
        constant such as the length of L-BFGS's history.
        """
        check_kind(state, kind)
        template = jax.eval_shape(functools.partial(optimizer.init, self.params))
        restored = tree_from_arrays(template, state.optimizer)  # None if their paths differ
        if restored is None or restored.metric.scales.shape != (optax.tree.size(self.params),):
            raise ValueError("the state comes from parameters of other shapes")
        return restored

    def _lbfgs(self, state: TrainState | None) -> StepperAndStates:
        """The default without noise. Its rule, `Descent`, takes only steps that lower the value."""
        if state is None:
            optimizer_state = lbfgs.init(self.params)._replace(metric=self._preconditioner())
            history = DescentHistory.fresh(optimizer_state.metric.temperature)
        else:
            optimizer_state = self._restored(state, lbfgs.KIND, lbfgs.LBFGS)
            history = tree_from_arrays(DescentHistory.fresh(full((), 1)), state.stopping)
            # The rule keeps the objective's last WINDOW + 1 values; a saved state may have others.
            history = history._replace(recent=resize(history.recent, [WINDOW + 1], np.inf))
        rule = Descent(self.temperature, self.tolerance, optimizer_state.metric.temperature)
        return Stepper(self.regulariser, rule, lbfgs.LBFGS), optimizer_state, history

    def _adam(self, state: TrainState | None) -> StepperAndStates:
        """The default for a noisy run: Adam on preconditioned weights."""
        if state is not None:
            return self._noisy(adam.ADAM, self._restored(state, adam.KIND, adam.ADAM), state)
        preconditioner = adam.adam_preconditioner(
            self.source, self.regulariser, self.params, self.temperature
        )
        return self._noisy(adam.ADAM, adam.init(self.params)._replace(metric=preconditioner), None)

    def _users_optimizer(
        self, optimizer: optax.GradientTransformation, state: TrainState | None
    ) -> StepperAndStates:
        if state is None:
            optimizer_state = optax_states.init(optimizer, self.params)
        else:
            optimizer_state = state.optimizer_state(optimizer, self.params)
        if self.is_noisy:
            return self._noisy(optimizer, optimizer_state, state)
        # This rule takes every step with a finite objective, and so needs no history.
        stepper = Stepper(self.regulariser, EveryStep(self.temperature), optimizer)
        return stepper, optimizer_state, ()

    def _noisy(
        self,
        optimizer: optax.GradientTransformation,
        optimizer_state: optax.OptState,
        state: TrainState | None,
    ) -> StepperAndStates:
        """Pair the optimizer with the step rule that follows the objective's means over windows."""
        rule = ByWindows(
            self.temperature,
            self.tolerance,
            window=full((), self.window, np.int32),
            least_steps=full((), self.least_steps, np.int32),
            sets_rate=optimizer is adam.ADAM,  # a user's optimizer keeps its own rate
        )
        fresh = Trend.fresh(self.params)  # the rule's record of those means
        # A state from a run that was not noisy holds no trend, and gives None here.
        saved = tree_from_same_shapes(fresh, state.stopping) if state else None
        return Stepper(self.regulariser, rule, optimizer), optimizer_state, saved or fresh
