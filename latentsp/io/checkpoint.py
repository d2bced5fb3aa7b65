"""One file format for parameters, training states and estimators.

A file is an uncompressed zip archive: `manifest.json` describes a tree, and each array is a member
of raw little-endian bytes. Loading runs no code from the file.
"""

import dataclasses
import importlib
import json
import zipfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from latentsp.factors.banded import Potts, TruncatedLinear
from latentsp.factors.cardinality import Cardinality
from latentsp.graphs.graph import Graph
from latentsp.graphs.layout import laid_out_again
from latentsp.io.atomic import replacing
from latentsp.io.tokens import PathLike
from latentsp.learning.fit import Fit
from latentsp.learning.state import TrainState
from latentsp.model.shares import Shares

FORMAT, VERSION = "latentsp", 1
_SEQUENCES: dict[str, Callable] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_RECORDS: dict[str, Any] = {
    "Fit": Fit,
    "TrainState": TrainState,
    "Potts": Potts,
    "TruncatedLinear": TruncatedLinear,
    "Cardinality": Cardinality,
    "Shares": Shares,
}
# What is stored of a graph. Its skeleton follows from these, and may change between releases.
_GRAPH_FIELDS = ("num_states", "groups", "merges", "colours", "rank", "depth", "num_forests")
# Looked up only when a file holds one, because they need scikit-learn.
_ESTIMATORS = ("ChainCRF", "GraphCRF", "GridCRF", "HiddenCRF", "MultiLabelCRF")


class _NeedsTemplate(ValueError):
    """The file is sound, but `like` is missing or does not fit."""


def _one_level(tree: Any) -> tuple[dict[str, Any], Any]:
    """A node's children by name, and its structure."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    return {jax.tree_util.keystr(path): child for path, child in pairs}, structure


def _encode(value: Any, arrays: list[np.ndarray], place: str) -> Any:
    def child(item: Any, step: Any) -> Any:
        return _encode(item, arrays, f"{place}[{step!r}]")

    name = type(value).__name__
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return {
            "key": child(jax.random.key_data(value), 0),
            "impl": str(jax.random.key_impl(value)),
        }
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "OUS":
            items = [child(item, i) for i, item in enumerate(array.ravel().tolist())]
            return {
                "objects": items,
                "dtype": array.dtype.str,
                "shape": array.shape,
                "scalar": isinstance(value, np.generic),
            }
        if array.dtype.names is None:
            arrays.append(array.astype(array.dtype.newbyteorder("<"), copy=False))
            kind = (
                "jax" if isinstance(value, jax.Array) else "numpy" if array is value else "scalar"
            )
            return {
                "array": len(arrays) - 1,
                "dtype": array.dtype.name,
                "shape": array.shape,
                "kind": kind,
            }
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if _SEQUENCES.get(name) is type(value):
        return {name: [child(item, i) for i, item in enumerate(value)]}
    if type(value) is dict:
        return {"dict": [[child(key, key), child(item, key)] for key, item in value.items()]}
    if _RECORDS.get(name) is type(value):
        return {
            "record": name,
            "fields": {
                f.name: child(getattr(value, f.name), f.name) for f in dataclasses.fields(value)
            },
        }
    if name in _ESTIMATORS and type(value).__module__.startswith("latentsp."):
        return {
            "estimator": name,
            "fields": {key: child(item, key) for key, item in vars(value).items()},
        }
    children, _ = _one_level(value)
    if isinstance(value, Graph):
        children = {f".{field}": getattr(value, field) for field in _GRAPH_FIELDS}
    if any(item is value for item in children.values()):
        raise TypeError(
            f"cannot save {place}, a {name}: only arrays, numbers, strings and pytrees of them"
        )
    items = [_encode(item, arrays, place + key) for key, item in children.items()]
    return {"node": name, "children": items, "names": list(children)}


def save(path: PathLike, value: Any) -> None:
    """Write a value to a file that `load` reads.

    The file is replaced in one step: a crash or a failed write leaves the previous one whole.

    Args:
        path: of the file.
        value: parameters, a `Fit`, its state, a fitted estimator, or any pytree of them.

    Raises:
        TypeError: if the value holds something else, such as a function. The error says where.
        OSError: if the file cannot be written.

    >>> import latentsp as lsp
    >>> lsp.save("params.lsp", {"edges": lsp.Potts(0.5)})
    >>> lsp.load("params.lsp")
    {'edges': Potts(weight=0.5)}
    """
    if not isinstance(path, PathLike):
        raise TypeError(f"save takes the path first, then the value; got a {type(path).__name__}")
    arrays: list[np.ndarray] = []
    manifest = json.dumps(
        {"format": FORMAT, "version": VERSION, "value": _encode(value, arrays, "value")}
    )
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr("manifest.json", manifest)
        for index, array in enumerate(arrays):
            archive.writestr(f"arrays/{index}", array.tobytes())


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    """Refusing compression and a second use bounds the memory by the size of the file."""
    if (info := archive.getinfo(name)).compress_type != zipfile.ZIP_STORED:
        raise zipfile.BadZipFile(f"{name} is compressed")
    del archive.NameToInfo[name]
    return archive.read(info)


def _decode_array(node: dict, archive: zipfile.ZipFile, like: Any) -> Any:
    dtype = jnp.dtype(node["dtype"]).newbyteorder("<")
    raw = _read(archive, f"arrays/{node['array']}")
    array = np.frombuffer(raw, dtype).reshape(node["shape"]).copy()
    if hasattr(like, "shape") and tuple(like.shape) != array.shape:
        raise _NeedsTemplate(
            f"it holds an array of shape {array.shape} where `like` has {like.shape}"
        )
    # Without jax_enable_x64, JAX would round a 64-bit array, so that one stays in NumPy.
    if node["kind"] == "jax" and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return jnp.asarray(array)
    return array[()] if node["kind"] == "scalar" else array


def _graph(fields: dict[str, Any], like: Graph) -> Graph:
    """The template itself if it is the same graph, since it may have been padded with others."""
    same = jax.tree.map(np.array_equal, fields, {name: getattr(like, name) for name in fields})
    if jax.tree.all(same):
        return like
    return laid_out_again(dataclasses.replace(like, skeleton=None, lattice=(), **fields))  # type: ignore[arg-type]


def _decode(node: Any, archive: zipfile.ZipFile, like: Any) -> Any:
    def child(item: Any, template: Any = None) -> Any:
        return _decode(item, archive, template)

    if not isinstance(node, dict):
        return node
    if "array" in node:
        return _decode_array(node, archive, like)
    if "key" in node:
        return jax.random.wrap_key_data(child(node["key"]), impl=node["impl"])
    if "objects" in node:
        items = np.fromiter(map(child, node["objects"]), object)
        array = items.astype(node["dtype"][1]).reshape(node["shape"])
        return array[()] if node["scalar"] else array
    if "bytes" in node:
        return bytes.fromhex(node["bytes"])
    if "dict" in node:
        templates = like if isinstance(like, dict) else {}
        return {
            (name := child(key)): child(item, templates.get(name)) for key, item in node["dict"]
        }
    if "record" in node:
        cls = _RECORDS[node["record"]]
        templates = vars(like) if isinstance(like, cls) else {"params": like}
        return cls(**{key: child(item, templates.get(key)) for key, item in node["fields"].items()})
    if "estimator" in node and node["estimator"] in _ESTIMATORS:
        estimator = getattr(importlib.import_module("latentsp.estimators"), node["estimator"])()
        vars(estimator).update({key: child(item) for key, item in node["fields"].items()})
        return estimator
    if node.get("node") == "Graph" and isinstance(like, Graph):
        pairs = zip(_GRAPH_FIELDS, node["children"], strict=False)
        return _graph({name: child(item, getattr(like, name)) for name, item in pairs}, like)
    if "node" in node:
        parts, structure = _one_level(like)
        if type(like).__name__ != node["node"] or len(parts) != len(node["children"]):
            raise _NeedsTemplate(
                f"it holds the class {node['node']}, so pass `like=` a value of the same structure"
            )
        # The first release wrote no names, so its children are taken in order.
        saved = dict(zip(node.get("names", parts), node["children"], strict=True))
        if saved.keys() != parts.keys():
            raise _NeedsTemplate(f"it holds the names {list(saved)}, and `like` has {list(parts)}")
        return jax.tree.unflatten(structure, (child(saved[key], x) for key, x in parts.items()))
    ((kind, items),) = node.items()
    fits = isinstance(like, list | tuple) and len(like) == len(items)
    return _SEQUENCES[kind](map(child, items, like if fits else [None] * len(items)))


def load(path: PathLike, *, like: Any = None) -> Any:
    """Read what `save` wrote. It runs no code from the file.

    Args:
        path: of the file.
        like: needed only if the value holds a `Graph`, a query's result, or pytree classes of your
            own, such as named tuples or Equinox modules: a value with the same names. For a `Fit`,
            its parameters will do.

    Returns:
        The value.

    Raises:
        ValueError: if the file is damaged, foreign or from a newer release, or if `like` is needed
            and is missing or does not fit.
        OSError: if the file cannot be opened.

    >>> from collections import namedtuple
    >>> import latentsp as lsp
    >>> Layer = namedtuple("Layer", "scale bias")
    >>> lsp.save("layer.lsp", Layer(2.0, 0.5))
    >>> lsp.load("layer.lsp", like=Layer(0.0, 0.0))
    Layer(scale=2.0, bias=0.5)
    """
    with open(path, "rb") as file:
        if file.read(64)[30:43] != b"manifest.json":
            raise ValueError(f"{path} is not a latentsp file, or its start is damaged")
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = json.loads(_read(archive, "manifest.json"))
                if isinstance(manifest, dict) and manifest.get("format") == FORMAT:
                    if (version := manifest["version"]) == VERSION:
                        return _decode(manifest["value"], archive, like)
                    problem = (
                        f"has format version {version}, and this release reads up to {VERSION}: a "
                        "newer latentsp wrote it"
                    )
                else:
                    problem = "is not a latentsp file"
        except _NeedsTemplate as error:
            problem = f"cannot be rebuilt: {error}"
        except (
            zipfile.BadZipFile,
            ArithmeticError,
            AttributeError,
            EOFError,
            LookupError,
            OSError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            problem = f"is damaged: {error}"
    raise ValueError(f"{path} {problem}")
