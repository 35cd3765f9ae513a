"""The inner loop of every product: rows times one panel, with the sums held in registers.

It is written as LLVM IR because its shape depends on the host's registers and on the number of rows. Every shape adds a
row's terms in the same order, so a row's result does not depend on its neighbours.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu import emit
from trtkit.kernels.cpu.emit import ADDRESS, F32, I8, I16, I32, I64, ITEMS, VOID
from trtkit.kernels.cpu.layout import CACHE_LINE, SPAN_STRIDE, STRETCH
from trtkit.kernels.cpu.routines import Tile
from trtkit.kernels.cpu.target import host
from trtkit.kernels.panels import PANEL


def tile_module(symbol: str, tile: Tile) -> ir.Module:
    """Defines `symbol(sums, inputs, input_scales, weights, ahead, rows, steps)`.

    It adds to `sums`, [rows, PANEL]. A step is a pair of inputs, or one input for a KV page's panels. As much
    memory as the panel's is prefetched from `ahead`.
    """
    module = ir.Module()
    _Tile(ir.Function(module, ir.FunctionType(VOID, [ADDRESS] * 5 + [I64] * 2), symbol), tile).emit()
    return module


def _divided_up(builder: Any, value: Any, divisor: Any) -> Any:
    return builder.udiv(builder.add(value, builder.sub(divisor, I64(1))), divisor)


class _Tile:
    def __init__(self, function: ir.Function, tile: Tile) -> None:
        self.function, self.dtype = function, tile.dtype
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.sums, self.inputs, self.input_scales, self.weights, self.ahead, self.rows, self.steps = function.args
        self.integer = tile.takes_codes
        self.step_inputs, self.input_stride = (1, SPAN_STRIDE) if tile.paged else (2, STRETCH)
        self.step_bytes = self.step_inputs * PANEL * np.dtype(tile.dtype).itemsize
        self.lanes = host().lanes
        self.registers = 32 if self.lanes == 16 or not host().is_x86 else 16
        self.prefetched = cgutils.alloca_once(self.builder, ADDRESS)

    def emit(self) -> None:
        builder, most = self.builder, 8 if self.registers == 32 else 6
        # Each tile prefetches its share, so that memory is busy all the time instead of during the first.
        tiles = _divided_up(builder, self.rows, I64(most))
        pace = _divided_up(builder, I64(self.step_bytes), tiles)
        with cgutils.for_range(builder, tiles) as tile:
            first_row, share = builder.mul(tile.index, I64(most)), builder.mul(pace, self.steps)
            builder.store(emit.offset(builder, self.ahead, I8, builder.mul(tile.index, share)), self.prefetched)
            full, done = self.function.append_basic_block(), self.function.append_basic_block()
            switch = builder.switch(builder.sub(self.rows, first_row), full)
            for rows in range(1, most + 1):
                block = full if rows == most else self.function.append_basic_block()
                switch.add_case(I64(rows), block)
                builder.position_at_end(block)
                self._tile(first_row, rows, pace)
                builder.branch(done)
            builder.position_at_end(done)
        builder.ret_void()

    def _tile(self, first_row: Any, rows: int, pace: Any) -> None:
        """Crosses the panel in strips, each as wide as half the registers allow and at least two of them.

        In floating point the halves of the pairs have sums of their own. Few rows take both at once, since one chain
        of additions could not keep up with memory.
        """
        vectors = PANEL // self.lanes
        while vectors > 2 and vectors * rows > self.registers // 2:
            vectors //= 2
        halves = range(1 if self.integer else self.step_inputs)
        passes = [halves] if 2 * vectors * rows <= self.registers // 2 else [range(half, half + 1) for half in halves]
        width = vectors * self.lanes
        pace = _divided_up(self.builder, pace, I64(len(passes) * PANEL // width))
        with cgutils.for_range_slice(self.builder, I64(0), I64(PANEL), I64(width)) as (column, _):
            for taken in passes:
                for totals in self._strip(first_row, rows, column, vectors, taken, pace):
                    self._add_to_sums(totals, first_row, column)

    def _strip(self, first_row: Any, rows: int, column: Any, vectors: int, halves: range, pace: Any) -> list[Any]:
        """Returns the variables that hold the totals, by half, row and vector."""
        builder = self.builder
        item, word = (I16, I32) if self.integer else (F32, F32)
        zero = ir.VectorType(word, self.lanes)(None)
        totals = [
            [[cgutils.alloca_once_value(builder, zero) for _ in range(vectors)] for _ in range(rows)] for _ in halves
        ]
        inputs = emit.offset(builder, self.inputs, item, builder.mul(first_row, I64(self.input_stride)))
        strip = emit.offset(builder, self.weights, ITEMS[self.dtype], builder.mul(column, I64(self.step_inputs)))
        with cgutils.for_range(builder, self.steps) as step:
            ahead = builder.load(self.prefetched)
            for line in range(0, self.step_bytes, CACHE_LINE):
                emit.prefetch(builder, emit.offset(builder, ahead, I8, line))
            builder.store(emit.offset(builder, ahead, I8, pace), self.prefetched)

            stored = emit.offset(builder, strip, I8, builder.mul(step.index, I64(self.step_bytes)))
            pair = emit.offset(builder, inputs, item, builder.mul(step.index, I64(self.step_inputs)))
            for half, half_totals in zip(halves, totals, strict=True):
                weights = self._weights(stored, vectors, half)
                for row, row_totals in enumerate(half_totals):
                    source = emit.offset(builder, pair, item, row * self.input_stride + half)
                    value = emit.broadcast(builder, emit.read(builder, source, word), self.lanes)
                    for weight, total in zip(weights, row_totals, strict=True):
                        builder.store(self._accumulate(value, weight, builder.load(total)), total)
        return totals

    def _add_to_sums(self, totals: list[Any], first_row: Any, column: Any) -> None:
        builder, floats = self.builder, ir.VectorType(F32, self.lanes)
        corner = emit.offset(builder, self.sums, F32, builder.add(builder.mul(first_row, I64(PANEL)), column))
        for row, row_totals in enumerate(totals):
            if self.integer:
                source = emit.offset(builder, self.input_scales, F32, builder.add(first_row, I64(row)))
                scale = emit.broadcast(builder, emit.read(builder, source, F32), self.lanes)
            for vector, variable in enumerate(row_totals):
                place = emit.offset(builder, corner, F32, row * PANEL + vector * self.lanes)
                total, earlier = builder.load(variable), emit.read(builder, place, floats)
                if self.integer:
                    emit.write(
                        builder, place, emit.multiply_add(builder, builder.sitofp(total, floats), scale, earlier)
                    )
                else:
                    emit.write(builder, place, builder.fadd(total, earlier))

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
        if self.dtype == "int8":
            pairs = builder.sext(builder.bitcast(values, ir.VectorType(I16, self.lanes)), words)
            on_top, shift = (pairs, 8) if half else (builder.shl(pairs, emit.constant(words, 24)), 24)
            return builder.sitofp(builder.ashr(on_top, emit.constant(words, shift)), emit.like(pairs, F32))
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
