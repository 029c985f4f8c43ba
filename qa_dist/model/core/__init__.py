"""What every family shares: the model interface, span decoding and the stored format."""
