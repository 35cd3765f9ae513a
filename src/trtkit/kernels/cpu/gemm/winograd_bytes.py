"""`byte_microkernel` for processors whose adders would stand idle. Its results are the same to the last bit.

For quads of inputs x, y and of weights w, v, the dot product of (x + v + 128) and (y + w) is xw + yv in one
multiplication, plus a term of the row's alone and one of the channel's alone. The accumulator starts at minus both.
A run's weights stay in registers while all the rows pass, so the channel's term is found only once.
"""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

from numba.core import cgutils

from trtkit.kernels.cpu.gemm.byte_inputs import MULTIPLIERS, UNBIAS, UNSIGNED, WINOGRAD_START
from trtkit.kernels.cpu.gemm.byte_microkernel import QUAD, ByteEmitter
from trtkit.kernels.cpu.gemm.groupwise_decode import RecordReader
from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import F32, I32, I64
from trtkit.kernels.groupwise import PANEL, WORD_CODES


class HeldRun(NamedTuple):
    """A run's weights for one vector of channels."""

    paired: list[tuple[Any, Any]]  # w and v + 128, for each word that takes the inner product
    plain: list[Any]  # the remaining quads, with their offset
    start: Any  # minus the channels' term
    scales: Any
    zero_points: Any


class WinogradByteEmitter(ByteEmitter):
    def _many_rows(self) -> None:
        builder, run_bytes = self.builder, self.microkernel.pair_bytes * self.run_inputs // 2
        with cgutils.for_range(builder, self.runs) as run:
            self._prefetch(I64(run_bytes), run_bytes)
            held = [self._held(run.index, reader) for reader in self._readers(run.index, I64(0), PANEL // self.lanes)]
            earlier = builder.select(builder.icmp_signed("==", run.index, I64(0)), self.earlier, self.sums)
            with cgutils.for_range(builder, self.rows) as row:
                self._pass_row(row.index, run.index, held, earlier)

    def _held(self, run: Any, reader: RecordReader) -> HeldRun:
        builder, count, offset = self.builder, self.run_inputs // WORD_CODES, self.microkernel.weight_offset
        first = builder.urem(builder.mul(run, I64(count)), I64(self.layout.group_size // WORD_CODES))
        words = [reader.quads(builder.add(first, I64(word))) for word in range(count)]
        shifts = emit.constant(self.bytes, -offset), emit.constant(self.bytes, UNSIGNED - offset)
        paired = [tuple(map(builder.add, word, shifts)) for word in words[: self.microkernel.winograd_words]]
        term = reduce(lambda total, pair: emit.add_quad_products(builder, total, *pair[::-1]), paired, self.words(None))
        return HeldRun(
            paired=paired,
            plain=[quad for word in words[len(paired) :] for quad in word],
            start=builder.neg(term),
            scales=reader.scales(),
            zero_points=reader.float_zero_points() if self.layout.has_zero_points else None,
        )

    def _pass_row(self, row: Any, run: Any, held: list[HeldRun], earlier: Any) -> None:
        builder, count = self.builder, self.run_inputs // QUAD
        places = (builder.add(builder.mul(run, I64(count)), I64(quad)) for quad in range(count))
        quads = [builder.bitcast(self._quad(row, 0, place), self.bytes) for place in places]
        start = self._header(row, 0, run, WINOGRAD_START, I32)
        steps, unbias = (self._header(row, 0, run, word, F32) for word in (MULTIPLIERS, UNBIAS))
        for vector, own in enumerate(held):
            sums = builder.add(start, own.start)
            for weights, x in zip(own.plain, quads[2 * len(own.paired) :], strict=True):
                sums = emit.add_quad_products(builder, sums, weights, x)
            for (w, v), x, y in zip(own.paired, quads[::2], quads[1::2], strict=False):
                sums = emit.add_quad_products(builder, sums, builder.add(x, v), builder.add(y, w))
            # The sums began at ROUNDER's bits, so they are floats already. One instruction takes that out, and scales.
            value = emit.multiply_add(builder, builder.bitcast(sums, self.floats), steps, unbias)
            source, target = (self._in_sums(totals, row, 0, I64(0), vector) for totals in (earlier, self.sums))
            before = emit.read(builder, source, self.floats)
            emit.write(builder, target, self._scaled_run(before, value, row, 0, run, own.scales, own.zero_points))
