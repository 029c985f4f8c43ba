"""Keep each encoded file and pretrained encoder once, in the cache."""
