"""Kernels that treat one row at a time: embeddings, norms, and the weighted sum of experts."""

from __future__ import annotations

import math
from typing import Any

from trtkit.kernels.cpu.jit.vectors import (
    Vector,
    exp,
    fma,
    full,
    kernel,
    lane_numbers,
    lane_sum,
    load,
    store,
    where_less,
)
from trtkit.kernels.cpu.records import LANES, Floats, Norm, Step
from trtkit.kernels.panels import PANEL


@kernel
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@kernel
def capped(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)."""
    return cap - 2.0 * cap / (1.0 + exp(x * (2.0 / cap)))


@kernel
def normalize(target: Floats, source: Floats, width: int, norm: Norm) -> None:
    mean = full(0.0)
    if norm.bias:
        for at in range(0, width, LANES):
            mean += load(source + at, width - at)
        mean = full(lane_sum(mean) / width)
    squares = full(0.0)
    for at in range(0, width, LANES):
        centred = load(source + at, width - at) - mean
        if width - at < LANES:
            centred = where_less(lane_numbers(), width - at, centred, 0.0)
        squares = fma(centred, centred, squares)
    factor = full(1.0 / math.sqrt(lane_sum(squares) / width + norm.eps))
    for at in range(0, width, LANES):
        left = width - at
        value = (load(source + at, left) - mean) * factor * load(norm.weight + at, left)
        store(target + at, value + load(norm.bias + at, left) if norm.bias else value, left)


@kernel
def embed(
    row: int, thread: int, target: Floats, table: Any, step: Step, by_position: bool, scale: float, width: int
) -> None:
    """Writes a token's embedding, or adds its position's."""
    index = step.positions[row] if by_position else step.tokens[row]
    source = table + (index // PANEL * ((width + 1) // 2) * PANEL + index % PANEL) * 2
    target = target + row * width
    for at in range(width):
        value = source[(at >> 1) * 2 * PANEL + (at & 1)] * scale
        target[at] = target[at] + value if by_position else value


@kernel
def add_norm(
    row: int,
    thread: int,
    normed: Floats,
    total: Floats,
    residual: Floats,
    first: Floats,
    second: Floats,
    third: Floats,
    scale: float,
    width: int,
    norm: Norm,
) -> None:
    """Adds the updates that are given to the residual, and takes the norm while the row is in the cache."""
    start = row * width
    if first:
        for at in range(start, start + width, LANES):
            left = start + width - at
            update = load(first + at, left)
            if second:
                update += load(second + at, left)
            if third:
                update += load(third + at, left)
            store(total + at, fma(update, scale, load(residual + at, left)), left)
    normalize(normed + start, (total if first else residual) + start, width, norm)


@kernel
def mix(
    row: int, thread: int, target: Floats, source: Floats, shares: Floats, count: int, gated: bool, width: int
) -> None:
    """The sum of `count` neighbouring rows, each times its share or, if `gated`, times the sigmoid of it."""
    for at in range(0, width, LANES):
        total = full(0.0)
        for part in range(row * count, (row + 1) * count):
            share = full(shares[part])
            total = fma(load(source + (part * width + at), width - at), sigmoid(share) if gated else share, total)
        store(target + (row * width + at), total, width - at)
