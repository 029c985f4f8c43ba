"""A model's weights file, in the safetensors format."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from qa_dist.storage import CorruptFileError, write_atomically

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_MAX_ENTRY_BYTES = 160  # of a tensor in the header, besides its name


def list_names_in_file_order(weights: Mapping[str, Tensor]) -> list[str]:
    """Return the names with the widest types first, which keeps every tensor aligned."""
    return sorted(weights, key=lambda name: -weights[name].element_size())


def write_weights(
    path: Path, weights: Mapping[str, Tensor], gather: Callable[[Tensor], Tensor] = Tensor.detach
) -> None:
    """Write one tensor at a time, as `gather` returns it. The library needs all in host memory."""
    header = {}
    header_size = 8 * (1 + (len(json.dumps(list(weights))) + _MAX_ENTRY_BYTES * len(weights)) // 8)
    with write_atomically(path) as staging, staging.open("wb") as file:
        file.seek(8 + header_size)
        offset = 0
        for name in list_names_in_file_order(weights):
            tensor = gather(weights[name]).cpu().contiguous()
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
            header[name] = {
                "dtype": _DTYPE_NAMES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": (offset, offset + tensor.nbytes),
            }
            offset += tensor.nbytes
        file.seek(0)
        file.write(header_size.to_bytes(8, "little"))
        file.write(json.dumps(header).ljust(header_size).encode())


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the tensors, which are memory-mapped."""
    try:
        return load_file(path)
    except SafetensorError as error:
        raise CorruptFileError(f"{path} is damaged: {error}") from None
