"""Read X: from arrays, frames, sparse matrices or dicts to one matrix of features."""
