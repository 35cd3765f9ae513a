"""Flash attention over KV pages. While decoding, a long request's keys are split among programs (flash decoding)."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.attention.kv_write import PAGE, DeviceKvPages
from trtkit.kernels.cuda.launch import await_inputs, card, idle, launch, padded
from trtkit.kernels.cuda.numerics import dequantize, tanh
from trtkit.model.layers import AttentionSpec

# A tile describes the work of one program for each KV head, in these integers. Its rows are (token, query head) pairs
# of one request.
FIRST_TOKEN = tl.constexpr(0)  # the request's, in the batch
FIRST_ROW = tl.constexpr(1)  # the tile's, among the request's rows
QUERY_LEN = tl.constexpr(2)  # the request's tokens in this step; 0 in an unused tile
SEQ_LEN = tl.constexpr(3)  # its tokens in the cache, these included
BLOCK_TABLE = tl.constexpr(4)  # where its block table starts
SPLIT = tl.constexpr(5)  # which split of the keys the tile takes
SPLITS = tl.constexpr(6)  # of how many
TILE_FIELDS = tl.constexpr(7)

MAX_SPLITS = tl.constexpr(64)
# A few merges load all their splits at once. More take them in blocks, so that their programs all fit on the card.
_FEW_MERGES, _SPLIT_BLOCK = 32, 8
_LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class AttentionTiling:
    rows: int
    keys: int
    warps: int
    stages: int  # of Triton's software pipeline


def cached_heads(attention: AttentionSpec) -> int:
    return 1 if attention.mla else attention.kv_heads


def group_size(attention: AttentionSpec) -> int:
    """How many query heads read each cached head."""
    return attention.heads // cached_heads(attention)


def choose_tiling(attention: AttentionSpec, element_bytes: int, decoding: bool) -> AttentionTiling:
    head_bytes = padded(attention.mla.kv_lora_rank if attention.mla else attention.head_size) * element_bytes
    if decoding:
        rows = min(padded(group_size(attention), 16), 64 if head_bytes <= 256 else 16)
        keys, warps = 64 if head_bytes <= 256 else 32, 4
    elif head_bytes < 256:
        rows, keys, warps = 128, 64, 4
    elif head_bytes == 256:
        rows, keys, warps = 128, 64 if card().has_large_shared_memory else 32, 8
    else:
        rows, keys, warps = (64, 32, 4) if head_bytes == 512 else (32, 32, 8)

    # Triton spends half of the pipeline on the block table's load, so it takes five stages to load the next keys
    # during the current ones. That needs two buffers for keys and values, or three where tensor cores read shared
    # memory in the background. Decoding is faster with more programs instead, except under MLA's heavy arithmetic.
    rope_bytes = padded(attention.rope.dims) * element_bytes if attention.mla and attention.rope else 0
    buffers = 3 if 90 <= card().sm < 120 else 2
    buffer_bytes = keys * (head_bytes + (rope_bytes or head_bytes))
    query_and_score_bytes = rows * (head_bytes + rope_bytes + keys * element_bytes)
    fits = query_and_score_bytes + buffers * buffer_bytes + 1024 <= card().shared_bytes
    return AttentionTiling(rows, keys, warps, stages=5 if fits and (attention.mla or not decoding) else 2)


def tiles_to_fill_card(attention: AttentionSpec) -> int:
    """Three decoding programs fit on a multiprocessor, and a tile has one for each KV head."""
    return max(3 * card().processors // cached_heads(attention), 1)


def attend(
    queries: torch.Tensor,
    rope_queries: torch.Tensor | None,
    pages: DeviceKvPages,
    tiles: torch.Tensor,
    merges: torch.Tensor | None,
    block_tables: torch.Tensor,
    slopes: torch.Tensor | None,
    attention: AttentionSpec,
) -> None:
    """Replaces the rows of `queries`, [tokens, heads, channels], that `tiles` cover with their results.

    Decoding tiles come with `merges`: the first tile of each run of splits, then -1. `rope_queries` are for MLA.
    """
    decoding = merges is not None
    tiling, group = choose_tiling(attention, queries.element_size(), decoding), group_size(attention)
    _, kv_heads, _, dims = pages.keys.shape
    partial = log_sums = None
    if decoding:
        # Tiles that are split come first, so a tile's index is also that of its partial result.
        split_tiles = min(len(tiles), 2 * tiles_to_fill_card(attention))
        partial = queries.new_empty((split_tiles, kv_heads, tiling.rows, dims), dtype=torch.float32)
        log_sums = partial.new_empty(partial.shape[:-1])
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "DIMS": dims, "ROWS": tiling.rows, "DIM_BLOCK": padded(dims, 16)}
    launch(
        _attend,
        (len(tiles) * kv_heads,),
        queries=queries,
        rope_queries=rope_queries,
        keys=pages.keys,
        values=pages.values,
        tiles=tiles,
        block_tables=block_tables,
        slopes=slopes,
        partial=partial,
        log_sums=log_sums,
        key_scales=pages.key_scales,
        value_scales=pages.value_scales,
        window=attention.window or None,
        ELEMENT=pages.element,
        SCALE=attention.scale,
        SOFTCAP=attention.softcap,
        ROPE_DIMS=pages.values.shape[3],
        ROPE_BLOCK=padded(pages.values.shape[3], 16),
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **shape,
    )
    if merges is not None:
        grid = (len(merges) * kv_heads, min(tiling.rows, group))
        warps = min(padded(dims, 128) // 32, 16)
        shape["SPLIT_BLOCK"] = MAX_SPLITS.value if grid[0] <= _FEW_MERGES else _SPLIT_BLOCK
        launch(_merge_splits, grid, partial, log_sums, tiles, merges, queries, num_warps=warps, **shape)


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: tl.tensor,  # [tokens, heads, DIMS]; the results replace them
    rope_queries: tl.tensor,  # [tokens, heads, ROPE_DIMS] under MLA, else None
    keys: tl.tensor,  # these, the values and their scales are those of `DeviceKvPages`
    values: tl.tensor,
    tiles: tl.tensor,  # [tiles, TILE_FIELDS]
    block_tables: tl.tensor,
    slopes: tl.tensor,  # [heads] under ALiBi, else None
    partial: tl.tensor,  # [split tiles, KV_HEADS, ROWS, DIMS] while decoding, else None
    log_sums: tl.tensor,  # [split tiles, KV_HEADS, ROWS]: the log2-sum-exp of each partial result's scores
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    window: tl.tensor,  # or None
    ELEMENT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIMS: tl.constexpr,
    ROPE_DIMS: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,  # in one turn of the loop
    DIM_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: tiles x KV heads.

    A program's rows are (token, query head) pairs of one request and one KV head, so grouped heads read their keys
    once. It runs an online softmax over the keys that those rows see, or over one split of them.
    """
    tile = tiles + tl.program_id(0) // KV_HEADS * TILE_FIELDS
    kv_head = tl.program_id(0) % KV_HEADS
    first_token = tl.load(tile + FIRST_TOKEN)
    first_row = tl.load(tile + FIRST_ROW)
    query_len = tl.load(tile + QUERY_LEN)
    seq_len = tl.load(tile + SEQ_LEN)
    block_table = block_tables + tl.load(tile + BLOCK_TABLE)
    split = tl.load(tile + SPLIT)
    splits = tl.load(tile + SPLITS)
    if query_len == 0:
        idle(SM)
        return

    # Each row's head, its index in `queries`, and its position.
    rows = first_row + tl.arange(0, ROWS)
    live = rows < query_len * GROUP
    heads = kv_head * GROUP + rows % GROUP
    indices = (first_token + rows // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + heads
    positions = seq_len - query_len + tl.minimum(rows // GROUP, query_len - 1)

    # The keys that any row sees, and this split's part of them.
    first_position = seq_len - query_len + first_row // GROUP
    start = 0 if window is None else tl.maximum(first_position + 1 - window, 0) // KEYS * KEYS
    end = tl.minimum(seq_len - query_len + (first_row + ROWS - 1) // GROUP + 1, seq_len)
    if partial is not None:
        split_keys = tl.cdiv(end - start, splits * KEYS) * KEYS
        start += split * split_keys
        end = tl.minimum(end, start + split_keys)
    head_slopes = tl.load(slopes + heads) * _LOG2_E if slopes is not None else None
    await_inputs(SM)

    channels = tl.arange(0, DIM_BLOCK)[None, :]
    rope_channels = tl.arange(0, ROPE_BLOCK)[None, :]
    inside = live[:, None] & (channels < DIMS)
    query = tl.load(queries + indices[:, None] * DIMS + channels, inside, other=0.0)
    rope_query = None
    if rope_queries is not None:
        in_rope = live[:, None] & (rope_channels < ROPE_DIMS)
        rope_query = tl.load(rope_queries + indices[:, None] * ROPE_DIMS + rope_channels, in_rope, other=0.0)

    row_max = tl.full((ROWS,), -1e30, tl.float32)  # finite, so that a row that has seen no key yet gets no NaN
    row_sum = tl.zeros((ROWS,), tl.float32)
    accumulator = tl.zeros((ROWS, DIM_BLOCK), tl.float32)
    if partial is None and window is None:
        # Every row sees the keys before the tile's first position, so they need no mask.
        start = (first_position + 1) // KEYS * KEYS
        row_max, row_sum, accumulator = _online_softmax(
            row_max, row_sum, accumulator,
            query, rope_query, positions, head_slopes, window,
            keys, values, key_scales, value_scales, block_table, kv_head,
            0, start,
            ELEMENT, KV_HEADS, DIMS, ROPE_DIMS, SCALE, SOFTCAP, KEYS, False, SM,
        )  # fmt: skip
    row_max, row_sum, accumulator = _online_softmax(
        row_max, row_sum, accumulator,
        query, rope_query, positions, head_slopes, window,
        keys, values, key_scales, value_scales, block_table, kv_head,
        start, end,
        ELEMENT, KV_HEADS, DIMS, ROPE_DIMS, SCALE, SOFTCAP, KEYS, True, SM,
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
    row_max: tl.tensor,
    row_sum: tl.tensor,
    accumulator: tl.tensor,
    query: tl.tensor,
    rope_query: tl.tensor,
    positions: tl.tensor,
    slopes: tl.tensor,
    window: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    block_table: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    ELEMENT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    ROPE_DIMS: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    SM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes the keys from `start` to `end` into the running maximum, sum and output. Scores are in base 2."""
    for first in range(start, end, KEYS):
        key_positions = first + tl.arange(0, KEYS)
        written = (key_positions < end) | (not MASKED)
        blocks = tl.load(block_table + key_positions // PAGE, written, other=0).to(tl.int64)
        indices = (blocks * KV_HEADS + kv_head) * PAGE + tl.arange(0, KEYS) % PAGE

        key = _load_heads(keys, key_scales, indices, written, query, ELEMENT, DIMS, SM)
        scores = tl.dot(query, key.T)
        if rope_query is None:
            value = _load_heads(values, value_scales, indices, written, query, ELEMENT, DIMS, SM)
        else:  # MLA: the compressed vector is key and value at once, and `values` holds the RoPE part of the key
            value = key
            rope_key = _load_heads(values, value_scales, indices, written, rope_query, ELEMENT, ROPE_DIMS, SM)
            scores = tl.dot(rope_query, rope_key.T, scores)

        if SOFTCAP > 0:
            scores = tanh(scores * (SCALE / SOFTCAP)) * (SOFTCAP * _LOG2_E)
        else:
            scores *= SCALE * _LOG2_E
        distances = positions[:, None] - key_positions[None, :]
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
    pages: tl.tensor,
    scales: tl.tensor,
    indices: tl.tensor,
    written: tl.tensor,
    like: tl.tensor,
    ELEMENT: tl.constexpr,
    DIMS: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """Cached keys or values as [indices, channels], with the type and the padded width of `like`."""
    channels = tl.arange(0, like.shape[1])[None, :]
    inside = written[:, None] & ((channels < DIMS) | (like.shape[1] == DIMS))
    heads = tl.load(pages + indices[:, None] * DIMS + channels, inside, other=0)
    if ELEMENT != "float":
        heads = dequantize(heads, ELEMENT, tl.float32, SM) * tl.load(scales + indices, written, other=0.0)[:, None]
    return heads.to(like.dtype)


@triton.jit
def _merge_splits(
    partial: tl.tensor,  # this and `log_sums` are what `_attend` left
    log_sums: tl.tensor,
    tiles: tl.tensor,
    merges: tl.tensor,  # the first tile of each run of splits, or -1
    out: tl.tensor,  # [tokens, heads, DIMS]
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,  # splits in one turn of the loop
    SM: tl.constexpr,
) -> None:
    """Grid: (merges x KV heads, programs that take a tile's rows in turn).

    A row's result is the mean of its splits' results, weighted by their softmax denominators.
    """
    first_tile = tl.load(merges + tl.program_id(0) // KV_HEADS)
    kv_head = tl.program_id(0) % KV_HEADS
    if first_tile < 0:
        idle(SM)
        return
    tile = tiles + first_tile * TILE_FIELDS
    first_token = tl.load(tile + FIRST_TOKEN).to(tl.int64)
    first_row = tl.load(tile + FIRST_ROW)
    query_len = tl.load(tile + QUERY_LEN)
    splits = tl.load(tile + SPLITS)
    channels = tl.arange(0, DIM_BLOCK)
    await_inputs(SM)

    row = first_row + tl.program_id(1)
    while row < tl.minimum(first_row + ROWS, query_len * GROUP):
        largest, total, merged = -float("inf"), 0.0, tl.zeros((DIM_BLOCK,), tl.float32)
        for first in range(0, splits, SPLIT_BLOCK):
            own = first + tl.arange(0, SPLIT_BLOCK)
            indices = ((first_tile + own) * KV_HEADS + kv_head) * ROWS + row - first_row
            inside = (own < splits)[:, None] & (channels < DIMS)[None, :]
            results = tl.load(partial + indices[:, None] * DIMS + channels[None, :], inside, other=0.0)
            logs = tl.load(log_sums + indices, own < splits, other=-float("inf"))
            new_largest = tl.maximum(largest, tl.max(logs))
            weights, rescale = tl.exp2(logs - new_largest), tl.exp2(largest - new_largest)
            merged = merged * rescale + tl.sum(results * weights[:, None], 0)
            largest, total = new_largest, total * rescale + tl.sum(weights)

        head = ((first_token + row // GROUP) * KV_HEADS + kv_head) * GROUP + row % GROUP
        tl.store(out + head * DIMS + channels, merged / total, channels < DIMS)
        row += tl.num_programs(1)
