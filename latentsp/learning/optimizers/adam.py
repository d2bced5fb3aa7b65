"""The default optimizer for minibatches and dropout: Adam on preconditioned weights.

Plain Adam moves every weight by about its rate, whatever the scale of the weight's feature. After
preconditioning, every step changes the scores by about the same amount instead.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from latentsp.core.arrays import full, namespace, to_host
from latentsp.learning.evaluation.sources import Source
from latentsp.learning.optimizers.preconditioner import (
    RESOLUTION,
    Preconditioner,
    estimate_preconditioner,
    first_temperature,
    flat,
    identity_preconditioner,
    num_probes,
    unflat,
)
from latentsp.learning.optimizers.regulariser import PinnedMask, Regulariser

KIND = "latentsp's Adam"  # the name of this optimizer in a saved state
RATE = 0.01  # the learning rate at the first step
DECAY_STEPS = 200  # later the rate is RATE / sqrt(1 + step / DECAY_STEPS), which damps the noise
LINEAR_SPEEDUP = 4  # a weight on which the scores depend linearly can safely take longer steps
# With an L1 term the preconditioner's dense block is factorised at every step, so it is kept small.
MAX_ROWS_WITH_L1 = 32


class AdamState(NamedTuple):
    """Saved states hold these fields by name."""

    metric: Preconditioner  # a linear change of the weights that evens out the curvature
    moments: optax.ScaleByAdamState  # of the preconditioned gradient, as one vector


def init(params: optax.Params) -> AdamState:
    """Zero moments. The caller replaces the identity preconditioner by a measured one."""
    zeros = full(optax.tree.size(params), 0)
    moments = optax.ScaleByAdamState(full((), 0, np.int32), zeros, zeros)
    return AdamState(identity_preconditioner(params), moments)


def _nudged(weights: np.ndarray) -> np.ndarray:
    """The weights plus a small irregular pattern, which needs no random key."""
    pattern = np.cos(np.arange(weights.size)).reshape(weights.shape)
    return weights + (0.1 * pattern).astype(weights.dtype)


def adam_preconditioner(
    source: Source, regulariser: Regulariser, params: optax.Params, temperature: Array
) -> Preconditioner:
    """A preconditioner with a floor under the curvature of weights that act nonlinearly.

    A network's Jacobian at the start says little about its later ones, and may be zero. So a weight
    takes longer steps than under plain Adam only if it moves the scores alike at two points.
    """
    # A survey of the examples multiplies the scores' Jacobian by random vectors, the same ones at
    # each call. Its `samples` are the products, as (probes, weights).
    probes, params = num_probes(params), to_host(params)
    surveys = source.survey(params, probes), source.survey(jax.tree.map(_nudged, params), probes)
    (survey, nudged), regulariser, temperature = to_host((surveys, regulariser, temperature))
    xp = namespace(survey, regulariser, temperature)  # NumPy, unless given JAX arrays
    is_linear = abs(survey.samples - nudged.samples).max(0) < 1e-3 * abs(survey.samples).max(0)
    # The scales are divided by LINEAR_SPEEDUP below, which leaves a nonlinear weight's at least 1.
    floor = xp.where(is_linear, xp.minimum(regulariser.curvatures(params), 1), LINEAR_SPEEDUP**2)
    # Use the task loss's typical size where that is well above the temperature, and never 0.
    temperature = first_temperature(survey, temperature, may_cool=True)
    preconditioner = estimate_preconditioner(survey, floor, params, temperature)

    # The preconditioner is diagonal, but for a dense block on the weights at the indices `block`.
    rows = len(preconditioner.root) if regulariser.l1 is None else MAX_ROWS_WITH_L1
    root = preconditioner.root[:rows, :rows]  # the triangular factor of the dense block
    # Without a regulariser, a feature that is a mix of others has no curvature but rounding errors.
    # Its diagonal entry is then about RESOLUTION epsilons. It is set to 1, or steps would be huge.
    is_redundant = abs(xp.diag(root)) < 2 * RESOLUTION * np.finfo(root.dtype).eps
    root = xp.where(xp.diag(is_redundant), 1, root)
    return replace(
        preconditioner,
        scales=preconditioner.scales / LINEAR_SPEEDUP,
        block=preconditioner.block[:rows],
        root=root,
        inverse=xp.linalg.inv(root),
    )


def _update(
    gradient: optax.Updates, state: AdamState, params: optax.Params, *, is_pinned: PinnedMask = None
) -> tuple[optax.Updates, AdamState]:
    """One step of Adam. `is_pinned` marks the weights that an L1 term holds at zero."""
    preconditioner = state.metric
    drop_pinned = preconditioner.projection(is_pinned)  # keeps the pinned weights from moving
    slope = drop_pinned(preconditioner.transform_gradient(flat(gradient)))
    direction, moments = optax.scale_by_adam().update(slope, state.moments)
    rate = RATE / jnp.sqrt(1 + state.moments.count.astype(float) / DECAY_STEPS)
    step = -rate * preconditioner.untransform_move(drop_pinned(direction))
    return unflat(step, params), AdamState(preconditioner, moments)


ADAM = optax.GradientTransformationExtraArgs(init, _update)  # type: ignore[arg-type]
