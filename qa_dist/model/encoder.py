"""The encoders, which read the passage and the question separately, with the same weights."""

from torch import Tensor, nn

from qa_dist.config.schema import ModelConfig
from qa_dist.model.layers import RecurrentLayer


class Encoder(nn.Module):
    """Maps (B, T, input_width) to (B, T, self.width), which is the width that attentions expect."""

    def __init__(self, config: ModelConfig, input_width: int) -> None:
        super().__init__()
        self.width = 2 * config.hidden_size

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        raise NotImplementedError


class RecurrentEncoder(RecurrentLayer):
    """The built-in encoder: one bidirectional layer."""
