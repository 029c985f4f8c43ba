"""Send several small arrays to a device with one copy that the host does not wait for."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

Arrays = Mapping[str, np.ndarray]  # each int64 or float64
Tensors = dict[str, Tensor]


def upload_arrays(arrays: Arrays, device: torch.device) -> Tensors:
    return unpack_arrays(pack_arrays(arrays, device).to(device, non_blocking=True), arrays)


def pack_arrays(arrays: Arrays, device: torch.device) -> Tensor:
    """Copy the arrays into one host buffer, which PyTorch reuses only after its upload ends."""
    size = sum(array.size for array in arrays.values())
    buffer = torch.empty(size, dtype=torch.int64, pin_memory=device.type == "cuda")
    np.concatenate([array.ravel().view(np.int64) for array in arrays.values()], out=buffer.numpy())
    return buffer


def unpack_arrays(buffer: Tensor, like: Arrays) -> Tensors:
    """Return views of `buffer`, with the names, shapes and types of the arrays in `like`."""
    parts = buffer.split([array.size for array in like.values()])
    return {
        name: part.view(getattr(torch, array.dtype.name)).view(array.shape)
        for (name, array), part in zip(like.items(), parts, strict=True)
    }
