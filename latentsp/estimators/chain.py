"""`ChainCRF`, which labels each position of a sequence.

A tag scheme, such as BIO, says which tags may follow one another, and which may begin or end a
sequence. Its rules become scores of -inf, in training and in prediction. Each class is split into
`states_per_label` hidden states. In place of its labels, a sequence may have a set of the tags that
occur in it, or `Shares`, which bound the fraction of its positions in each class.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from latentsp.core.arrays import resize, take
from latentsp.core.containers import by_position
from latentsp.core.sizes import power_of_two
from latentsp.core.status import Status, flag, report
from latentsp.data.padded import SHORTEST_CHAIN
from latentsp.estimators.base import restored_on_failure, with_shared_docs
from latentsp.estimators.features.reading import ListedX
from latentsp.estimators.features.rows import FeatureRows
from latentsp.estimators.forward_backward import ChainScores
from latentsp.estimators.labels import schemes
from latentsp.estimators.labels.encoding import EncodedLabels, ExampleLabels, stacked_scores
from latentsp.estimators.labels.shares import is_example_level
from latentsp.estimators.labels.values import as_label_list
from latentsp.estimators.linear import Weights
from latentsp.estimators.sequences import EXACT_ON_CHAINS, WORK_PER_STATE, SequenceCRF
from latentsp.estimators.training.parameters import seen_together
from latentsp.estimators.training.preparation import MAX_PADDED_WORK, Targets, refuse_unlearnable
from latentsp.graphs.graph import UNARY
from latentsp.graphs.sequence import sequence
from latentsp.model.evidence import as_label, is_plain
from latentsp.queries.sample import k_best

# By default, sparse features get a weight for every pair of a feature and a state only up to this
# many pairs. Beyond that, L-BFGS has memory for little history.
MAX_ALL_PAIRS = 2_000_000
# `partial_fit` takes each past use of a weight to have added this much curvature to the loss. A
# larger value forgets earlier batches more slowly, and learns less from a new one.
CURVATURE_PER_USE = 0.01
STATE_MULTIPLE = 8  # In small training sets, the number of states is padded to a multiple of this.


@with_shared_docs
@dataclass(eq=False, repr=False, kw_only=True)
class ChainCRF(SequenceCRF):
    """A CRF on sequences.

    Each example of X is a (length, features) array, frame or sparse matrix, or a list of dicts with
    strings, booleans, numbers and vectors as values. Each example of y is a list of labels.

    Parameters:
        all_pairs: True learns a weight for every feature and label, and False only for those that
            occur together in training. None is False for sparse features with over 2,000,000 pairs.
        scheme: "BIO", "IOBES", "BMES" or None. Its rules hold in training and in every prediction.
            "auto" takes the one that the classes look like, if the training labels all obey it.
            `scheme_` is the one in use.

    >>> from latentsp.estimators import ChainCRF
    >>> X = [[{"word": "the"}, {"word": "cat"}], [{"word": "a"}, {"word": "dog"}]]
    >>> tagger = ChainCRF().fit(X, [["DET", "NOUN"], ["DET", None]])
    >>> tagger.predict([[{"word": "a"}, {"word": "owl"}]])
    [['DET', 'NOUN']]
    """

    all_pairs: bool | None = None
    scheme: str | None = "auto"

    _prefers_joint = True  # `predict` defaults to the best whole tagging.
    # Whether the classes look like a tag scheme, but the weights were trained without its rules.
    _breaks_scheme = False

    # From here to `partial_fit`, the methods override hooks that the base classes call in `fit`.

    def _add_classes(self, labels: list[ExampleLabels], extra_classes: list) -> None:
        """Add the new classes of a warm start or of `partial_fit`, with zero weights."""
        old_index = {c: k for k, c in enumerate(self.classes_.tolist())}
        self._find_classes(labels, [*old_index, *extra_classes])  # This sets `classes_`.
        per_label = self.states_per_label_
        if len(self.params_["bias"]) != len(old_index) * per_label:
            return  # `states_per_label` has changed, for which training raises an error.
        # Find the old index of each state. A new state has -1, for which `take` gives zeros.
        old_classes = np.array([old_index.get(c, -1) for c in self.classes_.tolist()])[:, None]
        old_states = np.where(old_classes < 0, -1, old_classes * per_label + np.arange(per_label))
        old_states = old_states.ravel()
        # The last axis of every array is one of states, and so is the first axis of "edges".
        self.params_ = {name: take(w.T, old_states).T for name, w in self.params_.items()}
        self.params_["edges"] = take(self.params_["edges"], old_states)

    def _apply_constraints(
        self, labels: list[EncodedLabels], masks: list[np.ndarray], is_first: bool
    ) -> list[EncodedLabels]:
        """Choose `scheme_` from each example's mask of allowed tags. Returns the labels to fit."""
        # Once a batch has broken the scheme that its classes look like, "auto" stays at None.
        was_broken = not is_first and self._breaks_scheme
        option = None if self.scheme == "auto" and was_broken else self.scheme
        self.scheme_ = schemes.chosen(option, self.classes_, masks)  # None if no scheme applies
        self._breaks_scheme = self.scheme_ is None and bool(schemes.recognised(self.classes_))
        # BIO has no tag for an entity's end. If only entities are tagged, and `class_shares` says
        # how common "O" is, the unknown token after an entity must be kept from continuing it.
        if (
            self.scheme_ == "BIO"
            and self.class_shares is not None
            and self.states_per_label_ == 1
            and all(map(is_plain, labels))  # They are all masks, not probabilities or `Shares`.
            and schemes.marks_only_entities(self.classes_, masks)
        ):
            return schemes.with_closed_entities(self.classes_, masks)
        return labels

    def _constraints(self) -> Weights:
        """The tag scheme's scores of 0 and -inf: for pairs of states, and for a sequence's ends."""
        if self.scheme_ is None:
            return {}
        rules, per_state = schemes.Rules.of(self.scheme_, self.classes_), self._space.per_state
        # `rules.pairs` is (tag, next tag), and `rules.ends` is (first or last, tag). `per_state`
        # repeats each class's scores for its hidden states, along the given axes.
        return {"forbidden": per_state(rules.pairs, (0, 1)), "ends": per_state(rules.ends, [1])}

    def _refuse_unlearnable(self, masks: list[np.ndarray]) -> None:
        """Raise if most labels are unknown and none names some class, such as the tag "O".

        `masks` has each example's allowed classes. If only entities are tagged, "O" is not even
        among `classes_`, so its absence is checked here.
        """
        lacks_outside_tag = (
            self.scheme is not None
            and "O" not in self.classes_.tolist()
            and schemes.marks_only_entities(self.classes_, masks)
        )
        refuse_unlearnable(self.classes_, masks, lacks_outside_tag)

    def _trained_unaries(self, rows: FeatureRows, targets: Targets) -> np.ndarray | None:
        """None to train all pairs of a feature and a state, or a mask of those seen together."""
        if self.all_pairs not in (None, True, False):
            raise ValueError(f"all_pairs must be True, False or None; got {self.all_pairs!r}")
        all_pairs = self.all_pairs
        if all_pairs is None:
            is_small = self.n_features_in_ * self._num_states <= MAX_ALL_PAIRS
            all_pairs = is_small or not sparse.issparse(rows.matrix)
        if all_pairs:
            return None
        # `as_label` gives every form of label the methods `_bounds`, its `Shares` or None, and
        # `_likeliest`, a (positions, states) mask of the states that it favours.
        labels = list(map(as_label, targets.labels))
        # Find the states whose frequency is bounded, in the whole training set or in an example.
        # Such a bound bears on every position, so these states count as seen with every feature.
        is_bounded = np.zeros(self._num_states, bool)
        for bounds in [targets.shares, *(label._bounds() for label in labels)]:
            if bounds is not None:
                is_bounded |= (bounds.at_least > 0) | (bounds.at_most < 1)
        return seen_together(rows.matrix, [label._likeliest() for label in labels], is_bounded)

    def _spare_states(self, rows: FeatureRows) -> int:
        """How many unused states to add in training, to make the total a multiple of 8.

        The total includes one state that separates sequences, which are trained end to end. Folds
        that lack a rare label then reuse one compiled program. Nothing is added to a few states, or
        where a training step is so much work that padding would cost more than compiling.
        """
        states, num_rows = self._num_states, int(rows.starts[-1])
        if states < STATE_MULTIPLE or WORK_PER_STATE * num_rows * states > MAX_PADDED_WORK:
            return 0
        return -(states + 1) % STATE_MULTIPLE

    def _extra_regularization(
        self, rows: FeatureRows, weights: np.ndarray, is_partial: bool
    ) -> Weights | None:
        """For `partial_fit`, how firmly to hold each weight, by how much earlier batches used it.

        Every fit also updates `_uses`. Its first entry counts the rows so far, which all use the
        bias. The other entries are each feature's Σ x² over those rows. Sample weights apply.
        """
        past_uses = getattr(self, "_uses", np.zeros(0)) if is_partial else np.zeros(0)
        past_uses = resize(past_uses, [1 + self.n_features_in_])  # New features have no past uses.
        row_weights = np.repeat(weights, rows.sizes)
        feature_uses = row_weights.astype(np.float32) @ rows.matrix**2
        self._uses = past_uses + np.append(row_weights.sum(), feature_uses)
        if not is_partial:
            return None
        curvature = CURVATURE_PER_USE * past_uses / self.temperature_
        return {
            "bias": curvature[0],
            "edges": curvature[0] / self._num_states,  # Each bias has this many edge weights.
            UNARY: curvature[1:, None],
        }

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch, and keep what earlier calls or `fit` learned.

        The regulariser holds each weight near its last value, the more firmly the more often its
        feature has occurred. New feature names and new classes are added.

        Args:
            X, y, sample_weight: as for `fit`.
            classes: labels to add now, although this batch may lack them.

        Returns:
            The estimator.

        Raises:
            ValueError: as `fit` does; with `Votes`, an L1 regulariser or temperature 0; and with
                `class_weight="balanced"`.
        """
        if self.norm != 2 or self.l1 or not self.temperature:
            raise ValueError("partial_fit needs norm=2, l1=0 and a temperature above 0")
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            raise ValueError(
                'partial_fit cannot take class_weight="balanced", which would differ from batch to '
                "batch; give a dict, such as one from scikit-learn's compute_class_weight"
            )
        classes = [] if classes is None else as_label_list(list(by_position(classes)))
        is_first = not hasattr(self, "params_")
        with restored_on_failure(self):  # If this batch raises, the last fit stays.
            self._fit(X, y, sample_weight, is_first, is_partial=not is_first, classes=classes)
        return self

    def _chain_scores(
        self,
        rows: FeatureRows,
        evidence: list[EncodedLabels] | None,
        forbidden_scores: np.ndarray | None,
    ) -> ChainScores:
        """The sequences' unary and transition scores in NumPy, with every constraint added.

        `rows` stacks the features of all the positions. `evidence` has each sequence's known
        labels, and `forbidden_scores` is (states, states), with -inf for a forbidden pair.
        """
        if evidence is not None and any(map(is_example_level, evidence)):
            raise ValueError("this needs a label or None for each position, not tags or Shares")
        with np.errstate(over="ignore", invalid="ignore"):
            unary = rows.matrix @ self.params_[UNARY] + self.params_["bias"]
        if not np.isfinite(unary).all():
            raise ValueError("the features are so large that their scores overflow")
        if evidence is not None:
            # Known labels add -inf to the states that they rule out, or a log-likelihood.
            unary = unary + stacked_scores(evidence).astype(unary.dtype)
        transitions = self.params_["edges"].astype(float)
        if forbidden_scores is not None:
            transitions = transitions + forbidden_scores
        chains = ChainScores(unary, transitions, rows.starts)
        if self.scheme_ is None:
            return chains
        return chains.with_end_scores(self._constraints()["ends"])

    def _solve(
        self,
        X: ListedX,
        rows: FeatureRows,
        evidence: list[EncodedLabels] | None,
        forbidden_scores: np.ndarray | None,
        joint: bool,
    ) -> list[np.ndarray]:
        """Each example's best states if `joint`, or its marginals. `BaseCRF` predicts by this."""
        # NumPy compiles nothing, so use it where the answer is plain Viterbi or forward-backward.
        # Tags, `Shares` and counting numbers that are inexact on a chain need the general solver.
        is_exact = joint or (self.temperature_ > 0 and self.counting_ in EXACT_ON_CHAINS)
        if not is_exact or any(map(is_example_level, evidence or ())):
            return super()._solve(X, rows, evidence, forbidden_scores, joint)
        chains = self._chain_scores(rows, evidence, forbidden_scores)
        if joint:
            answers, is_feasible = chains.viterbi()
        else:
            answers = self._at_temperature(chains).marginals().astype(chains.unary.dtype)
            is_feasible = bool(answers.any(1).all())  # An infeasible sequence has marginals of 0.
        if not is_feasible:
            report(flag(True, Status.INFEASIBLE), "predict")  # This issues a `StatusWarning`.
        return rows.split(answers)

    def _at_temperature(self, chains: ChainScores) -> ChainScores:
        """Divide the scores by the temperature, which makes them unnormalised log-probabilities."""
        temperature = self.temperature_
        if not temperature:
            raise ValueError("a model trained at temperature 0 has no probabilities")
        unary = chains.unary.astype(float) / temperature
        return ChainScores(unary, chains.transitions / temperature, chains.starts)

    def _log_partitions(self, chains: ChainScores) -> np.ndarray:
        """(sequences,) ln Z of each sequence."""
        return self._at_temperature(chains).totals()

    def probability(
        self, X: Any, y: Any, *, forbidden: Any = None, log: bool = False
    ) -> np.ndarray:
        """The probability of each example's tagging.

        Args:
            X, forbidden: as for `predict`.
            y: the taggings. Unknown labels and sets are summed over, so a span can be asked about.
            log: give natural logarithms, which do not underflow on long sequences.

        Returns:
            (examples,) probabilities.

        Raises:
            ValueError: as `predict` does, and at temperature 0.
        """
        X = self._listed_for_prediction(X)
        if not X:
            return np.zeros(0)
        rows, forbidden_scores = self._read(X), self._forbidden_scores(forbidden)
        evidence = self._evidence(X, rows, y, "y")  # y, encoded; errors call it "y"
        # These are ln Z over the taggings that agree with y, and ln Z over all taggings.
        clamped = self._log_partitions(self._chain_scores(rows, evidence, forbidden_scores))
        free = self._log_partitions(self._chain_scores(rows, None, forbidden_scores))
        if (free == -np.inf).any():
            raise ValueError(f"example {free.argmin()}: every tagging is forbidden")
        log_probabilities = np.minimum(clamped - free, 0)  # Rounding could push them above 0.
        return log_probabilities if log else np.exp(log_probabilities)

    def k_best(
        self, X: Any, k: int, *, known: Any = None, forbidden: Any = None
    ) -> list[list[tuple[list, float]]]:
        """The best taggings of each example.

        Args:
            X, known, forbidden: as for `predict`.
            k: how many to list, if there are as many.

        Returns:
            For each example, (labels, probability given the constraints), best first.

        Raises:
            ValueError: as `predict` does; with hidden states, or at temperature 0.
        """
        X = self._listed_for_prediction(X)
        if self.states_per_label_ > 1:
            raise ValueError("k_best needs states_per_label=1")
        if not X:
            return []
        rows = self._read(X)
        evidence = self._evidence(X, rows, known)
        chains = self._chain_scores(rows, evidence, self._forbidden_scores(forbidden))
        log_partitions, taggings = self._log_partitions(chains), []
        for unary, log_partition in zip(rows.split(chains.unary), log_partitions, strict=True):
            paths, scores = _k_best_paths(unary, chains.transitions, k)
            probabilities = np.exp(np.minimum(scores / self.temperature_ - log_partition, 0))
            labels = self.classes_[paths].tolist()
            taggings.append(list(zip(labels, probabilities.tolist(), strict=True)))
        return taggings


def _k_best_paths(
    unary: np.ndarray, transitions: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Up to k best (paths, length) feasible paths of states in one sequence, and their scores."""
    length = len(unary)
    # Padding to a power of two lets sequences of similar length reuse one compiled program.
    padded_length = power_of_two(max(length, SHORTEST_CHAIN))
    # `sequence` builds a chain over the True positions of a mask, and ignores the padding.
    graph = sequence(np.arange(padded_length) < length, len(transitions))
    best = k_best(graph, {UNARY: resize(unary, [padded_length]), "edges": transitions}, k=k)
    # If fewer than k paths are feasible, the remaining results score -inf.
    paths = np.asarray(best.labels)[np.asarray(best.score) > -np.inf, :length]
    # The scores are summed again in float64, the precision of the ln Z that they are compared with.
    scores = unary[np.arange(length), paths].sum(1, float)
    scores += transitions[paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, scores
