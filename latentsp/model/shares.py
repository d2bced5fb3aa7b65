"""Labels that bound each state's *share*: the fraction of an example's variables in that state.

Each of the N variables counts in proportion to its size, which is 1 by default. K is the number of
states. Inference enforces the bounds with Lagrange multipliers, and reads the label through the
underscored methods, which override those of `Label`. This file also checks that bounds can be met.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from latentsp.core.arrays import as_array, is_concrete, namespace, resize, to_host
from latentsp.core.axes import Axes, HostOrDevice
from latentsp.core.pytree import pytree
from latentsp.graphs.graph import UNARY, Graph
from latentsp.model.evidence import (
    CheckedLabel,
    GivenLabel,
    Label,
    allowed_states,
    as_label,
    as_mask,
    at_padded_size,
    check_evidence,
    pad_labels,
    refuse_shares,
)
from latentsp.model.likelihood import Likelihood

SLACK = 1e-5  # how far a share, or a sum of shares, may miss its bound, to allow for rounding
INFEASIBLE_PROGRAM = 2  # the status with which SciPy's `linprog` reports that there is no solution


@pytree
class Shares(Label):
    """A label or evidence that also bounds the share of an example's variables in each state.

    The bounds hold in expectation under the beliefs, and so need not hold in one decoded labelling.
    A bound of at most 0 forbids the state outright. Bounds that cannot be met raise a `ValueError`
    where they are used, or set a status under `jit`. All attributes are optional.

    Attributes:
        labels: (N,) states with -1 for unknown, an (N, K) mask of the allowed states, or a
            `Likelihood`.
        at_least, at_most: (K,) shares from 0 to 1. Give both for known proportions.
        sizes: (N,) how much each variable counts, such as a superpixel's area.

    >>> import latentsp as lsp
    >>> mostly_ones = lsp.Shares(at_least=[0, 0.75])
    >>> data = lsp.dataset(lsp.chain(3, 2), [[0.2, 0.9, 0.8]], [mostly_ones])
    >>> lsp.infer(lsp.chain(3, 2), {}, lsp.Shares([0, -1, -1], at_least=[0, 0.75]))
    Traceback (most recent call last):
    ValueError: evidence: the labels allow state 1 less room than at_least requires
    """

    labels: GivenLabel = None
    at_least: HostOrDevice = None
    at_most: HostOrDevice = None
    sizes: HostOrDevice = None

    @classmethod
    def from_tags(
        cls,
        present: HostOrDevice,
        *,
        labels: GivenLabel = None,
        sizes: HostOrDevice = None,
        room: float = 0.6,
    ) -> "Shares":
        """Bounds from tags: only the `present` states occur, and each has a least share.

        Args:
            present: (K,) booleans.
            labels, sizes: as for the class.
            room: the least share of each present state, as a fraction of an even share.

        Returns:
            `Shares` with those bounds.

        Raises:
            ValueError: if `present` is not a boolean for each state.

        >>> import latentsp as lsp
        >>> lsp.Shares.from_tags([True, False, True], room=0.5).at_least.tolist()
        [0.25, 0.0, 0.25]
        """
        tags = to_host(as_array(present))
        if tags.ndim < 1 or is_concrete(tags) and not np.isin(tags, (0, 1)).all():
            raise ValueError(f"present must be a boolean for each state; got {present!r}")
        if is_concrete(room) and not 0 <= room <= 1:
            raise ValueError(f"room must be from 0 to 1; got {room}")
        tags = tags.astype(bool).astype(np.float32)
        even = tags / namespace(tags).maximum(tags.sum(-1, keepdims=True), 1)
        return cls(labels, at_least=room * even, at_most=tags, sizes=sizes)

    def _checked(self, graph: Graph, what: str) -> "Shares":
        """Check one example's label, and fill in every field. `what` begins each error."""
        labels = check_evidence(graph, refuse_shares(self.labels, "the labels of Shares"), what)
        graph = replace(graph, num_states=to_host(graph.num_states))
        is_variable = graph.num_states > 0  # the others are padding
        checked = completed(self, allowed_states(graph, labels), is_variable, what)
        if is_concrete(checked):  # traced values are left to `_is_bad`
            raise_on_faults(checked, is_variable, what)
        if (scores := as_label(labels)._scores()) is None:
            return checked
        # `completed` left a mask in place of the labels. Soft labels get their scores back.
        scores = namespace(checked, scores).where(checked.labels, scores, -np.inf)
        return replace(checked, labels=Likelihood(scores))

    def _at_padded_size(self, graph: Graph) -> "Shares":
        """Extend the unchecked label, if the user has padded the graph with `pad_graphs`."""
        labels = as_label(self.labels)._at_padded_size(graph)
        return replace(self, labels=labels, sizes=at_padded_size(graph, self.sizes, 0))

    def _padded(self, shapes: Mapping[str, Axes]) -> "Shares":
        """Extend to a larger (N, K), for stacking. New states are unbounded; new sizes are 0."""
        size, states = shapes[UNARY]
        bounds = resize(self.at_least, [states]), resize(self.at_most, [states], 1)
        return Shares(pad_labels(self.labels, shapes), *bounds, resize(self.sizes, [size]))

    def _states(self) -> HostOrDevice:
        """The allowed states. `as_label` gives plain states or a mask the methods of a `Label`."""
        return as_label(self.labels)._states()

    def _likeliest(self) -> HostOrDevice:
        """The states that a task loss counts as right."""
        return as_label(self.labels)._likeliest()

    def _scores(self) -> HostOrDevice | None:
        """The scores that a soft label adds to the unaries, or None."""
        return as_label(self.labels)._scores()

    def _bounds(self) -> "Shares":
        """The bounds for inference to enforce. A label that has none returns None."""
        return self

    def _is_bad(self, graph: Graph) -> HostOrDevice:
        """Whether the simple checks fail. Under `jit` this sets a status in place of an error."""
        found = [flags.any() for flags in faults(self, graph.num_states > 0).values()]
        return namespace(self, graph).array(found).any() | as_label(self.labels)._is_bad(graph)

    def _binds(self) -> HostOrDevice:
        """Whether any bound needs a multiplier. An `at_most` of 0 needs none: it masks a state."""
        return ((self.at_least > 0) | (self.at_most > 0) & (self.at_most < 1)).any(-1)


def in_one_form(graphs: Sequence[Graph], labels: Sequence[CheckedLabel]) -> list[CheckedLabel]:
    """Convert the examples' checked labels to one kind, so that they can be stacked.

    That is the simplest kind that can express them all: states, masks, `Likelihood`, or `Shares`
    that hold a mask or a `Likelihood`.
    """
    wrapped = list(map(as_label, labels))
    has_scores = any(label._scores() is not None for label in wrapped)
    has_bounds = any(label._bounds() is not None for label in wrapped)
    if not (has_scores or has_bounds or any(label._states().ndim == 2 for label in wrapped)):
        return list(labels)

    def converted(graph: Graph, label: Label) -> CheckedLabel:
        unbounded = Likelihood._of(graph, label) if has_scores else as_mask(label, graph.max_states)
        if not has_bounds:
            return unbounded
        if (bounds := label._bounds()) is None:  # give it bounds of 0 and 1, which say nothing
            allowed, is_variable = allowed_states(graph, label), graph.num_states > 0
            bounds = completed(Shares(), allowed, is_variable, "labels")
        return replace(bounds, labels=unbounded) if has_scores else bounds

    return list(map(converted, graphs, wrapped))


def completed(
    shares: Shares, allowed: HostOrDevice, is_variable: HostOrDevice, what: str
) -> Shares:
    """Check the shapes of the bounds and sizes, and fill in those that were left out.

    `allowed` is the (N, K) mask of the states that the labels allow. The result has it as its
    labels, less the states that the bounds forbid. `what` names the argument in errors.
    """
    size, states = allowed.shape
    arrays = []
    for name, count, default in ("at_least", states, 0), ("at_most", states, 1), ("sizes", size, 1):
        given = getattr(shares, name)
        array = to_host(as_array(np.full(count, default) if given is None else given, float))
        if array.shape != (count,):
            raise ValueError(f"{what}: {name} must have shape ({count},); got {array.shape}")
        arrays.append(array)
    low, high, sizes = arrays
    xp = namespace(arrays, allowed, is_variable)
    # A state is forbidden if its share is at most 0, or if another state's must be 1.
    may_occur = (high != 0) & ((low == 1) | (low != 1).all())
    allowed = allowed & (may_occur[None] | ~is_variable[:, None])
    return Shares(allowed, low, high, xp.where(is_variable, sizes, 0))


def faults(shares: Shares, is_variable: HostOrDevice) -> dict[str, HostOrDevice]:
    """The simple reasons for which bounds with every array present can be impossible to meet.

    Each error message maps to whether it applies. A message with {} has a flag for each state or
    variable. The tests also work on traced arrays.
    """
    allowed, low, high, sizes = shares._states(), shares.at_least, shares.at_most, shares.sizes
    xp, total = namespace(shares), sizes.sum()
    weights = (sizes / xp.where(total > 0, total, 1))[:, None]
    is_forced = allowed & (allowed.sum(1, keepdims=True) == 1)
    # The largest and the smallest share that the labels leave possible for each state.
    most, least = (xp.where(mask, weights, 0).sum(0) for mask in (allowed, is_forced))
    is_in_range = (low >= 0) & (low <= 1) & (high >= 0) & (high <= 1)
    are_sizes_valid = (sizes >= 0).all() & (total > 0) & (total < np.inf)
    largest_total = xp.minimum(high, most).sum()
    causes = {
        "the bounds of state {} are NaN, or not from 0 to 1": ~is_in_range,
        "sizes must be finite, not negative, and not all 0": ~are_sizes_valid,
        "at_least is above at_most for state {}": low > high,
        "at_least sums to more than 1": low.sum() > 1 + SLACK,
        "at_most sums to less than 1 over the allowed states, as with no tag": (
            largest_total < 1 - SLACK
        ),
        "the labels and at_most leave variable {} no state": is_variable & ~allowed.any(1),
        "the labels allow state {} less room than at_least requires": low > most + SLACK,
        "the labels give state {} more room than at_most allows": high < least - SLACK,
    }
    # An example that is all padding has no fault.
    return {cause: flags & is_variable.any() for cause, flags in causes.items()}


def _can_be_met(shares: Shares) -> bool:
    """Whether the variables can be divided among their allowed states so as to meet the bounds.

    This is a transportation problem. The variables that have the same mask of allowed states are
    one source, which supplies their total size. There is a flow from it to each of those states.
    """
    from scipy import optimize  # seldom needed, and slow to import

    masks, mask_of = np.unique(np.packbits(shares.labels, axis=1), axis=0, return_inverse=True)
    supply = np.bincount(mask_of.ravel(), shares.sizes) / shares.sizes.sum(dtype=float)
    sources, states = np.nonzero(np.unpackbits(masks, axis=1))  # the two ends of each flow
    ones, flows = np.ones(len(sources)), np.arange(len(sources))
    # These matrices sum the flows out of each source, and into each state.
    by_source = sparse.csr_array((ones, (sources, flows)), (len(masks), len(flows)))
    by_state = sparse.csr_array((ones, (states, flows)), (len(shares.at_most), len(flows)))
    result = optimize.linprog(
        np.zeros(len(flows)),
        A_ub=sparse.vstack([by_state, -by_state]),
        b_ub=np.concatenate([shares.at_most, -shares.at_least]) + SLACK,
        A_eq=by_source,
        b_eq=supply,
    )
    return result.status != INFEASIBLE_PROGRAM


def raise_on_faults(shares: Shares, is_variable: np.ndarray, what: str) -> None:
    """Raise a `ValueError` if concrete bounds, whose labels are a mask, cannot be met."""
    with np.errstate(invalid="ignore"):
        for cause, flags in faults(shares, is_variable).items():
            if np.any(flags):
                raise ValueError(f"{what}: {cause.format(np.argmax(flags))}")
    # The simple tests suffice if all the variables allow the same states. Otherwise several
    # states may compete for the same few variables, which takes a linear program to find out.
    masks = shares.labels[is_variable]
    are_all_alike = (masks == masks[:1]).all()
    if not are_all_alike and shares._binds() and not _can_be_met(shares):
        raise ValueError(f"{what}: the labels leave too little room for these bounds together")
