"""Kernels that read a whole matrix once, to bound the int16 codes that the microkernel will make of it."""

from __future__ import annotations

from trtkit.kernels.cpu.gemm.layout import K_TILE, MAX_WEIGHT_CODE, MAX_WEIGHT_NORM, MIN_AMAX
from trtkit.kernels.cpu.jit.language import (
    LANES,
    ROUNDER,
    Floats,
    Pointer,
    Vector,
    fma,
    full,
    kernel,
    lane_maximum,
    leading_power,
    load_half,
    magnitude,
    maximum,
    square_root,
    store,
)
from trtkit.kernels.panels import PANEL


@kernel
def find_scales(
    panel: int, thread: int, rounders: Floats, scales: Floats, weights: Pointer, outputs: int, pairs: int
) -> None:
    """The per-channel scales that take a panel of 16-bit floats to codes. As powers of two, they keep most exact."""
    panels = (outputs + PANEL - 1) // PANEL  # of each matrix in the stack
    for column in range(0, PANEL, LANES):
        amax, norms, nans = _scan_channels(weights + (panel * pairs * PANEL + column) * 2, pairs)
        scale = 2.0 * leading_power(maximum(amax / MAX_WEIGHT_CODE, norms / MAX_WEIGHT_NORM))
        store(rounders + (panel * PANEL + column), scale * ROUNDER, LANES)
        output = panel % panels * PANEL + column
        if output < outputs:
            store(scales + (panel // panels * outputs + output), scale + nans, outputs - output)


@kernel
def largest_norm(_: int, thread: int, result: Floats, weights: Pointer, panels: int, pairs: int) -> None:
    """The largest L2 norm of any K tile of any channel."""
    largest = full(0.0)
    for panel in range(panels):
        for column in range(0, PANEL, LANES):
            _amax, norms, _nans = _scan_channels(weights + (panel * pairs * PANEL + column) * 2, pairs)
            largest = maximum(largest, norms)
    result[0] = lane_maximum(largest)


@kernel
def _scan_channels(weights: Pointer, pairs: int) -> tuple[Vector, Vector, Vector]:
    """For LANES channels of a panel: the amax, the largest L2 norm of a K tile, and NaN if there is one, or else 0."""
    amax, largest_squares, nans = full(MIN_AMAX), full(0.0), full(0.0)
    for start in range(0, pairs, K_TILE // 2):
        squares = full(0.0)
        for pair in range(start, min(pairs, start + K_TILE // 2)):
            first, second = load_half(weights + pair * 2 * PANEL, 0), load_half(weights + pair * 2 * PANEL, 1)
            amax = maximum(amax, maximum(magnitude(first), magnitude(second)))
            squares += fma(first, first, second * second)
        largest_squares = maximum(largest_squares, squares)
        nans += squares - squares
    return amax, square_root(largest_squares), nans
