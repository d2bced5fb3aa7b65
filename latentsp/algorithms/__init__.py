"""How to solve a model, and how to differentiate the solution."""
