"""Labels and evidence, which are the same thing: what is known of an example's variables.

For N variables with at most K states, a *plain* label is (N,) states with -1 for unknown, an (N, K)
mask of the allowed states, or None. Every other kind is a subclass of `Label`. Inference that is
conditioned on a label is the *clamped problem*. `pad_graphs` brings graphs to one shape by adding
variables with no states, which are *padding*. `graph.shapes[UNARY]` is (N, K), padding included.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from latentsp.core.arrays import as_array, is_concrete, namespace, resize, to_host
from latentsp.core.axes import Axes, HostOrDevice, PerNode, PerState
from latentsp.core.containers import by_position
from latentsp.graphs.graph import UNARY, Graph

GivenLabel = Any  # as a user gives it: a `Label`, None, or states or a mask in any container
CheckedLabel = Any  # from `check_evidence`: a `Label`, None, (N,) int32 states or an (N, K) mask


class Label:
    """A kind of label or evidence. To add a kind, subclass this and decorate it with `@pytree`.

    Inference understands three things about a label: which states it allows (`_states`), what it
    adds to their scores (`_scores`), and bounds on the fraction of the variables in each state
    (`_bounds`). Every entry point first replaces a label by the result of its `_checked`.

    So the short way to add a kind is to write only `_checked`, and translate the label there into
    a kind that exists: states, a mask, a `Likelihood` or `Shares`. The new kind then works in
    inference, losses and data sets. This one gives a highest state for each variable:

    >>> import numpy as np
    >>> import latentsp as lsp
    >>> from latentsp.core.pytree import pytree
    >>> from latentsp.model.evidence import Label, check_evidence
    >>> @pytree
    ... class AtMost(Label):
    ...     highest: np.ndarray  # (N,)
    ...
    ...     def _checked(self, graph, what):
    ...         mask = np.arange(graph.max_states, dtype=np.int32)[None] <= self.highest[:, None]
    ...         return check_evidence(graph, mask, what)
    >>> label = AtMost(np.array([0, 1]))
    >>> lsp.infer(lsp.chain(2, 3), {}, label).marginals["unary"].round(2).tolist()
    [[1.0, 0.0, 0.0], [0.5, 0.5, 0.0]]

    A kind whose `_checked` returns its own class must also write `_padded`, `_states` and
    `_is_bad`, as `Likelihood` does. A data set stacks its examples' labels, so `_states`,
    `_likeliest`, `_scores` and `_bounds` must keep any leading axis of examples.

    Fields may hold NumPy arrays, JAX arrays or tracers. `core.arrays.namespace(self)` gives the
    module to compute with, and `core.arrays.is_concrete(self)` says whether values can be read.
    The methods' underscores only keep them out of the interface that users see.
    """

    def _checked(self, graph: Graph, what: str) -> CheckedLabel:
        """Check one example's label against its graph, and return it in the form to compute with.

        Check shapes always, and values if they are concrete. Raise a `ValueError` whose message
        begins with `what`, such as "labels of example 3". Fill in optional fields, so that all
        checked labels of a kind have one structure. To translate into another kind, return
        `check_evidence(graph, translated, what)`.
        """
        raise NotImplementedError

    def _at_padded_size(self, graph: Graph) -> GivenLabel:
        """Extend the unchecked label to a graph that the user has padded with `pad_graphs`.

        Data sets call this before `_checked`, so that a label may have the size that its graph
        had before. Apply the function `at_padded_size` to each field with a row per variable.
        By default the label must have the padded size already.
        """
        return self

    def _padded(self, shapes: Mapping[str, Axes]) -> CheckedLabel:
        """The label extended to `shapes["unary"]`, a larger (N, K), so that it can be stacked.

        It must say nothing of the added variables. The added states are ruled out by the graph.
        """
        raise NotImplementedError

    def _states(self) -> HostOrDevice:
        """The allowed states: (N,) integers with -1 for any state, or an (N, K) boolean mask."""
        raise NotImplementedError

    def _likeliest(self) -> HostOrDevice:
        """The states that a task loss counts as right, in either form that `_states` may take."""
        return self._states()

    def _scores(self) -> HostOrDevice | None:
        """(N, K) finite scores to add to the unaries of the clamped problem, or None."""
        return None

    def _bounds(self) -> Any:
        """The checked `Shares` that bound the fraction of the variables in each state, or None.

        Functions that cannot take bounds also call this before `_checked`, and refuse any result
        but None. So a kind that translates into `Shares` should return something here too.
        """
        return None

    def _is_bad(self, graph: Graph) -> HostOrDevice:
        """A boolean scalar: whether `_checked` would have raised, had the values not been traced.

        Under `jit` this sets the status BAD_LABELS in place of the error.
        """
        raise NotImplementedError


def _out_of_range(num_states: HostOrDevice, labels: HostOrDevice) -> HostOrDevice:
    """Which labels are neither a state nor -1. A variable with no states is padding, and passes."""
    return ((labels < -1) | (labels >= num_states)) & (num_states > 0)


def clipped_to(labels: HostOrDevice, dtype: DTypeLike = np.int32) -> HostOrDevice:
    """Cast NumPy integers to a signed type, and return anything else unchanged.

    A value that does not fit is clipped, since wrapping round could make it a valid state.
    """
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu":
        return labels
    if not np.can_cast(labels.dtype, dtype):
        source, target = np.iinfo(labels.dtype), np.iinfo(dtype)
        labels = labels.clip(max(source.min, target.min), min(source.max, target.max))
    return labels.astype(dtype)


def as_labels(given: GivenLabel, fill: float = -1) -> HostOrDevice:
    """An array from any container. Missing values of a Series, and masked values, become `fill`."""
    if hasattr(given, "isna") and given.ndim == 1 and given.dtype.kind in "iu":
        given = np.ma.array(given.fillna(0).to_numpy(), mask=given.isna().to_numpy())
    if np.ma.is_masked(given):
        given = clipped_to(given, np.int64).filled(fill)
    return to_host(as_array(by_position(given)))  # in NumPy unless traced; ignores a pandas index


def at_padded_size(graph: Graph, given: GivenLabel, fill: float = -1) -> GivenLabel:
    """Extend an array with a row for each variable to the size of a graph from `pad_graphs`.

    For any other graph, or an array that does not fit, the array is left for a later check.
    """
    is_padded = graph.is_one_of_many and is_concrete(graph.num_states)  # by `pad_graphs`
    if not is_padded or np.ndim(given) not in (1, 2):
        return given
    given, counts = as_labels(given, fill), np.asarray(graph.num_states)
    padded = graph.shapes[UNARY][: given.ndim]
    unpadded = len(np.trim_zeros(counts, "b")), counts.max(initial=0)  # padding has no states
    # The array fits if each axis lies between the unpadded size and the padded one.
    if all(a <= size <= b for a, size, b in zip(unpadded, given.shape, padded, strict=False)):
        return resize(clipped_to(given, np.int64), padded, fill)
    return given


@dataclass(frozen=True)
class _Plain(Label):
    """Gives states, a mask or None the methods of a `Label`.

    The wrapper lasts for one call. Its methods return bare arrays, which are what is passed round.
    `Label`, above, says what each of them must do.
    """

    given: GivenLabel

    def _checked(self, graph: Graph, what: str) -> HostOrDevice | None:
        if self.given is None:
            return None
        given, (size, states) = as_labels(self.given), graph.shapes[UNARY]
        if given.dtype == bool and given.shape == (size, states):
            return given
        if given.shape != (size,) or (size and given.dtype.kind not in "iu"):
            raise ValueError(
                f"{what} must be integers of shape ({size},) with -1 for unknown, or booleans of "
                f"shape ({size}, {states}); got {given.dtype} of shape {given.shape}"
            )
        if not is_concrete(given, graph.num_states):  # traced values are left to `_is_bad`
            return clipped_to(given).astype(np.int32)
        counts = np.asarray(graph.num_states)
        if (bad := np.flatnonzero(_out_of_range(counts, clipped_to(given)))).size:
            raise ValueError(
                f"{what}: variable {bad[0]} has the value {given[bad[0]]}; expected a state from 0 "
                f"to {counts[bad[0]] - 1}, or -1 for unknown"
            )
        return given.astype(np.int32)

    def _at_padded_size(self, graph: Graph) -> GivenLabel:
        return at_padded_size(graph, self.given)

    def _padded(self, shapes: Mapping[str, Axes]) -> HostOrDevice:
        unknown = True if self.given.ndim == 2 else -1  # in a mask, or among states
        return resize(self.given, shapes[UNARY][: self.given.ndim], unknown)

    def _states(self) -> HostOrDevice:
        return self.given

    def _is_bad(self, graph: Graph) -> HostOrDevice:
        if self.given is None or self.given.ndim == 2:
            return np.False_
        return _out_of_range(graph.num_states, self.given).any()


def as_label(given: GivenLabel) -> Label:
    """An object with the methods of `Label`, even for states, a mask or None."""
    return given if isinstance(given, Label) else _Plain(given)


def is_plain(given: GivenLabel) -> bool:
    """Whether this is anything but a `Label`, such as states, a mask or None."""
    return not isinstance(given, Label)


def check_evidence(graph: Graph, evidence: GivenLabel, what: str = "evidence") -> CheckedLabel:
    """Check the shape, and the values if they are concrete. `what` names the argument in errors."""
    return as_label(evidence)._checked(graph, what)


def check_example_label(graph: Graph, given: GivenLabel, what: str) -> CheckedLabel:
    """`check_evidence` for one example of a data set, whose graph may have been padded."""
    return check_evidence(graph, as_label(given)._at_padded_size(graph), what)


def refuse_shares(evidence: GivenLabel, where: str) -> GivenLabel:
    """Return the evidence. Refuse bounds on the states' shares, naming the function `where`."""
    if as_label(evidence)._bounds() is not None:
        raise TypeError(f"{where} cannot take Shares; give states or a mask")
    return evidence


def only_plain(evidence: GivenLabel, where: str) -> GivenLabel:
    """Return the evidence, unless it is a `Label`, which the function `where` refuses."""
    if not is_plain(evidence):
        raise TypeError(f"{where} cannot take {type(evidence).__name__}; give states")
    return evidence


def pad_labels(labels: CheckedLabel, shapes: Mapping[str, Axes]) -> CheckedLabel:
    """Extend a label to a padded graph's shapes, with nothing known of the added variables."""
    return as_label(labels)._padded(shapes)


def as_mask(labels: CheckedLabel, states: int) -> HostOrDevice:
    """The (..., N, states) mask of the states that labels allow, in NumPy or JAX as they came."""
    allowed = as_label(labels)._states()
    if allowed.dtype == bool:
        return allowed
    column = allowed[..., None]
    every_state = np.arange(states, dtype=np.int32)[(None,) * allowed.ndim]
    return (column < 0) | (column == every_state)


def allowed_states(graph: Graph, evidence: CheckedLabel) -> HostOrDevice:
    """The (N, K) mask of the states that exist and that the evidence allows.

    A variable with no states is padding, and is held in state 0.
    """
    states, counts = np.arange(graph.max_states, dtype=np.int32)[None], graph.num_states[:, None]
    allowed = states < counts
    if evidence is not None:
        allowed = allowed & as_mask(evidence, graph.max_states)
    return namespace(allowed).where(counts > 0, allowed, states == 0)


def with_evidence(graph: Graph, unary: HostOrDevice, evidence: CheckedLabel) -> HostOrDevice:
    """The (N, K) unaries plus the evidence's scores, with -inf for the states that it rules out."""
    xp, allowed = namespace(unary, graph, evidence), allowed_states(graph, evidence)
    if (scores := as_label(evidence)._scores()) is not None:
        unary = unary + scores.astype(unary.dtype)
    # A variable that is padding scores 0 in its one state, whatever its unaries hold.
    otherwise = xp.where(allowed, 0, -np.inf).astype(unary.dtype)
    return xp.where(allowed & (graph.num_states > 0)[:, None], unary, otherwise)


def unlabelled(graph: Graph, labels: CheckedLabel) -> HostOrDevice:
    """For each variable, whether the label favours none of its states over another."""
    favoured = allowed_states(graph, as_label(labels)._likeliest())
    return (favoured == allowed_states(graph, evidence=None)).all(1)


def says_nothing(graph: Graph, labels: CheckedLabel) -> HostOrDevice:
    """Whether conditioning on the label changes nothing.

    A label with scores never counts as such, since even scores of zero have a gradient. Nor does
    one whose bounds on the states' shares *bind*, that is, need Lagrange multipliers.
    """
    label = as_label(labels)
    is_blank = unlabelled(graph, labels).all() & (label._scores() is None)
    return is_blank if (bounds := label._bounds()) is None else is_blank & ~bounds._binds()


def one_hot_scores(labels: PerNode, like: PerState) -> PerState:
    """Scores of 0 at each node's label and -inf elsewhere. A label of -1 allows every state."""
    return jnp.where(as_mask(labels, like.shape[-1]), 0, -jnp.inf).astype(like.dtype)


def check_hidden(graph: Graph, hidden: HostOrDevice | None) -> HostOrDevice | None:
    """Check an (N,) mask of the variables that marginal MAP sums out. None stays None."""
    if hidden is None:
        return None
    mask = to_host(as_array(hidden))
    if mask.dtype != bool or mask.shape != (graph.num_variables,):
        raise ValueError(
            f"hidden must be booleans of shape ({graph.num_variables},); "
            f"got {mask.dtype} of shape {mask.shape}"
        )
    return mask
