"""The softmax of a tile of queries over one span, and the folding of spans. Scores are in powers of two.

Each pass takes all the rows before the next begins, so that one row's reductions overlap with the next row's work.
"""

from __future__ import annotations

from trtkit.kernels.cpu.elementwise import capped
from trtkit.kernels.cpu.gemm.quantize import scale_for
from trtkit.kernels.cpu.jit.vectors import (
    as_floats,
    decay,
    first_lane,
    fma,
    full,
    kernel,
    lane_maximum,
    lane_numbers,
    lane_sum,
    load,
    maximum,
    store,
    store_codes,
    where_less,
)
from trtkit.kernels.cpu.records import LANES, ROW_STRIDE, SMALLEST_PEAK, STRETCH, Coding, Floats, Stored
from trtkit.kernels.panels import PANEL
from trtkit.model.limits import BLOCK_SIZE

HIDDEN = -3e38  # the score of a position that a query may not see


@kernel
def settle(
    scores: Floats, rows: int, scales: Floats, count: int, low: int, high: int, cap: float, slope: float
) -> float:
    """Turns one row's sums into scores, of which it sees `low` to `high`. Returns their peak.

    The row lies in [pages, rows, BLOCK_SIZE], over `count` positions. `scales` are the keys'.
    """
    peaks = full(HIDDEN / 2)
    for first in range(0, count, BLOCK_SIZE):
        place = scores + first * rows
        left = load(place, LANES) * load(scales + first, LANES)
        right = load(place + LANES, LANES) * load(scales + (first + LANES), LANES)
        store(place, left, LANES)
        store(place + LANES, right, LANES)
        if cap or slope or first < low or first + BLOCK_SIZE > high:
            for at in range(0, BLOCK_SIZE, LANES):
                score, positions = load(place + at, LANES), lane_numbers() + (first + at)
                score = fma(positions - (high - 1), slope, capped(score, cap) if cap else score)
                store(place + at, where_less(positions, low, HIDDEN, where_less(positions, high, score, HIDDEN)), LANES)
            left, right = load(place, LANES), load(place + LANES, LANES)
        peaks = maximum(peaks, maximum(left, right))
    peak: float = lane_maximum(peaks)
    return peak


@kernel
def share(
    staged: Stored, coding: Coding, totals: Floats, scores: Floats, rows: int, peaks: Floats, scales: Floats, count: int
) -> None:
    """Stages each row's shares times the values' `scales`, and notes their sum without those in `totals`."""
    for row in range(rows):
        peak, total, scaled_peak, scaled_total = full(peaks[row]), full(0.0), full(SMALLEST_PEAK), full(0.0)
        for first in range(0, count, BLOCK_SIZE):
            for at in range(0, BLOCK_SIZE, LANES):
                place = scores + (first * rows + row * BLOCK_SIZE + at)
                shares = decay(load(place, LANES) - peak)
                scaled = shares * load(scales + (first + at), LANES)
                store(place, scaled, LANES)
                total, scaled_peak, scaled_total = total + shares, maximum(scaled_peak, scaled), scaled_total + scaled
        totals[row] = lane_sum(total)
        scale = scale_for(lane_maximum(scaled_peak), lane_sum(scaled_total), coding)
        as_floats(staged + (row * ROW_STRIDE + STRETCH))[0] = scale
    for row in range(rows):
        codes = staged + row * ROW_STRIDE
        factor = 1.0 / full(as_floats(codes + STRETCH)[0])
        for first in range(0, count, BLOCK_SIZE):
            for at in range(0, BLOCK_SIZE, LANES):
                store_codes(codes + (first + at), load(scores + (first * rows + row * BLOCK_SIZE + at), LANES) * factor)


@kernel
def fold(state: Floats, peak: float, total: float, sums: Floats, panel_stride: int, dims: int) -> None:
    """Adds a span to a running softmax. A divisor of zero marks either as empty."""
    if total == 0:
        return
    fresh, gap = state[1] == 0, state[0] - peak
    lesser = decay(-abs(gap))
    old, new = where_less(gap, 0.0, lesser, 1.0), where_less(gap, 0.0, 1.0, lesser)
    for at in range(0, dims, LANES):
        values, place = load(sums + (at // PANEL * panel_stride + at % PANEL), LANES), state + (LANES + at)
        store(place, values if fresh else fma(load(place, LANES), old, values * new), LANES)
    state[1] = total if fresh else first_lane(fma(state[1], old, total * new))
    state[0] = peak if fresh else max(state[0], peak)


@kernel
def finish(target: Floats, state: Floats, dims: int) -> None:
    factor = 1.0 / full(state[1])
    for at in range(0, dims, LANES):
        store(target + at, load(state + (LANES + at), LANES) * factor, dims - at)
