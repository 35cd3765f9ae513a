"""How attention's operands lie in memory."""

from __future__ import annotations

from typing import NamedTuple

from trtkit.kernels.cpu.gemm.layout import K_TILE, QuantParams
from trtkit.kernels.cpu.jit.language import LANES, Address, Codes, Floats, Ints, Longs, kernel
from trtkit.kernels.cpu.records import Columns, NormParams

QUERY_ROWS = 32  # queries that pass over a page while it is in the processor's cache
# Positions under one softmax. Partitions begin at multiples of this, so no result depends on the batch.
PARTITION = K_TILE

# An online softmax's state, in floats: the highest score, the denominator, and then the weighted sum of the values.
STATE_MAX, STATE_DENOMINATOR, STATE_VALUES = 0, 1, LANES


class PagedKv(NamedTuple):
    """One layer's KV cache. A page is one KV head's part of a block, and the microkernel reads it as it reads weights.

        page: | keys [channel pairs, BLOCK_SIZE, 2] | values [panels, token pairs, PANEL, 2] | scales [2, BLOCK_SIZE] |

    The float32 scales are each token's key's, and then its value's. Every code is finite, whatever a page held before.

    In MLA a page has no values, for they are the compressed channels of the keys. The RoPE channels follow those from
    an even place, and the second scale is theirs, as a multiple of the first.
    """

    pages: Codes
    block_stride: int  # these four are counted in codes
    page_stride: int
    values_at: int
    scales_at: int
    heads: int
    key_size: int
    value_size: int
    values_in_keys: bool
    prefetch_distance: int  # in positions


@kernel
def page_at(cache: PagedKv, block: int, head: int) -> Codes:
    return cache.pages + (block * cache.block_stride + head * cache.page_stride)


class RopeParams(NamedTuple):
    table: Floats  # [positions, dims]: the cosines, then the sines
    dims: int
    interleaved: bool


class QkvColumns(NamedTuple):
    """Where a step's heads are. Keys and values are null in a layer that reads another's."""

    queries: Columns
    keys: Columns
    values: Columns


class HeadNorms(NamedTuple):
    """Each is over one head, and its weight is null where there is none."""

    query: NormParams
    key: NormParams
    value: NormParams


class KeySmoothing(NamedTuple):
    """A `LayerCache`'s key factors and key bias, [KV heads, channels]. Either may be null."""

    factors: Floats
    bias: Floats


class RotatedKeyBias(NamedTuple):
    """The part of a key bias that RoPE rotates, which attention adds back to the scores. It may have no pairs."""

    pair_count: int  # of the RoPE pairs in which some head has a bias
    pairs: Ints  # the first channel of each, in a rotated query
    half: int  # from there to the second
    values: Floats  # [KV heads, pair_count, 2], smoothed as the keys are
    angles: Floats  # a matrix in panels: for each position, the cosine and the sine of each pair
    microkernel: Address  # for float32


class AttentionParams(NamedTuple):
    """Scores are logarithms to base 2, so the first four are the model's times log2(e)."""

    scale: float
    softcap: float  # 0 for none
    alibi_slopes: Floats  # for each query head, or null
    sinks: Floats  # likewise
    query_scales: Floats  # for each position, or null
    microkernel: Address  # for both GEMMs
    unit: float  # the microkernel's
    query_quant: QuantParams
    probability_quant: QuantParams


class QueryTiles(NamedTuple):
    """A step's attention, cut into tasks. A tile is up to QUERY_ROWS of a request's (token, head in group) pairs."""

    requests: Ints  # each tile's request
    starts: Ints  # each tile's first row, counted as token * group + head in group
    splits: Longs  # above 1, each partition of a tile has a state of its own, and a later launch merges them
    partitions_per_task: Longs
    task_count: Longs
    merge_count: Longs
    heads: int
    group: int  # query heads that share a KV head
    window: int  # positions that a query sees, itself included


class AttentionScratch(NamedTuple):
    """The arrays are thread 0's, and each further thread's lie `stride` further on."""

    queries: Codes  # packed: [K tiles, QUERY_ROWS, ROW_STRIDE]
    probabilities: Codes  # packed: [rows, ROW_STRIDE]
    bias_inputs: Floats  # packed: [rows, ROW_STRIDE]
    scores: Floats  # [pages of a partition, rows, BLOCK_SIZE]
    key: Floats  # one token's key and its codes
    kv_scales: Floats  # [2, PARTITION]: the keys', then the values'
    places: Floats  # [2, QUERY_ROWS] of int32: each row's place among the step's query heads, then its position
    maxima: Floats  # [rows]
    denominators: Floats  # [rows]
    sums: Floats  # [panels, rows, PANEL]
    states: Floats  # [rows, state_size]
    square: Floats  # [PANEL, PANEL] of the cache's type
    zeros: Floats  # [QUERY_ROWS, PANEL], for all threads
    stride: int  # in float32 values
    state_size: int
