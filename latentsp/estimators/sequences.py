"""What the estimators on sequences share: they train on sequences that are packed end to end.

Padding every sequence to the longest would waste work, so several sequences are laid on each chain
of one fixed length. After each sequence comes a *separator*: a position that is held in one extra
state, whose unary score and transitions are all 0. The sequences on a chain are thus independent.
"""

import bisect
import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from latentsp.core.arrays import resize, take
from latentsp.core.sizes import padded_size, power_of_two
from latentsp.data.batches import Dataset
from latentsp.data.dataset import dataset
from latentsp.data.mapping import ModelFunction
from latentsp.data.sparse import SparseRows, row_width, sparse_rows
from latentsp.estimators.base import BaseCRF, GraphsAndInputs
from latentsp.estimators.features.reading import ListedX, check_rows, list_examples
from latentsp.estimators.features.rows import FeatureRows, Matrix
from latentsp.estimators.labels.encoding import EncodedLabels, stacked_scores
from latentsp.estimators.labels.shares import is_example_level
from latentsp.estimators.linear import Inputs, Weights
from latentsp.estimators.training.preparation import Targets, TrainingSetup, padded_if_cheap
from latentsp.graphs.builders import chain
from latentsp.graphs.graph import UNARY
from latentsp.model.evidence import as_label, is_plain
from latentsp.model.likelihood import Likelihood
from latentsp.model.shares import Shares

EXACT_ON_CHAINS = (None, "trw", "bethe")  # the counting numbers that are exact on a chain
MIN_CHAIN_LENGTH = 16  # Tiny data sets all get this length, and so reuse one compiled program.
# Longer chains leave fewer positions unused, but have more positions to visit one after another.
USUAL_CHAIN_LENGTH = 128
ROW_WIDTH_MULTIPLE = (
    4  # Sparse rows are padded to a multiple of this, so that folds have one shape.
)
WORK_PER_STATE = 2  # the rough work of training on one state of one position, for padding decisions


@dataclass(frozen=True)
class SeparatedModel:
    """Extends a model on chains by the separator state, which comes after all the other states.

    A model maps weights and inputs to (positions, states) unary scores and a table of transitions.
    """

    model: ModelFunction

    def __call__(self, params: Weights, x: Inputs) -> dict:
        potentials = self.model(params, x)
        unary = jnp.pad(potentials[UNARY], ((0, 0), (0, 1)))
        is_separator_state = (np.arange(unary.shape[1]) == unary.shape[1] - 1)[None]
        # A separator must take the separator state, and no other position may take it.
        unary = jnp.where(x["is_separator"][:, None] == is_separator_state, unary, -jnp.inf)
        return {UNARY: unary, "edges": jnp.pad(potentials["edges"], (0, 1))}


def _pack(rows: FeatureRows, weights: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """Lay the sequences on chains. Each chain takes the longest that still fits, until none does.

    A chain has one sample weight, so only sequences of equal weight can lie on the same chain.

    Returns:
        The (chains, length) row of features at each position, with -1 for a separator; and each
        chain's weight.
    """
    sizes = rows.sizes  # the sequences' lengths; `rows.starts` has each one's first row
    sequences = zip(sizes, rows.starts[:-1].tolist(), weights.tolist(), strict=True)
    by_weight: dict[float, list[tuple[int, int]]] = {}  # sorted lists of (size, first row)
    for size, start, weight in sorted(sequences):
        if size and weight:
            by_weight.setdefault(weight, []).append((size, start))
    # A chain need not be longer than the sequences of one weight are together, with separators.
    positions_per_weight = (rows.starts[-1] + len(sizes)) // max(len(by_weight), 1)
    preferred_length = min(USUAL_CHAIN_LENGTH, power_of_two(positions_per_weight))
    # The longest sequence must fit. Its length is rounded up, so that similar fits have one shape.
    length = max(MIN_CHAIN_LENGTH, preferred_length, padded_size(max(sizes)))

    chains, chain_weights = [], []
    for weight, waiting in by_weight.items():
        while waiting:
            row_at, used = np.full(length, -1), 0
            # Bisection counts the waiting sequences whose size is at most the free length.
            while num_fitting := bisect.bisect(waiting, (length - used + 1,)):
                size, start = waiting.pop(num_fitting - 1)
                row_at[used : used + size] = np.arange(start, start + size)
                used += size + 1  # The extra position is the separator.
            chains.append(row_at)
            chain_weights.append(weight)
    return np.array(chains, int).reshape(-1, length), chain_weights


def _packed_features(matrix: Matrix, row_at: np.ndarray) -> np.ndarray | SparseRows:
    """The rows of `matrix` at the (chains, length) indices `row_at`, with zeros for index -1."""
    if not sparse.issparse(matrix):
        return take(matrix, row_at)
    width = math.ceil(row_width(matrix) / ROW_WIDTH_MULTIPLE) * ROW_WIDTH_MULTIPLE
    padded = sparse_rows(matrix, width)  # (rows, width) arrays of column indices and values
    return SparseRows(take(padded.columns, row_at), take(padded.values, row_at), padded.num_columns)


def _packed_labels(
    labels: list[EncodedLabels], row_at: np.ndarray, num_states: int
) -> np.ndarray | Likelihood:
    """The labels at the (chains, length) indices `row_at`, where index -1 is a separator.

    `num_states` includes any unused states that pad the real ones, and last the separator state.
    """
    # (rows, states): the states that the labels allow.
    masks = np.concatenate([as_label(encoded)._states() for encoded in labels])
    are_hard = all(map(is_plain, labels))  # Otherwise some are a `Likelihood` of log-scores.
    if are_hard and (masks.sum(1) == 1).all() and masks.shape[1] > 1:
        # Every position has one known state. Label the separators too, so that nothing is hidden.
        # `take` indexes the first axis, and gives its last argument where the index is -1.
        return take(masks.argmax(1), row_at, num_states - 1)
    # An unknown label allows the added states too, so that it still counts as unknown. Separators
    # are left unknown, since the model holds them in their state.
    shape, is_unknown = (len(masks), num_states), masks.all(1, keepdims=True)
    allowed = take(resize(masks, shape) | is_unknown, row_at, fill=True)
    if are_hard:
        return allowed
    scores = take(resize(stacked_scores(labels), shape, -np.inf), row_at)
    return Likelihood(np.where(allowed, scores, -np.inf))


def _packed_dataset(rows: FeatureRows, targets: Targets, spare_states: int) -> Dataset:
    """The packed sequences, for a `SeparatedModel` with `spare_states` unused states as padding."""
    # `targets.offset` is added to each state's unary score. Padding it with -inf keeps the spare
    # states out of every labelling.
    offset = resize(targets.offset, [len(targets.offset) + spare_states], -np.inf)
    num_states = len(offset) + 1  # with the separator state
    row_at, weights = _pack(rows, targets.weights)
    length = row_at.shape[1]
    # Pad a small data set with chains that hold only separators, and have weight 0.
    num_positions = padded_if_cheap(max(row_at.size, 1), WORK_PER_STATE * num_states)
    num_chains = math.ceil(num_positions / length)
    row_at = resize(row_at, [num_chains], -1)
    weights += [0] * (num_chains - len(weights))

    inputs = {
        UNARY: _packed_features(rows.matrix, row_at),
        "is_separator": row_at < 0,
        "ends": take(rows.end_flags(), row_at, fill=False),
        "offset": np.tile(offset, (num_chains, 1)),
    }
    shares = targets.shares  # bounds on the fraction of all the positions in each state
    if shares is not None:  # The added states are unbounded, and separators count for nothing.
        at_least = resize(shares.at_least, [num_states])
        at_most = resize(shares.at_most, [num_states], 1)
        shares = Shares(None, at_least, at_most, sizes=row_at >= 0)  # None: it holds no labels.
    labels = _packed_labels(targets.labels, row_at, num_states)
    return dataset(chain(length, num_states), inputs, labels, weights, shares=shares)


class SequenceCRF(BaseCRF):
    """A CRF whose examples are sequences of feature rows, each modelled by a chain.

    Apart from `_spare_states`, its methods override hooks that `BaseCRF` calls.
    """

    def _listed(self, X: Any) -> ListedX:
        """Check X, and return a list with each sequence's rows of features."""
        return [check_rows(index, rows) for index, rows in enumerate(list_examples(X))]

    def _examples(self, X: ListedX, rows: FeatureRows, is_training: bool) -> GraphsAndInputs:
        """Each sequence's chain, and its (length, features) matrix as the model's input."""
        return [chain(n, self._num_states) for n in rows.sizes], [{UNARY: x} for x in rows.split()]

    def _spare_states(self, rows: FeatureRows) -> int:
        """How many unused states to add in training, so that similar fits have the same shapes."""
        return 0

    def _training_setup(self, X: ListedX, rows: FeatureRows, targets: Targets) -> TrainingSetup:
        """The model and data set to train on, packed unless that would change the objective."""
        # A set of tags, or bounds on the classes' shares, describes one sequence, and so needs it
        # to have a chain to itself. Inexact counting numbers, such as "uniform", would also count
        # the edges to the separators.
        if any(map(is_example_level, targets.labels)) or self.counting_ not in EXACT_ON_CHAINS:
            return super()._training_setup(X, rows, targets)
        spare_states = self._spare_states(rows)
        return TrainingSetup(
            model=SeparatedModel(self._model),
            data=_packed_dataset(rows, targets, spare_states),
            # Any chain will do here, since the weights' shapes do not depend on its length.
            zero_params=self._zero_params(chain(2, self._num_states), {}),
            edge_features={},
            spare_states=spare_states,
            has_separator=True,
        )
