"""The formulas of message passing: `mu`, `new_lambda` and `node_beliefs`, in that order.

They are Lemma 1 and Lemma 2 in the supplement of Schwing, Hazan, Pollefeys and Urtasun (2012). A
third party's notes on Chen, Schwing, Yuille and Urtasun (2015) give the same update for region
graphs, as their Statement 9. The gradient of the training loss is in `difference.py`.

Here r is a node (the supplement's i), p is a factor that holds it (α), θ is a score (φ), c is a
counting number and ε is the temperature. A *slot* is one position of one factor, and holds the
messages between p and r. Each function handles one *schedule step*, a set of nodes that are updated
together. A `Plan` holds the model's arrays with a row for each step, which `at_step` picks. A
*port* is a set of slots whose μ is the same computation. The last axis of every array holds the
*lanes*: examples that share the graph. `finite(x)` is x with 0 in place of -inf.
"""

import enum
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from latentsp.algorithms.message_passing.plan import Plan, PortPlan, as_weights, log_of_weights
from latentsp.core import loops
from latentsp.core.arrays import IN_BOUNDS, at_step, per_row
from latentsp.core.axes import OfMembers, OfSlots, PerLane, Scalar, Stored
from latentsp.core.numerics import MAX_UNROLLED, join_long_sum, largest, split_for_long_sum
from latentsp.core.pytree import select
from latentsp.core.semirings import (
    LogDomain,
    MaxPlus,
    Probabilities,
    finite,
    peak,
    softmax_and_log,
)
from latentsp.factors.base import resize_states

# With several lanes and at most this many states × lanes, a sweep on a CPU is quicker if exp and
# log run over a flat array. With one lane that holds only up to `MAX_UNROLLED` states.
MAX_SHORT_ROW = 20


class Arithmetic(enum.IntEnum):
    """The ways to compute the logsumexp in μ."""

    LOGS = 0  # as written, which is right at any temperature
    MAXIMA = 1  # as a maximum, at temperature 0
    PROBABILITIES = 2  # on the plan's exponentiated tables, which is quick but can underflow


class SweepOptions(NamedTuple):
    """How the updates of a sweep are computed."""

    temperature: PerLane
    # The traced value of an `Arithmetic` chooses at run time. The default is known when tracing, so
    # it needs no branch, and only it can be differentiated.
    arithmetic: Scalar | Arithmetic = Arithmetic.LOGS
    step_size: PerLane | None = None  # the fraction of each update that is taken; None for all
    is_blended: bool = False  # a sweep within a training step: it has few lanes, and no MAXIMA


def mu(
    port: PortPlan, step: Scalar, lam: Stored, options: SweepOptions, ordinary_limit: PerLane
) -> OfSlots:
    """The messages from factors to nodes (Lemma 1, Eq. 26), for one port's slots in one step.

        μ_{p→r} = ε c_p logsumexp over p∖r of ((θ_p + Σ_{r' ≠ r} λ_{r'→p}) / (ε c_p))

    Each λ is first shifted to peak at 0, which stops the messages from growing; `_ordinary_peak`
    explains `ordinary_limit`. `port.inputs` arranges the λ as this kind of factor needs them, and
    `port.contract` does the sum over p∖r in the given semiring.
    """
    others = lam.at[at_step(port.sources, step)].get(**IN_BOUNDS)  # λ_{r'→p} for each r' ≠ r

    def with_logs() -> OfSlots:
        temperature = options.temperature[None] * at_step(port.counting, step)  # ε c_p
        inputs = port.inputs(step, normalised(others, ordinary_limit))
        return port.contract(LogDomain(temperature), step, port.entries, inputs)

    # These two give the same μ faster, where they apply.
    with_maxima = functools.partial(_mu_with_maxima, port, step, others, ordinary_limit)
    with_probabilities = functools.partial(_mu_with_probabilities, port, step, others, options)
    return _in_chosen_arithmetic(port, options, with_logs, with_maxima, with_probabilities)


def new_lambda(plan: Plan, step: Scalar, mus: OfSlots, totals: OfSlots) -> OfSlots:
    """The messages from nodes to factors (Lemma 1, Eq. 25), for the slots of one step.

        λ_{r→p} = c_p / (c_r + Σ_p' c_p') · (θ_r + Σ_p' μ_{p'→r}) − μ_{p→r}

    `totals` holds θ_r + Σ μ for each slot's node. A state whose total is -inf stays forbidden.
    """
    ratio = at_step(plan.counting_ratio, step)  # c_p / (c_r + Σ c_p)
    return jnp.where(totals > -jnp.inf, ratio[:, None] * finite(totals) - mus, -jnp.inf)


def node_beliefs(
    plan: Plan, step: Scalar, mus: OfSlots, lam: OfSlots, temperature: PerLane
) -> tuple[OfMembers, OfMembers]:
    """The beliefs b (Lemma 2) and their logarithms, for the nodes of one step.

        b_r ∝ exp((θ_r − Σ_p λ_{r→p}) / (ε c_r))                if every c_r is positive
        b_r ∝ exp((θ_r + Σ_p μ_{p→r}) / (ε (c_r + Σ_p c_p)))    otherwise

    The two agree at a fixed point. The first is the lemma's, and is the gradient of the convex dual
    for any messages. The second does not divide by c_r, which may be 0 or negative.
    """
    minus_lam = jnp.where(jnp.minimum(lam, mus) > -jnp.inf, -finite(lam), -jnp.inf)
    c_node, c_total = at_step((plan.node_counting, plan.total_counting), step)
    messages, counting = select(plan.is_convex, (minus_lam, c_node), (mus, c_total))
    return softmax_and_log(scores_plus(plan, step, messages), temperature[None] * counting)


def mus_of_step(plan: Plan, options: SweepOptions, step: Scalar, lam: Stored) -> OfSlots:
    """μ for every slot of one step: the ports' results, padded to one number of states."""
    by_port = (
        resize_states(mu(port, step, lam, options, plan.ordinary_limit), lam.shape[1], 1)
        for port in plan.ports
    )
    return jnp.concatenate([lam[:0], *by_port])  # the empty array serves a graph with no factor


def scores_plus(plan: Plan, step: Scalar, messages: OfSlots) -> OfMembers:
    """θ_r plus the messages in r's slots, for each node r of a step, up to a constant for each."""
    scores, node_of_slot = at_step((plan.scores, plan.schedule.owners), step)
    scores = jnp.broadcast_to(scores, (*scores.shape[:2], messages.shape[-1]))
    # At a node of very high degree, add the high and low bits apart, so rounding does not build up.
    if plan.has_long_sums:
        parts = (
            split_for_long_sum(scores)
            .at[node_of_slot]
            .add(split_for_long_sum(messages), **IN_BOUNDS)
        )
        return join_long_sum(parts)[0]
    return scores.at[node_of_slot].add(messages, **IN_BOUNDS)


def _ordinary_peak(lam: Array, ordinary_limit: PerLane) -> Array:
    """The largest entry of each (..., states, lanes) message, leaving out any huge ones.

    A state that a penalty (a score such as -1e9) rules out can have a huge message, which cancels
    the penalty. Shifting by that entry would round all the others away. An entry is huge if its
    magnitude exceeds the message's smallest by more than `ordinary_limit`. The test is relative
    because all the entries at a node of high degree share a constant that grows with the degree.
    """
    axis = lam.ndim - 2
    limit = ordinary_limit[(None,) * (lam.ndim - 1)] - largest(-abs(lam), axis)
    return peak(jnp.where(abs(lam) <= limit, lam, -jnp.inf), axis)


def normalised(lam: Array, ordinary_limit: PerLane) -> Array:
    """Shift each message so that its ordinary entries peak at 0, which changes no belief."""
    return lam - _ordinary_peak(lam, ordinary_limit)


def shifted_as_in_mu(plan: Plan, options: SweepOptions, lam: OfSlots) -> OfSlots:
    """A step's λ, shifted exactly as `mu` shifts its inputs.

    The dual's value adds terms in μ to terms in λ, and the shifts cancel only if they are the same.
    """
    if options.arithmetic is Arithmetic.LOGS:
        return normalised(lam, plan.ordinary_limit)
    uses_probabilities = options.arithmetic == Arithmetic.PROBABILITIES.value
    # Slots that can use probabilities (`can_underflow`) are then shifted by their plain maximum.
    by_plain_peak = uses_probabilities & plan.can_underflow[:, None, None]
    return lam - jnp.where(by_plain_peak, peak(lam), _ordinary_peak(lam, plan.ordinary_limit))


def _mu_with_maxima(
    port: PortPlan, step: Scalar, others: Array, ordinary_limit: PerLane
) -> OfSlots:
    """μ at temperature 0, given the (slots, other positions, states, lanes) messages `others`."""
    if others.shape[1] > 1 or not port.kernel.is_bilinear:  # bilinear: μ is a matrix product
        inputs = port.inputs(step, normalised(others, ordinary_limit))
        return port.contract(MaxPlus(), step, port.entries, inputs)
    # A pair has one input, and shifting the result is quicker than shifting that.
    shift = _ordinary_peak(others[:, 0], ordinary_limit)
    return port.contract(MaxPlus(), step, port.entries, port.inputs(step, others)) - shift


def _has_short_rows(x: Array) -> bool:
    """Whether each slot has so few states and lanes that XLA unrolls the loop over them."""
    return math.prod(x.shape[1:]) <= (MAX_UNROLLED if x.shape[-1] == 1 else MAX_SHORT_ROW)


def _mu_with_probabilities(
    port: PortPlan, step: Scalar, others: Array, options: SweepOptions
) -> OfSlots:
    """μ as ε c_p log Σ exp(θ_p / (ε c_p)) · exp(Σ λ / (ε c_p)). The plan holds the first exp."""

    def elementwise(function: Callable[[Array], Array], x: Array) -> Array:
        # On short rows, exp and log vectorise only as kernels of their own, over a flat array. A
        # branch on a test that is always true keeps XLA from fusing them with their neighbours.
        # Training has few lanes as a rule, and gains from this on longer rows too.
        if options.is_blended or _has_short_rows(x):
            return loops.unfused_elementwise(step >= 0, function, x)
        return function(x)

    inverse_temperature, temperature = at_step((port.inverse_temperature, port.temperature), step)
    # `as_weights` is an exp that is scaled up against underflow, and `log_of_weights` undoes that.
    inputs = port.inputs(step, others - peak(others, 2))
    input_weights = elementwise(as_weights, inputs * per_row(inverse_temperature, inputs))
    assert port.weights is not None
    mass = port.contract(Probabilities(), step, port.weights, input_weights)
    return temperature[:, None] * elementwise(log_of_weights, mass)


def _in_chosen_arithmetic(
    port: PortPlan,
    options: SweepOptions,
    with_logs: Callable[[], OfSlots],
    with_maxima: Callable[[], OfSlots],
    with_probabilities: Callable[[], OfSlots],
) -> OfSlots:
    """Run the form of μ that `options.arithmetic` names, and compile only the forms that can run.

    A port without exponentiated tables uses logarithms in place of probabilities.
    """
    arithmetic, has_weights = options.arithmetic, port.weights is not None
    if arithmetic is Arithmetic.LOGS or (options.is_blended and not has_weights):
        return with_logs()
    if options.is_blended:
        return loops.cond(arithmetic == Arithmetic.LOGS.value, with_logs, with_probabilities)
    if not has_weights:
        return loops.cond(arithmetic == Arithmetic.MAXIMA.value, with_maxima, with_logs)
    return loops.switch(arithmetic, [with_logs, with_maxima, with_probabilities])
