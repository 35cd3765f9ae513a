"""A grouped GEMM with a fused epilogue. With one row it is a GEMV, and with one matrix a plain GEMM.

A task is one panel of weights times one group of packed rows. The microkernel takes a K tile at a time, and leaves
[rows, PANEL] float32 sums. The epilogue applies the channels' scales, the bias, the activation and the gating to those,
and scatters the rows back to their unsorted places.
"""

from __future__ import annotations

from trtkit.kernels.cpu.elementwise import CLAMPED_SWIGLU, activate, clamped_swiglu, softcapped
from trtkit.kernels.cpu.gemm.layout import (
    GROUP_ROWS,
    K_TILE,
    ROW_STRIDE,
    Addend,
    Epilogue,
    PackedInputs,
    PanelMatrix,
    RowGroups,
)
from trtkit.kernels.cpu.jit.language import (
    LANES,
    Floats,
    Vector,
    fma,
    full,
    invoke,
    kernel,
    load,
    prefetch,
    prefetch_for_writing,
    store,
)
from trtkit.kernels.panels import PANEL

PREFETCH_BYTES = 8192
FEW_ROWS = 7


@kernel
def gemm(
    task: int,
    thread: int,
    target: Floats,
    stride: int,
    outputs: int,
    groups: RowGroups,
    packed: PackedInputs,
    matrix: PanelMatrix,
    up: PanelMatrix,
    addend: Addend,
    epilogue: Epilogue,
    scratch: Floats,
    zeros: Floats,
) -> None:
    panels = (outputs + PANEL - 1) // PANEL
    group, panel = task // panels, task % panels
    first = groups.starts[group]
    rows = groups.starts[group + 1] - first
    sums = scratch + thread * 2 * GROUP_ROWS * PANEL
    up_sums = sums + GROUP_ROWS * PANEL
    in_stack, order = groups.matrices[group], groups.order + first

    # Prefetch what the epilogue reads and writes.
    for column in range(panel * PANEL, (panel + 1) * PANEL, LANES):
        if matrix.scales:
            prefetch(matrix.scales + (in_stack * outputs + column))
            prefetch(up.scales + (in_stack * outputs + column))
        for row in range(rows):
            prefetch_for_writing(target + (order[row] * stride + column))
            if addend.marks and addend.marks[order[row]]:
                prefetch(addend.values + (order[row] * outputs + column))
                prefetch(addend.up_values + (order[row] * outputs + column))

    # The main loop. It is written once for both matrices, so that it is inlined once.
    for is_up in range(1 + epilogue.gated):
        own_sums, own_matrix = up_sums if is_up else sums, up if is_up else matrix
        _multiply_panel(own_sums, zeros, packed, first, rows, own_matrix, in_stack * panels + panel)

    # The epilogue.
    for column in range(panel * PANEL, min(outputs, (panel + 1) * PANEL), LANES):
        channel, left = in_stack * outputs + column, outputs - column
        scales, bias = _scales_and_bias(matrix, channel, left)
        up_scales, up_bias = _scales_and_bias(up, channel, left)
        for row in range(rows):
            at = row * PANEL + column % PANEL
            has_addend = addend.marks[order[row]] if addend.marks else 0
            value = fma(load(sums + at, LANES), scales, bias)
            if has_addend:
                value += load(addend.values + (order[row] * outputs + column), left)
            up_value = full(1.0)
            if epilogue.gated:
                up_value = fma(load(up_sums + at, LANES), up_scales, up_bias)
                if has_addend:
                    up_value += load(addend.up_values + (order[row] * outputs + column), left)
            store(target + (order[row] * stride + column), _activated(value, up_value, epilogue), left)


@kernel
def _activated(value: Vector, up_value: Vector, epilogue: Epilogue) -> Vector:
    if epilogue.activation == CLAMPED_SWIGLU:
        return clamped_swiglu(value, up_value, epilogue.swiglu_limit, epilogue.swiglu_alpha)
    value = activate(value, epilogue.activation) * up_value
    return softcapped(value, epilogue.softcap) if epilogue.softcap else value


@kernel
def _multiply_panel(
    sums: Floats, zeros: Floats, packed: PackedInputs, first: int, rows: int, matrix: PanelMatrix, panel: int
) -> None:
    """Leaves [rows, PANEL] sums. `panel` is counted through the whole stack."""
    pairs, pair_bytes = (packed.width + 1) // 2, matrix.pair_bytes
    weights, rounders = matrix.values + panel * pairs * pair_bytes, matrix.rounders + panel * PANEL
    k_tiles = (packed.width + K_TILE - 1) // K_TILE
    inputs = packed.rows + first * k_tiles * ROW_STRIDE

    # The prefetch distance. Many rows pass over a K tile several times, so all of the next must arrive meanwhile.
    # A few register tiles are done so soon that they must look further still.
    distance = max(PREFETCH_BYTES, K_TILE // 2 * pair_bytes if rows > FEW_ROWS else 0)
    if FEW_ROWS < rows < GROUP_ROWS // 2:
        distance += PREFETCH_BYTES
    if matrix.rounders:  # the next panel's
        prefetch(rounders + PANEL)
        prefetch(rounders + (PANEL + LANES))

    for pair in range(0, pairs, K_TILE // 2):
        tile, steps = weights + pair * pair_bytes, min(K_TILE // 2, pairs - pair)
        earlier, trailers = sums if pair else zeros, inputs + K_TILE
        invoke(matrix.microkernel, (sums, earlier, inputs, trailers, tile, rounders, tile + distance, rows, steps))
        inputs = inputs + rows * ROW_STRIDE


@kernel
def _scales_and_bias(matrix: PanelMatrix, channel: int, count: int) -> tuple[Vector, Vector]:
    scales = load(matrix.scales + channel, count) * matrix.factor if matrix.scales else full(matrix.factor)
    return scales, load(matrix.bias + channel, count) if matrix.bias else full(0.0)
