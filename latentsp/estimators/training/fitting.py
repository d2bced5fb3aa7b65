"""Train an estimator's weights, and with `Votes` also the confusion matrices of their sources.

`Votes` are labels from several noisy sources. Weights are dicts of arrays, in which the key `UNARY`
has the (features, states) weights. They are trained with zero padding, for extra features and for
spare states that no labelling uses, so that similar fits reuse one compiled program.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse
from sklearn.utils import check_random_state

from latentsp.core.arrays import per_row, resize
from latentsp.core.status import Status, StatusWarning, is_bad_input, warn
from latentsp.estimators.features.rows import FeatureRows, Matrix
from latentsp.estimators.labels.encoding import EncodedLabels, StateSpace
from latentsp.estimators.labels.votes import VoteMatrix, confusion_matrices, describe_sources
from latentsp.estimators.linear import Weights
from latentsp.estimators.training.parameters import (
    ReparametrisedModel,
    pad_weights,
    trained_indices,
)
from latentsp.estimators.training.preparation import Targets, TrainingSetup, padded_if_cheap
from latentsp.graphs.graph import UNARY
from latentsp.learning.models import perturb
from latentsp.learning.running import Checks, run_in_stages
from latentsp.learning.trainer import Trainer

LARGE_FEATURE = 10  # The weights of a feature with larger values start with less noise.

# EM on votes trains briefly and loosely in each round, and to the user's tolerance in the last.
MAX_EM_ROUNDS = 12  # This bounds the time spent if the confusion matrices keep changing.
STEPS_PER_EM_ROUND = 25  # More steps fit the weights better to matrices that are about to change.
# The relative tolerance of a brief round. EM also ends once new confusion matrices gain less than
# this fraction of the objective.
EM_TOLERANCE = 1e-3

# These replace the usual advice for a status where that names options which an estimator lacks.
ADVICE = {
    Status.NOT_CONVERGED: "did not converge: raise max_steps, tolerance or regularization",
    Status.STALLED: (
        "training stopped short of an optimum, because no step lowers the objective: centre any "
        "feature that varies little about a large value, or raise tolerance; on a loopy graph, "
        'raise temperature or try counting="uniform"'
    ),
    Status.NOT_FINITE: "the objective is not finite: scale the features down",
}


class TrainedWeights(NamedTuple):
    """The result of training an estimator."""

    params: Weights
    objective: np.ndarray  # at the start and after each step
    status: Status
    sources: dict  # for each source of `Votes`, its estimated accuracy and confusion matrix

    def report(self) -> None:
        """Raise a `ValueError` if the input was bad, and warn of any other failure."""
        if is_bad_input(np.int32(self.status)):  # bad scores, labels or settings
            raise ValueError(f"fit: {self.status.advice}")
        if self.status != Status.OK:
            warn(f"fit: {ADVICE.get(self.status, self.status.advice)}", StatusWarning)


def _largest_magnitudes(features: Matrix) -> np.ndarray:
    """(features,) the largest absolute value in each column."""
    if not sparse.issparse(features):
        return abs(features).max(0, initial=0)
    largest = np.zeros(features.shape[1])
    np.maximum.at(largest, features.indices, abs(features.data))
    return largest


def _scaled_noise(noise: jax.Array, features: Matrix) -> np.ndarray:
    """Shrink the random weights of large features, whose scores would saturate the marginals."""
    divisors = np.maximum(_largest_magnitudes(features) / LARGE_FEATURE, 1)
    return np.asarray(noise) / per_row(divisors, noise)  # Each feature's divisor is broadcast.


class WeightTraining(NamedTuple):
    """Trains the weights. Its fields are what stays the same during one call of `fit`."""

    space: StateSpace  # the classes, their states and the temperature
    rows: FeatureRows  # the node features of all the examples
    make_setup: Callable[[FeatureRows, Targets], TrainingSetup]  # builds the model and data set
    constraints: Weights  # untrained scores of 0 and -inf: "forbidden" and "ends", or neither
    task_loss: Any  # None, a (states, states) matrix of costs, or a function of the labels
    is_trained: np.ndarray | None  # (features, states) which unary weights to train; None for all
    # For `partial_fit`: how much to add to `regularization` for each weight. If this is given, the
    # regulariser measures the distance from the last fit's weights, and not from zero.
    extra_regularization: Weights | None
    # The rest are the estimator's parameters of the same names.
    regularization: float
    norm: float
    l1: float
    counting: str | None
    progress: bool
    random_state: Any

    def _starting_weights(self, setup: TrainingSetup, previous: Weights | None) -> Weights:
        """The `previous` weights, or zeros, or noise if there are hidden states to set apart."""
        zeros = setup.zero_params  # the shapes of the weights, without padding
        if previous is not None:
            if jax.tree.map(np.shape, previous) != jax.tree.map(np.shape, zeros):
                raise ValueError(
                    "warm_start needs the same states and edge features as the last fit"
                )
            return previous
        seed = check_random_state(self.random_state).randint(2**31)
        if self.space.states_per_label == 1:
            return zeros
        features = {group: np.concatenate(x) for group, x in setup.edge_features.items()}
        features[UNARY] = self.rows.matrix
        noise = perturb(jax.random.key(seed), zeros)  # Gaussian noise in every array
        return noise | {name: _scaled_noise(noise[name], x) for name, x in features.items()}

    def _reparametrised(self, setup: TrainingSetup, start: Weights) -> ReparametrisedModel:
        """The model as a function of what the optimizer trains. `start` is already padded.

        That may be only the unary weights at `indices`, and may be a change from an `origin`.
        """
        shape, spare = start[UNARY].shape, setup.spare_states
        # "ends" is (2, states) and "forbidden" is (states, states). Only axes of states are padded.
        constraints = {
            name: np.pad(scores, ((0, 0 if name == "ends" else spare), (0, spare)))
            for name, scores in self.constraints.items()
        }
        indices = None if self.is_trained is None else trained_indices(self.is_trained, shape)
        origin = None if self.extra_regularization is None else start
        return ReparametrisedModel(setup.model, shape, indices, origin, constraints)

    def _trainer(
        self, setup: TrainingSetup, model: ReparametrisedModel, tolerance: float
    ) -> Trainer:
        """The options of `latentsp.train`, with regularisation and task loss padded to match."""
        regularization: float | dict = self.regularization
        if (extra := self.extra_regularization) is not None:
            # Broadcast to the weights' shapes, pad, and `select` the entries that are trained.
            per_weight = {name: setup.zero_params[name] + value for name, value in extra.items()}
            padded = pad_weights(per_weight, model.unary_shape[0], setup.spare_states)
            regularization = jax.tree.map(lambda c: c + self.regularization, model.select(padded))
        task_loss = self.task_loss
        # Sequences that lie end to end are separated by one more state. Added states cost nothing.
        if task_loss is not None and setup.has_separator:
            task_loss = np.pad(task_loss, (0, setup.spare_states + 1))
        return Trainer(
            model,
            temperature=self.space.temperature,
            counting=self.counting,
            task_loss=task_loss,
            regularization=regularization,
            norm=self.norm,
            l1=self.l1,
            tolerance=tolerance,
        )

    def run(
        self, targets: Targets, previous: Weights | None, max_steps: int, tolerance: float
    ) -> TrainedWeights:
        """Pad the weights, train them, and crop them again. `previous` gives a warm start."""
        num_features = self.rows.matrix.shape[1]
        if sparse.issparse(self.rows.matrix):  # Folds have vocabularies of different sizes.
            num_features = padded_if_cheap(num_features, self.space.num_states)
        setup = self.make_setup(self.rows.widened(num_features), targets)
        unpadded_start = self._starting_weights(setup, previous)
        start = pad_weights(unpadded_start, num_features, setup.spare_states)
        if len(self.space.classes) == 1:  # Every labelling is right, so the regulariser decides.
            zeros = {name: w.astype(np.float32) for name, w in setup.zero_params.items()}
            return TrainedWeights(zeros, np.zeros(1), Status.OK, {})

        model = self._reparametrised(setup, start)
        if model.origin is not None:  # The optimizer trains the change from `start`.
            start = jax.tree.map(np.zeros_like, start)
        trainer, checks = self._trainer(setup, model, tolerance), Checks(progress=self.progress)
        # This is the loop of `latentsp.train`, here with no state to resume and no random key.
        fit, _ = run_in_stages(
            trainer, model.select(start), setup.data, None, None, max_steps, checks
        )

        params = model.to_weights(jax.tree.map(np.array, fit.params))
        for group, fixed in (setup.fixed_edges or {}).items():  # edges that training left out
            params[group] = fixed.astype(params[group].dtype)
        params = {name: resize(w, setup.zero_params[name].shape) for name, w in params.items()}
        objective = np.array(fit.objective)[: int(fit.steps) + 1]
        return TrainedWeights(params, objective, Status(int(fit.status)), {})


def _consensus_counts(
    consensus: list[EncodedLabels], votes: VoteMatrix, space: StateSpace, weights: np.ndarray
) -> np.ndarray:
    """(sources, true classes, outcomes) counts of the votes, taking the consensus as the truth.

    An outcome is a class or an abstention. `weights` is (variables, 1), and holds the sample weight
    of each variable's example.
    """
    named = np.concatenate(list(map(space.likeliest_classes, consensus)))  # a mask of classes
    is_unknown = np.asarray(named.all(1))
    # Where no source names a class, the truth is likely a class that none of them ever names.
    never_named = ~named[~is_unknown].any(0)
    if never_named.any():
        named = np.where(is_unknown[:, None], never_named, named)
    return votes.expected_counts(weights * named / named.sum(1, keepdims=True))


def train_on_votes(
    training: WeightTraining,
    targets: Targets,
    params: Weights | None,
    max_steps: int,
    tolerance: float,
    votes: VoteMatrix,
    marginals: Callable[[Weights, list[EncodedLabels]], list[np.ndarray]],
) -> TrainedWeights:
    """EM: in turn, train the weights on the votes, and re-estimate the sources' confusion matrices.

    Both halves lower the same objective, the negative log-likelihood of the votes.

    Args:
        training: trains the weights on given labels.
        targets: has the consensus of the votes, which gives the first confusion matrices.
        params: the weights to start from, or None.
        max_steps, tolerance: the training steps of all rounds together, and the last's tolerance.
        votes: all the examples' votes.
        marginals: gives each example's (variables, states) marginals, from weights and labels.
    """
    space = training.space
    variable_weights = np.repeat(targets.weights, np.diff(votes.starts))[:, None]
    counts = _consensus_counts(targets.labels, votes, space, variable_weights)
    objective, is_last = np.zeros(0, np.float32), False
    for round_number in range(1, MAX_EM_ROUNDS + 1):
        confusion = confusion_matrices(counts)
        labels = space.with_votes(targets.labels, votes, confusion)  # the votes' likelihoods
        steps_left = max_steps - max(len(objective) - 1, 0)
        is_last = is_last or round_number == MAX_EM_ROUNDS or steps_left <= STEPS_PER_EM_ROUND
        limits = (steps_left, tolerance) if is_last else (STEPS_PER_EM_ROUND, EM_TOLERANCE)
        trained = training.run(targets._replace(labels=labels), params, *limits)
        params = trained.params
        # Only the first round's starting value is kept, so that each later value is one step.
        objective = np.append(objective, trained.objective[0 if round_number == 1 else 1 :])
        if is_last or trained.status >= Status.INTERRUPTED:  # Higher statuses are failures.
            break
        beliefs = space.class_marginals(np.concatenate(marginals(params, labels)))
        counts = votes.expected_counts(variable_weights * beliefs)
        # The new matrices raise the expected log-likelihood of the votes by this much.
        gain = (counts * np.log(confusion_matrices(counts) / confusion)).sum()
        # The objective is the temperature times a negative log-likelihood, so scale the gain too.
        is_last = gain * (space.temperature or 1) < EM_TOLERANCE * abs(objective[-1])
    sources = describe_sources(votes.sources, counts, space.classes.tolist())
    return TrainedWeights(trained.params, objective, trained.status, sources)
