"""Start and end scores (B, N, 2). The output layers have no bias, which a softmax would cancel."""

import torch
from torch import Tensor, nn

from qa_dist.config.schema import ModelConfig
from qa_dist.model.layers import RecurrentLayer
from qa_dist.model.ops.int16 import Linear


class Head(nn.Module):
    """Maps the outputs of the attention and of the modeling layers to (B, N, 2)."""

    def __init__(self, config: ModelConfig, attended_width: int, modeled_width: int) -> None:
        super().__init__()

    def forward(self, attended: Tensor, modeled: Tensor, lengths: Tensor) -> Tensor:
        raise NotImplementedError


class MLPHead(Head):
    """Anderson's head: one ReLU layer over the last states."""

    def __init__(self, config: ModelConfig, attended_width: int, modeled_width: int) -> None:
        super().__init__(config, attended_width, modeled_width)
        self.hidden = Linear(modeled_width, config.hidden_size)
        self.scores = Linear(config.hidden_size, 2, bias=False)

    def forward(self, attended: Tensor, modeled: Tensor, lengths: Tensor) -> Tensor:
        return self.scores(self.hidden(modeled).relu())


class BiDAFHead(Head):
    """Start from [attended; modeled], and end from [attended; one more layer over modeled]."""

    def __init__(self, config: ModelConfig, attended_width: int, modeled_width: int) -> None:
        super().__init__(config, attended_width, modeled_width)
        self.end_layer = RecurrentLayer(config, modeled_width)
        self.both = Linear(attended_width, 2, bias=False)
        self.start = Linear(modeled_width, 1, bias=False)
        self.end = Linear(self.end_layer.width, 1, bias=False)

    def forward(self, attended: Tensor, modeled: Tensor, lengths: Tensor) -> Tensor:
        end = self.end(self.end_layer(modeled, lengths))
        return self.both(attended) + torch.cat([self.start(modeled), end], dim=2)
