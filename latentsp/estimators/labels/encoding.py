"""Read y, find its classes, and encode each example's labels in a form that `train` takes.

Users speak of classes, and the graphical model has states: each class is split into
`states_per_label` hidden states. `StateSpace` converts between the two.

In place of a list of labels, an example may have `Votes`, which holds such a list for each of
several noisy sources. Or it may have an example-level label: a set of tags, which are the classes
that occur in it, or `Shares`, which bound the fraction of its variables in each class.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from latentsp.core.containers import listed
from latentsp.estimators.labels import shares, values
from latentsp.estimators.labels.votes import VoteMatrix, Votes, flatten_votes
from latentsp.graphs.builders import factor_graph
from latentsp.model.evidence import Label, as_label, check_evidence
from latentsp.model.likelihood import Likelihood
from latentsp.model.shares import Shares

ExampleLabels = Any  # once read: a list with a label for each variable, tags, `Shares` or `Votes`
# For one example: a (variables, states) mask, a `Likelihood` with log-likelihoods of that shape, or
# `Shares`. `as_label` gives them all the same methods, such as `_states` for the allowed states.
EncodedLabels = Any


@contextlib.contextmanager
def _in_example(index: int) -> Iterator[None]:
    """Put the example's number before the message of any `ValueError`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"example {index}: {error}") from None


def read_labels(
    y: Any, num_examples: int, flatten: Callable[[int, Any], list]
) -> list[ExampleLabels]:
    """Check y. `flatten(index, labels)` lists the labels of an example, such as an image's."""
    y = listed(y, "y")
    if len(y) != num_examples:
        raise ValueError(f"X has {num_examples} examples and y has {len(y)}")

    def read(index: int, given: Any) -> ExampleLabels:
        flatten_example = functools.partial(flatten, index)
        with _in_example(index):
            if isinstance(given, Votes):
                return flatten_votes(given, flatten_example)
            if isinstance(given, Shares):
                return shares.flatten_shares(given, flatten_example)
            return given if shares.is_example_level(given) else flatten_example(given)

    return [read(index, given) for index, given in enumerate(y)]


def find_classes(labels: Sequence[ExampleLabels], extra_classes: list) -> np.ndarray:
    """The sorted classes: all that the examples' labels name, and the `extra_classes`."""
    label_lists = [extra_classes]
    for given in labels:
        if isinstance(given, Votes):
            label_lists += given.by_source.values()  # a list of labels from each source
        elif shares.is_example_level(given):
            label_lists.append(shares.named_classes(given))
        else:
            label_lists.append(given)
    # `Shares` with arrays of K bounds implies the classes 0 to K − 1, unless classes have names.
    if num_numbered := max(map(shares.count_numbered_classes, labels)):
        distinct = (label for label_list in label_lists for label in set(label_list))
        if all(type(c) is int for label in distinct for c in values.candidates(label)):
            label_lists.append(list(range(num_numbered)))
    return values.sorted_classes(label_lists)


def _variable_labels(given: ExampleLabels, size: int) -> list[values.VariableLabel]:
    """The list of labels, also from inside `Shares`. Without such a list, all are unknown."""
    inner = getattr(given, "labels", given)
    return inner if isinstance(inner, list) else [None] * size


class StateSpace(NamedTuple):
    """The states of an estimator's variables. State s belongs to class s // states_per_label."""

    classes: np.ndarray
    states_per_label: int
    temperature: float  # Inference divides all scores by this.

    @property
    def num_states(self) -> int:
        return len(self.classes) * self.states_per_label

    def per_state(self, per_class: np.ndarray, axes: Iterable[int]) -> np.ndarray:
        """Repeat each class's values for each of its states, along these axes."""
        for axis in axes:
            per_class = np.repeat(per_class, self.states_per_label, axis)
        return per_class

    def class_marginals(self, marginals: np.ndarray) -> np.ndarray:
        """Sum (variables, states) marginals over the states of each class."""
        return marginals.reshape(len(marginals), len(self.classes), self.states_per_label).sum(2)

    def allowed_classes(self, labels: EncodedLabels) -> np.ndarray:
        """The (variables, classes) mask of the classes that an example's labels do not rule out."""
        return as_label(labels)._states()[:, :: self.states_per_label]

    def likeliest_classes(self, labels: EncodedLabels) -> np.ndarray:
        """Like `allowed_classes`, but a soft label allows only its likeliest classes."""
        return as_label(labels)._likeliest()[:, :: self.states_per_label]

    def _as_likelihood(self, log_likelihoods: np.ndarray) -> Likelihood:
        """Wrap (variables, classes) log-likelihoods, so that they act alike at any temperature."""
        scores = log_likelihoods * (self.temperature or 1)  # This cancels inference's division.
        return Likelihood(self.per_state(scores, [1]).astype(np.float32))

    def encode(
        self, labels: Sequence[ExampleLabels], sizes: list[int], name: str = "y"
    ) -> list[EncodedLabels]:
        """Encode each example's labels. `Votes` count as unknown here; `with_votes` adds them.

        Example i has `sizes[i]` variables. Errors call the labels' argument `name`.
        """
        label_lists = list(map(_variable_labels, labels, sizes))
        values.check_label_counts(sizes, label_lists, name)
        encoded: list[EncodedLabels] = values.class_masks(label_lists, self.classes)
        for index, (given, mask) in enumerate(zip(labels, encoded, strict=True)):
            if mask.dtype != bool:  # Some label gives probabilities, so these are likelihoods.
                with np.errstate(divide="ignore"):
                    encoded[index] = self._as_likelihood(np.log(mask))
            elif self.states_per_label > 1:
                encoded[index] = self.per_state(mask, [1])
            if shares.is_example_level(given):
                if self.states_per_label > 1:
                    raise ValueError("tags and Shares need states_per_label=1")
                with _in_example(index):
                    bounds = shares.as_shares(given, self.classes, encoded[index])
                # The bounds are checked against the variables alone, so this graph has no edges.
                graph = factor_graph(np.full(len(mask), len(self.classes)))
                encoded[index] = check_evidence(graph, bounds, f"example {index}")
        return encoded

    def with_votes(
        self, labels: list[EncodedLabels], votes: VoteMatrix, confusion: np.ndarray
    ) -> list[EncodedLabels]:
        """Replace the labels of each example that has votes by the likelihood of those votes.

        `confusion` is (sources, true classes, outcomes): P(a vote or an abstention | true class).
        """
        log_likelihoods = votes.split(votes.log_likelihoods(confusion))  # a dict by example
        return [
            self._as_likelihood(log_likelihoods[index]) if index in log_likelihoods else encoded
            for index, encoded in enumerate(labels)
        ]


def stacked_scores(labels: list[EncodedLabels]) -> np.ndarray:
    """(variables of all examples, states): what the labels add to the unary scores.

    That is -inf for a state that is ruled out, and otherwise a soft label's log-likelihood, or 0.
    """

    def scores(label: Label) -> np.ndarray:
        soft_scores = label._scores()  # None unless the label has log-likelihoods
        if_allowed = np.float32(0) if soft_scores is None else soft_scores
        return np.where(label._states(), if_allowed, -np.inf)

    return np.concatenate([scores(as_label(encoded)) for encoded in labels])
