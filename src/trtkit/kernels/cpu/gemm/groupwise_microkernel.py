"""The GEMM microkernel for weights with group scales. It is called as `microkernel` describes.

A K tile is taken in runs of inputs that share their group scales. A run's products are summed, in int32 or in float32,
and then added to the tile's float32 totals times those scales. A few rows decode the weights in registers as they go.
For more, a strip of the tile is decoded once into the first-level cache, and every register tile reads it from there.
Both ways add a row's terms in the same order, so its result does not depend on its neighbours.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.gemm.groupwise_decode import RecordReader
from trtkit.kernels.cpu.gemm.layout import FEW_ROWS, K_TILE
from trtkit.kernels.cpu.gemm.microkernel import WHOLE_VECTORS, TileEmitter, divided_up
from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import I8, I16, I32, I64
from trtkit.kernels.cpu.jit.language import CACHE_LINE
from trtkit.kernels.cpu.jit.routines import GroupwiseMicrokernel
from trtkit.kernels.groupwise import PANEL, WORD_CODES

# Float additions wait for each other. The processor overlaps runs this short, so that one row keeps it busy.
LONGEST_FLOAT_RUN = 32
WORD_PAIRS = WORD_CODES // 2


class RunEmitter(TileEmitter, ABC):
    """The walk over strips, register tiles and runs, whatever the arithmetic."""

    def __init__(self, module: ir.Module, microkernel: GroupwiseMicrokernel, run_inputs: int) -> None:
        super().__init__(module, microkernel)
        self.microkernel, self.layout, self.run_inputs = microkernel, microkernel.layout, run_inputs
        self.runs = self.builder.udiv(self.steps, I64(run_inputs // 2))

    def emit(self) -> None:
        builder = self.builder
        builder.store(self.ahead, self.prefetched)
        with builder.if_else(builder.icmp_signed("<=", self.rows, I64(FEW_ROWS))) as (few, many):
            with few:
                self._switch_on_rows(self.rows, FEW_ROWS, self._few_rows)
                self._keep_turn()
            with many:
                self._many_rows()
        builder.ret_void()

    @abstractmethod
    def _few_rows(self, rows: int) -> None:
        """All the rows, by weights that are decoded in registers."""

    @abstractmethod
    def _decode_run(self, run: Any, readers: list[RecordReader]) -> None:
        """Keeps a strip's weights and scales for `_tile`."""

    @abstractmethod
    def _tile(self, first_row: Any, rows: int, column: Any, pace: Any) -> None:
        """A register tile over the decoded strip. It prefetches `pace` bytes for each pair of inputs."""

    def _many_rows(self) -> None:
        builder, width = self.builder, WHOLE_VECTORS * self.lanes
        tiles = divided_up(builder, self.rows, I64(self.most_rows))
        pace = divided_up(builder, I64(self.microkernel.pair_bytes), builder.mul(tiles, I64(PANEL // width)))
        with cgutils.for_range_slice(builder, I64(0), I64(PANEL), I64(width)) as (column, _):
            with cgutils.for_range(builder, self.runs) as run:
                self._decode_run(run.index, self._readers(run.index, column, WHOLE_VECTORS))
            with cgutils.for_range_slice(builder, I64(0), self.rows, I64(self.most_rows)) as (first_row, _):
                left = builder.sub(self.rows, first_row)
                self._switch_on_rows(left, self.most_rows, lambda rows: self._tile(first_row, rows, column, pace))

    def _readers(self, run: Any, column: Any, vectors: int) -> list[RecordReader]:
        builder = self.builder
        number = builder.udiv(run, I64(self.layout.group_size // self.run_inputs))
        record = emit.offset(builder, self.weights, I8, builder.mul(number, I64(self.layout.record.itemsize)))
        columns = [builder.add(column, I64(vector * self.lanes)) for vector in range(vectors)]
        return [RecordReader(builder, self.microkernel, record, first, self.lanes) for first in columns]

    @contextmanager
    def _words(self, run: Any) -> Iterator[tuple[Any, Any]]:
        """Loops over a run, WORD_CODES inputs at a time. Gives their place in the record, and their first pair's."""
        builder, count = self.builder, I64(self.run_inputs // WORD_CODES)
        first = builder.mul(run, count)
        first_in_record = builder.urem(first, I64(self.layout.group_size // WORD_CODES))
        with cgutils.for_range(builder, count) as word:
            yield builder.add(first_in_record, word.index), builder.mul(builder.add(first, word.index), I64(WORD_PAIRS))

    def _float_totals(self, rows: int, vectors: int) -> list[list[Any]]:
        return self._accumulators(rows, vectors, self.floats)

    def _buffer(self, kind: Any, count: int) -> Any:
        buffer = self.builder.alloca(ir.ArrayType(kind, count))
        buffer.align = CACHE_LINE
        return buffer

    def _in_strip(self, buffer: Any, line: Any, vector: int) -> Any:
        """A buffer holds lines of WHOLE_VECTORS vectors."""
        at = self.builder.add(self.builder.mul(line, I64(WHOLE_VECTORS)), I64(vector))
        return emit.offset(self.builder, buffer, self.floats, at)


class GroupwiseEmitter(RunEmitter):
    def __init__(self, module: ir.Module, microkernel: GroupwiseMicrokernel) -> None:
        longest_run = K_TILE if microkernel.takes_codes else LONGEST_FLOAT_RUN
        super().__init__(module, microkernel, min(microkernel.layout.group_size, longest_run))
        # A pair of inputs has one vector of weights as codes, and two as floats.
        self.halves, self.weight_type = (1, self.shorts) if self.takes_codes else (2, self.floats)
        self.decoded = self._buffer(self.weight_type, K_TILE // 2 * self.halves * WHOLE_VECTORS)
        self.decoded_scales = self._buffer(self.floats, K_TILE // self.run_inputs * WHOLE_VECTORS)

    def _few_rows(self, rows: int) -> None:
        builder, vectors = self.builder, PANEL // self.lanes
        while vectors > WHOLE_VECTORS and vectors * rows > self.registers // 4:
            vectors //= 2
        width = vectors * self.lanes
        pace = -(-self.microkernel.pair_bytes * WORD_PAIRS * width // PANEL)
        with cgutils.for_range_slice(builder, I64(0), I64(PANEL), I64(width)) as (column, _):
            totals = self._float_totals(rows, vectors)
            with cgutils.for_range(builder, self.runs) as run:
                readers = self._readers(run.index, column, vectors)
                sums = self._multiply_run(run.index, readers, rows, pace)
                self._add_scaled(totals, sums, [reader.scales() for reader in readers])
            self._write(totals, I64(0), column, self.earlier)

    def _multiply_run(self, run: Any, readers: list[RecordReader], rows: int, pace: int) -> list[list[Any]]:
        """The sums of a few rows, by weights that are decoded in registers."""
        builder = self.builder
        # With VNNI each multiply waits for the one before it. Integer sums are exact, so spare registers share them.
        count = min(WORD_PAIRS, self.registers // (4 * rows * len(readers))) if self.takes_codes else 1
        chains = [self._accumulators(rows, len(readers)) for _ in range(max(1, count))]
        # Taking the offset out of the sums once costs less than taking it out of every code.
        keeps_offsets = self.takes_codes and self.layout.element == "int4"
        with self._words(run) as (word, first_pair):
            self._prefetch_in_turn(I64(pace), pace)
            for vector, reader in enumerate(readers):
                for part, weights in enumerate(reader.offset_pairs(word) if keeps_offsets else reader.weights(word)):
                    pair, half = builder.add(first_pair, I64(part // self.halves)), part % self.halves
                    for row, row_sums in enumerate(chains[part % len(chains)]):
                        self._accumulate(row_sums[vector], self._input(I64(0), row, pair, half), weights)
        for row, row_sums in enumerate(chains[0]):
            of_inputs = self._sum_of_inputs(row, run) if keeps_offsets else None
            for vector, reader in enumerate(readers):
                total = reduce(builder.add, (builder.load(chain[row][vector]) for chain in chains))
                if of_inputs is not None:
                    total = builder.sub(total, builder.mul(of_inputs, builder.sext(reader.offsets(), self.words)))
                builder.store(total, row_sums[vector])
        return chains[0]

    def _sum_of_inputs(self, row: int, run: Any) -> Any:
        """Of one row's codes in a run, in every lane."""
        builder, kind = self.builder, ir.VectorType(I16, min(self.run_inputs, self.shorts.count))
        first = emit.offset(builder, self._row(self.inputs, I64(0), row), I16, builder.mul(run, I64(self.run_inputs)))
        ((sums,),) = self._accumulators(1, 1)
        for vector in range(self.run_inputs // kind.count):
            codes = emit.read(builder, emit.offset(builder, first, kind, vector), kind)
            padded = emit.shuffle(builder, codes, (min(i, kind.count) for i in range(self.shorts.count)), kind(None))
            self._accumulate(sums, padded, emit.constant(self.shorts, 1))
        total = emit.call(builder, f"llvm.vector.reduce.add.v{self.lanes}i32", I32, builder.load(sums))
        return emit.broadcast(builder, total, self.lanes)

    def _decode_run(self, run: Any, readers: list[RecordReader]) -> None:
        with self._words(run) as (word, first_pair):
            for vector, reader in enumerate(readers):
                for part, weights in enumerate(reader.weights(word)):
                    emit.write(self.builder, self._decoded_at(first_pair, part, vector), weights)
        for vector, reader in enumerate(readers):
            emit.write(self.builder, self._in_strip(self.decoded_scales, run, vector), reader.scales())

    def _tile(self, first_row: Any, rows: int, column: Any, pace: Any) -> None:
        builder, vectors, run_pairs = self.builder, range(WHOLE_VECTORS), I64(self.run_inputs // 2)
        totals = self._float_totals(rows, WHOLE_VECTORS)
        with cgutils.for_range(builder, self.runs) as run:
            sums = self._accumulators(rows, WHOLE_VECTORS)
            with cgutils.for_range(builder, run_pairs) as within:
                pair = builder.add(builder.mul(run.index, run_pairs), within.index)
                self._prefetch(pace, CACHE_LINE)
                for half in range(self.halves):
                    weights = [emit.read(builder, self._decoded_at(pair, half, v), self.weight_type) for v in vectors]
                    self._step(sums, first_row, pair, weights, half)
            scales = [
                emit.read(builder, self._in_strip(self.decoded_scales, run.index, v), self.floats) for v in vectors
            ]
            self._add_scaled(totals, sums, scales)
        self._write(totals, first_row, column, self.earlier)

    def _add_scaled(self, totals: list[list[Any]], sums: list[list[Any]], scales: list[Any]) -> None:
        builder = self.builder
        for row_totals, row_sums in zip(totals, sums, strict=True):
            for total, run_sum, scale in zip(row_totals, row_sums, scales, strict=True):
                builder.store(emit.multiply_add(builder, self._as_floats(run_sum), scale, builder.load(total)), total)

    def _decoded_at(self, pair: Any, part: int, vector: int) -> Any:
        """`part` counts vectors of weights along the inputs, from that pair's first."""
        return self._in_strip(
            self.decoded, self.builder.add(self.builder.mul(pair, I64(self.halves)), I64(part)), vector
        )
