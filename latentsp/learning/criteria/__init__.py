"""Training criteria. Each is a loss for one example; base.py says what a criterion must supply."""
