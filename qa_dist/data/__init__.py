"""The data pipeline: read files, tokenize, encode once, and plan batches."""
