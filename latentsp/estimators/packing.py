"""Lay sequences end to end on chains of one length, so that training does no work on padding.

After each sequence comes a *break*: a position that is held in one more state, which scores 0 and
whose transitions score 0. The sequences on a chain are therefore independent.
"""

import bisect
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from latentsp.core.arrays import resize, take
from latentsp.core.ladder import power_of_two, rung
from latentsp.data.batches import Dataset
from latentsp.data.dataset import dataset
from latentsp.data.mapping import ModelFunction
from latentsp.data.sparse import SparseRows, row_width, sparse_rows
from latentsp.estimators.features import Rows
from latentsp.estimators.room import with_room
from latentsp.graphs.builders import chain
from latentsp.graphs.graph import UNARY

SHORTEST, USUAL = 16, 128  # lengths of the chains


@dataclass(frozen=True)
class WithBreaks:
    model: ModelFunction

    def __call__(self, params: dict, x: dict) -> dict:
        potentials = self.model(params, x)
        unary, is_break = jnp.pad(potentials[UNARY], ((0, 0), (0, 1))), x["is_break"][:, None]
        is_extra = (np.arange(unary.shape[1]) == unary.shape[1] - 1)[None]
        unary = jnp.where(is_break == is_extra, unary, -jnp.inf)
        return {UNARY: unary, "edges": jnp.pad(potentials["edges"], (0, 1))}


def _chains(rows: Rows, weights: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """(chains, length) rows, with -1 for a break; and the weight of each chain's sequences.

    A chain takes the longest sequence that still fits, until none does.
    """
    sizes, groups = rows.sizes, dict[float, list[tuple[int, int]]]()
    for size, start, weight in sorted(
        zip(sizes, rows.ends.tolist(), weights.tolist(), strict=False)
    ):
        if size and weight:
            groups.setdefault(weight, []).append((size, start))
    usual = min(USUAL, power_of_two((rows.ends[-1] + len(sizes)) // max(len(groups), 1)))
    length, chains, own_weights = max(SHORTEST, usual, rung(max(sizes))), [], []
    for weight, waiting in groups.items():
        while waiting:
            places, used = np.full(length, -1), 0
            while fitting := bisect.bisect(waiting, (length - used + 1,)):
                size, start = waiting.pop(fitting - 1)
                places[used : used + size] = np.arange(start, start + size)
                used += size + 1
            chains.append(places)
            own_weights.append(weight)
    return np.array(chains, int).reshape(-1, length), own_weights


def packed(rows: Rows, masks: np.ndarray, weights: np.ndarray, offset: np.ndarray) -> Dataset:
    """Examples for `WithBreaks`. The states beyond the masks' are spare: `offset` is -inf there."""
    places, own_weights = _chains(rows, weights)
    states = len(offset) + 1
    length = places.shape[1]
    places = resize(places, [-(-with_room(max(places.size, 1), 2 * states) // length)], -1)
    if sparse.issparse(rows.matrix):
        width = row_width(rows.matrix)
        x = sparse_rows(rows.matrix, -(-width // 4) * 4)
        features = SparseRows(take(x.columns, places), take(x.values, places), x.num_columns)
    else:
        features = take(rows.matrix, places)
    if (masks.sum(1) == 1).all() and masks.shape[1] > 1:
        labels = take(masks.argmax(1), places, states - 1)
    else:
        labels = take(
            resize(masks, (len(masks), states)) | masks.all(1, keepdims=True), places, True
        )
    inputs = {UNARY: features, "is_break": places < 0, "offset": np.tile(offset, (len(places), 1))}
    own_weights += [0] * (len(places) - len(own_weights))
    return dataset(chain(length, states), inputs, labels, own_weights)
