"""Pretrained Transformer encoders, through `transformers`, behind the model interface."""
