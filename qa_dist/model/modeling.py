"""The recurrent layers after the attention, and the extensions that Anderson proposes."""

import torch
from torch import Tensor, nn

from qa_dist.config.plugins import load_part
from qa_dist.config.schema import ModelConfig
from qa_dist.model.layers import RecurrentLayer, Text, masked_softmax
from qa_dist.model.ops.dropout import Dropout
from qa_dist.model.ops.int16 import Linear


class SelfAttention(nn.Module):
    """Adds to each passage position an attention-weighted summary of the passage."""

    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.queries_and_keys = Linear(width, 2 * config.hidden_size, bias=False)
        self.mix = Linear(2 * width, width)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        queries, keys = self.queries_and_keys(x).chunk(2, dim=2)
        scores = queries / keys.shape[2] ** 0.5 @ keys.mT
        context = masked_softmax(scores, mask[:, None, :], dim=2) @ x
        return x + self.dropout(self.mix(torch.cat([context, x * context], dim=2)).relu())


class Modeling(nn.Module):
    """Maps the attention's output (B, N, input_width) to (B, N, self.width)."""

    width: int

    def __init__(self, config: ModelConfig, input_width: int) -> None:
        super().__init__()

    def forward(self, attended: Tensor, passage: Text, question: Text) -> Tensor:
        raise NotImplementedError


class RecurrentModeling(Modeling):
    """With no layers, the attention's output passes through."""

    def __init__(self, config: ModelConfig, input_width: int) -> None:
        super().__init__(config, input_width)
        width = input_width
        self.residual = config.residual
        self.layers = nn.ModuleList()
        self.reattentions = nn.ModuleList()
        for depth in range(config.modeling_layers):
            if depth > 0 and config.reattention:
                attention = load_part("attention", config)(config)
                self.reattentions.append(attention)
                width = attention.width
            layer = RecurrentLayer(config, width)
            self.layers.append(layer)
            width = layer.width
        self.self_attention = SelfAttention(config, width) if config.self_attention else None
        self.width = width

    def forward(self, attended: Tensor, passage: Text, question: Text) -> Tensor:
        x = attended
        residual_input = passage.states
        for depth, layer in enumerate(self.layers):
            if depth > 0 and self.reattentions:
                x = self.reattentions[depth - 1](passage._replace(states=x), question)
            x = layer(x, passage.lengths)
            if self.residual:  # across the layer and the attention before it
                x = x + residual_input
            if depth == 0 and self.self_attention:
                x = self.self_attention(x, passage.mask)
            residual_input = x
        if self.self_attention and not self.layers:
            x = self.self_attention(x, passage.mask)
        return x
