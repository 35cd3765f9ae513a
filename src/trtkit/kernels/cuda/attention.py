"""Flash attention over KV pages. Where there is too little work to fill the card, programs share out the keys.

A program's rows are (token, head) pairs of one request and one KV head, so grouped heads read their keys once.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.cache_write import PAGE, Pages
from trtkit.kernels.cuda.launch import await_inputs, card, launch, padded
from trtkit.kernels.cuda.numerics import tanh, widen
from trtkit.model.spec import ModelSpec

# A tile is five integers: its request's first token in the batch, its own first row in the request,
# the request's tokens in this step, its length, and where its block table starts.
TILE_FIELDS = tl.constexpr(5)
_LOG2_E = tl.constexpr(math.log2(math.e))
_MOST_SPLITS = 32


@dataclass(frozen=True)
class AttentionTiling:
    rows: int
    keys: int
    warps: int
    stages: int


def group_size(spec: ModelSpec) -> int:
    """How many query heads share a cached head."""
    return spec.heads if spec.latent else spec.heads // spec.kv_heads


def choose_tiling(spec: ModelSpec, item: int, decoding: bool) -> AttentionTiling:
    head_bytes = padded(spec.latent.kv_rank if spec.latent else spec.head_size) * item
    if decoding:
        rows = min(padded(group_size(spec), 16), 64 if head_bytes <= 256 else 16)
        return AttentionTiling(rows, 64 if head_bytes <= 256 else 32, 4, 3 if head_bytes <= 512 else 2)
    if head_bytes <= 256:
        return AttentionTiling(128, 64, 8 if head_bytes == 256 else 4, 3 if card().shared_bytes > 1 << 17 else 2)
    return AttentionTiling(64 if head_bytes <= 512 else 32, 32, 4 if head_bytes <= 512 else 8, 2)


def choose_splits(programs: int) -> int:
    return min(padded(2 * card().processors // programs + 1) // 2, _MOST_SPLITS) or 1


def attend(
    queries: torch.Tensor,
    rotated_queries: torch.Tensor | None,
    pages: Pages,
    tiles: torch.Tensor,
    block_tables: torch.Tensor,
    slopes: torch.Tensor | None,
    spec: ModelSpec,
    window: int,
    decoding: bool,
    out: torch.Tensor,
) -> None:
    """Fills the rows of `out` that `tiles` cover. `queries` and `out` are [tokens, heads, channels].

    `rotated_queries` are for latent attention. `decoding` says that each of these requests has one token.
    """
    tiling = choose_tiling(spec, queries.element_size(), decoding)
    _, kv_heads, _, dims = pages.keys.shape
    splits = choose_splits(len(tiles) * kv_heads) if decoding else 1
    partial, weights = out, None
    if splits > 1:
        partial = out.new_empty((len(tiles), kv_heads, tiling.rows, splits, dims), dtype=torch.float32)
        weights = partial.new_empty(partial.shape[:-1])
    shape = {"GROUP": group_size(spec), "DIMS": dims, "ROWS": tiling.rows, "DIM_BLOCK": padded(dims, 16)}
    launch(
        _attend, (len(tiles) * kv_heads, splits),
        queries, rotated_queries, pages.keys, pages.values, tiles, block_tables, slopes, partial, weights,
        pages.key_scales, pages.value_scales,
        KV_HEADS=kv_heads, SPLITS=splits, SCALE=spec.attention_scale, CAP=spec.attention_cap, WINDOW=window,
        TAIL=pages.values.shape[3], TAIL_BLOCK=padded(pages.values.shape[3], 16), KEYS=tiling.keys, DECODING=decoding,
        num_warps=tiling.warps, num_stages=tiling.stages, **shape,
    )  # fmt: skip
    if splits > 1:
        grid = (len(tiles) * kv_heads, min(tiling.rows, group_size(spec)))
        launch(_merge_splits, grid, partial, weights, tiles, out, KV_HEADS=kv_heads, SPLITS=splits, **shape)


@triton.jit
def _attend(
    queries: tl.tensor, rotated_queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tiles: tl.tensor,
    block_tables: tl.tensor, slopes: tl.tensor, out: tl.tensor, weights: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIMS: tl.constexpr, TAIL: tl.constexpr, SPLITS: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, DECODING: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DIM_BLOCK: tl.constexpr, TAIL_BLOCK: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * TILE_FIELDS, tl.program_id(0) % KV_HEADS
    first_token, first_row, count, length = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    table = block_tables + tl.load(tile + 4)
    rows = first_row + tl.arange(0, ROWS)
    live = rows < count * GROUP
    heads = kv_head * GROUP + rows % GROUP
    places = (first_token + rows // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
    positions = length - count + tl.minimum(rows // GROUP, count - 1)

    earliest = length - count + first_row // GROUP
    start = tl.maximum(earliest + 1 - WINDOW, 0) // KEYS * KEYS if WINDOW else 0
    end = tl.minimum(length - count + (first_row + ROWS - 1) // GROUP + 1, length)
    if SPLITS > 1:
        share = tl.cdiv(end - start, SPLITS * KEYS) * KEYS
        start += tl.program_id(1) * share
        end = tl.minimum(end, start + share)
    head_slopes = tl.load(slopes + heads) * _LOG2_E if slopes is not None else None
    await_inputs(SM)

    channels, tail_channels = tl.arange(0, DIM_BLOCK)[None, :], tl.arange(0, TAIL_BLOCK)[None, :]
    inside = live[:, None] & (channels < DIMS)
    query = tl.load(queries + places[:, None] * DIMS + channels, inside, other=0.0)
    tail = None
    if rotated_queries is not None:
        in_tail = live[:, None] & (tail_channels < TAIL)
        tail = tl.load(rotated_queries + places[:, None] * TAIL + tail_channels, in_tail, other=0.0)

    # A finite floor keeps rows that have seen no key yet free of NaN.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    if not DECODING and not WINDOW:
        # Every row sees these keys, so they need no mask.
        start = (earliest + 1) // KEYS * KEYS
        peak, total, sums = _absorb_keys(
            peak, total, sums, query, tail, keys, values, table, kv_head, positions, head_slopes, 0, start,
            key_scales, value_scales, KV_HEADS, DIMS, TAIL, SCALE, CAP, WINDOW, KEYS, False, SM,
        )  # fmt: skip
    peak, total, sums = _absorb_keys(
        peak, total, sums, query, tail, keys, values, table, kv_head, positions, head_slopes, start, end,
        key_scales, value_scales, KV_HEADS, DIMS, TAIL, SCALE, CAP, WINDOW, KEYS, True, SM,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    if SPLITS > 1:
        places = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)) * SPLITS + tl.program_id(1)
        tl.store(weights + places, peak + tl.log2(total), live)
    tl.store(out + places[:, None] * DIMS + channels, sums * (1 / total)[:, None], inside)


@triton.jit
def _absorb_keys(
    peak: tl.tensor, total: tl.tensor, sums: tl.tensor, query: tl.tensor, tail: tl.tensor,
    keys: tl.tensor, values: tl.tensor, table: tl.tensor, kv_head: tl.tensor, positions: tl.tensor, slopes: tl.tensor,
    start: tl.tensor, end: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    KV_HEADS: tl.constexpr, DIMS: tl.constexpr, TAIL: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    WINDOW: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr, SM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The online softmax over keys `start` to `end`, in powers of two."""
    for first in range(start, end, KEYS):
        seen = first + tl.arange(0, KEYS)
        written = (seen < end) | (not MASKED)
        blocks = tl.load(table + seen // PAGE, written, other=0).to(tl.int64)
        places = (blocks * KV_HEADS + kv_head) * PAGE + tl.arange(0, KEYS) % PAGE
        key = _load_heads(keys, key_scales, places, written, query, DIMS, SM)
        scores = tl.dot(query, key.T)
        if tail is None:
            value = _load_heads(values, value_scales, places, written, query, DIMS, SM)
        else:
            value = key
            scores = tl.dot(tail, _load_heads(values, value_scales, places, written, tail, TAIL, SM).T, scores)

        scores = tanh(scores * (SCALE / CAP)) * (CAP * _LOG2_E) if CAP > 0 else scores * (SCALE * _LOG2_E)
        distances = positions[:, None] - seen[None, :]
        if slopes is not None:
            scores -= slopes[:, None] * distances
        if MASKED:
            visible = (distances >= 0) & (distances < WINDOW) if WINDOW else distances >= 0
            scores = tl.where(visible, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(shares, 1)
        sums = tl.dot(shares.to(value.dtype), value, sums * decay[:, None])
        peak = new_peak
    return peak, total, sums


@triton.jit
def _load_heads(
    pages: tl.tensor, scales: tl.tensor, places: tl.tensor, written: tl.tensor, like: tl.tensor,
    DIMS: tl.constexpr, SM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[places, channels], with the type and the padded width of `like`."""
    channels = tl.arange(0, like.shape[1])[None, :]
    inside = written[:, None] & ((channels < DIMS) | (like.shape[1] == DIMS))
    heads = tl.load(pages + places[:, None] * DIMS + channels, inside, other=0)
    if scales is not None:
        heads = widen(heads, tl.float32, SM) * tl.load(scales + places, written, other=0.0)[:, None]
    return heads.to(like.dtype)


@triton.jit
def _merge_splits(
    partial: tl.tensor, weights: tl.tensor, tiles: tl.tensor, out: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * TILE_FIELDS, tl.program_id(0) % KV_HEADS
    token, row = tl.load(tile).to(tl.int64), tl.load(tile + 1) + tl.program_id(1)
    await_inputs(SM)
    if row < GROUP:
        places = (tl.program_id(0) * ROWS + tl.program_id(1)) * SPLITS + tl.arange(0, SPLITS)
        channels = tl.arange(0, DIM_BLOCK)
        sums = tl.load(partial + places[:, None] * DIMS + channels[None, :], channels[None, :] < DIMS, other=0.0)
        shares = tl.load(weights + places)
        shares = tl.exp2(shares - tl.max(shares))
        merged = tl.sum(sums * shares[:, None], 0) / tl.sum(shares)
        tl.store(out + ((token * KV_HEADS + kv_head) * GROUP + row) * DIMS + channels, merged, channels < DIMS)
