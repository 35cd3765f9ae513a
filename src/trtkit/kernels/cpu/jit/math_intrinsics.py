"""LLVM IR for the vector arithmetic of `language`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.jit import emit, language
from trtkit.kernels.cpu.jit.emit import ADDRESS, I32, VOID
from trtkit.kernels.cpu.jit.language import LANES, ROUNDER
from trtkit.kernels.cpu.jit.numba_types import FLOATS, VECTOR, WORDS, Intrinsics, on_vectors, plain, types
from trtkit.kernels.cpu.jit.target import host

INTRINSICS = Intrinsics()
_FLUSH_TO_ZERO = 0x8040  # MXCSR's FTZ and DAZ


@INTRINSICS.defines(language.full)
def _full(typing: Any, value: Any) -> Any:
    return VECTOR(value), on_vectors(lambda builder, vector: vector)


@INTRINSICS.defines(language.lane_numbers)
def _lane_numbers(typing: Any) -> Any:
    return VECTOR(), plain(lambda builder: FLOATS([float(lane) for lane in range(LANES)]))


@INTRINSICS.defines(language.fma)
def _fma(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    return VECTOR(first, second, addend), on_vectors(emit.multiply_add)


def _greater(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@INTRINSICS.defines(language.maximum)
def _maximum(typing: Any, first: Any, second: Any) -> Any:
    return VECTOR(first, second), on_vectors(_greater)


@INTRINSICS.defines(language.where_less)
def _where_less(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def generate(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)

    return VECTOR(left, right, then, otherwise), on_vectors(generate)


def _llvm_function(name: str) -> Callable[..., Any]:
    return plain(lambda builder, vector: emit.call(builder, f"llvm.{name}.v{LANES}f32", FLOATS, vector))


@INTRINSICS.defines(language.magnitude)
def _magnitude(typing: Any, vector: Any) -> Any:
    return VECTOR(VECTOR), _llvm_function("fabs")


@INTRINSICS.defines(language.square_root)
def _square_root(typing: Any, vector: Any) -> Any:
    return VECTOR(VECTOR), _llvm_function("sqrt")


def _reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    """A butterfly reduction, whose order is the same for every width of register."""

    def generate(builder: Any, vector: Any) -> Any:
        for step in range(1, LANES.bit_length()):
            vector = combine(builder, vector, emit.shuffle(builder, vector, (i ^ LANES >> step for i in range(LANES))))
        return builder.extract_element(vector, I32(0))

    return plain(generate)


@INTRINSICS.defines(language.lane_sum)
def _lane_sum(typing: Any, vector: Any) -> Any:
    return types.float32(VECTOR), _reduction(ir.IRBuilder.fadd)


@INTRINSICS.defines(language.lane_maximum)
def _lane_maximum(typing: Any, vector: Any) -> Any:
    return types.float32(VECTOR), _reduction(_greater)


@INTRINSICS.defines(language.first_lane)
def _first_lane(typing: Any, vector: Any) -> Any:
    return types.float32(VECTOR), plain(lambda builder, vector: builder.extract_element(vector, I32(0)))


@INTRINSICS.defines(language.leading_power)
def _leading_power(typing: Any, vector: Any) -> Any:
    def generate(builder: Any, vector: Any) -> Any:
        return builder.bitcast(builder.and_(builder.bitcast(vector, WORDS), emit.constant(WORDS, 0x7F800000)), FLOATS)

    return VECTOR(VECTOR), plain(generate)


@INTRINSICS.defines(language.exp)
def _exp(typing: Any, value: Any) -> Any:
    def generate(builder: Any, x: Any) -> Any:
        def number(value: float) -> Any:
            return emit.constant(FLOATS, value)

        x = _greater(builder, number(-60), x)
        x = builder.select(builder.fcmp_ordered("<", number(60), x), number(60), x)
        shifted = emit.multiply_add(builder, x, number(1.4426950408889634), number(ROUNDER + 127))
        twos = builder.fsub(shifted, number(ROUNDER + 127))
        # ln 2 in two parts, of which the first multiplies exactly.
        for part in -0.693359375, 2.1219444005469057e-4:
            x = emit.multiply_add(builder, twos, number(part), x)
        series = number(1 / 720)
        for coefficient in 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1:
            series = emit.multiply_add(builder, series, x, number(coefficient))
        power = builder.shl(builder.bitcast(shifted, WORDS), emit.constant(WORDS, 23))
        return builder.fmul(series, builder.bitcast(power, FLOATS))

    return VECTOR(value), on_vectors(generate)


@INTRINSICS.defines(language.exp2)
def _exp2(typing: Any, value: Any) -> Any:
    def generate(builder: Any, x: Any) -> Any:
        def number(value: float) -> Any:
            return emit.constant(FLOATS, value)

        shifted = builder.fadd(x, number(ROUNDER + 127))
        fraction, series = builder.fsub(x, builder.fsub(shifted, number(ROUNDER + 127))), number(0.00132647269)
        for coefficient in 0.00967151266, 0.0555073374, 0.240222421, 0.693146978, 1:  # a minimax fit
            series = emit.multiply_add(builder, series, fraction, number(coefficient))
        power = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), emit.constant(WORDS, 23)), FLOATS)
        return builder.select(builder.fcmp_ordered("<", x, number(-80)), number(0), builder.fmul(series, power))

    return VECTOR(value), on_vectors(generate)


def _set_float_mode(builder: Any, mode: Any) -> None:
    if host().is_x86:
        cell = cgutils.alloca_once_value(builder, mode)
        emit.call(builder, "llvm.x86.sse.ldmxcsr", VOID, builder.bitcast(cell, ADDRESS))


@INTRINSICS.defines(language.flush_subnormals)
def _flush_subnormals(typing: Any) -> Any:
    def generate(builder: Any) -> Any:
        cell = cgutils.alloca_once_value(builder, I32(0))
        if host().is_x86:
            emit.call(builder, "llvm.x86.sse.stmxcsr", VOID, builder.bitcast(cell, ADDRESS))
        mode = builder.load(cell)
        _set_float_mode(builder, builder.or_(mode, I32(_FLUSH_TO_ZERO)))
        return mode

    return types.int32(), plain(generate)


@INTRINSICS.defines(language.restore_float_mode)
def _restore_float_mode(typing: Any, mode: Any) -> Any:
    return types.none(types.int32), plain(_set_float_mode)
