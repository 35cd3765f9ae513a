"""Prepares a row for the scan: the causal convolution with its SiLU, L2 norms, and the heads' decays and gains."""

from __future__ import annotations

import math
from typing import NamedTuple

from trtkit.kernels.cpu.elementwise import sigmoid
from trtkit.kernels.cpu.jit.language import (
    LANES,
    Floats,
    Vector,
    exp,
    fma,
    full,
    kernel,
    lane_sum,
    load,
    magnitude,
    maximum,
    store,
    where_less,
)
from trtkit.kernels.cpu.recurrent.history import channels_at, rates_at
from trtkit.kernels.cpu.recurrent.layout import (
    REQUEST_WORDS,
    ROW_OFFSET,
    LayerStates,
    Projections,
    ScanInputs,
    Scratch,
    Shape,
    StepPlan,
)

# A row's tasks: its queries, its keys, and then runs of value heads.
QUERIES, KEYS, FIRST_VALUES = range(3)
_L2_EPS = 1e-6


class Convolution(NamedTuple):
    weights: Floats  # [conv_size, channels], the earliest position first
    bias: Floats
    first_query: int  # channels
    first_key: int
    first_value: int
    heads_per_task: int
    tasks_per_row: int


class TimeSteps(NamedTuple):
    """A head's step is the softplus of its rate plus its bias, within limits. It decays by exp(step * decay_rate)."""

    bias: Floats
    decay_rates: Floats  # negative
    least: float
    most: float


@kernel
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))


@kernel
def _softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + e), where e = exp(-|x|). That logarithm is 2 artanh(e / (2 + e)), a quick series."""
    e = exp(0.0 - magnitude(x))
    ratio = e / (2.0 + e)
    series = full(0.0)
    for odd in range(13, 0, -2):
        series = fma(series, ratio * ratio, 2.0 / odd)
    return fma(series, ratio, maximum(0.0, x))


@kernel
def _write_key(target: Floats, sums: Floats, shape: Shape, scale: float) -> None:
    """Or a query. The padding becomes zeros."""
    squares = full(0.0)
    for at in range(0, shape.key_size, LANES):
        value = silu(load(sums + at, shape.key_size - at))
        squares = fma(value, value, squares)
        store(target + at, value, LANES)
    if shape.is_delta:
        factor = full(scale / math.sqrt(lane_sum(squares) + _L2_EPS))
        for at in range(0, shape.key_size, LANES):
            store(target + at, load(target + at, LANES) * factor, LANES)


@kernel
def _write_rates(
    row: int, first_head: int, end_head: int, rates: Floats, shape: Shape, steps: TimeSteps, target: ScanInputs
) -> None:
    step_rates = rates + (shape.heads if shape.is_delta else 0)
    for head in range(first_head, end_head, LANES):
        left = end_head - head
        step = _softplus(load(step_rates + head, left) + load(steps.bias + head, left))
        step = maximum(steps.least, where_less(steps.most, step, steps.most, step))
        store(target.decays + (row * shape.heads + head), exp(step * load(steps.decay_rates + head, left)), left)
        gain = sigmoid(load(rates + head, left)) if shape.is_delta else step
        store(target.gains + (row * shape.heads + head), gain, left)


@kernel
def convolve(
    task: int,
    thread: int,
    target: ScanInputs,
    plan: StepPlan,
    shape: Shape,
    inputs: Projections,
    states: LayerStates,
    conv: Convolution,
    steps: TimeSteps,
    scratch: Scratch,
) -> None:
    row, part = task // conv.tasks_per_row, task % conv.tasks_per_row
    request = plan.requests + plan.row_requests[row] * REQUEST_WORDS
    position = row - request[ROW_OFFSET]
    first_head = (part - FIRST_VALUES) * conv.heads_per_task
    end_head = min(first_head + conv.heads_per_task, shape.heads)
    if part >= FIRST_VALUES:
        first, count = conv.first_value + first_head * shape.value_size, (end_head - first_head) * shape.value_size
    else:
        first, count = conv.first_query if part == QUERIES else conv.first_key, shape.key_heads * shape.key_size

    sums = scratch.floats + thread * scratch.stride
    for at in range(0, count, LANES):
        store(sums + at, load(conv.bias + (first + at), count - at) if conv.bias else full(0.0), LANES)
    earliest = position + 1 - shape.conv_size
    for earlier in range(max(0, earliest), position + 1):
        source = channels_at(request, earlier, shape, inputs, states) + first
        weights = conv.weights + ((earlier - earliest) * shape.channels + first)
        for at in range(0, count, LANES):
            total = fma(load(source + at, count - at), load(weights + at, count - at), load(sums + at, LANES))
            store(sums + at, total, LANES)

    if part >= FIRST_VALUES:
        values = target.values + (row * target.value_stride + first_head * shape.value_size)
        for at in range(0, count, LANES):
            store(values + at, silu(load(sums + at, LANES)), count - at)
        _write_rates(
            row, first_head, end_head, rates_at(request, position, shape, inputs, states), shape, steps, target
        )
        return
    scale = 1.0 / math.sqrt(shape.key_size) if part == QUERIES else 1.0
    for head in range(shape.key_heads):
        key = target.queries_and_keys + ((head * plan.row_count[0] + row) * 2 + part) * shape.padded_key_size
        _write_key(key, sums + head * shape.key_size, shape, scale)
