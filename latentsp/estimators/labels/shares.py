"""Read bounds on the classes' shares. A class's share is the fraction of variables in that class.

One example is bounded by a `Shares` object, or by a set of tags, which are the classes that occur
in it. The whole training set is bounded by the parameter `class_shares`. A user may give bounds in
a dict by class, whereas `train` takes `Shares` with arrays in the order of the classes.

`Shares` has four optional fields: the variables' `labels`, the bounds `at_least` and `at_most`, and
`sizes`, which says how much each variable counts, such as a superpixel's area.
"""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from latentsp.estimators.labels.values import as_label_list, is_one_class
from latentsp.model.evidence import is_plain
from latentsp.model.shares import Shares

ShareIntervals = dict[Any, tuple[float, float]]  # class -> its (lowest, highest) share
ROUNDING_SLACK = 1e-5  # Bounds count as feasible if they miss by no more than this.


def is_example_level(labels: object) -> bool:
    """Whether this is a set of tags or `Shares`, which describes an example as a whole."""
    return isinstance(labels, set | frozenset | Shares)


def _has_numeric_labels(shares: Shares) -> bool:
    """Whether `shares.labels` holds state numbers (-1 for unknown) or a mask, not class names."""
    if any(isinstance(bounds, Mapping) for bounds in (shares.at_least, shares.at_most)):
        return False
    return shares.labels is None or np.asanyarray(shares.labels).dtype.kind in "biu"


def flatten_shares(shares: Shares, flatten: Callable[[Any], list]) -> Shares:
    """Flatten `shares.labels` and `shares.sizes`, which may have the shape of an image.

    Numeric labels stay an array. Labels that name classes become a list, by `flatten`.
    """
    if shares.at_least is None and shares.at_most is None:
        raise ValueError("Shares in y need at_least or at_most, with a share for each class")
    labels = shares.labels
    if not is_plain(labels):  # It is an object such as a `Likelihood`, and not an array or a list.
        raise ValueError("in an estimator, give a soft label as a dict of probabilities")
    if labels is not None and _has_numeric_labels(shares):
        labels = np.asanyarray(labels)
        labels = labels.reshape(-1, labels.shape[-1]) if labels.dtype == bool else labels.ravel()
    elif labels is not None:
        labels = flatten(labels)
    sizes = None if shares.sizes is None else np.asanyarray(shares.sizes).ravel()
    return replace(shares, labels=labels, sizes=sizes)


def named_classes(given: set | frozenset | Shares) -> list:
    """The tags of a set, or the classes and labels that flattened `Shares` gives by name."""
    if not isinstance(given, Shares):
        return as_label_list(list(given))
    dicts = [bounds for bounds in (given.at_least, given.at_most) if isinstance(bounds, Mapping)]
    bounded = as_label_list([c for bounds in dicts for c in bounds])
    return bounded + (given.labels if isinstance(given.labels, list) else [])


def count_numbered_classes(given: object) -> int:
    """The number of classes, if `given` is `Shares` with an array of bounds; otherwise 0."""
    both = (given.at_least, given.at_most) if isinstance(given, Shares) else ()
    arrays = [bounds for bounds in both if bounds is not None and not isinstance(bounds, Mapping)]
    return max(map(np.size, arrays), default=0)


def _in_class_order(bounds: Any, classes: list, default: float) -> Any:
    """Turn a dict by class into a list. An array or None is returned as it is."""
    if not isinstance(bounds, Mapping):
        return bounds
    if unseen := [c for c in bounds if c not in classes]:
        raise ValueError(f"{unseen[0]!r} is not one of the fitted classes")
    return [bounds.get(c, default) for c in classes]


def as_shares(given: set | frozenset | Shares, classes: np.ndarray, encoded_labels: Any) -> Shares:
    """Convert tags, or `Shares` that names classes, to `Shares` in the order of `classes`.

    If `given.labels` is a list of names, it is replaced by `encoded_labels`: their mask or
    `Likelihood`.
    """
    names = classes.tolist()
    if not isinstance(given, Shares):
        # Each tagged class gets a least share, and every other class is ruled out.
        return Shares.from_tags(_in_class_order(dict.fromkeys(given, True), names, default=False))
    if isinstance(given.labels, np.ndarray) and given.labels.dtype != bool:
        if names != list(range(len(names))):
            raise ValueError(f"Shares with integer labels need classes from 0, not {names}")
    elif isinstance(given.labels, list):
        given = replace(given, labels=encoded_labels)
    low, high = _in_class_order(given.at_least, names, 0), _in_class_order(given.at_most, names, 1)
    return replace(given, at_least=low, at_most=high)


def read_class_shares(class_shares: Any) -> ShareIntervals:
    """Check the parameter `class_shares`. A single share s becomes the interval (s, s)."""
    if class_shares is None:
        return {}
    if hasattr(class_shares, "to_dict"):  # a pandas Series
        class_shares = class_shares.to_dict()
    if not isinstance(class_shares, Mapping):
        raise ValueError(f'class_shares must be a dict such as {{"O": 0.8}}; got {class_shares!r}')
    intervals = {}
    for name, given in zip(as_label_list(list(class_shares)), class_shares.values(), strict=True):
        pair = tuple(given) if np.ndim(given) == 1 else (given, given)
        are_numbers = len(pair) == 2 and all(isinstance(x, numbers.Real) for x in pair)
        if not (are_numbers and 0 <= pair[0] <= pair[1] <= 1 and is_one_class(name)):
            raise ValueError(
                f"class_shares[{name!r}] must be a share from 0 to 1, or a (low, high) pair of "
                f"them; got {given!r}"
            )
        intervals[name] = float(pair[0]), float(pair[1])
    return intervals


def training_set_shares(
    intervals: ShareIntervals, classes: np.ndarray, masks: list[np.ndarray], weights: np.ndarray
) -> Shares | None:
    """The intervals as `Shares` of the whole training set, or None if there are no intervals.

    `masks` has each example's (variables, classes) allowed classes, and `weights` its sample
    weight. An interval that these labels make impossible raises a `ValueError`.
    """
    if not intervals:
        return None
    allowed = np.concatenate(masks)
    forced = allowed & (allowed.sum(1) == 1)[:, None]  # where a label allows only one class
    variable_weights = np.repeat(weights, list(map(len, masks)))
    most = variable_weights @ allowed / variable_weights.sum()
    least = variable_weights @ forced / variable_weights.sum()
    low, high = np.array([intervals.get(c, (0, 1)) for c in classes.tolist()], float).T
    is_impossible = (low > most + ROUNDING_SLACK) | (high < least - ROUNDING_SLACK)
    if is_impossible.any():
        k = is_impossible.argmax()
        raise ValueError(
            f"class_shares asks for {low[k]:g} to {high[k]:g} of {classes.tolist()[k]!r}, but the "
            f"labels allow only {least[k]:.4g} to {most[k]:.4g}"
        )
    if low.sum() > 1 + ROUNDING_SLACK or high.sum() < 1 - ROUNDING_SLACK:
        raise ValueError(f"class_shares cannot sum to 1 over the classes {classes.tolist()}")
    return Shares(None, low, high)
