"""What comes before attention: norms and RoPE on queries and keys, and the write to the KV cache."""

from __future__ import annotations

from trtkit.kernels.cpu.coding import encode
from trtkit.kernels.cpu.layout import LANES, Cache, Coding, Floats, Norm, Rotation, Step, Stored, Workspace
from trtkit.kernels.cpu.rows import normalize
from trtkit.kernels.cpu.vectors import as_floats, cast_like, copy, fma, kernel, load, prefetch_for_writing, store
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
def _page(cache: Cache, slot: int, head: int) -> Stored:
    return cache.pages + (slot // BLOCK_SIZE * cache.block_stride + head * cache.page_stride)


@kernel
def _write_key(keys: Stored, token: int, key: Floats, dims: int, coding: Coding, codes: Stored) -> float:
    """Returns the scale."""
    for at in range(0, dims, 2):
        prefetch_for_writing(keys + (at * BLOCK_SIZE + 2 * token))
    scale: float = encode(codes, key, dims, coding)
    for at in range(0, dims, 2):
        copy(keys + (at * BLOCK_SIZE + 2 * token), codes + at, 2)
    return scale


@kernel
def cache_heads(
    task: int,
    thread: int,
    queries: Floats,
    qkv: Floats,
    group: int,
    query_norm: Norm,
    key_norm: Norm,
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
        _rotate(
            key if is_key else queries + (task * group + member) * size, source, size, rotation, step.positions[row]
        )

    codes, token = cast_like(normed, cache.pages), step.cache_slots[row] % BLOCK_SIZE
    page = _page(cache, step.cache_slots[row], head)
    scales, values = (
        as_floats(page + cache.scales_at) + token,
        page + (cache.values_at + token // 2 * 2 * PANEL + token % 2),
    )
    scales[0] = _write_key(page, token, key, size, key_coding, codes)
    scales[BLOCK_SIZE] = encode(codes, qkv + ((group + 1) * cache.heads + head) * size, size, value_coding)
    for at in range(0, size, PANEL):
        for channel in range(PANEL):
            copy(values + (at * BLOCK_SIZE + 2 * channel), codes + (at + channel), 1)


@kernel
def cache_latent(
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
    scales[0] = _write_key(page, token, key, rank, value_coding, codes)
    rotary = page + (rank + rank % 2) * BLOCK_SIZE
    scales[BLOCK_SIZE] = _write_key(rotary, token, key + rank, dims, key_coding, codes) / scales[0]
