"""The structure of a model, without its scores: what is connected, and the order of computation.

`builders` and `regions` take a user's description, and `compiler` turns it into a `Graph`. `layout`
then adds the `Skeleton`, the arrays of indices that the algorithms loop over. Nearly all of this
runs once, in NumPy, outside `jit`.
"""
