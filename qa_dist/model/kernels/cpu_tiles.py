"""What the CPU kernels share: threads, the innermost matrix product, and rounding to int16.

The right operand of a product is stored as panels, (N / LANES, words, LANES). A word is one
float32, or the values of two rows in bfloat16 or int16.
"""

from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from numpy import ndarray as Array
from torch import Tensor

from qa_dist.model.kernels.simd import (
    LANES,
    Vector,
    load,
    multiply_add,
    pack_int16_pairs,
    splat,
    sqrt,
    store,
    sum_lanes,
    to_floats,
)

WORD_MULTIPLE = 2  # of a panel's length, since the innermost loop is unrolled
# Vectors are scaled to this Euclidean norm. Then each element fits in int16 and, by the
# Cauchy-Schwarz inequality, each dot product in int32. Rounding changes a vector of K elements by
# about √(K / 12) / 32767 of its norm, even with outliers: 2e-4 at K = 400, as float16 does.
_INT16_NORM = 32767.0
_MIN_SQUARED_NORM = 1e-30

jit_inline = numba.njit(cache=True, forceinline=True, _nrt=False)  # without reference counts
jit_parallel = numba.njit(cache=True, parallel=True)


def to_numpy(tensor: Tensor) -> Array:
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def sync_thread_count() -> None:
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != thread_count:  # Numba's first call resets the shared OpenMP pool
        torch.set_num_threads(thread_count)


@intrinsic
def claim_task(_: Any, counter: Any) -> Any:
    """Atomically increment `counter[0]`, and return its previous value.

    `prange` alone gives all threads equal shares, so it runs at the speed of the busiest core.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = context.make_array(counter)(context, builder, arguments[0]).data
        one = context.get_constant(counter.dtype, 1)
        return builder.atomic_rmw("add", address, one, "monotonic")

    return counter.dtype(counter), emit


@jit_inline
def multiply_panels(left: Array, row_count: int, panels: Array, product: Array) -> None:
    """Set product = left @ panels, in tiles of four rows that stay in registers."""
    for panel in range(len(panels)):
        for row in range(0, row_count, 4):
            a = b = c = d = splat(0)
            for iteration in range(np.uintp(panels.shape[1] // WORD_MULTIPLE)):
                for unrolled in range(np.uintp(WORD_MULTIPLE)):
                    k = iteration * np.uintp(WORD_MULTIPLE) + unrolled
                    w = load(panels, (panel, k, 0), LANES)
                    a = multiply_add(a, left[row, k], w)
                    b = multiply_add(b, left[row + 1, k], w)
                    c = multiply_add(c, left[row + 2, k], w)
                    d = multiply_add(d, left[row + 3, k], w)
            for offset, sums in enumerate((a, b, c, d)):
                store(product, (row + offset, panel * LANES), LANES, sums)


@jit_inline
def quantize_row(values: Array, word_count: int, words: Array) -> np.float32:
    """Pack elements k and k + `word_count` into word k, and return the scale that restores them."""
    squares = splat(0)
    for k in range(0, len(values), LANES):
        x = load(values, (k,), len(values) - k)
        squares = squares + x * x
    scale = np.float32(np.sqrt(sum_lanes(squares) + _MIN_SQUARED_NORM) / _INT16_NORM)
    factor = 1 / splat(scale)
    for k in range(0, word_count, LANES):
        low = load(values, (k,), len(values) - k)
        high = load(values, (k + word_count,), len(values) - k - word_count)
        store(words, (k,), LANES, pack_int16_pairs(low * factor, high * factor))
    return scale


@jit_inline
def quantize_columns(values: Array, panels: Array, scales: Array) -> None:
    """Apply `quantize_row` to each column of `values`."""
    (row_count, column_count) = values.shape
    word_count = panels.shape[1]
    scales[:] = _MIN_SQUARED_NORM
    for k in range(row_count):
        for j in range(0, column_count, LANES):
            x = load(values, (k, j), column_count - j)
            store(scales, (j,), LANES, load(scales, (j,), LANES) + x * x)
    for panel in range(len(panels)):
        j = panel * LANES
        scale = sqrt(load(scales, (j,), LANES)) / _INT16_NORM
        store(scales, (j,), LANES, scale)
        factor = 1 / scale
        count = column_count - j
        for k in range(word_count):
            low = load(values, (k, j), count if k < row_count else 0)
            high = load(values, (k + word_count, j), count if k + word_count < row_count else 0)
            store(panels, (panel, k, 0), LANES, pack_int16_pairs(low * factor, high * factor))


@jit_inline
def dequantize(sums: Array, row_scale: float, column_scales: Array, j: int) -> Vector:
    """Rescale, from column `j` on, a row that `multiply_panels` computed from int16 operands."""
    return to_floats(load(sums, (j,), LANES)) * row_scale * load(column_scales, (j,), LANES)
