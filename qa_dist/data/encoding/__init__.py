"""Turn questions and word vectors into arrays."""
