"""The recurrence itself. With S a head's matrix, each token does:

    S = decay * S + key ⊗ update;  output = query · S

In Mamba-2 the update is gain * value. By the delta rule it is gain * (value - decay * key · S), with the old S.

A task takes one strip of S through all of a request's rows. The strip stays in the L1 cache meanwhile, so memory sees
one read and one write of each state in a step. The chunked form would multiply about as much, and round differently for
each way of dividing a prompt into steps. This gives the same bits for all of them.
"""

from __future__ import annotations

from trtkit.kernels.cpu.jit.language import (
    LANES,
    Floats,
    Vector,
    copy,
    flush_subnormals,
    fma,
    full,
    kernel,
    load,
    prefetch,
    restore_float_mode,
    store,
)
from trtkit.kernels.cpu.recurrent.layout import (
    END,
    END_STORE,
    FIRST_STORE,
    POSITION,
    REQUEST_WORDS,
    ROW_OFFSET,
    SOURCE,
    LayerStates,
    ScanInputs,
    Scratch,
    Shape,
    StepPlan,
)

_ROWS_AHEAD = 2  # of values, which lie too far apart for the processor to prefetch


@kernel
def _recall(strip: Floats, key: Floats, size: int) -> Vector:
    """key · S. Even and odd rows have sums of their own, here and below, so that no sum waits for the one before."""
    even, odd = full(0.0), full(0.0)
    for at in range(0, size, 2):
        even = fma(load(strip + at * LANES, LANES), key[at], even)
        odd = fma(load(strip + (at + 1) * LANES, LANES), key[at + 1], odd)
    return even + odd


@kernel
def _update_row(
    target: Floats, source: Floats, ahead: Floats, at: int, key: Floats, decay: Vector, update: Vector
) -> Vector:
    prefetch(ahead + at * LANES)
    row = fma(update, key[at], load(source + at * LANES, LANES) * decay)
    store(target + at * LANES, row, LANES)
    return row


@kernel
def _mamba_step(target: Floats, source: Floats, query: Floats, size: int, decay: Vector, update: Vector) -> Vector:
    key, ahead = query + size, source + size * LANES
    even, odd = full(0.0), full(0.0)
    for at in range(0, size, 2):
        even = fma(_update_row(target, source, ahead, at, key, decay, update), query[at], even)
        odd = fma(_update_row(target, source, ahead, at + 1, key, decay, update), query[at + 1], odd)
    return even + odd


@kernel
def _delta_step(
    target: Floats, source: Floats, query: Floats, size: int, decay: Vector, update: Vector
) -> tuple[Vector, Vector]:
    """The output, and `_recall` for the next row's key, while the strip passes through the registers anyway."""
    key, next_key, ahead = query + size, query + 3 * size, source + size * LANES
    even, odd, next_even, next_odd = full(0.0), full(0.0), full(0.0), full(0.0)
    for at in range(0, size, 2):
        row = _update_row(target, source, ahead, at, key, decay, update)
        even, next_even = fma(row, query[at], even), fma(row, next_key[at], next_even)
        row = _update_row(target, source, ahead, at + 1, key, decay, update)
        odd, next_odd = fma(row, query[at + 1], odd), fma(row, next_key[at + 1], next_odd)
    return even + odd, next_even + next_odd


@kernel
def scan(
    task: int,
    thread: int,
    inputs: ScanInputs,
    plan: StepPlan,
    shape: Shape,
    states: LayerStates,
    skips: Floats,
    zeros: Floats,
    scratch: Scratch,
) -> None:
    """`skips` is Mamba-2's D: each head's output gains so much of its value. `zeros` is a strip of an empty state."""
    request = plan.requests + task // (shape.heads * shape.strips) * REQUEST_WORDS
    strip = task % (shape.heads * shape.strips)
    head, column = strip // shape.strips, strip % shape.strips * LANES
    size, columns, offset = shape.padded_key_size, shape.value_size - column, request[ROW_OFFSET]
    key_head = head // (shape.heads // shape.key_heads)
    query = inputs.queries_and_keys + (key_head * plan.row_count[0] + request[POSITION] + offset) * 2 * size
    in_first_slot, in_scratch = states.matrices + strip * size * LANES, scratch.floats + thread * scratch.stride
    source = in_first_slot + request[SOURCE] * states.stride if request[POSITION] else zeros
    next_store, end_store = request[FIRST_STORE], request[END_STORE]

    # A state that gets no input decays into subnormals, and stays there.
    mode = flush_subnormals()
    recalled = _recall(source, query + size, size) if shape.is_delta else full(0.0)
    for row in range(request[POSITION] + offset, request[END] + offset):
        target, position = in_scratch, row + 1 - offset
        if next_store < end_store and plan.store_positions[next_store] == position:
            target = in_first_slot + plan.store_slots[next_store] * states.stride
            next_store += 1
        place = inputs.values + (row * inputs.value_stride + head * shape.value_size + column)
        prefetch(place + _ROWS_AHEAD * inputs.value_stride)
        value = load(place, columns)
        decay, gain = full(inputs.decays[row * shape.heads + head]), inputs.gains[row * shape.heads + head]
        if shape.is_delta:
            output, recalled = _delta_step(target, source, query, size, decay, (value - recalled * decay) * gain)
        else:
            output = fma(value, skips[head], _mamba_step(target, source, query, size, decay, value * gain))
        store(place, output, columns)
        while next_store < end_store and plan.store_positions[next_store] == position:
            copy(in_first_slot + plan.store_slots[next_store] * states.stride, target, size * LANES)
            next_store += 1
        source, query = target, query + 2 * size
    restore_float_mode(mode)
