"""One training loop for every model, backend, precision and launcher. It needs torch."""
