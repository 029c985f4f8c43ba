"""Check and time everything that needs a GPU."""
