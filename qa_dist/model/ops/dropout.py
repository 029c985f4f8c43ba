"""Dropout. PyTorch's CPU kernel draws random numbers serially, costing 1/8 of a step."""

from typing import Any

import torch
from torch import Tensor, nn


class Dropout(nn.Module):
    def __init__(self, probability: float | None) -> None:
        super().__init__()
        self.probability = probability or 0
        self.kernels = "auto"

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.probability:
            return x
        if not x.is_cpu or self.kernels == "stock":
            return nn.functional.dropout(x, self.probability)
        return apply_dropout(x, self.probability)

    @property
    def p(self) -> float:
        """Return the probability under nn.Dropout's name, which `transformers` reads."""
        return self.probability


def apply_dropout(x: Tensor, probability: float) -> Tensor:
    """Apply dropout to a CPU tensor without storing the mask."""
    return _HashedDropout.apply(x, probability, int(torch.randint(2**32, ())))


class _HashedDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, probability: float, seed: int) -> Tensor:
        from qa_dist.model.kernels import cpu

        ctx.mask_arguments = probability, seed
        return cpu.dropout(x, probability, seed)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _HashedDropout.apply(gradients[0], *ctx.mask_arguments), None, None
