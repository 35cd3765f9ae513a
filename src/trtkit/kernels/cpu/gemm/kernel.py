"""Matrix products: rows are grouped by matrix, staged for the tile, and multiplied a panel at a time."""

from __future__ import annotations

import math

from trtkit.kernels.cpu.elementwise import capped
from trtkit.kernels.cpu.gemm.quantize import note_excess, stage
from trtkit.kernels.cpu.jit.vectors import (
    Vector,
    exp,
    fma,
    full,
    invoke,
    kernel,
    load,
    magnitude,
    maximum,
    prefetch,
    prefetch_for_writing,
    store,
    where_less,
)
from trtkit.kernels.cpu.records import (
    GELU,
    GELU_TANH,
    GROUP_ROWS,
    LANES,
    RELU,
    ROW_STRIDE,
    SILU,
    STRETCH,
    Coding,
    Floats,
    Groups,
    Ints,
    Longs,
    Matrix,
    Staged,
)
from trtkit.kernels.panels import PANEL

PREFETCH_BYTES = 8192
FEW_ROWS = 7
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
def stage_row(
    place: int,
    thread: int,
    staged: Staged,
    coding: Coding,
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
        target, count = staged.rows + slot * ROW_STRIDE, min(STRETCH, staged.width - start)
        stage(target, source + start, count, coding)
        note_excess(target, count)
        slot += rows


@kernel
def _activate(x: Vector, activation: int) -> Vector:
    if activation == SILU or activation == GELU_TANH:  # noqa: SIM109 (numba's `in` is slow to compile)
        slope = x if activation == SILU else x * fma(x * x, 0.044715 * TANH_SLOPE, TANH_SLOPE)
        return x / (1.0 + exp(0.0 - slope))
    if activation == GELU:
        # Abramowitz and Stegun's 7.1.26, which gives erfc to 1.5e-7.
        t = 1.0 / fma(magnitude(x), 0.3275911 / math.sqrt(2.0), 1.0)
        series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
        tail = 0.5 * t * series * exp(-0.5 * x * x)
        return x * where_less(x, 0.0, tail, 1.0 - tail)
    return maximum(0.0, x) if activation == RELU else x


@kernel
def _panel_product(
    sums: Floats, zeros: Floats, staged: Staged, first: int, rows: int, matrix: Matrix, panel: int
) -> None:
    """Leaves [rows, PANEL] sums. `panel` is counted through the whole stack."""
    pairs, pair_bytes = (staged.width + 1) // 2, 2 * PANEL * matrix.item_size
    weights, rounders = matrix.values + panel * pairs * pair_bytes, matrix.rounders + panel * PANEL
    inputs = staged.rows + first * ((staged.width + STRETCH - 1) // STRETCH) * ROW_STRIDE
    # Many rows cross a stretch several times, so all of the next must arrive meanwhile.
    # A few tiles pass so soon that they must look further still.
    lead = max(PREFETCH_BYTES, STRETCH // 2 * pair_bytes if rows > FEW_ROWS else 0)
    if FEW_ROWS < rows < GROUP_ROWS // 2:
        lead += PREFETCH_BYTES
    if matrix.rounders:
        prefetch(rounders + PANEL)
        prefetch(rounders + (PANEL + LANES))
    for pair in range(0, pairs, STRETCH // 2):
        stretch, steps = weights + pair * pair_bytes, min(STRETCH // 2, pairs - pair)
        earlier = sums if pair else zeros
        invoke(matrix.tile, (sums, earlier, inputs, inputs + STRETCH, stretch, rounders, stretch + lead, rows, steps))
        inputs = inputs + rows * ROW_STRIDE


@kernel
def _scales_and_bias(matrix: Matrix, at: int, count: int) -> tuple[Vector, Vector]:
    scales = load(matrix.scales + at, count) * matrix.factor if matrix.scales else full(matrix.factor)
    return scales, load(matrix.bias + at, count) if matrix.bias else full(0.0)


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
    activation: int,
    up: Matrix,
    gated: bool,
    cap: float,
    scratch: Floats,
    zeros: Floats,
) -> None:
    """One panel for one group of rows: `activation(matrix x)`, times `up x` if `gated`, under `cap` if there is one."""
    panels = (outputs + PANEL - 1) // PANEL
    group, panel = task // panels, task % panels
    first, rows = groups.starts[group], groups.starts[group + 1] - groups.starts[group]
    sums = scratch + thread * 2 * GROUP_ROWS * PANEL
    up_sums = sums + GROUP_ROWS * PANEL
    index, order = groups.matrices[group], groups.order + first
    for column in range(panel * PANEL, (panel + 1) * PANEL, LANES):
        if matrix.scales:
            prefetch(matrix.scales + (index * outputs + column))
            prefetch(up.scales + (index * outputs + column))
        for row in range(rows):
            prefetch_for_writing(target + (order[row] * stride + column))
    for part in range(1 + gated):
        _panel_product(
            up_sums if part else sums, zeros, staged, first, rows, up if part else matrix, index * panels + panel
        )
    for column in range(panel * PANEL, min(outputs, (panel + 1) * PANEL), LANES):
        scales, bias = _scales_and_bias(matrix, index * outputs + column, outputs - column)
        up_scales, up_bias = _scales_and_bias(up, index * outputs + column, outputs - column)
        for row in range(rows):
            at = row * PANEL + column % PANEL
            value = _activate(fma(load(sums + at, LANES), scales, bias), activation)
            if gated:
                value *= fma(load(up_sums + at, LANES), up_scales, up_bias)
            store(target + (order[row] * stride + column), capped(value, cap) if cap else value, outputs - column)
