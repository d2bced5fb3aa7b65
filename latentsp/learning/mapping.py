"""Map the model over each batch of a bucket, and inference over the whole bucket."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.graphs.graph import UNARY, Axes, Graph
from latentsp.inference.potentials import Potentials, conform, row_shape
from latentsp.inference.structured import Structured
from latentsp.learning.batches import Batch, Bucket

Model = Callable[..., Potentials]


def takes_key(model: Model) -> bool:
    """Whether the model has a parameter called `key`, for dropout and the like."""
    try:
        return "key" in inspect.signature(model).parameters
    except (TypeError, ValueError):  # some built-in callables have no signature
        return False


def _pad(x: Array, shape: Axes, fill: Any = 0) -> Array:
    if x.shape == shape:
        return x
    return jnp.pad(
        x, [(0, size - own) for size, own in zip(shape, x.shape, strict=True)], constant_values=fill
    )


def pad_potentials(
    own: Mapping[str, Axes], padded: Mapping[str, Axes], potentials: Potentials
) -> dict:
    """Check potentials against an example's `own` shapes, and extend them to the bucket's."""

    def extend(name: str, potential: Any) -> Any:
        (values,) = jax.tree.leaves(potential)
        row = row_shape(padded[name], potential)
        if not isinstance(potential, Structured) and not own[name][0] and own[name][1:] != row:
            return jnp.zeros(padded[name], values.dtype)
        return jax.tree.map(
            lambda x: _pad(x, row if x.ndim == len(row) else (padded[name][0], *row)), potential
        )

    return {name: extend(name, potential) for name, potential in conform(own, potentials).items()}


def pad_labels(labels: Array | None, padded: Mapping[str, Axes]) -> Array | None:
    if labels is None:
        return None
    return _pad(labels, padded[UNARY][: labels.ndim], labels.dtype == bool or -1)


def _concatenate(*parts: Array) -> Array:
    """Join batches. Where some share a table among their factors and others do not, none does."""
    full = max((part.shape[1:] for part in parts), key=len)
    spread = (part if part.ndim > len(full) else part[:, None] for part in parts)
    return jnp.concatenate([jnp.broadcast_to(part, (len(part), *full)) for part in spread])


def map_bucket(
    bucket: Bucket,
    model: Model,
    params: Any,
    key: Array | None,
    carried: Sequence[Any],
    prepare: Callable[[Batch, Any], Any],
    finish: Callable[[Graph, dict, Any], Any],
) -> list[Any]:
    """For each batch, the stacked `finish(graph, potentials, prepare(example, carried))`.

    `prepare` sees one example of a batch with its slice of `carried`, and returns values in the
    bucket's shapes.
    """
    padded = bucket.graph(0).shapes
    parameters = {id(leaf) for leaf in jax.tree.leaves(params)}
    returned: list[dict[str, Any]] = []

    def before(example: Batch, own: Any) -> tuple:
        options = {}
        if takes_key(model):
            options["key"] = None if key is None else jax.random.fold_in(key, example.ids)
        potentials = model(params, example.inputs, **options)
        checked = pad_potentials(dict(example.shapes), padded, potentials)
        returned.append({name: p for name, p in potentials.items() if id(p) in parameters})
        return example.graph_ids, checked, prepare(example, own)

    def after(graph_id: Array, potentials: dict, prepared: Any) -> Any:
        return finish(bucket.graph(graph_id), potentials, prepared)

    if len(bucket.batches) == 1:
        return [jax.vmap(lambda *example: after(*before(*example)))(bucket.batches[0], carried[0])]

    stages = [jax.vmap(before)(*pair) for pair in zip(bucket.batches, carried, strict=True)]
    graph_ids, potentials, prepared = jax.tree.map(_concatenate, *stages)
    # A parameter that every batch returns as its table is not copied for each example.
    common = {
        name: table.astype(potentials[name].dtype)
        for name, table in returned[0].items()
        if table.shape == padded[name][1:] and all(other.get(name) is table for other in returned)
    }
    results = jax.vmap(lambda g, p, x: after(g, p | common, x))(graph_ids, potentials, prepared)
    ends = np.cumsum([len(batch) for batch in bucket.batches]).tolist()
    return [
        jax.tree.map(lambda x, a=a, b=b: x[a:b], results)
        for a, b in zip([0, *ends], ends, strict=False)
    ]
