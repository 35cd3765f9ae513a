"""Lays adapters' factors out as `kernel` reads them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu.jit.language import LANES
from trtkit.kernels.cpu.lora.kernel import SEGMENT_WORDS, Segments
from trtkit.kernels.cpu.memory import reserve, rounded_up
from trtkit.model.lora import Lora, LowRankUpdate

_TOP_EXPONENT = 15  # a factor's amax is brought just below 2 to this power, which leaves float16's whole range below


def pack_segments(loras: Sequence[Lora], starts: dict[str, int], outputs: int, inputs: int) -> Segments:
    """`starts` has the GEMM's matrices, each with the place of its first output in the addend."""
    runs = [
        [(start, *run) for name, start in starts.items() for run in _covering(lora.updates.get(name, ()), outputs)]
        for lora in loras
    ]
    count = max(map(len, runs))
    words, scales = np.zeros((len(loras), count, SEGMENT_WORDS), np.int64), np.zeros((len(loras), count), np.float32)
    factors = reserve(sum(_items(update, inputs) for own in runs for _, _, update in own if update), np.float16)
    used = 0
    for adapter, own in enumerate(runs):
        for segment, (start, rows, update) in enumerate(own):
            words[adapter, segment] = used, start + rows.start, len(rows), update.rank if update else 0
            if update is None:
                continue
            scale = update.scale
            for factor in update.read():
                strips, unit = _in_strips(factor)
                factors[used : used + strips.size] = strips.ravel()
                used, scale = used + strips.size, scale * unit
            scales[adapter, segment] = scale
    return Segments(words, scales, factors, count)


def _covering(updates: Sequence[LowRankUpdate], outputs: int) -> Iterator[tuple[range, LowRankUpdate | None]]:
    """The updates' rows, and the gaps between them."""
    end = 0
    for update in updates:
        if end < update.rows.start:
            yield range(end, update.rows.start), None
        yield update.rows, update
        end = update.rows.stop
    if end < outputs:
        yield range(end, outputs), None


def _items(update: LowRankUpdate, inputs: int) -> int:
    return rounded_up(update.rank, LANES) * inputs + rounded_up(len(update.rows), LANES) * update.rank


def _in_strips(factor: NDArray[np.float32]) -> tuple[NDArray[np.float16], float]:
    """And the power of two that they must be multiplied by. So bfloat16 and float16 factors lose no bit."""
    outputs, inputs = factor.shape
    exponent = math.frexp(float(np.abs(factor).max()))[1] - _TOP_EXPONENT
    padded = np.zeros((rounded_up(outputs, LANES), inputs), np.float16)
    padded[:outputs] = np.ldexp(factor, -exponent)
    return padded.reshape(-1, LANES, inputs).swapaxes(1, 2), 2.0**exponent
