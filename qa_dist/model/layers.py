"""The building blocks that embeddings, attentions and heads share."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from qa_dist.config.schema import ModelConfig
from qa_dist.model.ops.dropout import Dropout
from qa_dist.model.ops.recurrence import BiRNN


class Text(NamedTuple):
    """A padded batch of encoded passages or questions."""

    states: Tensor  # (B, T, width)
    lengths: Tensor  # (B,)
    mask: Tensor  # (B, T), false at padding

    @classmethod
    def of(cls, states: Tensor, lengths: Tensor) -> "Text":
        positions = torch.arange(states.shape[1], device=states.device)
        return cls(states, lengths, positions < lengths[:, None])


def mask_logits(scores: Tensor, mask: Tensor) -> Tensor:
    """Return the scores in at least float32, with minus infinity where `mask` is false."""
    dtype = torch.promote_types(scores.dtype, torch.float32)
    return torch.where(mask, scores.to(dtype), -torch.inf)


def masked_softmax(scores: Tensor, mask: Tensor, dim: int) -> Tensor:
    return mask_logits(scores, mask).softmax(dim).to(scores.dtype)


def build_dropout(dropout_location: str, config: ModelConfig) -> Dropout:
    """Build dropout that is active only if `model.dropout_on` equals `dropout_location`."""
    return Dropout(config.dropout if config.dropout_on == dropout_location else 0)


class RecurrentLayer(nn.Module):
    """A bidirectional layer with its dropout; `cell` and `size` default to the config's."""

    def __init__(self, config: ModelConfig, input_size: int, cell: str = "", size: int = 0) -> None:
        super().__init__()
        size = size or config.hidden_size
        self.width = 2 * size
        self.rnn = BiRNN(cell or config.cell, input_size, size)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        return self.dropout(self.rnn(x, lengths))
