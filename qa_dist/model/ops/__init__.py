"""PyTorch operations that run on our kernels where those are faster."""
