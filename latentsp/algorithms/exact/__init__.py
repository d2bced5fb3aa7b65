"""Exact answers: chains, forests and junction trees in JAX, and bucket elimination in NumPy."""
