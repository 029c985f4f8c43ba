"""The recurrence and dropout on a CPU.

Sequences are independent, so each thread runs all time steps of one group of sequences in one
direction, with the weights in its own cache and no barrier between steps.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor
from torch.nn.functional import pad

from qa_dist.model.core.padding import round_up
from qa_dist.model.kernels import RecurrenceKernel
from qa_dist.model.kernels.cpu_tiles import (
    WORD_MULTIPLE,
    claim_task,
    dequantize,
    jit_inline,
    jit_parallel,
    multiply_panels,
    quantize_row,
    sync_thread_count,
    to_numpy,
)
from qa_dist.model.kernels.simd import (
    HAS_BF16_DOT_PRODUCT,
    LANES,
    Vector,
    at_least,
    at_most,
    exceeds,
    load,
    prefetch,
    store,
    uniform,
)

_GROUP_SIZE = 16  # sequences that one task processes together
_Weights = tuple[Array, Array]  # one direction's panels, and in int16 the scales of their columns


def get_kernel(is_int16: bool = False) -> RecurrenceKernel:
    def forward(gates: Tensor, bias: Tensor, recurrent: Tensor, *tensors: Tensor) -> None:
        _launch_kernel(_forward, is_int16, gates, recurrent.mT, *tensors, bias)

    backward = partial(_launch_kernel, _backward, is_int16)
    if not is_int16:
        return RecurrenceKernel(forward, backward)
    from qa_dist.model.kernels.cpu_int16 import matmul  # importing compiles it

    return RecurrenceKernel(forward, backward, matmul)


def dropout(x: Tensor, probability: float, seed: int) -> Tensor:
    """Apply a mask that is a hash of `seed` and the element index, and so need not be stored."""
    if x.dtype not in (torch.float32, torch.bfloat16):
        return dropout(x.float(), probability, seed).to(x.dtype)
    source = x.contiguous().view(-1)
    target = torch.empty_like(source)
    sync_thread_count()
    _dropout(to_numpy(source), to_numpy(target), probability, seed)
    return target.view(x.shape)


def _launch_kernel(
    kernel: Any, is_int16: bool, gates: Tensor, weights: Tensor, *operands: Tensor
) -> None:
    use_bf16_pairs = HAS_BF16_DOT_PRODUCT and gates.dtype == torch.bfloat16
    dtype = torch.bfloat16 if use_bf16_pairs else torch.float32
    task_count = 2 * -(-len(gates) // _GROUP_SIZE)
    max_width = max(weights.shape[1:])
    width = round_up(max_width, LANES) + 32  # padding avoids cache conflicts
    left = torch.zeros(task_count, _GROUP_SIZE, width, dtype=dtype)
    if is_int16:
        from qa_dist.model.kernels.cpu_int16 import pack_columns

        panels, scales = pack_columns(weights.flatten(0, 1), chunk_size=weights.shape[1])
        factors = torch.zeros_like(left, dtype=panels.dtype)
    else:
        panels = _pack_panels(weights.to(dtype))
        scales = torch.empty(2, 0)
        factors = left.view(panels.dtype)
    scratch = torch.zeros(task_count, 3, _GROUP_SIZE, width)
    sync_thread_count()
    kernel(*map(to_numpy, (left, factors, scratch, gates, panels, scales, *operands)))


def _pack_panels(weights: Tensor) -> Tensor:
    """Reshape (2, K, N) to (2, N / LANES, K, LANES); bfloat16 packs the K rows in pairs."""
    rows_per_word = 4 // weights.itemsize
    row_padding = -weights.shape[1] % (rows_per_word * WORD_MULTIPLE)
    weights = pad(weights, (0, -weights.shape[2] % LANES, 0, row_padding))
    panels = (
        weights.unflatten(2, (-1, LANES)).unflatten(1, (-1, rows_per_word)).permute(0, 3, 1, 4, 2)
    )
    panels = panels.flatten(3).contiguous()
    return panels if rows_per_word == 1 else panels.view(torch.uint32)


@jit_inline
def _tanh(x: Vector) -> Vector:
    """Approximate tanh to float32 precision, by a minimax rational fit on [-9, 9]."""
    x = at_most(at_least(x, -9.0), 9.0)
    s = x * x
    numerator = (
        ((1.335471363e-8 * s + 2.060912428e-5) * s + 3.495590867e-3) * s + 0.1338102801
    ) * s
    denominator = (
        ((7.776580919e-7 * s + 3.285639166e-4) * s + 2.587699282e-2) * s + 0.4671434361
    ) * s
    return x * (numerator + 1.0) / (denominator + 1.0)


@jit_inline
def _sigmoid(x: Vector) -> Vector:
    return 0.5 * _tanh(0.5 * x) + 0.5


@jit_inline
def _multiply_weights(
    left: Array,
    factors: Array,
    row_count: int,
    weights: _Weights,
    product: Array,
    row_scales: Array,
) -> None:
    """Set product = left @ weights. `factors` is `left` as words: a view, except in int16."""
    panels, scales = weights
    word_count = panels.shape[1]
    int16_row_count = row_count if len(scales) else 0
    for row in range(int16_row_count):
        row_scales[row] = quantize_row(left[row, : 2 * word_count], word_count, factors[row])
    multiply_panels(factors, row_count, panels, product)
    for row in range(int16_row_count):
        for j in range(0, len(scales), LANES):
            store(product, (row, j), LANES, dequantize(product[row], row_scales[row], scales, j))


@jit_inline
def _prefetch_step(array: Array, b: int, t: int, direction: int) -> None:
    """Prefetch a step, which has more memory streams than the hardware prefetcher can track."""
    for j in range(0, array.shape[3], LANES):
        prefetch(array, (b, t, direction, j))


@jit_inline
def _get_max_length(lengths: Array, first_row: int, row_count: int) -> int:
    max_length = 0
    for b in range(first_row, first_row + row_count):
        max_length = max(max_length, lengths[b])
    return max_length


@jit_inline
def _zero_padding(array: Array, b: int, length: int, direction: int) -> None:
    for t in range(length, array.shape[1]):
        for j in range(0, array.shape[3], LANES):
            store(array, (b, t, direction, j), array.shape[3] - j, 0)


@jit_inline
def _forward_group(
    first_row: int,
    direction: int,
    hidden: Array,
    factors: Array,
    scratch: Array,
    gates: Array,
    weights: _Weights,
    lengths: Array,
    outputs: Array,
    memory: Array,
    bias: Array,
) -> None:
    state = scratch[0]
    projected = scratch[1]
    row_scales = scratch[2, 0]
    row_count = min(_GROUP_SIZE, len(gates) - first_row)
    size = outputs.shape[3]
    is_lstm = gates.shape[3] == 4 * size
    for step in range(_get_max_length(lengths, first_row, row_count)):
        _multiply_weights(hidden, factors, row_count, weights, projected, row_scales)
        for row in range(row_count):
            b = first_row + row
            if step >= lengths[b]:
                continue
            t = lengths[b] - 1 - step if direction else step
            t_next = t - 1 if direction else t + 1
            _prefetch_step(gates, b, t_next, direction)
            _prefetch_step(outputs, b, t_next, direction)
            _prefetch_step(memory, b, t_next, direction)
            for j in range(0, size, LANES):
                n = size - j
                j1 = j + size
                j2 = j + 2 * size
                j3 = j + 3 * size
                x0 = load(gates, (b, t, direction, j), n) + load(bias, (direction, j), n)
                x1 = load(gates, (b, t, direction, j1), n) + load(bias, (direction, j1), n)
                x2 = load(gates, (b, t, direction, j2), n) + load(bias, (direction, j2), n)
                gate0 = _sigmoid(x0 + load(projected, (row, j), n))  # input, or reset
                gate1 = _sigmoid(x1 + load(projected, (row, j1), n))  # forget, or update
                if is_lstm:
                    x3 = load(gates, (b, t, direction, j3), n) + load(bias, (direction, j3), n)
                    candidate = _tanh(x2 + load(projected, (row, j2), n))
                    output_gate = _sigmoid(x3 + load(projected, (row, j3), n))
                    cell = gate1 * load(state, (row, j), n) + gate0 * candidate
                    h = output_gate * _tanh(cell)
                    store(state, (row, j), n, cell)
                    store(gates, (b, t, direction, j3), n, output_gate)
                else:
                    cell = load(projected, (row, j2), n) + load(bias, (direction, j3), n)
                    candidate = _tanh(x2 + gate0 * cell)
                    h = candidate + gate1 * (load(state, (row, j), n) - candidate)
                    store(state, (row, j), n, h)
                store(hidden, (row, j), n, h)
                store(outputs, (b, t, direction, j), n, h)
                store(memory, (b, t, direction, j), n, cell)
                store(gates, (b, t, direction, j), n, gate0)
                store(gates, (b, t, direction, j1), n, gate1)
                store(gates, (b, t, direction, j2), n, candidate)
    for b in range(first_row, first_row + row_count):
        _zero_padding(outputs, b, lengths[b], direction)


@jit_inline
def _backward_group(
    first_row: int,
    direction: int,
    d_projected: Array,
    factors: Array,
    scratch: Array,
    gates: Array,
    weights: _Weights,
    lengths: Array,
    outputs: Array,
    memory: Array,
    d_outputs: Array,
    previous: Array,
) -> None:
    state = scratch[0]
    d_hidden = scratch[1]
    row_scales = scratch[2, 0]
    row_count = min(_GROUP_SIZE, len(gates) - first_row)
    size = outputs.shape[3]
    is_lstm = gates.shape[3] == 4 * size
    for step in range(_get_max_length(lengths, first_row, row_count) - 1, -1, -1):
        for row in range(row_count):
            b = first_row + row
            if step >= lengths[b]:
                continue
            t = lengths[b] - 1 - step if direction else step
            t_prev = t + 1 if direction else t - 1
            _prefetch_step(gates, b, t_prev, direction)
            _prefetch_step(d_outputs, b, t_prev, direction)
            _prefetch_step(previous, b, t_prev, direction)
            _prefetch_step(outputs, b, 2 * t_prev - t, direction)
            _prefetch_step(memory, b, 2 * t_prev - t, direction)
            for j in range(0, size, LANES):
                n = size - j
                j1 = j + size
                j2 = j + 2 * size
                j3 = j + 3 * size
                n_prev = n if step else 0  # the first step began from zeros
                gate0 = load(gates, (b, t, direction, j), n)
                gate1 = load(gates, (b, t, direction, j1), n)
                candidate = load(gates, (b, t, direction, j2), n)
                cell = load(memory, (b, t, direction, j), n)
                h_prev = load(outputs, (b, t_prev, direction, j), n_prev)
                d_h = load(d_outputs, (b, t, direction, j), n) + load(d_hidden, (row, j), n)
                if is_lstm:
                    output_gate = load(gates, (b, t, direction, j3), n)
                    tanh_c = _tanh(cell)
                    d_c = load(state, (row, j), n) + d_h * output_gate * (1 - tanh_c * tanh_c)
                    d0 = d_c * candidate
                    d1 = d_c * load(memory, (b, t_prev, direction, j), n_prev)
                    d2 = d_projected2 = d_c * gate0 * (1 - candidate * candidate)
                    d3 = d_h * tanh_c * output_gate * (1 - output_gate)
                    store(state, (row, j), n, d_c * gate1)
                    store(gates, (b, t, direction, j3), n, d3)
                    store(d_projected, (row, j3), n, d3)
                else:
                    d_h = d_h + load(state, (row, j), n)
                    d2 = d_h * (1 - gate1) * (1 - candidate * candidate)
                    d0 = d2 * cell
                    d1 = d_h * (h_prev - candidate)
                    d_projected2 = d2 * gate0
                    store(state, (row, j), n, d_h * gate1)
                    store(memory, (b, t, direction, j), n, d_projected2)
                d0 = d0 * gate0 * (1 - gate0)
                d1 = d1 * gate1 * (1 - gate1)
                store(previous, (b, t, direction, j), n, h_prev)
                store(gates, (b, t, direction, j), n, d0)
                store(gates, (b, t, direction, j1), n, d1)
                store(gates, (b, t, direction, j2), n, d2)
                store(d_projected, (row, j), n, d0)
                store(d_projected, (row, j1), n, d1)
                store(d_projected, (row, j2), n, d_projected2)
        _multiply_weights(d_projected, factors, row_count, weights, d_hidden, row_scales)
    for b in range(first_row, first_row + row_count):
        _zero_padding(gates, b, lengths[b], direction)
        _zero_padding(memory, b, lengths[b], direction)
        _zero_padding(previous, b, lengths[b], direction)


@jit_parallel
def _forward(left: Array, factors: Array, scratch: Array, *operands: Array) -> None:
    gates, panels, scales, lengths, outputs, memory, bias = operands
    counter = np.zeros(1, np.intp)
    for _ in numba.prange(len(scratch)):
        task = claim_task(counter)
        while task < len(scratch):
            direction, group = divmod(task, len(scratch) // 2)
            buffers = left[task], factors[task], scratch[task]
            weights = panels[direction], scales[direction]
            tensors = gates, weights, lengths, outputs, memory, bias
            _forward_group(group * _GROUP_SIZE, direction, *buffers, *tensors)
            task = claim_task(counter)


@jit_parallel
def _backward(left: Array, factors: Array, scratch: Array, *operands: Array) -> None:
    gates, panels, scales, lengths, outputs, memory, d_outputs, previous = operands
    counter = np.zeros(1, np.intp)
    for _ in numba.prange(len(scratch)):
        task = claim_task(counter)
        while task < len(scratch):
            direction, group = divmod(task, len(scratch) // 2)
            buffers = left[task], factors[task], scratch[task]
            weights = panels[direction], scales[direction]
            tensors = gates, weights, lengths, outputs, memory, d_outputs, previous
            _backward_group(group * _GROUP_SIZE, direction, *buffers, *tensors)
            task = claim_task(counter)


@jit_parallel
def _dropout(source: Array, target: Array, probability: float, seed: int) -> None:
    scale = 1 / (1 - probability)
    for vector_index in numba.prange(-(-len(source) // LANES)):
        offset = np.intp(vector_index) * LANES
        n = min(len(source) - offset, LANES)
        keep_mask = exceeds(uniform(seed, offset), probability)
        store(target, (offset,), n, keep_mask * scale * load(source, (offset,), n))
