"""Recognise labels that were drawn as strokes (scribbles), from which edges cannot be learned.

Neighbours on a stroke always agree, and no stroke crosses a boundary between classes. The
likelihood then grows without limit as the edges' weights grow, at the expense of the unary weights.
"""

import numpy as np

from latentsp.estimators.labels.encoding import EncodedLabels
from latentsp.graphs.graph import Graph
from latentsp.model.evidence import as_label, as_mask

MIN_LABELLED_EDGES = 20  # If fewer edges have both ends labelled, they may all agree by chance.
MAX_DISAGREEMENT = 0.002  # This fraction of those edges may disagree, since two strokes may touch.
# Clustering is how much likelier a labelled variable's neighbour is to be labelled than any
# variable is, as a fraction of the most that this can be. Randomly missing labels give about 0.
MIN_CLUSTERING = 0.15


def are_strokes(graphs: list[Graph], labels: list[EncodedLabels]) -> bool:
    """Whether the labelled variables lie together, and away from the boundaries of the classes."""
    by_edge = [np.zeros((0, 2), int)]
    for graph, encoded in zip(graphs, labels, strict=True):
        # A (variables, states) mask of what each label favours. An unknown label has every state.
        likeliest = as_mask(as_label(encoded)._likeliest(), graph.max_states)
        states = np.where(likeliest.sum(1) == 1, likeliest.argmax(1), -1)
        by_edge += [states[edges] for edges in graph.scopes.values()]  # Each scope is (edges, 2).
    end_states = np.concatenate(by_edge)  # (edges, 2), with -1 for an end that has no single label
    labelled = end_states[(end_states >= 0).all(1)]
    if len(labelled) < MIN_LABELLED_EDGES:
        return False
    if np.mean(labelled[:, 0] != labelled[:, 1]) > MAX_DISAGREEMENT:
        return False
    p_labelled = np.mean(end_states >= 0)
    # This is P(both ends are labelled) / P(one given end is labelled).
    p_labelled_given_neighbour = len(labelled) / (p_labelled * len(end_states))
    return bool(p_labelled_given_neighbour - p_labelled > MIN_CLUSTERING * (1 - p_labelled))
