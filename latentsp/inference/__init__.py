"""Potentials, the message update, its loop, and the questions that it answers."""
