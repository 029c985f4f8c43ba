"""Mixed precision for CPUs that have no fast 16-bit floats.

Tensors stay in float32. Wide linear and recurrent layers round the operands of their matrix
products to int16, forward and backward, with an error like float16's.
"""

from typing import Any

import torch
from torch import Tensor, nn

MIN_INT16_WIDTH = 96  # in a narrower layer, rounding the operands costs more than it saves


class Int16Layer(nn.Module):
    """A layer that can multiply in int16.

    The choice is an attribute, so it also holds when a backward pass recomputes the layer.
    """

    is_int16 = False

    def apply_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (self.is_int16 and _is_supported(x, weight)):
            return nn.functional.linear(x, weight, bias)  # ZeRO 3 replaces this function
        return _Int16Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


class Linear(nn.Linear, Int16Layer):
    def forward(self, x: Tensor) -> Tensor:
        return self.apply_linear(x, self.weight, self.bias)


def set_int16(network: nn.Module, is_int16: bool) -> None:
    for module in network.modules():
        if isinstance(module, Int16Layer):
            module.is_int16 = is_int16


def _is_supported(x: Tensor, weight: Tensor) -> bool:
    """Return False for the calls that go to PyTorch, which also reports a wrong shape."""
    return (
        x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and min(weight.shape) >= MIN_INT16_WIDTH
        and x.shape[-1:] == weight.shape[1:]
        and x.numel() > 0
    )


class _Int16Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        from qa_dist.model.kernels.cpu_int16 import matmul

        ctx.matmul = matmul
        ctx.save_for_backward(x, weight)
        return matmul(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        [gradient] = gradients
        # With `create_graph`, the products must be differentiable.
        matmul = torch.matmul if torch.is_grad_enabled() else ctx.matmul
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            matmul(gradient, weight) if needs_x else None,
            matmul(gradient.T, x) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )
