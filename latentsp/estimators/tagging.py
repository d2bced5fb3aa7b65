"""The chain's recursion in NumPy: tagging with a fitted model then compiles nothing."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

BLOCK = 2**17  # table entries in a step, which then stays in the cache


class Chains(NamedTuple):
    unary: np.ndarray  # (rows, states) of all the sequences
    table: np.ndarray  # (states, states)
    ends: np.ndarray  # (sequences + 1,) from 0

    def _forward(self, total: Callable) -> Iterator[tuple[np.ndarray, ...]]:
        """For each block of similar lengths: its sequences, rows, and (steps, states, block) α.

        Past its end, a sequence has the row -1.
        """
        sizes, table = np.diff(self.ends), self.table[:, :, None]
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        while order.size:
            ids = order[: max(BLOCK // table.size, 1)]
            ids = ids[2 * sizes[ids] >= sizes[ids[0]]]
            steps, order = np.arange(sizes[ids[0]])[:, None], order[len(ids) :]
            rows = np.where(steps < sizes[ids], self.ends[ids] + steps, -1)
            alphas = self.unary[rows].swapaxes(1, 2).astype(float, order="C")
            for before, alpha in zip(alphas, alphas[1:], strict=False):
                alpha += total(before[:, None] + table, 0)
            yield ids, rows, alphas

    def best(self) -> tuple[np.ndarray, bool]:
        """(rows,) states by the Viterbi algorithm, and whether every sequence has a labelling."""
        states, is_feasible = np.zeros(len(self.unary) + 1, int), True
        columns = np.vstack([self.table.T, np.zeros(len(self.table))])  # the last is for "no state"
        for ids, rows, alphas in self._forward(np.maximum.reduce):
            path, is_past = np.full((len(rows) + 1, len(ids)), -1), rows < 0
            for step in range(len(rows) - 1, -1, -1):
                (alphas[step].T + columns[path[step + 1]]).argmax(1, path[step])
                path[step, is_past[step]] = -1
            states[rows] = path[:-1]
            is_feasible &= bool((is_past | (alphas.max(1) > -np.inf)).all())
        return states[:-1], is_feasible

    def log_partitions(self) -> np.ndarray:
        """(sequences,) ln Z."""
        totals = np.zeros(len(self.ends) - 1)
        for ids, rows, alphas in self._forward(np.logaddexp.reduce):
            last = alphas[(rows >= 0).sum(0) - 1, :, np.arange(len(ids))]
            totals[ids] = np.logaddexp.reduce(last, 1)
        return totals
