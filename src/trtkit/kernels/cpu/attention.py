"""Causal attention over KV pages in place, a span at a time.

Each span gets a softmax of its own, and spans are folded together in order. The result is the same to the bit whether
one task folds them as it goes or each is a task and `merge` folds them afterwards.
"""

from __future__ import annotations

from numpy import float32

from trtkit.kernels.cpu.coding import SMALLEST_PEAK, scale_for, stage, write_codes
from trtkit.kernels.cpu.layout import (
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
    Workspace,
)
from trtkit.kernels.cpu.rows import capped
from trtkit.kernels.cpu.vectors import (
    as_floats,
    as_ints,
    cast_like,
    exp,
    first_lane,
    fma,
    full,
    invoke,
    kernel,
    lane_maximum,
    lane_numbers,
    lane_sum,
    load,
    maximum,
    prefetch,
    store,
    transpose,
    where_less,
)
from trtkit.kernels.panels import PANEL
from trtkit.model.limits import BLOCK_SIZE

HIDDEN = -3e38  # the score of a position that a query may not see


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
    tiles.splits[0], tiles.task_count[0] = splits, tasks * splits
    tiles.merge_count[0] = step.token_count[0] * tiles.heads if splits > 1 else 0


@kernel
def _fold(state: Floats, peak: float, total: float, sums: Floats, panel_stride: int, dims: int) -> None:
    """Adds a span to a running softmax. A divisor of zero marks either as empty."""
    if total == 0:
        return
    fresh, gap = state[1] == 0, state[0] - peak
    decay = exp(-abs(gap))
    old, new = where_less(gap, 0.0, decay, 1.0), where_less(gap, 0.0, 1.0, decay)
    for at in range(0, dims, LANES):
        values, place = load(sums + (at // PANEL * panel_stride + at % PANEL), LANES), state + (LANES + at)
        store(place, values if fresh else fma(load(place, LANES), old, values * new), LANES)
    state[1] = total if fresh else first_lane(fma(state[1], old, total * new))
    state[0] = peak if fresh else max(state[0], peak)


@kernel
def _finish(target: Floats, state: Floats, dims: int) -> None:
    factor = 1.0 / full(state[1])
    for at in range(0, dims, LANES):
        store(target + at, load(state + (LANES + at), LANES) * factor, dims - at)


@kernel
def _page(cache: Cache, table: Ints, head: int, position: int) -> Stored:
    return cache.pages + (table[position // BLOCK_SIZE] * cache.block_stride + head * cache.page_stride)


@kernel
def _softmax(
    staged: Stored,
    coding: Coding,
    shares: Floats,
    scores: Floats,
    page_stride: int,
    scales: Floats,
    count: int,
    low: int,
    high: int,
    cap: float,
    slope: float,
) -> tuple[float, float]:
    """Stages one query's shares of `count` positions, of which it sees `low` to `high`.

    Returns their peak and their sum. `scales` holds the keys' scales and, SPAN further on, the values'. The latter are
    multiplied into the shares.
    """
    peaks = full(HIDDEN)
    for at in range(0, count, LANES):
        score = load(scores + (at // BLOCK_SIZE * page_stride + at % BLOCK_SIZE), LANES) * load(scales + at, LANES)
        if cap:
            score = capped(score, cap)
        if slope:
            score = fma(lane_numbers() + (at + 1 - high), slope, score)
        if at < low or at + LANES > high:
            score = where_less(lane_numbers(), low - at, HIDDEN, where_less(lane_numbers(), high - at, score, HIDDEN))
        store(shares + at, score, LANES)
        peaks = maximum(peaks, score)
    peak, totals, scaled_peaks, scaled_totals = lane_maximum(peaks), full(0.0), full(SMALLEST_PEAK), full(0.0)
    for at in range(0, count, LANES):
        score = load(shares + at, LANES)
        share = exp(score - peak)
        scaled = share * load(scales + (SPAN + at), LANES)
        if at < low or at + LANES > high:
            # What a page held before may be anything, so it is left out rather than multiplied by zero.
            share, scaled = where_less(score, HIDDEN / 2, 0.0, share), where_less(score, HIDDEN / 2, 0.0, scaled)
        store(shares + at, scaled, LANES)
        totals, scaled_peaks, scaled_totals = totals + share, maximum(scaled_peaks, scaled), scaled_totals + scaled
    scale = scale_for(lane_maximum(scaled_peaks), lane_sum(scaled_totals), coding)
    write_codes(staged, shares, count, scale, coding)
    as_floats(staged + STRETCH)[0] = scale
    return peak, lane_sum(totals)


@kernel
def attend(
    task: int,
    thread: int,
    target: Floats,
    queries: Floats,
    scale: float,
    cap: float,
    slopes: Floats,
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
    """One tile of queries against one key head: every span, or one if the step is split. `unit` is the tile code's."""
    splits, group, own = tiles.splits[0], tiles.group, thread * workspace.stride
    split, head, tile = task % splits, task // splits % cache.heads, task // splits // cache.heads
    rows, low, high = _extent(tiles, tile, step)
    staged = cast_like(as_floats(workspace.queries) + own, workspace.queries)
    shares = cast_like(as_floats(workspace.shares) + own, workspace.shares)
    square = cast_like(workspace.square + own, cache.pages)
    scores, scales, sums = workspace.scores + own, workspace.scales + own, workspace.sums + own
    peaks, totals = workspace.peaks + own, workspace.totals + own
    # For each row, its place among all the step's query heads, and its position.
    places, positions = as_ints(workspace.places + own), as_ints(workspace.places + own) + QUERY_ROWS
    states = partials + split * workspace.state_size if splits > 1 else workspace.states + own
    table = step.block_tables + tiles.requests[tile] * step.table_width[0]
    next_table = step.block_tables + tiles.requests[tile + (head + 1) // cache.heads] * step.table_width[0]

    for row in range(rows):
        token, member = divmod(tiles.starts[tile] + row, group)
        places[row], positions[row] = token * tiles.heads + head * group + member, step.positions[token]
        states[(places[row] * splits if splits > 1 else row) * workspace.state_size + 1] = 0.0
        query, inputs, end = queries + places[row] * cache.key_dims, staged + row * ROW_STRIDE, cache.key_dims
        while end:
            start = _stretch_before(cache, end)
            stage(inputs, query + start, end - start, query_coding)
            as_floats(inputs + STRETCH)[0] *= scale * unit
            inputs, end = inputs + QUERY_ROWS * ROW_STRIDE, start

    begin, lowest = (low // SPAN + split) * SPAN, low // BLOCK_SIZE * BLOCK_SIZE
    for span in range(begin, min(high, begin + SPAN) if splits > 1 else high, SPAN):
        first, end = max(span, lowest), min(high, span + SPAN)
        for position in range(first, end, BLOCK_SIZE):
            page, at = _page(cache, table, head, position), position - first
            _score(scores + at * rows, workspace.zeros, staged, rows, cache, page, tile_code)
            stored = as_floats(page + cache.scales_at)
            for lane in range(0, BLOCK_SIZE, LANES):
                store(scales + (at + lane), load(stored + lane, LANES), LANES)
                of_values = load(stored + (lane if cache.latent else BLOCK_SIZE + lane), LANES)
                store(scales + (SPAN + at + lane), of_values * unit, LANES)
        count = (end - first + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE
        for row in range(rows):
            seen = positions[row] + 1 - first
            slope = slopes[places[row] % tiles.heads] if slopes else float32(0)
            peaks[row], totals[row] = _softmax(
                shares + row * ROW_STRIDE, share_coding, workspace.row + own, scores + row * BLOCK_SIZE,
                rows * BLOCK_SIZE, scales, count, seen - tiles.window, seen, cap, slope,
            )  # fmt: skip
        for position in range(first, end, BLOCK_SIZE):
            # The keys that are read a span from now: this head's, or else the next task's.
            if position + SPAN < high:
                ahead = _page(cache, table, head, position + SPAN)
            else:
                ahead = _page(cache, next_table, (head + 1) % cache.heads, lowest + position - first)
            at, page = position - first, _page(cache, table, head, position)
            steps = (min(BLOCK_SIZE, end - position) + 1) // 2
            _weigh(sums, workspace.zeros, shares, at, steps, rows, cache, page, ahead, tile_code, square)
        for row in range(rows):
            state = states + (places[row] * splits if splits > 1 else row) * workspace.state_size
            _fold(state, peaks[row], totals[row], sums + row * PANEL, rows * PANEL, cache.value_dims)

    if splits == 1:
        for row in range(rows):
            _finish(target + places[row] * cache.value_dims, states + row * workspace.state_size, cache.value_dims)


@kernel
def _stretch_before(cache: Cache, end: int) -> int:
    """Where the stretch of a key that ends at `end` begins. Latent attention's rotary channels begin one."""
    part = cache.value_dims if end > cache.value_dims else 0
    return part + (end - 1 - part) // STRETCH * STRETCH


@kernel
def _score(sums: Floats, zeros: Floats, queries: Stored, rows: int, cache: Cache, page: Stored, tile: Code) -> None:
    """Queries times one page's keys, in units of its first scales. Meanwhile its values arrive."""
    earlier, end = zeros, cache.key_dims
    while end:
        start = _stretch_before(cache, end)
        keys, steps = page + (start + start % 2) * BLOCK_SIZE, (end - start + 1) // 2
        ahead = keys if cache.latent else keys + cache.values_at
        invoke(tile, (sums, earlier, queries, queries + STRETCH, keys, zeros, ahead, rows, steps))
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
    """Adds the shares from `first` on times one page's values. Meanwhile the keys of the page `ahead` arrive."""
    for at in range(0, 2 * BLOCK_SIZE, LANES):
        prefetch(as_floats(ahead + cache.scales_at) + at)
    for at in range(0, cache.value_dims, PANEL):
        values, target = page + (cache.values_at + at * BLOCK_SIZE), sums + at * rows
        if cache.latent:
            transpose(square, page + at * BLOCK_SIZE)
            values = square
        earlier, keys = target if first else zeros, ahead + at * BLOCK_SIZE
        invoke(tile, (target, earlier, shares + first, shares + STRETCH, values, zeros, keys, rows, steps))


@kernel
def merge(
    place: int, thread: int, target: Floats, dims: int, tiles: QueryTiles, workspace: Workspace, partials: Floats
) -> None:
    """Folds the spans of one query head of a step that was split."""
    state = partials + place * tiles.splits[0] * workspace.state_size
    for split in range(1, tiles.splits[0]):
        part = state + split * workspace.state_size
        _fold(state, part[0], part[1], part + LANES, PANEL, dims)
    _finish(target + place * dims, state, dims)
