"""Program 2: criteria, one step and one loop; and prediction."""
