"""LLVM IR that turns a panel's stored pairs into what the microkernel multiplies: float32, or int16 codes."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import F32, I16, I32, ITEMS


def half_as_floats(builder: Any, pairs: Any, dtype: str, half: int) -> Any:
    """The first or the second of each pair. FP8 values come out 256 times too small."""
    words = ir.VectorType(I32, pairs.type.count // 2)
    floats = ir.VectorType(F32, words.count)
    if dtype in ("int8", "int16"):
        bits = ITEMS[dtype].width
        both = builder.bitcast(pairs, ir.VectorType(ir.IntType(2 * bits), words.count))
        both = builder.sext(both, words) if bits == 8 else both
        on_top, shift = (both, bits) if half else (builder.shl(both, emit.constant(words, 32 - bits)), 32 - bits)
        return builder.sitofp(builder.ashr(on_top, emit.constant(words, shift)), floats)
    if dtype == "float8_e4m3fn":
        return emit.to_float32(builder, fp8_half_as_float16(builder, pairs, half), "float16")
    if dtype == "bfloat16":
        both = builder.bitcast(pairs, words)
        alone = (
            builder.and_(both, emit.constant(words, -65536)) if half else builder.shl(both, emit.constant(words, 16))
        )
        return builder.bitcast(alone, floats)
    return emit.to_float32(builder, emit.shuffle(builder, pairs, range(half, pairs.type.count, 2)), dtype)


def fp8_half_as_float16(builder: Any, pairs: Any, half: int) -> Any:
    """The bits of values that are 256 times too small, since the exponents' biases differ."""
    shorts = ir.VectorType(I16, pairs.type.count // 2)
    both = builder.bitcast(pairs, shorts)
    on_top = both if half else builder.shl(both, emit.constant(shorts, 8))
    return builder.and_(builder.ashr(on_top, emit.constant(shorts, 1)), emit.constant(shorts, 0xBF80))


def as_codes(builder: Any, pairs: Any, dtype: str, rounders: Any) -> Any:
    """Pairs of int16. FP8 values are multiplied by 32, and 16-bit floats divided by their channels' scales.

    `rounders` holds ROUNDER times each of those scales, so that one addition both divides and rounds.
    """
    shorts = emit.like(pairs, I16)
    if dtype in ("int8", "int16"):
        return builder.sext(pairs, shorts) if dtype == "int8" else pairs
    if dtype == "float8_e4m3fn":
        return _fp8_as_codes(builder, builder.zext(pairs, shorts))
    lanes = rounders.type.count
    if dtype == "bfloat16":
        parts = [(half_as_floats(builder, pairs, dtype, half), rounders) for half in (0, 1)]
        order = [2 * lane + half * shorts.count for lane in range(lanes) for half in (0, 1)]
    else:
        spans = range(lanes), range(lanes, 2 * lanes)
        parts = [
            (
                emit.to_float32(builder, emit.shuffle(builder, pairs, span), dtype),
                emit.shuffle(builder, rounders, (lane // 2 for lane in span)),
            )
            for span in spans
        ]
        order = list(range(0, 2 * shorts.count, 2))
    first, second = (builder.bitcast(builder.fadd(*part), shorts) for part in parts)
    return emit.shuffle(builder, first, order, second)


def fp8_bytes_as_codes(builder: Any, pairs: Any) -> list[Any]:
    """For AVX2, whose tables hold only 16 bytes: two vectors of the codes that `as_codes` gives with AVX-512.

    The low nibble gives the significand and the exponent's last bit, and the high one a signed power of four.
    Bytes are widened within each half of a register, which leaves the channels for `in_channel_order` to sort.
    """
    kind, shorts = pairs.type, ir.VectorType(I16, pairs.type.count // 2)
    stored = builder.bitcast(pairs, shorts)
    shifted = stored, builder.lshr(stored, emit.constant(shorts, 4))
    low, high = (builder.and_(builder.bitcast(nibbles, kind), emit.constant(kind, 15)) for nibbles in shifted)
    significands = emit.look_up_bytes(builder, [(8 + index % 8) << (2 + index // 8) for index in range(16)], low)
    powers = [sign * 4**exponent for sign in (1, -1) for exponent in range(8)]
    power_bytes = [emit.look_up_bytes(builder, [power >> shift & 255 for power in powers], high) for shift in (0, 8)]

    def joined(low_bytes: Any, high_bytes: Any, first: int) -> Any:
        lanes = (half + first + at + source for half in (0, 16) for at in range(8) for source in (0, kind.count))
        return builder.bitcast(emit.shuffle(builder, low_bytes, lanes, high_bytes), shorts)

    name = "llvm.x86.avx2.pmul.hr.sw"
    return [
        emit.call(
            builder,
            name,
            shorts,
            joined(kind(None), significands, first),
            joined(power_bytes[0], power_bytes[1], first),
        )
        for first in (0, 8)
    ]


def in_channel_order(builder: Any, sums: list[Any]) -> list[Any]:
    """Sums over the codes of `fp8_bytes_as_codes`. Of two vectors, the first's high half and the second's low swap."""
    halves = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)
    both = zip(sums[::2], sums[1::2], strict=True)
    return [emit.shuffle(builder, first, lanes, second) for first, second in both for lanes in halves]


def _fp8_as_codes(builder: Any, codes: Any) -> Any:
    """The significand times a signed power of two, each from a table. Values under 1/64 round to zero."""
    shorts = codes.type
    significands = shorts([(8 + index % 8) << 11 for index in range(32)])
    powers = shorts([sign * (1 << exponent >> 1) for sign in (1, -1) for exponent in range(16)])
    lookups = (significands, codes), (powers, builder.lshr(codes, emit.constant(shorts, 3)))
    found = [emit.call(builder, "llvm.x86.avx512.permvar.hi.512", shorts, *lookup) for lookup in lookups]
    return emit.call(builder, "llvm.x86.avx512.pmul.hr.sw.512", shorts, *found)
