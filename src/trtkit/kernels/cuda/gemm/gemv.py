"""The product for a single token, which is as fast as the weights can be read."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.gemm.float8_inputs import round_to_float8
from trtkit.kernels.cuda.gemm.matrix import GROUP, Matrix, epilogue, matrix_rows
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
    warp_inputs = 32 * 16 // matrix.values.element_size()
    warps = min(padded(ceil_div(matrix.inputs, warp_inputs)), 4)
    return GemvTiling(8, warps * warp_inputs, warps, 2048)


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
    """[parts, 1, outputs]: `residual + residual_scale * routing_weights * matrix(rms_norm(vector))`, each step optional.

    There is a part for each of `experts`, and `vector` has one row or one for each.
    """
    vector, tiling = round_to_float8(vector, matrix.input_scale), choose_tiling(matrix)
    parts = 1 if experts is None else experts.numel()
    out = vector.new_empty((parts, 1, matrix.outputs), dtype=dtype)
    item = matrix.values.element_size()
    launch(
        _gemv,
        (ceil_div(matrix.rows, tiling.rows), parts),
        vector, matrix.values, matrix.scales, matrix.bias, norm, routing_weights, residual, experts, out,
        EPS=norm_eps, RESIDUAL_SCALE=residual_scale, VECTOR_STRIDE=0 if len(vector) == 1 else matrix.inputs,
        INPUTS=matrix.inputs, OUTPUTS=matrix.outputs, ACTIVATION=matrix.activation, GATED=matrix.gated,
        ROWS=tiling.rows, STEP=tiling.inputs, PREFETCH=min(tiling.prefetch, matrix.width * item),
        WIDTH=matrix.width, num_warps=tiling.warps,
    )  # fmt: skip
    return out


@triton.jit
def _gemv(
    vector: tl.tensor, values: tl.tensor, scales: tl.tensor, bias: tl.tensor, norm: tl.tensor, routing_weights: tl.tensor,
    residual: tl.tensor, experts: tl.tensor, out: tl.tensor,
    EPS: tl.constexpr, RESIDUAL_SCALE: tl.constexpr, VECTOR_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, PREFETCH: tl.constexpr, WIDTH: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    ITEM: tl.constexpr = values.dtype.element_ty.primitive_bitwidth // 8
    LANE: tl.constexpr = 16 // ITEM  # what a thread loads at once, and so can sum by itself
    HALVES: tl.constexpr = 2 if GATED else 1
    part = tl.program_id(1)
    first = tl.program_id(0) * (ROWS // HALVES)
    rows = matrix_rows(first, OUTPUTS, GATED, ROWS, 1)
    if experts is None:
        for half in tl.static_range(HALVES):
            start = values + (first + half * OUTPUTS).to(tl.int64) * WIDTH
            prefetch_rows(start, tl.minimum(ROWS // HALVES, OUTPUTS - first), WIDTH * ITEM, PREFETCH, SM)
    await_inputs(SM)
    if experts is not None:
        rows += tl.load(experts + part) * (HALVES * OUTPUTS)

    threads = tl.arange(0, STEP // LANE)[:, None, None]
    lanes = threads * LANE + tl.arange(0, LANE)[None, None, :]
    SPACING: tl.constexpr = 2 if scales is None else 8  # between the pairs of inputs that a thread's weights meet
    leads = threads * LANE if scales is None else threads // 4 * GROUP + threads % 4 * 2
    weights = values + rows.to(tl.int64)[None, :, None] * WIDTH
    sums = tl.zeros((STEP // LANE, ROWS), tl.float32)
    squares = tl.zeros((STEP // LANE, 1), tl.float32)
    for offset in range(0, INPUTS, STEP):
        inside = (offset + lanes < WIDTH) | (WIDTH % STEP == 0)
        tile = tl.load(weights + offset + lanes, inside, other=0, eviction_policy="evict_first")
        x = _load_pairs(vector + part * VECTOR_STRIDE, offset + leads, INPUTS, STEP, LANE // 2, SPACING)
        if norm is not None:
            squares += tl.sum(x * x, 2)
            x *= _load_pairs(norm, offset + leads, INPUTS, STEP, LANE // 2, SPACING)
        sums += tl.sum(dequantize(tile, tl.float32, SM) * x, 2)

    totals = tl.sum(sums, 0)[:, None]
    if norm is not None:
        # The norm's factor is the same for every input, so it can come last.
        totals *= tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    result = epilogue(totals, rows, scales, bias, True, ACTIVATION, GATED, 1)
    outputs = first + tl.arange(0, ROWS // HALVES)[:, None]
    if routing_weights is not None:
        result *= tl.load(routing_weights + part)
    if residual is not None:
        result = tl.load(residual + outputs, outputs < OUTPUTS) + RESIDUAL_SCALE * result
    tl.store(out + part * OUTPUTS + outputs, result, outputs < OUTPUTS)


@triton.jit
def _load_pairs(
    vector: tl.tensor, leads: tl.tensor,
    INPUTS: tl.constexpr, STEP: tl.constexpr, PAIRS: tl.constexpr, SPACING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[threads, 1, 2 * PAIRS]. In one load, Triton would spread a thread's pairs over others and then exchange them."""
    if PAIRS == 1:
        columns = leads + tl.arange(0, 2)[None, None, :]
        pairs = tl.load(vector + columns, (columns < INPUTS) | (INPUTS % STEP == 0), other=0.0).to(tl.float32)
    else:
        first = _load_pairs(vector, leads, INPUTS, STEP, PAIRS // 2, SPACING)
        second = _load_pairs(vector, leads + PAIRS // 2 * SPACING, INPUTS, STEP, PAIRS // 2, SPACING)
        pairs = tl.join(first, second).permute(0, 1, 3, 2).reshape(leads.shape[0], 1, 2 * PAIRS)
    return pairs
