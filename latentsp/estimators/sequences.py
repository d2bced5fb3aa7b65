"""What the estimators on sequences share."""

from typing import Any

from latentsp.estimators.base import BaseCRF, Examples
from latentsp.estimators.features import check_examples
from latentsp.graphs.builders import chain
from latentsp.graphs.graph import UNARY


class SequenceCRF(BaseCRF):
    def _rows(self, X: Any) -> list:
        return check_examples(list(X))

    def _examples(self, X: Any, rows: list, is_training: bool) -> Examples:
        return [chain(x.shape[0], self._num_states) for x in rows], [{UNARY: x} for x in rows]
