"""Data sets: check, pad and stack examples, and cut them into minibatches, chunks and shards."""
