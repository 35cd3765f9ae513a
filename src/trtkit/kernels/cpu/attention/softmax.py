"""The online softmax of a tile of queries, a partition at a time. Scores are logarithms to base 2.

A partition's scores lie as [pages, rows, BLOCK_SIZE], as the microkernel leaves them. Each pass takes all the rows
before the next begins, so that one row's reductions overlap with the next row's work.
"""

from __future__ import annotations

from trtkit.kernels.cpu.attention.layout import STATE_DENOMINATOR, STATE_MAX, STATE_VALUES
from trtkit.kernels.cpu.elementwise import softcapped
from trtkit.kernels.cpu.gemm.layout import K_TILE, MIN_AMAX, ROW_STRIDE, QuantParams
from trtkit.kernels.cpu.gemm.quantize import scale_for
from trtkit.kernels.cpu.jit.language import (
    LANES,
    Codes,
    Float32,
    Floats,
    as_floats,
    exp2,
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
from trtkit.kernels.panels import PANEL
from trtkit.model.limits import BLOCK_SIZE

MASKED = -3e38  # the score of a position that a query may not see


@kernel
def scale_and_mask(
    scores: Floats, rows: int, key_scales: Floats, count: int, low: int, high: int, softcap: float, slope: Float32
) -> Float32:
    """Applies the keys' scales, the softcap, ALiBi and the mask to one row's `count` scores. Returns the highest.

    The row sees the columns from `low` up to `high`.
    """
    maxima = full(MASKED / 2)  # above a masked score, so that a row which sees nothing gets only zeros
    for first in range(0, count, BLOCK_SIZE):
        page = scores + first * rows
        left = load(page, LANES) * load(key_scales + first, LANES)
        right = load(page + LANES, LANES) * load(key_scales + (first + LANES), LANES)
        store(page, left, LANES)
        store(page + LANES, right, LANES)
        # Most pages are wholly visible, and need no more than that.
        if softcap or slope or first < low or first + BLOCK_SIZE > high:
            for at in range(0, BLOCK_SIZE, LANES):
                score, columns = load(page + at, LANES), lane_numbers() + (first + at)
                score = fma(columns - (high - 1), slope, softcapped(score, softcap) if softcap else score)
                store(page + at, where_less(columns, low, MASKED, where_less(columns, high, score, MASKED)), LANES)
            left, right = load(page, LANES), load(page + LANES, LANES)
        maxima = maximum(maxima, maximum(left, right))
    return lane_maximum(maxima)


@kernel
def pack_probabilities(
    packed: Codes,
    quant: QuantParams,
    denominators: Floats,
    scores: Floats,
    rows: int,
    maxima: Floats,
    value_scales: Floats,
    count: int,
) -> None:
    """Packs `2 ** (score - maximum)` as the second GEMM's inputs, and writes each row's sum to `denominators`.

    Each token's value has a scale of its own, which cannot be applied after the sum. So it goes into the probability.
    """
    # Exponentiate in place, and find each row's quantization scale.
    for row in range(rows):
        highest, denominator = full(maxima[row]), full(0.0)
        amax, l1_norm = full(MIN_AMAX), full(0.0)
        for first in range(0, count, BLOCK_SIZE):
            for at in range(0, BLOCK_SIZE, LANES):
                place = scores + (first * rows + row * BLOCK_SIZE + at)
                probabilities = exp2(load(place, LANES) - highest)
                scaled = probabilities * load(value_scales + (first + at), LANES)
                store(place, scaled, LANES)
                denominator += probabilities
                amax = maximum(amax, scaled)
                l1_norm += scaled
        denominators[row] = lane_sum(denominator)
        scale = scale_for(lane_maximum(amax), lane_sum(l1_norm), quant)
        as_floats(packed + (row * ROW_STRIDE + K_TILE))[0] = scale

    # Quantize.
    for row in range(rows):
        codes = packed + row * ROW_STRIDE
        inverse_scale = 1.0 / full(as_floats(codes + K_TILE)[0])
        for first in range(0, count, BLOCK_SIZE):
            for at in range(0, BLOCK_SIZE, LANES):
                scaled = load(scores + (first * rows + row * BLOCK_SIZE + at), LANES)
                store_codes(codes + (first + at), scaled * inverse_scale)


@kernel
def merge_state(
    state: Floats, highest: float, denominator: float, sums: Floats, panel_stride: int, value_size: int
) -> None:
    """The online softmax's update: adds a partition to a row's state. A denominator of zero marks either as empty."""
    if denominator == 0:
        return
    is_first = state[STATE_DENOMINATOR] == 0
    # Whichever has the lower maximum is rescaled to the other's.
    gap = state[STATE_MAX] - highest
    rescale = exp2(-abs(gap))
    old_factor, new_factor = where_less(gap, 0.0, rescale, 1.0), where_less(gap, 0.0, 1.0, rescale)
    for at in range(0, value_size, LANES):
        values, place = load(sums + (at // PANEL * panel_stride + at % PANEL), LANES), state + (STATE_VALUES + at)
        store(place, values if is_first else fma(load(place, LANES), old_factor, values * new_factor), LANES)
    state[STATE_DENOMINATOR] = (
        denominator if is_first else first_lane(fma(state[STATE_DENOMINATOR], old_factor, denominator * new_factor))
    )
    state[STATE_MAX] = highest if is_first else max(state[STATE_MAX], highest)


@kernel
def write_output(target: Floats, state: Floats, value_size: int, sinks: Floats, head: int) -> None:
    """A sink is one more score, whose value is zero."""
    inverse = 1.0 / full(state[STATE_DENOMINATOR])
    if sinks:
        gap = state[STATE_MAX] - sinks[head]
        rescale = exp2(-abs(gap))
        own_factor, sink_factor = where_less(gap, 0.0, rescale, 1.0), where_less(gap, 0.0, 1.0, rescale)
        inverse = own_factor / fma(state[STATE_DENOMINATOR], own_factor, sink_factor)
    for at in range(0, value_size, LANES):
        store(target + at, load(state + (STATE_VALUES + at), LANES) * inverse, value_size - at)
