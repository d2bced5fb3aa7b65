"""Rank weights, and average hits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from latentsp.data.dataset import check_weights


def strongest(
    weights: np.ndarray, count: int, rows: Sequence, columns: Sequence
) -> list[tuple[Any, Any, float]]:
    order = np.argsort(-abs(weights), axis=None, kind="stable")[:count]
    return [
        (rows[i], columns[j], float(weights[i, j]))
        for i, j in zip(*np.unravel_index(order, weights.shape), strict=True)
    ]


def weighted_share(hits: list[list[bool]], sample_weight: Any) -> float:
    weights = np.asarray(check_weights(sample_weight, len(hits)))
    if not (total := weights @ [len(own) for own in hits]):
        raise ValueError("there is no known label to score against")
    return float(weights @ [sum(own) for own in hits] / total)
