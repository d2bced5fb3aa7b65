"""Keep pickles that earlier releases wrote readable.

A pickle names each class by its module, so the modules that have moved get stand-ins. An old graph
also gets a new skeleton: the arrays that order the algorithms' computations.
"""

import sys
from types import ModuleType, SimpleNamespace

from latentsp.algorithms.solver import Solver
from latentsp.core.status import Status
from latentsp.data.batches import Batch, Bucket, Dataset
from latentsp.data.chunks import Chunked
from latentsp.data.sparse import SparseRows
from latentsp.factors.banded import Potts, TruncatedLinear
from latentsp.factors.cardinality import Cardinality
from latentsp.graphs.graph import Graph
from latentsp.graphs.layout import laid_out_again
from latentsp.model.messages import Messages
from latentsp.queries.decode import Decoding
from latentsp.queries.exact import Exact
from latentsp.queries.infer import Inference
from latentsp.queries.sample import Labelling

# Each former module under `latentsp`, with the classes that pickles look for in it.
_MOVED: dict[str, list[type]] = {
    "inference": [],
    "inference.decode": [Decoding],
    "inference.elimination": [Exact],
    "inference.infer": [Inference],
    "inference.sampling": [Labelling],
    "inference.solver": [Messages, Solver],
    "inference.status": [Status],
    "inference.structured": [Cardinality, Potts, TruncatedLinear],
    "learning.batches": [Batch, Bucket, Dataset],
    "learning.chunks": [Chunked],
    "learning.sparse": [SparseRows],
}


def _restore_graph(graph: Graph, state: dict) -> None:
    """Unpickle a graph, and lay out its skeleton again if an earlier release pickled it."""
    is_old = "elimination_order" not in state  # earlier releases lacked this field
    # One of several graphs that were padded together keeps its skeleton, so that they still stack.
    # A junction tree cannot, since it needs a plan of elimination.
    is_one_of_many = state.get("is_one_of_many") and state["num_states"].ndim == 1
    if is_old and (not is_one_of_many or state["is_junction_tree"]):
        # Drop the old orders of computation, under each name that they have had.
        kept = {k: v for k, v in state.items() if k not in ("sweep", "descent", "skeleton")}
        state = vars(laid_out_again(Graph(**kept)))
    vars(graph).update(state)


def register() -> None:
    """Install the unpickling of graphs and the stand-in modules, when the package is imported."""
    Graph.__setstate__ = _restore_graph  # type: ignore[attr-defined]
    # The first release's graphs held these classes, whose contents `_restore_graph` drops.
    vars(sys.modules[Graph.__module__]).update(
        dict.fromkeys(["Sweep", "Phase", "Port"], SimpleNamespace)
    )
    for path, classes in _MOVED.items():
        module = sys.modules[f"latentsp.{path}"] = ModuleType(f"latentsp.{path}")
        vars(module).update({cls.__name__: cls for cls in classes})
