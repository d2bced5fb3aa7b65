"""Colour the nodes so that those of one colour can be updated together."""

import itertools

import numpy as np

from latentsp.graphs.indices import join

# Padding costs a small graph little, and balancing takes a pass for each pair of colours.
LEAST_LOAD_TO_BALANCE, MOST_COLOURS_TO_BALANCE = 8192, 12


def colour(size: int, cliques: list[np.ndarray], guess: np.ndarray) -> np.ndarray:
    """Colours that differ within every row of `cliques`, where -1 is no node.

    A `guess` that is already proper is kept. Otherwise each colour is a maximal independent set,
    grown by Luby's rounds with the nodes of highest degree first.
    """
    if all((rows >= 0).all() and np.diff(np.sort(guess[rows])).all() for rows in cliques):
        return guess.astype(np.int32)
    widths = join(np.full(len(rows), rows.shape[1]) for rows in cliques)
    node, clique = join(cliques), np.repeat(np.arange(len(widths)), widths)
    node, clique = node[node >= 0], clique[node >= 0]
    priority = np.bincount(node, minlength=size) * size + np.random.default_rng(0).permutation(size)
    colours = np.full(size, -1, np.int32)
    current = 0
    while (free := colours < 0).any():
        live_node, live_clique = node, clique = node[free[node]], clique[free[node]]
        while free.any():
            best = np.full(len(widths), -1)
            np.maximum.at(best, live_clique, priority[live_node])
            winners = free.copy()
            winners[live_node[priority[live_node] < best[live_clique]]] = False
            colours[winners] = current
            taken = np.zeros(len(widths), bool)
            taken[live_clique[winners[live_node]]] = True
            free[winners] = free[live_node[taken[live_clique]]] = False
            live_node, live_clique = live_node[free[live_node]], live_clique[free[live_node]]
        current += 1
    return colours


def balanced(colours: np.ndarray, loads: np.ndarray, cliques: list[np.ndarray]) -> np.ndarray:
    """Move nodes from the heavier colours to the lighter, so that steps need little padding."""
    totals = np.bincount(colours, loads, minlength=1)
    count = np.count_nonzero(totals)
    if loads.sum() < LEAST_LOAD_TO_BALANCE or count > MOST_COLOURS_TO_BALANCE:
        return colours
    colours, mean = np.append(colours, -1), loads.sum() / count  # no node has no colour
    lighter, heavier = np.flatnonzero((totals > 0) & (totals < mean)), np.flatnonzero(totals > mean)
    for light, heavy in itertools.product(lighter[::-1], heavier):
        may_move = colours == heavy
        for rows in cliques:
            may_move[rows[(colours[rows] == light).any(1)]] = False
        nodes = np.flatnonzero(may_move[:-1] & (loads > 0))
        nodes = nodes[np.cumsum(loads[nodes]) <= min(totals[heavy] - mean, mean - totals[light])]
        colours[nodes] = light
        totals[[light, heavy]] += np.array([1, -1]) * loads[nodes].sum()
    return colours[:-1].astype(np.int32)
