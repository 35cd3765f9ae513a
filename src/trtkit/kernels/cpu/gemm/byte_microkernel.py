"""The GEMM microkernel for 4-bit weights and the 8-bit inputs of `byte_inputs`. It is called as `microkernel` says.

One instruction multiplies a quad of inputs by a quad of weights in each channel, which is twice the work of the 16-bit
one. It takes the weights unsigned, so they keep an offset, and the accumulators start at minus what that adds.
`vpdpbusd` sums in 32 bits. `pmaddubsw` sums in two halves of 16, which may wrap around on the way: a run is so short
that their true values fit. After each run the sums are scaled and added to the tile's float32 totals.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.gemm.byte_inputs import MULTIPLIERS, START, TOTAL, header_word
from trtkit.kernels.cpu.gemm.groupwise_decode import RecordReader
from trtkit.kernels.cpu.gemm.groupwise_microkernel import RunEmitter
from trtkit.kernels.cpu.gemm.layout import K_TILE
from trtkit.kernels.cpu.gemm.microkernel import WHOLE_VECTORS
from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import F32, I8, I32, I64
from trtkit.kernels.cpu.jit.language import CACHE_LINE
from trtkit.kernels.cpu.jit.routines import ByteMicrokernel
from trtkit.kernels.groupwise import PANEL, WORD_CODES

QUAD = 4
Sums = list[list[Any]]  # accumulators, by row and vector


class ByteEmitter(RunEmitter):
    microkernel: ByteMicrokernel

    def __init__(self, module: ir.Module, microkernel: ByteMicrokernel) -> None:
        super().__init__(module, microkernel, microkernel.run_inputs)
        self.has_vnni, self.bytes = microkernel.has_vnni, ir.VectorType(I8, 4 * self.lanes)
        runs = K_TILE // self.run_inputs
        self.decoded = self._buffer(self.bytes, K_TILE // QUAD * WHOLE_VECTORS)
        self.decoded_scales = self._buffer(self.floats, runs * WHOLE_VECTORS)
        self.decoded_zero_points = self._buffer(self.floats, runs * WHOLE_VECTORS)

    def _few_rows(self, rows: int) -> None:
        builder, vectors = self.builder, PANEL // self.lanes
        while vectors > WHOLE_VECTORS and vectors * rows > self.registers // 2:
            vectors //= 2
        width = vectors * self.lanes
        pace = -(-self.microkernel.pair_bytes * WORD_CODES // 2 * width // PANEL)
        with cgutils.for_range_slice(builder, I64(0), I64(PANEL), I64(width)) as (column, _):
            totals = self._started_totals(I64(0), rows, column, vectors)
            with cgutils.for_range(builder, self.runs) as run:
                readers = self._readers(run.index, column, vectors)
                sums = self._started_sums(I64(0), rows, vectors, run.index)
                with self._words(run.index) as (word, first_pair):
                    self._prefetch_in_turn(I64(pace), pace)
                    first_quad = builder.lshr(first_pair, I64(1))
                    for part, weights in enumerate(zip(*(reader.quads(word) for reader in readers), strict=True)):
                        self._multiply_quad(sums, I64(0), builder.add(first_quad, I64(part)), weights)
                zero_points = [reader.float_zero_points() for reader in readers if self.layout.has_zero_points]
                self._add_run(totals, sums, I64(0), run.index, [reader.scales() for reader in readers], zero_points)
            self._write_totals(totals, I64(0), column)

    def _decode_run(self, run: Any, readers: list[RecordReader]) -> None:
        builder = self.builder
        with self._words(run) as (word, first_pair):
            for vector, reader in enumerate(readers):
                for part, weights in enumerate(reader.quads(word)):
                    quad = builder.add(builder.lshr(first_pair, I64(1)), I64(part))
                    emit.write(builder, self._in_strip(self.decoded, quad, vector), weights)
        for vector, reader in enumerate(readers):
            emit.write(builder, self._in_strip(self.decoded_scales, run, vector), reader.scales())
            if self.layout.has_zero_points:
                emit.write(builder, self._in_strip(self.decoded_zero_points, run, vector), reader.float_zero_points())

    def _tile(self, first_row: Any, rows: int, column: Any, pace: Any) -> None:
        builder, quads = self.builder, I64(self.run_inputs // QUAD)
        run_pace = builder.mul(pace, I64(self.run_inputs // 2))

        def decoded(buffer: Any, line: Any, kind: Any) -> list[Any]:
            return [emit.read(builder, self._in_strip(buffer, line, vector), kind) for vector in range(WHOLE_VECTORS)]

        totals = self._started_totals(first_row, rows, column, WHOLE_VECTORS)
        with cgutils.for_range(builder, self.runs) as run:
            self._prefetch_lines(run_pace)
            sums = self._started_sums(first_row, rows, WHOLE_VECTORS, run.index)
            with cgutils.for_range(builder, quads) as within:
                quad = builder.add(builder.mul(run.index, quads), within.index)
                self._multiply_quad(sums, first_row, quad, decoded(self.decoded, quad, self.bytes))
            scales = decoded(self.decoded_scales, run.index, self.floats)
            zero_points = (
                decoded(self.decoded_zero_points, run.index, self.floats) if self.layout.has_zero_points else []
            )
            self._add_run(totals, sums, first_row, run.index, scales, zero_points)
        self._write_totals(totals, first_row, column)

    def _started_totals(self, first_row: Any, rows: int, column: Any, vectors: int) -> Sums:
        """With VNNI a K tile has no scale of its own, so they go on from the earlier tiles'."""
        totals = self._float_totals(rows, vectors)
        for row, row_totals in enumerate(totals if self.has_vnni else ()):
            for vector, total in enumerate(row_totals):
                source = self._in_sums(self.earlier, first_row, row, column, vector)
                self.builder.store(emit.read(self.builder, source, self.floats), total)
        return totals

    def _write_totals(self, totals: Sums, first_row: Any, column: Any) -> None:
        if not self.has_vnni:
            self._write(totals, first_row, column, self.earlier)
            return
        for row, row_totals in enumerate(totals):
            for vector, total in enumerate(row_totals):
                target = self._in_sums(self.sums, first_row, row, column, vector)
                emit.write(self.builder, target, self.builder.load(total))

    def _prefetch_lines(self, count: Any) -> None:
        """The next `count` bytes."""
        builder = self.builder
        ahead = builder.load(self.prefetched)
        with cgutils.for_range_slice(builder, I64(0), count, I64(CACHE_LINE)) as (at, _):
            emit.prefetch(builder, emit.offset(builder, ahead, I8, at))
        builder.store(emit.offset(builder, ahead, I8, count), self.prefetched)

    def _header(self, first_row: Any, row: int, run: Any, word: int, item: Any) -> Any:
        """A vector full of one word of a run's header."""
        address = header_word(self.builder, self.microkernel, self._row(self.inputs, first_row, row), run, word)
        return emit.broadcast(self.builder, emit.read(self.builder, address, item), self.lanes)

    def _started_sums(self, first_row: Any, rows: int, vectors: int, run: Any) -> Sums:
        builder, kind = self.builder, self.words if self.has_vnni else self.shorts
        starts = (builder.bitcast(self._header(first_row, row, run, START, I32), kind) for row in range(rows))
        return [[cgutils.alloca_once_value(builder, start) for _ in range(vectors)] for start in starts]

    def _quad(self, first_row: Any, row: int, quad: Any) -> Any:
        """A vector full of one quad of inputs."""
        source = emit.offset(self.builder, self._row(self.inputs, first_row, row), I32, quad)
        return emit.broadcast(self.builder, emit.read(self.builder, source, I32), self.lanes)

    def _multiply_quad(self, sums: Sums, first_row: Any, quad: Any, weights: Any) -> None:
        builder = self.builder
        for row, row_sums in enumerate(sums):
            inputs = self._quad(first_row, row, quad)
            for total, weight in zip(row_sums, weights, strict=True):
                builder.store(emit.add_quad_products(builder, builder.load(total), weight, inputs), total)

    def _add_run(
        self, totals: Sums, sums: Sums, first_row: Any, run: Any, scales: list[Any], zero_points: list[Any]
    ) -> None:
        builder = self.builder
        for row, (row_totals, row_sums) in enumerate(zip(totals, sums, strict=True)):
            multipliers = self._header(first_row, row, run, MULTIPLIERS, F32)
            for vector, (total, run_sum) in enumerate(zip(row_totals, row_sums, strict=True)):
                if self.has_vnni:
                    value = builder.fmul(self._as_floats(run_sum), multipliers)
                else:
                    halves = builder.load(run_sum), builder.bitcast(multipliers, self.shorts)
                    value = builder.sitofp(emit.pair_products(builder, *halves), self.floats)
                zeros = zero_points[vector] if zero_points else None
                after = self._scaled_run(builder.load(total), value, first_row, row, run, scales[vector], zeros)
                builder.store(after, total)

    def _scaled_run(
        self, total: Any, value: Any, first_row: Any, row: int, run: Any, scales: Any, zero_points: Any
    ) -> Any:
        """`total` plus a run's `value`, which has its inputs' steps but not yet its weights' scales."""
        builder = self.builder
        if zero_points is not None:
            of_inputs = self._header(first_row, row, run, TOTAL, F32)
            value = emit.multiply_add(builder, builder.fneg(zero_points), of_inputs, value)
        return emit.multiply_add(builder, value, scales, total)
