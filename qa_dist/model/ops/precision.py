"""Resolve `train.precision` for a device. Weights stay in float32 throughout."""

from contextlib import AbstractContextManager

import torch
from torch import nn

from qa_dist.errors import InputError
from qa_dist.model.kernels import CPU_KERNEL_SETTINGS
from qa_dist.model.ops.int16 import set_int16

_AUTOCAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# Where int16 is measured to be faster. Zen 2 and Broadwell multiply it no faster than float32.
_INT16_CPU_NAMES = ("znver3",)


def resolve_precision(requested: str, device: torch.device, kernels: str = "auto") -> str:
    """Return the precision to use. Without our `kernels`, `auto` chooses among PyTorch's own."""
    if device.type == "cuda":
        if requested == "int16":
            raise InputError("train.precision='int16' is for CPUs; on a GPU, use 'auto'")
        if requested == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
            raise InputError(f"train.precision='bf16': {torch.cuda.get_device_name()} has no bf16")
        return "fp16" if requested == "auto" else requested
    if requested != "auto":
        return requested
    if torch.cpu._is_avx512_bf16_supported():
        return "bf16"
    from llvmlite.binding import get_host_cpu_name  # slow to import, and a GPU run needs none of it

    has_fast_int16 = kernels in CPU_KERNEL_SETTINGS and get_host_cpu_name() in _INT16_CPU_NAMES
    return "int16" if has_fast_int16 else "fp32"


def use_precision(
    network: nn.Module, device: torch.device, precision: str
) -> AbstractContextManager[object]:
    """Set the network's layers to `precision`, and return the context for its forward pass."""
    if device.type == "cpu":
        set_int16(network, precision == "int16")
    return autocast(device, precision)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    dtype = _AUTOCAST_DTYPES.get(precision)
    # Each weight is used about once a step, and CUDA graphs cannot capture the autocast cache.
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
