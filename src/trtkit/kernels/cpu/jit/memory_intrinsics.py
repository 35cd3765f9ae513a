"""LLVM IR for the loads, stores and copies of `language`."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.gemm import dequantize
from trtkit.kernels.cpu.jit import emit, language
from trtkit.kernels.cpu.jit.emit import F32, I16, I32, I64
from trtkit.kernels.cpu.jit.language import LANES
from trtkit.kernels.cpu.jit.numba_types import FLOATS, VECTOR, WORDS, Intrinsics, PointerType, plain, types
from trtkit.kernels.panels import PANEL

INTRINSICS = Intrinsics()


@INTRINSICS.defines(language.as_floats)
def _as_floats(typing: Any, pointer: Any) -> Any:
    return PointerType("float32")(pointer), plain(lambda builder, address: address)


@INTRINSICS.defines(language.as_ints)
def _as_ints(typing: Any, pointer: Any) -> Any:
    return PointerType("int32")(pointer), plain(lambda builder, address: address)


@INTRINSICS.defines(language.address)
def _address(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), plain(lambda builder, address: builder.ptrtoint(address, I64))


@INTRINSICS.defines(language.cast_like)
def _cast_like(typing: Any, pointer: Any, example: Any) -> Any:
    return example(pointer, example), plain(lambda builder, address, _: address)


@INTRINSICS.defines(language.load)
def _load(typing: Any, pointer: Any, count: Any) -> Any:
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

    return VECTOR(PointerType("float32"), types.int64), plain(generate)


@INTRINSICS.defines(language.load_float16)
def _load_float16(typing: Any, pointer: Any) -> Any:
    def generate(builder: Any, address: Any) -> Any:
        return emit.to_float32(builder, emit.read(builder, address, ir.VectorType(pointer.item, LANES)), "float16")

    return VECTOR(PointerType("float16")), plain(generate)


@INTRINSICS.defines(language.store)
def _store(typing: Any, pointer: Any, vector: Any, count: Any) -> Any:
    def generate(builder: Any, address: Any, vector: Any, count: Any) -> None:
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
            with whole:
                emit.write(builder, address, vector)
            with part:
                cgutils.raw_memcpy(builder, address, cgutils.alloca_once_value(builder, vector), count, 4)

    return types.none(PointerType("float32"), VECTOR, types.int64), plain(generate)


@INTRINSICS.defines(language.load_half)
def _load_half(typing: Any, pointer: Any, half: Any) -> Any:
    def generate(builder: Any, address: Any, half: Any) -> Any:
        pairs = emit.read(builder, address, ir.VectorType(pointer.item, 2 * LANES))
        first, second = (dequantize.half_as_floats(builder, pairs, pointer.item_name, part) for part in (0, 1))
        return builder.select(builder.trunc(half, ir.IntType(1)), second, first)

    return VECTOR(pointer, types.int64), plain(generate)


@INTRINSICS.defines(language.store_codes)
def _store_codes(typing: Any, pointer: Any, vector: Any) -> Any:
    def generate(builder: Any, address: Any, vector: Any) -> None:
        if pointer.item != F32:
            bits = (
                emit.fp8_bits(builder, vector)
                if pointer.item_name == "float8_e4m3fn"
                else emit.rounded(builder, vector)
            )
            vector = builder.trunc(bits, emit.like(bits, pointer.item))
        emit.write(builder, address, vector)

    return types.none(pointer, VECTOR), plain(generate)


@INTRINSICS.defines(language.dot_codes)
def _dot_codes(typing: Any, first: Any, second: Any, count: Any) -> Any:
    def generate(builder: Any, first: Any, second: Any, count: Any) -> Any:
        total, shorts = cgutils.alloca_once_value(builder, WORDS(None)), ir.VectorType(I16, LANES)
        with cgutils.for_range_slice(builder, I64(0), count, I64(LANES)) as (at, _):
            loaded = (emit.read(builder, emit.offset(builder, codes, I16, at), shorts) for codes in (first, second))
            products = builder.mul(*(builder.sext(codes, WORDS) for codes in loaded))
            left = emit.broadcast(builder, builder.trunc(builder.sub(count, at), I32), LANES)
            wanted = builder.select(builder.icmp_signed("<", WORDS(list(range(LANES))), left), products, WORDS(None))
            builder.store(builder.add(builder.load(total), wanted), total)
        return emit.call(builder, f"llvm.vector.reduce.add.v{LANES}i32", I32, builder.load(total))

    return types.int32(first, second, types.int64), plain(generate)


@INTRINSICS.defines(language.copy)
def _copy(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(builder: Any, to: Any, start: Any, items: Any) -> None:
        cgutils.raw_memcpy(builder, to, start, items, np.dtype(target.item_name).itemsize)

    return types.none(target, source, types.int64), plain(generate)


@INTRINSICS.defines(language.prefetch)
def _prefetch(typing: Any, pointer: Any) -> Any:
    return types.none(pointer), plain(emit.prefetch)


@INTRINSICS.defines(language.prefetch_for_writing)
def _prefetch_for_writing(typing: Any, pointer: Any) -> Any:
    return types.none(pointer), plain(lambda builder, address: emit.prefetch(builder, address, for_writing=True))


@INTRINSICS.defines(language.transpose)
def _transpose(typing: Any, target: Any, source: Any) -> Any:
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

    return types.none(target, source), plain(generate)
