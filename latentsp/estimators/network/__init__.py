"""What `BayesianNetwork` is built on: reading frames with missing cells, and EM."""
