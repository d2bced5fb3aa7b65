"""The command, the demo and plots."""
