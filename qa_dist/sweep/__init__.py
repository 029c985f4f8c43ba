"""What to run: the grid, its plan and manifest, the job records, and each run's state."""
