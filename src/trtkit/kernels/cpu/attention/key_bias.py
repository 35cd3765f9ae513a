"""Adds a key bias, which the cache leaves out, back to attention's scores in float32.

For one RoPE pair, a rotated query (x, y) times the bias (a, b) rotated by an angle is
(xa + yb) cos + (ya - xb) sin. So the scores gain a small GEMM: two inputs for each pair, against the table of angles.
"""

from __future__ import annotations

from trtkit.kernels.cpu.attention.layout import RotatedKeyBias
from trtkit.kernels.cpu.gemm.layout import K_TILE
from trtkit.kernels.cpu.jit.language import LANES, Floats, full, invoke, kernel, load, store
from trtkit.model.limits import BLOCK_SIZE


@kernel
def pack_bias_inputs(row: Floats, query: Floats, bias: RotatedKeyBias, head: int, scale: float) -> None:
    values = bias.values + 2 * head * bias.pair_count
    for pair in range(bias.pair_count):
        x, y = query[bias.pairs[pair]], query[bias.pairs[pair] + bias.half]
        a, b = values[2 * pair], values[2 * pair + 1]
        row[2 * pair], row[2 * pair + 1] = x * a + y * b, y * a - x * b
    row[K_TILE] = scale


@kernel
def add_bias_scores(
    scores: Floats, key_scales: Floats, inputs: Floats, rows: int, bias: RotatedKeyBias, first: int, count: int
) -> None:
    """For `count` positions from `first`. The keys' scales move into the scores, [pages, rows, BLOCK_SIZE]."""
    for at in range(0, count, BLOCK_SIZE):
        sums, angles = scores + at * rows, bias.angles + (first + at) * 2 * bias.pair_count
        for column in range(0, BLOCK_SIZE, LANES):
            scales = load(key_scales + (at + column), LANES)
            store(key_scales + (at + column), full(1.0), LANES)
            for place in range(column, rows * BLOCK_SIZE, BLOCK_SIZE):
                store(sums + place, load(sums + place, LANES) * scales, LANES)
        ahead = angles + BLOCK_SIZE * 2 * bias.pair_count
        trailers = inputs + K_TILE
        invoke(bias.microkernel, (sums, sums, inputs, trailers, angles, sums, ahead, rows, bias.pair_count))
