"""`train`, and what its options mean."""

from collections.abc import Callable, Iterator

import optax
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from latentsp.algorithms.solver import Solver
from latentsp.core.status import report
from latentsp.data.batches import Dataset
from latentsp.data.chunks import Chunked
from latentsp.data.mapping import ModelFunction
from latentsp.learning.criteria.task_loss import TaskLossArgument
from latentsp.learning.evaluation.examples import Params
from latentsp.learning.fit import Fit
from latentsp.learning.options import Strengths, SweepsArgument
from latentsp.learning.running import Checks, run_in_stages
from latentsp.learning.state import TrainState
from latentsp.learning.trainer import Trainer
from latentsp.model.counting import CountingArgument


def train(
    model: ModelFunction,
    params: Params,
    data: Dataset | Chunked | Iterator[Dataset],
    *,
    temperature: ArrayLike = 1.0,
    counting: CountingArgument = None,
    task_loss: TaskLossArgument = None,
    regularization: Strengths = 1.0,
    norm: float = 2,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    key: Array | None = None,
    solver: Solver | None = None,
    sweeps_per_step: SweepsArgument = "auto",
    max_steps: int | None = None,
    state: TrainState | None = None,
    mesh: Mesh | None = None,
    clamped_counting: CountingArgument = None,
    clamped_loss: TaskLossArgument = None,
    hidden_temperature: ArrayLike | None = None,
    criterion: str = "program",
    keep_messages: bool = True,
    tolerance: ArrayLike = 1e-5,
    validation: Dataset | None = None,
    patience: int = 5,
    callback: Callable[[Fit], bool | None] | None = None,
    check_every: int = 10,
    progress: bool = False,
    l1: Strengths = 0.0,
) -> Fit:
    """Minimise (C / p) ‖w‖_p^p + l1 ‖w‖_1 plus the weighted sum of the examples' `loss`.

    This is Program 1 of Schwing et al. (2012). Each step passes messages in every example's *free
    problem*, over all labellings, and its *clamped problem*, over those that its labels allow. Then
    it moves the weights. Messages are kept from step to step, so a step needs only a few sweeps,
    which is called *blending*. Ctrl-C returns the last finished step, with status INTERRUPTED.

    Edges can satisfy tags or proportions without reading the input. So if some example has nothing
    else, the unaries are trained first, and give its variables pseudo-labels on which the whole
    model is then trained. The `Fit` describes that last stage. This needs the default optimizer and
    clamped problem, and a data set in the memory of one process, outside `jit`.

    The status is OK if the run converged, or if `validation` ended it. A *noisy* run is one with
    minibatches, a stream or dropout. It has converged if its mean objective over whole epochs has
    stopped falling, and its mean gradient is small.

    Args:
        model: `model(params, x)` gives one example's potentials. If it has a parameter called
            `key`, it gets a new random key for each example and step, and None in prediction.
            It may return `(potentials, state)`, with new values of its running statistics.
        params: any pytree of floating-point arrays. Flax Linen's collections other than "params",
            NNX variables other than `Param`, and an Equinox `State` are carried, and never trained.
        data: from `dataset` or `chunked`; or an iterator of data sets, each one step's minibatch.
        temperature: 1 trains a CRF, and 0 with a task loss a structured SVM.
        counting: the weights of the entropies in message passing: "trw", "uniform", "bethe" or
            arrays. By default small graphs are solved exactly, and the others get "trw".
        task_loss: the cost of each mistake, such as "hamming"; see `loss` for its other forms.
        clamped_counting, clamped_loss: the same two for the problem that is clamped to the labels.
        hidden_temperature: a higher temperature for the variables that have no label.
        regularization: C; a number, or a tree of them that is a prefix of `params`.
        norm: p ≥ 1. With 1, weights become exactly zero.
        l1: the strength of a further L1 regulariser, in the same forms as `regularization`.
        optimizer: any optax optimizer. The default is an L-BFGS that adapts to the features'
            scales, cools to a low temperature, and stops by itself. With minibatches or random keys
            it is Adam with a decaying rate, which adapts to the features' scales too.
        batch_size: examples for each step, by default all.
        key: seeds the minibatches and the model's keys.
        solver: its tolerance says when messages have converged, and its sweeps limit a problem that
            is solved in each step. By default 100 sweeps and 1e-3; with `criterion="marginals"`,
            10 unrolled sweeps.
        sweeps_per_step: the sweeps of both problems in a step, where messages are kept; the default
            L-BFGS takes more after a step fails. "auto" is 3 under that optimizer. Under others,
            "auto" solves the clamped problems and sweeps the free ones up to 20 times. 1 solves the
            clamped problems and sweeps the free ones once, which with `counting="uniform"`
            guarantees that the objective never rises (Schwing et al., 2012). None solves both in
            every step.
        max_steps: the most steps to take in this call; only the default L-BFGS stops sooner by
            itself. By default 500 on the whole data set. A noisy run instead goes on until its
            objective stops falling, or its stream ends.
        state: an earlier fit's, to resume from.
        mesh: spreads the examples over its axis "data".
        criterion: "program" for `loss`; "marginals" for `marginal_loss`; or "pseudolikelihood",
            −Σ ln p(label | the other labels), which needs no inference but every label.
        keep_messages: False starts every evaluation from zero messages, which saves their memory.
        tolerance: the default optimizer stops when ten steps lower the objective by less than this
            fraction, if the gradient is small and the messages have converged.
        validation: a held-out data set, whose loss is measured at each check.
        patience: stop after this many checks without a new best held-out loss, not counting those
            in the first epoch or while training is still cooling.
        callback: called with the `Fit` so far at each check; it may return True to stop.
        check_every: steps between checks.
        progress: show a progress bar; needs the extra "progress".

    Returns:
        A `Fit`. A status other than OK issues a `StatusWarning`. NOT_CONVERGED issues none if you
        chose when to stop: by the callback, the end of a stream, your own optimizer, or the
        `max_steps` of a noisy run.

    Raises:
        ValueError: as for `loss`; if an option is out of range, nothing is labelled, `state` is
            another optimizer's, or a validation example has no finite loss; and for streams,
            validation, callbacks or progress under `jit`.
        TypeError: if `params` holds anything but floats, or `data` is none of the above.

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> data = lsp.dataset(lsp.chain(3, 2), {"unary": np.eye(3)[None]}, [[0, -1, 1]])
    >>> params = {"unary": np.zeros((3, 2)), "edges": np.zeros((2, 2))}
    >>> fit = lsp.train(lsp.linear, params, data)
    >>> lsp.Status(int(fit.status)).name, lsp.predict(lsp.linear, fit.params, data)[0][::2].tolist()
    ('OK', [0, 1])
    """
    trainer = Trainer(
        model,
        temperature=temperature,
        counting=counting,
        task_loss=task_loss,
        regularization=regularization,
        norm=norm,
        optimizer=optimizer,
        batch_size=batch_size,
        solver=solver,
        sweeps_per_step=sweeps_per_step,
        mesh=mesh,
        clamped_counting=clamped_counting,
        clamped_loss=clamped_loss,
        hidden_temperature=hidden_temperature,
        criterion=criterion,
        keep_messages=keep_messages,
        tolerance=tolerance,
        l1=l1,
    )
    checks = Checks(validation, patience, callback, check_every, progress)
    fit, is_expected = run_in_stages(trainer, params, data, state, key, max_steps, checks)
    if not is_expected:  # there is no warning for a stop that the caller asked for
        report(fit.status, "train")
    return fit
