"""scikit-learn estimators over the functional core. They need the extra "sklearn"."""

try:
    import sklearn  # noqa: F401
except ImportError:
    raise ImportError(
        'latentsp.estimators needs scikit-learn: install the "sklearn" extra'
    ) from None

from latentsp.estimators.chain import ChainCRF
from latentsp.estimators.graph import GraphCRF, GridCRF
from latentsp.estimators.hidden import HiddenCRF
from latentsp.estimators.multilabel import MultiLabelCRF
from latentsp.estimators.scorers import chunk_f1, token_f1

__all__ = ["ChainCRF", "GraphCRF", "GridCRF", "HiddenCRF", "MultiLabelCRF", "chunk_f1", "token_f1"]
