"""The residual stream, kept in float32: embedding into it, and adding to it fused with the next norm."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.launch import await_inputs, launch, padded
from trtkit.kernels.cuda.numerics import load_sum


def embed(
    tokens: torch.Tensor,
    drawn: torch.Tensor,
    positions: torch.Tensor,
    table: torch.Tensor,
    position_table: torch.Tensor | None,
    scale: float,
) -> torch.Tensor:
    """[1, tokens, hidden]. A negative token `t` stands for `drawn[~t]`."""
    width = table.shape[1]
    out = table.new_empty((1, len(tokens), width), dtype=torch.float32)
    launch(
        _embed, (len(tokens),), tokens, drawn, positions, table, position_table, out,
        SCALE=scale, WIDTH=width, BLOCK=padded(width),
    )  # fmt: skip
    return out


@triton.jit
def _embed(
    tokens: tl.tensor, drawn: tl.tensor, positions: tl.tensor, table: tl.tensor, position_table: tl.tensor,
    out: tl.tensor, SCALE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(SM)
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + row)
    if token < 0:
        token = tl.load(drawn - 1 - token)
    columns = tl.arange(0, BLOCK)
    values = tl.load(table + token.to(tl.int64) * WIDTH + columns, columns < WIDTH).to(tl.float32) * SCALE
    if position_table is not None:
        values += tl.load(position_table + tl.load(positions + row) * WIDTH + columns, columns < WIDTH).to(tl.float32)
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
    """`residual + scale * sum(updates)` and its norm: a layer norm with `bias`, else RMS. Arguments come in parts."""
    parts, tokens, width = residual.shape
    total = residual.new_empty((1, tokens, width), dtype=torch.float32) if updates else None
    normed = residual.new_empty((1, tokens, width), dtype=dtype)
    three = [*updates, None, None, None][:3]
    launch(
        _add_norm, (tokens,), residual, *three, weight, bias, total, normed, tokens,
        parts, *(0 if update is None else len(update) for update in three),
        SCALE=scale, EPS=eps, WIDTH=width, BLOCK=padded(width), num_warps=min(padded(width, 256) // 256, 16),
    )  # fmt: skip
    return residual if total is None else total, normed


@triton.jit(do_not_specialize=["tokens"])
def _add_norm(
    residual: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    total: tl.tensor, normed: tl.tensor, tokens: tl.tensor,
    PARTS: tl.constexpr, FIRST_PARTS: tl.constexpr, SECOND_PARTS: tl.constexpr, THIRD_PARTS: tl.constexpr,
    SCALE: tl.constexpr, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gains = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs(SM)
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = load_sum(residual + places, inside, tokens * WIDTH, PARTS)
    if FIRST_PARTS:
        values += SCALE * load_sum(first + places, inside, tokens * WIDTH, FIRST_PARTS)
    if SECOND_PARTS:
        values += SCALE * load_sum(second + places, inside, tokens * WIDTH, SECOND_PARTS)
    if THIRD_PARTS:
        values += SCALE * load_sum(third + places, inside, tokens * WIDTH, THIRD_PARTS)
    if total is not None:
        tl.store(total + places, values, inside)

    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS) * gains
    if bias is not None:
        values += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(normed + places, values, inside)
