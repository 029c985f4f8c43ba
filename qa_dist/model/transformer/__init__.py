"""Pretrained Transformer encoders, through `transformers`, behind the model interface."""

from qa_dist.model.transformer.network import TransformerNetwork

__all__ = ["TransformerNetwork"]
