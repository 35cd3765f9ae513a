"""Kernels that round values to codes: the inputs of tiles, and what the KV cache holds."""

from __future__ import annotations

import math
from typing import Any

from trtkit.kernels.cpu.jit.vectors import (
    Vector,
    as_floats,
    as_ints,
    dot_codes,
    fma,
    full,
    kernel,
    lane_maximum,
    lane_sum,
    leading_power,
    load,
    load_half,
    magnitude,
    maximum,
    square_root,
    store,
    store_codes,
    where_less,
)
from trtkit.kernels.cpu.records import (
    LANES,
    LARGEST_WEIGHT,
    ROUNDER,
    SMALLEST_PEAK,
    STRETCH,
    WEIGHT_NORM,
    Coding,
    Floats,
    Stored,
)
from trtkit.kernels.panels import PANEL


@kernel
def _nearest_fp8(x: Vector) -> Vector:
    # e4m3 has three bits after the leading one, and its least exponent is -6.
    rounder = maximum(leading_power(x), 2.0**-6) * (ROUNDER / 8)
    return (x + rounder) - rounder


@kernel
def scale_for(peak: float, size: float, coding: Coding) -> float:
    """Not a number if `size` is none, so that a NaN reaches the logits although no code can hold it."""
    if coding.scale:
        return coding.scale + (size - size)
    by_peak, by_size = peak / coding.peak, size / coding.size
    return by_peak if by_peak > by_size else by_size


@kernel
def write_codes(target: Stored, source: Floats, count: int, scale: float, coding: Coding) -> None:
    """With zeros up to a multiple of LANES."""
    factor = 1.0 / full(scale)
    for at in range(0, count, LANES):
        values = load(source + at, count - at) * factor
        if coding.scale:
            values = maximum(-coding.peak, where_less(values, coding.peak, values, coding.peak))
        store_codes(target + at, _nearest_fp8(values) if coding.to_fp8 else values)


@kernel
def encode(target: Stored, source: Floats, count: int, coding: Coding) -> float:
    """Writes codes, and returns their scale."""
    peaks, sizes = full(SMALLEST_PEAK), full(0.0)
    for at in range(0, count, LANES):
        values = magnitude(load(source + at, count - at))
        peaks, sizes = maximum(peaks, values), fma(values, values if coding.by_norm else full(1.0), sizes)
    size = lane_sum(sizes)
    scale: float = scale_for(lane_maximum(peaks), math.sqrt(size) if coding.by_norm else size, coding)
    write_codes(target, source, count, scale, coding)
    return scale


@kernel
def stage(row: Stored, source: Floats, count: int, coding: Coding) -> None:
    """Writes up to STRETCH inputs as a staged row, but for its excess."""
    as_floats(row + STRETCH)[0] = encode(row, source, count, coding)


@kernel
def note_excess(row: Stored, count: int) -> None:
    """The product of a staged row's first two thirds, which a tile that crosses them must subtract."""
    third = (count + 1) // 6 * 2
    as_ints(row + STRETCH)[1] = dot_codes(row, row + third, third)


@kernel
def _extremes(weights: Any, pairs: int) -> tuple[Vector, Vector, Vector]:
    """For LANES channels of a panel: the largest magnitude, the largest norm of a stretch, and 0 unless one is NaN."""
    peaks, squares, flaws = full(SMALLEST_PEAK), full(0.0), full(0.0)
    for start in range(0, pairs, STRETCH // 2):
        total = full(0.0)
        for pair in range(start, min(pairs, start + STRETCH // 2)):
            first, second = load_half(weights + pair * 2 * PANEL, 0), load_half(weights + pair * 2 * PANEL, 1)
            peaks = maximum(peaks, maximum(magnitude(first), magnitude(second)))
            total += fma(first, first, second * second)
        squares, flaws = maximum(squares, total), flaws + (total - total)
    return peaks, square_root(squares), flaws


@kernel
def survey(task: int, thread: int, rounders: Floats, scales: Floats, weights: Any, outputs: int, pairs: int) -> None:
    """Finds the scales that take one panel of 16-bit floats to codes. As powers of two, they keep most exact."""
    panels = (outputs + PANEL - 1) // PANEL
    for column in range(0, PANEL, LANES):
        peaks, norms, flaws = _extremes(weights + (task * pairs * PANEL + column) * 2, pairs)
        scale = 2.0 * leading_power(maximum(peaks / LARGEST_WEIGHT, norms / WEIGHT_NORM))
        store(rounders + (task * PANEL + column), scale * ROUNDER, LANES)
        output = task % panels * PANEL + column
        if output < outputs:
            store(scales + (task // panels * outputs + output), scale + flaws, outputs - output)


@kernel
def largest_norm(panels: int, thread: int, result: Floats, weights: Any, pairs: int) -> None:
    """Of any stretch of any channel."""
    largest = full(0.0)
    for panel in range(panels):
        for column in range(0, PANEL, LANES):
            largest = maximum(largest, _extremes(weights + (panel * pairs * PANEL + column) * 2, pairs)[1])
    result[0] = lane_maximum(largest)
