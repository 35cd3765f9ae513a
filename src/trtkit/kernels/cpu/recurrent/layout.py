"""The named tuples that the kernels of a recurrent layer share.

A layer works on *rows*. A request's rows are the tokens that it replays, and then its tokens in the step.
"""

from __future__ import annotations

from typing import NamedTuple

from trtkit.kernels.cpu.jit.language import Floats, Ints, Longs

# The words of a request in `StepPlan.requests`. The first four are those of its `StateStep`.
SLOT, SOURCE, POSITION, SETTLED = range(4)
START, END = range(4, 6)  # the positions of its tokens in the step
TOKEN_OFFSET, ROW_OFFSET = range(6, 8)  # added to a position, they give its token in the batch and its row
FIRST_STORE, END_STORE = range(8, 10)  # its part of `store_positions` and `store_slots`
REQUEST_WORDS = 10


class StepPlan(NamedTuple):
    requests: Ints  # [requests, REQUEST_WORDS]
    store_positions: Ints
    store_slots: Ints
    row_requests: Ints  # [rows]: whose each is
    row_count: Longs


class Shape(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    conv_size: int
    channels: int  # of the convolution
    padded_key_size: int  # to whole vectors
    strips: int  # of LANES columns, in a head's matrix
    is_delta: bool  # Gated DeltaNet, and not Mamba-2


class Projections(NamedTuple):
    """What the layer's GEMMs made of the step's tokens. Each pointer is to the first token's part of some wider row."""

    channels: Floats  # the convolution's input
    gates: Floats  # z
    stride: int  # of both
    rates: Floats  # [b | a], or dt
    rate_count: int
    rate_stride: int


class LayerStates(NamedTuple):
    """One layer's part of the first slot."""

    # [heads, strips, padded_key_size, LANES]. Columns do not depend on each other, so a strip is a task.
    matrices: Floats
    windows: Floats  # [conv_size - 1, channels]: the convolution's latest inputs, in a ring by position
    stride: int  # of both, from slot to slot
    tentative: Floats  # [MAX_TENTATIVE_TOKENS, channels + rate_count], in a ring by position
    tentative_stride: int


class ScanInputs(NamedTuple):
    queries_and_keys: Floats  # [key_heads, rows, 2, padded_key_size], so that a head reads one stream
    values: Floats  # [rows, value_stride]; the scan leaves its outputs in their place
    value_stride: int
    decays: Floats  # [rows, heads]: what the state is multiplied by
    gains: Floats  # [rows, heads]: what its update is multiplied by, β or the time step


class Scratch(NamedTuple):
    floats: Floats  # [threads, stride]
    stride: int
