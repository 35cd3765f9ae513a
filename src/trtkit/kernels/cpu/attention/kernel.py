"""Causal attention over KV pages in place, a span at a time.

Each span gets a softmax of its own, and spans are folded together in order. The result is the same to the bit whether
one task folds them as it goes or several tasks share them and `merge` folds them afterwards.
"""

from __future__ import annotations

from numpy import float32

from trtkit.kernels.cpu.attention.key_bias import add_bias_scores, stage_bias_inputs
from trtkit.kernels.cpu.attention.softmax import finish, fold, settle, share
from trtkit.kernels.cpu.gemm.quantize import stage
from trtkit.kernels.cpu.jit.vectors import (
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
from trtkit.kernels.cpu.records import (
    LANES,
    QUERY_ROWS,
    ROW_STRIDE,
    SPAN,
    STRETCH,
    Cache,
    Code,
    Coding,
    Floats,
    Ints,
    QueryTiles,
    Step,
    Stored,
    TurningBias,
    Workspace,
)
from trtkit.kernels.panels import PANEL
from trtkit.model.limits import BLOCK_SIZE


@kernel
def _extent(tiles: QueryTiles, tile: int, step: Step) -> tuple[int, int, int]:
    """A tile's number of rows, and the range of positions that any of them sees."""
    start = tiles.starts[tile]
    rows = min(QUERY_ROWS, step.query_starts[tiles.requests[tile] + 1] * tiles.group - start)
    low = max(0, step.positions[start // tiles.group] + 1 - tiles.window)
    return rows, low, step.positions[(start + rows - 1) // tiles.group] + 1


@kernel
def plan(_: int, thread: int, tiles: QueryTiles, step: Step, enough_tasks: int, split_tokens: int) -> None:
    """Cuts the step into tiles, and splits those by span if there are too few to keep the threads evenly busy."""
    count, spans = 0, 1
    for request in range(step.request_count[0]):
        first, last = step.query_starts[request], step.query_starts[request + 1]
        for start in range(first * tiles.group, last * tiles.group, QUERY_ROWS):
            tiles.requests[count], tiles.starts[count] = request, start
            _rows, low, high = _extent(tiles, count, step)
            count, spans = count + 1, max(spans, (high - 1) // SPAN - low // SPAN + 1)
    tasks = count * tiles.heads // tiles.group
    splits = spans if tasks < enough_tasks and step.token_count[0] <= split_tokens else 1
    reach = max(1, splits * tasks // max(1, 2 * enough_tasks)) if splits > 1 else spans
    tiles.splits[0], tiles.reach[0], tiles.task_count[0] = splits, reach, tasks * ((splits + reach - 1) // reach)
    tiles.merge_count[0] = step.token_count[0] * tiles.heads if splits > 1 else 0


@kernel
def _page(cache: Cache, table: Ints, head: int, position: int) -> Stored:
    return cache.pages + (table[position // BLOCK_SIZE] * cache.block_stride + head * cache.page_stride)


@kernel
def attend(
    task: int,
    thread: int,
    target: Floats,
    queries: Floats,
    scale: float,
    cap: float,
    slopes: Floats,
    bias: TurningBias,
    cache: Cache,
    tile_code: Code,
    unit: float,
    query_coding: Coding,
    share_coding: Coding,
    tiles: QueryTiles,
    step: Step,
    workspace: Workspace,
    partials: Floats,
) -> None:
    """One tile of queries against one key head: every span, or some if the step is split. `unit` is the tile code's."""
    splits, group, own = tiles.splits[0], tiles.group, thread * workspace.stride
    reach = tiles.reach[0]
    runs = (splits + reach - 1) // reach
    split, head, tile = task % runs * reach, task // runs % cache.heads, task // runs // cache.heads
    rows, low, high = _extent(tiles, tile, step)
    staged = cast_like(as_floats(workspace.queries) + own, workspace.queries)
    shares = cast_like(as_floats(workspace.shares) + own, workspace.shares)
    square = cast_like(workspace.square + own, cache.pages)
    scores, scales, sums = workspace.scores + own, workspace.scales + own, workspace.sums + own
    peaks, totals, bias_inputs = workspace.peaks + own, workspace.totals + own, workspace.bias_inputs + own
    # For each row, its place among all the step's query heads, and its position.
    places, positions = as_ints(workspace.places + own), as_ints(workspace.places + own) + QUERY_ROWS
    states, size = partials if splits > 1 else workspace.states + own, workspace.state_size
    table = step.block_tables + tiles.requests[tile] * step.table_width[0]
    next_table = step.block_tables + tiles.requests[tile + (head + 1) // cache.heads] * step.table_width[0]

    for row in range(rows):
        token, member = divmod(tiles.starts[tile] + row, group)
        places[row], positions[row] = token * tiles.heads + head * group + member, step.positions[token]
        for part in range(split, min(splits, split + reach)):
            states[(places[row] * splits + part if splits > 1 else row) * size + 1] = 0.0
        query, inputs, end = queries + places[row] * cache.key_dims, staged + row * ROW_STRIDE, cache.key_dims
        while end:
            start = _stretch_before(cache, end)
            stage(inputs, query + start, end - start, query_coding)
            as_floats(inputs + STRETCH)[0] *= scale * unit
            inputs, end = inputs + QUERY_ROWS * ROW_STRIDE, start
        if bias.pair_count:
            stage_bias_inputs(bias_inputs + row * ROW_STRIDE, query, bias, head, scale)

    lowest, lead = low // BLOCK_SIZE * BLOCK_SIZE, cache.lead
    for part in range(split, min(split + reach, (high - 1) // SPAN - low // SPAN + 1)):
        span = (low // SPAN + part) * SPAN
        first, end = max(span, lowest), min(high, span + SPAN)
        count = (end - first + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE
        # Memory is read in this order: the span's keys, its values, and the next span's keys or else the next task's.
        for at in range(0, count, BLOCK_SIZE):
            page, later = _page(cache, table, head, first + at), at + lead
            ahead = _page(cache, table, head, first + later % count) + (0 if later < count else cache.values_at)
            if later < count:
                _prefetch_scales(cache, ahead)
            _score(scores + at * rows, workspace.zeros, staged, rows, cache, page, ahead, tile_code)
        for at in range(0, count, LANES):
            stored = as_floats(_page(cache, table, head, first + at) + cache.scales_at) + at % BLOCK_SIZE
            store(scales + at, load(stored, LANES), LANES)
            # Past the end, a page may hold any scales.
            of_values = load(stored + (0 if cache.mla else BLOCK_SIZE), LANES) * unit
            store(scales + (SPAN + at), where_less(lane_numbers(), end - first - at, of_values, 0.0), LANES)
        if bias.pair_count:
            add_bias_scores(scores, scales, bias_inputs, rows, bias, first, count)
        for row in range(rows):
            seen = positions[row] + 1 - first
            slope = slopes[places[row] % tiles.heads] if slopes else float32(0)
            peaks[row] = settle(scores + row * BLOCK_SIZE, rows, scales, count, seen - tiles.window, seen, cap, slope)
        share(shares, share_coding, totals, scores, rows, peaks, scales + SPAN, count)
        for at in range(0, count, BLOCK_SIZE):
            page, later = _page(cache, table, head, first + at), at + lead
            if later < count:
                ahead = _page(cache, table, head, first + later) + cache.values_at
            else:
                if first + later < high:
                    ahead = _page(cache, table, head, first + later)
                else:
                    ahead = _page(cache, next_table, (head + 1) % cache.heads, min(high - 1, lowest + later - count))
                _prefetch_scales(cache, ahead)
            steps = (min(BLOCK_SIZE, end - first - at) + 1) // 2
            _weigh(sums, workspace.zeros, shares, at, steps, rows, cache, page, ahead, tile_code, square)
        for row in range(rows):
            state = states + (places[row] * splits + part if splits > 1 else row) * size
            fold(state, peaks[row], totals[row], sums + row * PANEL, rows * PANEL, cache.value_dims)

    if splits == 1:
        for row in range(rows):
            finish(target + places[row] * cache.value_dims, states + row * size, cache.value_dims)


@kernel
def _prefetch_scales(cache: Cache, page: Stored) -> None:
    for at in range(0, 2 * BLOCK_SIZE, LANES):
        prefetch(as_floats(page + cache.scales_at) + at)


@kernel
def _stretch_before(cache: Cache, end: int) -> int:
    """Where the stretch of a key that ends at `end` begins. Latent attention's rotary channels begin one."""
    part = cache.value_dims if end > cache.value_dims else 0
    return part + (end - 1 - part) // STRETCH * STRETCH


@kernel
def _score(
    sums: Floats, zeros: Floats, queries: Stored, rows: int, cache: Cache, page: Stored, ahead: Stored, tile: Code
) -> None:
    """Queries times one page's keys, in units of its first scales. Meanwhile as much arrives from `ahead`."""
    earlier, end = zeros, cache.key_dims
    while end:
        start = _stretch_before(cache, end)
        keys, steps = page + (start + start % 2) * BLOCK_SIZE, (end - start + 1) // 2
        invoke(tile, (sums, earlier, queries, queries + STRETCH, keys, zeros, ahead + start * BLOCK_SIZE, rows, steps))
        if start == cache.value_dims:
            ratios = as_floats(page + cache.scales_at) + BLOCK_SIZE
            for at in range(0, rows * BLOCK_SIZE, LANES):
                store(sums + at, load(sums + at, LANES) * load(ratios + at % BLOCK_SIZE, LANES), LANES)
        earlier, queries, end = sums, queries + QUERY_ROWS * ROW_STRIDE, start


@kernel
def _weigh(
    sums: Floats,
    zeros: Floats,
    shares: Stored,
    first: int,
    steps: int,
    rows: int,
    cache: Cache,
    page: Stored,
    ahead: Stored,
    tile: Code,
    square: Stored,
) -> None:
    """Adds the shares from `first` on times one page's values. Meanwhile as much arrives from `ahead`."""
    for at in range(0, cache.value_dims, PANEL):
        values, target = page + (cache.values_at + at * BLOCK_SIZE), sums + at * rows
        if cache.mla:
            transpose(square, page + at * BLOCK_SIZE)
            values = square
        earlier, later = target if first else zeros, ahead + at * BLOCK_SIZE
        invoke(tile, (target, earlier, shares + first, shares + STRETCH, values, zeros, later, rows, steps))


@kernel
def merge(
    place: int, thread: int, target: Floats, dims: int, tiles: QueryTiles, workspace: Workspace, partials: Floats
) -> None:
    """Folds the spans of one query head of a step that was split."""
    state = partials + place * tiles.splits[0] * workspace.state_size
    for split in range(1, tiles.splits[0]):
        part = state + split * workspace.state_size
        fold(state, part[0], part[1], part + LANES, PANEL, dims)
    finish(target + place * dims, state, dims)
