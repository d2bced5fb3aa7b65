"""Files: models in the UAI and BIF formats, checkpoints, and what earlier releases stored."""
