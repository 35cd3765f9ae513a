"""The inner loop of every product: rows times one panel, with the sums held in registers.

It is written as LLVM IR because its shape depends on the host's registers and on the number of rows. Integer sums are
exact, and every shape adds a row's float terms in the same order, so a row's result does not depend on its neighbours.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.gemm import dequantize
from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import ADDRESS, F32, I8, I16, I32, I64, ITEMS, VOID
from trtkit.kernels.cpu.jit.routines import Tile
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.cpu.records import CACHE_LINE, ROW_STRIDE, STRETCH
from trtkit.kernels.panels import PANEL

WHOLE_VECTORS = 2  # the width of a tile that is full


def tile_module(symbol: str, tile: Tile) -> ir.Module:
    """Defines `symbol(sums, earlier, inputs, trailers, weights, rounders, ahead, rows, steps)`.

    It writes `earlier` plus the product to `sums`, both [rows, PANEL]. `inputs` and their `trailers` are staged rows,
    and a step is a pair of inputs. As much memory as the panel's is prefetched from `ahead`.
    """
    module = ir.Module()
    _Tile(ir.Function(module, ir.FunctionType(VOID, [ADDRESS] * 7 + [I64] * 2), symbol), tile).emit()
    return module


def _divided_up(builder: Any, value: Any, divisor: Any) -> Any:
    return builder.udiv(builder.add(value, builder.sub(divisor, I64(1))), divisor)


class _Tile:
    def __init__(self, function: ir.Function, tile: Tile) -> None:
        self.function, self.tile = function, tile
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.sums, self.earlier, self.inputs, self.trailers, self.weights, self.rounders = function.args[:6]
        self.ahead, self.rows, self.steps = function.args[6:]
        self.step_bytes = 2 * PANEL * np.dtype(tile.dtype).itemsize
        self.lanes = host().lanes
        self.registers = 32 if self.lanes == 16 or not host().is_x86 else 16
        self.most_rows = 8 if self.registers == 32 else 6
        self.item, self.word = (I16, I32) if tile.takes_codes else (F32, F32)
        self.floats, self.words = ir.VectorType(F32, self.lanes), ir.VectorType(self.word, self.lanes)
        self.shorts = ir.VectorType(I16, 2 * self.lanes)
        self.prefetched = cgutils.alloca_once(self.builder, ADDRESS)

    def emit(self) -> None:
        builder, most = self.builder, self.most_rows
        # Each tile prefetches its share, so that memory is busy all the time instead of during the first.
        tiles = _divided_up(builder, self.rows, I64(most))
        self.pace = _divided_up(builder, I64(self.step_bytes), tiles)
        finished = cgutils.alloca_once_value(builder, I64(0))
        if self.tile.widens_once:
            with builder.if_then(builder.icmp_signed(">=", self.rows, I64(2 * most))):
                builder.store(self._whole_tiles(), finished)
        with cgutils.for_range(builder, tiles, start=builder.load(finished)) as tile:
            first_row = builder.mul(tile.index, I64(most))
            self._begin(builder.mul(tile.index, self.pace))
            full, done = self.function.append_basic_block(), self.function.append_basic_block()
            switch = builder.switch(builder.sub(self.rows, first_row), full)
            for rows in range(1, most + 1):
                block = full if rows == most else self.function.append_basic_block()
                switch.add_case(I64(rows), block)
                builder.position_at_end(block)
                self._tile(first_row, rows)
                builder.branch(done)
            builder.position_at_end(done)
        builder.ret_void()

    def _begin(self, done: Any) -> None:
        """Prefetching goes on after `done` bytes for each step."""
        start = emit.offset(self.builder, self.ahead, I8, self.builder.mul(done, self.steps))
        self.builder.store(start, self.prefetched)

    def _prefetch(self, pace: Any, most_bytes: int) -> None:
        builder = self.builder
        ahead = builder.load(self.prefetched)
        for line in range(0, most_bytes, CACHE_LINE):
            emit.prefetch(builder, emit.offset(builder, ahead, I8, line))
        builder.store(emit.offset(builder, ahead, I8, pace), self.prefetched)

    def _tile(self, first_row: Any, rows: int) -> None:
        """Crosses the panel in strips, each as wide as half the registers allow and at least two of them.

        In floating point the halves of the pairs have sums of their own. Few rows take both at once, since one chain
        of additions could not keep up with memory.
        """
        builder, vectors = self.builder, PANEL // self.lanes
        while vectors > 2 and vectors * rows > self.registers // 2:
            vectors //= 2
        halves = range(1 if self.tile.takes_codes else 2)
        passes = [halves] if 2 * vectors * rows <= self.registers // 2 else [range(half, half + 1) for half in halves]
        width = vectors * self.lanes
        pace = _divided_up(builder, self.pace, I64(len(passes) * PANEL // width))
        with cgutils.for_range_slice(builder, I64(0), I64(PANEL), I64(width)) as (column, _):
            rounders = self._rounders(column, vectors)
            for taken in passes:
                totals = {half: self._totals(rows, vectors) for half in taken}
                with cgutils.for_range(builder, self.steps) as step:
                    self._prefetch(pace, self.step_bytes)
                    for half in taken:
                        weights = self._stored(step.index, column, rounders, half)
                        self._step(totals[half], first_row, step.index, weights, half)
                for half in taken:
                    self._write(totals[half], first_row, column, self.sums if half else self.earlier)

    def _whole_tiles(self) -> Any:
        """Runs the tiles that are full, of which the first leaves its codes for the others. Returns their number."""
        builder, width = self.builder, WHOLE_VECTORS * self.lanes
        tiles = builder.udiv(self.rows, I64(self.most_rows))
        with builder.goto_entry_block():
            codes = builder.alloca(ir.ArrayType(self.shorts, STRETCH // 2 * WHOLE_VECTORS))
        codes.align = CACHE_LINE

        def places(step: Any) -> list[Any]:
            first = emit.offset(builder, codes, self.shorts, builder.mul(step, I64(WHOLE_VECTORS)))
            return [emit.offset(builder, first, self.shorts, vector) for vector in range(WHOLE_VECTORS)]

        def widen(step: Any) -> list[Any]:
            weights = self._stored(step, column, rounders)
            for place, weight in zip(places(step), weights, strict=True):
                emit.write(builder, place, weight)
            return weights

        def reuse(step: Any) -> list[Any]:
            return [emit.read(builder, place, self.shorts) for place in places(step)]

        pace = _divided_up(builder, self.pace, I64(PANEL // width))
        with cgutils.for_range(builder, I64(PANEL // width)) as strip:
            column = builder.mul(strip.index, I64(width))
            rounders, (excess,) = self._rounders(column, WHOLE_VECTORS), self._totals(1, WHOLE_VECTORS)
            passes = builder.mul(strip.index, tiles)
            self._begin(builder.mul(passes, pace))
            self._whole_tile(I64(0), column, pace, widen, excess, finds_excess=True)
            with cgutils.for_range(builder, tiles, start=I64(1)) as tile:
                self._begin(builder.mul(builder.add(passes, tile.index), pace))
                self._whole_tile(builder.mul(tile.index, I64(self.most_rows)), column, pace, reuse, excess)
        return tiles

    def _whole_tile(
        self,
        first_row: Any,
        column: Any,
        pace: Any,
        fetch: Callable[[Any], list[Any]],
        excess: list[Any],
        finds_excess: bool = False,
    ) -> None:
        """Where the host gains by it, two thirds of the steps are crossed, which keeps all its vector units busy.

        Crossing is Winograd's inner product: (x + v)(y + w) is xw + yv in one multiplication, with an excess of
        xy + vw. The row's part of that is in its trailer, and the columns' part is the same for every row.
        """
        builder, totals, done = self.builder, self._totals(self.most_rows, WHOLE_VECTORS), I64(0)
        if host().crosses:
            third = builder.udiv(self.steps, I64(3))
            with cgutils.for_range(builder, third) as step:
                self._prefetch(builder.mul(pace, I64(3)), (6 if finds_excess else 3) * self.step_bytes // 2)
                self._prefetch_inputs(first_row, step.index)
                steps = [builder.add(step.index, builder.mul(third, I64(part))) for part in range(3)]
                weights = list(zip(*map(fetch, steps), strict=True))
                if finds_excess:
                    for total, (w, v, _) in zip(excess, weights, strict=True):
                        self._accumulate(total, w, v)
                for row, row_totals in enumerate(totals):
                    x, y = (self._input(first_row, row, at) for at in steps[:2])
                    for total, (w, v, _) in zip(row_totals, weights, strict=True):
                        self._accumulate(total, builder.add(x, v), builder.add(y, w))
                    z = self._input(first_row, row, steps[2])
                    for total, (_, _, u) in zip(row_totals, weights, strict=True):
                        self._accumulate(total, z, u)
            done = builder.mul(third, I64(3))
        with cgutils.for_range(builder, self.steps, start=done) as step:
            self._prefetch(pace, self.step_bytes)
            self._step(totals, first_row, step.index, fetch(step.index))
        if host().crosses:
            self._subtract_excess(totals, first_row, excess)
        self._write(totals, first_row, column, self.earlier)

    def _prefetch_inputs(self, first_row: Any, step: Any) -> None:
        """The next tile's, which lie in the second-level cache at best."""
        builder = self.builder
        following = self._row(self.inputs, first_row, self.most_rows)
        start = emit.offset(builder, following, I8, builder.mul(step, I64(2 * CACHE_LINE)))
        for line in 0, CACHE_LINE:
            emit.prefetch(builder, emit.offset(builder, start, I8, line))

    def _subtract_excess(self, totals: list[Any], first_row: Any, of_columns: list[Any]) -> None:
        builder = self.builder
        for row, row_totals in enumerate(totals):
            source = emit.offset(builder, self._row(self.trailers, first_row, row), I32, 1)
            of_row = emit.broadcast(builder, emit.read(builder, source, I32), self.lanes)
            for total, of_column in zip(row_totals, of_columns, strict=True):
                builder.store(builder.sub(builder.load(total), builder.add(builder.load(of_column), of_row)), total)

    def _totals(self, rows: int, vectors: int) -> list[list[Any]]:
        zero = self.words(None)
        return [[cgutils.alloca_once_value(self.builder, zero) for _ in range(vectors)] for _ in range(rows)]

    def _row(self, staged: Any, first_row: Any, row: int) -> Any:
        first = emit.offset(self.builder, staged, self.item, self.builder.mul(first_row, I64(ROW_STRIDE)))
        return emit.offset(self.builder, first, self.item, row * ROW_STRIDE)

    def _input(self, first_row: Any, row: int, step: Any, half: int = 0) -> Any:
        """A vector full of one float, or of one pair of codes."""
        builder = self.builder
        pair = emit.offset(builder, self.inputs, self.item, builder.mul(step, I64(2)))
        source = emit.offset(builder, self._row(pair, first_row, row), self.item, half)
        value = emit.broadcast(builder, emit.read(builder, source, self.word), self.lanes)
        return builder.bitcast(value, self.shorts) if self.tile.takes_codes else value

    def _step(self, totals: list[Any], first_row: Any, step: Any, weights: list[Any], half: int = 0) -> None:
        for row, row_totals in enumerate(totals):
            value = self._input(first_row, row, step, half)
            for total, weight in zip(row_totals, weights, strict=True):
                self._accumulate(total, value, weight)

    def _accumulate(self, total: Any, first: Any, second: Any) -> None:
        builder, before = self.builder, self.builder.load(total)
        if not self.tile.takes_codes:
            after = emit.multiply_add(builder, first, second, before)
        else:
            # LLVM joins the multiply and the add where the host has VNNI.
            name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
            after = builder.add(before, emit.call(builder, name, self.words, first, second))
        builder.store(after, total)

    def _write(self, totals: list[Any], first_row: Any, column: Any, earlier: Any) -> None:
        builder = self.builder
        corner = builder.add(builder.mul(first_row, I64(PANEL)), column)
        source, target = (emit.offset(builder, sums, F32, corner) for sums in (earlier, self.sums))
        for row, row_totals in enumerate(totals):
            scale = emit.read(builder, self._row(self.trailers, first_row, row), F32)
            scale = emit.broadcast(builder, scale, self.lanes)
            for vector, variable in enumerate(row_totals):
                at, total = row * PANEL + vector * self.lanes, builder.load(variable)
                total = builder.sitofp(total, self.floats) if self.tile.takes_codes else total
                before = emit.read(builder, emit.offset(builder, source, F32, at), self.floats)
                emit.write(
                    builder, emit.offset(builder, target, F32, at), emit.multiply_add(builder, total, scale, before)
                )

    def _rounders(self, column: Any, vectors: int) -> list[Any]:
        """One for each vector of a strip, or None where the weights need none."""
        if not self.tile.needs_rounders:
            return [None] * vectors
        builder, first = self.builder, emit.offset(self.builder, self.rounders, F32, column)
        return [emit.read(builder, emit.offset(builder, first, self.floats, v), self.floats) for v in range(vectors)]

    def _stored(self, step: Any, column: Any, rounders: list[Any], half: int = 0) -> list[Any]:
        """A strip's weights for one half of a pair as float32, or for both as codes."""
        builder, dtype, lanes = self.builder, self.tile.dtype, self.lanes
        at = builder.mul(builder.add(builder.mul(step, I64(PANEL)), column), I64(2))
        strip = emit.offset(builder, self.weights, ITEMS[dtype], at)

        def read(count: int, vectors: int) -> list[Any]:
            kind = ir.VectorType(ITEMS[dtype], 2 * count)
            return [emit.read(builder, emit.offset(builder, strip, kind, v), kind) for v in range(vectors)]

        if self.tile.takes_codes:
            loaded = zip(read(lanes, len(rounders)), rounders, strict=True)
            return [dequantize.as_codes(builder, pairs, dtype, rounder) for pairs, rounder in loaded]
        if dtype == "float8_e4m3fn":
            # Two vectors of pairs fill one register.
            wide = [
                dequantize.fp8_half_as_float16(builder, pairs, half) for pairs in read(2 * lanes, len(rounders) // 2)
            ]
            parts = [emit.shuffle(builder, both, range(at, at + lanes)) for both in wide for at in (0, lanes)]
            return [emit.widen(builder, part, "float16") for part in parts]
        return [dequantize.half_as_floats(builder, pairs, dtype, half) for pairs in read(lanes, len(rounders))]
