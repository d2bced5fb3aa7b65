"""The Viterbi and forward-backward algorithms in NumPy, so that tagging compiles nothing."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

# Sequences are processed in batches. One position of a batch takes an array of (states, states,
# sequences) entries, which is held to this size so that it stays in the processor's cache.
MAX_BATCH_ENTRIES = 2**17


class ChainScores(NamedTuple):
    """The scores of many sequences that have the same transition table."""

    unary: np.ndarray  # (rows, states): a row for each position, one sequence after another
    transitions: np.ndarray  # (states, next states)
    starts: np.ndarray  # (sequences + 1,): sequence i has the rows from starts[i] to starts[i + 1]

    def _forward(self, reduce: Callable) -> Iterator[tuple[np.ndarray, ...]]:
        """Run the forward recursion on batches of sequences of similar length.

        `reduce(scores, axis)` combines alternatives: max for Viterbi, or logsumexp for sums.

        Yields:
            For each batch: the (batch,) indices of its sequences; their (positions, batch) rows of
            `unary`, with -1 past a sequence's end; and their (positions, states, batch) forward
            scores ln α, which mean nothing past that end.
        """
        lengths, transitions = np.diff(self.starts), self.transitions[:, :, None]
        batch_size = max(MAX_BATCH_ENTRIES // transitions.size, 1)
        # Take the longest sequences first, and leave out the empty ones.
        remaining = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        while remaining.size:
            longest, batch = lengths[remaining[0]], remaining[:batch_size]
            batch = batch[2 * lengths[batch] >= longest]  # At most half the work is on padding.
            remaining = remaining[len(batch) :]
            positions = np.arange(longest)[:, None]
            rows = np.where(positions < lengths[batch], self.starts[batch] + positions, -1)
            alphas = self.unary[rows].swapaxes(1, 2).astype(float, order="C")
            for previous, alpha in zip(alphas, alphas[1:], strict=False):
                alpha += reduce(previous[:, None] + transitions, 0)  # This updates `alphas`.
            yield batch, rows, alphas

    def viterbi(self) -> tuple[np.ndarray, bool]:
        """The (rows,) states of the best labellings, and whether every sequence has a labelling."""
        states = np.zeros(len(self.unary) + 1, int)  # Padding (row -1) writes to the extra entry.
        is_feasible = True
        # Row s scores each state being followed by s. The extra row, -1, is for a sequence's end.
        followed_by = np.vstack([self.transitions.T, np.zeros(len(self.transitions))])
        for batch, rows, alphas in self._forward(np.maximum.reduce):
            path, is_padding = np.full((len(rows) + 1, len(batch)), -1), rows < 0
            for position in range(len(rows) - 1, -1, -1):
                scores = alphas[position].T + followed_by[path[position + 1]]
                scores.argmax(1, out=path[position])
                path[position, is_padding[position]] = -1
            states[rows] = path[:-1]
            is_feasible &= bool((is_padding | (alphas.max(1) > -np.inf)).all())
        return states[:-1], is_feasible

    def with_end_scores(self, scores: np.ndarray) -> "ChainScores":
        """Add `scores[0]` to each sequence's first unary scores, and `scores[1]` to its last."""
        unary, is_nonempty = self.unary.copy(), np.diff(self.starts) > 0
        unary[self.starts[:-1][is_nonempty]] += scores[0]
        unary[self.starts[1:][is_nonempty] - 1] += scores[1]
        return self._replace(unary=unary)

    def totals(self, plus: np.ufunc = np.logaddexp) -> np.ndarray:
        """(sequences,) ln Z of each sequence or, with `plus=np.maximum`, its best score."""
        totals = np.zeros(len(self.starts) - 1)
        for batch, rows, alphas in self._forward(plus.reduce):
            last_positions = (rows >= 0).sum(0) - 1
            totals[batch] = plus.reduce(alphas[last_positions, :, np.arange(len(batch))], 1)
        return totals

    def _alphas(self) -> np.ndarray:
        """(rows, states) forward scores ln α, which include each row's unary scores."""
        by_row = np.zeros((len(self.unary) + 1, len(self.transitions)))  # The last is for padding.
        for _, rows, alphas in self._forward(np.logaddexp.reduce):
            by_row[rows] = alphas.swapaxes(1, 2)
        return by_row[:-1]

    def marginals(self) -> np.ndarray:
        """(rows, states) marginals. They are 0 in a sequence whose every labelling is forbidden."""
        # The backward recursion is the forward recursion on the reversed sequences.
        reversed_starts = self.starts[-1] - self.starts[::-1]
        backwards = ChainScores(self.unary[::-1], self.transitions.T, reversed_starts)
        # Both directions include the unary scores, so subtract them once, but never subtract -inf.
        counted_twice = np.where(self.unary > -np.inf, self.unary, 0)
        logs = self._alphas() + backwards._alphas()[::-1] - counted_twice
        totals = np.logaddexp.reduce(logs, 1, keepdims=True)
        return np.exp(logs - np.where(totals > -np.inf, totals, 0))
