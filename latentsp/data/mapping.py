"""Map the user's model over each batch of a bucket, and inference over the whole bucket.

The examples of a *batch* have inputs of one shape. A *bucket* holds batches whose graphs are padded
to one shape, so their potentials can be padded and joined once the model has run. Potentials are a
dict of scores, with a key for the unaries and for each named group of factors.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from latentsp.data.batches import Batch, Bucket, ModelInputs
from latentsp.graphs.graph import Graph
from latentsp.model.potentials import Checked, check_against_shapes, pad_checked, pad_unchecked

ModelFunction = Callable[..., Any]  # the user's `model(params, inputs)`, which gives potentials
BATCH = "batch"  # the name of the axis of examples, over which BatchNorm can average


def takes_key(model: ModelFunction) -> bool:
    """Whether the model has a parameter called `key`, for dropout and the like."""
    try:
        return "key" in inspect.signature(model).parameters
    except (TypeError, ValueError):  # some built-in callables have no signature
        return False


def call_model(
    model: ModelFunction, params: Any, inputs: ModelInputs, key: Array | None
) -> tuple[Any, Any]:
    """The model's potentials, and its new running statistics, or None if it returns none."""
    output = model(params, inputs, **({"key": key} if takes_key(model) else {}))
    is_pair = isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Mapping)
    return output if is_pair else (output, None)


def _concatenate(*parts: Array) -> Array:
    """Join the batches' arrays along their axis of examples.

    If one batch has a table for each factor, another batch's shared table is broadcast to match.
    """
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
    """Run the model and then `finish` on every example, and return each batch's stacked results.

    Args:
        bucket, model, params: the examples, and the model that gives their potentials.
        key: a random key for the model, from which each example derives its own; or None.
        carried: for each batch, a pytree with a leading axis of examples, such as their messages.
        prepare: `prepare(example, its slice of carried, the model's new running statistics)` runs
            batch by batch. It must pad what it returns to the shapes of the bucket's graphs.
        finish: `finish(padded graph, padded potentials, result of prepare)` runs in one `vmap`
            over the whole bucket, and so is compiled once.
    """
    padded = bucket.graph(0).shapes  # by key, the shape of the potentials on the padded graphs
    parameters = jax.tree.leaves(params)
    # For each batch, the potentials that are simply a leaf of `params`. Tracing fills this in.
    passed_through: list[dict[str, Array]] = []

    def run_model(example: Batch, its_carried: Any) -> tuple[Array, Checked, Any]:
        """One example's graph's index in the bucket, padded potentials, and result of `prepare`."""
        example_key = None if key is None else jax.random.fold_in(key, example.ids)
        potentials, state = call_model(model, params, example.inputs, example_key)
        if example.is_padded and isinstance(potentials, Mapping):
            # The user padded the graph, but the model may return potentials of its original size.
            potentials = pad_unchecked(dict(example.shapes), potentials)
        # Check them against the example's own shapes, and then pad them with zeros to the bucket's.
        checked = pad_checked(padded, check_against_shapes(dict(example.shapes), potentials))
        passed_through.append(
            {name: p for name, p in potentials.items() if any(p is leaf for leaf in parameters)}
        )
        return example.graph_ids, checked, prepare(example, its_carried, state)

    def run_finish(graph_id: Array, potentials: Checked, prepared: Any) -> Any:
        return finish(bucket.graph(graph_id), potentials, prepared)

    if len(bucket.batches) == 1:  # in a single `vmap`, what the examples share stays unbatched
        whole = jax.vmap(lambda *example: run_finish(*run_model(*example)), axis_name=BATCH)
        return [whole(bucket.batches[0], carried[0])]

    outputs = [
        jax.vmap(run_model, axis_name=BATCH)(*pair)
        for pair in zip(bucket.batches, carried, strict=True)
    ]
    graph_ids, potentials, prepared = jax.tree.map(_concatenate, *outputs)
    # `vmap` has copied every table for each example. Where all the batches return one parameter
    # as a table that its factors share, use that parameter in place of the copies.
    common = {
        name: jax.tree.map(lambda x, table=table: table.astype(x.dtype), potentials[name])
        for name, table in passed_through[0].items()
        if table.shape == padded[name][1:]
        and all(other.get(name) is table for other in passed_through)
    }
    finish_all = jax.vmap(lambda graph_id, tables, x: run_finish(graph_id, tables | common, x))
    results = finish_all(graph_ids, potentials, prepared)
    ends = np.cumsum([len(batch) for batch in bucket.batches]).tolist()
    return [
        jax.tree.map(lambda x, start=start, end=end: x[start:end], results)
        for start, end in zip([0, *ends], ends, strict=False)
    ]
