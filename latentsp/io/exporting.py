"""Let `jax.export` serialise programs that take or return our pytrees."""

import json
from typing import Any

import jax

from latentsp.core.pytree import CLASSES
from latentsp.graphs.skeleton import Child, Form

# The named tuples in a graph's static fields, which describe the shapes of its factors' tables.
# JSON would turn them into plain lists.
_NAMED: dict[str, Any] = {"Child": Child, "Form": Form}


def _encode(value: Any) -> Any:
    """Static fields as JSON: a tuple becomes a list, and a named one {class name: list}."""
    if not isinstance(value, tuple):
        return value
    items, name = list(map(_encode, value)), type(value).__name__
    return {name: items} if name in _NAMED else items


def _decode(node: Any) -> Any:
    if isinstance(node, dict):
        ((name, items),) = node.items()
        return _NAMED[name](*map(_decode, items))
    return tuple(map(_decode, node)) if isinstance(node, list) else node


def register() -> None:
    """Tell JAX how to serialise each of our pytree classes: by its name and its static fields."""
    for cls in CLASSES:  # every dataclass that this package has registered as a pytree
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"latentsp.{cls.__name__}",
            serialize_auxdata=lambda fields: json.dumps(_encode(fields), default=int).encode(),
            deserialize_auxdata=lambda text: _decode(json.loads(text)),
        )
