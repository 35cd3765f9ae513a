"""The RMS norm and the SiLU gate that end a recurrent layer."""

from __future__ import annotations

import math
from typing import NamedTuple

from trtkit.kernels.cpu.jit.language import LANES, Floats, fma, full, kernel, lane_sum, load, store
from trtkit.kernels.cpu.recurrent.convolution import silu
from trtkit.kernels.cpu.recurrent.layout import (
    REQUEST_WORDS,
    ROW_OFFSET,
    START,
    TOKEN_OFFSET,
    Projections,
    ScanInputs,
    StepPlan,
)


class GatedNorm(NamedTuple):
    weight: Floats
    width: int
    group_size: int  # each run of so many channels is normalized alone
    gates_first: bool  # before the norm, as in Mamba-2
    eps: float


@kernel
def gated_norm(
    row: int, thread: int, target: Floats, scanned: ScanInputs, plan: StepPlan, inputs: Projections, norm: GatedNorm
) -> None:
    request = plan.requests + plan.row_requests[row] * REQUEST_WORDS
    position = row - request[ROW_OFFSET]
    if position < request[START]:  # it was replayed
        return
    token = position + request[TOKEN_OFFSET]
    source, gates = scanned.values + row * scanned.value_stride, inputs.gates + token * inputs.stride
    target = target + token * norm.width
    for first in range(0, norm.width, norm.group_size):
        end, squares = first + norm.group_size, full(0.0)
        for at in range(first, end, LANES):
            value = load(source + at, end - at)
            gated = value * silu(load(gates + at, end - at))
            measured = gated if norm.gates_first else value
            squares = fma(measured, measured, squares)
            store(target + at, gated, end - at)
        factor = full(1.0 / math.sqrt(lane_sum(squares) / norm.group_size + norm.eps))
        for at in range(first, end, LANES):
            store(target + at, load(target + at, end - at) * factor * load(norm.weight + at, end - at), end - at)
