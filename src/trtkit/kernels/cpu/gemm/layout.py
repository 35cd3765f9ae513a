"""How a GEMM's operands lie in memory.

Weights are in panels of PANEL output channels (see `trtkit.kernels.panels`). Inputs are packed for the microkernel, as
in BLIS: the K dimension is cut into K tiles, and each row of a K tile is quantized with a scale of its own.

    packed row: | K_TILE codes | float32 scale | int32 Winograd correction | padding to ROW_STRIDE |

The scale and the correction are the row's trailer.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from trtkit.kernels.cpu.jit.language import Address, Bytes, Codes, Floats, Ints, Longs

K_TILE = 256
ROW_STRIDE = K_TILE + 32
GROUP_ROWS = 64  # rows that pass over a panel while it is in the processor's cache

# A few rows wait for memory, which some cores read faster in several streams than in one. There a task takes a bundle
# of panels that lie apart, and the microkernel prefetches from each in turn. Elsewhere a bundle is one panel.
FEW_ROWS = 4
BUNDLE_PANELS = 8
BUNDLE_SPLITS = 4  # more rows wait for arithmetic, and smaller tasks keep the threads even
# The words that tell a microkernel where to prefetch: how many streams, which is next, and the address in each.
STREAM_COUNT, STREAM_TURN, FIRST_STREAM = range(3)
ADDRESS_WORDS = 4 * BUNDLE_PANELS  # in whole cache lines

NO_INTS = np.empty(0, np.int32)

MIN_AMAX = 1e-16  # keeps the inverse of a scale finite, and the squares that matter above zero
MAX_WEIGHT_CODE = 2**13  # of a quantized 16-bit weight, or of a value in a 16-bit KV cache
MAX_WEIGHT_NORM = 2**15  # the L2 norm of such a weight's codes, over one K tile of one output channel


class QuantParams(NamedTuple):
    """How values become codes. A dynamic scale is the least that keeps the codes within both bounds."""

    max_code: float
    max_norm: float = math.inf  # keeps the microkernel's int32 sums from overflowing
    is_l2: bool = False  # the norm is L2, and not L1
    static_scale: float = 0.0  # unless 0, this is the scale, and codes saturate at `max_code`
    to_fp8: bool = False


class RowGroups(NamedTuple):
    """The rows of a grouped GEMM, sorted by the matrix of a stack that they meet, in groups of at most GROUP_ROWS."""

    order: Ints  # the row at each sorted place
    places: Ints  # each row's sorted place
    owners: Ints  # the group at each sorted place
    starts: Ints  # each group's first place, then the number of rows
    matrices: Ints  # each group's matrix
    row_count: Longs
    splits: Longs  # the tasks that a bundle is cut into
    split_count: Longs  # `splits` for each group
    rows_per_token: int


class Bundles(NamedTuple):
    """The panels are cut into even regions, and each region into `stride` bundles of every `stride`-th panel."""

    regions: int
    stride: int
    in_turn: bool  # whether a few rows prefetch all of a bundle's panels in turn
    # [regions, ADDRESS_WORDS]: the size of each region's first bundle in the next GEMM, or 0, and its panels' addresses
    following: Longs


class GemmScratch(NamedTuple):
    sums: Floats  # [threads, BUNDLE_PANELS, GROUP_ROWS, PANEL]
    zeros: Floats  # [GROUP_ROWS, PANEL]
    addresses: Longs  # [threads, ADDRESS_WORDS]: the microkernel's streams, and then where each panel begins


class PackedInputs(NamedTuple):
    rows: Codes  # [group, K tile, row of the group, ROW_STRIDE]
    width: int  # K


class Epilogue(NamedTuple):
    activation: int
    gated: bool  # the activation is multiplied by `up x`
    swiglu_limit: float
    swiglu_alpha: float
    softcap: float  # or 0


class Addend(NamedTuple):
    """What the epilogue adds after the scales and the bias, and before the activation. All null for nothing."""

    values: Floats = None  # [rows, outputs], by unsorted row
    up_values: Floats = None  # the same for `up`, in a gated GEMM
    marks: Ints = NO_INTS  # [rows]: a row whose mark is 0 gets nothing, and its values are not read


class PanelMatrix(NamedTuple):
    """A matrix, or a stack of them, in panels."""

    values: Bytes
    scales: Floats  # for each output channel, or null
    factor: float  # multiplies the scales
    bias: Floats
    pair_bytes: int  # of a panel, for each pair of inputs
    microkernel: Address
    rounders: Floats  # [panels, PANEL]: ROUNDER times the scales, for a microkernel that needs them
