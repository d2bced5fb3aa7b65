"""Labels from several noisy sources, each with a confusion matrix (Dawid and Skene, 1979).

A source that is present in an example gives each variable an *outcome*: a class, or an abstention.
Its confusion matrix holds P(outcome | true class), and the sources are independent given the true
class. Abstaining is an outcome like any other, so a rule may say that it did not fire with None or
with a tag such as "O".
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from latentsp.estimators.labels.values import is_one_class

# Each source's counts are smoothed with this many imaginary variables of each true class, whose
# outcomes are those of the average source.
PRIOR_COUNT = 10.0
# The rounds of EM without features that refine the first guess at the classes. Many rounds would
# learn that two rules which use the same dictionary, and so always agree, are both perfect.
CONSENSUS_ROUNDS = 1
# A majority vote is considered as a first guess only if it names the classes other than the
# commonest at least this fraction as often as the average source does.
MIN_KEPT = 0.1
TIE_BREAK = 1e-3  # A tie in a majority vote goes to the rarer vote, by a bonus of this scale.


@dataclass(frozen=True)
class Votes:
    """One example's labels from several sources, such as labelling rules or people.

    `fit` learns how reliable each source is, together with the model. A source may be absent from
    most examples, and other examples may have plain labels.

    Attributes:
        by_source: for each source's name, a label for each variable. None abstains.

    >>> from latentsp.estimators import ChainCRF, Votes
    >>> X = [[{"word": "in"}, {"word": "rome"}], [{"word": "paris"}, {"word": "is"}]]
    >>> y = [
    ...     Votes({"cities": ["O", "PLACE"], "capitals": ["O", "PLACE"]}),
    ...     Votes({"cities": ["PLACE", "O"], "capitals": [None, "O"]}),
    ... ]
    >>> ChainCRF().fit(X, y).predict_labels(X, y)
    [['O', 'PLACE'], ['PLACE', 'O']]
    """

    by_source: Mapping


def flatten_votes(votes: Votes, flatten: Callable[[Any], list]) -> Votes:
    """Check the votes, and `flatten` each source's to a list. A source given as None is dropped."""
    given = votes.by_source
    if not hasattr(given, "items"):
        raise ValueError(f"Votes takes a dict from each source's name to its labels; got {given!r}")
    by_source = {}
    for name, labels in given.items():
        if labels is None:
            continue
        try:
            by_source[name] = flatten(labels)
        except ValueError as error:
            raise ValueError(f"the votes of {name!r}: {error}") from None
        if not all(vote is None or is_one_class(vote) for vote in set(by_source[name])):
            raise ValueError(f"each vote of {name!r} must be one class, or None to abstain")
    return Votes(by_source)


class VoteMatrix(NamedTuple):
    """All the votes of a data set, as a sparse matrix whose memory grows only with their number."""

    sources: list  # their names
    # (variables of all examples, sources × (classes + 1)), with a 1 where a source gave a variable
    # that outcome. Each source's last column is the abstention.
    outcomes: sparse.csr_array
    starts: np.ndarray  # (examples + 1,): the row at which each example begins, and then the end
    examples: list[int]  # the indices of the examples that have `Votes`

    @classmethod
    def of(
        cls, labels: Sequence, classes: list, sizes: list[int], sources: list | None = None
    ) -> "VoteMatrix":
        """Gather the `Votes` among the examples' labels. Example i has `sizes[i]` variables.

        `sources` are those seen in training. By default they are all that occur in `labels`.
        """
        examples = [index for index, given in enumerate(labels) if isinstance(given, Votes)]
        if sources is None:
            sources = list(dict.fromkeys(name for i in examples for name in labels[i].by_source))
        outcome_index = {c: k for k, c in enumerate([*classes, None])}
        first_column = {name: s * len(outcome_index) for s, name in enumerate(sources)}
        starts = np.cumsum([0, *sizes])
        rows, columns = [np.zeros(0, int)], [np.zeros(0, int)]
        for index in examples:
            for name, votes in labels[index].by_source.items():
                what = f"example {index}: the source {name!r}"
                if len(votes) != sizes[index]:
                    raise ValueError(f"{what} needs {sizes[index]} votes and has {len(votes)}")
                if name not in first_column:
                    raise ValueError(f"{what} had no votes in training")
                if unseen := set(votes) - outcome_index.keys():
                    raise ValueError(f"{what} votes for {unseen.pop()!r}, not a fitted class")
                rows.append(np.arange(starts[index], starts[index + 1]))
                columns.append(first_column[name] + np.fromiter(map(outcome_index.get, votes), int))
        coordinates = np.concatenate(rows), np.concatenate(columns)
        ones = np.ones(len(coordinates[0]), np.float32)
        shape = starts[-1], len(sources) * len(outcome_index)
        return cls(sources, sparse.csr_array((ones, coordinates), shape), starts, examples)

    def split(self, values: np.ndarray) -> dict[int, np.ndarray]:
        """Split an array with a row for each variable among the examples that have votes."""
        return {i: values[self.starts[i] : self.starts[i + 1]] for i in self.examples}

    def expected_counts(self, beliefs: np.ndarray) -> np.ndarray:
        """(sources, true classes, outcomes) counts, given (variables, classes) weighted beliefs."""
        num_classes = beliefs.shape[1]
        return (self.outcomes.T @ beliefs).reshape(-1, num_classes + 1, num_classes).swapaxes(1, 2)

    def log_likelihoods(self, confusion: np.ndarray) -> np.ndarray:
        """(variables, classes) ln P(the variable's votes | its true class).

        `confusion` holds probabilities of shape (sources, true classes, outcomes).
        """
        return self.outcomes @ np.log(confusion).swapaxes(1, 2).reshape(-1, confusion.shape[1])

    def _winners(self, vote_weights: np.ndarray) -> np.ndarray:
        """(variables, classes) one-hot winners of a vote with (sources, outcomes) weights.

        Abstentions count for no class, and a variable with no other vote gets a row of zeros.
        """
        num_classes = vote_weights.shape[1] - 1
        weights_by_class = vote_weights[..., None] * np.eye(num_classes + 1, num_classes)
        support = self.outcomes @ weights_by_class.reshape(-1, num_classes)
        return np.eye(num_classes)[support.argmax(1)] * support.any(1)[:, None]

    def _log_joint(self, beliefs: np.ndarray) -> np.ndarray:
        """(variables, classes) ln P(class, votes), by a featureless model fitted to `beliefs`."""
        prior = (beliefs.sum(0) + 1) / (beliefs.sum() + beliefs.shape[1])  # add-one smoothing
        confusion = confusion_matrices(self.expected_counts(beliefs))
        return self.log_likelihoods(confusion) + np.log(prior)

    def consensus(self, num_classes: int) -> np.ndarray:
        """(variables,) a first guess at each class, from the votes alone; -1 if all abstain.

        A majority vote suits people. For rules, a vote must weigh more the more seldom its source
        gives it, so that one rule that fires outweighs many that do not. EM cannot get from one of
        these guesses to the other, so it starts from whichever explains the votes better. Rules
        that never overlap are best explained as noise, so a majority that outvotes nearly every
        firing is not considered.
        """
        counts = self.outcomes.sum(0).reshape(-1, num_classes + 1)
        # This is −ln of each outcome's frequency for each source, with add-one smoothing.
        rarity = np.log((counts.sum(1, keepdims=True) + num_classes + 1) / (counts + 1))
        by_majority, by_rarity = self._winners(1 + TIE_BREAK * rarity), self._winners(rarity)
        has_vote = by_majority.sum(1) > 0
        # How often the average source, and the majority, name any class but the commonest.
        votes, wins = counts[:, :-1].sum(0), by_majority.sum(0)
        firing_rate = (votes.sum() - votes.max()) / counts.sum()
        keeps_firings = wins.sum() - wins[votes.argmax()] >= MIN_KEPT * firing_rate * has_vote.sum()
        log_joint = max(
            map(self._log_joint, (by_majority, by_rarity) if keeps_firings else (by_rarity,)),
            key=lambda logs: special.logsumexp(logs[has_vote], 1).sum(),
        )
        for _ in range(CONSENSUS_ROUNDS):
            log_joint = self._log_joint(special.softmax(log_joint, 1) * has_vote[:, None])
        return np.where(has_vote, log_joint.argmax(1), -1)


def confusion_matrices(counts: np.ndarray) -> np.ndarray:
    """Normalise (sources, true classes, outcomes) counts to P(outcome | true class).

    The counts are smoothed towards those of all the sources pooled, so a source with few votes is
    taken to be like the others.
    """
    pooled = counts.sum(0) + 1 / counts.shape[2]  # The added count keeps every entry above 0.
    smoothed = counts + PRIOR_COUNT * pooled / pooled.sum(1, keepdims=True)
    return smoothed / smoothed.sum(2, keepdims=True)


def describe_sources(sources: list, counts: np.ndarray, classes: list) -> dict[Any, dict]:
    """An estimator's attribute `sources_`, from (sources, true classes, outcomes) counts."""

    def by_class(hits: np.ndarray, totals: np.ndarray) -> dict:
        fractions = np.divide(hits, totals, out=np.full(len(hits), np.nan), where=totals > 0)
        return dict(zip(classes, fractions.tolist(), strict=True))

    descriptions = {}
    for name, table, confusion in zip(sources, counts, confusion_matrices(counts), strict=True):
        without_abstentions = table[:, :-1]
        # `table` is (true classes, outcomes). The 1e-30 avoids 0 / 0 if a source always abstains.
        descriptions[name] = {
            "accuracy": float(table.trace() / max(without_abstentions.sum(), 1e-30)),
            "precision": by_class(table.diagonal(), without_abstentions.sum(0)),
            "recall": by_class(table.diagonal(), table.sum(1)),
            "confusion": confusion,
        }
    return descriptions


def with_consensus(labels: Sequence, sizes: list[int]) -> list:
    """The examples' labels, with each `Votes` replaced by a list of its consensus classes.

    A variable on which every source abstains gets None. Example i has `sizes[i]` variables.
    """
    all_votes = (given for given in labels if isinstance(given, Votes))
    vote_lists = (votes for given in all_votes for votes in given.by_source.values())
    outcomes = dict.fromkeys(itertools.chain.from_iterable(vote_lists))
    classes = sorted(outcomes.keys() - {None}, key=repr)
    matrix = VoteMatrix.of(labels, classes, sizes)
    guesses = matrix.consensus(len(classes)) if classes else np.full(matrix.starts[-1], -1)
    names = [*classes, None]  # A guess of -1 picks None.
    replacements = {
        index: [names[k] for k in codes.tolist()] for index, codes in matrix.split(guesses).items()
    }
    return [replacements.get(index, given) for index, given in enumerate(labels)]
