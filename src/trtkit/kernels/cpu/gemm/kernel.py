"""A grouped GEMM with a fused epilogue. With one row it is a GEMV, and with one matrix a plain GEMM.

A task is a bundle of panels times one group of packed rows. The microkernel takes a K tile of one panel at a time, and
leaves [rows, PANEL] float32 sums. The epilogue applies the channels' scales, the bias, the activation and the gating to
those, and scatters the rows back to their unsorted places.
"""

from __future__ import annotations

from trtkit.kernels.cpu.elementwise import CLAMPED_SWIGLU, activate, clamped_swiglu, softcapped
from trtkit.kernels.cpu.gemm.layout import (
    ADDRESS_WORDS,
    BUNDLE_PANELS,
    FEW_ROWS,
    FIRST_STREAM,
    GROUP_ROWS,
    K_TILE,
    ROW_STRIDE,
    STREAM_COUNT,
    STREAM_TURN,
    Addend,
    Bundles,
    Epilogue,
    GemmScratch,
    PackedInputs,
    PanelMatrix,
    RowGroups,
)
from trtkit.kernels.cpu.jit.language import (
    LANES,
    Floats,
    Ints,
    Longs,
    Vector,
    address,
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

PREFETCH_BYTES = 8192  # at least so many are on their way, over all of a bundle's panels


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
    bundles: Bundles,
    scratch: GemmScratch,
) -> None:
    panels, pairs = (outputs + PANEL - 1) // PANEL, (packed.width + 1) // 2
    apart = bundles.stride * groups.splits[0]
    group, bundle = task // (bundles.regions * apart), task % (bundles.regions * apart)
    region = bundle // apart
    first_panel = panels * region // bundles.regions + bundle % apart
    end_panel = panels * (region + 1) // bundles.regions
    first = groups.starts[group]
    rows, in_stack, order = groups.starts[group + 1] - first, groups.matrices[group], groups.order + first
    sums = scratch.sums + thread * BUNDLE_PANELS * GROUP_ROWS * PANEL
    streams = scratch.addresses + thread * ADDRESS_WORDS
    starts = streams + (FIRST_STREAM + BUNDLE_PANELS)
    following, ends_region = bundles.following + region * ADDRESS_WORDS, bundle % apart == apart - 1
    prefetch(following)

    # List the bundle's members: its panels, each followed by that of `up` if there is one.
    members = 0
    for panel in range(first_panel, end_panel, apart):
        for is_up in range(1 + epilogue.gated):
            own = up if is_up else matrix
            starts[members] = address(own.values) + (in_stack * panels + panel) * pairs * own.pair_bytes
            members += 1
            for column in range(panel * PANEL, (panel + 1) * PANEL, LANES):
                if own.rounders:
                    prefetch(own.rounders + (in_stack * panels * PANEL + column + PANEL))  # the next task's
                if own.scales:
                    prefetch(own.scales + (in_stack * outputs + column))
        _prefetch_rows(target + panel * PANEL, stride, addend, panel * PANEL, outputs, order, rows)

    # The main loop. A microkernel prefetches its own member's next K tile, or with a few rows all of them in turn.
    distance = _prefetch_distance(rows, max(1, members), matrix.pair_bytes)
    inputs = packed.rows + first * ((packed.width + K_TILE - 1) // K_TILE) * ROW_STRIDE
    for pair in range(0, pairs, K_TILE // 2):
        steps = min(K_TILE // 2, pairs - pair)
        looks_on = pair + steps == pairs and ends_region and following[0] != 0
        if looks_on:  # memory would idle until the next GEMM began
            _aim_streams(streams, following + 1, following[0], 0)
        else:
            _aim_streams(streams, starts, members, pair * matrix.pair_bytes + distance)
        for member in range(members):
            own = up if member & epilogue.gated else matrix
            panel = in_stack * panels + first_panel + (member >> epilogue.gated) * apart
            own_sums, rounders = sums + member * rows * PANEL, own.rounders + panel * PANEL
            earlier, tile = own_sums if pair else scratch.zeros, starts[member] + pair * own.pair_bytes
            if rows > FEW_ROWS or not (bundles.in_turn or looks_on):
                _aim_streams(streams, starts + member, 1, pair * own.pair_bytes + distance)
            invoke(own.microkernel, (own_sums, earlier, inputs, inputs + K_TILE, tile, rounders, streams, rows, steps))
        inputs = inputs + rows * ROW_STRIDE

    # The epilogue.
    for panel in range(first_panel, end_panel, apart):
        for column in range(panel * PANEL, min(outputs, (panel + 1) * PANEL), LANES):
            channel, left = in_stack * outputs + column, outputs - column
            scales, bias = _scales_and_bias(matrix, channel, left)
            up_scales, up_bias = _scales_and_bias(up, channel, left)
            for row in range(rows):
                at = row * PANEL + column % PANEL
                has_addend = addend.marks[order[row]] if addend.marks else 0
                value, up_value = fma(load(sums + at, LANES), scales, bias), full(1.0)
                if has_addend:
                    value += load(addend.values + (order[row] * outputs + column), left)
                if epilogue.gated:
                    up_value = fma(load(sums + (rows * PANEL + at), LANES), up_scales, up_bias)
                    if has_addend:
                        up_value += load(addend.up_values + (order[row] * outputs + column), left)
                store(target + (order[row] * stride + column), _activated(value, up_value, epilogue), left)
        sums = sums + (1 + epilogue.gated) * rows * PANEL


@kernel
def _prefetch_rows(
    target: Floats, stride: int, addend: Addend, column: int, outputs: int, order: Ints, rows: int
) -> None:
    """What the epilogue of one panel writes, and what it adds."""
    for row in range(rows):
        for at in range(0, PANEL, LANES):
            prefetch_for_writing(target + (order[row] * stride + at))
            if addend.marks and addend.marks[order[row]]:
                prefetch(addend.values + (order[row] * outputs + column + at))
                prefetch(addend.up_values + (order[row] * outputs + column + at))


@kernel
def _prefetch_distance(rows: int, members: int, pair_bytes: int) -> int:
    """At least a K tile. A few register tiles are done so soon that they must look further."""
    share = PREFETCH_BYTES // members
    return max(K_TILE // 2 * pair_bytes, share) + (share if FEW_ROWS < rows < GROUP_ROWS // 2 else 0)


@kernel
def _aim_streams(streams: Longs, starts: Longs, count: int, ahead: int) -> None:
    streams[STREAM_COUNT], streams[STREAM_TURN] = count, 0
    for stream in range(count):
        streams[FIRST_STREAM + stream] = starts[stream] + ahead


@kernel
def _activated(value: Vector, up_value: Vector, epilogue: Epilogue) -> Vector:
    if epilogue.activation == CLAMPED_SWIGLU:
        return clamped_swiglu(value, up_value, epilogue.swiglu_limit, epilogue.swiglu_alpha)
    value = activate(value, epilogue.activation) * up_value
    return softcapped(value, epilogue.softcap) if epilogue.softcap else value


@kernel
def _scales_and_bias(matrix: PanelMatrix, channel: int, count: int) -> tuple[Vector, Vector]:
    scales = load(matrix.scales + channel, count) * matrix.factor if matrix.scales else full(matrix.factor)
    return scales, load(matrix.bias + channel, count) if matrix.bias else full(0.0)
