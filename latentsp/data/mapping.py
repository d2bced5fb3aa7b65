"""Map the model over each batch of a bucket, and inference over the whole bucket."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.data.batches import Batch, Bucket
from latentsp.graphs.graph import Graph
from latentsp.model.potentials import conform, filled_up, pad_checked

ModelFunction = Callable[..., Any]
BATCH = "batch"  # the name of the axis of examples, over which BatchNorm can average


def takes_key(model: ModelFunction) -> bool:
    """Whether the model has a parameter called `key`, for dropout and the like."""
    try:
        return "key" in inspect.signature(model).parameters
    except (TypeError, ValueError):  # some built-in callables have no signature
        return False


def call_model(
    model: ModelFunction, params: Any, inputs: Any, key: Array | None
) -> tuple[Any, Any]:
    """A model returns potentials, or those and its new running statistics."""
    output = model(params, inputs, **({"key": key} if takes_key(model) else {}))
    is_pair = isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Mapping)
    return output if is_pair else (output, None)


def _concatenate(*parts: Array) -> Array:
    """Join batches. Where some share a table among their factors and others do not, none does."""
    full = max((part.shape[1:] for part in parts), key=len)
    spread = (part if part.ndim > len(full) else part[:, None] for part in parts)
    return jnp.concatenate([jnp.broadcast_to(part, (len(part), *full)) for part in spread])


def map_bucket(
    bucket: Bucket,
    model: ModelFunction,
    params: Any,
    key: Array | None,
    carried: Sequence[Any],
    prepare: Callable[[Batch, Any, Any], Any],
    finish: Callable[[Graph, dict, Any], Any],
) -> list[Any]:
    """For each batch, the stacked `finish(graph, potentials, prepare(example, carried, state))`.

    `prepare` sees one example of a batch, its slice of `carried`, and any state that the model
    returned. It returns values in the bucket's shapes.
    """
    padded = bucket.graph(0).shapes
    parameters = jax.tree.leaves(params)
    returned: list[dict[str, Any]] = []

    def before(example: Batch, own: Any) -> tuple:
        own_key = None if key is None else jax.random.fold_in(key, example.ids)
        potentials, state = call_model(model, params, example.inputs, own_key)
        if example.is_padded and isinstance(potentials, Mapping):
            potentials = filled_up(dict(example.shapes), potentials)
        checked = pad_checked(padded, conform(dict(example.shapes), potentials))
        returned.append({k: p for k, p in potentials.items() if any(p is w for w in parameters)})
        return example.graph_ids, checked, prepare(example, own, state)

    def after(graph_id: Array, potentials: dict, prepared: Any) -> Any:
        return finish(bucket.graph(graph_id), potentials, prepared)

    if len(bucket.batches) == 1:
        whole = jax.vmap(lambda *example: after(*before(*example)), axis_name=BATCH)
        return [whole(bucket.batches[0], carried[0])]

    stages = [
        jax.vmap(before, axis_name=BATCH)(*pair)
        for pair in zip(bucket.batches, carried, strict=True)
    ]
    graph_ids, potentials, prepared = jax.tree.map(_concatenate, *stages)
    # A parameter that every batch returns as its table is not copied for each example.
    common = {
        name: jax.tree.map(lambda x, table=table: table.astype(x.dtype), potentials[name])
        for name, table in returned[0].items()
        if table.shape == padded[name][1:] and all(other.get(name) is table for other in returned)
    }
    results = jax.vmap(lambda g, p, x: after(g, p | common, x))(graph_ids, potentials, prepared)
    ends = np.cumsum([len(batch) for batch in bucket.batches]).tolist()
    return [
        jax.tree.map(lambda x, a=a, b=b: x[a:b], results)
        for a, b in zip([0, *ends], ends, strict=False)
    ]
