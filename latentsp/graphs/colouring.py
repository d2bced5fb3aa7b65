"""Colour the nodes so that no two of one colour share a factor, and so can be updated together.

A *node* is a variable or, in a region graph, a region inside a factor. A *sweep* of message passing
updates the colours one after another, in the steps of a compiled loop.
"""

import itertools

import numpy as np

from latentsp.graphs.indices import join

# A graph with fewer messages than this is not balanced, because padding costs it little.
MIN_LOAD_TO_BALANCE = 8192
# Nor is a graph with more colours than this, because balancing takes a pass for each pair of them.
MAX_COLOURS_TO_BALANCE = 12


def colour(size: int, scopes: list[np.ndarray], guess: np.ndarray) -> np.ndarray:
    """Colour `size` nodes so that the colours differ within every row of `scopes`; -1 is no node.

    A `guess` that is already proper is kept. Otherwise each colour is a maximal independent set of
    the nodes still uncoloured, grown by Luby's rounds with the nodes of highest degree first.
    """
    if all((rows >= 0).all() and np.diff(np.sort(guess[rows])).all() for rows in scopes):
        return guess.astype(np.int32)
    # List the graph as (node, factor) pairs, in two arrays. `join` flattens and concatenates.
    arities = join(np.full(len(rows), rows.shape[1]) for rows in scopes)
    node, factor = join(scopes), np.repeat(np.arange(len(arities)), arities)
    node, factor = node[node >= 0], factor[node >= 0]
    tie_breakers = np.random.default_rng(0).permutation(size)
    priority = np.bincount(node, minlength=size) * size + tie_breakers

    colours = np.full(size, -1, np.int32)
    current = 0
    while (is_candidate := colours < 0).any():
        node, factor = node[is_candidate[node]], factor[is_candidate[node]]
        live_node, live_factor = node, factor  # the pairs whose node may still take this colour
        while is_candidate.any():
            # A candidate takes the colour if it has the highest priority in each of its factors.
            highest = np.full(len(arities), -1)
            np.maximum.at(highest, live_factor, priority[live_node])
            wins = is_candidate.copy()
            wins[live_node[priority[live_node] < highest[live_factor]]] = False
            colours[wins] = current
            # The winners, and all nodes that share a factor with one, stop being candidates.
            has_winner = np.zeros(len(arities), bool)
            has_winner[live_factor[wins[live_node]]] = True
            is_candidate[wins] = False
            is_candidate[live_node[has_winner[live_factor]]] = False
            is_live = is_candidate[live_node]
            live_node, live_factor = live_node[is_live], live_factor[is_live]
        current += 1
    return colours


def balance_colours(colours: np.ndarray, loads: np.ndarray, scopes: list[np.ndarray]) -> np.ndarray:
    """Move nodes from the heavier colours to the lighter ones, keeping the colouring proper.

    A node's load is its number of messages. A sweep pads all its steps to one size, so colours of
    equal load need the least padding.
    """
    totals = np.bincount(colours, loads, minlength=1)
    num_colours = np.count_nonzero(totals)
    if loads.sum() < MIN_LOAD_TO_BALANCE or num_colours > MAX_COLOURS_TO_BALANCE:
        return colours
    colours = np.concatenate([colours, [-1]])  # the padding in `scopes`, node -1, reads this entry
    mean = loads.sum() / num_colours
    lighter, heavier = np.flatnonzero((totals > 0) & (totals < mean)), np.flatnonzero(totals > mean)
    for light, heavy in itertools.product(lighter[::-1], heavier):
        # A node may move if it shares no factor with a node of the light colour.
        may_move = colours == heavy
        for rows in scopes:
            may_move[rows[(colours[rows] == light).any(1)]] = False
        nodes = np.flatnonzero(may_move[:-1] & (loads > 0))
        # Move as many as leave both colours on their side of the mean.
        nodes = nodes[np.cumsum(loads[nodes]) <= min(totals[heavy] - mean, mean - totals[light])]
        colours[nodes] = light
        totals[[light, heavy]] += np.array([1, -1]) * loads[nodes].sum()
    return colours[:-1].astype(np.int32)
