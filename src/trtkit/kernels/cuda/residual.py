"""The residual stream, kept in float32: embedding into it, and adding to it fused with the next norm."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.launch import await_inputs, launch, padded
from trtkit.kernels.cuda.numerics import load_sum


def embed(
    tokens: torch.Tensor,
    sampled_tokens: torch.Tensor,
    positions: torch.Tensor,
    table: torch.Tensor,
    position_table: torch.Tensor | None,
    scale: float,
) -> torch.Tensor:
    """[1, tokens, hidden]. A negative token `t` stands for `sampled_tokens[~t]`."""
    width = table.shape[1]
    out = table.new_empty((1, len(tokens), width), dtype=torch.float32)
    launch(
        _embed,
        (len(tokens),),
        tokens=tokens,
        sampled_tokens=sampled_tokens,
        positions=positions,
        table=table,
        position_table=position_table,
        out=out,
        SCALE=scale,
        WIDTH=width,
        BLOCK=padded(width),
    )
    return out


@triton.jit
def _embed(
    tokens: tl.tensor,  # [tokens]
    sampled_tokens: tl.tensor,  # [request slots]
    positions: tl.tensor,  # [tokens]
    table: tl.tensor,  # [vocabulary, WIDTH]
    position_table: tl.tensor,  # [positions, WIDTH], or None
    out: tl.tensor,  # [tokens, WIDTH]
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: tokens. A token that the last step sampled is read here, so the host need not wait to learn it."""
    await_inputs(SM)
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + row)
    if token < 0:
        token = tl.load(sampled_tokens - 1 - token)
    columns = tl.arange(0, BLOCK)
    values = tl.load(table + token.to(tl.int64) * WIDTH + columns, columns < WIDTH).to(tl.float32) * SCALE
    if position_table is not None:
        position = tl.load(positions + row)
        values += tl.load(position_table + position * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


def add_norm(
    residual: torch.Tensor,
    updates: Sequence[torch.Tensor],
    scale: float,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`residual + scale * sum(updates)` and its norm: a layer norm with `bias`, else RMS.

    The residual and each of up to three updates are [parts, tokens, width], and stand for the sum of their parts.
    """
    parts, tokens, width = residual.shape
    total = residual.new_empty((1, tokens, width), dtype=torch.float32) if updates else None
    normed = residual.new_empty((1, tokens, width), dtype=dtype)
    first, second, third = [*updates, None, None, None][:3]
    launch(
        _add_norm,
        (tokens,),
        residual=residual,
        first=first,
        second=second,
        third=third,
        weight=weight,
        bias=bias,
        total=total,
        normed=normed,
        tokens=tokens,
        PARTS=parts,
        FIRST_PARTS=0 if first is None else len(first),
        SECOND_PARTS=0 if second is None else len(second),
        THIRD_PARTS=0 if third is None else len(third),
        SCALE=scale,
        EPS=eps,
        WIDTH=width,
        BLOCK=padded(width),
        num_warps=min(padded(width, 256) // 256, 16),
    )
    return residual if total is None else total, normed


@triton.jit(do_not_specialize=["tokens"])
def _add_norm(
    residual: tl.tensor,  # [PARTS, tokens, WIDTH]
    first: tl.tensor,  # the updates: [their parts, tokens, WIDTH], or None
    second: tl.tensor,
    third: tl.tensor,
    weight: tl.tensor,  # [WIDTH]
    bias: tl.tensor,  # [WIDTH] for a layer norm, None for an RMS norm
    total: tl.tensor,  # [tokens, WIDTH]: the new residual; None without updates
    normed: tl.tensor,  # [tokens, WIDTH]
    tokens: tl.tensor,
    PARTS: tl.constexpr,
    FIRST_PARTS: tl.constexpr,
    SECOND_PARTS: tl.constexpr,
    THIRD_PARTS: tl.constexpr,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: tokens. A row stays in registers, so the sums of split-K and of experts cost no pass of their own."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gains = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs(SM)

    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = load_sum(residual + offsets, inside, tokens * WIDTH, PARTS)
    if FIRST_PARTS:
        values += SCALE * load_sum(first + offsets, inside, tokens * WIDTH, FIRST_PARTS)
    if SECOND_PARTS:
        values += SCALE * load_sum(second + offsets, inside, tokens * WIDTH, SECOND_PARTS)
    if THIRD_PARTS:
        values += SCALE * load_sum(third + offsets, inside, tokens * WIDTH, THIRD_PARTS)
    if total is not None:
        tl.store(total + offsets, values, inside)

    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS) * gains
    if bias is not None:
        values += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(normed + offsets, values, inside)
