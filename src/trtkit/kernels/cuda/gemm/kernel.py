"""GEMM on tensor cores: with one matrix, or grouped, with the experts that each token chose."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from trtkit.kernels.cuda.gemm.float8_inputs import on_float8_cores, quantize_inputs
from trtkit.kernels.cuda.gemm.input_rounding import rounded_inputs
from trtkit.kernels.cuda.gemm.matrix import Matrix, by_row, epilogue, matrix_rows, unshuffle
from trtkit.kernels.cuda.gemm.nibbles import PACK, dequantized_tile, matrix_panel
from trtkit.kernels.cuda.gemm.tiling import GemmTiling, choose_tiling
from trtkit.kernels.cuda.launch import await_inputs, card, ceil_div, launch, padded, prefetch_rows
from trtkit.kernels.cuda.numerics import after_wgmma, dequantize
from trtkit.kernels.cuda.routing import Routes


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
        x = rounded_inputs(x, matrix)

    if routes is None:
        tiling = choose_tiling(tokens, matrix, x.element_size())
        experts, parts, splits = 0, tiling.splits, tiling.splits
        token_tiles = ceil_div(tokens, tiling.tokens)
        dtype = torch.float32 if splits > 1 else dtype
    else:
        (parts, tokens), experts, splits = routes.experts.shape, len(routes.counts), 1
        # Tiles suit an expert that gets twice the mean number of tokens. Each expert's last may be nearly empty.
        tiling = choose_tiling(min(2 * parts * tokens // experts + 1, 256), matrix, x.element_size())
        token_tiles = min(parts * tokens // tiling.tokens + experts, parts * tokens)

    out = x.new_empty((parts, tokens, matrix.outputs), dtype=dtype)
    split_inputs = ceil_div(x.shape[1], splits * tiling.inputs) * tiling.inputs
    last_split_bytes = matrix.row_bytes(max(matrix.width * matrix.pack - (splits - 1) * split_inputs, 0))
    launch(
        _gemm,
        (token_tiles * ceil_div(matrix.rows, tiling.rows), splits),
        x=x,
        x_tiles=None if routes else _for_tma(x, tiling),
        values=values,
        scales=matrix.scales,
        bias=matrix.bias,
        routing_weights=routing_weights,
        counts=routes.counts if routes else None,
        members=routes.members if routes else None,
        out=out,
        input_scale=input_scale,
        tokens=tokens,
        x_rows=len(x),
        token_tiles=token_tiles,
        **matrix.group_arguments,
        ELEMENT=matrix.path.element,
        INPUTS=x.shape[1],
        WIDTH=matrix.width,
        OUTPUTS=matrix.outputs,
        ACTIVATION=matrix.activation,
        GATED=matrix.gated,
        EXPERTS=experts,
        EXPERT_BLOCK=padded(experts) if routes else 1,
        TOKENS=tiling.tokens,
        ROWS=tiling.rows,
        STEP=tiling.inputs,
        SPLIT_INPUTS=split_inputs,
        EVEN=split_inputs * splits == x.shape[1],
        PREFETCH=min(tiling.prefetch, last_split_bytes),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out


def _for_tma(x: torch.Tensor, tiling: GemmTiling) -> TensorDescriptor | None:
    """Threads that copied a large tile of inputs themselves would leave the tensor cores idle meanwhile."""
    is_aligned = x.data_ptr() % 16 == 0 and x.stride(0) * x.element_size() % 16 == 0
    if card().has_tma and is_aligned and tiling.tokens >= 64:
        return TensorDescriptor.from_tensor(x, [tiling.tokens, tiling.inputs])
    return None


@triton.jit(do_not_specialize=["tokens", "x_rows", "token_tiles"])
def _gemm(
    x: tl.tensor,  # [x_rows, INPUTS]
    x_tiles: tl.tensor,  # the same for the TMA to copy, or None
    values: tl.tensor,  # [rows, WIDTH], for each expert if there are any
    scales: tl.tensor,  # [rows], or None
    group_scales: tl.tensor,  # in panels, for 4-bit codes; else None
    zero_points: tl.tensor,  # likewise, or None
    bias: tl.tensor,  # [rows], or None
    routing_weights: tl.tensor,  # one for each token or each choice, or None
    counts: tl.tensor,  # this and `members` are those of `Routes`, or None
    members: tl.tensor,
    out: tl.tensor,  # [splits or choices, tokens, OUTPUTS]
    input_scale: tl.tensor,  # of `x`, if it holds FP8 codes; else None
    tokens: tl.tensor,
    x_rows: tl.tensor,
    token_tiles: tl.tensor,
    ELEMENT: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,  # inputs to an element of `group_scales`
    GROUPS: tl.constexpr,  # in a row
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,  # inputs in one turn of the loop
    SPLIT_INPUTS: tl.constexpr,  # inputs of one split
    EVEN: tl.constexpr,  # the splits cover the inputs exactly, so no load needs a mask for them
    PREFETCH: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: (tiles of `TOKENS` tokens x `ROWS` rows, splits of the inputs).

    It computes the transpose, `weights @ x.T`, because Hopper takes only the left operand from registers, which is
    where weights are dequantized. On FP8 tensor cores nothing is dequantized, and both operands stay in shared memory.
    """
    ITEM: tl.constexpr = values.dtype.element_ty.primitive_bitwidth // 8
    HALVES: tl.constexpr = 2 if GATED else 1
    RUN: tl.constexpr = 8  # a thread holds rows r and r + 8 of a tile, so gate meets up without any exchange
    ROW_TILES: tl.constexpr = (OUTPUTS * HALVES + ROWS - 1) // ROWS

    # Neighbouring programs find both operands in the L2 cache.
    token_tile, row_tile = tl.swizzle2d(
        tl.program_id(0) // ROW_TILES, tl.program_id(0) % ROW_TILES, token_tiles, ROW_TILES, 8
    )
    split = tl.program_id(1)
    first = row_tile * (ROWS // HALVES)
    rows = matrix_rows(first, OUTPUTS, GATED, ROWS, RUN)

    # The tile reads the rows `sources` of `x`, and writes the rows `targets` of `out`.
    if EXPERTS:
        # Token tiles are numbered expert by expert. The grid is sized for the worst case, so the last have no expert.
        await_inputs(SM)
        experts = tl.arange(0, EXPERT_BLOCK)
        expert_tokens = tl.load(counts + experts, experts < EXPERTS, other=0)
        expert_tiles = tl.cdiv(expert_tokens, TOKENS)
        is_earlier = tl.cumsum(expert_tiles) <= token_tile
        expert = tl.sum(is_earlier.to(tl.int32))
        if expert >= EXPERTS:
            return
        tile_in_expert = token_tile - tl.sum(tl.where(is_earlier, expert_tiles, 0))
        indices = tile_in_expert * TOKENS + tl.arange(0, TOKENS)
        live = indices < tl.load(counts + expert)
        targets = tl.load(members + expert * tokens + indices, live, other=0)
        sources = targets % x_rows
        rows += expert * (HALVES * OUTPUTS)
    else:
        expert = 0
        SPLIT_WIDTH: tl.constexpr = SPLIT_INPUTS if group_scales is None else SPLIT_INPUTS // PACK
        for half in tl.static_range(HALVES):
            start = values + (first + half * OUTPUTS).to(tl.int64) * WIDTH + split * SPLIT_WIDTH
            prefetch_rows(start, tl.minimum(ROWS // HALVES, OUTPUTS - first), WIDTH * ITEM, PREFETCH, SM)
        await_inputs(SM)
        targets = token_tile * TOKENS + tl.arange(0, TOKENS)
        live = targets < tokens
        sources = targets

    row_scales, row_bias = by_row(scales, rows, 1.0), by_row(bias, rows, 0.0)
    columns = split * SPLIT_INPUTS + tl.arange(0, STEP)[None, :]
    weights = values + rows.to(tl.int64)[:, None] * WIDTH + columns
    inputs = x + sources.to(tl.int64)[:, None] * INPUTS + columns
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for offset in range(0, SPLIT_INPUTS, STEP):
        if group_scales is None:
            tile = tl.load(weights + offset, (columns + offset < WIDTH) | EVEN, other=0.0)
        if x_tiles is None:
            x_tile = tl.load(inputs + offset, ((columns + offset < INPUTS) | EVEN) & live[:, None], other=0.0)
        else:
            x_tile = x_tiles.load([token_tile * TOKENS, split * SPLIT_INPUTS + offset])
        if group_scales is not None:
            panels = matrix_panel(first, tl.arange(0, ROWS // RUN), expert, OUTPUTS, GATED)
            tile = dequantized_tile(
                values, group_scales, zero_points, rows, panels, split * SPLIT_INPUTS + offset,
                ELEMENT, WIDTH, GROUP, GROUPS, STEP, EVEN, x.dtype.element_ty, SM, FOR_MMA=True,
            )  # fmt: skip
        elif ELEMENT != "float" and input_scale is None:
            tile = unshuffle(dequantize(after_wgmma(tile, SM), ELEMENT, x.dtype.element_ty, SM))
        sums = tl.dot(tile, x_tile.T, sums)

    if input_scale is not None:
        row_scales *= input_scale
    result = epilogue(sums, row_scales, tl.where(split == 0, row_bias, 0.0), ACTIVATION, GATED, RUN)
    if routing_weights is not None:
        result *= tl.load(routing_weights + targets, live)[None, :]
    outputs = first + tl.arange(0, ROWS // HALVES)[:, None]
    destinations = out + (split * tokens + targets).to(tl.int64)[None, :] * OUTPUTS + outputs
    tl.store(destinations, result, live[None, :] & (outputs < OUTPUTS))
