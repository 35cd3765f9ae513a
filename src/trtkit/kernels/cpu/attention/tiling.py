"""Cuts a step's attention into tasks: by query tile and KV head, and where those are few, by partition (split-KV)."""

from __future__ import annotations

from trtkit.kernels.cpu.attention.layout import PARTITION, QUERY_ROWS, QueryTiles
from trtkit.kernels.cpu.jit.language import kernel
from trtkit.kernels.cpu.records import BatchBuffers


@kernel
def extent_of(tiles: QueryTiles, tile: int, batch: BatchBuffers) -> tuple[int, int, int]:
    """A tile's number of rows, and the range of positions that any of them sees."""
    start = tiles.starts[tile]
    rows = min(QUERY_ROWS, batch.query_starts[tiles.requests[tile] + 1] * tiles.group - start)
    low = max(0, batch.positions[start // tiles.group] + 1 - tiles.window)
    high = batch.positions[(start + rows - 1) // tiles.group] + 1
    return rows, low, high


@kernel
def partition_count(low: int, high: int) -> int:
    return (high - 1) // PARTITION - low // PARTITION + 1


@kernel
def plan_tiles(
    _: int, thread: int, tiles: QueryTiles, batch: BatchBuffers, enough_tasks: int, max_split_tokens: int
) -> None:
    """Fills `tiles`. With fewer than `enough_tasks`, threads would be unevenly busy, so the tiles are split."""
    tile_count, most_partitions = 0, 1
    for request in range(batch.request_count[0]):
        first, last = batch.query_starts[request], batch.query_starts[request + 1]
        for start in range(first * tiles.group, last * tiles.group, QUERY_ROWS):
            tiles.requests[tile_count], tiles.starts[tile_count] = request, start
            _rows, low, high = extent_of(tiles, tile_count, batch)
            most_partitions = max(most_partitions, partition_count(low, high))
            tile_count += 1

    unsplit_tasks = tile_count * tiles.heads // tiles.group
    splits = most_partitions if unsplit_tasks < enough_tasks and batch.token_count[0] <= max_split_tokens else 1
    per_task = max(1, splits * unsplit_tasks // max(1, 2 * enough_tasks)) if splits > 1 else most_partitions
    tiles.splits[0] = splits
    tiles.partitions_per_task[0] = per_task
    tiles.task_count[0] = unsplit_tasks * ((splits + per_task - 1) // per_task)
    tiles.merge_count[0] = batch.token_count[0] * tiles.heads if splits > 1 else 0
