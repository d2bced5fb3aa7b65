from latentsp.graphs.builders import chain, factor_graph, grid
from latentsp.graphs.graph import Graph
from latentsp.graphs.padding import pad_graphs
from latentsp.graphs.regions import close_regions, grid_squares, region_graph
from latentsp.inference.infer import infer
from latentsp.inference.solver import Solver
from latentsp.inference.status import Status, StatusWarning
from latentsp.inference.structured import Cardinality, Potts, TruncatedLinear
from latentsp.io.uai import read_uai, write_uai
from latentsp.io.uai_queries import read_evidence, read_query, write_evidence
from latentsp.inference.decode import decode
from latentsp.inference.elimination import exact
from latentsp.inference.sampling import k_best, sample
