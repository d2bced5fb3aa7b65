"""Learn and predict structured outputs on any discrete graphical model, with hidden labels."""

from latentsp.cli.plots import plot_beliefs, plot_objective
from latentsp.graphs.builders import chain, factor_graph, grid
from latentsp.graphs.graph import Graph
from latentsp.graphs.padding import pad_graphs
from latentsp.graphs.regions import close_regions, grid_squares, region_graph
from latentsp.inference.decode import decode
from latentsp.inference.elimination import exact
from latentsp.inference.infer import infer
from latentsp.inference.sampling import k_best, sample
from latentsp.inference.solver import Solver
from latentsp.inference.status import Status, StatusWarning
from latentsp.inference.structured import Cardinality, Potts, TruncatedLinear
from latentsp.io.checkpoint import load, save
from latentsp.io.uai import read_uai, write_uai
from latentsp.io.uai_queries import read_evidence, read_query, write_evidence
from latentsp.learning.chunks import chunked
from latentsp.learning.dataset import dataset
from latentsp.learning.losses import loss, loss_with_messages, marginal_loss
from latentsp.learning.models import linear, perturb, split_labels
from latentsp.learning.predict import predict, predict_marginals
from latentsp.learning.train import train
from latentsp.learning.trainer import Trainer

__all__ = [
    "Cardinality",
    "Graph",
    "Potts",
    "Solver",
    "Status",
    "StatusWarning",
    "Trainer",
    "TruncatedLinear",
    "chain",
    "chunked",
    "close_regions",
    "dataset",
    "decode",
    "exact",
    "factor_graph",
    "grid",
    "grid_squares",
    "infer",
    "k_best",
    "linear",
    "load",
    "loss",
    "loss_with_messages",
    "marginal_loss",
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
    "split_labels",
    "train",
    "write_evidence",
    "write_uai",
]
