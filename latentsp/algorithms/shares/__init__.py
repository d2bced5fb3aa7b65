"""Meeting bounds on the share of the variables that is in each state."""
