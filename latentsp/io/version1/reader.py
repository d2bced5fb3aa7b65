"""Read format version 1, which stored most of latentsp's classes without their static fields.

Such a class was written like a user's pytree: as a JSON *node* with its name under "node", a list
of "children", and perhaps their "names". Its static fields are worked out again where that is
possible, and otherwise taken from the user's template, `like`.
"""

import dataclasses
from typing import Any

import numpy as np

from latentsp.data.batches import Batch, Bucket, Dataset
from latentsp.data.sparse import SparseRows
from latentsp.graphs.graph import Graph
from latentsp.io.graphs import are_equal
from latentsp.io.nodes import RECORDS, Node, Reader
from latentsp.io.values import CannotRebuild
from latentsp.io.version1 import old_graphs, runs

# Training states and messages are read as they are, and converted only when they are used.
runs.register_migrations()

# The classes that need no template, each with the names of its children in the file's order.
_CHILDREN = {
    "Graph": ("num_states", "groups", "merges", "colours", "rank", "depth", "num_forests"),
    "Group": ("scopes", "real", "outer", "inner", "rooted", "regions"),
    "Merge": ("source_rows", "target_rows"),
    "Inference": (
        *("marginals", "log_partition", "bound", "converged", "sweeps", "messages", "status"),
    ),
    "Decoding": ("labels", "score", "bound", "optimal", "status"),
    "Labelling": ("labels", "score", "status"),
    "Exact": ("marginals", "log_partition", "labels", "score", "status"),
    "Estimate": ("marginals", "bound", "is_exact", "status"),
    "LossInfo": ("messages", "status"),
    "StepInfo": ("objective", "converged", "status"),
    "Messages": ("arrays",),
    "WithMultipliers": ("arrays", "multipliers"),
}
# The last field of these classes did not exist in version 1. It is read as None, its default.
_LATER_FIELDS: dict[type, str] = {Dataset: "shares", Batch: "sizes"}


def _is_ours(node: Node, like: Any) -> bool:
    """Whether the node is one of our classes that need no template, and not a user's namesake."""
    if (name := node["node"]) not in _CHILDREN:
        return False
    if type(like).__name__ == name:
        return type(like).__module__.startswith("latentsp.")
    names = [f".{child}" for child in _CHILDREN[name]]
    return node.get("names", names) == names and len(node["children"]) >= len(names)


def _checked_bucket(bucket: Bucket, like: Bucket) -> Bucket:
    """Check a bucket of a data set, whose static fields were copied from the template `like`.

    A bucket is batches of examples whose graphs are padded to one shape. `sizes` has each graph's
    unpadded size, and `graph_ids` each example's graph. The copied fields are right only if both
    have the same graphs. `is_complete`, that every variable has a label, needs equal labels too.
    """
    read, given = ((x.sizes, [batch.graph_ids for batch in x.batches]) for x in (bucket, like))
    # Reading a graph returns the template's own object if it is the same graph, hence `is`.
    if bucket.graphs is not like.graphs or not are_equal(read, given):
        raise CannotRebuild("it holds a Dataset, so pass `like=` one with the same graphs")
    has_same_labels = are_equal(*([batch.labels for batch in x.batches] for x in (bucket, like)))
    return dataclasses.replace(bucket, is_complete=like.is_complete and has_same_labels)


class Version1Reader(Reader):
    """Differs from version 2's reader only for nodes that are written as general pytrees."""

    def pytree(self, node: Node, like: Any) -> Any:
        """Rebuild a node that names a pytree class. `Reader.read` calls this for each such node."""
        if not _is_ours(node, like):
            return self._from_template(node, like)
        name = node["node"]
        # The first release stored a graph's schedule after these children; it is not needed.
        nodes = dict(zip(_CHILDREN[name], node["children"], strict=False))
        if name not in ("Graph", "Group", "Merge"):
            return self.record(RECORDS[name], nodes, None)  # the dataclass, from its fields' nodes
        arrays = {key: self.read(item) for key, item in nodes.items()}
        if name != "Graph":  # a part of a graph stays a dict, until the graph is compiled again
            return arrays
        return old_graphs.recompile(arrays, like if isinstance(like, Graph) else None)

    def _from_template(self, node: Node, like: Any) -> Any:
        """Rebuild with the static fields of `like`, and check that they suit the stored arrays."""
        if field := _LATER_FIELDS.get(type(like)):
            node = node | {"children": [*node["children"], None]}
            if "names" in node:
                node["names"] = [*node["names"], f".{field}"]
        value = super().pytree(node, like)
        # A sparse matrix's width is static, so it came from `like`, and may be too small.
        if isinstance(value, SparseRows) and np.max(value.columns, initial=0) >= value.num_columns:
            raise CannotRebuild("it holds sparse features with more columns than `like` has")
        return _checked_bucket(value, like) if isinstance(value, Bucket) else value
