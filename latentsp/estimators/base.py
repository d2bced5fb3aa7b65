"""`BaseCRF`: the parameters, `fit` and `predict` that all the CRF estimators share.

The class only fixes the order of the work, which the functions of `features`, `labels`, `training`
and `prediction` do. Its methods come in four sections: what a subclass overrides to describe its
examples, what it overrides to change training, fitting, and prediction.

Each class is split into `states_per_label` hidden states, and the graphical model works on those
states. Its edges come in named groups, and the edges of a group use the same weights. Weights,
inputs and potentials are dicts, with a key for each group and the key `UNARY` for the nodes.
"""

import contextlib
import copy
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from latentsp.data.dataset import check_weights
from latentsp.data.mapping import ModelFunction
from latentsp.estimators import linear, prediction
from latentsp.estimators.features.reading import FeatureTable, ListedX, read_features
from latentsp.estimators.features.rows import FeatureRows, GivenRows
from latentsp.estimators.labels.costs import read_class_weight, read_task_loss
from latentsp.estimators.labels.encoding import (
    EncodedLabels,
    ExampleLabels,
    StateSpace,
    find_classes,
    read_labels,
)
from latentsp.estimators.labels.shares import (
    is_example_level,
    read_class_shares,
    training_set_shares,
)
from latentsp.estimators.labels.values import VariableLabel, as_label_list
from latentsp.estimators.labels.votes import VoteMatrix, Votes, with_consensus
from latentsp.estimators.linear import Inputs, Weights
from latentsp.estimators.scorers import label_hits, weighted_accuracy
from latentsp.estimators.training import preparation
from latentsp.estimators.training.fitting import TrainedWeights, WeightTraining, train_on_votes
from latentsp.estimators.training.parameters import pad_weights
from latentsp.estimators.training.preparation import Targets, TrainingSetup
from latentsp.graphs.graph import UNARY, Graph
from latentsp.io.estimators import upgrade
from latentsp.learning.predict import predict, predict_marginals

GraphsAndInputs = tuple[list[Graph], list[Inputs]]  # each example's graph and its dict of features

SHARED_DOCS = """
    Parameters that every estimator has:
        regularization, norm, l1: C, p and λ of the regulariser (C / p) ‖w‖_p^p + λ ‖w‖_1.
        temperature, counting, max_steps, tolerance, progress: as for `latentsp.train`.
        task_loss: None, "hamming", or a matrix of costs in the order of `classes_`.
        states_per_label: the number of hidden states for each label.
        class_weight: None, "balanced" or a dict. With a task loss, a weight scales the cost of
            missing that class. Otherwise it multiplies the odds of that class.
        class_shares: for some classes, their share of all the variables in training, or a (low,
            high) pair. It holds in expectation, given the labels.
        warm_start: start `fit` from the last fit's weights.
        random_state: seeds the noise that sets hidden states apart.

    Attributes:
        classes_: the labels seen in training.
        params_: the weights, by name.
        vocabulary_: feature name -> row of `params_["unary"]`; None for numeric features.
        n_features_in_, feature_names_in_: the number of features, and the columns of a frame.
        objective_: the objective at the start and after each step.
        n_iter_, status_: the steps taken, and the `Status` with which they ended.
        sources_: after a fit to `Votes`, a dict for each source, as estimated: the "accuracy" of
            its votes; its "precision" and "recall" by class; and its "confusion", the probability
            of each vote, and last of abstaining, given each true class.
        temperature_, counting_, states_per_label_: as in the last fit. Prediction uses these.
"""


def with_shared_docs(cls: Any) -> Any:
    """A class decorator that puts `SHARED_DOCS` before the docstring's example, for `help`."""
    description, _, example = inspect.cleandoc(cls.__doc__ or "").partition("\n>>>")
    cls.__doc__ = f"{description}{textwrap.dedent(SHARED_DOCS)}\n>>>{example}"
    return cls


@contextlib.contextmanager
def restored_on_failure(estimator: BaseEstimator) -> Iterator[None]:
    """Put the estimator's attributes back if the body raises, so that the last good fit stays."""
    before = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


@dataclass(eq=False, repr=False, kw_only=True)
class BaseCRF(BaseEstimator):
    """A linear CRF whose subclass says how examples become graphs."""

    regularization: float = 1.0
    norm: float = 2
    temperature: float = 1.0
    task_loss: Any = None
    counting: str | None = None  # the entropies' weights in message passing, such as "bethe"
    states_per_label: int = 1
    class_weight: Any = None
    max_steps: int = 500
    tolerance: float = 1e-5
    warm_start: bool = False
    progress: bool = False
    random_state: Any = 0
    l1: float = 0.0
    class_shares: Any = None

    # Whether `predict` defaults to the best labelling, and not to each variable's likeliest label.
    _prefers_joint: ClassVar[bool] = False

    def __sklearn_tags__(self) -> Tags:
        """Tell scikit-learn that y is required, and that X is not one table."""
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.target_tags.required = False, True
        return tags

    def __setstate__(self, state: dict) -> None:
        """Unpickle, and add the fitted attributes that earlier releases did not store."""
        super().__setstate__(state)
        upgrade(self)

    @property
    def _classes(self) -> np.ndarray:
        """The classes that one variable can take."""
        return self.classes_

    @property
    def _space(self) -> StateSpace:
        """Converts arrays over the classes to arrays over the hidden states, and back."""
        return StateSpace(self._classes, self.states_per_label_, self.temperature_)

    @property
    def _num_states(self) -> int:
        return len(self._classes) * self.states_per_label_

    # A subclass describes its examples and its model by overriding these methods.

    def _listed(self, X: Any) -> ListedX:
        """Check X, which may be an iterator, and return it in the form that other methods take.

        That form, `ListedX`, is a list of examples, or a `FeatureTable` if each example is one row.
        """
        raise NotImplementedError

    def _node_features(self, X: list) -> list[GivenRows]:
        """Each example's rows of node features, as the user gave them."""
        return X

    def _read(self, X: ListedX, *, is_first: bool = False, grow: bool = False) -> FeatureRows:
        """Stack all the examples' node features in one matrix, which records where each starts.

        `is_first` forgets the features of earlier fits, and `grow` adds new feature names.
        """
        features = X if isinstance(X, FeatureTable) else self._node_features(X)
        return read_features(self, features, is_first, grow)

    def _variable_counts(self, rows: FeatureRows) -> list[int]:
        """Each example's number of variables."""
        return rows.sizes

    def _flat_labels(self, X: ListedX, index: int, labels: Any) -> list[VariableLabel]:
        """Turn the user's labels for example `index` into a list with one for each variable."""
        return as_label_list(labels)

    def _read_labels(self, X: ListedX, y: Any, is_training: bool) -> list[ExampleLabels]:
        """Check y, and give each example a list of labels or one of three weaker forms.

        Those are tags, the set of the classes that occur in it; `Shares`, bounds on the fraction of
        its variables in each class; and `Votes`, a list of labels from each of several sources.
        """
        return read_labels(y, len(X), functools.partial(self._flat_labels, X))

    def _examples(self, X: ListedX, rows: FeatureRows, is_training: bool) -> GraphsAndInputs:
        """Each example's graph, and its node and edge features as inputs for `_model`."""
        raise NotImplementedError

    def _with_contrast(
        self, graphs: list[Graph], inputs: list[Inputs], weights: np.ndarray | None = None
    ) -> list[Inputs]:
        """Add any edge features that compare an edge's two ends. Training gives sample weights."""
        return inputs

    @property
    def _model(self) -> ModelFunction:
        """The function from the weights and one example's inputs to its potentials."""
        return linear.pairwise_model

    def _zero_params(self, graph: Graph, inputs: Inputs) -> Weights:
        """Zero weights in the shapes that `_model` needs for examples like this one."""
        states = self._num_states
        params = {UNARY: np.zeros((self.n_features_in_, states)), "bias": np.zeros(states)}
        for group in graph.groups:
            edge_feature_shape = inputs[group].shape[1:] if group in inputs else ()
            params[group] = np.zeros((*edge_feature_shape, states, states))
        return params

    def _constraints(self) -> Weights:
        """Untrained scores of 0 and -inf, for "forbidden" pairs and for a sequence's "ends"."""
        return {}

    # A subclass changes how it is trained by overriding these methods.

    def _record_settings(self) -> None:
        """Copy the parameters that prediction reads, so that `set_params` waits for a new fit."""
        self.temperature_, self.states_per_label_ = self.temperature, self.states_per_label
        # The counting numbers for marginals and for best labellings differ only in an estimator
        # that an earlier release fitted.
        self.counting_ = self._joint_counting = copy.deepcopy(self.counting)

    def _find_classes(self, labels: list[ExampleLabels], extra_classes: list) -> None:
        """Set `classes_` to all that the labels name, and the `extra_classes`."""
        self.classes_ = find_classes(labels, extra_classes)

    def _add_classes(self, labels: list[ExampleLabels], extra_classes: list) -> None:
        """Take in the new classes of a warm start. By default the classes stay as they are."""

    def _apply_constraints(
        self, labels: list[EncodedLabels], masks: list[np.ndarray], is_first: bool
    ) -> list[EncodedLabels]:
        """Choose `_constraints`, given each example's (variables, classes) allowed classes.

        Returns the labels to fit: for each example a mask of states, log-likelihoods or `Shares`.
        """
        return labels

    def _refuse_unlearnable(self, masks: list[np.ndarray]) -> None:
        """Raise if, with these masks of allowed classes, some class would never be predicted."""
        preparation.refuse_unlearnable(self._classes, masks)

    def _class_weights(self, masks: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
        """(classes,) or (variables, classes), given each example's allowed classes and weight."""
        return read_class_weight(self.class_weight, self._classes, masks, weights)

    def _offset(self, odds: np.ndarray) -> np.ndarray:
        """Unary scores to add in training only, which multiply each class's predicted `odds`.

        Training against an offset that disfavours a class makes the weights favour that class.
        """
        return self._space.per_state(-self.temperature_ * np.log(odds), [-1])

    def _as_task_loss(self, costs: np.ndarray) -> np.ndarray | Callable:
        """Convert the costs of mistakes to a `task_loss` that `latentsp.train` accepts."""
        return costs

    def _trained_unaries(self, rows: FeatureRows, targets: Targets) -> np.ndarray | None:
        """A (features, states) mask of the unary weights to train, or None to train them all."""
        return None

    def _fixed_edges(
        self, graphs: list[Graph], labels: list[EncodedLabels], zeros: Weights
    ) -> Weights | None:
        """Fixed weights for the edges if these labels cannot teach them, or None to train them."""
        return None

    def _extra_regularization(
        self, rows: FeatureRows, weights: np.ndarray, is_partial: bool
    ) -> Weights | None:
        """For `partial_fit`, how firmly to hold each weight at its last value; otherwise None."""
        return None

    def _training_setup(self, X: ListedX, rows: FeatureRows, targets: Targets) -> TrainingSetup:
        """The model and the data set to train on, with one graph for each example.

        `targets` holds the encoded labels, the sample weights, the `_offset` and any class shares.
        """
        graphs, inputs = self._examples(X, rows, is_training=True)
        inputs = self._with_contrast(graphs, inputs, targets.weights)
        zeros = self._zero_params(graphs[0], inputs[0])
        edge_features = {group: [x[group] for x in inputs] for group in inputs[0].keys() - {UNARY}}
        fixed_edges = self._fixed_edges(graphs, targets.labels, zeros)
        if fixed_edges is not None:  # Then the unary weights are trained by themselves.
            graphs, inputs = preparation.without_edges(graphs, inputs)
        if "ends" in self._constraints():
            inputs = linear.with_end_flags(inputs, rows)
        # A small data set is padded to reuse a compiled program. This size tells what that costs.
        max_unary_entries = max(self._variable_counts(rows)) * self._num_states
        data = preparation.padded_training_set(graphs, inputs, targets, max_unary_entries)
        return TrainingSetup(self._model, data, zeros, edge_features, fixed_edges=fixed_edges)

    # Fitting.

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train.

        Args:
            X: the examples, in any ordered container; they are paired with y by position.
            y: their labels. A label is any hashable value, a set of candidates, a dict of their
                probabilities, or unknown: None, NaN, NA or masked. In place of its labels, an
                example may have a set of tags, `Shares` or `Votes`.
            sample_weight: one for each example; weight 2 counts it twice.

        Returns:
            The estimator. A run that does not converge gives a `StatusWarning`.

        Raises:
            ValueError: for bad data or settings, with the example's number; and if no label names
                some class, which then needs `class_shares`. The last fit stays.
        """
        with restored_on_failure(self):
            is_warm_start = self.warm_start and hasattr(self, "params_")
            self._fit(X, y, sample_weight, is_first=not is_warm_start)
        return self

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        is_first: bool,
        is_partial: bool = False,
        classes: Sequence = (),
    ) -> None:
        """Read the data, train, and set the fitted attributes.

        `is_first` starts from scratch. Otherwise training starts from the last fit's weights, and
        `is_partial` also holds them near there. `classes` are added even if y lacks them.
        """
        self._record_settings()
        if not isinstance(self.states_per_label_, int | np.integer) or self.states_per_label_ < 1:
            raise ValueError(
                f"states_per_label must be a positive integer; got {self.states_per_label_!r}"
            )
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        X = self._listed(X)
        if not len(X):
            raise ValueError("X has no examples")
        rows = self._read(X, is_first=is_first, grow=True)
        labels = self._read_labels(X, y, is_training=True)
        weights = np.asarray(check_weights(sample_weight, len(X)))  # None gives ones.
        if not weights.any():
            raise ValueError("every sample weight is zero, so there is nothing to learn")

        targets, costs = self._targets_and_costs(rows, labels, weights, is_first, classes)
        trained = self._train(X, rows, labels, targets, costs, is_first, is_partial)
        self.params_: Weights = trained.params
        self.n_iter_, self.objective_ = len(trained.objective) - 1, trained.objective
        self.status_, self.sources_ = trained.status, trained.sources
        trained.report()  # This raises for bad input, and warns of any other failure.

    def _targets_and_costs(
        self,
        rows: FeatureRows,
        labels: list[ExampleLabels],
        weights: np.ndarray,
        is_first: bool,
        classes: Sequence,
    ) -> tuple[Targets, np.ndarray | None]:
        """Set the classes, encode the labels, and find the task loss's costs, if there is one."""
        intervals = read_class_shares(self.class_shares)  # class -> its (lowest, highest) share
        if intervals and self.states_per_label_ > 1:
            raise ValueError("class_shares needs states_per_label=1")
        set_classes = self._find_classes if is_first else self._add_classes
        set_classes(labels, [*classes, *intervals])

        space, sizes = self._space, self._variable_counts(rows)
        encoded = space.encode(labels, sizes)
        allowed = list(map(space.allowed_classes, encoded))
        encoded = self._apply_constraints(encoded, allowed, is_first)  # A tagger picks its scheme.
        # `Votes`, the labels of several noisy sources, are replaced by their consensus.
        if voted := [index for index, given in enumerate(labels) if isinstance(given, Votes)]:
            consensus = space.encode(with_consensus(labels, sizes), sizes)
            for index in voted:
                encoded[index] = consensus[index]
        shares = training_set_shares(intervals, space.classes, allowed, weights)

        masks = list(map(space.likeliest_classes, encoded))  # (variables, classes) each
        # A class that no label names can still be learned from bounds on how often it occurs
        # (`class_shares`, tags or `Shares`), or from a later batch of `partial_fit`.
        may_be_taught = intervals or classes or any(map(is_example_level, labels))
        # With a single class the masks cannot tell known from unknown, so count in the labels. If
        # over half are known, the data are taken really to have one class.
        known = (len(given) - given.count(None) for given in labels if isinstance(given, list))
        is_one_known_class = len(self._classes) == 1 and 2 * sum(known) > sum(sizes)
        if is_first and not may_be_taught and not is_one_known_class:
            self._refuse_unlearnable(masks)

        # Class weights scale the task loss if there is one, and otherwise the classes' odds.
        class_weights = self._class_weights(masks, weights)
        costs = read_task_loss(self.task_loss, class_weights, space)
        odds = class_weights if costs is None else np.ones_like(class_weights)
        return Targets(encoded, weights, self._offset(odds), shares), costs

    def _train(
        self,
        X: ListedX,
        rows: FeatureRows,
        labels: list[ExampleLabels],
        targets: Targets,
        costs: np.ndarray | None,
        is_first: bool,
        is_partial: bool,
    ) -> TrainedWeights:
        """Train the weights on the targets, by EM if the labels hold `Votes`."""
        # In a warm start, the features that are new to the vocabulary get zero weights.
        previous = None if is_first else pad_weights(self.params_, self.n_features_in_, 0)
        is_trained = self._trained_unaries(rows, targets)
        if is_trained is not None and previous and not is_partial:
            is_trained |= previous[UNARY] != 0  # A warm start would reset any untrained weight.
        training = WeightTraining(
            space=self._space,
            rows=rows,
            make_setup=functools.partial(self._training_setup, X),
            constraints=self._constraints(),
            task_loss=None if costs is None else self._as_task_loss(costs),
            is_trained=is_trained,
            extra_regularization=self._extra_regularization(rows, targets.weights, is_partial),
            regularization=self.regularization,
            norm=self.norm,
            l1=self.l1,
            counting=self.counting_,
            progress=self.progress,
            random_state=self.random_state,
        )
        # `votes.examples` lists the examples that have `Votes`, and `votes.sources` who voted.
        votes = VoteMatrix.of(labels, self._classes.tolist(), self._variable_counts(rows))
        if is_partial and votes.examples:
            raise ValueError("partial_fit cannot take Votes; give it the labels of predict_labels")
        if not votes.sources:
            return training.run(targets, previous, self.max_steps, self.tolerance)

        def marginals(params: Weights, evidence: list[EncodedLabels]) -> list[np.ndarray]:
            self.params_ = params  # `_solve` reads the weights from here.
            return self._solve(X, rows, evidence, self._forbidden_scores(None), joint=False)

        return train_on_votes(
            training, targets, previous, self.max_steps, self.tolerance, votes, marginals
        )

    # Prediction.

    def _listed_for_prediction(self, X: Any) -> ListedX:
        """Check that the estimator is fitted, and check X as `_listed` does."""
        check_is_fitted(self)
        return self._listed(X)

    def _forbidden_scores(self, forbidden: Any) -> np.ndarray | None:
        """(states, states) scores with -inf for the pairs that no edge may take; None if none.

        These are the caller's `forbidden` pairs, and the pairs that were forbidden in training.
        """
        from_caller = prediction.read_forbidden(forbidden, self._space)
        from_training = self._constraints().get("forbidden")
        if from_caller is None or from_training is None:
            return from_training if from_caller is None else from_caller
        return from_caller + from_training

    def _evidence(
        self, X: ListedX, rows: FeatureRows, known: Any, name: str = "known"
    ) -> list[EncodedLabels] | None:
        """Encode the `known` labels, which have the form of y. Errors call them `name`."""
        if known is None:
            return None
        labels = self._read_labels(X, known, is_training=False)
        sizes = self._variable_counts(rows)
        return prediction.encode_evidence(labels, sizes, self._space, self.sources_, name)

    def _solve(
        self,
        X: ListedX,
        rows: FeatureRows,
        evidence: list[EncodedLabels] | None,
        forbidden_scores: np.ndarray | None,
        joint: bool,
    ) -> list[np.ndarray]:
        """For each example, its best states if `joint`, or its (variables, states) marginals."""
        graphs, inputs = self._examples(X, rows, is_training=False)
        inputs = self._with_contrast(graphs, inputs)
        # The model expects the `_offset` of training, which must be zero in prediction.
        inputs = [x | {"offset": np.zeros(self._num_states)} for x in inputs]
        params = dict(self.params_)
        if forbidden_scores is not None:
            params["forbidden"] = forbidden_scores
        # A tag scheme such as BIO limits the first and last tags, so flag those positions.
        if "ends" in (constraints := self._constraints()):
            inputs, params["ends"] = linear.with_end_flags(inputs, rows), constraints["ends"]
        query: Callable = functools.partial(predict_marginals, counting=self.counting_)
        if joint:
            query = functools.partial(predict, joint=True, counting=self._joint_counting)
        solve = functools.partial(query, self._model, params, temperature=self.temperature_)
        # This calls `solve` on the examples, padding chains so that they reuse compiled programs.
        return prediction.solve_padded(solve, graphs, inputs, evidence)

    def _predict_indices(
        self, X: ListedX, known: Any = None, forbidden: Any = None, joint: bool | None = None
    ) -> list[np.ndarray]:
        """Like `predict`, but each label is given as its index among the classes."""
        forbidden_scores = self._forbidden_scores(forbidden)
        if joint is None:
            # With hidden states, the best states need not belong to the best labels.
            is_preferred = self._prefers_joint and self.states_per_label_ == 1
            joint = is_preferred or forbidden_scores is not None or self.temperature_ == 0
        if not len(X):
            return []
        rows = self._read(X)
        evidence = self._evidence(X, rows, known)
        solve = functools.partial(self._solve, X, rows, evidence, forbidden_scores)
        if joint:
            return [states // self.states_per_label_ for states in solve(joint=True)]
        marginals = map(self._space.class_marginals, solve(joint=False))
        labellings = [by_class.argmax(1) for by_class in marginals]
        if forbidden_scores is None:
            return labellings

        # Labels that are each the likeliest may be forbidden together. An example in which they are
        # gets its best labelling instead. The first state of each class stands for the class.
        graphs, _ = self._examples(X, rows, is_training=False)
        is_forbidden = [
            prediction.has_forbidden_pair(graph, classes * self.states_per_label_, forbidden_scores)
            for graph, classes in zip(graphs, labellings, strict=True)
        ]
        if any(is_forbidden):
            best = solve(joint=True)
            for index in np.flatnonzero(is_forbidden):
                labellings[index] = best[index] // self.states_per_label_
        return labellings

    def predict(
        self, X: Any, *, known: Any = None, forbidden: Any = None, joint: bool | None = None
    ) -> Any:
        """Label each example.

        Args:
            X: as for `fit`.
            known: labels to hold fixed, in the form of y.
            forbidden: (first, second) pairs of labels that no edge may take.
            joint: True for the best labelling, False for each variable's likeliest label. The
                default is True on chains, at temperature 0 and with forbidden pairs. An example
                whose likeliest labels take a forbidden pair gets its best labelling even so.

        Returns:
            A list of labels for each example. If the constraints cannot be met, a `StatusWarning`.

        Raises:
            ValueError: if the features are not like those of training, or a label is new.
        """
        labellings = self._predict_indices(self._listed_for_prediction(X), known, forbidden, joint)
        return [self._classes[indices].tolist() for indices in labellings]

    def predict_proba(self, X: Any, *, known: Any = None, forbidden: Any = None) -> Any:
        """For each example, (variables, classes) marginals in the order of `classes_`.

        `X`, `known` and `forbidden` are as for `predict`.
        """
        X, forbidden_scores = self._listed_for_prediction(X), self._forbidden_scores(forbidden)
        if not len(X):
            return []
        rows = self._read(X)
        evidence = self._evidence(X, rows, known)
        marginals = self._solve(X, rows, evidence, forbidden_scores, joint=False)
        return list(map(self._space.class_marginals, marginals))

    def predict_labels(self, X: Any, y: Any) -> Any:
        """The best true labels, given X and whatever y says, in any form that `fit` takes.

        This fills in unknown labels, and cleans `Votes` by what `fit` learned of their sources.
        """
        return self.predict(X, known=y)

    def _hits(self, X: Any, y: Any) -> list[list[bool]]:
        """For each example and each of its known labels in y, whether the prediction is right."""
        X = self._listed_for_prediction(X)
        labels = self._read_labels(X, y, is_training=False)
        predicted = [self._classes[indices].tolist() for indices in self._predict_indices(X)]
        return label_hits(predicted, labels)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The fraction of y's known labels that are predicted from X, weighted by `sample_weight`.

        A soft label counts as its likeliest class, and `Votes` as their consensus.
        """
        return weighted_accuracy(self._hits(X, y), sample_weight)

    def _state_names(self) -> list:
        """A name for each column of the unary weights: its class, or (class, hidden state)."""
        classes = self._classes.tolist()
        if self.states_per_label_ == 1:
            return classes
        return [(c, s) for c in classes for s in range(self.states_per_label_)]

    def strongest_features(self, count: int = 10) -> list[tuple[Any, Any, float]]:
        """(feature, label, weight) for the `count` weights of largest magnitude."""
        check_is_fitted(self)
        features = list(self.vocabulary_ or range(self.n_features_in_))  # names, or column numbers
        return linear.strongest(self.params_[UNARY], count, features, self._state_names())

    def _transitions(self) -> np.ndarray:
        """The (states, states) table of an edge whose features are all 1, averaged over groups."""
        by_group = linear.edge_weights(self.params_).values()
        return np.mean([w.reshape(-1, *w.shape[-2:]).sum(0) for w in by_group], 0)

    def strongest_transitions(self, count: int = 10) -> list[tuple[Any, Any, float]]:
        """The `count` largest (first, second, weight), on an edge whose features are all 1."""
        check_is_fitted(self)
        names = self._state_names()
        return linear.strongest(self._transitions(), count, names, names)
