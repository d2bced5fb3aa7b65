"""What is connected: builders, regions, families and schedules, in NumPy."""
