"""The command and its demo."""
