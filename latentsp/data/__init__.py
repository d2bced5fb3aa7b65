"""Examples: data sets, buckets, minibatches, chunks and shards."""
