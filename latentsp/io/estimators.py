"""Store and rebuild scikit-learn estimators, and complete those that an earlier release fitted.

scikit-learn is optional, so it is imported only for a file that holds an estimator.
"""

import importlib
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

# The only estimator classes that a file may name.
NAMES = ("BayesianNetwork", "ChainCRF", "GraphCRF", "GridCRF", "HiddenCRF", "MultiLabelCRF")
# The methods to which scikit-learn can route metadata, such as sample weights.
_ROUTED = ("fit", "partial_fit", "predict", "predict_proba", "score")
_PLAIN_TYPES: tuple[Any, ...] = (str, bytes, int, float, tuple, list, frozenset, set)


def is_estimator(value: Any) -> bool:
    return type(value).__name__ in NAMES and type(value).__module__.startswith("latentsp.")


def stored_fields(estimator: Any) -> dict[str, Any]:
    """The estimator's attributes, with its metadata routing as plain dicts."""
    fields = dict(vars(estimator))
    if fields["random_state"] is np.random:  # to scikit-learn, both mean NumPy's global generator
        fields["random_state"] = None
    if fields.pop("_metadata_request", None) is not None:
        routing = estimator.get_metadata_routing()
        fields["metadata_requests"] = {name: getattr(routing, name).requests for name in _ROUTED}
    return fields


def as_plain(value: Any) -> Any:
    """A storable value that an estimator treats as it does `value`, such as a dict for a `Counter`.

    If there is none, the result is `value` itself.
    """
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set) and not isinstance(value, set | frozenset):  # a view of edges or keys
        return list(value)
    if hasattr(value, "__array__"):
        return np.asarray(value)
    return next((cls(value) for cls in _PLAIN_TYPES if isinstance(value, cls)), value)


def from_fields(name: str, fields: dict[str, Any]) -> Any:
    """An estimator of the class `name`, with the attributes that `stored_fields` gave."""
    if name not in NAMES:
        raise ValueError(f"{name!r} is not an estimator")
    estimator = getattr(importlib.import_module("latentsp.estimators"), name)()
    requests = fields.pop("metadata_requests", {})
    vars(estimator).update(fields)
    with importlib.import_module("sklearn").config_context(enable_metadata_routing=True):
        for method in filter(requests.get, _ROUTED):
            getattr(estimator, f"set_{method}_request")(**requests[method])
    upgrade(estimator)
    return estimator


def upgrade(estimator: Any) -> None:
    """Give an estimator that an earlier release fitted what `fit` now records for prediction."""
    fields = vars(estimator)
    if "params_" not in fields:  # the learned weights; without them it was never fitted
        return
    fields.setdefault("sources_", {})  # the estimated accuracy of each source of noisy labels
    if hasattr(estimator, "scheme") and "scheme_" not in fields:
        # The fit used no tagging scheme, such as BIO. The flag stops `partial_fit` adding one.
        fields |= {"scheme_": None, "_breaks_scheme": True}
    if "counting_" in fields:  # the fit is recent enough to have recorded everything below
        return
    # Prediction reads the options as they were at the fit, from names that end in an underscore.
    names = "temperature", "states_per_label", "pairwise", "symmetric", "neighbours"
    fields |= {f"{name}_": getattr(estimator, name) for name in names if hasattr(estimator, name)}
    # `counting` chooses the approximate entropy, and None now allows exact inference. Earlier
    # releases took None for "trw" (tree-reweighted) on every loopy graph. For the best joint
    # labelling, which now reads `_joint_counting`, they used "trw" whatever they were told.
    fields["counting_"] = "trw" if estimator.counting is None else estimator.counting
    fields["_joint_counting"] = "trw"
    fields.setdefault("_columns", {})  # the column names of the data frames seen in training
    fields.setdefault("_odds", 1.0)  # the class weights that a `HiddenCRF` predicts with
    # `contrast_` scales the difference between neighbours' features. It was one number for all the
    # features, and must now be one for each.
    if "contrast_" in fields:
        fields["contrast_"] = np.full(estimator.n_features_in_, fields["contrast_"])
