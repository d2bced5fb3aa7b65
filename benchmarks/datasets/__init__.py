"""Download the public data sets and convert them. See docs/benchmarks.md."""
