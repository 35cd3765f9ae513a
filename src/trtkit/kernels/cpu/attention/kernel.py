"""Causal paged attention in the manner of FlashAttention, over KV pages in place.

A task takes one tile of queries and one KV head, and walks the positions a partition at a time:

1. scores = queries x keys: a GEMM in which each page's keys are a panel
2. probabilities = softmax(scores) within the partition, not yet divided by their sum
3. sums = probabilities x values: a second GEMM
4. the partition is merged into each row's online softmax

Partitions are always merged in order. So the result is the same to the bit whether one task merges them as it goes,
or several tasks share them (split-KV, as in Flash-Decoding) and `merge_splits` merges them afterwards.

Pages lie scattered, where no hardware prefetcher finds them. Each microkernel call therefore prefetches a later page,
in the order of reading: the partition's keys, its values, and then the next partition's keys or else the next task's.
"""

from __future__ import annotations

from typing import NamedTuple

from numpy import float32

from trtkit.kernels.cpu.attention.key_bias import add_bias_scores, pack_bias_inputs
from trtkit.kernels.cpu.attention.layout import (
    PARTITION,
    QUERY_ROWS,
    STATE_DENOMINATOR,
    STATE_MAX,
    STATE_VALUES,
    AttentionParams,
    AttentionScratch,
    PagedKv,
    QueryTiles,
    RotatedKeyBias,
    page_at,
)
from trtkit.kernels.cpu.attention.softmax import merge_state, pack_probabilities, scale_and_mask, write_output
from trtkit.kernels.cpu.attention.tiling import extent_of, partition_count
from trtkit.kernels.cpu.gemm.layout import K_TILE, ROW_STRIDE
from trtkit.kernels.cpu.gemm.packing import pack_row
from trtkit.kernels.cpu.jit.language import (
    LANES,
    Address,
    Codes,
    Floats,
    Ints,
    as_floats,
    as_ints,
    cast_like,
    invoke,
    kernel,
    lane_numbers,
    load,
    prefetch,
    store,
    transpose,
    where_less,
)
from trtkit.kernels.cpu.records import BatchBuffers
from trtkit.kernels.panels import PANEL
from trtkit.model.limits import BLOCK_SIZE


class _PageWalk(NamedTuple):
    """The pages that a task reads."""

    table: Ints  # the request's block table
    head: int
    start: int  # the first position of the first page
    end: int  # one past the last position that a query sees
    next_table: Ints  # the next task's, for prefetching


@kernel
def attend(
    task: int,
    thread: int,
    target: Floats,
    queries: Floats,
    params: AttentionParams,
    bias: RotatedKeyBias,
    cache: PagedKv,
    tiles: QueryTiles,
    batch: BatchBuffers,
    scratch: AttentionScratch,
    split_states: Floats,
) -> None:
    """`queries` and `target` are [tokens, heads, channels], and `split_states` [tokens, heads, splits, state_size]."""
    # Tasks are numbered as [tile, KV head, run of partitions].
    splits, per_task = tiles.splits[0], tiles.partitions_per_task[0]
    runs = (splits + per_task - 1) // per_task
    tile = task // runs // cache.heads
    head = task // runs % cache.heads
    first_partition = task % runs * per_task
    rows, low, high = extent_of(tiles, tile, batch)
    table = batch.block_tables + tiles.requests[tile] * batch.table_width[0]
    next_table = batch.block_tables + tiles.requests[tile + (head + 1) // cache.heads] * batch.table_width[0]
    walk = _PageWalk(table, head, low // BLOCK_SIZE * BLOCK_SIZE, high, next_table)

    # This thread's scratch.
    own = thread * scratch.stride
    packed_queries = cast_like(as_floats(scratch.queries) + own, scratch.queries)
    probabilities = cast_like(as_floats(scratch.probabilities) + own, scratch.probabilities)
    square = cast_like(scratch.square + own, cache.pages)
    bias_inputs, scores, sums = scratch.bias_inputs + own, scratch.scores + own, scratch.sums + own
    maxima, denominators = scratch.maxima + own, scratch.denominators + own
    key_scales = scratch.kv_scales + own
    value_scales = key_scales + PARTITION
    places = as_ints(scratch.places + own)
    positions = places + QUERY_ROWS
    states, state_size = split_states if splits > 1 else scratch.states + own, scratch.state_size

    # Pack the queries, and mark their softmax states as empty.
    for row in range(rows):
        token, head_in_group = divmod(tiles.starts[tile] + row, tiles.group)
        places[row] = token * tiles.heads + head * tiles.group + head_in_group
        positions[row] = batch.positions[token]
        for partition in range(first_partition, min(splits, first_partition + per_task)):
            states[_state_index(places, row, splits, partition) * state_size + STATE_DENOMINATOR] = 0.0
        query = queries + places[row] * cache.key_size
        scale = params.scale * params.query_scales[positions[row]] if params.query_scales else params.scale
        _pack_query(packed_queries + row * ROW_STRIDE, query, scale, cache, params)
        if bias.pair_count:
            pack_bias_inputs(bias_inputs + row * ROW_STRIDE, query, bias, head, scale)

    for partition in range(first_partition, min(first_partition + per_task, partition_count(low, high))):
        # The positions from `first` to `end`, in pages that hold `count`.
        boundary = (low // PARTITION + partition) * PARTITION
        first, end = max(boundary, walk.start), min(high, boundary + PARTITION)
        count = (end - first + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE

        # 1. The scores.
        for at in range(0, count, BLOCK_SIZE):
            page, ahead = _page(cache, walk, first + at), _ahead_of_keys(cache, walk, first, at, count)
            _multiply_keys(
                scores + at * rows, scratch.zeros, packed_queries, rows, cache, page, ahead, params.microkernel
            )
        _gather_scales(key_scales, value_scales, cache, walk, first, end, count, params.unit)
        if bias.pair_count:
            add_bias_scores(scores, key_scales, bias_inputs, rows, bias, first, count)

        # 2. The softmax.
        for row in range(rows):
            seen = positions[row] + 1 - first
            slope = params.alibi_slopes[places[row] % tiles.heads] if params.alibi_slopes else float32(0)
            maxima[row] = scale_and_mask(
                scores + row * BLOCK_SIZE, rows, key_scales, count, seen - tiles.window, seen, params.softcap, slope
            )
        pack_probabilities(
            probabilities, params.probability_quant, denominators, scores, rows, maxima, value_scales, count
        )

        # 3. The weighted sums of the values.
        for at in range(0, count, BLOCK_SIZE):
            page, ahead = _page(cache, walk, first + at), _ahead_of_values(cache, walk, first, at, count)
            pairs = (min(BLOCK_SIZE, end - first - at) + 1) // 2
            _multiply_values(
                sums, scratch.zeros, probabilities, at, pairs, rows, cache, page, ahead, params.microkernel, square
            )

        # 4. The online softmax.
        for row in range(rows):
            state = states + _state_index(places, row, splits, partition) * state_size
            merge_state(state, maxima[row], denominators[row], sums + row * PANEL, rows * PANEL, cache.value_size)

    if splits == 1:
        for row in range(rows):
            output, state = target + places[row] * cache.value_size, states + row * state_size
            write_output(output, state, cache.value_size, params.sinks, places[row] % tiles.heads)


@kernel
def merge_splits(
    place: int,
    thread: int,
    target: Floats,
    value_size: int,
    sinks: Floats,
    tiles: QueryTiles,
    split_states: Floats,
    state_size: int,
) -> None:
    """Merges the partitions of one query head, in a step that was split."""
    state = split_states + place * tiles.splits[0] * state_size
    for split in range(1, tiles.splits[0]):
        later = state + split * state_size
        merge_state(state, later[STATE_MAX], later[STATE_DENOMINATOR], later + STATE_VALUES, PANEL, value_size)
    write_output(target + place * value_size, state, value_size, sinks, place % tiles.heads)


@kernel
def _state_index(places: Ints, row: int, splits: int, partition: int) -> int:
    """A split step keeps a state for each partition of each query head. Otherwise a task keeps one for each row."""
    place: int = places[row]
    return place * splits + partition if splits > 1 else row


@kernel
def _k_tile_before(cache: PagedKv, end: int) -> int:
    """Where the K tile of a key that ends at channel `end` begins. MLA's RoPE channels begin one of their own."""
    part = cache.value_size if end > cache.value_size else 0
    return part + (end - 1 - part) // K_TILE * K_TILE


@kernel
def _pack_query(packed: Codes, query: Floats, scale: float, cache: PagedKv, params: AttentionParams) -> None:
    """From the last K tile to the first, as `_multiply_keys` reads them. The softmax's scale joins the row's own."""
    end = cache.key_size
    while end:
        start = _k_tile_before(cache, end)
        pack_row(packed, query + start, end - start, params.query_quant)
        as_floats(packed + K_TILE)[0] *= scale * params.unit
        packed, end = packed + QUERY_ROWS * ROW_STRIDE, start


@kernel
def _multiply_keys(
    scores: Floats,
    zeros: Floats,
    queries: Codes,
    rows: int,
    cache: PagedKv,
    page: Codes,
    ahead: Codes,
    microkernel: Address,
) -> None:
    """Queries times one page's keys, still without the keys' scales.

    MLA's RoPE channels come first, so that their sums can take on the other channels' scale before those are added.
    """
    earlier, end = zeros, cache.key_size
    while end:
        start = _k_tile_before(cache, end)
        keys, pairs = page + (start + start % 2) * BLOCK_SIZE, (end - start + 1) // 2
        trailers, later = queries + K_TILE, ahead + start * BLOCK_SIZE
        invoke(microkernel, (scores, earlier, queries, trailers, keys, zeros, later, rows, pairs))
        if start == cache.value_size:
            ratios = as_floats(page + cache.scales_at) + BLOCK_SIZE
            for at in range(0, rows * BLOCK_SIZE, LANES):
                store(scores + at, load(scores + at, LANES) * load(ratios + at % BLOCK_SIZE, LANES), LANES)
        earlier, queries, end = scores, queries + QUERY_ROWS * ROW_STRIDE, start


@kernel
def _gather_scales(
    key_scales: Floats,
    value_scales: Floats,
    cache: PagedKv,
    walk: _PageWalk,
    first: int,
    end: int,
    count: int,
    unit: float,
) -> None:
    """Copies a partition's scales out of its pages. Past `end` a page may hold any scale, so values get 0 there."""
    for at in range(0, count, LANES):
        stored = as_floats(_page(cache, walk, first + at) + cache.scales_at) + at % BLOCK_SIZE
        store(key_scales + at, load(stored, LANES), LANES)
        of_values = load(stored + (0 if cache.values_in_keys else BLOCK_SIZE), LANES) * unit
        store(value_scales + at, where_less(lane_numbers(), end - first - at, of_values, 0.0), LANES)


@kernel
def _multiply_values(
    sums: Floats,
    zeros: Floats,
    probabilities: Codes,
    first: int,
    pairs: int,
    rows: int,
    cache: PagedKv,
    page: Codes,
    ahead: Codes,
    microkernel: Address,
    square: Codes,
) -> None:
    """Adds the probabilities from column `first` on, times the values of so many `pairs` of one page's tokens."""
    inputs, trailers = probabilities + first, probabilities + K_TILE
    for channel in range(0, cache.value_size, PANEL):
        values, target = page + (cache.values_at + channel * BLOCK_SIZE), sums + channel * rows
        if cache.values_in_keys:
            transpose(square, page + channel * BLOCK_SIZE)
            values = square
        earlier, later = target if first else zeros, ahead + channel * BLOCK_SIZE
        invoke(microkernel, (target, earlier, inputs, trailers, values, zeros, later, rows, pairs))


@kernel
def _page(cache: PagedKv, walk: _PageWalk, position: int) -> Codes:
    return page_at(cache, walk.table[position // BLOCK_SIZE], walk.head)


@kernel
def _ahead_of_keys(cache: PagedKv, walk: _PageWalk, first: int, at: int, count: int) -> Codes:
    """What to prefetch beside the keys at `first + at`: later keys of the partition, and then its first values."""
    later = at + cache.prefetch_distance
    ahead = _page(cache, walk, first + later % count) + (0 if later < count else cache.values_at)
    if later < count:
        _prefetch_scales(cache, ahead)
    return ahead


@kernel
def _ahead_of_values(cache: PagedKv, walk: _PageWalk, first: int, at: int, count: int) -> Codes:
    """The same beside the values: later values, and then the keys of the next partition or the next task."""
    later = at + cache.prefetch_distance
    if later < count:
        return _page(cache, walk, first + later) + cache.values_at
    if first + later < walk.end:
        ahead = _page(cache, walk, first + later)
    else:
        position = min(walk.end - 1, walk.start + later - count)
        ahead = page_at(cache, walk.next_table[position // BLOCK_SIZE], (walk.head + 1) % cache.heads)
    _prefetch_scales(cache, ahead)
    return ahead


@kernel
def _prefetch_scales(cache: PagedKv, page: Codes) -> None:
    for at in range(0, 2 * BLOCK_SIZE, LANES):
        prefetch(as_floats(page + cache.scales_at) + at)
