"""Finds a layer's inputs at any recent position, and keeps those that later steps will need."""

from __future__ import annotations

from trtkit.kernels.batch import MAX_TENTATIVE_TOKENS
from trtkit.kernels.cpu.jit.language import Floats, Ints, copy, kernel
from trtkit.kernels.cpu.recurrent.layout import (
    END,
    END_STORE,
    FIRST_STORE,
    POSITION,
    REQUEST_WORDS,
    SETTLED,
    SLOT,
    SOURCE,
    START,
    TOKEN_OFFSET,
    LayerStates,
    Projections,
    Shape,
    StepPlan,
)


@kernel
def _in_window(slot: int, position: int, shape: Shape, states: LayerStates) -> Floats:
    return states.windows + (slot * states.stride + position % (shape.conv_size - 1) * shape.channels)


@kernel
def _in_tentative(slot: int, position: int, width: int, states: LayerStates) -> Floats:
    return states.tentative + (slot * states.tentative_stride + position % MAX_TENTATIVE_TOKENS * width)


@kernel
def channels_at(request: Ints, position: int, shape: Shape, inputs: Projections, states: LayerStates) -> Floats:
    if position >= request[START]:
        return inputs.channels + (position + request[TOKEN_OFFSET]) * inputs.stride
    if position >= request[POSITION]:
        return _in_tentative(request[SLOT], position, shape.channels + inputs.rate_count, states)
    return _in_window(request[SOURCE], position, shape, states)


@kernel
def rates_at(request: Ints, position: int, shape: Shape, inputs: Projections, states: LayerStates) -> Floats:
    if position >= request[START]:
        return inputs.rates + (position + request[TOKEN_OFFSET]) * inputs.rate_stride
    return _in_tentative(request[SLOT], position, shape.channels + inputs.rate_count, states) + shape.channels


@kernel
def keep_inputs(
    index: int, thread: int, plan: StepPlan, shape: Shape, inputs: Projections, states: LayerStates
) -> None:
    """For one request: the window of each state that it stores, and then its tentative tokens."""
    request = plan.requests + index * REQUEST_WORDS
    for store in range(request[FIRST_STORE], request[END_STORE]):
        end, slot = plan.store_positions[store], plan.store_slots[store]
        first = max(0, end + 1 - shape.conv_size)
        if slot == request[SOURCE]:  # its ring has the earlier ones already
            first = max(first, request[POSITION])
        for position in range(first, end):
            source = channels_at(request, position, shape, inputs, states)
            copy(_in_window(slot, position, shape, states), source, shape.channels)
    for position in range(max(request[SETTLED], request[START]), request[END]):
        target = _in_tentative(request[SLOT], position, shape.channels + inputs.rate_count, states)
        token = position + request[TOKEN_OFFSET]
        copy(target, inputs.channels + token * inputs.stride, shape.channels)
        copy(target + shape.channels, inputs.rates + token * inputs.rate_stride, inputs.rate_count)
