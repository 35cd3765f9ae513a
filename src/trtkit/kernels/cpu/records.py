"""The sizes and records that the kernels share with the code that calls them.

A record holds NumPy arrays on the Python side. A kernel sees each as a pointer to its first item, and None or an
empty array as null.
"""

from __future__ import annotations

import math
import mmap
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trtkit.errors import TrtkitError

Floats: TypeAlias = Any  # float32
Stored: TypeAlias = Any  # codes or float32, as `formats` chooses
Ints: TypeAlias = Any  # int32
Longs: TypeAlias = Any  # int64
Bytes: TypeAlias = Any
Code: TypeAlias = Any  # a routine on the Python side, its address in a kernel

LANES = 16  # float32 values in a kernel's vector, which LLVM spreads over as many registers as it takes
CACHE_LINE = 64
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits
SMALLEST_PEAK = 1e-16  # keeps the inverse of a scale finite, and the squares that matter above zero

# A staged row is a stretch of inputs, and then its trailer: their float32 scale and their int32 excess.
STRETCH = 256
ROW_STRIDE = STRETCH + 32
LARGEST_WEIGHT = 2**13  # as a code: of a 16-bit weight, or of a value in a 16-bit KV cache
WEIGHT_NORM = 2**15  # the most that the codes of a stretch of 16-bit weights have
GROUP_ROWS = 64  # rows that pass over a panel while it is in the cache

QUERY_ROWS = 32  # queries that pass over a page while it is in the cache
SPAN = STRETCH  # positions under one softmax. Spans begin at multiples of this, so no result depends on the batch.

ACTIVATIONS = ("none", "silu", "gelu", "gelu_tanh", "relu")
NO_ACTIVATION, SILU, GELU, GELU_TANH, RELU = range(len(ACTIVATIONS))


class Step(NamedTuple):
    """A `Batch`, in memory that stays in place."""

    tokens: Ints
    positions: Ints
    cache_slots: Ints
    query_starts: Ints
    block_tables: Ints
    logit_rows: Ints
    token_count: Longs
    request_count: Longs
    logit_count: Longs
    table_width: Longs


class Groups(NamedTuple):
    """Rows sorted by the matrix of a stack that they meet, in groups of at most GROUP_ROWS."""

    order: Ints  # the row at each sorted place
    owners: Ints  # the group at each sorted place
    starts: Ints  # each group's first place, then the number of rows
    matrices: Ints  # each group's matrix
    row_count: Longs
    group_count: Longs
    each: int  # rows for each token


class Coding(NamedTuple):
    """How values become codes. Their scale is the least that keeps the codes within `peak` and `size`."""

    peak: float
    size: float = math.inf  # of the sum of their magnitudes, or of their Euclidean norm
    by_norm: bool = False
    scale: float = 0.0  # unless 0, this is the scale, and codes saturate at `peak`
    to_fp8: bool = False


class Matrix(NamedTuple):
    """A stack of matrices in panels."""

    values: Bytes
    scales: Floats
    factor: float  # multiplies the scales
    bias: Floats
    item_size: int
    tile: Code
    rounders: Floats  # [panels, PANEL]: ROUNDER times the scales, for a tile that needs them


class Staged(NamedTuple):
    """The inputs of a product, as [group, stretch, row, ROW_STRIDE]."""

    rows: Stored
    width: int


class Router(NamedTuple):
    choice_bias: Floats
    experts: int
    top_k: int
    groups: int
    top_groups: int
    by_sigmoid: bool
    normalize: bool
    scale: float
    scratch_stride: int


class Norm(NamedTuple):
    weight: Floats
    bias: Floats  # with a bias it is a layer norm, without one an RMS norm
    eps: float


class Rotation(NamedTuple):
    table: Floats
    dims: int
    interleaved: bool


class Smoothing(NamedTuple):
    """A `LayerCache`'s key factors and key bias, [KV heads, channels]. Either may be null."""

    factors: Floats
    bias: Floats


class TurningBias(NamedTuple):
    """The part of a key bias that RoPE turns, which attention adds back to the scores. It may have no pairs."""

    pair_count: int  # of the RoPE pairs in which some head has a bias
    pairs: Ints  # the first channel of each, in a rotated query
    half: int  # from there to the second
    values: Floats  # [KV heads, pair_count, 2], smoothed as the keys are
    angles: Floats  # a matrix in panels: for each position, the cosine and the sine of each pair
    tile: Code  # for float32


class Cache(NamedTuple):
    """One layer's pages. A page is one head's share of a block, with a scale for each token.

    It holds keys [pairs of channels, BLOCK_SIZE, 2], values [panels, pairs of tokens, PANEL, 2], and then the float32
    scales of each, so a tile reads both as it reads weights. Every code is finite, whatever the page held before.

    Latent attention's values are the compressed channels of its keys. The rotary channels follow from an even place,
    and the second scale is theirs, as a multiple of the first.
    """

    pages: Stored
    block_stride: int
    page_stride: int
    values_at: int
    scales_at: int
    heads: int
    key_dims: int
    value_dims: int
    mla: bool
    lead: int  # how many positions ahead its pages are prefetched


class QueryTiles(NamedTuple):
    """A step's attention, cut into tasks. A tile is up to QUERY_ROWS of a request's (token, head in group) pairs."""

    requests: Ints
    starts: Ints
    splits: Longs  # above 1, each span of a tile has a result of its own, and a later stage merges them
    reach: Longs  # spans in a task
    task_count: Longs
    merge_count: Longs
    heads: int
    group: int  # query heads that share a key head
    window: int  # positions that a query sees, itself included


class Workspace(NamedTuple):
    """Attention's scratch memory. The arrays begin in thread 0's share, and each thread's lies `stride` further on."""

    queries: Stored  # staged: [stretches, QUERY_ROWS, ROW_STRIDE]
    shares: Stored  # staged: [rows, ROW_STRIDE]
    bias_inputs: Floats  # staged: [rows, ROW_STRIDE]
    scores: Floats  # [pages of a span, rows, BLOCK_SIZE]
    row: Floats  # one token's key and its codes
    scales: Floats  # [2, SPAN]
    places: Floats  # [2, QUERY_ROWS] of int32
    peaks: Floats  # [rows]
    totals: Floats  # [rows]
    sums: Floats  # [panels, rows, PANEL]
    states: Floats  # [rows, state_size]: the highest score, the softmax's divisor, and from LANES on the values
    square: Floats  # [PANEL, PANEL] of the cache's type
    zeros: Floats  # [QUERY_ROWS, PANEL], for all threads
    stride: int  # in float32 values
    state_size: int


def rounded_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def reserve(count: int, dtype: DTypeLike = np.float32, huge_pages: bool = False) -> NDArray[Any]:
    """Zeros on a page boundary, which take memory only as they are touched."""
    size = max(count, 1) * np.dtype(dtype).itemsize
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise TrtkitError(
            f"Cannot reserve {size / 2**30:.1f} GiB of memory. Use a smaller KV cache or a smaller max_num_tokens."
        ) from error
    if huge_pages:
        with suppress(AttributeError, OSError):  # only some builds of Linux have them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype)
