"""The recurrence on a GPU, in Gluon (Triton with explicit layouts): one launch for all time steps.

A program takes a few sequences through one direction and computes one slice of the hidden units.
Its weights stay in registers as far as they fit; the rest are read through the L1 cache. Tiles are
(unit, sequence), so that 8 sequences fill an MMA instruction.

Up to 128 units there is one slice. With more, the programs of a group exchange tiles at every time
step (see `gpu_exchange`): hidden states in the forward pass, and their partial gradients in the
backward pass.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from qa_dist.model.kernels import RecurrenceKernel
from qa_dist.model.kernels.gpu_exchange import SLOT_COUNT, receive_tiles, send_tile
from qa_dist.model.kernels.gpu_tiles import (
    allocate_operands,
    get_tile_layout,
    load_resident_blocks,
    multiply_blocks,
    pack_blocks,
    sigmoid,
    tanh,
)

MAX_SINGLE_SLICE_SIZE = 128


class Tiling(NamedTuple):
    units: int  # hidden units per program; a warp has 16
    rows: int  # sequences per program
    weight_registers: int  # per thread, of at most 255


def get_tiling(hidden_size: int) -> Tiling:
    if hidden_size <= MAX_SINGLE_SLICE_SIZE:
        return Tiling(max(16, triton.next_power_of_2(hidden_size)), 8, 128)
    return Tiling(64, 8, 144)


def get_constants(gate_count: int, hidden_size: int) -> dict[str, int]:
    """Return the compile-time arguments of both kernels."""
    units, rows, weight_registers = get_tiling(hidden_size)
    slice_count = triton.cdiv(hidden_size, units)
    return {
        "GATES": gate_count,
        "SIZE": hidden_size,
        "UNITS": units,
        "ROWS": rows,
        "SLICES": slice_count,
        "RESIDENT": min(gate_count * slice_count, weight_registers // (units // 4)),
    }


def get_compile_options(hidden_size: int) -> dict[str, Any]:
    return {
        "num_warps": get_tiling(hidden_size).units // 16,
        "enable_fp_fusion": True,
        "debug": True,  # keeps the assertion on the exchange's timeout
        "sanitize_overflow": False,
    }


def forward(
    gates: Tensor, bias: Tensor, recurrent: Tensor, lengths: Tensor, outputs: Tensor, memory: Tensor
) -> None:
    _launch_kernel(forward_kernel, gates, recurrent, lengths, outputs, memory, bias)


def backward(
    gates: Tensor,
    recurrent: Tensor,
    lengths: Tensor,
    outputs: Tensor,
    memory: Tensor,
    d_outputs: Tensor,
    previous: Tensor,
) -> None:
    _launch_kernel(backward_kernel, gates, recurrent, lengths, outputs, memory, d_outputs, previous)


KERNEL = RecurrenceKernel(forward, backward)


def _launch_kernel(kernel: Any, gates: Tensor, recurrent: Tensor, *tensors: Tensor) -> None:
    batch_size, step_count, _, gate_width = gates.shape
    hidden_size = recurrent.shape[-1]
    is_backward = kernel is backward_kernel
    constants = get_constants(gate_width // hidden_size, hidden_size)
    units = constants["UNITS"]
    rows = constants["ROWS"]
    slice_count = constants["SLICES"]
    group_count = 2 * triton.cdiv(batch_size, rows)

    padding = slice_count * units - hidden_size
    weights = pad(recurrent.unflatten(1, (-1, hidden_size)), (0, padding, 0, padding))
    blocks = pack_blocks(weights, units, gates.dtype, transpose=is_backward)
    tile_count = 0  # forward, all slices read the same tiles; backward, each has its own
    if slice_count > 1:
        tile_count = SLOT_COUNT * slice_count * (slice_count if is_backward else 1)
    mailbox = gates.new_zeros(group_count, tile_count, units, rows, dtype=torch.int32)
    # A group's programs have consecutive indices, so the GPU schedules them together.
    kernel[(group_count * slice_count,)](
        *(gates, blocks, mailbox, *tensors, batch_size, step_count),
        **constants,
        **get_compile_options(hidden_size),
    )


@gluon.jit
def get_coordinates(
    lengths: gl.tensor,
    batch_size: gl.tensor,
    step_count: gl.tensor,
    SIZE: gl.constexpr,
    UNITS: gl.constexpr,
    ROWS: gl.constexpr,
    SLICES: gl.constexpr,
) -> gl.tuple:
    """Return this program's part of the work. `origin` indexes (batch, time, direction)."""
    layout: gl.constexpr = get_tile_layout(UNITS, ROWS)
    group = gl.program_id(0) // SLICES
    own_slice = gl.program_id(0) % SLICES
    direction = group % 2
    units = own_slice * UNITS + gl.arange(0, UNITS, gl.SliceLayout(1, layout))[:, None]
    rows = group // 2 * ROWS + gl.arange(0, ROWS, gl.SliceLayout(0, layout))[None, :]
    length = gl.load(lengths + rows, rows < batch_size, other=0).to(gl.int32)
    origin = rows.to(gl.int64) * step_count * 2 + direction
    in_bounds = (rows < batch_size) & (units < SIZE)
    return group, own_slice, direction, units, length, origin, in_bounds


@gluon.jit
def get_time(step: gl.tensor, length: gl.tensor, direction: gl.tensor) -> gl.tensor:
    """Return a step's time index. Direction 1 reverses each sequence within its length."""
    return gl.where((step < length) & (direction + 0 * length == 1), length - 1 - step, step)


@gluon.jit
def load_gates(
    pointer: gl.tensor, mask: gl.tensor, SIZE: gl.constexpr, GATES: gl.constexpr
) -> gl.tuple:
    tiles: gl.tuple = ()
    for gate in gl.static_range(GATES):
        tiles += (gl.load(pointer + gate * SIZE, mask, other=0.0),)
    return tiles


@gluon.jit
def store_gates(pointer: gl.tensor, tiles: gl.tuple, mask: gl.tensor, SIZE: gl.constexpr) -> None:
    for gate in gl.static_range(len(tiles)):
        gl.store(pointer + gate * SIZE, tiles[gate], mask)


@gluon.jit(do_not_specialize=["lengths", "batch_size", "step_count"])
def forward_kernel(
    gates: gl.tensor,
    blocks: gl.tensor,
    mailbox: gl.tensor,
    lengths: gl.tensor,
    outputs: gl.tensor,
    memory: gl.tensor,
    bias: gl.tensor,
    batch_size: gl.int32,
    step_count: gl.int32,
    GATES: gl.constexpr,
    SIZE: gl.constexpr,
    UNITS: gl.constexpr,
    ROWS: gl.constexpr,
    SLICES: gl.constexpr,
    RESIDENT: gl.constexpr,
) -> None:
    group, own_slice, direction, units, length, origin, in_bounds = get_coordinates(
        lengths, batch_size, step_count, SIZE, UNITS, ROWS, SLICES
    )
    gates += origin * GATES * SIZE + units
    outputs += origin * SIZE + units
    memory += origin * SIZE + units
    blocks += (direction * SLICES + own_slice) * SLICES * GATES * UNITS * UNITS
    resident = load_resident_blocks(blocks, UNITS, RESIDENT)
    operands = allocate_operands(blocks.dtype.element_ty, UNITS, ROWS, SLICES)
    b = load_gates(bias + direction * 4 * SIZE + units, units < SIZE, SIZE, 4)

    h = gl.zeros((UNITS, ROWS), gl.float32, get_tile_layout(UNITS, ROWS))
    cell = h  # for a GRU, the candidate's recurrent term
    x = load_gates(
        gates + get_time(0, length, direction) * 2 * GATES * SIZE, in_bounds, SIZE, GATES
    )
    max_length = gl.max(gl.max(length, 1), 0)
    if SLICES > 1:
        send_tile(mailbox, group, own_slice, 0, h, SLICES)
    for step in range(max_length):
        following = gates + get_time(step + 1, length, direction) * 2 * GATES * SIZE
        prefetched = load_gates(following, in_bounds & (step + 1 < length), SIZE, GATES)
        states = receive_tiles(mailbox, group, step, h, SLICES) if SLICES > 1 else (h,)
        r = multiply_blocks(resident, blocks, operands, states, GATES, False)

        gate0 = sigmoid(r[0] + (x[0] + b[0]))  # input, or reset
        gate1 = sigmoid(r[1] + (x[1] + b[1]))  # forget, or update
        if GATES == 4:
            candidate = tanh(r[2] + (x[2] + b[2]))
            output_gate = sigmoid(r[3] + (x[3] + b[3]))
            cell = gate1 * cell + gate0 * candidate
            h = output_gate * tanh(cell)
            activations: gl.tuple = gate0, gate1, candidate, output_gate
        else:
            cell = r[2] + b[3]
            candidate = tanh(x[2] + b[2] + gate0 * cell)
            h = candidate + gate1 * (h - candidate)
            activations = gate0, gate1, candidate
        if SLICES > 1:
            send_tile(mailbox, group, own_slice, step + 1, h, SLICES)

        offset = get_time(step, length, direction) * 2 * SIZE
        gl.store(outputs + offset, gl.where(step < length, h, 0.0), in_bounds)
        gl.store(memory + offset, cell, in_bounds)
        store_gates(gates + offset * GATES, activations, in_bounds, SIZE)
        x = prefetched

    for step in range(max_length, step_count):
        gl.store(outputs + step * 2 * SIZE, 0.0, in_bounds)


@gluon.jit
def load_saved_step(
    pointers: gl.tuple,
    step: gl.tensor,
    length: gl.tensor,
    direction: gl.tensor,
    in_bounds: gl.tensor,
    SIZE: gl.constexpr,
    GATES: gl.constexpr,
) -> gl.tuple:
    """Load what the backward pass reads for one step, as zeros outside the sequence."""
    gates, outputs, memory, d_outputs = pointers
    offset = get_time(step, length, direction) * 2 * SIZE
    preceding = offset + (2 * direction - 1) * 2 * SIZE
    active = in_bounds & (gl.minimum(step, length) >= 0) & (step < length)
    has_preceding = active & (gl.minimum(step, length) > 0)
    tiles = load_gates(gates + offset * GATES, active, SIZE, GATES)
    tiles += load_gates(memory + offset, active, SIZE, 1)
    tiles += load_gates(d_outputs + offset, active, SIZE, 1)
    tiles += load_gates(outputs + preceding, has_preceding, SIZE, 1)
    if GATES == 4:
        tiles += load_gates(memory + preceding, has_preceding, SIZE, 1)
    return tiles


@gluon.jit(do_not_specialize=["lengths", "batch_size", "step_count"])
def backward_kernel(
    gates: gl.tensor,
    blocks: gl.tensor,
    mailbox: gl.tensor,
    lengths: gl.tensor,
    outputs: gl.tensor,
    memory: gl.tensor,
    d_outputs: gl.tensor,
    previous: gl.tensor,
    batch_size: gl.int32,
    step_count: gl.int32,
    GATES: gl.constexpr,
    SIZE: gl.constexpr,
    UNITS: gl.constexpr,
    ROWS: gl.constexpr,
    SLICES: gl.constexpr,
    RESIDENT: gl.constexpr,
) -> None:
    group, own_slice, direction, units, length, origin, in_bounds = get_coordinates(
        lengths, batch_size, step_count, SIZE, UNITS, ROWS, SLICES
    )
    gates += origin * GATES * SIZE + units
    outputs += origin * SIZE + units
    memory += origin * SIZE + units
    d_outputs += origin * SIZE + units
    previous += origin * SIZE + units
    blocks += (direction * SLICES + own_slice) * SLICES * GATES * UNITS * UNITS
    resident = load_resident_blocks(blocks, UNITS, RESIDENT)
    operands = allocate_operands(blocks.dtype.element_ty, UNITS, ROWS, GATES)

    zeros = gl.zeros((UNITS, ROWS), gl.float32, get_tile_layout(UNITS, ROWS))
    max_length = gl.max(gl.max(length, 1), 0)
    for step in range(max_length, step_count):
        store_gates(gates + step * 2 * GATES * SIZE, (zeros,) * GATES, in_bounds, SIZE)
        gl.store(memory + step * 2 * SIZE, zeros, in_bounds)
        gl.store(previous + step * 2 * SIZE, zeros, in_bounds)

    d_h = zeros
    d_cell = zeros
    pointers = gates, outputs, memory, d_outputs
    saved = load_saved_step(pointers, max_length - 1, length, direction, in_bounds, SIZE, GATES)
    for completed in range(max_length):
        step = max_length - 1 - completed
        prefetched = load_saved_step(pointers, step - 1, length, direction, in_bounds, SIZE, GATES)
        gate0 = saved[0].to(gl.float32)
        gate1 = saved[1].to(gl.float32)
        candidate = saved[2].to(gl.float32)
        cell = saved[GATES].to(gl.float32)
        d_h += saved[GATES + 1]
        h_previous = saved[GATES + 2]
        if GATES == 4:
            output_gate = saved[3].to(gl.float32)
            cell_tanh = tanh(cell)
            d_cell += d_h * output_gate * (1 - cell_tanh * cell_tanh)
            d_gates: gl.tuple = (
                d_cell * candidate * gate0 * (1 - gate0),
                d_cell * saved[GATES + 3] * gate1 * (1 - gate1),
                d_cell * gate0 * (1 - candidate * candidate),
                d_h * cell_tanh * output_gate * (1 - output_gate),
            )
            d_recurrent = d_gates
            d_h = zeros
            d_cell = d_cell * gate1
        else:
            d_candidate = d_h * (1 - gate1) * (1 - candidate * candidate)
            d_gates = (
                d_candidate * cell * gate0 * (1 - gate0),
                d_h * (h_previous - candidate) * gate1 * (1 - gate1),
                d_candidate,
            )
            d_recurrent = d_gates[0], d_gates[1], d_candidate * gate0
            d_h *= gate1

        partial_sums = multiply_blocks(resident, blocks, operands, d_recurrent, SLICES, True)
        if SLICES > 1:
            for index in gl.static_range(SLICES):
                channel = group * SLICES + index
                send_tile(mailbox, channel, own_slice, completed, partial_sums[index], SLICES)
        offset = get_time(step, length, direction) * 2 * SIZE
        store_gates(gates + offset * GATES, d_gates, in_bounds, SIZE)
        gl.store(previous + offset, h_previous, in_bounds)
        if GATES == 3:
            gl.store(memory + offset, d_recurrent[2], in_bounds)
        if SLICES > 1:
            channel = group * SLICES + own_slice
            partial_sums = receive_tiles(mailbox, channel, completed, d_h, SLICES)
        for index in gl.static_range(SLICES):
            d_h += partial_sums[index]
        saved = prefetched
