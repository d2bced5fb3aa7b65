"""Data sets, losses, the training step, and prediction."""
