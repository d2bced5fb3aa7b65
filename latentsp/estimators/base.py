"""What the estimators share: encode, call `train` or `predict`, and decode."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from latentsp.core.arrays import per_row
from latentsp.data.batches import Dataset
from latentsp.data.dataset import dataset
from latentsp.data.mapping import ModelFunction
from latentsp.data.rungs import on_rungs
from latentsp.estimators import labels as labelling
from latentsp.estimators import tags
from latentsp.estimators.features import encode_rows, is_named, largest_values
from latentsp.estimators.pairs import Restricted
from latentsp.estimators.ranking import strongest, weighted_share
from latentsp.graphs.graph import UNARY, Graph
from latentsp.learning.models import perturb
from latentsp.learning.predict import predict, predict_marginals
from latentsp.learning.train import train
from latentsp.model.evidence import plain_labels

Examples = tuple[list[Graph], list[dict]]  # graphs, and inputs keyed like the potentials
LARGE_FEATURE = 10


def pairwise_model(params: dict, x: dict) -> dict:
    """Linear unaries; for each group one table, or one for each edge feature."""
    potentials = {UNARY: x[UNARY] @ params[UNARY] + (params["bias"] + x["offset"])[None]}
    for name in sorted(params.keys() - {UNARY, "bias", "forbidden"}):
        table = jnp.tensordot(x[name], params[name], 1) if name in x else params[name]
        potentials[name] = table
        if "forbidden" in params:
            potentials[name] += jnp.broadcast_to(params["forbidden"], table.shape)
    return potentials


def _quietened(noise: Any, inputs: list[dict], name: str) -> np.ndarray:
    """Less noise in the weights of large features, which it would saturate."""
    largest = largest_values([x[name] for x in inputs])
    return np.asarray(noise) / per_row(np.maximum(largest / LARGE_FEATURE, 1), noise)


@dataclass(eq=False, repr=False, kw_only=True)
class BaseCRF(BaseEstimator):
    """A linear CRF whose subclass says how examples become graphs.

    Parameters:
        regularization, norm, l1, temperature, counting, max_steps, tolerance, progress: as for
            `train`.
        task_loss: None, "hamming", or a matrix of costs in the order of `classes_`.
        states_per_label: hidden states for each label.
        class_weight: None, "balanced" or a dict. With a task loss, a weight scales the cost of
            missing that class. Otherwise it multiplies the odds that the model learns for it.
        warm_start: start `fit` from the last fit's weights.
        random_state: seeds the noise that sets hidden states apart.

    Attributes:
        classes_: the labels seen in training.
        params_: the weights, by name.
        vocabulary_: feature name -> row of `params_["unary"]`; None for numeric features.
        objective_: the objective at the start and after each step.
        n_iter_: the steps taken.
    """

    regularization: float = 1.0
    norm: float = 2
    temperature: float = 1.0
    task_loss: Any = None
    counting: str | None = None
    states_per_label: int = 1
    class_weight: Any = None
    max_steps: int = 500
    tolerance: float = 1e-5
    warm_start: bool = False
    progress: bool = False
    random_state: Any = 0
    l1: float = 0.0

    _prefers_joint: ClassVar[bool] = False

    @property
    def _model(self) -> ModelFunction:
        return pairwise_model

    def _rows(self, X: Any) -> list:
        """Each example's rows of node features."""
        raise NotImplementedError

    def _examples(self, X: Any, rows: list, is_training: bool) -> Examples:
        raise NotImplementedError

    def _label_lists(self, X: Any, y: Any) -> list[list]:
        """Each example's labels, one for each variable, unless they are tags or `Shares`."""
        return [labels if tags.is_whole(labels) else labelling.as_list(labels) for labels in y]

    def _find_classes(self, labels: list[list]) -> np.ndarray:
        return labelling.find_classes(list(map(tags.named_classes, labels)))

    def _trained_pairs(self, rows: list, masks: list[np.ndarray]) -> np.ndarray | None:
        """(features, states): the unary weights to train, or None for all."""
        return None

    def _zero_params(self, graph: Graph, inputs: dict) -> dict[str, np.ndarray]:
        states = self._num_states
        params = {UNARY: np.zeros((self.n_features_in_, states)), "bias": np.zeros(states)}
        for name in graph.groups:
            params[name] = np.zeros(
                (*(inputs[name].shape[1:] if name in inputs else ()), states, states)
            )
        return params

    @property
    def _num_states(self) -> int:
        return len(self.classes_) * self.states_per_label

    def _per_state(self, values: np.ndarray, axes: Iterable[int]) -> np.ndarray:
        for axis in axes:
            values = np.repeat(values, self.states_per_label, axis)
        return values

    def _over_states(self, encoded: list) -> list:
        return [own if tags.is_whole(own) else self._per_state(own, [1]) for own in encoded]

    def _costs(self, weights: np.ndarray) -> np.ndarray | None:
        if self.task_loss is None:
            if self.temperature == 0:
                raise ValueError(
                    'temperature 0 needs a task_loss, such as "hamming": without one, zero '
                    "weights are optimal"
                )
            return None
        size = len(self.classes_)
        is_hamming = isinstance(self.task_loss, str) and self.task_loss == "hamming"
        costs = 1 - np.eye(size) if is_hamming else self.task_loss
        if np.shape(costs) != (size, size):
            raise ValueError(
                f'task_loss must be None, "hamming" or a matrix of shape {(size, size)}'
            )
        return self._per_state(weights[:, None] * np.asarray(costs), (0, 1))

    def _starting_params(self, zeros: dict, previous: dict | None, inputs: list[dict]) -> dict:
        if previous is None:
            seed = check_random_state(self.random_state).randint(2**31)
            if self.states_per_label == 1:
                return zeros
            noise = perturb(jax.random.key(seed), zeros)
            return noise | {
                name: _quietened(noise[name], inputs, name) for name in zeros.keys() & inputs[0]
            }
        added = len(zeros[UNARY]) - len(previous[UNARY])  # features first seen in this fit
        params = previous | {UNARY: np.pad(previous[UNARY], ((0, added), (0, 0)))}
        if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, zeros):
            raise ValueError("warm_start needs the same states and edge features as the last fit")
        return params

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train. A label may be any hashable value, None for unknown, or a set of candidates.

        In place of its labels, an example may have a set of tags, or `Shares`.
        """
        before = dict(vars(self))
        try:
            self._fit(X, y, sample_weight)
        except BaseException:  # a failed fit leaves the last good one whole
            self.__dict__ = before
            raise
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        data, start, kept, costs = self._encoded(X, y, sample_weight)
        if kept is None:
            params = self._train(self._model, start, data, costs)
        else:
            model = Restricted(self._model, kept)
            params = model.unpack(self._train(model, model.pack(start), data, costs))
        self.params_ = jax.tree.map(np.array, params)

    def _encoded(self, X: Any, y: Any, sample_weight: Any) -> tuple[Dataset, dict, Any, Any]:
        """The data set, the starting weights, the unary weights to train, and the task's costs."""
        if not isinstance(self.states_per_label, int | np.integer) or self.states_per_label < 1:
            raise ValueError(
                f"states_per_label must be a positive integer; got {self.states_per_label!r}"
            )
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        rows, labels = self._rows(X), self._label_lists(X, y)
        if not rows:
            raise ValueError("X has no examples")
        sample_weight = None if sample_weight is None else np.asarray(sample_weight, float)
        if sample_weight is not None and not sample_weight.any():
            raise ValueError("every sample weight is zero, so there is nothing to learn")
        previous = getattr(self, "params_", None) if self.warm_start else None
        if previous is None:
            self.classes_ = self._find_classes(labels)
            self.vocabulary_: dict | None = {} if any(map(is_named, rows)) else None
        elif self.vocabulary_ is not None:
            self.vocabulary_ = dict(self.vocabulary_)
        width: int | None = None if previous is None else self.n_features_in_
        rows = encode_rows(rows, self.vocabulary_, width, grow=True)
        self.n_features_in_: int = rows[0].shape[1]
        graphs, inputs = self._examples(X, rows, True)
        encoded = tags.encode(labels, self.classes_, graphs, "y")
        masks = list(map(plain_labels, encoded))
        weights = labelling.class_weights(self.class_weight, self.classes_, masks)
        costs = self._costs(weights)
        # Training against scores that disfavour a class makes the weights favour it.
        offset = self._per_state(-self.temperature * np.log(weights) * (costs is None), [0])
        encoded = self._over_states(encoded)
        masks, inputs = list(map(plain_labels, encoded)), [x | {"offset": offset} for x in inputs]
        examples = zip(*map(tags.without_idle_edges, graphs, inputs, encoded), strict=True)
        data = dataset(next(examples), next(examples), encoded, sample_weight, pad_inputs=True)
        start = self._starting_params(self._zero_params(graphs[0], inputs[0]), previous, inputs)
        if (kept := self._trained_pairs(rows, masks)) is not None and previous is not None:
            kept |= start[UNARY] != 0
        return data, start, kept, costs

    def _train(
        self, model: ModelFunction, start: dict, data: Dataset, costs: np.ndarray | None
    ) -> dict:
        fit = train(
            model,
            start,
            data,
            temperature=self.temperature,
            counting=self.counting,
            task_loss=costs,
            regularization=self.regularization,
            norm=self.norm,
            l1=self.l1,
            max_steps=self.max_steps,
            tolerance=self.tolerance,
            progress=self.progress,
        )
        self.n_iter_ = int(fit.steps)
        self.objective_ = np.array(fit.objective)[: self.n_iter_ + 1]
        return fit.params

    def _forbidden_table(self, forbidden: Iterable[tuple]) -> np.ndarray:
        table = np.zeros((len(self.classes_),) * 2, np.float32)
        for pair in labelling.encode_labels([list(pair) for pair in forbidden], self.classes_):
            table[np.ix_(*pair)] = -np.inf
        return self._per_state(table, (0, 1))

    def _infer(self, X: Any, known: Any, forbidden: Any, joint: bool) -> list[np.ndarray]:
        """For each example, its best states if `joint`, and else each label's marginals."""
        check_is_fitted(self)
        rows = self._rows(X)
        width = np.shape(rows[0])[1:] if rows and hasattr(rows[0], "shape") else ()
        if self.vocabulary_ is None and width and width[-1] != self.n_features_in_:
            raise ValueError(
                f"X has {width[-1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        rows = encode_rows(rows, self.vocabulary_, self.n_features_in_, grow=False)
        if not rows:
            return []
        graphs, inputs = self._examples(X, rows, False)
        inputs = [x | {"offset": np.zeros(self._num_states)} for x in inputs]
        params = dict(self.params_)
        if forbidden:
            params["forbidden"] = self._forbidden_table(forbidden)
        evidence = None
        if known is not None:
            labels = self._label_lists(X, known)
            evidence = self._over_states(tags.encode(labels, self.classes_, graphs, "known"))
        answers = self._solve(params, graphs, inputs, evidence, joint)
        if joint:
            return [states // self.states_per_label for states in answers]
        return [
            b.reshape(len(b), len(self.classes_), self.states_per_label).sum(2) for b in answers
        ]

    def _solve(
        self, params: dict, graphs: list[Graph], inputs: list[dict], evidence: Any, joint: bool
    ) -> list[np.ndarray]:
        solve = functools.partial(
            predict_marginals, temperature=self.temperature, counting=self.counting
        )
        solve = functools.partial(predict, joint=True) if joint else solve
        answers: list = [None] * len(graphs)
        for ids, data, masks in on_rungs(graphs, inputs, evidence):
            for index, answer in zip(
                ids, solve(self._model, params, data, evidence=masks), strict=True
            ):
                answers[index] = answer[: graphs[index].num_variables]
        return answers

    def _predict_indices(
        self, X: Any, known: Any, forbidden: Any, joint: bool | None
    ) -> list[np.ndarray]:
        if joint is None:
            is_preferred = self._prefers_joint and self.states_per_label == 1
            joint = is_preferred or bool(forbidden) or self.temperature == 0
        answers = self._infer(X, known, forbidden, joint)
        return answers if joint else [marginals.argmax(1) for marginals in answers]

    def predict(
        self, X: Any, *, known: Any = None, forbidden: Any = None, joint: bool | None = None
    ) -> Any:
        """A list of labels for each example.

        Args:
            known: labels to hold fixed, in the form of y.
            forbidden: (first, second) pairs of labels that no edge may take.
            joint: True for the best labelling, False for each variable's likeliest label. The
                default is True on chains, at temperature 0 and with forbidden pairs.
        """
        return [
            self.classes_[i].tolist() for i in self._predict_indices(X, known, forbidden, joint)
        ]

    def predict_proba(self, X: Any, *, known: Any = None, forbidden: Any = None) -> Any:
        """For each example, (variables, classes) marginals in the order of `classes_`."""
        return self._infer(X, known, forbidden, joint=False)

    def _hits(self, X: Any, y: Any) -> list[list[bool]]:
        """For each example and each known label, whether the prediction fits it."""
        if any(map(tags.is_whole, labels := self._label_lists(X, y))):
            raise ValueError(
                "score needs a label or None for each variable, and not tags or Shares"
            )
        predicted = [self.classes_[i].tolist() for i in self._predict_indices(X, None, None, None)]
        labelling.check_counts(list(map(len, predicted)), labels, "y")
        pairs = (zip(*example, strict=True) for example in zip(predicted, labels, strict=True))
        return [
            [guess in labelling.options(label) for guess, label in own if label is not None]
            for own in pairs
        ]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the known labels that are predicted correctly."""
        return weighted_share(self._hits(X, y), sample_weight)

    def _state_names(self) -> list:
        labels = self.classes_.tolist()
        if self.states_per_label == 1:
            return labels
        return [(c, s) for c in labels for s in range(self.states_per_label)]

    def strongest_features(self, count: int = 10) -> list[tuple[Any, Any, float]]:
        """(feature, label, weight) for the weights of largest magnitude."""
        check_is_fitted(self)
        features = list(self.vocabulary_ or range(self.n_features_in_))
        return strongest(self.params_[UNARY], count, features, self._state_names())

    def _transitions(self) -> np.ndarray:
        tables = [
            w.reshape(-1, *w.shape[-2:]).sum(0)
            for name, w in self.params_.items()
            if name not in (UNARY, "bias")
        ]
        return np.mean(tables, 0)

    def strongest_transitions(self, count: int = 10) -> list[tuple[Any, Any, float]]:
        """(first label, second label, weight) likewise, on an edge whose features are all 1."""
        check_is_fitted(self)
        return strongest(self._transitions(), count, self._state_names(), self._state_names())
