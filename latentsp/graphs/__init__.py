"""Structure: builders, regions, colouring, padding and counting numbers, all in NumPy."""
