"""Products of float32 matrices through int16, which some CPUs multiply faster.

The inner dimension is cut into chunks. Within a chunk, each row of the left operand and each column
of the right one has its own scale, and their dot product is exact. Chunks are summed in float32,
in order. So a row of the result depends neither on the other rows nor on the number of threads.
"""

import numba
import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from qa_dist.model.core.padding import round_up
from qa_dist.model.kernels.cpu_tiles import (
    WORD_MULTIPLE,
    claim_task,
    dequantize,
    jit_inline,
    multiply_panels,
    quantize_columns,
    quantize_row,
    sync_thread_count,
    to_numpy,
)
from qa_dist.model.kernels.simd import LANES, load, store

_MAX_CHUNK_SIZE = 400  # bounds the rounding error, and keeps both operands of a tile in L1
_BLOCK_PANELS = 512 // LANES  # a task's part of the right operand, which stays in L2
_BLOCK_GROUPS = 64 // LANES  # and of the left one, in groups of LANES rows
_Arrays = tuple[Array, Array]  # words and their scales


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return left @ right + bias, for matrices whose inner dimension is not empty."""
    (row_count, inner_size) = left.shape
    column_count = right.shape[1]
    chunk_count = -(-inner_size // _MAX_CHUNK_SIZE)
    chunk_size = -(-inner_size // chunk_count)
    rows = pack_columns(left.T, chunk_size)
    columns = pack_columns(right, chunk_size)
    bias = left.new_zeros(column_count) if bias is None else bias.contiguous()
    product = left.new_empty(row_count, column_count)
    _multiply(*map(to_numpy, (*rows, *columns, bias[None], product)))
    return product


def pack_columns(matrix: Tensor, chunk_size: int) -> tuple[Tensor, Tensor]:
    """Return panels (chunk, column / LANES, word, LANES), and their scales (chunk, column)."""
    chunk_count = -(-len(matrix) // chunk_size)
    panel_count = -(-matrix.shape[1] // LANES)
    word_count = round_up(-(-chunk_size // 2), WORD_MULTIPLE)
    panels = matrix.new_empty(chunk_count, panel_count, word_count, LANES, dtype=torch.int32)
    scales = matrix.new_empty(chunk_count, panel_count * LANES)
    if matrix.stride(0) == 1:
        kernel = _quantize_rows
        matrix = matrix.T
    else:
        kernel = _quantize_columns
        matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    sync_thread_count()
    kernel(to_numpy(matrix), chunk_size, panels.numpy(), scales.numpy())
    return panels, scales


@jit_inline
def _get_block_bounds(block: int, block_count: int, size: int) -> tuple[int, int]:
    return block * size // block_count, (block + 1) * size // block_count


# With signatures, each function is compiled once, whatever the distance between rows.
_QUANTIZE_SIGNATURE = "void(f4[:, :], intp, i4[:, :, :, ::1], f4[:, ::1])"
_MULTIPLY_SIGNATURE = (
    "void(i4[:, :, :, ::1], f4[:, ::1], i4[:, :, :, ::1], f4[:, ::1], f4[:, ::1], f4[:, ::1])"
)


@numba.njit(_QUANTIZE_SIGNATURE, cache=True, parallel=True)
def _quantize_rows(matrix: Array, chunk_size: int, panels: Array, scales: Array) -> None:
    word_count = panels.shape[2]
    for task in numba.prange(len(matrix)):
        row = np.intp(task)
        words = np.empty(word_count + LANES, np.int32)
        for chunk in range(len(panels)):
            values = matrix[row, chunk * chunk_size : (chunk + 1) * chunk_size]
            scales[chunk, row] = quantize_row(values, word_count, words)
            panel = panels[chunk, row // LANES]
            lane = np.uintp(row % LANES)
            for k in range(np.uintp(word_count)):
                panel[k, lane] = words[k]


@numba.njit(_QUANTIZE_SIGNATURE, cache=True, parallel=True)
def _quantize_columns(matrix: Array, chunk_size: int, panels: Array, scales: Array) -> None:
    block_count = -(-panels.shape[1] // _BLOCK_PANELS)
    for task in numba.prange(len(panels) * block_count):
        chunk, block = divmod(np.intp(task), block_count)
        first, end = _get_block_bounds(block, block_count, panels.shape[1])
        columns = slice(first * LANES, end * LANES)
        values = matrix[chunk * chunk_size : (chunk + 1) * chunk_size, columns]
        quantize_columns(values, panels[chunk, first:end], scales[chunk, columns])


@jit_inline
def _add_product(
    rows: _Arrays, columns: _Arrays, addend: Array, target: Array, sums: Array
) -> None:
    """Add the product of one chunk and one group of rows. An `addend` of one row is broadcast."""
    (words, row_scales) = rows
    (panels, column_scales) = columns
    multiply_panels(words, len(target), panels, sums)
    for row in range(len(target)):
        addend_row = min(row, len(addend) - 1)
        for j in range(0, target.shape[1], LANES):
            count = target.shape[1] - j
            value = dequantize(sums[row], row_scales[row], column_scales, j)
            store(target, (row, j), count, value + load(addend, (addend_row, j), count))


@numba.njit(_MULTIPLY_SIGNATURE, cache=True, parallel=True)
def _multiply(
    groups: Array, row_scales: Array, panels: Array, scales: Array, bias: Array, product: Array
) -> None:
    row_block_count = -(-groups.shape[1] // _BLOCK_GROUPS)
    column_block_count = -(-panels.shape[1] // _BLOCK_PANELS)
    counter = np.zeros(1, np.intp)
    task_count = row_block_count * column_block_count
    for _ in numba.prange(task_count):
        sums = np.empty((LANES, _BLOCK_PANELS * LANES), np.float32)
        task = claim_task(counter)
        while task < task_count:
            column_block, row_block = divmod(task, row_block_count)
            first_group, end_group = _get_block_bounds(row_block, row_block_count, groups.shape[1])
            first, end = _get_block_bounds(column_block, column_block_count, panels.shape[1])
            block = slice(first * LANES, end * LANES)
            for chunk in range(len(panels)):
                columns = panels[chunk, first:end], scales[chunk, block]
                for group in range(first_group, end_group):
                    rows = groups[chunk, group].T, row_scales[chunk, group * LANES :]
                    target = product[group * LANES : (group + 1) * LANES, block]
                    _add_product(rows, columns, target if chunk else bias[:, block], target, sums)
            task = claim_task(counter)
