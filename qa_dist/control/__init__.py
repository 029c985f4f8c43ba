"""What moves a sweep forward: a launch, and the drivers that run inside its jobs."""
