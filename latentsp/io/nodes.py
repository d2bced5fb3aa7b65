"""Turn a value into a tree of JSON nodes and a list of arrays, and back: format version 2.

A number, a string or None is its own node. Any other node is a dict, one of whose keys says what it
describes: "array", "dict", "record" (one of our dataclasses), "node" (any other pytree class), and
so on. A file holds no code, so a class of the user's is rebuilt from a template, called `like`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from latentsp.algorithms.solver import Solver
from latentsp.core.arrays import is_random_key
from latentsp.data.batches import Batch, Bucket, Dataset
from latentsp.data.sparse import SparseRows
from latentsp.factors.banded import Potts, TruncatedLinear
from latentsp.factors.cardinality import Cardinality
from latentsp.graphs.graph import Graph, Group, Merge
from latentsp.graphs.superpixels import Superpixels
from latentsp.io import estimators, graphs
from latentsp.io.values import CODECS, CannotRebuild, codec_name
from latentsp.learning.fit import Fit
from latentsp.learning.losses import LossInfo
from latentsp.learning.state import TrainState
from latentsp.learning.trainer import StepInfo
from latentsp.model.likelihood import Likelihood
from latentsp.model.messages import Messages, WithMultipliers
from latentsp.model.shares import Shares
from latentsp.queries.decode import Decoding
from latentsp.queries.estimate import Estimate
from latentsp.queries.exact import Exact
from latentsp.queries.infer import Inference
from latentsp.queries.sample import Labelling

Node = Any  # a JSON value, which describes one stored value

# The dataclasses that a file may name. Each is stored by its fields' names, static ones included,
# so a field that is added later needs a default.
RECORDS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(Fit, TrainState, StepInfo, Solver, Shares, Potts, TruncatedLinear, Cardinality),
        *(Inference, Decoding, Labelling, Exact, Estimate, LossInfo, Messages, WithMultipliers),
        *(Group, Merge, Superpixels, Dataset, Bucket, Batch, SparseRows, Likelihood),
    )
}
# The fields of `RECORDS` that can hold a user's class or a graph. Only they are given a template.
_TEMPLATED = ("params", "buckets", "batches", "inputs", "graphs")
_SEQUENCES: dict[str, Callable] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_SCALARS = (type(None), bool, int, float, str)


def _one_level(tree: Any) -> tuple[dict[str, Any], PyTreeDef]:
    """A pytree node's children by name, and its structure."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    return {jax.tree_util.keystr(path): child for path, child in pairs}, structure


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _static_fields(tree: Any, children: dict[str, Any]) -> dict[str, Any]:
    """The static numbers and strings of a dataclass, such as an Equinox module.

    They are stored only so that loading can check that the template has the same ones.
    """

    def is_plain(value: Any) -> bool:
        return all(map(is_plain, value)) if type(value) is tuple else type(value) in _SCALARS

    # Static fields can be told apart only if the children are named as attributes, like ".bias".
    if not dataclasses.is_dataclass(tree) or not all(name[0] == "." for name in children):
        return {}
    static = (f.name for f in dataclasses.fields(tree) if f".{f.name}" not in children)
    return {name: value for name in static if is_plain(value := getattr(tree, name, None))}


class Writer:
    """Describes values as JSON nodes, and collects their arrays."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def write(self, value: Any, place: str, in_estimator: bool = False) -> Node:
        """The node for a value. `place` is its path, such as "value.params", for error messages.

        An estimator is loaded with no template, so `in_estimator` allows no class of the user's.
        """

        def child(item: Any, key: Any) -> Node:
            return self.write(item, f"{place}[{key!r}]", in_estimator)

        def named(fields: dict[str, Any], in_estimator: bool = False) -> dict[str, Node]:
            return {k: self.write(x, f"{place}.{k}", in_estimator) for k, x in fields.items()}

        name = type(value).__name__
        if type(value) in _SCALARS:
            return value
        if codec := codec_name(value):  # a date, an enum, a data frame or the like
            try:
                # A codec's `parts` takes a value apart, and its `build` puts it together again.
                parts = CODECS[codec].parts(value)
            except TypeError as error:
                raise TypeError(f"cannot save {place}, a {name}: {error}") from None
            return {"value": codec, "parts": [child(part, i) for i, part in enumerate(parts)]}
        if is_random_key(value):
            impl = str(jax.random.key_impl(value))
            return {"key": child(jax.random.key_data(value), 0), "impl": impl}
        if isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype.names is None:
            return self._array(value, child)
        if type(value) is bytes:
            return {"bytes": value.hex()}
        if _SEQUENCES.get(name) is type(value):
            return {name: [child(item, i) for i, item in enumerate(value)]}
        if type(value) is dict:
            return {"dict": [[child(key, key), child(item, key)] for key, item in value.items()]}
        if RECORDS.get(name) is type(value):
            return {"record": name, "fields": named(_fields(value))}
        if type(value) is Graph:
            return {"graph": named(graphs.stored_fields(value))}  # without its derived index arrays
        if estimators.is_estimator(value):  # one of our scikit-learn estimators
            return {"estimator": name, "fields": named(estimators.stored_fields(value), True)}
        if not in_estimator:
            return self._pytree(value, place)
        # Try a built-in equivalent, such as a dict for a `Counter`. Without one, `value` comes
        # back.
        if (plain := estimators.as_plain(value)) is value:
            raise TypeError(
                f"cannot save {place}, a {name}: loading would have to run that class's code. Use "
                "strings, numbers, dates, enums or tuples of them, or store the estimator by joblib"
            )
        return self.write(plain, place, True)

    def _array(self, value: Any, child: Callable[[Any, int], Node]) -> Node:
        """Numbers go into `self.arrays`. `child` writes strings and objects into the node."""
        array, is_scalar = np.asarray(value), isinstance(value, np.generic)
        if array.dtype.kind in "OUST":  # objects, or any of NumPy's three kinds of string
            items = [child(item, i) for i, item in enumerate(array.ravel().tolist())]
            dtype = f"|{array.dtype.kind}"
            return {"objects": items, "dtype": dtype, "shape": array.shape, "scalar": is_scalar}
        self.arrays.append(array.astype(array.dtype.newbyteorder("<"), copy=False))  # little-endian
        return {
            "array": len(self.arrays) - 1,
            "dtype": array.dtype.name,
            "shape": array.shape,
            "kind": "jax" if isinstance(value, jax.Array) else "scalar" if is_scalar else "numpy",
        }

    def _pytree(self, value: Any, place: str) -> Node:
        """A pytree class of the user's, by its name and its children."""
        name, (children, _) = type(value).__name__, _one_level(value)
        if any(item is value for item in children.values()):  # JAX takes it for a leaf
            raise TypeError(
                f"cannot save {place}, a {name}: only arrays, numbers, strings and pytrees of them"
            )
        return {
            "node": name,
            "children": [self.write(item, place + key) for key, item in children.items()],
            "names": list(children),
            "static": {k: self.write(x, place) for k, x in _static_fields(value, children).items()},
        }


class Reader:
    """Rebuilds values from JSON nodes. `array_bytes` fetches a stored array by its number.

    In the methods, `like` is None or a template of the value, which supplies the user's classes.
    """

    def __init__(self, array_bytes: Callable[[int], bytes]) -> None:
        self._array_bytes = array_bytes
        # The graphs read so far. A file omits their derived index arrays, which `read_all` adds.
        self._unplanned: list[Graph] = []

    def read_all(self, node: Node, like: Any) -> Any:
        """Read a file's root node, and then complete all its graphs together."""
        value = self.read(node, like)
        graphs.plan_in_place(self._unplanned)
        return value

    def read(self, node: Node, like: Any = None) -> Any:
        """The value that `Writer.write` described by this node."""
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return self._array(node, like)
        if "key" in node:
            return jax.random.wrap_key_data(self.read(node["key"]), impl=node["impl"])
        if "objects" in node:
            items = np.fromiter(map(self.read, node["objects"]), object)
            array = items.astype(node["dtype"][1]).reshape(node["shape"])  # "|U" gives the kind "U"
            return array[()] if node["scalar"] else array
        if "bytes" in node:
            return bytes.fromhex(node["bytes"])
        if "value" in node:
            return CODECS[node["value"]].build(*map(self.read, node["parts"]))
        if "dict" in node:
            templates = like if isinstance(like, dict) else {}
            pairs = ((self.read(key), item) for key, item in node["dict"])
            return {key: self.read(item, templates.get(key)) for key, item in pairs}
        if "record" in node:
            return self.record(RECORDS[node["record"]], node["fields"], like)
        if "graph" in node:
            return self._graph({key: self.read(x) for key, x in node["graph"].items()}, like)
        if "estimator" in node:
            fields = {key: self.read(item) for key, item in node["fields"].items()}
            return estimators.from_fields(node["estimator"], fields)
        if "node" in node:
            return self.pytree(node, like)
        ((kind, items),) = node.items()  # what remains is a list, a tuple or a set
        fits = isinstance(like, list | tuple) and len(like) == len(items)
        return _SEQUENCES[kind](map(self.read, items, like if fits else [None] * len(items)))

    def _array(self, node: Node, like: Any) -> Any:
        """A stored array of numbers, as the kind it was: JAX array, NumPy array or scalar."""
        dtype = jnp.dtype(node["dtype"]).newbyteorder("<")
        array = np.frombuffer(self._array_bytes(node["array"]), dtype).reshape(node["shape"]).copy()
        if hasattr(like, "shape") and tuple(like.shape) != array.shape:
            raise CannotRebuild(
                f"it holds an array of shape {array.shape} where `like` has {like.shape}"
            )
        # Without jax_enable_x64, JAX would round a 64-bit array, so that one stays in NumPy.
        if node["kind"] == "jax" and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
            return jnp.asarray(array)
        return array[()] if node["kind"] == "scalar" else array

    def _graph(self, fields: dict[str, Any], like: Any) -> Graph:
        """Reuse a template that is the same graph, since it may be padded to match other graphs."""
        if isinstance(like, Graph) and graphs.are_equal(fields, graphs.stored_fields(like)):
            return like
        self._unplanned.append(graph := Graph(**fields))
        return graph

    def record(self, cls: type, nodes: dict[str, Node], like: Any) -> Any:
        """One of our dataclasses. For a `Fit`, a template of its parameters alone will do."""
        templates = vars(like) if isinstance(like, cls) else {"params": like}
        templates = {name: templates.get(name) for name in _TEMPLATED}
        return cls(**{k: self.read(x, templates.get(k)) for k, x in nodes.items()})

    def pytree(self, node: Node, like: Any) -> Any:
        """A pytree class of the user's: the structure of `like`, with the stored children."""
        parts, structure = _one_level(like)
        if type(like).__name__ != node["node"] or len(parts) != len(node["children"]):
            raise CannotRebuild(
                f"it holds the class {node['node']}, so pass `like=` a value of the same structure"
            )
        # The first release wrote no names, so its children are taken in order.
        saved = dict(zip(node.get("names", parts), node["children"], strict=True))
        if saved.keys() != parts.keys():
            raise CannotRebuild(f"it holds the names {list(saved)}, and `like` has {list(parts)}")
        for name, item in node.get("static", {}).items():
            if (given := getattr(like, name, None)) != (stored := self.read(item)):
                raise CannotRebuild(
                    f"its {node['node']} has {name}={stored!r}, and `like` has {name}={given!r}"
                )
        return jax.tree.unflatten(structure, (self.read(saved[k], x) for k, x in parts.items()))
