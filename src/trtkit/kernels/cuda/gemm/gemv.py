"""GEMV: one token times a matrix, which is as fast as the weights can be read."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.gemm.input_rounding import rounded_inputs
from trtkit.kernels.cuda.gemm.matrix import SHUFFLE_GROUP, Matrix, by_row, epilogue, matrix_rows
from trtkit.kernels.cuda.gemm.nibble_gemv import nibble_sums, prefetch_panels
from trtkit.kernels.cuda.gemm.nibbles import PANEL_ROWS
from trtkit.kernels.cuda.launch import await_inputs, ceil_div, launch, padded, prefetch_rows
from trtkit.kernels.cuda.numerics import dequantize


@dataclass(frozen=True)
class GemvTiling:
    rows: int
    inputs: int
    warps: int
    prefetch: int  # bytes of each row to ask for while the kernel before still runs


def choose_tiling(matrix: Matrix) -> GemvTiling:
    """Each thread loads 16 bytes of every row at once."""
    warp_inputs = 32 * 16 * matrix.pack // matrix.values.element_size()
    warps = min(padded(ceil_div(matrix.inputs, warp_inputs)), 4 if matrix.format.quantized else 8)
    # Codes take more arithmetic for each byte, so more rows share the work on the inputs, if they still fill the card.
    if matrix.pack > 1:
        rows, prefetch = 16 if matrix.gated or matrix.rows > 4096 else 8, 4096  # in whole panels
    elif warps == 8:  # wide rows of floats, where attention's small matrices were fastest two rows at a time
        rows, prefetch = 4 if matrix.gated or matrix.rows > 8192 else 2, 2048
    else:
        rows, prefetch = 8, 2048
    return GemvTiling(rows, warps * warp_inputs, warps, prefetch)


def gemv(
    vector: torch.Tensor,
    matrix: Matrix,
    dtype: torch.dtype,
    *,
    norm: torch.Tensor | None = None,
    norm_eps: float = 0.0,
    routing_weights: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    residual_scale: float = 1.0,
    experts: torch.Tensor | None = None,
) -> torch.Tensor:
    """[parts, 1, outputs]: `residual + residual_scale * routing_weights * matrix(rms_norm(vector))`.

    Every keyword's step is optional. There is a part for each of `experts`, and `vector` has one row or one for each.
    """
    vector, tiling = rounded_inputs(vector, matrix), choose_tiling(matrix)
    parts = 1 if experts is None else experts.numel()
    out = vector.new_empty((parts, 1, matrix.outputs), dtype=dtype)
    launch(
        _gemv,
        (ceil_div(matrix.rows, tiling.rows), parts),
        vector=vector,
        values=matrix.values,
        scales=matrix.scales,
        bias=matrix.bias,
        norm=norm,
        routing_weights=routing_weights,
        residual=residual,
        experts=experts,
        out=out,
        **matrix.group_arguments,
        ELEMENT=matrix.path.element,
        INPUTS=matrix.inputs,
        WIDTH=matrix.width,
        OUTPUTS=matrix.outputs,
        ACTIVATION=matrix.activation,
        GATED=matrix.gated,
        EPS=norm_eps,
        RESIDUAL_SCALE=residual_scale,
        VECTOR_STRIDE=0 if len(vector) == 1 else matrix.inputs,
        ROWS=tiling.rows,
        STEP=tiling.inputs,
        PREFETCH=min(tiling.prefetch, matrix.width * matrix.values.element_size()),
        num_warps=tiling.warps,
    )
    return out


@triton.jit
def _gemv(
    vector: tl.tensor,  # [1 or parts, INPUTS]
    values: tl.tensor,  # [rows, WIDTH], for each expert if there are any
    scales: tl.tensor,  # [rows], or None
    group_scales: tl.tensor,  # in panels, for 4-bit codes; else None
    zero_points: tl.tensor,  # likewise, or None
    bias: tl.tensor,  # [rows], or None
    norm: tl.tensor,  # [INPUTS]: the RMS norm's gains, or None
    routing_weights: tl.tensor,  # [parts], or None
    residual: tl.tensor,  # [OUTPUTS], or None
    experts: tl.tensor,  # [parts]: the expert of each, or None
    out: tl.tensor,  # [parts, OUTPUTS]
    ELEMENT: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,  # inputs to an element of `group_scales`
    GROUPS: tl.constexpr,  # in a row
    EPS: tl.constexpr,
    RESIDUAL_SCALE: tl.constexpr,
    VECTOR_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,  # inputs in one turn of the loop
    PREFETCH: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: (tiles of `ROWS` rows, parts). No tensor cores.

    Each thread loads 16 bytes of every row, dequantizes them in registers and keeps its own sum for each row. Threads
    exchange nothing until the loop has ended.
    """
    ITEM: tl.constexpr = values.dtype.element_ty.primitive_bitwidth // 8
    RUN: tl.constexpr = 1 if group_scales is None else PANEL_ROWS
    HALVES: tl.constexpr = 2 if GATED else 1
    part = tl.program_id(1)
    first = tl.program_id(0) * (ROWS // HALVES)
    rows = matrix_rows(first, OUTPUTS, GATED, ROWS, RUN)

    # An expert's weights cannot be prefetched, because the router may not have chosen it yet.
    expert = 0
    if experts is None:
        for half in tl.static_range(HALVES):
            start = values + (first + half * OUTPUTS).to(tl.int64) * WIDTH
            prefetch_rows(start, tl.minimum(ROWS // HALVES, OUTPUTS - first), WIDTH * ITEM, PREFETCH, SM)
    else:
        await_inputs(SM)
        expert = tl.load(experts + part)
        rows += expert * (HALVES * OUTPUTS)
    row_scales, row_bias = by_row(scales, rows, 1.0), by_row(bias, rows, 0.0)
    if group_scales is not None:
        prefetch_panels(group_scales, first, expert, ROWS, OUTPUTS, GATED, GROUPS, SM)
    if experts is None:
        await_inputs(SM)
    outputs = first + tl.arange(0, ROWS // HALVES)[:, None]
    if residual is not None:
        before = tl.load(residual + outputs, outputs < OUTPUTS)

    vector += part * VECTOR_STRIDE
    if group_scales is None:
        totals, squares = _row_sums(vector, norm, values, rows, ELEMENT, INPUTS, WIDTH, STEP, SM)
    else:
        totals, squares = nibble_sums(
            vector, norm, values, group_scales, zero_points, rows, first, expert,
            ELEMENT, INPUTS, WIDTH, OUTPUTS, GATED, GROUP, GROUPS, STEP,
        )  # fmt: skip

    totals = totals[:, None]
    if norm is not None:
        # The norm's factor is the same for every input, so it can come last.
        totals *= tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    result = epilogue(totals, row_scales, row_bias, ACTIVATION, GATED, RUN)
    if routing_weights is not None:
        result *= tl.load(routing_weights + part)
    if residual is not None:
        result = before + RESIDUAL_SCALE * result
    tl.store(out + part * OUTPUTS + outputs, result, outputs < OUTPUTS)


@triton.jit
def _row_sums(
    vector: tl.tensor,
    norm: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    ELEMENT: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """As `nibble_sums`, for floats and 8-bit codes. A tile is [threads, rows, LANE]."""
    LANE: tl.constexpr = 128 // values.dtype.element_ty.primitive_bitwidth  # the weights that a thread loads at once
    # A thread's weights meet pairs of inputs, `SPACING` apart from `first_inputs` on. Floats are stored in the inputs'
    # order. Codes are shuffled, so that four threads take a group's pairs in turn.
    threads = tl.arange(0, STEP // LANE)[:, None, None]
    lanes = threads * LANE + tl.arange(0, LANE)[None, None, :]
    SPACING: tl.constexpr = 2 if ELEMENT == "float" else 8
    first_inputs = threads * LANE if ELEMENT == "float" else threads // 4 * SHUFFLE_GROUP + threads % 4 * 2

    weights = values + rows.to(tl.int64)[None, :, None] * WIDTH
    sums = tl.zeros((STEP // LANE, rows.shape[0]), tl.float32)
    squares = tl.zeros((STEP // LANE, 1), tl.float32)
    for offset in range(0, INPUTS, STEP):
        inside = (offset + lanes < WIDTH) | (WIDTH % STEP == 0)
        tile = tl.load(weights + offset + lanes, inside, other=0, eviction_policy="evict_first")
        x = _load_pairs(vector, offset + first_inputs, INPUTS, STEP, LANE // 2, SPACING)
        if norm is not None:
            squares += tl.sum(x * x, 2)
            x *= _load_pairs(norm, offset + first_inputs, INPUTS, STEP, LANE // 2, SPACING)
        sums += tl.sum(dequantize(tile, ELEMENT, tl.float32, SM) * x, 2)
    return tl.sum(sums, 0), squares


@triton.jit
def _load_pairs(
    vector: tl.tensor,
    starts: tl.tensor,  # [threads, 1, 1]: where each thread's first pair is
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    PAIRS: tl.constexpr,
    SPACING: tl.constexpr,
) -> tl.tensor:
    """[threads, 1, 2 * PAIRS], from a load for each pair.

    Given one load for all, Triton would deal a thread's pairs out to other threads, and then have to exchange them.
    """
    if PAIRS == 1:
        columns = starts + tl.arange(0, 2)[None, None, :]
        pairs = tl.load(vector + columns, (columns < INPUTS) | (INPUTS % STEP == 0), other=0.0).to(tl.float32)
    else:
        first = _load_pairs(vector, starts, INPUTS, STEP, PAIRS // 2, SPACING)
        second = _load_pairs(vector, starts + PAIRS // 2 * SPACING, INPUTS, STEP, PAIRS // 2, SPACING)
        pairs = tl.join(first, second).permute(0, 1, 3, 2).reshape(starts.shape[0], 1, 2 * PAIRS)
    return pairs
