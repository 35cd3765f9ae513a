"""The words that kernels are written in: pointers, vectors of LANES floats, and atomics, as numba intrinsics."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numba.extending
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.gemm import dequantize
from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import ADDRESS, F32, I16, I32, I64, ITEMS, VOID
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.cpu.records import LANES, ROUNDER
from trtkit.kernels.panels import PANEL

Vector: TypeAlias = Any

# Only some releases of numba carry types, and those do not know that an intrinsic's first parameter is hidden.
_numba: Any = numba
types, extending = _numba.types, _numba.extending
intrinsic, models, register_model = extending.intrinsic, extending.models, extending.register_model

FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

# Compiled kernels use nothing of numba's or Python's at run time, so they load without either.
kernel = _numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


class PointerType(types.Type):  # type: ignore[misc, name-defined]
    def __init__(self, dtype: str) -> None:
        super().__init__(f"pointer_{dtype}")
        self.item_name, self.item = dtype, ITEMS[dtype]
        self.scalar = types.int64 if dtype in ("int32", "int64") else types.float32


class VectorType(types.Type):  # type: ignore[misc, name-defined]
    pass


VECTOR = VectorType("vector")
register_model(PointerType)(lambda manager, kind: models.PrimitiveModel(manager, kind, ADDRESS))
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _define(name: Any, result: Any, *accepted: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives an operator a meaning. `result` is a type, or a function from the first operand's type to one."""

    def register(generate: Callable[..., Any]) -> Callable[..., Any]:
        def typer(*kinds: Any) -> Any:
            if len(kinds) == len(accepted) and all(map(isinstance, kinds, accepted)):
                return result if isinstance(result, types.Type) else result(kinds[0])
            return None

        typers = {1: lambda a: typer(a), 2: lambda a, b: typer(a, b), 3: lambda a, b, c: typer(a, b, c)}
        extending.type_callable(name)(lambda context: typers[len(accepted)])
        extending.lower_builtin(name, *accepted)(generate)
        return generate

    return register


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return (
        value if kind == VECTOR else emit.broadcast(builder, context.cast(builder, value, kind, types.float32), LANES)
    )


def _on_vectors(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Code for a function of vectors, where a number stands for a vector full of it."""
    return lambda context, builder, signature, values: generate(
        builder, *(_as_vector(context, builder, *pair) for pair in zip(values, signature.args, strict=True))
    )


for _name, _instruction in ("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv"):
    for _operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        for _operator in _name, f"i{_name}":
            _define(getattr(operator, _operator), VECTOR, *_operands)(_on_vectors(getattr(ir.IRBuilder, _instruction)))


@_define(operator.add, lambda pointer: pointer, PointerType, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    return emit.offset(builder, values[0], signature.args[0].item, index)


@_define(bool, types.boolean, PointerType)
def _is_given(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])


@_define(operator.getitem, lambda pointer: pointer.scalar, PointerType, types.Integer)
def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer = signature.args[0]
    value = emit.read(builder, _advance(context, builder, signature, values), pointer.item)
    return builder.sext(value, I64) if pointer.scalar == types.int64 else emit.widen(builder, value, pointer.item_name)


@_define(operator.setitem, types.none, PointerType, types.Integer, types.Number)
def _set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = context.cast(builder, values[2], signature.args[2], getattr(types, signature.args[0].item_name))
    emit.write(builder, _advance(context, builder, signature, values), value)
    return context.get_dummy_value()


def _plain(generate: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, signature, values: generate(builder, *values)


def _cast(dtype: str) -> Any:
    return intrinsic(lambda typing, pointer: (PointerType(dtype)(pointer), _plain(lambda builder, address: address)))


as_floats, as_ints = _cast("float32"), _cast("int32")


@intrinsic
def cast_like(typing: Any, pointer: Any, example: Any) -> Any:
    return example(pointer, example), _plain(lambda builder, address, _: address)


@intrinsic
def load(typing: Any, pointer: Any, count: Any) -> Any:
    """The first `count` floats, or LANES if that is fewer, and then zeros."""

    def generate(builder: Any, address: Any, count: Any) -> Any:
        result = cgutils.alloca_once(builder, FLOATS)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(emit.read(builder, address, FLOATS), result)
            with part:
                spare = cgutils.alloca_once_value(builder, FLOATS(None))
                cgutils.raw_memcpy(builder, spare, address, count, 4)
                builder.store(builder.load(spare), result)
        return builder.load(result)

    return VECTOR(PointerType("float32"), types.int64), _plain(generate)


@intrinsic
def store(typing: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Writes the first `count` lanes, or all if that is fewer."""

    def generate(builder: Any, address: Any, vector: Any, count: Any) -> None:
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                emit.write(builder, address, vector)
            with part:
                cgutils.raw_memcpy(builder, address, cgutils.alloca_once_value(builder, vector), count, 4)

    return types.none(PointerType("float32"), VECTOR, types.int64), _plain(generate)


@intrinsic
def load_half(typing: Any, pointer: Any, half: Any) -> Any:
    """The first or the second of each of LANES pairs."""

    def generate(builder: Any, address: Any, half: Any) -> Any:
        pairs = emit.read(builder, address, ir.VectorType(pointer.item, 2 * LANES))
        first, second = (dequantize.half_as_floats(builder, pairs, pointer.item_name, part) for part in (0, 1))
        return builder.select(builder.trunc(half, ir.IntType(1)), second, first)

    return VECTOR(pointer, types.int64), _plain(generate)


@intrinsic
def store_codes(typing: Any, pointer: Any, vector: Any) -> Any:
    """Writes a whole vector, rounded if the pointer is to integers. FP8 values must be rounded already."""

    def generate(builder: Any, address: Any, vector: Any) -> None:
        if pointer.item != F32:
            bits = (
                emit.fp8_bits(builder, vector)
                if pointer.item_name == "float8_e4m3fn"
                else emit.rounded(builder, vector)
            )
            vector = builder.trunc(bits, emit.like(bits, pointer.item))
        emit.write(builder, address, vector)

    return types.none(pointer, VECTOR), _plain(generate)


@intrinsic
def dot_codes(typing: Any, first: Any, second: Any, count: Any) -> Any:
    """The sum of `count` products of int16, modulo 2 ** 32. It reads whole vectors."""

    def generate(builder: Any, first: Any, second: Any, count: Any) -> Any:
        total, shorts = cgutils.alloca_once_value(builder, WORDS(None)), ir.VectorType(I16, LANES)
        with cgutils.for_range_slice(builder, I64(0), count, I64(LANES)) as (at, _):
            loaded = (emit.read(builder, emit.offset(builder, codes, I16, at), shorts) for codes in (first, second))
            products = builder.mul(*(builder.sext(codes, WORDS) for codes in loaded))
            left = emit.broadcast(builder, builder.trunc(builder.sub(count, at), I32), LANES)
            wanted = builder.select(builder.icmp_signed("<", WORDS(list(range(LANES))), left), products, WORDS(None))
            builder.store(builder.add(builder.load(total), wanted), total)
        return emit.call(builder, f"llvm.vector.reduce.add.v{LANES}i32", I32, builder.load(total))

    return types.int32(first, second, types.int64), _plain(generate)


@intrinsic
def copy(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(builder: Any, to: Any, start: Any, items: Any) -> None:
        cgutils.raw_memcpy(builder, to, start, items, np.dtype(target.item_name).itemsize)

    return types.none(target, source, types.int64), _plain(generate)


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    return types.none(pointer), _plain(emit.prefetch)


@intrinsic
def prefetch_for_writing(typing: Any, pointer: Any) -> Any:
    return types.none(pointer), _plain(lambda builder, address: emit.prefetch(builder, address, for_writing=True))


@intrinsic
def full(typing: Any, value: Any) -> Any:
    return VECTOR(value), _on_vectors(lambda builder, vector: vector)


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return VECTOR(), _plain(lambda builder: FLOATS([float(lane) for lane in range(LANES)]))


@intrinsic
def fma(typing: Any, first: Any, second: Any, addend: Any) -> Any:
    return VECTOR(first, second, addend), _on_vectors(emit.multiply_add)


def _greater(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


@intrinsic
def maximum(typing: Any, first: Any, second: Any) -> Any:
    """The second, if either is not a number."""
    return VECTOR(first, second), _on_vectors(_greater)


@intrinsic
def where_less(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def generate(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)

    return VECTOR(left, right, then, otherwise), _on_vectors(generate)


def _elementwise(name: str) -> Any:
    generate = _plain(lambda builder, vector: emit.call(builder, f"llvm.{name}.v{LANES}f32", FLOATS, vector))
    return intrinsic(lambda typing, vector: (VECTOR(VECTOR), generate))


magnitude, square_root = _elementwise("fabs"), _elementwise("sqrt")


def _reduction(combine: Callable[..., Any]) -> Any:
    def generate(builder: Any, vector: Any) -> Any:
        for step in range(1, LANES.bit_length()):
            vector = combine(builder, vector, emit.shuffle(builder, vector, (i ^ LANES >> step for i in range(LANES))))
        return builder.extract_element(vector, I32(0))

    return intrinsic(lambda typing, vector: (types.float32(VECTOR), _plain(generate)))


lane_sum = _reduction(ir.IRBuilder.fadd)
lane_maximum = _reduction(_greater)


@intrinsic
def first_lane(typing: Any, vector: Any) -> Any:
    return types.float32(VECTOR), _plain(lambda builder, vector: builder.extract_element(vector, I32(0)))


@intrinsic
def leading_power(typing: Any, vector: Any) -> Any:
    """The greatest power of two that is not above the magnitude."""

    def generate(builder: Any, vector: Any) -> Any:
        return builder.bitcast(builder.and_(builder.bitcast(vector, WORDS), emit.constant(WORDS, 0x7F800000)), FLOATS)

    return VECTOR(VECTOR), _plain(generate)


@intrinsic
def exp(typing: Any, value: Any) -> Any:
    """Within 2e-7 of the true value, relatively. Arguments are held to ±60, which keeps slow subnormals out of sums."""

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

    return VECTOR(value), _on_vectors(generate)


@intrinsic
def decay(typing: Any, value: Any) -> Any:
    """2 to a power of at most 0, within 2e-7. Below -80 it is exactly zero, which keeps slow subnormals out of sums."""

    def generate(builder: Any, x: Any) -> Any:
        def number(value: float) -> Any:
            return emit.constant(FLOATS, value)

        shifted = builder.fadd(x, number(ROUNDER + 127))
        fraction, series = builder.fsub(x, builder.fsub(shifted, number(ROUNDER + 127))), number(0.00132647269)
        for coefficient in 0.00967151266, 0.0555073374, 0.240222421, 0.693146978, 1:  # a minimax fit
            series = emit.multiply_add(builder, series, fraction, number(coefficient))
        power = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), emit.constant(WORDS, 23)), FLOATS)
        return builder.select(builder.fcmp_ordered("<", x, number(-80)), number(0), builder.fmul(series, power))

    return VECTOR(value), _on_vectors(generate)


@intrinsic
def transpose(typing: Any, target: Any, source: Any) -> Any:
    """Copies a PANEL by PANEL square that is stored in pairs, rows to columns."""
    item, count = source.item, PANEL // 2

    def generate(builder: Any, target: Any, source: Any) -> None:
        # Squares of 2 by 2 move as one, and are then transposed within.
        kind, half = ir.VectorType(item, 2 * PANEL), count // 2
        rows = [emit.read(builder, emit.offset(builder, source, kind, row), kind) for row in range(count)]
        zips = [
            [start + i // 8 * 4 + i % 4 + i // 4 % 2 * kind.count for i in range(kind.count)] for start in (0, PANEL)
        ]
        for _ in range(half.bit_length()):
            rows = [emit.shuffle(builder, rows[row], lanes, rows[row + half]) for row in range(half) for lanes in zips]
        within = [first + lane for first in range(0, kind.count, 4) for lane in (0, 2, 1, 3)]
        for row, values in enumerate(rows):
            emit.write(builder, emit.offset(builder, target, kind, row), emit.shuffle(builder, values, within))

    return types.none(target, source), _plain(generate)


@intrinsic
def invoke(typing: Any, code: Any, arguments: Any) -> Any:
    """Calls the C function at an address with a tuple of pointers and integers."""

    def generate(builder: Any, address: Any, packed: Any) -> None:
        values = cgutils.unpack_tuple(builder, packed, len(arguments))
        signature = ir.FunctionType(VOID, [value.type for value in values])
        builder.call(builder.inttoptr(address, signature.as_pointer()), values)

    return types.none(types.int64, arguments), _plain(generate)


def _cell(builder: Any, address: Any) -> Any:
    return builder.bitcast(address, I64.as_pointer())


@intrinsic
def atomic_read(typing: Any, cell: Any) -> Any:
    return types.int64(cell), _plain(lambda builder, at: builder.load_atomic(_cell(builder, at), "acquire", 8, typ=I64))


@intrinsic
def atomic_write(typing: Any, cell: Any, value: Any) -> Any:
    def generate(builder: Any, address: Any, value: Any) -> None:
        builder.store_atomic(value, _cell(builder, address), "release", 8)

    return types.none(cell, types.int64), _plain(generate)


@intrinsic
def atomic_add(typing: Any, cell: Any, value: Any) -> Any:
    def generate(builder: Any, address: Any, value: Any) -> None:
        builder.atomic_rmw("add", _cell(builder, address), value, "acq_rel")

    return types.none(cell, types.int64), _plain(generate)


@intrinsic
def compare_and_swap(typing: Any, cell: Any, expected: Any, value: Any) -> Any:
    def generate(builder: Any, address: Any, expected: Any, value: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_cell(builder, address), expected, value, "acq_rel", "acquire"), 1)

    return types.boolean(cell, types.int64, types.int64), _plain(generate)


@intrinsic
def pause(typing: Any) -> Any:
    """Tells the processor that this thread is only waiting."""

    def generate(builder: Any) -> None:
        if host().is_x86:
            emit.call(builder, "llvm.x86.sse2.pause", VOID)
        elif host().triple.startswith(("aarch64", "arm64")):
            emit.call(builder, "llvm.aarch64.isb", VOID, I32(15))

    return types.none(), _plain(generate)
