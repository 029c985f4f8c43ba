"""The character CNN on a CPU, as sums of table rows.

A convolution of embeddings has one term for each offset and character, so those terms fit in a
small table. The kernel skips the padding, and only the pooled position has a gradient.
"""

from typing import Any

import numba
import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from qa_dist.data.examples.vocabulary import PADDING_CHAR
from qa_dist.model.kernels.cpu_tiles import to_numpy

_jit = numba.njit(cache=True)
_NO_POSITION = -1  # where the ReLU gives zero


def convolve_and_pool(chars: Tensor, embeddings: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Map (U, length) to (U, filters): each filter's maximum over a word, after a ReLU."""
    table = embeddings @ weight.permute(2, 1, 0)  # (offset, character, filter)
    return _ConvolveAndPool.apply(chars, table.float().contiguous(), bias).to(table.dtype)


class _ConvolveAndPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chars: Tensor, table: Tensor, bias: Tensor) -> Tensor:
        size = len(table)
        padding = size // 2, (size - 1) // 2
        chars = torch.nn.functional.pad(chars, padding, value=PADDING_CHAR)
        maxima = table.new_zeros(len(chars), len(bias))
        positions = torch.full_like(maxima, _NO_POSITION, dtype=torch.int32)
        _forward(*map(to_numpy, (chars, table, bias, maxima, positions)))
        ctx.table_shape = table.shape
        ctx.save_for_backward(chars, positions)
        return maxima

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, Tensor]:
        chars, positions = ctx.saved_tensors
        d_maxima = gradients[0].contiguous()
        d_table = d_maxima.new_zeros(ctx.table_shape)
        _backward(*map(to_numpy, (chars, positions, d_maxima, d_table)))
        return None, d_table, d_table[0].sum(dim=0)


@_jit
def _forward(chars: Array, table: Array, bias: Array, maxima: Array, positions: Array) -> None:
    size = len(table)
    sums = np.empty_like(bias)
    for word in range(len(chars)):
        for position in range(chars.shape[1] - size + 1):
            if chars[word, position + size // 2] == PADDING_CHAR:
                continue
            for index in range(len(sums)):
                sums[index] = bias[index]
            for offset in range(size):
                terms = table[offset, chars[word, position + offset]]
                for index in range(len(sums)):
                    sums[index] += terms[index]
            for index in range(len(sums)):
                if sums[index] > maxima[word, index]:
                    positions[word, index] = position
                maxima[word, index] = np.maximum(maxima[word, index], sums[index])  # keeps a NaN


@_jit
def _backward(chars: Array, positions: Array, d_maxima: Array, d_table: Array) -> None:
    for word, index in np.ndindex(positions.shape):
        position = positions[word, index]
        if position != _NO_POSITION:
            for offset in range(len(d_table)):
                d_table[offset, chars[word, position + offset], index] += d_maxima[word, index]
