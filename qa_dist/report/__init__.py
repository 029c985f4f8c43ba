"""report.html: a self-contained file, because users copy it off the cluster."""
