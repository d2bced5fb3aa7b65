"""Read the parameters `class_weight` and `task_loss`, which say how much each mistake matters."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from latentsp.estimators.labels.encoding import StateSpace


def read_class_weight(
    class_weight: Any, classes: np.ndarray, masks: Iterable[np.ndarray], sample_weights: np.ndarray
) -> np.ndarray:
    """(classes,) weights. `masks` has each example's (variables, classes) allowed classes.

    "balanced" makes a class's weight inversely proportional to its count. Only labels that name a
    single class are counted, each with the sample weight of its example.
    """
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        counts_by_example = np.array([mask[mask.sum(1) == 1].sum(0) for mask in masks], float)
        counts = sample_weights @ counts_by_example
        mean = counts.sum() / max(np.count_nonzero(counts), 1)
        return np.divide(mean, counts, out=np.ones_like(counts), where=counts > 0)
    if hasattr(class_weight, "to_dict"):  # a pandas Series
        class_weight = class_weight.to_dict()
    if not isinstance(class_weight, Mapping):
        raise ValueError(f'class_weight must be None, "balanced" or a dict; got {class_weight!r}')
    weights = np.array([class_weight.get(c, 1.0) for c in classes.tolist()], float)
    if not ((weights > 0) & (weights < np.inf)).all():
        raise ValueError("class weights must be positive and finite")
    return weights


def read_task_loss(
    task_loss: Any, class_weights: np.ndarray, space: StateSpace
) -> np.ndarray | None:
    """(true states, predicted states) costs, with each row scaled by its class's weight.

    If `class_weights` is (variables, classes), there is one such matrix for each variable. Without
    a task loss the result is None. `space` holds the classes and the temperature, and its
    `per_state` repeats each class's costs for all the hidden states of that class.
    """
    if task_loss is None:
        if space.temperature == 0:
            raise ValueError(
                'temperature 0 needs a task_loss, such as "hamming": without one, zero '
                "weights are optimal"
            )
        return None
    size = len(space.classes)
    is_hamming = isinstance(task_loss, str) and task_loss == "hamming"
    costs: Any = 1 - np.eye(size) if is_hamming else task_loss
    if np.shape(costs) != (size, size):
        raise ValueError(f'task_loss must be None, "hamming" or a matrix of shape {(size, size)}')
    if hasattr(costs, "iloc"):  # A frame is read by class name, or by position if it has no names.
        names = space.classes.tolist()
        if set(costs.index) == set(costs.columns) == set(names):
            costs = costs.loc[names, names]
        elif not list(costs.index) == list(costs.columns) == list(range(size)):
            raise ValueError(f"the rows and columns of task_loss must be the classes, {names}")
    return space.per_state(class_weights[..., None] * np.asarray(costs), (-2, -1))
