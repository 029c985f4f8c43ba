"""Derive a run's windows, vocabulary and batches from the encoded files."""
