"""LoRA's shrink and expand in one launch: B (A x) for every row that has an adapter, as an addend for the GEMM.

As in Punica's SGMV, rows are grouped by adapter. A task is one tile of TILE_ROWS such rows times one segment, which is
the run of output channels that has one A and one B. The rank-wide intermediate never leaves the thread.

Both factors are float16, in strips of LANES outputs: [strip, input, LANES]. B follows A in memory, so a task reads one
stream. Sums are float32, and a row's result does not depend on the other rows of its tile.
"""

from __future__ import annotations

from typing import NamedTuple

from trtkit.kernels.cpu.jit.language import (
    LANES,
    Floats,
    Ints,
    Longs,
    Pointer,
    Vector,
    fma,
    full,
    kernel,
    load_float16,
    prefetch,
    prefetch_for_writing,
    store,
)

TILE_ROWS = 4
PREFETCH_ITEMS = 2048  # of the factors
PREFETCH_COLUMNS = 8 * LANES  # of the target
# The words of a segment: where its A begins, where its outputs begin in the target's first row, their count, its rank.
FACTORS, START, WIDTH, RANK = range(4)
SEGMENT_WORDS = 4


class Tiles(NamedTuple):
    rows: Ints  # [tiles, TILE_ROWS]; a tile with fewer rows repeats its last
    lora_ids: Ints  # of each row, from 1


class Segments(NamedTuple):
    """All the adapters' updates of one GEMM. Each adapter's cover all its outputs, with rank 0 where it has none."""

    words: Longs  # [adapters, per_lora, SEGMENT_WORDS]
    scales: Floats  # [adapters, per_lora]
    factors: Pointer
    per_lora: int


@kernel
def shrink_and_expand(
    task: int,
    thread: int,
    target: Floats,
    outputs: int,
    source: Floats,
    stride: int,
    inputs: int,
    tiles: Tiles,
    segments: Segments,
    scratch: Floats,
    max_rank: int,
    two_chains: bool,
) -> None:
    """`scratch` is [threads, TILE_ROWS, max_rank], and `max_rank` a multiple of LANES."""
    rows = tiles.rows + task // segments.per_lora * TILE_ROWS
    index = (tiles.lora_ids[rows[0]] - 1) * segments.per_lora + task % segments.per_lora
    words, scale = segments.words + index * SEGMENT_WORDS, full(segments.scales[index])
    strip, width, rank = segments.factors + words[FACTORS], words[WIDTH], words[RANK]

    # Shrink.
    sources = _rows_of(source, rows, stride)
    first = scratch + thread * TILE_ROWS * max_rank
    shrunk = (first, first + max_rank, first + 2 * max_rank, first + 3 * max_rank)
    for column in range(0, rank, LANES):
        a, b, c, d = _multiply_strip(sources, strip, inputs, two_chains)
        _store_strip(shrunk, column, (a * scale, b * scale, c * scale, d * scale), LANES)
        strip = strip + inputs * LANES

    # Expand.
    targets = _rows_of(target + words[START], rows, outputs)
    for column in range(0, width, LANES):
        for row in targets:
            prefetch_for_writing(row + (column + PREFETCH_COLUMNS))
        _store_strip(targets, column, _multiply_strip(shrunk, strip, rank, two_chains), width - column)
        strip = strip + rank * LANES


@kernel
def _rows_of(matrix: Floats, rows: Ints, stride: int) -> tuple[Floats, ...]:
    return matrix + rows[0] * stride, matrix + rows[1] * stride, matrix + rows[2] * stride, matrix + rows[3] * stride


@kernel
def _multiply_strip(rows: tuple[Floats, ...], strip: Pointer, inputs: int, two_chains: bool) -> tuple[Vector, ...]:
    """With `two_chains`, odd inputs have sums of their own: four registers are too few to hide an FMA's latency."""
    sums: tuple[Vector, ...] = (full(0.0), full(0.0), full(0.0), full(0.0))
    odd_sums, paired = sums, inputs // 2 * 2
    if two_chains:
        for at in range(0, paired, 2):
            prefetch(strip + (at * LANES + PREFETCH_ITEMS))
            sums, odd_sums = _accumulate(sums, rows, strip, at), _accumulate(odd_sums, rows, strip, at + 1)
        sums = (sums[0] + odd_sums[0], sums[1] + odd_sums[1], sums[2] + odd_sums[2], sums[3] + odd_sums[3])
    else:
        for at in range(0, paired, 2):
            prefetch(strip + (at * LANES + PREFETCH_ITEMS))
            sums = _accumulate(_accumulate(sums, rows, strip, at), rows, strip, at + 1)
    return _accumulate(sums, rows, strip, paired) if paired < inputs else sums


@kernel
def _accumulate(sums: tuple[Vector, ...], rows: tuple[Floats, ...], strip: Pointer, at: int) -> tuple[Vector, ...]:
    weights = load_float16(strip + at * LANES)
    return (
        fma(rows[0][at], weights, sums[0]),
        fma(rows[1][at], weights, sums[1]),
        fma(rows[2][at], weights, sums[2]),
        fma(rows[3][at], weights, sums[3]),
    )


@kernel
def _store_strip(rows: tuple[Floats, ...], column: int, values: tuple[Vector, ...], count: int) -> None:
    store(rows[0] + column, values[0], count)
    store(rows[1] + column, values[1], count)
    store(rows[2] + column, values[2], count)
    store(rows[3] + column, values[3], count)
