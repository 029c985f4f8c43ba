"""Fused kernels: Numba on the CPU, Triton on a GPU.

A recurrence kernel is a pair of functions over contiguous tensors, with G gates of H units and
the two directions on one axis. Gates are in PyTorch's order.

    forward(gates, bias, recurrent, lengths, outputs, memory)
    backward(gates, recurrent, lengths, outputs, memory, d_outputs, previous)

    gates      (B, T, 2, G·H)  the input projection of each gate; `forward` writes the activations
                               here, and `backward` the gradients
    bias       (2, 4·H)        for a GRU, the last H are the recurrent bias of its candidate
    recurrent  (2, G·H, H)
    outputs    (B, T, 2, H)
    memory     (B, T, 2, H)    an LSTM's cell, or the recurrent projection of a GRU's candidate,
                               whose gradient `backward` writes here
    previous   (B, T, 2, H)    `backward` writes the hidden state that each step began with

The recurrent state is float32, regardless of the tensors' dtype.
Outputs and gradients are zero past each sequence's length.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

CPU_KERNEL_SETTINGS = "auto", "fused"  # the values of `train.kernels` that select ours on a CPU


class RecurrenceKernel(NamedTuple):
    forward: Callable[..., None]
    backward: Callable[..., None]
    matmul: Callable[[Tensor, Tensor], Tensor] = torch.matmul  # for the gradient of `recurrent`
