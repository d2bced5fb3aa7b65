"""Train the weights of a CRF estimator, given its features and encoded labels."""
