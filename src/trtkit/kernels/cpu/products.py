"""Matrix products: rows are grouped by matrix, staged for the tile, and multiplied a panel at a time."""

from __future__ import annotations

import math

from trtkit.kernels.cpu.layout import (
    GELU,
    GELU_TANH,
    GROUP_ROWS,
    LANES,
    RELU,
    SILU,
    STRETCH,
    Floats,
    Groups,
    Ints,
    Longs,
    Matrix,
    Staged,
)
from trtkit.kernels.cpu.rows import capped, clear, encode
from trtkit.kernels.cpu.vectors import (
    ROUNDER,
    Vector,
    as_floats,
    as_shorts,
    exp,
    fma,
    full,
    invoke,
    kernel,
    leading_power,
    load,
    maximum,
    peak_with,
    prefetch,
    prefetch_for_writing,
    store,
    where_less,
)
from trtkit.kernels.panels import PANEL

PREFETCH_BYTES = 4096
FEW_ROWS = 4
LARGEST_FP8 = 448.0
TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


@kernel
def group_rows(_: int, thread: int, groups: Groups, choices: Ints, kinds: int, places: Ints, tokens: Longs) -> None:
    """Sorts the tokens' rows by their matrix: their `choices` if given, or else each matrix in turn."""
    count = tokens[0] * groups.each
    for kind in range(kinds):
        places[kind] = 0
    for row in range(count):
        places[choices[row] if choices else row % kinds] += 1
    group = start = 0
    for kind in range(kinds):
        end = start + places[kind]
        places[kind] = start
        while start < end:
            # Even groups, in whole tiles: a last group of a few rows would wait for its weights.
            left = (end - start + GROUP_ROWS - 1) // GROUP_ROWS
            stop = min(end, start + ((end - start + left - 1) // left + 7) // 8 * 8)
            groups.starts[group], groups.matrices[group] = start, kind
            for place in range(start, stop):
                groups.owners[place] = group
            group, start = group + 1, stop
    for row in range(count):
        kind = choices[row] if choices else row % kinds
        groups.order[places[kind]] = row
        places[kind] += 1
    groups.starts[group], groups.group_count[0], groups.row_count[0] = count, group, count


@kernel
def _nearest_fp8(x: Vector) -> Vector:
    x = maximum(-LARGEST_FP8, where_less(LARGEST_FP8, x, LARGEST_FP8, x))
    # e4m3 has three bits after the leading one, and its least exponent is -6.
    rounder = maximum(leading_power(x), 2.0**-6) * (ROUNDER / 8)
    return (x + rounder) - rounder


@kernel
def stage_row(
    place: int,
    thread: int,
    staged: Staged,
    groups: Groups,
    source: Floats,
    stride: int,
    picks: Ints,
    copies: int,
) -> None:
    """Copies a row to where the tile reads it. Row r is the source's `picks[r]` if given, or else `r // copies`."""
    row, group = groups.order[place], groups.owners[place]
    source = source + (picks[row] if picks else row // copies) * stride
    first, rows = groups.starts[group], groups.starts[group + 1] - groups.starts[group]
    slot = first * ((staged.width + STRETCH - 1) // STRETCH) + place - first
    for start in range(0, staged.width, STRETCH):
        count = min(STRETCH, staged.width - start)
        if staged.item_size == 2:
            staged.scales[slot] = encode(as_shorts(staged.values) + slot * STRETCH, source + start, count)
        else:
            for at in range(0, count, LANES):
                values = load(source + (start + at), count - at)
                if staged.fp8_scale:
                    values = _nearest_fp8(values / staged.fp8_scale) * staged.fp8_scale
                store(as_floats(staged.values) + (slot * STRETCH + at), values, LANES)
        slot += rows


@kernel
def _activate(x: Vector, activation: int) -> Vector:
    if activation == SILU or activation == GELU_TANH:  # noqa: SIM109 (numba's `in` is slow to compile)
        slope = x if activation == SILU else x * fma(x * x, 0.044715 * TANH_SLOPE, TANH_SLOPE)
        return x / (1.0 + exp(0.0 - slope))
    if activation == GELU:
        # Abramowitz and Stegun's 7.1.26, which gives erfc to 1.5e-7.
        t = 1.0 / fma(peak_with(0.0, x), 0.3275911 / math.sqrt(2.0), 1.0)
        series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
        tail = 0.5 * t * series * exp(-0.5 * x * x)
        return x * where_less(x, 0.0, tail, 1.0 - tail)
    return maximum(0.0, x) if activation == RELU else x


@kernel
def _panel_product(
    sums: Floats,
    staged: Staged,
    first: int,
    rows: int,
    matrix: Matrix,
    index: int,
    panel: int,
    outputs: int,
    factor: float,
) -> None:
    """Leaves [rows, PANEL] results in `sums`, with the weights' scales, `factor` and the bias applied."""
    pairs, pair_bytes = (staged.width + 1) // 2, 2 * PANEL * matrix.item_size
    weights = matrix.values + (index * ((outputs + PANEL - 1) // PANEL) + panel) * pairs * pair_bytes
    slot = first * ((staged.width + STRETCH - 1) // STRETCH)
    if matrix.scales:
        for column in range(panel * PANEL, (panel + 1) * PANEL, LANES):
            prefetch(matrix.scales + (index * outputs + column))
    # Many rows cross a stretch several times, so all of the next must arrive meanwhile.
    lead = PREFETCH_BYTES if rows <= FEW_ROWS else STRETCH // 2 * pair_bytes
    clear(sums, rows * PANEL)
    for pair in range(0, pairs, STRETCH // 2):
        inputs, stretch = staged.values + slot * STRETCH * staged.item_size, weights + pair * pair_bytes
        steps = min(STRETCH // 2, pairs - pair)
        invoke(matrix.tile, (sums, inputs, staged.scales + slot, stretch, stretch + lead, rows, steps))
        slot += rows

    for column in range(panel * PANEL, min(outputs, (panel + 1) * PANEL), LANES):
        at, left = index * outputs + column, outputs - column
        scales = load(matrix.scales + at, left) * factor if matrix.scales else full(factor)
        bias = load(matrix.bias + at, left) if matrix.bias else full(0.0)
        for row in range(rows):
            place = sums + (row * PANEL + column % PANEL)
            store(place, fma(load(place, LANES), scales, bias), LANES)


@kernel
def multiply(
    task: int,
    thread: int,
    target: Floats,
    stride: int,
    outputs: int,
    groups: Groups,
    staged: Staged,
    matrix: Matrix,
    factor: float,
    activation: int,
    up: Matrix,
    gated: bool,
    cap: float,
    scratch: Floats,
) -> None:
    """One panel for one group of rows: `activation(matrix x)`, times `up x` if `gated`, under `cap` if there is one."""
    panels = (outputs + PANEL - 1) // PANEL
    group, panel = task // panels, task % panels
    first, rows = groups.starts[group], groups.starts[group + 1] - groups.starts[group]
    sums = scratch + thread * 2 * GROUP_ROWS * PANEL
    up_sums = sums + GROUP_ROWS * PANEL
    for row in range(rows):
        for column in range(panel * PANEL, (panel + 1) * PANEL, LANES):
            prefetch_for_writing(target + (groups.order[first + row] * stride + column))
    for part in range(1 + gated):
        _panel_product(
            up_sums if part else sums,
            staged,
            first,
            rows,
            up if part else matrix,
            groups.matrices[group],
            panel,
            outputs,
            factor,
        )
    for row in range(rows):
        results = target + groups.order[first + row] * stride
        for column in range(panel * PANEL, min(outputs, (panel + 1) * PANEL), LANES):
            at = row * PANEL + column % PANEL
            value = _activate(load(sums + at, LANES), activation)
            if gated:
                value *= load(up_sums + at, LANES)
            store(results + column, capped(value, cap) if cap else value, outputs - column)
