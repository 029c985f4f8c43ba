"""What to run: the grid, its plan, and the tuning and seed policies. It writes nothing."""
