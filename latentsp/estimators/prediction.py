"""Inference with a fitted CRF estimator, under the known labels and forbidden pairs of a call.

`space`, a `StateSpace`, holds the classes and converts arrays over them to arrays over the model's
states, of which each class may have several.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from latentsp.core.containers import by_position
from latentsp.data.padded import padded_datasets
from latentsp.estimators.labels.encoding import EncodedLabels, ExampleLabels, StateSpace
from latentsp.estimators.labels.values import SoftLabel, as_label_list, class_masks
from latentsp.estimators.labels.votes import VoteMatrix
from latentsp.estimators.linear import Inputs
from latentsp.graphs.graph import Graph


def encode_evidence(
    known: list[ExampleLabels], sizes: list[int], space: StateSpace, sources: dict, name: str
) -> list[EncodedLabels]:
    """Encode the labels to condition on, as masks of states, log-likelihoods or bounds.

    `Votes`, which are labels from several noisy sources, are weighed by the confusion matrices in
    the fitted `sources`. Example i has `sizes[i]` variables. Errors call the labels `name`.
    """
    encoded = space.encode(known, sizes, name)
    votes = VoteMatrix.of(known, space.classes.tolist(), sizes, list(sources))
    if not (votes.examples and votes.sources):  # No example has votes, or no source is known.
        return encoded
    confusion = np.array([source["confusion"] for source in sources.values()])
    return space.with_votes(encoded, votes, confusion)


def _is_pair(item: Any) -> bool:
    return not isinstance(item, str) and hasattr(item, "__len__") and len(item) == 2


def read_forbidden(forbidden: Any, space: StateSpace) -> np.ndarray | None:
    """(states, states) scores: -inf for the `forbidden` pairs of classes, and 0 elsewhere.

    Either side of a pair may be a set of classes. If there is no pair, the result is None.
    """
    pairs = [] if forbidden is None else list(by_position(forbidden))
    if not pairs:
        return None
    # With two classes, a Boolean matrix of the forbidden pairs would pass for a list of two pairs.
    has_booleans = getattr(forbidden, "dtype", None) == np.dtype(bool)
    is_matrix = has_booleans and space.classes.dtype != bool
    if is_matrix or not all(map(_is_pair, pairs)):
        raise ValueError('forbidden must list pairs of labels, such as [("O", "I")]')
    pairs = list(map(as_label_list, pairs))  # A dict of probabilities becomes a `SoftLabel`.
    if any(label is None or isinstance(label, SoftLabel) for pair in pairs for label in pair):
        raise ValueError(
            "forbidden must name a label on each side of a pair, and not None; for the first "
            "and last tags of a sequence, use `scheme`"
        )
    scores = np.zeros((len(space.classes),) * 2, np.float32)
    for first_classes, second_classes in class_masks(pairs, space.classes):  # Boolean, by class
        scores[np.ix_(first_classes, second_classes)] = -np.inf
    return space.per_state(scores, (0, 1))


def has_forbidden_pair(graph: Graph, states: np.ndarray, forbidden_scores: np.ndarray) -> bool:
    """Whether the two ends of some edge are in a pair of states whose score is -inf, and not 0."""
    # `graph.scopes` has the (edges, 2) node indices of each group of edges.
    return any(forbidden_scores[tuple(states[edges].T)].any() for edges in graph.scopes.values())


def solve_padded(
    solve: Callable, graphs: list[Graph], inputs: list[Inputs], evidence: list[EncodedLabels] | None
) -> list[np.ndarray]:
    """Each example's answer from `solve(dataset, evidence=...)`, with a row for each variable.

    Chains are split into data sets of padded sizes, so that new examples reuse a compiled program.
    The answers come back in the examples' order, without the padding.
    """
    answers: list = [None] * len(graphs)
    for indices, data, padded_evidence in padded_datasets(graphs, inputs, evidence):
        for index, answer in zip(indices, solve(data, evidence=padded_evidence), strict=True):
            answers[index] = answer[: graphs[index].num_variables]
    return answers
