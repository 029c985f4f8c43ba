"""The typed settings tree, and how files, site profiles and overrides fill it."""
