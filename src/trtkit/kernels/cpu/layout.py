"""The sizes and records that the kernels share with the code that calls them.

A record holds NumPy arrays on the Python side. A kernel sees each as a pointer to its first item, and None or an
empty array as null.
"""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trtkit.errors import TrtkitError
from trtkit.kernels.panels import PANEL
from trtkit.model.kv_cache import AUTO_KV, KvFormat
from trtkit.model.limits import BLOCK_SIZE
from trtkit.model.spec import ModelSpec

Floats: TypeAlias = Any  # float32
Stored: TypeAlias = Any  # int16 codes, or float32 in the KV cache of a model that `needs_float32`
Ints: TypeAlias = Any  # int32
Longs: TypeAlias = Any  # int64
Bytes: TypeAlias = Any
Code: TypeAlias = Any  # a routine on the Python side, its address in a kernel

LANES = 16  # float32 values in a kernel's vector, which LLVM spreads over as many registers as it takes
CACHE_LINE = 64
LARGEST_CODE = 32767

# Inputs of a row that share one scale when rounded to 16 bits. With INT8 weights a 32-bit sum holds 512 such products.
STRETCH = 256
GROUP_ROWS = 64  # rows that pass over a panel while it is in the cache

QUERY_ROWS = 32  # queries that pass over a page while it is in the cache
SPAN = 256  # positions under one softmax. Spans begin at multiples of this, so no result depends on the batch.
SPAN_STRIDE = SPAN + LANES  # a power of two would crowd the rows into a few cache sets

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


class Matrix(NamedTuple):
    """A stack of matrices in panels."""

    values: Bytes
    scales: Floats
    bias: Floats
    item_size: int
    tile: Code


class Staged(NamedTuple):
    """The inputs of a product, as [group, stretch, row, STRETCH]."""

    values: Bytes
    scales: Floats  # [group, stretch, row], where the values are 16-bit codes
    item_size: int
    width: int
    fp8_scale: float  # unless 0, the inputs are rounded to e4m3 in units of this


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


class Cache(NamedTuple):
    """One layer's pages. A page is one head's share of a block, with a scale for each token.

    It holds keys [key_dims, BLOCK_SIZE], values [panels, BLOCK_SIZE, PANEL], and then the float32 scales of each.
    Latent attention has no values of its own: they are the first channels of the keys.
    """

    pages: Stored
    block_stride: int
    page_stride: int
    values_at: int
    scales_at: int
    heads: int
    key_dims: int
    value_dims: int
    latent: bool


class QueryTiles(NamedTuple):
    """A step's attention, cut into tasks. A tile is up to QUERY_ROWS of a request's (token, head in group) pairs."""

    requests: Ints
    starts: Ints
    splits: Longs  # above 1, each span of a tile is a task, and a later stage merges them
    task_count: Longs
    merge_count: Longs
    heads: int
    group: int  # query heads that share a key head
    window: int  # positions that a query sees, itself included


class Workspace(NamedTuple):
    """Attention's scratch memory. The arrays begin in thread 0's share, and each thread's lies `stride` further on."""

    queries: Floats  # [stretches of SPAN channels, QUERY_ROWS, SPAN_STRIDE]
    scores: Floats  # [pages of a span, rows, BLOCK_SIZE]
    shares: Floats  # [rows, SPAN_STRIDE]
    scales: Floats  # [2, SPAN]
    places: Floats  # [2, QUERY_ROWS] of int32
    peaks: Floats  # [rows]
    totals: Floats  # [rows]
    sums: Floats  # [panels, rows, PANEL]
    states: (
        Floats  # [rows, state_size]: the highest score, the softmax's divisor, and from LANES on the weighted values
    )
    square: Floats  # [PANEL, PANEL] of the cache's type
    stride: int
    state_size: int


def needs_float32(spec: ModelSpec) -> bool:
    """Rounding to 16 bits tips a router's near ties, and another expert moves the logits far more than the rounding."""
    return spec.experts is not None


def cache_dtype(spec: ModelSpec) -> np.dtype[Any]:
    return np.dtype(np.float32 if needs_float32(spec) else np.int16)


def cache_layout(spec: ModelSpec) -> Cache:
    heads, key_dims, value_dims = spec.kv_heads, spec.head_size, spec.head_size
    stored_value_dims = rounded_up(value_dims, PANEL)
    if spec.latent:
        heads, key_dims, value_dims, stored_value_dims = 1, spec.kv_values_per_token, spec.latent.kv_rank, 0
    values_at, scales_at = key_dims * BLOCK_SIZE, (key_dims + stored_value_dims) * BLOCK_SIZE
    page = scales_at + 2 * BLOCK_SIZE * 4 // cache_dtype(spec).itemsize
    return Cache(
        None, spec.layers * heads * page, page, values_at, scales_at, heads, key_dims, value_dims, bool(spec.latent)
    )


def block_bytes(spec: ModelSpec, kv_format: KvFormat = AUTO_KV) -> int:
    """The memory of one KV block, over all layers."""
    return cache_dtype(spec).itemsize * cache_layout(spec).block_stride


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
