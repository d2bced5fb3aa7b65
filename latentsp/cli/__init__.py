"""The `latentsp` command: `solve` answers a question about a model file, and `demo` trains one."""
