"""The data pipeline: read files, tokenise, encode once, and plan batches."""
