"""Mixed precision for CPUs that have no fast 16-bit floats.

Tensors stay in float32. Wide linear and recurrent layers round the operands of their matrix
products to int16, forward and backward, with an error like float16's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

MIN_INT16_WIDTH = 96  # in a narrower layer, rounding the operands costs more than it saves

_is_enabled = ContextVar("is_int16_enabled", default=False)


@contextmanager
def enable_int16() -> Iterator[None]:
    token = _is_enabled.set(True)
    try:
        with _LinearMode():
            yield
    finally:
        _is_enabled.reset(token)


def is_int16_enabled() -> bool:
    """It is suspended under `torch.func`, which cannot transform a Numba kernel, and under
    `torch.utils.checkpoint`, whose second forward pass is outside the context."""
    return (
        _is_enabled.get()
        and not torch._C._are_functorch_transforms_active()
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    )


class _LinearMode(TorchFunctionMode):
    """Reaches every `nn.Linear`, in plug-ins and pretrained encoders too."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is linear and not kwargs and _is_supported(*args) and is_int16_enabled():
            return _apply_linear(*args)
        return function(*args, **kwargs or {})


def _is_supported(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Other calls go to PyTorch, which also reports those with wrong shapes."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return (
        all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
        and all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)
        and not torch.is_autocast_enabled("cpu")
        and weight.ndim == 2
        and min(weight.shape) >= MIN_INT16_WIDTH
        and x.shape[-1:] == weight.shape[1:]
        and x.numel() > 0
        and (bias is None or bias.shape == weight.shape[:1])
    )


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        from qa_dist.model.kernels.cpu_int16 import matmul

        ctx.matmul = matmul
        ctx.save_for_backward(x, weight)
        return matmul(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight) = ctx.saved_tensors
        [gradient] = gradients
        # With `create_graph`, the products must be differentiable.
        matmul = torch.matmul if torch.is_grad_enabled() else ctx.matmul
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            matmul(gradient, weight) if needs_x else None,
            matmul(gradient.T, x) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )
