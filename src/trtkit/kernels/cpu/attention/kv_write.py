"""What comes before attention: norms and RoPE on queries and keys, and the write to the KV cache."""

from __future__ import annotations

from trtkit.kernels.cpu.elementwise import normalize
from trtkit.kernels.cpu.gemm.quantize import encode
from trtkit.kernels.cpu.jit.vectors import as_floats, cast_like, copy, fma, kernel, load, prefetch_for_writing, store
from trtkit.kernels.cpu.records import LANES, Cache, Coding, Floats, Norm, Rotation, Smoothing, Step, Stored, Workspace
from trtkit.kernels.panels import PANEL
from trtkit.model.limits import BLOCK_SIZE


@kernel
def _rotate(target: Floats, source: Floats, width: int, rotation: Rotation, position: int) -> None:
    """Interleaved pairs come out in halves. Queries and keys are reordered alike, so scores do not change."""
    half = rotation.dims // 2
    for at in range(rotation.dims, width, LANES):
        store(target + at, load(source + at, width - at), width - at)
    if rotation.interleaved:
        for pair in range(half):
            target[pair], target[half + pair] = source[2 * pair], source[2 * pair + 1]
        source = target
    angles = rotation.table + position * rotation.dims
    for at in range(0, half, LANES):
        left = half - at
        cos, sin = load(angles + at, left), load(angles + (half + at), left)
        first, second = load(source + at, left), load(source + (half + at), left)
        store(target + at, fma(first, cos, 0.0 - second * sin), left)
        store(target + (half + at), fma(second, cos, first * sin), left)


@kernel
def _smooth(target: Floats, source: Floats, width: int, smoothing: Smoothing, start: int, is_key: bool) -> None:
    for at in range(0, width, LANES):
        left = width - at
        values, factors = load(source + at, left), load(smoothing.factors + (start + at), left)
        if is_key and smoothing.bias:
            values -= load(smoothing.bias + (start + at), left)
        store(target + at, values * factors if is_key else values / factors, left)


@kernel
def _page(cache: Cache, slot: int, head: int) -> Stored:
    return cache.pages + (slot // BLOCK_SIZE * cache.block_stride + head * cache.page_stride)


@kernel
def _place_key(keys: Stored, token: int, codes: Stored, dims: int) -> None:
    for at in range(0, dims, 2):
        copy(keys + (at * BLOCK_SIZE + 2 * token), codes + at, 2)


@kernel
def cache_heads(
    task: int,
    thread: int,
    queries: Floats,
    qkv: Floats,
    group: int,
    query_norm: Norm,
    key_norm: Norm,
    smoothing: Smoothing,
    rotation: Rotation,
    cache: Cache,
    key_coding: Coding,
    value_coding: Coding,
    step: Step,
    workspace: Workspace,
) -> None:
    """One token's key head, its value head and the `group` query heads that read them."""
    row, head, size = task // cache.heads, task % cache.heads, cache.key_dims
    qkv = qkv + row * (group + 2) * cache.heads * size
    key = workspace.row + thread * workspace.stride
    normed = key + (size + LANES)
    for member in range(group + 1):
        is_key = member == group
        source = qkv + (group * cache.heads + head if is_key else head * group + member) * size
        if key_norm.weight:
            normalize(normed, source, size, key_norm if is_key else query_norm)
            source = normed
        if smoothing.factors:
            _smooth(normed, source, size, smoothing, head * size, is_key)
            source = normed
        _rotate(
            key if is_key else queries + (task * group + member) * size, source, size, rotation, step.positions[row]
        )

    codes, token = cast_like(normed, cache.pages), step.cache_slots[row] % BLOCK_SIZE
    page = _page(cache, step.cache_slots[row], head)
    scales = as_floats(page + cache.scales_at) + token
    for pair in range(0, size, 2):
        prefetch_for_writing(page + (pair * BLOCK_SIZE + 2 * token))
    for part in range(2):
        source = qkv + ((group + 1) * cache.heads + head) * size if part else key
        scales[part * BLOCK_SIZE] = encode(codes, source, size, value_coding if part else key_coding)
        if not part:
            _place_key(page, token, codes, size)
    for panel in range(0, size, PANEL):
        values = page + (cache.values_at + panel * BLOCK_SIZE + token // 2 * 2 * PANEL + token % 2)
        for at in range(min(PANEL, size - panel)):
            copy(values + 2 * at, codes + (panel + at), 1)


@kernel
def cache_mla(
    row: int,
    thread: int,
    absorbed: Floats,
    queries: Floats,
    compressed: Floats,
    heads: int,
    head_size: int,
    norm: Norm,
    rotation: Rotation,
    cache: Cache,
    key_coding: Coding,
    value_coding: Coding,
    step: Step,
    workspace: Workspace,
) -> None:
    """Caches one token's compressed key, and puts its queries' rotated channels after their absorbed ones."""
    rank, dims, position = cache.value_dims, rotation.dims, step.positions[row]
    for head in range(row * heads, (row + 1) * heads):
        target, source = absorbed + (head * cache.key_dims + rank), queries + ((head + 1) * head_size - dims)
        _rotate(target, source, dims, rotation, position)
    key, compressed = workspace.row + thread * workspace.stride, compressed + row * cache.key_dims
    normalize(key, compressed, rank, norm)
    _rotate(key + rank, compressed + rank, dims, rotation, position)
    page, token = _page(cache, step.cache_slots[row], 0), step.cache_slots[row] % BLOCK_SIZE
    codes, scales = cast_like(key + cache.key_dims, page), as_floats(page + cache.scales_at) + token
    for part in range(2):
        count = dims if part else rank
        scale = encode(codes, key + part * rank, count, key_coding if part else value_coding)
        scales[part * BLOCK_SIZE] = scale / scales[0] if part else scale
        _place_key(page + part * (rank + rank % 2) * BLOCK_SIZE, token, codes, count)
