"""Drawing labellings, and estimating the true marginals from many draws."""
