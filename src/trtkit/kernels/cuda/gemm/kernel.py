"""The product for many tokens on tensor cores, with one matrix or with the expert that each token chose.

It is computed transposed, because Hopper takes only the left operand from registers, where weights are widened.
With FP8 inputs on FP8 tensor cores nothing is widened, and both operands go from shared memory as they are.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.gemm.float8_inputs import on_float8_cores, quantize_inputs, round_to_float8
from trtkit.kernels.cuda.gemm.matrix import Matrix, epilogue, matrix_rows, unshuffle
from trtkit.kernels.cuda.launch import await_inputs, card, ceil_div, launch, padded, prefetch_rows
from trtkit.kernels.cuda.numerics import dequantize
from trtkit.kernels.cuda.routing import Routes


@dataclass(frozen=True)
class GemmTiling:
    tokens: int
    rows: int
    inputs: int
    warps: int
    stages: int
    splits: int = 1  # programs that share the inputs, each leaving a part of the sum
    prefetch: int = 0  # bytes of each row to ask for while the kernel before still runs


def choose_tiling(tokens: int, matrix: Matrix, item: int) -> GemmTiling:
    """Few tokens wait on memory and want many small programs; many want large tiles, which widen each weight less."""
    block = min(padded(tokens, 16), 512 // item, 256 if card().is_roomy else 128)
    few = block <= 64
    rows, inputs = (64, 256 // item) if few else (128, max(128 // item, 64))
    stage_bytes = inputs * (rows * matrix.values.element_size() + block * item)
    stages = max(2, min(4, card().shared_bytes // stage_bytes))
    spare = card().processors * (2 if few else 1) // (ceil_div(matrix.rows, rows) * ceil_div(tokens, block))
    # An activation needs the whole sum. Long prompts are not split either, so that all lengths share a kernel.
    splits = 1 if matrix.activation or tokens > 1024 else max(1, min(8, spare, matrix.inputs // 512))
    return GemmTiling(block, rows, inputs, 4 if few else 8, stages, splits, 512 if few else 0)


def gemm(
    x: torch.Tensor,
    matrix: Matrix,
    dtype: torch.dtype,
    routing_weights: torch.Tensor | None = None,
    routes: Routes | None = None,
) -> torch.Tensor:
    """[parts, tokens, outputs], whose sum over parts is `routing_weights * matrix(x)`.

    With `routes` there is a part for each of a token's choices, and `x` has a row for each token or each choice.
    """
    values, input_scale, tokens = matrix.values, None, len(x)
    if on_float8_cores(matrix):
        x, values, input_scale = quantize_inputs(x, matrix), values.view(torch.float8_e4m3fn), matrix.input_scale
    else:
        x = round_to_float8(x, matrix.input_scale)
    if routes is None:
        tiling = choose_tiling(tokens, matrix, x.element_size())
        parts = splits = tiling.splits
        token_tiles = ceil_div(tokens, tiling.tokens)
        dtype = torch.float32 if splits > 1 else dtype
    else:
        (parts, tokens), experts, splits = routes.experts.shape, len(routes.counts), 1
        tiling = choose_tiling(min(2 * parts * tokens // experts + 1, 128), matrix, x.element_size())
        # Each expert's last tile may be nearly empty.
        token_tiles = min(parts * tokens // tiling.tokens + experts, parts * tokens)
    out = x.new_empty((parts, tokens, matrix.outputs), dtype=dtype)
    split_inputs = ceil_div(x.shape[1], splits * tiling.inputs) * tiling.inputs
    launch(
        _gemm,
        (token_tiles * ceil_div(matrix.rows, tiling.rows), splits),
        x, values, matrix.scales, matrix.bias, routing_weights, routes and routes.counts, routes and routes.members, out,
        input_scale, tokens, len(x), token_tiles,
        EXPERTS=len(routes.counts) if routes else 0, EXPERT_BLOCK=padded(len(routes.counts)) if routes else 1,
        INPUTS=x.shape[1], OUTPUTS=matrix.outputs, ACTIVATION=matrix.activation, GATED=matrix.gated,
        TOKENS=tiling.tokens, ROWS=tiling.rows, STEP=tiling.inputs, SPLIT_INPUTS=split_inputs, EVEN=split_inputs * splits == x.shape[1],
        PREFETCH=min(tiling.prefetch, max(matrix.width - (splits - 1) * split_inputs, 0) * matrix.values.element_size()),
        WIDTH=matrix.width, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "x_rows", "token_tiles"])
def _gemm(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, bias: tl.tensor, routing_weights: tl.tensor,
    counts: tl.tensor, members: tl.tensor, out: tl.tensor,
    input_scale: tl.tensor, tokens: tl.tensor, x_rows: tl.tensor, token_tiles: tl.tensor,
    EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, SPLIT_INPUTS: tl.constexpr, EVEN: tl.constexpr,
    PREFETCH: tl.constexpr, WIDTH: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    ITEM: tl.constexpr = values.dtype.element_ty.primitive_bitwidth // 8
    HALVES: tl.constexpr = 2 if GATED else 1
    RUN: tl.constexpr = 8  # a thread holds rows r and r + 8 of a tile, so gate meets up without any exchange
    ROW_TILES: tl.constexpr = (OUTPUTS * HALVES + ROWS - 1) // ROWS
    # Neighbouring programs share both operands in the L2 cache.
    token_tile, row_tile = tl.swizzle2d(
        tl.program_id(0) // ROW_TILES, tl.program_id(0) % ROW_TILES, token_tiles, ROW_TILES, 8
    )
    split = tl.program_id(1)
    first = row_tile * (ROWS // HALVES)
    rows = matrix_rows(first, OUTPUTS, GATED, ROWS, RUN)

    if EXPERTS:
        await_inputs(SM)
        experts = tl.arange(0, EXPERT_BLOCK)
        sizes = tl.load(counts + experts, experts < EXPERTS, other=0)
        tiles = tl.cdiv(sizes, TOKENS)
        passed = tl.cumsum(tiles) <= token_tile
        expert = tl.sum(passed.to(tl.int32))
        if expert >= EXPERTS:
            return
        places = (token_tile - tl.sum(tl.where(passed, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
        live = places < tl.load(counts + expert)
        targets = tl.load(members + expert * tokens + places, live, other=0)
        sources = targets % x_rows
        rows += expert * (HALVES * OUTPUTS)
    else:
        for half in tl.static_range(HALVES):
            start = values + (first + half * OUTPUTS).to(tl.int64) * WIDTH + split * SPLIT_INPUTS
            prefetch_rows(start, tl.minimum(ROWS // HALVES, OUTPUTS - first), WIDTH * ITEM, PREFETCH, SM)
        await_inputs(SM)
        targets = token_tile * TOKENS + tl.arange(0, TOKENS)
        live = targets < tokens
        sources = targets

    columns = split * SPLIT_INPUTS + tl.arange(0, STEP)[None, :]
    weights = values + rows.to(tl.int64)[:, None] * WIDTH + columns
    inputs = x + sources.to(tl.int64)[:, None] * INPUTS + columns
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for offset in range(0, SPLIT_INPUTS, STEP):
        tile = tl.load(weights + offset, (columns + offset < WIDTH) | EVEN, other=0.0)
        x_tile = tl.load(inputs + offset, ((columns + offset < INPUTS) | EVEN) & live[:, None], other=0.0)
        if scales is not None and input_scale is None:
            tile = unshuffle(dequantize(tile, x.dtype.element_ty, SM))
            sums = _await_wgmma(tl.dot(tile, x_tile.T, sums), SM)
        else:
            sums = tl.dot(tile, x_tile.T, sums)

    if input_scale is not None:
        sums *= input_scale
    result = epilogue(sums, rows, scales, bias, split == 0, ACTIVATION, GATED, RUN)
    if routing_weights is not None:
        result *= tl.load(routing_weights + targets, live)[None, :]
    outputs = first + tl.arange(0, ROWS // HALVES)[:, None]
    destinations = out + (split * tokens + targets).to(tl.int64)[None, :] * OUTPUTS + outputs
    tl.store(destinations, result, live[None, :] & (outputs < OUTPUTS))


@triton.jit
def _await_wgmma(sums: tl.tensor, SM: tl.constexpr) -> tl.tensor:
    """Reads the accumulator, which makes Triton wait for the `wgmma` that writes it.

    Before 3.9, Triton leaves it in flight, and loads the next weights into the registers that it is still reading.
    """
    if SM == 90:
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], tl.float32, is_pure=True, pack=1)
    return sums
