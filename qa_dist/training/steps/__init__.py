"""One optimizer step, under DDP or DeepSpeed."""
