"""The weight step: optax's update, the default optimizers, and when to stop."""
