"""Rounds a GEMM's inputs to bytes, for `byte_microkernel`. It is LLVM IR, as it depends on the host's instructions.

A K tile is taken in runs, each with a step of its own. The result has the size of a row of int16:

    | K_TILE int8 codes, in the order of a word's nibbles | a header for each run | padding | float32 scale |

With VNNI a run's multiplier is its step, and there is no scale. Without, a run's even and odd inputs are summed apart,
in the halves of a 32-bit lane. The instruction that then adds those halves also applies whole multipliers of the
tile's scale, which gives each half a step of its own at no cost.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.gemm.layout import K_TILE, MIN_AMAX
from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import ADDRESS, F32, I8, I16, I32, I64, VOID
from trtkit.kernels.cpu.jit.language import ROUNDER
from trtkit.kernels.cpu.jit.routines import ByteMicrokernel, ByteQuantizer
from trtkit.kernels.groupwise import WORD_CODES

# The 32-bit words of a run's header.
MULTIPLIERS = 0  # two int16, for the even inputs and the odd ones, or with VNNI one float32
START = 1  # an accumulator's first value, which takes the weights' offset out of it
TOTAL = 2  # float32: the sum of the codes times their multipliers, for zero points
# And for `winograd_bytes` alone:
WINOGRAD_START = 3  # the bits of ROUNDER, less the row's term
UNBIAS = 4  # float32: minus ROUNDER times the multiplier

UNSIGNED = 128  # added to a signed byte

MAX_MULTIPLIER = 2**14  # keeps a run's sum within 32 bits
PART = 16  # inputs that are rounded at once


class Steps(NamedTuple):
    """For each set of a run's inputs."""

    steps: Any
    multipliers: Any  # as floats
    stored: Any  # the same, as the header has them


def header_word(builder: Any, microkernel: ByteMicrokernel, row: Any, run: Any, word: int) -> Any:
    headers, words = emit.offset(builder, row, I8, K_TILE + 4 * word), 1 + (UNBIAS if microkernel.winograd else TOTAL)
    return emit.offset(builder, headers, I32, builder.mul(run, I64(words)))


class ByteQuantizerEmitter:
    """A function `symbol(row, source, count)`, for up to K_TILE floats in whole runs."""

    def __init__(self, module: ir.Module, quantizer: ByteQuantizer) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, [ADDRESS, ADDRESS, I64]), quantizer.symbol)
        self.builder, self.microkernel = ir.IRBuilder(function.append_basic_block()), quantizer.microkernel
        self.row, self.source, self.count = function.args
        self.floats, self.words = ir.VectorType(F32, PART), ir.VectorType(I32, PART)
        self.sets = 1 if self.microkernel.has_vnni else 2  # of a run's inputs, each with a scale and a sum

    def emit(self) -> None:
        builder = self.builder
        find_steps = self._free_steps if self.microkernel.has_vnni else self._write_scale()
        with cgutils.for_range(builder, builder.udiv(self.count, I64(self.microkernel.run_inputs))) as run:
            self._round_run(run.index, find_steps)
        builder.ret_void()

    def _free_steps(self, sizes: Any) -> Steps:
        """Two bits short of float32's precision, so that ROUNDER times a step is exact."""
        builder, kind = self.builder, emit.like(sizes, F32)
        amax = builder.bitcast(self._larger(sizes, builder.bitcast(emit.constant(kind, MIN_AMAX), sizes.type)), kind)
        bits = builder.bitcast(builder.fmul(amax, emit.constant(kind, 1 / self.microkernel.max_code)), sizes.type)
        steps = builder.bitcast(builder.and_(bits, emit.constant(sizes.type, -4)), kind)
        return Steps(steps, steps, steps)

    def _write_scale(self) -> Callable[[Any], Steps]:
        """Returns what finds a run's steps as whole multiples of it."""
        builder = self.builder
        largest = cgutils.alloca_once_value(builder, self._sizes(emit.constant(self.floats, MIN_AMAX)))
        with cgutils.for_range_slice(builder, I64(0), self.count, I64(PART)) as (at, _):
            builder.store(self._larger(builder.load(largest), self._sizes(self._part(at))), largest)
        amax = builder.bitcast(self._fold(self._larger, [builder.load(largest)], 1), F32)
        scale = builder.fmul(amax, F32(1 / (self.microkernel.max_code * MAX_MULTIPLIER)))
        emit.write(builder, emit.offset(builder, self.row, I16, K_TILE), scale)
        scale, per_size = (emit.broadcast(builder, x, 2) for x in (scale, builder.fdiv(F32(MAX_MULTIPLIER), amax)))

        def whole_steps(sizes: Any) -> Steps:
            """The least that keep the codes in range. An excess of 0.001 still rounds to the largest code."""
            amax, half = builder.bitcast(sizes, scale.type), emit.constant(scale.type, 0.499)
            wanted = emit.rounded(builder, emit.multiply_add(builder, amax, per_size, half))
            wanted = builder.and_(wanted, emit.constant(wanted.type, 2**16 - 1))
            multipliers = self._larger(wanted, emit.constant(wanted.type, 1))
            factors = builder.sitofp(multipliers, scale.type)
            return Steps(builder.fmul(scale, factors), factors, builder.trunc(multipliers, emit.like(sizes, I16)))

        return whole_steps

    def _round_run(self, run: Any, find_steps: Callable[[Any], Steps]) -> None:
        builder, size = self.builder, self.microkernel.run_inputs
        places = [builder.add(builder.mul(run, I64(size)), I64(at)) for at in range(0, size, PART)]
        parts = [self._part(at) for at in places]
        steps, factors, stored = find_steps(self._fold(self._larger, [self._sizes(part) for part in parts], self.sets))
        inverses = builder.fdiv(emit.constant(steps.type, 1), steps)
        inverses = emit.shuffle(builder, inverses, (lane % self.sets for lane in range(PART)))
        codes = [
            builder.trunc(emit.rounded(builder, builder.fmul(part, inverses)), emit.like(part, I8)) for part in parts
        ]
        # A word's low nibbles are one quad of weights, and its high nibbles the next.
        shifts = self.microkernel.layout.shifts
        order = sorted(range(WORD_CODES), key=lambda at: (shifts[at] % 8, shifts[at]))
        in_quads = [first + at for first in range(0, PART, WORD_CODES) for at in order]
        ordered = [emit.shuffle(builder, part, in_quads) for part in codes]
        for at, part in zip(places, ordered, strict=True):
            emit.write(builder, emit.offset(builder, self.row, I8, at), part)

        sums = self._fold(builder.add, [builder.sext(part, emit.like(part, I16)) for part in codes], self.sets)
        sums = builder.sext(sums, emit.like(sums, I32))
        start = builder.mul(sums, emit.constant(sums.type, -self.microkernel.weight_offset))
        header = {
            MULTIPLIERS: stored,
            START: builder.trunc(start, ir.VectorType(ir.IntType(32 // self.sets), self.sets)),
            TOTAL: self._fold(builder.fadd, [builder.fmul(builder.sitofp(sums, factors.type), factors)], 1),
        }
        if self.microkernel.winograd:
            header[WINOGRAD_START] = self._winograd_start(ordered)
            header[UNBIAS] = builder.fmul(steps, emit.constant(steps.type, -ROUNDER))
        for word, value in header.items():
            emit.write(builder, header_word(builder, self.microkernel, self.row, run, word), value)

    def _winograd_start(self, parts: list[Any]) -> Any:
        """A word's quads x and y add (x + 128)y if they are paired, and otherwise the weights' offset times x + y."""
        builder, terms = self.builder, []
        for number, part in enumerate(parts):
            words = range(number * PART // WORD_CODES, (number + 1) * PART // WORD_CODES)
            is_paired = [word < self.microkernel.winograd_words for word in words for _ in range(WORD_CODES)]
            is_y = [paired and lane % WORD_CODES >= 4 for lane, paired in enumerate(is_paired)]
            offsets = [
                UNSIGNED * y if paired else self.microkernel.weight_offset
                for paired, y in zip(is_paired, is_y, strict=True)
            ]
            xs = emit.shuffle(builder, part, (lane - 4 if y else PART for lane, y in enumerate(is_y)), part.type(None))
            shorts = emit.like(part, I16)
            factors = builder.add(builder.sext(xs, shorts), shorts(offsets))
            terms.append(emit.pair_products(builder, factors, builder.sext(part, shorts)))
        term = self._fold(builder.add, terms, 1)
        return builder.sub(builder.bitcast(emit.constant(emit.like(term, F32), ROUNDER), term.type), term)

    def _part(self, at: Any) -> Any:
        return emit.read(self.builder, emit.offset(self.builder, self.source, F32, at), self.floats)

    def _sizes(self, floats: Any) -> Any:
        """Magnitudes, to be compared as integers. A NaN is then the greatest, and the scale carries it on."""
        return self.builder.and_(self.builder.bitcast(floats, self.words), emit.constant(self.words, 2**31 - 1))

    def _larger(self, first: Any, second: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed(">", first, second), first, second)

    def _fold(self, combine: Callable[[Any, Any], Any], vectors: list[Any], lanes: int) -> Any:
        """Combines the vectors, and then the result's halves until so many lanes are left."""
        result = reduce(combine, vectors)
        while (count := result.type.count) > lanes:
            halves = range(count // 2), range(count // 2, count)
            result = combine(*(emit.shuffle(self.builder, result, half) for half in halves))
        return result
