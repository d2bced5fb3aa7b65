"""Learn and predict structured outputs on any discrete graphical model, with hidden labels."""

# ruff: noqa: E402
from latentsp.cli import signals as _signals

_signals.cover_imports()  # before JAX is imported, which takes seconds

from latentsp.algorithms.solver import Solver
from latentsp.core.status import Status, StatusWarning
from latentsp.data.batches import Dataset
from latentsp.data.chunks import chunked
from latentsp.data.dataset import dataset
from latentsp.factors.banded import Potts, TruncatedLinear
from latentsp.factors.cardinality import Cardinality
from latentsp.graphs.builders import chain, factor_graph, grid
from latentsp.graphs.graph import Graph
from latentsp.graphs.junction import junction_tree
from latentsp.graphs.padding import pad_graphs
from latentsp.graphs.regions import close_regions, grid_squares, region_graph
from latentsp.graphs.sequence import sequence
from latentsp.graphs.superpixels import Superpixels
from latentsp.io import exporting as _exporting
from latentsp.io import old_names as _old_names
from latentsp.io.checkpoint import load, save
from latentsp.io.uai import read_uai, write_uai
from latentsp.io.uai_queries import read_evidence, read_query, write_evidence
from latentsp.learning.fit import Fit
from latentsp.learning.losses import LossInfo, loss, loss_with_messages, marginal_loss
from latentsp.learning.models import linear, perturb, split_labels
from latentsp.learning.predict import predict, predict_marginals
from latentsp.learning.state import TrainState
from latentsp.learning.train import train
from latentsp.learning.trainer import StepInfo, Trainer
from latentsp.model.likelihood import Likelihood
from latentsp.model.messages import Messages
from latentsp.model.shares import Shares
from latentsp.plots import plot_beliefs, plot_objective
from latentsp.queries.decode import Decoding, decode
from latentsp.queries.entropy import entropy
from latentsp.queries.estimate import Estimate, estimate
from latentsp.queries.exact import Exact, exact
from latentsp.queries.infer import Inference, infer
from latentsp.queries.mini_buckets import mini_buckets
from latentsp.queries.sample import Labelling, k_best, sample

_old_names.register()
_exporting.register()

__all__ = [
    "Cardinality",
    "Dataset",
    "Decoding",
    "Estimate",
    "Exact",
    "Fit",
    "Graph",
    "Inference",
    "Labelling",
    "Likelihood",
    "LossInfo",
    "Messages",
    "Potts",
    "Shares",
    "Solver",
    "Status",
    "StatusWarning",
    "StepInfo",
    "Superpixels",
    "TrainState",
    "Trainer",
    "TruncatedLinear",
    "chain",
    "chunked",
    "close_regions",
    "dataset",
    "decode",
    "entropy",
    "estimate",
    "exact",
    "factor_graph",
    "grid",
    "grid_squares",
    "infer",
    "junction_tree",
    "k_best",
    "linear",
    "load",
    "loss",
    "loss_with_messages",
    "marginal_loss",
    "mini_buckets",
    "pad_graphs",
    "perturb",
    "plot_beliefs",
    "plot_objective",
    "predict",
    "predict_marginals",
    "read_evidence",
    "read_query",
    "read_uai",
    "region_graph",
    "sample",
    "save",
    "sequence",
    "split_labels",
    "train",
    "write_evidence",
    "write_uai",
]
