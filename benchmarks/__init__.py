"""Accuracy, speed and memory on real data, beside peers. See docs/benchmarks.md."""
