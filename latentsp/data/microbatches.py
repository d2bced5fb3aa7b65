"""Cut a large batch of examples into *microbatches*, which a CPU evaluates in turn in its cache.

Their gradients are added up, so the result is that of the whole batch.

A data set holds its examples in *buckets*, whose graphs are padded to one shape, and within those
in batches, whose inputs have one shape.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from latentsp.data.batches import Bucket
from latentsp.graphs.graph import UNARY

# The unary scores in a microbatch. Fewer fit the cache better, and take more turns of the loop.
SCORES_PER_MICROBATCH = 2**18
# The entries of junction trees in a microbatch. Derivatives of exact marginals keep several copies
# of those tables, so this bounds their memory.
CLIQUE_ENTRIES = 2**23


def count(bucket: Bucket, params: Any) -> int:
    """How many microbatches to cut the bucket's batch into; 1 to leave the bucket whole.

    A bucket of several batches is left whole, because `microbatch` slices a single batch.
    """
    if len(bucket.batches) > 1 or jax.default_backend() != "cpu":
        return 1
    num_examples, num_weights = len(bucket.batches[0]), optax.tree.size(params)
    scores = num_examples * math.prod(bucket.graphs.shapes[UNARY])  # × variables × states
    # Each microbatch adds a gradient of `num_weights` numbers to the total, however small it is.
    # With at least as many scores as that, the addition does not outweigh the work on the scores.
    for_scores = scores // max(SCORES_PER_MICROBATCH, num_weights)
    # One example's junction tree. None for a forest, and for a graph too wide to solve exactly.
    cliques = bucket.graphs.skeleton.cliques
    for_cliques = 0 if cliques is None else num_examples * cliques.num_entries // CLIQUE_ENTRIES
    return max(1, min(num_examples, max(for_scores, for_cliques)))


def microbatch(bucket: Bucket, count: int, index: Array) -> Bucket:
    """The bucket with only microbatch `index` of `count`.

    All have one size, so the last may overlap the one before. Repeated examples get weight 0.
    """
    (batch,) = bucket.batches
    size = -(-len(batch) // count)  # rounded up
    start = jnp.minimum(index * size, len(batch) - size)
    sliced = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), batch)
    is_new = start + jnp.arange(size, dtype=start.dtype) >= index * size
    sliced = replace(sliced, weights=jnp.where(is_new, sliced.weights, 0))
    return replace(bucket, batches=(sliced,))
