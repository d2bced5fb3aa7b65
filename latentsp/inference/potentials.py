"""Check the potentials that a user gives, and name what is wrong with them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.graphs.graph import UNARY, Axes, Graph
from latentsp.inference.structured import (
    Cardinality,
    Structured,
    TruncatedLinear,
    as_factors,
    parameters,
)

Potentials = Mapping[str, Any]  # key -> an array of scores, or a structured potential


def row_shape(shape: Axes, potential: Any) -> Axes:
    """The shape of one factor's parameters, in a group whose tables would have `shape`."""
    if isinstance(potential, Cardinality):
        return parameters(potential).shape[-1:]
    return () if isinstance(potential, Structured) else shape[1:]


def _check_structured(full: Axes, name: str, potential: Structured) -> Structured:
    kind, values = type(potential).__name__, parameters(potential)
    arity = len(full) - 1
    if name == UNARY or (arity != 2 and not isinstance(potential, Cardinality)):
        raise ValueError(f"potentials[{name!r}]: {kind} does not fit factors of arity {arity}")
    if isinstance(potential, TruncatedLinear) and not (
        isinstance(potential.cutoff, int | np.integer) and potential.cutoff >= 1
    ):
        raise ValueError(f"potentials[{name!r}]: cutoff must be a positive integer")
    row = row_shape(full, potential)
    if isinstance(potential, Cardinality) and row in ((), (0,)):
        raise ValueError(f"potentials[{name!r}]: Cardinality needs a score for each count")
    if values.shape not in (row, (full[0], *row)):
        raise ValueError(
            f"potentials[{name!r}]: {kind} has shape {values.shape}; "
            f"expected {(full[0], *row)}, or {row} to share it"
        )
    skeleton = jax.tree.structure(potential, is_leaf=lambda x: x is not potential)
    return jax.tree.unflatten(skeleton, [values])


def _check_table(full: Axes, name: str, potential: Any) -> Array:
    table = jnp.asarray(potential)
    if table.shape == full or (name != UNARY and table.shape == full[1:]):
        return table
    if name != UNARY and full[0] == 0:  # no variable fixes an empty group's shape
        return jnp.zeros(full, table.dtype)
    expected = f"{full}" if name == UNARY else f"{full}, or {full[1:]} to share one table"
    hint = ""
    if sorted(table.shape) in (sorted(full), sorted(full[1:])):
        hint = ". Is it transposed?"
    elif full[0] == 2 and len(full) > 3:
        hint = f". The group's scopes have shape (2, {len(full) - 1}): are they transposed?"
    raise ValueError(f"potentials[{name!r}] has shape {table.shape}; expected {expected}{hint}")


def check_potentials(graph: Graph, potentials: Potentials) -> dict[str, Any]:
    """The potentials as JAX arrays of one floating type, at least float32."""
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph; got {type(graph).__name__}")
    return conform(graph.shapes, potentials)


def conform(shapes: Mapping[str, Axes], potentials: Potentials) -> dict[str, Any]:
    """`check_potentials`, for a graph with these shapes."""
    if not isinstance(potentials, Mapping):
        shape = getattr(potentials, "shape", None)
        kind = type(potentials).__name__ if shape is None else f"an array of shape {shape}"
        raise TypeError(
            f"potentials must be a dict with keys from {list(shapes)}, such as "
            f"{{'unary': scores}}; got {kind}"
        )
    checked: dict[str, Any] = {}
    for name, potential in potentials.items():
        if name not in shapes:
            raise ValueError(f"unknown potentials key {name!r}; the graph has {list(shapes)}")
        check = _check_structured if isinstance(potential, Structured) else _check_table
        checked[name] = check(shapes[name], name, potential)
    kinds = [leaf.dtype for leaf in jax.tree.leaves(checked)]
    if any(jnp.issubdtype(kind, jnp.complexfloating) for kind in kinds):
        raise TypeError("potentials must be real numbers")
    floats = [kind.itemsize for kind in kinds if jnp.issubdtype(kind, jnp.floating)]
    dtype = jnp.float32 if floats and max(floats) <= 4 else jnp.result_type(float)
    return jax.tree.map(lambda leaf: leaf.astype(dtype), checked)


def dtype_of(potentials: Potentials) -> np.dtype:
    leaves = jax.tree.leaves(potentials)
    return leaves[0].dtype if leaves else jnp.result_type(float)


def expand(graph: Graph, potentials: Potentials) -> dict[str, Any]:
    """Checked potentials with every key present and a row for every factor."""
    dtype, full = dtype_of(potentials), {}
    for name, shape in graph.shapes.items():
        if name in potentials:
            rows = (shape[0], *row_shape(shape, potentials[name]))
            full[name] = jax.tree.map(lambda x, s=rows: jnp.broadcast_to(x, s), potentials[name])
        elif name == UNARY or not graph.groups[name].is_wide:
            full[name] = jnp.zeros(shape, dtype)
    return full


def as_table(shape: Axes, potential: Any) -> Array:
    """A checked potential as dense scores that broadcast to `shape`."""
    if not isinstance(potential, Structured):
        return potential
    values = parameters(potential)
    is_shared = values.ndim == len(row_shape(shape, potential))
    return as_factors(potential, values[None] if is_shared else values).dense(shape[1:])


def in_use(graph: Graph, name: str, potential: Any) -> Array:
    """A mask of the entries that are not padding, which broadcasts against per-row parameters."""
    if name == UNARY:
        return jnp.arange(graph.max_states) < graph.num_states[:, None]
    group = graph.groups[name]
    rank = len(row_shape(graph.shapes[name], potential))
    mask = jnp.asarray(group.real).reshape(group.size, *[1] * rank)
    if graph.is_ragged and not isinstance(potential, Structured):
        counts = jnp.asarray(graph.num_states)[group.scopes]
        for axis, states in enumerate(np.indices(group.shape, sparse=True)):
            mask = mask & (states[None] < counts[:, axis].reshape(group.size, *[1] * rank))
    return mask


def _bad_entries(graph: Graph, name: str, potential: Any) -> Array:
    (values,) = jax.tree.leaves(potential)
    bad = jnp.isnan(values) | (values == jnp.inf)
    if isinstance(potential, TruncatedLinear):
        bad = ~jnp.isfinite(values)
    mask = in_use(graph, name, potential)
    if values.ndim < mask.ndim:
        return bad & mask.any(0)
    return bad & mask


def has_bad_scores(graph: Graph, potentials: Potentials) -> Array:
    flags = [_bad_entries(graph, name, p).any() for name, p in potentials.items()]
    return jnp.array(flags, bool).any()


def raise_on_bad_scores(graph: Graph, potentials: Potentials) -> None:
    """Name the first NaN or +inf of concrete potentials."""
    for name, potential in potentials.items():
        bad = np.asarray(_bad_entries(graph, name, potential))
        if bad.any():
            place = tuple(np.argwhere(bad)[0].tolist())
            value = float(jax.tree.leaves(potential)[0][place])
            raise ValueError(
                f"potentials[{name!r}] holds {'NaN' if np.isnan(value) else f'{value:+}'} "
                f"at {place}; scores must be finite, or -inf to forbid a state"
            )
