"""The GEMM microkernel: packed rows times one K tile of one panel, with the accumulators held in registers.

Up to 8 rows make a register tile. Each step dequantizes one pair of weights for a strip of output channels, broadcasts
each row's pair of inputs, and accumulates: with `pmaddwd` or VNNI for int16 codes, and with FMA for float32.

It is written as LLVM IR because its shape depends on the host's registers and on the number of rows. Integer sums are
exact, and every shape adds a row's float terms in the same order, so a row's result does not depend on its neighbours.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.gemm import dequantize
from trtkit.kernels.cpu.gemm.layout import FEW_ROWS, FIRST_STREAM, K_TILE, ROW_STRIDE, STREAM_COUNT, STREAM_TURN
from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import ADDRESS, F32, I8, I16, I32, I64, ITEMS, VOID
from trtkit.kernels.cpu.jit.language import CACHE_LINE
from trtkit.kernels.cpu.jit.routines import AnyMicrokernel, Microkernel
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.panels import PANEL

WHOLE_VECTORS = 2  # the width of a register tile that has all its rows


def divided_up(builder: Any, value: Any, divisor: Any) -> Any:
    return builder.udiv(builder.add(value, builder.sub(divisor, I64(1))), divisor)


class TileEmitter:
    """The parts of a function `symbol(sums, earlier, inputs, trailers, weights, rounders, ahead, rows, steps)`.

    It writes `earlier + inputs x weights` to `sums`, both [rows, PANEL]. `inputs` and their `trailers` are packed rows
    of one K tile, and a step is one pair of inputs. As many bytes as it reads of `weights` are prefetched from `ahead`.
    In a GEMM, that points to the streams of `layout`, which a few rows take in turn and leave moved on.
    """

    def __init__(self, module: ir.Module, microkernel: AnyMicrokernel) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, [ADDRESS] * 7 + [I64] * 2), microkernel.symbol)
        takes_codes = microkernel.takes_codes
        self.function, self.takes_codes = function, takes_codes
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.sums, self.earlier, self.inputs, self.trailers, self.weights, self.rounders = function.args[:6]
        self.ahead, self.rows, self.steps = function.args[6:]
        self.lanes = host().lanes
        self.registers = 32 if self.lanes == 16 or not host().is_x86 else 16
        self.most_rows = 8 if self.registers == 32 else 6
        self.item, self.word = (I16, I32) if takes_codes else (F32, F32)
        self.floats, self.words = ir.VectorType(F32, self.lanes), ir.VectorType(self.word, self.lanes)
        self.shorts = ir.VectorType(I16, 2 * self.lanes)
        self.prefetched = cgutils.alloca_once(self.builder, ADDRESS)
        if microkernel.for_weights:
            count, self.stored_turn, self.streams = (
                emit.offset(self.builder, self.ahead, I64, word) for word in (STREAM_COUNT, STREAM_TURN, FIRST_STREAM)
            )
            self.stream_count = emit.read(self.builder, count, I64)
            self.turn = cgutils.alloca_once_value(self.builder, emit.read(self.builder, self.stored_turn, I64))
            self.ahead = emit.read(self.builder, self.streams, ADDRESS)

    def _switch_on_rows(self, rows: Any, most: int, emit_tile: Callable[[int], None]) -> None:
        """Emits a tile for each number of rows up to `most`, and runs the largest that `rows` fills."""
        builder = self.builder
        full, done = self.function.append_basic_block(), self.function.append_basic_block()
        switch = builder.switch(rows, full)
        for count in range(1, most + 1):
            block = full if count == most else self.function.append_basic_block()
            switch.add_case(I64(count), block)
            builder.position_at_end(block)
            emit_tile(count)
            builder.branch(done)
        builder.position_at_end(done)

    def _prefetch(self, pace: Any, most_bytes: int) -> None:
        builder = self.builder
        ahead = builder.load(self.prefetched)
        for line in range(0, most_bytes, CACHE_LINE):
            emit.prefetch(builder, emit.offset(builder, ahead, I8, line))
        builder.store(emit.offset(builder, ahead, I8, pace), self.prefetched)

    def _prefetch_in_turn(self, pace: Any, most_bytes: int) -> None:
        """Each line from the next stream. The processor fills in the odd line that this skips."""
        builder, lines = self.builder, max(1, most_bytes // CACHE_LINE)
        for _ in range(lines):
            turn = builder.load(self.turn)
            stream = emit.offset(builder, self.streams, I64, turn)
            ahead = emit.read(builder, stream, ADDRESS)
            emit.prefetch(builder, ahead)
            emit.write(builder, stream, emit.offset(builder, ahead, I8, builder.udiv(pace, I64(lines))))
            earlier = builder.select(builder.icmp_signed("==", turn, I64(0)), self.stream_count, turn)
            builder.store(builder.sub(earlier, I64(1)), self.turn)

    def _keep_turn(self) -> None:
        emit.write(self.builder, self.stored_turn, self.builder.load(self.turn))

    def _accumulators(self, rows: int, vectors: int, kind: Any = None) -> list[list[Any]]:
        """A register tile's accumulators, at zero."""
        zero = (kind or self.words)(None)
        return [[cgutils.alloca_once_value(self.builder, zero) for _ in range(vectors)] for _ in range(rows)]

    def _row(self, packed: Any, first_row: Any, row: int) -> Any:
        first = emit.offset(self.builder, packed, self.item, self.builder.mul(first_row, I64(ROW_STRIDE)))
        return emit.offset(self.builder, first, self.item, row * ROW_STRIDE)

    def _input(self, first_row: Any, row: int, step: Any, half: int = 0) -> Any:
        """A vector full of one float, or of one pair of codes."""
        builder = self.builder
        pair = emit.offset(builder, self.inputs, self.item, builder.mul(step, I64(2)))
        source = emit.offset(builder, self._row(pair, first_row, row), self.item, half)
        value = emit.broadcast(builder, emit.read(builder, source, self.word), self.lanes)
        return builder.bitcast(value, self.shorts) if self.takes_codes else value

    def _step(self, totals: list[Any], first_row: Any, step: Any, weights: list[Any], half: int = 0) -> None:
        for row, row_totals in enumerate(totals):
            value = self._input(first_row, row, step, half)
            for total, weight in zip(row_totals, weights, strict=True):
                self._accumulate(total, value, weight)

    def _accumulate(self, total: Any, first: Any, second: Any) -> None:
        builder, before = self.builder, self.builder.load(total)
        if not self.takes_codes:
            after = emit.multiply_add(builder, first, second, before)
        else:
            # LLVM joins the multiply and the add where the host has VNNI.
            after = builder.add(before, emit.pair_products(builder, first, second))
        builder.store(after, total)

    def _as_floats(self, accumulator: Any) -> Any:
        total = self.builder.load(accumulator)
        return total if total.type == self.floats else self.builder.sitofp(total, self.floats)

    def _row_floats(self, accumulators: list[Any]) -> list[Any]:
        return [self._as_floats(accumulator) for accumulator in accumulators]

    def _write(self, totals: list[Any], first_row: Any, column: Any, earlier: Any) -> None:
        """Writes `earlier` plus the accumulators, each row's times the scale of its inputs."""
        builder = self.builder
        for row, row_totals in enumerate(totals):
            scale = emit.read(builder, self._row(self.trailers, first_row, row), F32)
            scale = emit.broadcast(builder, scale, self.lanes)
            for vector, total in enumerate(self._row_floats(row_totals)):
                source, target = (self._in_sums(sums, first_row, row, column, vector) for sums in (earlier, self.sums))
                before = emit.read(builder, source, self.floats)
                emit.write(builder, target, emit.multiply_add(builder, total, scale, before))

    def _in_sums(self, sums: Any, first_row: Any, row: int, column: Any, vector: int) -> Any:
        corner = emit.offset(self.builder, sums, F32, self.builder.add(self.builder.mul(first_row, I64(PANEL)), column))
        return emit.offset(self.builder, corner, F32, row * PANEL + vector * self.lanes)


class MicrokernelEmitter(TileEmitter):
    def __init__(self, module: ir.Module, microkernel: Microkernel) -> None:
        super().__init__(module, microkernel)
        self.microkernel, self.step_bytes = microkernel, microkernel.pair_bytes
        self.looks_up_bytes = self.takes_codes and microkernel.dtype == "float8_e4m3fn" and self.lanes == 8

    def emit(self) -> None:
        builder, most = self.builder, self.most_rows
        # Each register tile prefetches its part, so that memory is busy all the time instead of during the first.
        # `pace` is the bytes that it prefetches in each step.
        tiles = divided_up(builder, self.rows, I64(most))
        self.pace = divided_up(builder, I64(self.step_bytes), tiles)
        if self.microkernel.for_weights and self.takes_codes:
            # Keeping the codes pays sooner where they cost more to make.
            fewest = 2 * most if self.microkernel.dtype == "int8" else most + 1
            with builder.if_then(builder.icmp_signed(">=", self.rows, I64(fewest))):
                self._tiles_sharing_codes()
                builder.ret_void()
        with cgutils.for_range(builder, tiles) as tile:
            first_row = builder.mul(tile.index, I64(most))
            self._seek_prefetch(builder.mul(tile.index, self.pace))
            self._switch_on_rows(builder.sub(self.rows, first_row), most, partial(self._register_tile, first_row))
        if self.microkernel.for_weights:
            self._keep_turn()
        builder.ret_void()

    def _seek_prefetch(self, done: Any) -> None:
        """Prefetching goes on after `done` bytes for each step."""
        start = emit.offset(self.builder, self.ahead, I8, self.builder.mul(done, self.steps))
        self.builder.store(start, self.prefetched)
        if self.microkernel.for_weights:
            with self.builder.if_then(self.builder.icmp_signed(">", self.rows, I64(FEW_ROWS))):  # for a short last tile
                emit.write(self.builder, self.streams, start)

    def _register_tile(self, first_row: Any, rows: int) -> None:
        """A register tile of `rows` rows. It takes the panel in strips, as wide as half the registers allow.

        In floating point the halves of the pairs have sums of their own. Few rows take both at once, since one chain
        of additions could not keep up with memory.
        """
        builder, vectors = self.builder, PANEL // self.lanes
        while vectors > 2 and vectors * rows > self.registers // 2:
            vectors //= 2
        halves = range(1 if self.microkernel.takes_codes else 2)
        passes = [halves] if 2 * vectors * rows <= self.registers // 2 else [range(half, half + 1) for half in halves]
        width = vectors * self.lanes
        loops = len(passes) * PANEL // width
        pace = divided_up(builder, self.pace, I64(loops))
        with cgutils.for_range_slice(builder, I64(0), I64(PANEL), I64(width)) as (column, _):
            rounders = self._rounders(column, vectors)
            for taken in passes:
                totals = {half: self._accumulators(rows, vectors) for half in taken}
                with cgutils.for_range(builder, self.steps) as step:
                    if self.microkernel.for_weights and rows <= FEW_ROWS:
                        self._prefetch_in_turn(pace, self.step_bytes // loops)
                    else:
                        self._prefetch(pace, self.step_bytes)
                    for half in taken:
                        weights = self._load_weights(step.index, column, rounders, half)
                        self._step(totals[half], first_row, step.index, weights, half)
                for half in taken:
                    self._write(totals[half], first_row, column, self.sums if half else self.earlier)

    def _tiles_sharing_codes(self) -> None:
        """For each strip, the first register tile makes the weights' codes, and keeps them for the rest."""
        builder, width, most = self.builder, WHOLE_VECTORS * self.lanes, self.most_rows
        # Making codes of floats takes registers. Where there are none to spare, the first tile has no rows.
        first_rows = most if self.microkernel.dtype == "int8" or self.registers == 32 else 0
        with builder.goto_entry_block():
            codes = builder.alloca(ir.ArrayType(self.shorts, K_TILE // 2 * WHOLE_VECTORS))
        codes.align = CACHE_LINE

        def places(step: Any) -> list[Any]:
            first = emit.offset(builder, codes, self.shorts, builder.mul(step, I64(WHOLE_VECTORS)))
            return [emit.offset(builder, first, self.shorts, vector) for vector in range(WHOLE_VECTORS)]

        def convert(step: Any) -> list[Any]:
            weights = self._load_weights(step, column, rounders)
            for place, weight in zip(places(step), weights, strict=True):
                emit.write(builder, place, weight)
            return weights

        def reuse(step: Any) -> list[Any]:
            return [emit.read(builder, place, self.shorts) for place in places(step)]

        pace = divided_up(builder, self.pace, I64(PANEL // width))
        builder.store(self.ahead, self.prefetched)
        with cgutils.for_range_slice(builder, I64(0), I64(PANEL), I64(width)) as (column, _):
            rounders, (correction,) = self._rounders(column, WHOLE_VECTORS), self._accumulators(1, WHOLE_VECTORS)
            first_pace = pace if first_rows else I64(0)
            self._shared_tile(I64(0), column, first_pace, convert, correction, first_rows, finds_correction=True)
            with cgutils.for_range_slice(builder, I64(first_rows), self.rows, I64(most)) as (first_row, _):
                tile = partial(self._shared_tile, first_row, column, pace, reuse, correction)
                self._switch_on_rows(builder.sub(self.rows, first_row), most, tile)

    def _shared_tile(
        self,
        first_row: Any,
        column: Any,
        pace: Any,
        fetch: Callable[[Any], list[Any]],
        correction: list[Any],
        rows: int,
        finds_correction: bool = False,
    ) -> None:
        """`fetch` gives a step's weights, and `correction` is the columns' Winograd term."""
        builder, totals, done = self.builder, self._accumulators(rows, WHOLE_VECTORS), I64(0)
        if host().gains_from_winograd:
            done = self._winograd_steps(totals, first_row, pace, fetch, correction if finds_correction else None)
        with cgutils.for_range(builder, self.steps, start=done) as step:
            self._prefetch(pace, self.step_bytes)
            self._step(totals, first_row, step.index, fetch(step.index))
        if host().gains_from_winograd:
            self._subtract_corrections(totals, first_row, correction)
        self._write(totals, first_row, column, self.earlier)

    def _winograd_steps(
        self,
        totals: list[Any],
        first_row: Any,
        pace: Any,
        fetch: Callable[[Any], list[Any]],
        correction: list[Any] | None,
    ) -> Any:
        """Takes three steps at a time, one from each third, and returns how many. Sums `correction` if it is given.

        Two of the three use Winograd's inner product: for inputs x, y and weights w, v, (x + v)(y + w) is xw + yv in
        one multiplication, but for the correction terms xy and vw. The row's term is in its trailer, and the columns'
        is the same for every row. The third step is a plain one, so that adders and multipliers are equally busy.
        """
        builder = self.builder
        third = builder.udiv(self.steps, I64(3))
        with cgutils.for_range(builder, third) as step:
            self._prefetch(builder.mul(pace, I64(3)), (6 if correction else 3) * self.step_bytes // 2)
            self._prefetch_inputs(first_row, step.index)
            steps = [builder.add(step.index, builder.mul(third, I64(part))) for part in range(3)]
            weights = list(zip(*map(fetch, steps), strict=True))
            if correction:
                for total, (w, v, _) in zip(correction, weights, strict=True):
                    self._accumulate(total, w, v)
            for row, row_totals in enumerate(totals):
                x, y = (self._input(first_row, row, at) for at in steps[:2])
                for total, (w, v, _) in zip(row_totals, weights, strict=True):
                    self._accumulate(total, builder.add(x, v), builder.add(y, w))
                z = self._input(first_row, row, steps[2])
                for total, (_, _, u) in zip(row_totals, weights, strict=True):
                    self._accumulate(total, z, u)
        return builder.mul(third, I64(3))

    def _prefetch_inputs(self, first_row: Any, step: Any) -> None:
        """The next register tile's, which lie in the second-level cache at best."""
        builder = self.builder
        following = self._row(self.inputs, first_row, self.most_rows)
        start = emit.offset(builder, following, I8, builder.mul(step, I64(2 * CACHE_LINE)))
        for line in 0, CACHE_LINE:
            emit.prefetch(builder, emit.offset(builder, start, I8, line))

    def _subtract_corrections(self, totals: list[Any], first_row: Any, of_columns: list[Any]) -> None:
        builder = self.builder
        for row, row_totals in enumerate(totals):
            source = emit.offset(builder, self._row(self.trailers, first_row, row), I32, 1)
            of_row = emit.broadcast(builder, emit.read(builder, source, I32), self.lanes)
            for total, of_column in zip(row_totals, of_columns, strict=True):
                builder.store(builder.sub(builder.load(total), builder.add(builder.load(of_column), of_row)), total)

    def _row_floats(self, accumulators: list[Any]) -> list[Any]:
        floats = super()._row_floats(accumulators)
        return dequantize.in_channel_order(self.builder, floats) if self.looks_up_bytes else floats

    def _rounders(self, column: Any, vectors: int) -> list[Any]:
        """One for each vector of a strip, or None where the weights need none."""
        if not self.microkernel.needs_rounders:
            return [None] * vectors
        builder, first = self.builder, emit.offset(self.builder, self.rounders, F32, column)
        return [emit.read(builder, emit.offset(builder, first, self.floats, v), self.floats) for v in range(vectors)]

    def _load_weights(self, step: Any, column: Any, rounders: list[Any], half: int = 0) -> list[Any]:
        """A strip's weights for one half of a pair as float32, or for both as codes."""
        builder, dtype, lanes = self.builder, self.microkernel.dtype, self.lanes
        at = builder.mul(builder.add(builder.mul(step, I64(PANEL)), column), I64(2))
        strip = emit.offset(builder, self.weights, ITEMS[dtype], at)

        def read(count: int, vectors: int) -> list[Any]:
            kind = ir.VectorType(ITEMS[dtype], 2 * count)
            return [emit.read(builder, emit.offset(builder, strip, kind, v), kind) for v in range(vectors)]

        if self.looks_up_bytes:
            both = (dequantize.fp8_bytes_as_codes(builder, pairs) for pairs in read(2 * lanes, len(rounders) // 2))
            return [codes for vectors in both for codes in vectors]
        if self.microkernel.takes_codes:
            loaded = zip(read(lanes, len(rounders)), rounders, strict=True)
            return [dequantize.as_codes(builder, pairs, dtype, rounder) for pairs, rounder in loaded]
        if dtype == "float8_e4m3fn":
            # Two vectors of pairs fill one register.
            wide = [
                dequantize.fp8_half_as_float16(builder, pairs, half) for pairs in read(2 * lanes, len(rounders) // 2)
            ]
            parts = [emit.shuffle(builder, both, range(at, at + lanes)) for both in wide for at in (0, lanes)]
            return [emit.to_float32(builder, part, "float16") for part in parts]
        return [dequantize.half_as_floats(builder, pairs, dtype, half) for pairs in read(lanes, len(rounders))]
