"""Losses for one example, to differentiate in anyone's training loop.

The default loss compares two inference problems on the example's graph: the *free problem* ranges
over all labellings, and the *clamped problem* over those that agree with the labels.
"""

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from latentsp.algorithms.settings import check_settings
from latentsp.algorithms.solver import DEFAULT_SOLVER, Solver
from latentsp.core.arrays import is_concrete
from latentsp.core.axes import HostOrDevice
from latentsp.core.compiling import quick_jit
from latentsp.core.meshes import in_any_mesh
from latentsp.core.printing import brief_repr
from latentsp.core.pytree import pytree
from latentsp.core.status import nan_on_bad_input, report
from latentsp.graphs.graph import Graph
from latentsp.learning.criteria.base import Criterion, Example, ExampleLoss, Labels, MessagePair
from latentsp.learning.criteria.marginal import TRUNCATED, Marginal
from latentsp.learning.criteria.program1 import check_program
from latentsp.learning.criteria.task_loss import TaskLossArgument
from latentsp.model.counting import CountingArgument
from latentsp.model.evidence import as_mask, check_evidence, is_plain
from latentsp.model.messages import Messages, check_messages
from latentsp.model.potentials import Potentials, check_potentials, dtype_of, raise_on_bad_scores
from latentsp.queries.dispatch import nan_unless_converged


@pytree
class LossInfo:
    """The second result of `loss_with_messages`.

    Attributes:
        messages: opaque; pass them back in the next call for this example.
        status: a `Status` value.
        is_exact: whether inference with and without the labels was exact, not message passing.

    >>> import latentsp as lsp
    >>> _, info = lsp.loss_with_messages(lsp.chain(3, 2), {}, [0, -1, 1])
    >>> info
    LossInfo(status=OK, is_exact=True)
    """

    messages: tuple[Messages, Messages]
    status: Array
    is_exact: HostOrDevice = np.False_

    __repr__ = brief_repr


@in_any_mesh  # also works under explicit mesh axes, or inside `shard_map`
def loss(
    graph: Graph,
    potentials: Potentials,
    labels: Labels,
    *,
    temperature: ArrayLike = 1.0,
    counting: CountingArgument = None,
    task_loss: TaskLossArgument = None,
    solver: Solver | None = None,
    clamped_counting: CountingArgument = None,
    clamped_loss: TaskLossArgument = None,
    hidden_temperature: ArrayLike | None = None,
) -> Array:
    """One example's loss, to differentiate: by default the negative log-likelihood of its labels.

    In general it is the example's term of Program 1 of Schwing et al. (2012), the free problem less
    the clamped one: A(θ + ℓ; ε, c) − A(θ + ℓᶜ, clamped to the labels; ε, ĉ). A is `infer`'s
    `log_partition`, for the potentials θ, the temperature ε and the counting numbers c.

    Args:
        graph, potentials, temperature, counting: as for `infer`.
        solver: when to stop passing messages; the loss is then whatever those sweeps give. By
            default they must converge within the sweeps of `Solver()`.
        labels: (N,) states with -1 for unknown, an (N, K) mask of the allowed states, `Shares`
            (bounds on the fraction of the variables in each state), or a `Likelihood`.
        task_loss: ℓ. None; "hamming", 1 for each variable in a state that its label rules out;
            a (K, K) matrix of costs, indexed by label and then state; or a function from the
            labels to potentials.
        clamped_counting: ĉ, the clamped problem's counting numbers; by default `counting`.
        clamped_loss: ℓᶜ, a loss added to the clamped problem, in the same forms as `task_loss`.
        hidden_temperature: a temperature, no lower than `temperature`, for the variables with no
            label. With `temperature=0`, a value of 1 gives the marginal structured SVM.

    Returns:
        A scalar; +inf if the potentials forbid the labels. Outside `jit`, that or not converging
        issues a `StatusWarning`. Under `jit` or `vmap`, where nothing can warn, the loss and its
        gradient are NaN if message passing with the default solver does not converge.

    Raises:
        ValueError: as for `infer`, and if `labels` is None. For bad values that are traced, the
            loss and its gradient are NaN instead, and `loss_with_messages` gives the status.

    >>> import latentsp as lsp
    >>> round(float(lsp.loss(lsp.chain(3, 2), {}, [0, -1, 1])), 4)  # ln 8 − ln 2
    1.3863
    """
    options = clamped_counting, clamped_loss, hidden_temperature
    chosen = DEFAULT_SOLVER if solver is None else solver
    criterion = check_program(graph, temperature, counting, task_loss, chosen, *options)
    value, _, status = _example_loss(
        graph, potentials, labels, criterion, messages=None, where="loss"
    )
    # A caller who gives a solver accepts its result, converged or not.
    must_converge = solver is None and not (criterion.free.is_exact and criterion.clamped.is_exact)
    return nan_unless_converged(status, value) if must_converge else value


@in_any_mesh  # also works under explicit mesh axes, or inside `shard_map`
def loss_with_messages(
    graph: Graph,
    potentials: Potentials,
    labels: Labels,
    messages: tuple[Messages, Messages] | None = None,
    *,
    temperature: ArrayLike = 1.0,
    counting: CountingArgument = None,
    task_loss: TaskLossArgument = None,
    solver: Solver = DEFAULT_SOLVER,
    clamped_counting: CountingArgument = None,
    clamped_loss: TaskLossArgument = None,
    hidden_temperature: ArrayLike | None = None,
) -> tuple[Array, LossInfo]:
    """`loss`, starting from the messages of an earlier call. Use it with `has_aux=True`.

    With a few sweeps for each call, the messages converge while your training loop runs.

    Args:
        graph, potentials, labels, temperature, counting, task_loss, clamped_counting,
            clamped_loss, hidden_temperature: as for `loss`.
        solver: as for `infer`.
        messages: those of this example's last `LossInfo`; None starts afresh.

    Returns:
        The loss, and a `LossInfo`.

    Raises:
        ValueError: as for `loss`, and for messages that do not fit the graph.
        TypeError: if `messages` does not come from this function.

    >>> import latentsp as lsp
    >>> graph, labels = lsp.chain(3, 2), [0, -1, 1]
    >>> _, info = lsp.loss_with_messages(graph, {}, labels)
    >>> value, info = lsp.loss_with_messages(graph, {}, labels, info.messages)
    >>> round(float(value), 4)
    1.3863
    """
    options = clamped_counting, clamped_loss, hidden_temperature
    criterion = check_program(graph, temperature, counting, task_loss, solver, *options)
    result = _example_loss(graph, potentials, labels, criterion, messages, "loss_with_messages")
    is_exact = criterion.free.is_exact and criterion.clamped.is_exact and hidden_temperature is None
    return result.value, LossInfo(result.messages, result.status, np.bool_(is_exact))


@in_any_mesh  # also works under explicit mesh axes, or inside `shard_map`
def marginal_loss(
    graph: Graph,
    potentials: Potentials,
    labels: Labels,
    *,
    temperature: ArrayLike = 1.0,
    counting: CountingArgument = None,
    solver: Solver = TRUNCATED,
) -> Array:
    """−Σ log b_i(label_i) over the labelled variables, differentiated through inference.

    This trains for the approximate marginals that prediction will use (Domke, 2013).

    Args:
        graph, potentials, temperature, counting: as for `infer`.
        labels: (N,) states with -1 for unknown; an (N, K) mask, whose states' beliefs add; or a
            `Likelihood`, which weights them.
        solver: by default 10 unrolled sweeps. Predict with the same one.

    Returns:
        A scalar.

    Raises:
        ValueError: as for `loss`.
        TypeError: for `Shares`.

    >>> import latentsp as lsp
    >>> round(float(lsp.marginal_loss(lsp.chain(3, 2), {}, [0, -1, 1])), 4)  # 2 ln 2
    1.3863
    """
    criterion = Marginal(check_settings(graph, temperature, counting, solver))
    return _example_loss(
        graph, potentials, labels, criterion, messages=None, where="marginal_loss"
    ).value


def _example_loss(
    graph: Graph,
    potentials: Potentials,
    labels: Labels,
    criterion: Criterion,
    messages: MessagePair | None,
    where: str,
) -> ExampleLoss:
    """Check the arguments, evaluate the criterion, and report its status under the name `where`."""
    if labels is None:
        raise ValueError(f"{where} needs labels; use -1 for each unknown one")
    potentials = check_potentials(graph, potentials)
    labels = check_evidence(graph, labels, "labels")
    if messages is not None and not (isinstance(messages, tuple) and len(messages) == 2):
        raise TypeError("messages must come from an earlier call of loss_with_messages")
    if is_concrete(graph, potentials):
        raise_on_bad_scores(graph, potentials)
    # Zeros in place of missing messages let a cold start share a warm start's compiled program.
    zeros = criterion.initial_messages(graph, labels, False, dtype_of(potentials))
    free, clamped = (check_messages(graph, half) for half in messages or zeros)
    extras = criterion.extra_potentials(graph.shapes, labels)  # the task losses, as scores
    if is_concrete(graph, labels) and is_plain(labels):
        labels = as_mask(labels, graph.max_states)  # so that states and masks share a program too
    example = Example(graph, potentials, labels, extras, (free, clamped))
    # `without_extras` drops any task-loss function, since each new one would compile again.
    result = _term(criterion.without_extras(), example)
    report(result.status, where)  # raises for bad input and warns of other failures, unless traced
    return result


@quick_jit()  # `jax.jit`, with compiler options that shorten compilation
def _term(criterion: Criterion, example: Example) -> ExampleLoss:
    """The compiled part. Bad input that was traced could not raise, so it makes the loss NaN."""
    result = criterion.term(example)
    return result._replace(value=nan_on_bad_input(result.status, result.value))
