"""The memory of attention: pools of KV pages, and each thread's scratch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from trtkit.kernels.cpu.formats import CacheFormat
from trtkit.kernels.cpu.records import (
    LANES,
    QUERY_ROWS,
    ROW_STRIDE,
    SPAN,
    STRETCH,
    Cache,
    Workspace,
    reserve,
    rounded_up,
)
from trtkit.kernels.panels import PANEL


def reserve_pool(formats: Sequence[CacheFormat], layers: Sequence[int], blocks: int) -> dict[int, Cache]:
    """Each layer's view of a pool. Layers of one type share their memory, in which a block holds them all."""
    caches: dict[int, Cache] = {}
    for dtype in {formats[layer].dtype for layer in layers}:
        alike = [layer for layer in layers if formats[layer].dtype == dtype]
        caches |= _reserve_pages(formats[alike[0]], alike, blocks)
    return caches


def _reserve_pages(cache_format: CacheFormat, layers: Sequence[int], blocks: int) -> dict[int, Cache]:
    cache = cache_format.layout(len(layers))
    # Latent attention reads whole squares, of which the last may end past its page.
    pages = reserve(blocks * cache.block_stride + PANEL * PANEL, cache_format.dtype, huge_pages=True)
    starts = range(0, cache.block_stride, cache.heads * cache.page_stride)
    return {layer: cache._replace(pages=pages[start:]) for layer, start in zip(layers, starts, strict=True)}


def reserve_workspace(cache: Cache, threads: int) -> Workspace:
    value_dims = rounded_up(cache.value_dims, PANEL)
    sizes = {
        "queries": (cache.key_dims // STRETCH + 2) * QUERY_ROWS * ROW_STRIDE,
        "shares": QUERY_ROWS * ROW_STRIDE,
        "bias_inputs": QUERY_ROWS * ROW_STRIDE,
        "scores": QUERY_ROWS * SPAN,
        "row": 2 * rounded_up(cache.key_dims + LANES, PANEL),
        "scales": 2 * SPAN,
        "places": 2 * QUERY_ROWS,
        "peaks": QUERY_ROWS,
        "totals": QUERY_ROWS,
        "sums": QUERY_ROWS * value_dims,
        "states": QUERY_ROWS * (LANES + value_dims),
        "square": PANEL * PANEL,
    }
    *starts, stride = accumulate(sizes.values(), initial=0)
    memory = reserve(threads * stride)
    parts = {name: memory[start:] for name, start in zip(sizes, starts, strict=True)}
    return Workspace(**parts, zeros=reserve(QUERY_ROWS * PANEL), stride=stride, state_size=LANES + value_dims)
