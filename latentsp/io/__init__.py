"""Files: UAI models and checkpoints."""
