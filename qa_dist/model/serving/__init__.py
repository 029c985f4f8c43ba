"""Create or load a model of any family, and predict with it."""
