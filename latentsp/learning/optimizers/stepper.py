"""The step in the weights, for any optax optimizer: step 3 of Program 2 in Schwing et al. (2012).

The `Stepper` never evaluates the objective itself, since that passes messages and may need the host
to fetch data. It has an ask-and-tell interface instead: `ask` gives the weights to evaluate next,
and `tell` takes the result.
"""

import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from latentsp.core.arrays import full
from latentsp.core.pytree import pytree, select, static
from latentsp.core.status import Status, flag
from latentsp.data.statistics import Statistics
from latentsp.learning.evaluation.objective import Evaluation, Request
from latentsp.learning.optimizers import optax_states
from latentsp.learning.optimizers.optax_states import ValueFunction
from latentsp.learning.optimizers.regulariser import Regulariser
from latentsp.learning.optimizers.step_rules import (
    EvaluationSummary,
    Iterate,
    RuleHistory,
    RuleState,
    StepDecision,
    StepRule,
)


class StepperState(NamedTuple):
    """The first six fields describe the last accepted evaluation, and are replaced together."""

    params: optax.Params  # the current weights
    value: Array  # the objective there, with the regulariser
    gradient: optax.Updates  # of the objective without its L1 term
    is_settled: Array  # the messages at `params` have converged
    # A network's running statistics, such as BatchNorm's, before and after that evaluation. The
    # earlier ones are given to the user, so that a resumed run can repeat the evaluation exactly.
    statistics: Statistics
    next_statistics: Statistics
    updates: optax.Updates  # the optimizer's latest proposal, which a line search may shorten
    memory: optax.OptState  # the optimizer's state
    rule_state: RuleState  # the step rule's state

    @property
    def variables(self) -> optax.Params:
        """The parameters as the user gave them: the weights with any running statistics."""
        return self.statistics.join(self.params)


def dot(first: optax.Params, second: optax.Params) -> Array:
    """The inner product of two trees, in the default precision even if their leaves have less."""
    return optax.tree.vdot(*optax.tree.cast((first, second), jnp.result_type(float)))


def _error_status(value: Array, gradient: optax.Updates, status: Array) -> Array:
    """The status that makes an evaluation unusable, or OK. Unconverged messages are usable."""
    gradient_norm = optax.tree.norm(gradient, 1).astype(value.dtype)
    not_finite = flag(~jnp.isfinite(value + gradient_norm), Status.NOT_FINITE)
    # Statuses are ordered by severity. From INFEASIBLE up they name a cause, which is kept.
    return jnp.where(status >= Status.INFEASIBLE.value, status, not_finite)


@pytree
class Stepper:
    """An optimizer that proposes updates, and a step rule that scales and accepts them.

    In the methods, `data_term` gives the objective without the regulariser, as a function of the
    weights. Only optimizers that evaluate it themselves, such as optax's line searches, call it.
    """

    regulariser: Regulariser
    rule: StepRule  # its `plan` chooses the next evaluation, and its `decide` judges the result
    optimizer: optax.GradientTransformation = static()

    def begin(
        self,
        params: optax.Params,
        statistics: Statistics,
        optimizer_state: optax.OptState,
        history: RuleHistory,
    ) -> StepperState:
        """The state before any evaluation. Its update is zero, so `params` are evaluated first."""
        zeros = jax.tree.map(lambda w: full(w.shape, 0, w.dtype), params)
        return StepperState(
            params,
            value=full((), 0),
            gradient=zeros,
            is_settled=full((), False, bool),
            statistics=statistics,
            next_statistics=statistics,
            updates=zeros,
            memory=optimizer_state,
            rule_state=self.rule.init(history),
        )

    def propose(
        self, state: StepperState, data_term: ValueFunction
    ) -> tuple[optax.Updates, optax.OptState]:
        """The optimizer's update at the current weights, and its new state."""
        regulariser, params = self.regulariser, state.params
        # The subgradient of least norm, and a mask of the weights that an L1 term holds at zero.
        steepest, is_pinned = regulariser.subgradient(params, state.gradient)
        extras = {"value": state.value, "grad": steepest}
        if lbfgs_arguments := self.rule.plan(state.rule_state).optimizer_arguments:
            # The default L-BFGS learns the curvature from the gradient without the L1 term.
            extras |= lbfgs_arguments | {"grad": state.gradient}
        if "is_pinned" in inspect.signature(self.optimizer.update).parameters:
            extras["is_pinned"] = is_pinned

        def objective(params: optax.Params) -> Array:
            return data_term(params) + regulariser.value(params)

        new = optax_states.update(self.optimizer, steepest, state.memory, params, objective, extras)
        # A compiled loop needs the types to stay the same, and an optimizer may promote them.
        return jax.tree.map(
            lambda x, old: jnp.asarray(x).astype(old.dtype), new, (params, state.memory)
        )

    def ask(self, state: StepperState, data_term: ValueFunction) -> tuple[StepperState, Request]:
        """The new state, and the weights, temperature and sweeps of the next evaluation."""
        plan, params = self.rule.plan(state.rule_state), state.params
        updates, optimizer_state = lax.cond(
            plan.needs_update,
            lambda: self.propose(state, data_term),
            lambda: (state.updates, state.memory),
        )
        moved = jax.tree.map(lambda w, u: w + jnp.asarray(plan.rate, w.dtype) * u, params, updates)
        moved = self.regulariser.project(params, state.gradient, moved)  # L1 stops weights at zero
        moved = select(plan.rate > 0, moved, params)  # rate 0 stays put even if the update is NaN
        request = Request(moved, plan.temperature, plan.effort, state.next_statistics)
        return state._replace(updates=updates, memory=optimizer_state), request

    def tell(
        self, state: StepperState, request: Request, evaluation: Evaluation, is_last_step: Array
    ) -> tuple[StepperState, Array, StepDecision]:
        """Add the regulariser to the evaluation, and move to its weights if the step rule accepts.

        Returns the new state, the objective at the requested weights, and the rule's decision.
        """
        regulariser, params = self.regulariser, request.params
        value = evaluation.value + regulariser.value(params)
        gradient = regulariser.add_smooth_gradient(params, evaluation.gradient)
        is_settled = evaluation.status == Status.OK.value  # every example's messages have converged
        old_gradient = regulariser.steepest(state.params, state.gradient)  # with any L1 term
        result = EvaluationSummary(
            value=value,
            error=_error_status(value, gradient, evaluation.status),
            is_settled=is_settled,
            was_settled=state.is_settled,
            predicted_change=dot(old_gradient, optax.tree.sub(params, state.params)),
            subgradient=regulariser.subgradient(params, gradient),
            is_last_step=is_last_step,
            origin=Iterate(state.params, state.value, old_gradient),
        )
        rule_state, decision = self.rule.decide(state.rule_state, result, state.memory)

        # If the evaluation is accepted, it replaces the first six fields of the state. `moved`
        # applies the mean of the examples' changes to the running statistics.
        statistics = state.next_statistics
        new = params, value, gradient, is_settled, statistics, statistics.moved(evaluation.changes)
        current = lax.cond(decision.is_accepted, lambda: new, lambda: state[: len(new)])
        state = StepperState._make((*current, state.updates, state.memory, rule_state))
        return state, value, decision
