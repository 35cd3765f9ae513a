"""Kernels that treat one row at a time: embeddings, norms, activations, gates, and the weighted sum of experts."""

from __future__ import annotations

import math
from typing import NamedTuple

from trtkit.kernels.cpu.jit.language import (
    LANES,
    Floats,
    Pointer,
    Vector,
    exp,
    fma,
    full,
    kernel,
    lane_numbers,
    lane_sum,
    load,
    magnitude,
    maximum,
    store,
    where_less,
)
from trtkit.kernels.cpu.records import BatchBuffers, Columns, NormParams
from trtkit.kernels.panels import PANEL

NO_ACTIVATION, SILU, GELU, GELU_TANH, RELU, RELU2, CLAMPED_SWIGLU, SIGMOID = range(8)
ACTIVATIONS = {
    "silu": SILU, "gelu": GELU, "gelu_tanh": GELU_TANH, "relu": RELU, "relu2": RELU2, "clamped_swiglu": CLAMPED_SWIGLU,
}  # fmt: skip
TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


class Updates(NamedTuple):
    """What is added to a residual: `scale` times the sum of up to three buffers. The absent ones are null, and last."""

    first: Floats
    second: Floats
    third: Floats
    scale: float


@kernel
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@kernel
def softcapped(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)."""
    return cap - 2.0 * cap / (1.0 + exp(x * (2.0 / cap)))


@kernel
def activate(x: Vector, activation: int) -> Vector:
    if activation == SILU or activation == GELU_TANH:  # noqa: SIM109 (numba's `in` is slow to compile)
        slope = x if activation == SILU else x * fma(x * x, 0.044715 * TANH_SLOPE, TANH_SLOPE)
        return x / (1.0 + exp(0.0 - slope))
    if activation == GELU:
        # Abramowitz and Stegun's 7.1.26, which gives erfc to 1.5e-7.
        t = 1.0 / fma(magnitude(x), 0.3275911 / math.sqrt(2.0), 1.0)
        series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
        tail = 0.5 * t * series * exp(-0.5 * x * x)
        return x * where_less(x, 0.0, tail, 1.0 - tail)
    if activation == RELU2:
        return maximum(0.0, x) * x
    return maximum(0.0, x) if activation == RELU else x


@kernel
def clamped_swiglu(gate: Vector, up: Vector, limit: float, alpha: float) -> Vector:
    """As `FfnSpec` defines it. A NaN stays one."""
    gate, up = where_less(limit, gate, limit, gate), where_less(limit, up, limit, maximum(-limit, up))
    return gate * sigmoid(gate * alpha) * (up + 1.0)


@kernel
def normalize(target: Floats, source: Floats, width: int, norm: NormParams) -> None:
    mean = full(0.0)
    if norm.centered:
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
    row: int,
    thread: int,
    target: Floats,
    table: Pointer,
    batch: BatchBuffers,
    by_position: bool,
    scale: float,
    width: int,
) -> None:
    """Writes a token's embedding, or adds its position's. `table` is in panels, as a tied head needs it."""
    index = batch.positions[row] if by_position else batch.tokens[row]
    source = table + (index // PANEL * ((width + 1) // 2) * PANEL + index % PANEL) * 2
    target = target + row * width
    for at in range(width):
        value = source[(at >> 1) * 2 * PANEL + (at & 1)] * scale
        target[at] = target[at] + value if by_position else value


@kernel
def _add_updates(total: Floats, residual: Floats, updates: Updates, factor: float, start: int, width: int) -> None:
    for at in range(start, start + width, LANES):
        left = start + width - at
        update = load(updates.first + at, left) if updates.first else full(0.0)
        if updates.second:
            update += load(updates.second + at, left)
        if updates.third:
            update += load(updates.third + at, left)
        store(total + at, fma(update, updates.scale, load(residual + at, left)) * factor, left)


@kernel
def add(row: int, thread: int, total: Floats, residual: Floats, updates: Updates, factor: float, width: int) -> None:
    """`(residual + updates) * factor`."""
    _add_updates(total, residual, updates, factor, row * width, width)


@kernel
def add_norm(
    row: int,
    thread: int,
    normed: Floats,
    total: Floats,
    residual: Floats,
    updates: Updates,
    width: int,
    norm: NormParams,
) -> None:
    """Adds any updates to the residual, and takes the norm while the row is in the cache."""
    start = row * width
    if updates.first:
        _add_updates(total, residual, updates, 1.0, start, width)
    normalize(normed + start, (total if updates.first else residual) + start, width, norm)


@kernel
def norm_columns(row: int, thread: int, normed: Floats, source: Columns, width: int, norm: NormParams) -> None:
    normalize(normed + row * width, source.start + row * source.stride, width, norm)


@kernel
def apply_gate(
    row: int, thread: int, target: Floats, values: Columns, gates: Columns, activation: int, width: int
) -> None:
    """`values * activation(gates)`. The target may be where the values are."""
    for at in range(0, width, LANES):
        left = width - at
        gate = load(gates.start + (row * gates.stride + at), left)
        gate = sigmoid(gate) if activation == SIGMOID else activate(gate, activation)
        store(target + (row * width + at), load(values.start + (row * values.stride + at), left) * gate, left)


@kernel
def weighted_sum(
    row: int, thread: int, target: Floats, source: Floats, weights: Floats, count: int, by_sigmoid: bool, width: int
) -> None:
    """The sum of `count` neighbouring rows, each times its routing weight, or times the sigmoid of that."""
    for at in range(0, width, LANES):
        total = full(0.0)
        for part in range(row * count, (row + 1) * count):
            weight = full(weights[part])
            values = load(source + (part * width + at), width - at)
            total = fma(values, sigmoid(weight) if by_sigmoid else weight, total)
        store(target + (row * width + at), total, width - at)
