"""What a factor is: one file for each kind."""
