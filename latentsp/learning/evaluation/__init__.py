"""The objective and its gradient, summed over examples wherever they come from."""
