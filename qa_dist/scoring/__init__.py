"""The official metrics, and the statistics that compare configurations."""
