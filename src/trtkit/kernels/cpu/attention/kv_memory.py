"""The memory of attention: pools of KV pages, and each thread's scratch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from trtkit.kernels.cpu.attention.formats import PageFormat
from trtkit.kernels.cpu.attention.layout import PARTITION, QUERY_ROWS, STATE_VALUES, AttentionScratch, PagedKv
from trtkit.kernels.cpu.gemm.layout import K_TILE, ROW_STRIDE
from trtkit.kernels.cpu.jit.language import LANES
from trtkit.kernels.cpu.memory import reserve, rounded_up
from trtkit.kernels.panels import PANEL


def reserve_pool(formats: Sequence[PageFormat], layers: Sequence[int], blocks: int) -> dict[int, PagedKv]:
    """Each layer's view of a pool. Layers of one dtype share an array, in which a block holds the pages of them all."""
    caches: dict[int, PagedKv] = {}
    for dtype in {formats[layer].dtype for layer in layers}:
        alike = [layer for layer in layers if formats[layer].dtype == dtype]
        *starts, block_stride = accumulate((formats[layer].block_bytes // dtype.itemsize for layer in alike), initial=0)
        # MLA transposes whole squares, of which the last may end past its page.
        pages = reserve(blocks * block_stride + PANEL * PANEL, dtype, huge_pages=True)
        for layer, start in zip(alike, starts, strict=True):
            caches[layer] = formats[layer].view(pages[start:], block_stride)
    return caches


def reserve_scratch(key_size: int, value_size: int, threads: int) -> AttentionScratch:
    padded_values = rounded_up(value_size, PANEL)
    state_size = STATE_VALUES + padded_values
    sizes = {
        "queries": (key_size // K_TILE + 2) * QUERY_ROWS * ROW_STRIDE,
        "probabilities": QUERY_ROWS * ROW_STRIDE,
        "bias_inputs": QUERY_ROWS * ROW_STRIDE,
        "scores": QUERY_ROWS * PARTITION,
        "key": 2 * rounded_up(key_size + LANES, PANEL),
        "kv_scales": 2 * PARTITION,
        "places": 2 * QUERY_ROWS,
        "maxima": QUERY_ROWS,
        "denominators": QUERY_ROWS,
        "sums": QUERY_ROWS * padded_values,
        "states": QUERY_ROWS * state_size,
        "square": PANEL * PANEL,
    }
    *starts, stride = accumulate(sizes.values(), initial=0)
    memory = reserve(threads * stride)
    parts = {name: memory[start:] for name, start in zip(sizes, starts, strict=True)}
    return AttentionScratch(**parts, zeros=reserve(QUERY_ROWS * PANEL), stride=stride, state_size=state_size)
