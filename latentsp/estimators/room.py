"""Pad small jobs to the ladder, so that fits on folds of the same data share one compilation."""

from typing import NamedTuple

import numpy as np

from latentsp.core.ladder import rung
from latentsp.data.batches import Dataset
from latentsp.data.mapping import ModelFunction
from latentsp.graphs.graph import UNARY

SMALL = 2**21  # entries of work in a step; beyond this, padding costs more than compiling does


def with_room(size: int, work_of_each: int) -> int:
    """The next rung, if the job is small."""
    return rung(size) if rung(size) * work_of_each <= SMALL else size


class Job(NamedTuple):
    """A training set, and a model whose weights may have spare features and states."""

    model: ModelFunction
    data: Dataset
    zeros: dict[str, np.ndarray]  # the weights, with nothing spare
    edge_inputs: dict[str, list]  # each example's edge features, by group
    spare_states: int = 0
    is_packed: bool = False


def grown(params: dict, features: int, spare_states: int) -> dict:
    """With zeros for the spare features and states. Only a chain's weights have spare states."""
    padded = {name: np.pad(w, (0, spare_states)) for name, w in params.items() if name != UNARY}
    more = (0, features - len(params[UNARY])), (0, spare_states)
    return padded | {UNARY: np.pad(params[UNARY], more)}
