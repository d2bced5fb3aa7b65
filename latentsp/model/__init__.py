"""A graph with its scores, temperature and counting numbers, checked: one representation."""
