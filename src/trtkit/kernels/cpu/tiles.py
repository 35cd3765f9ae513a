"""The inner loop of every product: rows times one panel, with the sums held in registers.

It is written as LLVM IR because its shape depends on the host's registers and on the number of rows. Every shape adds a
row's terms in the same order, so a row's result does not depend on its neighbours.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu import emit
from trtkit.kernels.cpu.emit import ADDRESS, F32, I16, I32, I64, ITEMS, VOID
from trtkit.kernels.cpu.layout import SPAN_STRIDE, STRETCH
from trtkit.kernels.cpu.routines import takes_codes
from trtkit.kernels.cpu.target import host
from trtkit.kernels.panels import PANEL

CACHE_LINE = 64


def tile_module(symbol: str, dtype: str) -> ir.Module:
    """Defines `symbol(sums, inputs, input_scales, weights, ahead, rows, steps)` for a panel of `dtype`.

    It adds to `sums`, [rows, PANEL]. A step is a pair of inputs, or one input for the KV cache's int16 panels. As much
    memory as the panel's is prefetched from `ahead`.
    """
    module = ir.Module()
    _Tile(ir.Function(module, ir.FunctionType(VOID, [ADDRESS] * 5 + [I64] * 2), symbol), dtype).emit()
    return module


class _Tile:
    def __init__(self, function: ir.Function, dtype: str) -> None:
        self.function, self.dtype = function, dtype
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.sums, self.inputs, self.input_scales, self.weights, self.ahead, self.rows, self.steps = function.args
        self.integer = takes_codes(dtype)
        self.step_inputs, self.input_stride = (1, SPAN_STRIDE) if dtype == "int16" else (2, STRETCH)
        self.lanes = host().lanes
        self.registers = 32 if self.lanes == 16 or not host().is_x86 else 16

    def emit(self) -> None:
        builder, most = self.builder, 8 if self.registers == 32 else 6
        with cgutils.for_range_slice(builder, I64(0), self.rows, I64(most)) as (first_row, _):
            full, done = self.function.append_basic_block(), self.function.append_basic_block()
            switch = builder.switch(builder.sub(self.rows, first_row), full)
            for rows in range(1, most + 1):
                block = full if rows == most else self.function.append_basic_block()
                switch.add_case(I64(rows), block)
                builder.position_at_end(block)
                self._strips(first_row, rows)
                builder.branch(done)
            builder.position_at_end(done)
        builder.ret_void()

    def _strips(self, first_row: Any, rows: int) -> None:
        """Crosses the panel in strips, each as wide as half the registers allow and at least two of them."""
        vectors = PANEL // self.lanes
        while vectors > 2 and vectors * rows > self.registers // 2:
            vectors //= 2
        with cgutils.for_range_slice(self.builder, I64(0), I64(PANEL), I64(vectors * self.lanes)) as (column, _):
            self._strip(first_row, rows, column, vectors)

    def _strip(self, first_row: Any, rows: int, column: Any, vectors: int) -> None:
        builder, lanes = self.builder, self.lanes
        floats, words = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
        corner = emit.offset(builder, self.sums, F32, builder.add(builder.mul(first_row, I64(PANEL)), column))
        places = [
            [emit.offset(builder, corner, F32, r * PANEL + v * lanes) for v in range(vectors)] for r in range(rows)
        ]
        totals = [
            [
                cgutils.alloca_once_value(builder, words(None) if self.integer else emit.read(builder, at, floats))
                for at in row
            ]
            for row in places
        ]
        item = I16 if self.integer else F32
        inputs = emit.offset(builder, self.inputs, item, builder.mul(first_row, I64(self.input_stride)))

        with cgutils.for_range(builder, self.steps) as loop:
            first_input = builder.mul(loop.index, I64(self.step_inputs))
            position = builder.mul(first_input, I64(PANEL))
            self._prefetch(position)
            position = builder.add(position, builder.mul(column, I64(self.step_inputs)))
            strip = emit.offset(builder, self.weights, ITEMS[self.dtype], position)
            step = emit.offset(builder, inputs, item, first_input)
            for half in range(1 if self.integer else self.step_inputs):
                weights = self._weights(strip, vectors, half)
                for row, row_totals in enumerate(totals):
                    source = emit.offset(builder, step, item, row * self.input_stride + half)
                    value = emit.broadcast(builder, emit.read(builder, source, I32 if self.integer else F32), lanes)
                    for weight, total in zip(weights, row_totals, strict=True):
                        builder.store(self._accumulate(value, weight, builder.load(total)), total)

        for row in range(rows):
            for place, total in zip(places[row], totals[row], strict=True):
                result = builder.load(total)
                if self.integer:
                    source = emit.offset(builder, self.input_scales, F32, builder.add(first_row, I64(row)))
                    scale = emit.broadcast(builder, emit.read(builder, source, F32), lanes)
                    earlier = emit.read(builder, place, floats)
                    result = emit.multiply_add(builder, builder.sitofp(result, floats), scale, earlier)
                emit.write(builder, place, result)

    def _prefetch(self, position: Any) -> None:
        builder, item = self.builder, ITEMS[self.dtype]
        start = emit.offset(builder, self.ahead, item, position)
        step_bytes = self.step_inputs * PANEL * (4 if item == F32 else item.width // 8)
        for line in range(0, step_bytes, CACHE_LINE):
            address = emit.offset(builder, start, emit.I8, line)
            emit.call(builder, "llvm.prefetch.p0", VOID, address, I32(0), I32(3), I32(1))

    def _accumulate(self, value: Any, weight: Any, total: Any) -> Any:
        builder = self.builder
        if not self.integer:
            return emit.multiply_add(builder, value, weight, total)
        # LLVM joins the multiply and the add where the host has VNNI.
        name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(total, emit.call(builder, name, total.type, builder.bitcast(value, weight.type), weight))

    def _weights(self, strip: Any, vectors: int, half: int) -> list[Any]:
        """The strip's weights for one half of a pair as float32, or for both as int16."""
        builder, lanes = self.builder, self.lanes
        if self.dtype == "uint8":
            # Two vectors of pairs fill one register.
            wide = [self._fp8(emit.offset(builder, strip, I16, v * lanes), half) for v in range(0, vectors, 2)]
            parts = [emit.shuffle(builder, both, range(at, at + lanes)) for both in wide for at in (0, lanes)]
            return [emit.widen(builder, part, "float16") for part in parts]
        stored = ir.VectorType(ITEMS[self.dtype], self.step_inputs * lanes)
        loaded = [emit.read(builder, emit.offset(builder, strip, stored, v), stored) for v in range(vectors)]
        return [self._widened(values, half) for values in loaded]

    def _widened(self, values: Any, half: int) -> Any:
        builder, words = self.builder, ir.VectorType(I32, self.lanes)
        if self.integer:
            return builder.sext(values, emit.like(values, I16))
        if self.dtype == "uint16":
            pairs = builder.bitcast(values, words)
            bits = (
                builder.and_(pairs, emit.constant(words, -65536))
                if half
                else builder.shl(pairs, emit.constant(words, 16))
            )
            return builder.bitcast(bits, emit.like(bits, F32))
        picked = emit.shuffle(builder, values, range(half, values.type.count, self.step_inputs))
        return emit.widen(builder, picked, self.dtype)

    def _fp8(self, address: Any, half: int) -> Any:
        """The bits of float16 values that are FP8_SHORTFALL times too small: the exponents' biases differ."""
        builder, shorts = self.builder, ir.VectorType(I16, 2 * self.lanes)
        pairs = emit.read(builder, address, shorts)
        on_top = pairs if half else builder.shl(pairs, emit.constant(shorts, 8))
        return builder.and_(builder.ashr(on_top, emit.constant(shorts, 1)), emit.constant(shorts, 0xBF80))
