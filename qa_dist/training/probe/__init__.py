"""Choose the fast paths that are correct on this GPU."""
