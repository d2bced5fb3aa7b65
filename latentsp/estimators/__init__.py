"""scikit-learn estimators over the functional core. They need the extra "sklearn".

chain, graph, hidden, multilabel    The public CRFs. Pickles name these modules.
base                                `BaseCRF`, whose `fit` and `predict` they all share.
sequences, contrast                 What the CRFs on sequences share, and those on graphs and grids.
linear                              The weights, and how they turn features into potentials.
features/, labels/                  Reading X and reading y.
training/                           From features and labels to trained weights.
prediction, forward_backward        Inference with trained weights: in JAX, and on chains in NumPy.
scorers                             Accuracy and F1.
bayesian, network/                  `BayesianNetwork`, and the EM algorithm that fits it.
"""

try:
    import sklearn  # noqa: F401
except ImportError:
    raise ImportError(
        'latentsp.estimators needs scikit-learn: install the "sklearn" extra'
    ) from None

from latentsp.estimators.bayesian import BayesianNetwork
from latentsp.estimators.chain import ChainCRF
from latentsp.estimators.graph import GraphCRF, GridCRF
from latentsp.estimators.hidden import HiddenCRF
from latentsp.estimators.labels.votes import Votes
from latentsp.estimators.multilabel import MultiLabelCRF
from latentsp.estimators.scorers import chunk_f1, token_f1

__all__ = [
    "BayesianNetwork",
    "ChainCRF",
    "GraphCRF",
    "GridCRF",
    "HiddenCRF",
    "MultiLabelCRF",
    "Votes",
    "chunk_f1",
    "token_f1",
]
