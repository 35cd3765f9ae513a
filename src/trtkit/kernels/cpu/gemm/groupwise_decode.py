"""LLVM IR that reads a groupwise record (see `trtkit.kernels.groupwise`) for a vector of output channels.

INT4 codes become int16 by a shift and a mask. Otherwise 4-bit codes first become signed bytes, 32 or 64 in one
instruction, and each byte then moves to the top of an int16 or an int32, which keeps its sign without a further shift.
`GroupwiseMicrokernel.unit` takes those powers of two out again.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from trtkit.kernels.cpu.gemm import dequantize
from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import F32, I8, I16, I32, ITEMS
from trtkit.kernels.cpu.jit.routines import FP4_OFFSET, GroupwiseMicrokernel
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.groupwise import INT4_OFFSET, PANEL, WORD_CODES
from trtkit.model.formats import FLOAT4, code_table

TWICE_FP4 = [int(2 * value) for value in code_table(FLOAT4)]  # whole numbers, by nibble


class RecordReader:
    """For `lanes` channels of one record, from `column` on."""

    def __init__(self, builder: Any, microkernel: GroupwiseMicrokernel, record: Any, column: Any, lanes: int) -> None:
        self.builder, self.layout, self.takes_codes = builder, microkernel.layout, microkernel.takes_codes
        self.record, self.column, self.lanes = record, column, lanes
        self.zero_points = self._read("zero_points", I16) if self.layout.has_zero_points else None

    def scales(self) -> Any:
        """As float32. Those in e4m3 come out 256 times too small."""
        builder, dtype = self.builder, self.layout.scale_dtype.name
        stored = self._read("scales", ITEMS.get(dtype, I8))
        if dtype == "float8_e8m0fnu":
            exponents = builder.zext(stored, emit.like(stored, I32))
            return builder.bitcast(builder.shl(exponents, emit.constant(exponents.type, 23)), emit.like(stored, F32))
        if dtype == "float8_e4m3fn":
            shorts = emit.like(stored, I16)
            shifted = builder.shl(builder.sext(stored, shorts), emit.constant(shorts, 7))
            stored, dtype = builder.and_(shifted, emit.constant(shorts, 0xBF80)), "float16"
        return emit.to_float32(builder, stored, dtype)

    def offsets(self) -> Any:
        """As int16: by how much each channel's stored INT4 codes exceed what they stand for."""
        offsets = emit.constant(ir.VectorType(I16, self.lanes), INT4_OFFSET)
        return offsets if self.zero_points is None else self.builder.add(offsets, self.zero_points)

    def offset_pairs(self, step: Any) -> list[Any]:
        """INT4 codes as they are stored, for WORD_CODES inputs in order, as pairs of int16."""
        builder, shorts = self.builder, ir.VectorType(I16, 2 * self.lanes)
        words = builder.bitcast(self._read("codes", I32, step), shorts)
        shifted = [builder.lshr(words, emit.constant(shorts, shift)) for shift in self.layout.shifts[::2]]
        return [builder.and_(pairs, emit.constant(shorts, 15)) for pairs in shifted]

    def float_zero_points(self) -> Any:
        return self.builder.sitofp(self.zero_points, ir.VectorType(F32, self.lanes))

    def quads(self, step: Any) -> list[Any]:
        """4-bit codes as unsigned bytes, with their offset: those of a word's low nibbles, and of its high ones."""
        builder, kind, words = self.builder, ir.VectorType(I8, 4 * self.lanes), self._read("codes", I32, step)
        halves = words, builder.lshr(words, emit.constant(words.type, 4))
        nibbles = [builder.and_(builder.bitcast(half, kind), emit.constant(kind, 15)) for half in halves]
        if self.layout.element == "int4":
            return nibbles
        return [emit.look_up_bytes(builder, [value + FP4_OFFSET for value in TWICE_FP4], half) for half in nibbles]

    def weights(self, step: Any) -> list[Any]:
        """Codes less their zero points, for WORD_CODES inputs in order: as pairs of int16, or singly as float32."""
        builder = self.builder
        if self.layout.element in ("int8", "fp8"):
            first = builder.mul(step, step.type(WORD_CODES // 2))
            pairs = [self._read("codes", I16, builder.add(first, step.type(pair))) for pair in range(WORD_CODES // 2)]
            return [weight for pair in pairs for weight in self._from_pairs(pair)]
        if self.layout.element == "int4" and self.takes_codes:
            return [builder.sub(pairs, self._repeated(self.offsets(), 2)) for pairs in self.offset_pairs(step)]
        words = self._read("codes", I32, step)
        halves = [self._signed_bytes(half) for half in (words, builder.lshr(words, emit.constant(words.type, 4)))]
        places = [(halves[shift // 4 % 2], shift // 8) for shift in self.layout.shifts]
        if self.takes_codes:
            return [self._on_top(codes, byte, I16) for codes, byte in places[::2]]
        return [builder.sitofp(self._on_top(codes, byte, I32), emit.like(words, F32)) for codes, byte in places]

    def _read(self, field: str, item: Any, line: Any = None) -> Any:
        """Each field is in lines of PANEL items."""
        builder = self.builder
        at = self.column if line is None else builder.add(builder.mul(line, line.type(PANEL)), self.column)
        start = emit.offset(builder, self.record, I8, self.layout.offset(field))
        return emit.read(builder, emit.offset(builder, start, item, at), ir.VectorType(item, self.lanes))

    def _from_pairs(self, stored: Any) -> list[Any]:
        builder, zero_points = self.builder, self.zero_points
        pairs = builder.bitcast(stored, ir.VectorType(I8, 2 * self.lanes))
        dtype = "int8" if self.layout.element == "int8" else "float8_e4m3fn"
        if self.takes_codes:
            codes = dequantize.as_codes(builder, pairs, dtype, None)
            if zero_points is not None:
                codes = builder.sub(codes, self._repeated(zero_points, 2))
            return [codes]
        halves = [dequantize.half_as_floats(builder, pairs, dtype, half) for half in (0, 1)]
        if zero_points is None:
            return halves
        return [builder.fsub(half, builder.sitofp(zero_points, half.type)) for half in halves]

    def _signed_bytes(self, words: Any) -> Any:
        """What the low nibble of each byte stands for."""
        builder, kind = self.builder, ir.VectorType(I8, 4 * self.lanes)
        nibbles = builder.and_(builder.bitcast(words, kind), emit.constant(kind, 15))
        if self.layout.element == "fp4":
            return _twice_fp4(builder, nibbles)
        return builder.sub(nibbles, self._repeated(builder.trunc(self.offsets(), ir.VectorType(I8, self.lanes)), 4))

    def _repeated(self, of_channels: Any, times: int) -> Any:
        return emit.shuffle(self.builder, of_channels, (lane // times for lane in range(times * self.lanes)))

    def _on_top(self, codes: Any, byte: int, item: Any) -> Any:
        """Integers of `item`, each with only its given byte of `codes`, as its highest."""
        builder, kind = self.builder, ir.VectorType(item, 8 * codes.type.count // item.width)
        moved = builder.shl(builder.bitcast(codes, kind), emit.constant(kind, item.width - 8 * (byte + 1)))
        return builder.and_(moved, emit.constant(kind, -1 << (item.width - 8)))


def _twice_fp4(builder: Any, nibbles: Any) -> Any:
    kind = nibbles.type
    if host().has("avx2"):
        return emit.look_up_bytes(builder, TWICE_FP4, nibbles)

    def beyond(values: Any, knee: int) -> Any:
        limit = emit.constant(kind, knee)
        return builder.select(builder.icmp_unsigned(">", values, limit), builder.sub(values, limit), kind(None))

    # 0, 1, 2, 3, 4, 6, 8, 12: the step doubles after the code 4, and again after 6.
    codes = builder.and_(nibbles, emit.constant(kind, 7))
    last = beyond(codes, 6)
    magnitudes = builder.add(builder.add(codes, beyond(codes, 4)), builder.add(last, last))
    return builder.select(builder.icmp_unsigned("==", nibbles, codes), magnitudes, builder.sub(kind(None), magnitudes))
