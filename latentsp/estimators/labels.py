"""Labels as users have them: any hashable value, None for unknown, a set for "one of these"."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np


def options(label: Any) -> Iterable:
    """The classes that a label names; none if it is unknown."""
    if isinstance(label, set | frozenset):
        if not label:
            raise ValueError("a label is an empty set; use None for an unknown label")
        return label
    if isinstance(label, float | np.floating) and not np.isfinite(label):
        raise ValueError(f"a label is {label}; use None for an unknown label")
    return () if label is None else (label,)


def as_list(labels: Any) -> list:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise ValueError(f"expected a label for each row of an example; got {labels!r}")
    return labels.tolist() if hasattr(labels, "tolist") else list(labels)


def check_counts(sizes: list[int], examples: Sequence[list], name: str) -> None:
    if len(sizes) != len(examples):
        raise ValueError(f"X has {len(sizes)} examples and {name} has {len(examples)}")
    for index, (size, labels) in enumerate(zip(sizes, examples, strict=True)):
        if size != len(labels):
            raise ValueError(
                f"example {index} needs {size} labels and {name} has {len(labels)}; give one for "
                "each, with None for unknown"
            )


def find_classes(examples: Sequence[list]) -> np.ndarray:
    found = list(
        dict.fromkeys(c for labels in examples for label in labels for c in options(label))
    )
    if not found:
        raise ValueError("every label is unknown, so there is nothing to learn")
    try:
        found.sort()
    except TypeError:
        found.sort(key=repr)
    if {type(c) for c in found} in ({int}, {str}, {bool}, {float}):
        return np.array(found)
    return np.fromiter(found, object, len(found))


def encode_labels(examples: Sequence[list], classes: np.ndarray) -> list[np.ndarray]:
    """For each example, a (rows, classes) mask of what its labels allow."""
    index = {c: i for i, c in enumerate(classes.tolist())}
    masks = []
    for number, labels in enumerate(examples):
        mask = np.zeros((len(labels), len(classes)), bool)
        for row, label in enumerate(labels):
            mask[row] = label is None
            for c in options(label):
                if c not in index:
                    raise ValueError(
                        f"example {number}, row {row}: the label {c!r} is not one of the fitted "
                        "classes"
                    )
                mask[row, index[c]] = True
        masks.append(mask)
    return masks


def class_weights(option: Any, classes: np.ndarray, masks: Sequence[np.ndarray]) -> np.ndarray:
    if option is None:
        return np.ones(len(classes))
    if isinstance(option, str) and option == "balanced":
        counts = np.maximum(sum(mask[mask.sum(1) == 1].sum(0) for mask in masks), 1)
        return counts.mean() / counts
    if not isinstance(option, Mapping):
        raise ValueError(f'class_weight must be None, "balanced" or a dict; got {option!r}')
    if unknown := set(option) - set(classes.tolist()):
        raise ValueError(f"class_weight names {unknown.pop()!r}, which is not a class")
    weights = np.array([option.get(c, 1.0) for c in classes.tolist()], float)
    if not ((weights > 0) & (weights < np.inf)).all():
        raise ValueError("class weights must be positive and finite")
    return weights
