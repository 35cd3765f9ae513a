"""Flash attention over KV pages. While decoding, programs share out the keys of long requests (flash decoding).

A program's rows are (token, head) pairs of one request and one KV head, so grouped heads read their keys once.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.attention.kv_write import PAGE, DeviceKvPages
from trtkit.kernels.cuda.launch import await_inputs, card, idle, launch, padded
from trtkit.kernels.cuda.numerics import dequantize, tanh
from trtkit.model.spec import ModelSpec

# A tile is seven integers: its request's first token in the batch, its own first row in the request, the request's
# tokens in this step (0 in an unused tile), its length, where its block table starts, and which of how many splits of
# the keys the tile takes. Tiles that are split come first, so that a tile's index is also that of its partial result.
TILE_FIELDS = tl.constexpr(7)
MAX_SPLITS = tl.constexpr(64)
_LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class AttentionTiling:
    rows: int
    keys: int
    warps: int
    stages: int


def group_size(spec: ModelSpec) -> int:
    """How many query heads share a cached head."""
    return spec.heads if spec.mla else spec.heads // spec.kv_heads


def choose_tiling(spec: ModelSpec, item: int, decoding: bool) -> AttentionTiling:
    head_bytes = padded(spec.mla.kv_lora_rank if spec.mla else spec.head_size) * item
    if decoding:
        rows = min(padded(group_size(spec), 16), 64 if head_bytes <= 256 else 16)
        keys, warps = 64 if head_bytes <= 256 else 32, 4
    elif head_bytes < 256:
        rows, keys, warps = 128, 64, 4
    elif head_bytes == 256:
        rows, keys, warps = 128, 64 if card().is_roomy else 32, 8
    else:
        rows, keys, warps = (64, 32, 4) if head_bytes == 512 else (32, 32, 8)

    # Triton gives half of the stages to the block table's load, so it takes five for keys to arrive during a tile.
    # They need two buffers, or three where tensor cores read shared memory in the background.
    rope_bytes = padded(spec.rope.dims) * item if spec.mla and spec.rope else 0
    buffer = keys * (head_bytes + (rope_bytes or head_bytes))
    needed = rows * (head_bytes + rope_bytes + keys * item) + (3 if 90 <= card().sm < 120 else 2) * buffer + 1024
    return AttentionTiling(rows, keys, warps, 5 if needed <= card().shared_bytes else 2)


def tiles_to_fill_card(spec: ModelSpec) -> int:
    """Three decoding programs fit on a multiprocessor, and a tile has one for each KV head."""
    return max(3 * card().processors // (spec.heads // group_size(spec)), 1)


def attend(
    queries: torch.Tensor,
    rotated_queries: torch.Tensor | None,
    pages: DeviceKvPages,
    tiles: torch.Tensor,
    merges: torch.Tensor | None,
    block_tables: torch.Tensor,
    slopes: torch.Tensor | None,
    spec: ModelSpec,
    window: int,
) -> None:
    """Replaces the rows of `queries`, [tokens, heads, channels], that `tiles` cover with their results.

    Decoding tiles come with `merges`: the first tile of each run of splits, then -1. `rotated_queries` are for MLA.
    """
    decoding = merges is not None
    tiling = choose_tiling(spec, queries.element_size(), decoding)
    _, kv_heads, _, dims = pages.keys.shape
    partial = log_sums = None
    if decoding:
        split_tiles = min(len(tiles), 2 * tiles_to_fill_card(spec))
        partial = queries.new_empty((split_tiles, kv_heads, tiling.rows, dims), dtype=torch.float32)
        log_sums = partial.new_empty(partial.shape[:-1])
    shape = {"KV_HEADS": kv_heads, "GROUP": group_size(spec), "ROWS": tiling.rows}
    shape |= {"DIMS": dims, "DIM_BLOCK": padded(dims, 16)}
    launch(
        _attend, (len(tiles) * kv_heads,),
        queries, rotated_queries, pages.keys, pages.values, tiles, block_tables, slopes, partial, log_sums,
        pages.key_scales, pages.value_scales, window or None,
        SCALE=spec.attention_scale, SOFTCAP=spec.attention_softcap, KEYS=tiling.keys,
        ROPE_DIMS=pages.values.shape[3], ROPE_BLOCK=padded(pages.values.shape[3], 16),
        num_warps=tiling.warps, num_stages=tiling.stages, **shape,
    )  # fmt: skip
    if merges is not None:
        grid = (len(merges) * kv_heads, min(tiling.rows, group_size(spec)))
        warps = min(padded(dims, 128) // 32, 16)
        launch(_merge_splits, grid, partial, log_sums, tiles, merges, queries, num_warps=warps, **shape)


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: tl.tensor, rotated_queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tiles: tl.tensor,
    block_tables: tl.tensor, slopes: tl.tensor, partial: tl.tensor, log_sums: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor, window: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIMS: tl.constexpr, ROPE_DIMS: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DIM_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * TILE_FIELDS, tl.program_id(0) % KV_HEADS
    first_token, first_row, count, length = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    table, split, splits = block_tables + tl.load(tile + 4), tl.load(tile + 5), tl.load(tile + 6)
    if count == 0:
        idle(SM)
        return
    rows = first_row + tl.arange(0, ROWS)
    live = rows < count * GROUP
    heads = kv_head * GROUP + rows % GROUP
    indices = (first_token + rows // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
    positions = length - count + tl.minimum(rows // GROUP, count - 1)

    earliest = length - count + first_row // GROUP
    start = 0 if window is None else tl.maximum(earliest + 1 - window, 0) // KEYS * KEYS
    end = tl.minimum(length - count + (first_row + ROWS - 1) // GROUP + 1, length)
    if partial is not None:
        split_keys = tl.cdiv(end - start, splits * KEYS) * KEYS
        start += split * split_keys
        end = tl.minimum(end, start + split_keys)
    head_slopes = tl.load(slopes + heads) * _LOG2_E if slopes is not None else None
    await_inputs(SM)

    channels, rope_channels = tl.arange(0, DIM_BLOCK)[None, :], tl.arange(0, ROPE_BLOCK)[None, :]
    inside = live[:, None] & (channels < DIMS)
    query = tl.load(queries + indices[:, None] * DIMS + channels, inside, other=0.0)
    rope_query = None
    if rotated_queries is not None:
        in_rope = live[:, None] & (rope_channels < ROPE_DIMS)
        rope_query = tl.load(rotated_queries + indices[:, None] * ROPE_DIMS + rope_channels, in_rope, other=0.0)

    # A finite floor keeps rows that have seen no key yet free of NaN.
    row_max = tl.full((ROWS,), -1e30, tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    accumulator = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    if partial is None and window is None:
        # Every row sees these keys, so they need no mask.
        start = (earliest + 1) // KEYS * KEYS
        row_max, row_sum, accumulator = _online_softmax(
            row_max, row_sum, accumulator, query, rope_query, keys, values, table, kv_head, positions, head_slopes, 0, start,
            key_scales, value_scales, window, KV_HEADS, DIMS, ROPE_DIMS, SCALE, SOFTCAP, KEYS, False, SM,
        )  # fmt: skip
    row_max, row_sum, accumulator = _online_softmax(
        row_max, row_sum, accumulator, query, rope_query, keys, values, table, kv_head, positions, head_slopes, start, end,
        key_scales, value_scales, window, KV_HEADS, DIMS, ROPE_DIMS, SCALE, SOFTCAP, KEYS, True, SM,
    )  # fmt: skip

    row_sum = tl.maximum(row_sum, 1e-30)
    attended = accumulator * (1 / row_sum)[:, None]
    if splits == 1:
        tl.store(queries + indices[:, None] * DIMS + channels, attended, inside)
    elif partial is not None:
        partial_rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        tl.store(log_sums + partial_rows, row_max + tl.log2(row_sum), live)
        tl.store(partial + partial_rows[:, None] * DIMS + channels, attended, inside)


@triton.jit
def _online_softmax(
    row_max: tl.tensor, row_sum: tl.tensor, accumulator: tl.tensor, query: tl.tensor, rope_query: tl.tensor,
    keys: tl.tensor, values: tl.tensor, table: tl.tensor, kv_head: tl.tensor, positions: tl.tensor, slopes: tl.tensor,
    start: tl.tensor, end: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor, window: tl.tensor,
    KV_HEADS: tl.constexpr, DIMS: tl.constexpr, ROPE_DIMS: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr, SM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The online softmax over keys `start` to `end`, in powers of two."""
    for first in range(start, end, KEYS):
        seen = first + tl.arange(0, KEYS)
        written = (seen < end) | (not MASKED)
        blocks = tl.load(table + seen // PAGE, written, other=0).to(tl.int64)
        indices = (blocks * KV_HEADS + kv_head) * PAGE + tl.arange(0, KEYS) % PAGE
        key = _load_heads(keys, key_scales, indices, written, query, DIMS, SM)
        scores = tl.dot(query, key.T)
        if rope_query is None:
            value = _load_heads(values, value_scales, indices, written, query, DIMS, SM)
        else:
            value = key
            scores = tl.dot(
                rope_query, _load_heads(values, value_scales, indices, written, rope_query, ROPE_DIMS, SM).T, scores
            )

        scores = tanh(scores * (SCALE / SOFTCAP)) * (SOFTCAP * _LOG2_E) if SOFTCAP > 0 else scores * (SCALE * _LOG2_E)
        distances = positions[:, None] - seen[None, :]
        if slopes is not None:
            scores -= slopes[:, None] * distances
        if MASKED:
            visible = distances >= 0 if window is None else (distances >= 0) & (distances < window)
            scores = tl.where(visible, scores, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probabilities = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(probabilities, 1)
        accumulator = tl.dot(probabilities.to(value.dtype), value, accumulator * rescale[:, None])
        row_max = new_max
    return row_max, row_sum, accumulator


@triton.jit
def _load_heads(
    pages: tl.tensor, scales: tl.tensor, indices: tl.tensor, written: tl.tensor, like: tl.tensor,
    DIMS: tl.constexpr, SM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[indices, channels], with the type and the padded width of `like`."""
    channels = tl.arange(0, like.shape[1])[None, :]
    inside = written[:, None] & ((channels < DIMS) | (like.shape[1] == DIMS))
    heads = tl.load(pages + indices[:, None] * DIMS + channels, inside, other=0)
    if scales is not None:
        heads = dequantize(heads, tl.float32, SM) * tl.load(scales + indices, written, other=0.0)[:, None]
    return heads.to(like.dtype)


@triton.jit
def _merge_splits(
    partial: tl.tensor, log_sums: tl.tensor, tiles: tl.tensor, merges: tl.tensor, out: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIMS: tl.constexpr, ROWS: tl.constexpr, DIM_BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:  # fmt: skip
    """A row's result is the mean of its splits' results, weighted by their softmax denominators."""
    first_tile, kv_head = tl.load(merges + tl.program_id(0) // KV_HEADS), tl.program_id(0) % KV_HEADS
    if first_tile < 0:
        idle(SM)
        return
    tile = tiles + first_tile * TILE_FIELDS
    first_token, first_row, count = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    splits, channels = tl.arange(0, MAX_SPLITS), tl.arange(0, DIM_BLOCK)
    used = splits < tl.load(tile + 6)
    await_inputs(SM)
    row = first_row + tl.program_id(1)
    while row < tl.minimum(first_row + ROWS, count * GROUP):
        indices = ((first_tile + splits) * KV_HEADS + kv_head) * ROWS + row - first_row
        inside = used[:, None] & (channels < DIMS)[None, :]
        results = tl.load(partial + indices[:, None] * DIMS + channels[None, :], inside, other=0.0)
        weights = tl.load(log_sums + indices, used, other=-float("inf"))
        weights = tl.exp2(weights - tl.max(weights))
        merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
        head = ((first_token + row // GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP
        tl.store(out + head * DIMS + channels, merged, channels < DIMS)
        row += tl.num_programs(1)
