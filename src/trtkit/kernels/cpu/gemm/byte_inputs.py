"""Rounds a GEMM's inputs to bytes, for `byte_microkernel`. It is LLVM IR, as it depends on the host's instructions.

The inputs of a K tile are taken in runs, each with a scale of its own. The result has the size of a row of int16:

    | K_TILE int8 codes, in the order of a word's nibbles | a header for each run |

Without VNNI, a run's even and odd inputs are summed apart, in the halves of a 32-bit lane. The instruction that then
adds those halves also multiplies each by an integer, which gives each its own scale at no cost.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from trtkit.kernels.cpu.gemm.layout import K_TILE, MAX_BYTE_CODE, MIN_AMAX
from trtkit.kernels.cpu.jit import emit
from trtkit.kernels.cpu.jit.emit import ADDRESS, F32, I8, I16, I32, I64, VOID
from trtkit.kernels.cpu.jit.routines import ByteQuantizer
from trtkit.kernels.groupwise import WORD_CODES

# The 32-bit words of a run's header.
SCALE = 0  # float32
MULTIPLIERS = 1  # without VNNI, two int16: of the even inputs' scale, and of the odd ones'
START = 2  # an accumulator's first value, which takes the weights' offset out of it
TOTAL = 3  # float32: the sum of the rounded inputs, which zero points multiply
HEADER_WORDS = 4

MAX_MULTIPLIER = 256  # keeps a run's sum exact in float32
PART = 16  # inputs that are rounded at once


def header_word(builder: Any, row: Any, run: Any, word: int) -> Any:
    headers = emit.offset(builder, row, I8, K_TILE + 4 * word)
    return emit.offset(builder, headers, I32, builder.mul(run, I64(HEADER_WORDS)))


class ByteQuantizerEmitter:
    """A function `symbol(row, source, count)`, for up to K_TILE floats in whole runs."""

    def __init__(self, module: ir.Module, quantizer: ByteQuantizer) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, [ADDRESS, ADDRESS, I64]), quantizer.symbol)
        self.builder, self.microkernel = ir.IRBuilder(function.append_basic_block()), quantizer.microkernel
        self.row, self.source, self.count = function.args
        self.floats, self.words = ir.VectorType(F32, PART), ir.VectorType(I32, PART)
        self.sets = 1 if self.microkernel.has_vnni else 2  # of a run's inputs, each with a scale and a sum

    def emit(self) -> None:
        with cgutils.for_range(self.builder, self.builder.udiv(self.count, I64(self.microkernel.run_inputs))) as run:
            self._round_run(run.index)
        self.builder.ret_void()

    def _round_run(self, run: Any) -> None:
        builder, size = self.builder, self.microkernel.run_inputs
        places = [builder.add(builder.mul(run, I64(size)), I64(at)) for at in range(0, size, PART)]
        parts = [emit.read(builder, emit.offset(builder, self.source, F32, at), self.floats) for at in places]

        scale, multipliers = self._scales(parts)
        steps = builder.fmul(scale, builder.sitofp(multipliers, scale.type))
        inverses = builder.fdiv(emit.constant(steps.type, 1), steps)
        inverses = emit.shuffle(builder, inverses, (lane % self.sets for lane in range(PART)))
        codes = [
            builder.trunc(emit.rounded(builder, builder.fmul(part, inverses)), emit.like(part, I8)) for part in parts
        ]
        # A word's low nibbles are one quad of weights, and its high nibbles the next.
        shifts = self.microkernel.layout.shifts
        order = sorted(range(WORD_CODES), key=lambda at: (shifts[at] % 8, shifts[at]))
        in_quads = [first + at for first in range(0, PART, WORD_CODES) for at in order]
        for at, part in zip(places, codes, strict=True):
            emit.write(builder, emit.offset(builder, self.row, I8, at), emit.shuffle(builder, part, in_quads))

        sums = self._fold(builder.add, [builder.sext(part, emit.like(part, I16)) for part in codes], self.sets)
        sums = builder.sext(sums, multipliers.type)
        start = builder.mul(sums, emit.constant(sums.type, -self.microkernel.weight_offset))
        total = self._fold(builder.fadd, [builder.fmul(builder.sitofp(sums, steps.type), steps)], 1)
        in_one_word = ir.VectorType(ir.IntType(32 // self.sets), self.sets)
        header = {
            SCALE: builder.extract_element(scale, I32(0)),
            MULTIPLIERS: builder.trunc(multipliers, in_one_word),
            START: builder.trunc(start, in_one_word),
            TOTAL: total,
        }
        for word, value in header.items():
            emit.write(builder, header_word(builder, self.row, run, word), value)

    def _scales(self, parts: list[Any]) -> tuple[Any, Any]:
        """For each set: the run's scale, and the least multiplier of it that keeps the codes in range."""
        builder = self.builder
        # Magnitudes are compared as integers. A NaN is then the greatest, and the scale carries it on to the logits.
        larger = partial(_larger, builder)
        sizes = [
            builder.and_(builder.bitcast(part, self.words), emit.constant(self.words, 2**31 - 1)) for part in parts
        ]
        of_sets = self._fold(larger, sizes, self.sets)
        floats = emit.like(of_sets, F32)
        of_run = larger(of_sets, emit.shuffle(builder, of_sets, reversed(range(self.sets))))
        amax = builder.bitcast(larger(of_run, builder.bitcast(emit.constant(floats, MIN_AMAX), of_run.type)), floats)
        if self.sets == 1:
            return builder.fmul(amax, emit.constant(floats, 1 / MAX_BYTE_CODE)), emit.constant(of_sets.type, 1)
        scale = builder.fmul(amax, emit.constant(floats, 1 / (MAX_BYTE_CODE * MAX_MULTIPLIER)))
        shares = builder.fdiv(builder.bitcast(of_sets, floats), amax)
        # Rounds up, but for an excess so small that it would still round to the largest code.
        wanted = emit.multiply_add(builder, shares, emit.constant(floats, MAX_MULTIPLIER), emit.constant(floats, 0.499))
        multipliers = builder.and_(emit.rounded(builder, wanted), emit.constant(of_sets.type, 2**16 - 1))
        return scale, larger(multipliers, emit.constant(of_sets.type, 1))

    def _fold(self, combine: Callable[[Any, Any], Any], vectors: list[Any], lanes: int) -> Any:
        """Combines the vectors, and then the result's halves until so many lanes are left."""
        result = reduce(combine, vectors)
        while (count := result.type.count) > lanes:
            halves = range(count // 2), range(count // 2, count)
            result = combine(*(emit.shuffle(self.builder, result, half) for half in halves))
        return result


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.icmp_signed(">", first, second), first, second)
