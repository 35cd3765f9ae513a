"""The named tuples that several kernels take. In Python their fields hold arrays, which a kernel sees as pointers."""

from __future__ import annotations

from typing import NamedTuple

from trtkit.kernels.cpu.jit.language import Floats, Ints, Longs


class BatchBuffers(NamedTuple):
    """A `Batch` with one cache group's paging, in memory that stays in place."""

    tokens: Ints
    positions: Ints
    cache_slots: Ints
    query_starts: Ints
    block_tables: Ints  # [requests, table_width]
    logit_rows: Ints
    token_count: Longs
    request_count: Longs
    logit_count: Longs
    table_width: Longs


class NormParams(NamedTuple):
    weight: Floats
    bias: Floats  # may be null
    eps: float
    centered: bool = False  # a layer norm, rather than an RMS norm


class Columns(NamedTuple):
    """Some columns of a buffer's rows."""

    start: Floats  # in the first row
    stride: int
