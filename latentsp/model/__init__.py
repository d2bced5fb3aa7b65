"""Check a user's potentials, labels and counting numbers, and build the `Model` that is solved."""
