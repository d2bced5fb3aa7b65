"""Sequence labelling."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from latentsp.estimators.pairs import seen_together
from latentsp.estimators.sequences import SequenceCRF

MAX_ALL_PAIRS = 2_000_000  # beyond this many weights, L-BFGS has room for little history


@dataclass(eq=False, repr=False, kw_only=True)
class ChainCRF(SequenceCRF):
    """A CRF on sequences. The parameters are listed in docs/estimators.md.

    Each example of X is a (length, features) array or sparse matrix, or a list of dicts with
    string, boolean and numeric values. Each example of y is a list of labels.

    `all_pairs=True` learns a weight for every feature and label, and False only for those that
    occur together in training. None is False for sparse features with over 2,000,000 pairs.

    >>> X = [[{"word": "the"}, {"word": "cat"}], [{"word": "a"}, {"word": "dog"}]]
    >>> tagger = ChainCRF().fit(X, [["DET", "NOUN"], ["DET", None]])
    >>> tagger.predict([[{"word": "a"}, {"word": "owl"}]])
    [['DET', 'NOUN']]
    """

    all_pairs: bool | None = None

    _prefers_joint = True

    def _trained_pairs(self, rows: list, masks: list[np.ndarray]) -> np.ndarray | None:
        if self.all_pairs not in (None, True, False):
            raise ValueError(f"all_pairs must be True, False or None; got {self.all_pairs!r}")
        is_small = self.n_features_in_ * self._num_states <= MAX_ALL_PAIRS
        by_default = is_small or not sparse.issparse(rows[0])
        has_all = by_default if self.all_pairs is None else self.all_pairs
        return None if has_all else seen_together(rows, masks)
