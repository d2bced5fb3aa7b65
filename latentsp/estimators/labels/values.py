"""Read the label of one variable, and turn lists of such labels into masks over the classes.

A user gives a label as a class (any hashable value), a set of candidate classes, a dict of their
probabilities, or a missing value for "unknown".
"""

import itertools
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentsp.core.containers import by_position

VariableLabel = Any  # once read: a class, a frozenset of classes, a `SoftLabel`, or None if unknown
IGNORE_INDEX = -100  # PyTorch and Hugging Face mark an unknown label with this.
SUM_TOLERANCE = 0.02  # Probabilities written with few digits may miss a sum of 1 by this much.


@dataclass(frozen=True)
class SoftLabel:
    """A checked dict of probabilities. The classes that it omits divide the remainder equally."""

    classes: tuple
    probabilities: tuple[float, ...]

    @classmethod
    def of(cls, given: Mapping) -> "SoftLabel":
        classes, values = tuple(map(_read_label, given)), tuple(given.values())
        are_in_range = all(isinstance(p, numbers.Real) and 0 <= float(p) <= 1 for p in values)
        are_probabilities = are_in_range and 0 < sum(values) <= 1 + SUM_TOLERANCE
        if not are_probabilities or not all(map(is_one_class, classes)):
            raise ValueError(
                f"a label is {given!r}; a dict must give classes their probabilities, which are "
                "from 0 to 1 and sum to 1"
            )
        return cls(classes, tuple(map(float, values)))

    def likelihoods(self, class_index: dict) -> np.ndarray:
        """(classes,) probabilities in the order of `class_index`, scaled so that the largest is 1.

        Any other scale would add a constant to the training objective, and so loosen its relative
        tolerance.
        """
        remainder = 1 - sum(self.probabilities)
        num_omitted = len(class_index) - len(self.classes)
        if remainder > SUM_TOLERANCE and not num_omitted:
            raise ValueError(
                f"the probabilities of all the classes sum to {1 - remainder:g}, not to 1"
            )
        of_omitted = remainder / num_omitted if remainder > SUM_TOLERANCE else 0.0
        likelihoods = np.full(len(class_index), of_omitted)
        likelihoods[[class_index[c] for c in self.classes]] = self.probabilities
        return likelihoods / likelihoods.max()


def is_one_class(label: VariableLabel) -> bool:
    """Whether a label is a single class, and not unknown, a set or probabilities."""
    return label is not None and not isinstance(label, frozenset | SoftLabel)


def _read_label(label: Any) -> VariableLabel:
    """Check a user's label. NumPy scalars become Python values, and missing values become None."""
    if isinstance(label, Mapping):
        return SoftLabel.of(label)
    if hasattr(label, "tolist"):
        label = label.tolist()
    if isinstance(label, list) and len(label) == 1:  # a row of a (variables, 1) array
        return _read_label(label[0])
    if isinstance(label, Set):
        if not label or None in (classes := frozenset(map(_read_label, label))):
            raise ValueError(
                "a label is an empty set, or holds a missing value; use None for unknown"
            )
        return classes
    if not isinstance(label, Hashable) or (isinstance(label, float) and abs(label) == np.inf):
        raise ValueError(
            f"a label is {label!r}; give one value, None for unknown, or a set of candidates"
        )
    equals_itself = label == label  # This is False for NaN and NaT, and NA for pandas' NA.
    return label if equals_itself is True or equals_itself is np.True_ else None


def as_label_list(labels: Any) -> list[VariableLabel]:
    """Check one example's labels, which may be in any ordered container."""
    if isinstance(labels, str | Mapping | Set) or not isinstance(labels, Iterable):
        raise ValueError(f"expected a label for each row of an example; got {labels!r}")
    labels = by_position(labels)  # A Series becomes an array or a list, and an iterator a list.
    items = labels.tolist() if hasattr(labels, "tolist") else labels
    # Strings and integers are the common case, and need no check.
    checked = [x if type(x) is str or type(x) is int else _read_label(x) for x in items]
    if IGNORE_INDEX in checked:
        raise ValueError(
            f"a label is {IGNORE_INDEX}, which other libraries take as unknown; give None for "
            "unknown, or another name to that class"
        )
    return checked


def candidates(label: VariableLabel) -> Iterable:
    """The classes that a label names. An unknown label names none."""
    if isinstance(label, SoftLabel):
        return label.classes
    if isinstance(label, frozenset):
        return label
    return () if label is None else (label,)


def hardened(label: VariableLabel) -> VariableLabel:
    """Replace a soft label by its likeliest class, or by the set of the classes that tie."""
    if not isinstance(label, SoftLabel):
        return label
    largest = max(label.probabilities)
    best = [c for c, p in zip(label.classes, label.probabilities, strict=True) if p == largest]
    return best[0] if len(best) == 1 else frozenset(best)


def check_label_counts(sizes: list[int], examples: Sequence[list], name: str) -> None:
    """Check that example i has `sizes[i]` labels. Errors call the labels' argument `name`."""
    if len(sizes) != len(examples):
        raise ValueError(f"X has {len(sizes)} examples and {name} has {len(examples)}")
    for index, (size, labels) in enumerate(zip(sizes, examples, strict=True)):
        if size != len(labels):
            raise ValueError(
                f"example {index} needs {size} labels and {name} has {len(labels)}; give one for "
                "each, with None for unknown"
            )


def sorted_classes(label_lists: Sequence[list[VariableLabel]]) -> np.ndarray:
    """Every class that these labels name, in order."""
    distinct = dict.fromkeys(itertools.chain.from_iterable(label_lists))
    classes = list(dict.fromkeys(c for label in distinct for c in candidates(label)))
    if not classes:
        raise ValueError("every label is unknown, so there is nothing to learn")
    try:
        classes.sort()
    except TypeError:  # They cannot be compared, as with a mix of numbers and strings.
        classes.sort(key=repr)
    if {type(c) for c in classes} in ({int}, {str}, {bool}, {float}, {int, float}):
        return np.array(classes)
    # `np.array` would turn mixed types into strings, and tuples into a second axis.
    return np.fromiter(classes, object, len(classes))


def _class_row(label: VariableLabel, class_index: dict) -> np.ndarray:
    """(classes,): a soft label's likelihoods, or a mask of the classes that a label allows."""
    if unseen := [c for c in candidates(label) if c not in class_index]:
        raise ValueError(f"the label {unseen[0]!r} is not one of the fitted classes")
    if isinstance(label, SoftLabel):
        return label.likelihoods(class_index)
    named = [class_index[c] for c in candidates(label)]
    allowed = np.zeros(len(class_index), bool)
    allowed[named or slice(None)] = True  # An unknown label allows every class.
    return allowed


def class_masks(examples: Sequence[list[VariableLabel]], classes: np.ndarray) -> list[np.ndarray]:
    """For each example, a (variables, classes) mask of the classes that its labels allow.

    If any label is soft, every example gets float likelihoods instead, with 1 for "allowed".
    """
    class_index = {c: i for i, c in enumerate(classes.tolist())}
    labels = list(itertools.chain.from_iterable(examples))
    starts = np.cumsum([0, *map(len, examples)])
    # Each distinct label is converted once, to a row that the variables then look up by its code.
    codes = {label: code for code, label in enumerate(dict.fromkeys(labels))}
    rows = [np.zeros(len(classes), bool)] * max(len(codes), 1)
    for label, code in codes.items():
        try:
            rows[code] = _class_row(label, class_index)
        except ValueError as error:
            first = labels.index(label)
            example = starts.searchsorted(first, "right") - 1
            raise ValueError(f"example {example}, row {first - starts[example]}: {error}") from None
    masks = np.array(rows)[np.fromiter(map(codes.__getitem__, labels), int, len(labels))]
    return [masks[start:stop] for start, stop in itertools.pairwise(starts.tolist())]
