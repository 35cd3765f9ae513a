"""What comes before attention: norms and RoPE on queries and keys, and the write to the KV cache.

A key or a value is quantized in scratch memory, and then scattered into its page, whose layout `PagedKv` gives.
"""

from __future__ import annotations

from trtkit.kernels.cpu.attention.layout import (
    AttentionScratch,
    HeadNorms,
    KeySmoothing,
    PagedKv,
    QkvColumns,
    RopeParams,
    page_at,
)
from trtkit.kernels.cpu.elementwise import normalize
from trtkit.kernels.cpu.gemm.layout import QuantParams
from trtkit.kernels.cpu.gemm.quantize import quantize
from trtkit.kernels.cpu.jit.language import (
    LANES,
    Codes,
    Floats,
    as_floats,
    cast_like,
    copy,
    fma,
    kernel,
    load,
    prefetch_for_writing,
    store,
)
from trtkit.kernels.cpu.records import BatchBuffers, NormParams
from trtkit.kernels.panels import PANEL
from trtkit.model.limits import BLOCK_SIZE


@kernel
def _rotate(target: Floats, source: Floats, width: int, rope: RopeParams, position: int) -> None:
    """Interleaved pairs come out in halves. Queries and keys are reordered alike, so scores do not change."""
    half = rope.dims // 2
    for at in range(rope.dims, width, LANES):
        store(target + at, load(source + at, width - at), width - at)
    if rope.interleaved:
        for pair in range(half):
            target[pair], target[half + pair] = source[2 * pair], source[2 * pair + 1]
        source = target
    angles = rope.table + position * rope.dims
    for at in range(0, half, LANES):
        left = half - at
        cos, sin = load(angles + at, left), load(angles + (half + at), left)
        first, second = load(source + at, left), load(source + (half + at), left)
        store(target + at, fma(first, cos, 0.0 - second * sin), left)
        store(target + (half + at), fma(second, cos, first * sin), left)


@kernel
def _smooth(target: Floats, source: Floats, width: int, smoothing: KeySmoothing, start: int, is_key: bool) -> None:
    for at in range(0, width, LANES):
        left = width - at
        values, factors = load(source + at, left), load(smoothing.factors + (start + at), left)
        if is_key and smoothing.bias:
            values -= load(smoothing.bias + (start + at), left)
        store(target + at, values * factors if is_key else values / factors, left)


@kernel
def _scatter_key(keys: Codes, token: int, codes: Codes, dims: int) -> None:
    for at in range(0, dims, 2):
        copy(keys + (at * BLOCK_SIZE + 2 * token), codes + at, 2)


@kernel
def write_kv(
    task: int,
    thread: int,
    queries: Floats,
    qkv: QkvColumns,
    group: int,
    norms: HeadNorms,
    smoothing: KeySmoothing,
    rope: RopeParams,
    cache: PagedKv,
    key_quant: QuantParams,
    value_quant: QuantParams,
    batch: BatchBuffers,
    scratch: AttentionScratch,
) -> None:
    """One token's key head, its value head and the `group` query heads that read them."""
    row, head, size = task // cache.heads, task % cache.heads, cache.key_size
    key = scratch.key + thread * scratch.stride
    normed = key + (size + LANES)

    # Normalize, smooth and rotate each query, and last the key.
    for member in range(group + 1 if qkv.keys.start else group):
        is_key = member == group
        columns = qkv.keys if is_key else qkv.queries
        source = columns.start + (row * columns.stride + (head if is_key else head * group + member) * size)
        if norms.query.weight:
            normalize(normed, source, size, norms.key if is_key else norms.query)
            source = normed
        if smoothing.factors:
            _smooth(normed, source, size, smoothing, head * size, is_key)
            source = normed
        target = key if is_key else queries + (task * group + member) * size
        _rotate(target, source, size, rope, batch.positions[row])
    if not qkv.keys.start:
        return

    codes, token = cast_like(normed, cache.pages), batch.cache_slots[row] % BLOCK_SIZE
    page = page_at(cache, batch.cache_slots[row] // BLOCK_SIZE, head)
    scales = as_floats(page + cache.scales_at) + token
    for pair in range(0, size, 2):
        prefetch_for_writing(page + (pair * BLOCK_SIZE + 2 * token))

    # Quantize the key and then the value, in a loop so that `quantize` is inlined once.
    for is_value in range(2):
        source = qkv.values.start + (row * qkv.values.stride + head * size) if is_value else key
        if is_value and norms.value.weight:
            normalize(key, source, size, norms.value)
            source = key
        scales[is_value * BLOCK_SIZE] = quantize(codes, source, size, value_quant if is_value else key_quant)
        if not is_value:
            _scatter_key(page, token, codes, size)

    # Scatter the value, whose panels pair it with its neighbouring token's.
    for panel in range(0, size, PANEL):
        values = page + (cache.values_at + panel * BLOCK_SIZE + token // 2 * 2 * PANEL + token % 2)
        for at in range(min(PANEL, size - panel)):
            copy(values + 2 * at, codes + (panel + at), 1)


@kernel
def write_mla(
    row: int,
    thread: int,
    absorbed: Floats,
    queries: Floats,
    compressed: Floats,
    heads: int,
    head_size: int,
    norm: NormParams,
    rope: RopeParams,
    cache: PagedKv,
    key_quant: QuantParams,
    value_quant: QuantParams,
    batch: BatchBuffers,
    scratch: AttentionScratch,
) -> None:
    """Caches one token's compressed key, and puts its queries' rotated channels after their absorbed ones."""
    rank, dims, position = cache.value_size, rope.dims, batch.positions[row]
    for head in range(row * heads, (row + 1) * heads):
        target, source = absorbed + (head * cache.key_size + rank), queries + ((head + 1) * head_size - dims)
        _rotate(target, source, dims, rope, position)

    # The key is the normed compressed channels, and then the rotated ones.
    key, compressed = scratch.key + thread * scratch.stride, compressed + row * cache.key_size
    normalize(key, compressed, rank, norm)
    _rotate(key + rank, compressed + rank, dims, rope, position)
    page, token = page_at(cache, batch.cache_slots[row] // BLOCK_SIZE, 0), batch.cache_slots[row] % BLOCK_SIZE
    codes, scales = cast_like(key + cache.key_size, page), as_floats(page + cache.scales_at) + token

    # Each of the two parts has a scale of its own.
    for is_rope in range(2):
        count = dims if is_rope else rank
        scale = quantize(codes, key + is_rope * rank, count, key_quant if is_rope else value_quant)
        scales[is_rope * BLOCK_SIZE] = scale / scales[0] if is_rope else scale
        _scatter_key(page + is_rope * (rank + rank % 2) * BLOCK_SIZE, token, codes, count)
