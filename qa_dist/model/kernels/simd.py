"""A vector of floats as a Numba type, so that kernels can keep whole tiles in registers.

LLVM splits it into whatever registers the CPU has. Arrays of uint16 hold bfloat16, arrays of uint32
hold pairs of them, and arrays of int32 hold pairs of int16. A vector carries such words unchanged.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

# Four rows of this many sums, and a row of weights, fit the register file.
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 64 if "+avx512f" in _FEATURES else 16
HAS_BF16_DOT_PRODUCT = "+avx512bf16" in _FEATURES
_CACHE_LINE = 64
_REGISTER_LANES = 16

_INT = ir.IntType(32)
_POINTER = ir.IntType(8).as_pointer()
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def _make_lane_indices(first: int, count: int) -> Any:
    return ir.Constant(ir.VectorType(_INT, count), list(range(first, first + count)))


_PAIRS = ir.VectorType(_BFloat(), 2 * _REGISTER_LANES)
_LANE_INDICES = _make_lane_indices(0, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_vector = _VectorType()
Vector = Any  # for annotations


def _broadcast(builder: Any, scalar: Any) -> Any:
    zeros = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    return builder.shuffle_vector(builder.insert_element(zeros, scalar, _INT(0)), zeros, _INTS(0))


def _as_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    if numba_type == _vector:
        return value
    return _broadcast(builder, context.cast(builder, value, numba_type, types.float32))


def _call_intrinsic(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _get_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return the address of `array[index]`, given as an intrinsic's first two arguments."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index = [
        context.cast(builder, value, value_type, types.intp)
        for value, value_type in zip(
            cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True
        )
    ]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, _POINTER)


def _make_lane_mask(builder: Any, count: Any) -> Any:
    limit = _broadcast(builder, builder.trunc(count, _INT))
    return builder.icmp_signed("<", _LANE_INDICES, limit)


@intrinsic
def splat(_: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _as_vector(context, builder, arguments[0], number)

    return _vector(number), emit


@intrinsic
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Load up to `count` elements starting at `array[index]`; the other lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_bfloat16 = array.dtype == types.uint16
        vector_type, name = (_SHORTS, "i16") if is_bfloat16 else (_FLOATS, "f32")
        address = _get_address(context, builder, signature, arguments)
        operands = address, _INT(2), _make_lane_mask(builder, arguments[2]), vector_type(None)
        value = _call_intrinsic(
            builder, f"llvm.masked.load.v{LANES}{name}.p0", vector_type, *operands
        )
        if is_bfloat16:
            value = builder.bitcast(builder.shl(builder.zext(value, _INTS), _INTS(16)), _FLOATS)
        return value

    return _vector(array, index, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = _as_vector(context, builder, arguments[3], vector)
        name = "f32"
        if array.dtype == types.uint16:
            rounded = builder.add(builder.bitcast(value, _INTS), _INTS(0x8000))
            value = builder.trunc(builder.lshr(rounded, _INTS(16)), _SHORTS)
            name = "i16"
        address = _get_address(context, builder, signature, arguments)
        is_full = builder.icmp_signed(">=", arguments[2], arguments[2].type(LANES))
        with builder.if_else(is_full, likely=True) as (full, partial):
            with full:  # AMD's AVX2 cores run a masked store in microcode
                builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=2)
            with partial:
                operands = value, address, _INT(2), _make_lane_mask(builder, arguments[2])
                _call_intrinsic(
                    builder, f"llvm.masked.store.v{LANES}{name}.p0", ir.VoidType(), *operands
                )

    return types.void(array, index, types.intp, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the vector at `array[index]`, which may be out of bounds."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _get_address(context, builder, signature, arguments)
        for offset in range(0, LANES * array.dtype.bitwidth // 8, _CACHE_LINE):
            line = builder.gep(address, [_INT(offset)], source_etype=ir.IntType(8))
            _call_intrinsic(
                builder, "llvm.prefetch.p0", ir.VoidType(), line, _INT(0), _INT(2), _INT(1)
            )

    return types.void(array, index), emit


@intrinsic
def multiply_add(_: Any, sums: Any, factor: Any, vector: Any) -> Any:
    """Return sums + factor · vector. A pair as `factor` pairs the lanes; int16 sums to int32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        factors = _broadcast(builder, arguments[1])
        vector = arguments[2]
        if factor == types.float32:
            return _call_intrinsic(
                builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, factors, vector, sums
            )
        add_products = _add_int16_products if factor == types.int32 else _add_bfloat16_products
        return add_products(builder, sums, factors, vector)

    return _vector(sums, factor, vector), emit


def _add_bfloat16_products(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    registers = []
    for first in range(0, LANES, _REGISTER_LANES):
        lanes = _make_lane_indices(first, _REGISTER_LANES)
        part, *pairs = (builder.shuffle_vector(x, x, lanes) for x in (sums, left, right))
        pairs = [builder.bitcast(x, _PAIRS) for x in pairs]
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        registers.append(_call_intrinsic(builder, name, part.type, part, *pairs))
    halves = [
        builder.shuffle_vector(*registers[i : i + 2], _make_lane_indices(0, 32)) for i in (0, 2)
    ]
    return builder.shuffle_vector(*halves, _LANE_INDICES)


def _add_int16_products(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """Emit the pattern that LLVM recognizes as x86's `pmaddwd`."""
    shorts, ints = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
    products = builder.mul(*(builder.sext(builder.bitcast(x, shorts), ints) for x in (left, right)))
    even, odd = (
        builder.shuffle_vector(products, products, _INTS(list(range(first, 2 * LANES, 2))))
        for first in (0, 1)
    )
    total = builder.add(builder.bitcast(sums, _INTS), builder.add(even, odd))
    return builder.bitcast(total, _FLOATS)


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        zero = ir.FloatType()(0)
        total = _call_intrinsic(builder, name, zero.type, zero, *arguments)
        total.fastmath.add("reassoc")
        return total

    return types.float32(vector), emit


@intrinsic
def uniform(_: Any, seed: Any, position: Any) -> Any:
    """Draw numbers in [0, 1) from `position` on: a Weyl sequence through MurmurHash3's mixer."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        key, first = (_broadcast(builder, builder.trunc(value, _INT)) for value in arguments)
        x = builder.add(builder.mul(builder.add(first, _LANE_INDICES), _INTS(0x9E3779B1)), key)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = builder.mul(builder.xor(x, builder.lshr(x, _INTS(shift))), _INTS(factor))
        return builder.fmul(builder.sitofp(builder.lshr(x, _INTS(8)), _FLOATS), _FLOATS(2.0**-24))

    return _vector(types.int64, types.int64), emit


def _make_lanewise(instruction: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def operation(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            a = _as_vector(context, builder, arguments[0], left)
            return instruction(builder, a, _as_vector(context, builder, arguments[1], right))

        return _vector(left, right), emit

    return operation


def _make_unary(instruction: Callable[[Any, Any], Any]) -> Any:
    @intrinsic
    def operation(_: Any, vector: Any) -> Any:
        return _vector(vector), lambda _, builder, __, arguments: instruction(builder, *arguments)

    return operation


def _pack_int16_pairs(builder: Any, *halves: Any) -> Any:
    # Adding 1.5 · 2²³ leaves the nearest integer in the low bits of a float.
    rounded = (builder.fadd(x, _FLOATS(1.5 * 2**23), flags=["contract"]) for x in halves)
    low, high = (builder.bitcast(x, _INTS) for x in rounded)
    words = builder.or_(builder.and_(low, _INTS(0xFFFF)), builder.shl(high, _INTS(16)))
    return builder.bitcast(words, _FLOATS)


def _overload_operator(symbol: Any, instruction: str) -> None:
    operation = _make_lanewise(
        lambda code, a, b: getattr(code, instruction)(a, b, flags=["contract"])
    )

    @overload(symbol, inline="always")
    def _(left, right):  # type: ignore[no-untyped-def]  # Numba compares this with the lambda's
        return (lambda left, right: operation(left, right)) if _vector in (left, right) else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")

pack_int16_pairs = _make_lanewise(_pack_int16_pairs)
to_floats = _make_unary(lambda code, x: code.sitofp(code.bitcast(x, _INTS), _FLOATS))  # from int32
sqrt = _make_unary(lambda code, x: _call_intrinsic(code, f"llvm.sqrt.v{LANES}f32", _FLOATS, x))
exceeds = _make_lanewise(
    lambda code, a, b: code.uitofp(code.fcmp_ordered(">", a, b), _FLOATS)
)  # 1 or 0
# Both propagate a NaN in their first argument, so that divergence is detected.
at_most = _make_lanewise(lambda code, a, b: code.select(code.fcmp_ordered(">", a, b), b, a))
at_least = _make_lanewise(lambda code, a, b: code.select(code.fcmp_ordered("<", a, b), b, a))
