"""Layouts and arithmetic of the GPU recurrence.

A tile is (units, rows) in float32. A block is (units, units) of one gate's recurrent weights.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2


@gluon.constexpr_function
def get_mma_layout(units: int) -> Any:
    return gl.NVMMADistributedLayout([2, 0], [units // 16, 1], [16, 8])


@gluon.constexpr_function
def get_tile_layout(units: int, rows: int) -> Any:
    """Return the MMA accumulator's layout, with a thread's units adjacent for 32-bit accesses."""
    registers = [[1, 0], [0, 1], *([0, 8 << bit] for bit in range((rows // 8).bit_length() - 1))]
    lanes = [[0, 2], [0, 4], [2, 0], [4, 0], [8, 0]]
    warps = [[16 << bit, 0] for bit in range((units // 16).bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [units, rows])


def pack_blocks(weights: Tensor, units: int, dtype: torch.dtype, transpose: bool) -> Tensor:
    """Repack (2, gate, output, input) as (2, output slice, input slice, gate, units²).

    A block is stored in the order of the MMA instruction's registers, so that a thread gets an
    operand with one 16-byte load. Its rows are interleaved, which `_to_tile` undoes.
    """
    slice_count = weights.shape[-1] // units
    blocks = weights.view(2, -1, slice_count, units, slice_count, units).permute(0, 2, 4, 1, 3, 5)
    blocks = blocks.mT if transpose else blocks
    # Rows split into (warp, lane, register), and columns into (instruction, register, lane, half).
    blocks = blocks.unflatten(5, (-1, 2, 4, 2)).unflatten(4, (-1, 8, 2))
    blocks = blocks.permute(0, 1, 2, 3, 7, 4, 5, 9, 8, 6, 10)
    return blocks.to(dtype, memory_format=torch.contiguous_format, copy=True)


@gluon.jit
def _load_block(blocks: gl.tensor, index: gl.constexpr, UNITS: gl.constexpr) -> gl.tensor:
    offsets = gl.arange(0, UNITS * UNITS, gl.BlockedLayout([8], [32], [UNITS // 16], [0]))
    block = gl.load(blocks + offsets + index * UNITS * UNITS)
    block = block.reshape(UNITS // 16, UNITS // 16, 8, 4, 2, 2, 2).permute(1, 5, 2, 0, 4, 3, 6)
    layout: gl.constexpr = gl.DotOperandLayout(0, get_mma_layout(UNITS), 2)
    return gl.convert_layout(block.reshape(UNITS, UNITS), layout, assert_trivial=True)


@gluon.jit
def load_resident_blocks(blocks: gl.tensor, UNITS: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    resident: gl.tuple = ()
    for index in gl.static_range(COUNT):
        resident += (_load_block(blocks, index, UNITS),)
    return resident


@gluon.jit
def allocate_operands(
    dtype: gl.constexpr, UNITS: gl.constexpr, ROWS: gl.constexpr, COUNT: gl.constexpr
) -> gl.tuple:
    """Allocate the shared memory through which `multiply_blocks` passes tiles between warps."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(8, 1, min(8, UNITS // 8), [0, 1])
    operands: gl.tuple = ()
    for _ in gl.static_range(COUNT):
        operands += (gl.allocate_shared_memory(dtype, [UNITS, ROWS], layout),)
    return operands


@gluon.jit
def _to_tile(product: gl.tensor, UNITS: gl.constexpr, ROWS: gl.constexpr) -> gl.tensor:
    """Rename registers, without moving any data."""
    tile = product.reshape(UNITS // 16, 2, 8, ROWS).permute(0, 2, 1, 3).reshape(UNITS, ROWS)
    return gl.convert_layout(tile, get_tile_layout(UNITS, ROWS), assert_trivial=True)


@gluon.jit
def multiply_blocks(
    resident: gl.tuple,
    blocks: gl.tensor,
    operands: gl.tuple,
    tiles: gl.tuple,
    COUNT: gl.constexpr,
    TRANSPOSE: gl.constexpr,
) -> gl.tuple:
    """COUNT tiles: Σᵢ block[i, j] @ tiles[i] for each j or, with TRANSPOSE, block[j, i]."""
    UNITS: gl.constexpr = tiles[0].shape[0]
    ROWS: gl.constexpr = tiles[0].shape[1]
    layout: gl.constexpr = get_mma_layout(UNITS)
    for i in gl.static_range(len(tiles)):
        operands[i].store(tiles[i].to(blocks.dtype.element_ty))
    zeros = gl.zeros((UNITS, ROWS), gl.float32, layout)
    sums: gl.tuple = ()
    for i in gl.static_range(len(tiles)):
        operand = operands[i].load(gl.DotOperandLayout(1, layout, 2))
        updated: gl.tuple = ()
        for j in gl.static_range(COUNT):
            block = _get_block(
                resident, blocks, j * len(tiles) + i if TRANSPOSE else i * COUNT + j, UNITS
            )
            # A shared accumulator would make each MMA instruction wait for the previous one.
            product = _to_tile(mma_v2(block, operand, zeros), UNITS, ROWS)
            updated += (product if i == 0 else sums[j] + product,)
        sums = updated
    return sums


@gluon.jit
def _get_block(
    resident: gl.tuple, blocks: gl.tensor, index: gl.constexpr, UNITS: gl.constexpr
) -> gl.tensor:
    return resident[index] if index < len(resident) else _load_block(blocks, index, UNITS)


@gluon.jit
def tanh(x: gl.tensor) -> gl.tensor:
    """Use the hardware's approximation, whose relative error of 2⁻¹¹ is that of fp16."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def sigmoid(x: gl.tensor) -> gl.tensor:
    return 0.5 * tanh(0.5 * x) + 0.5
