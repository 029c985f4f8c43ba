"""A sweep's directory: its manifest, job records and inputs, and its runs as files show them."""
