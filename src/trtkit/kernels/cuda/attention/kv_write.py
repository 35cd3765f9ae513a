"""One pass from the QKV projection to attention: query and key norms, RoPE, and the write to the KV cache."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.gemm.paths import Element
from trtkit.kernels.cuda.launch import await_inputs, ceil_div, launch, padded
from trtkit.kernels.cuda.numerics import load_sum, quantize
from trtkit.model.layers import AttentionSpec
from trtkit.model.limits import BLOCK_SIZE

PAGE = tl.constexpr(BLOCK_SIZE)
_PROGRAM_HEADS = 8


@dataclass(frozen=True)
class DeviceKvPages:
    """One layer's cache, each half [blocks, heads, BLOCK_SIZE, channels].

    Under MLA `keys` holds the compressed vector, which is also the value, and `values` the RoPE part of the key.
    """

    element: Element
    keys: torch.Tensor
    values: torch.Tensor
    # An 8-bit cache has a scale for each token and head, [blocks, heads, BLOCK_SIZE].
    key_scales: torch.Tensor | None = None
    value_scales: torch.Tensor | None = None
    calibrated_scale: float | None = None  # if there is one, every token gets it
    # [heads, channels], as `trtkit.model.kv_plan` explains. The bias is only in channels that RoPE does not rotate.
    key_factors: torch.Tensor | None = None
    key_bias: torch.Tensor | None = None


def write_cache(
    queries: torch.Tensor,
    compressed: torch.Tensor | None,
    pages: DeviceKvPages,
    positions: torch.Tensor,
    slots: torch.Tensor,
    attention: AttentionSpec,
    *,
    angles: torch.Tensor | None,
    query_norm: torch.Tensor | None,
    key_norm: torch.Tensor | None,
    norm_eps: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Returns the queries [tokens, heads, channels]; under MLA, only the channels that RoPE rotates.

    Keys and values follow the queries in their rows, or are in `compressed`. Rows with a negative slot are padding.
    """
    tokens, rope = queries.shape[1], attention.rope
    _, kv_heads, _, key_dims = pages.keys.shape
    dims = pages.values.shape[3]
    kv_source = queries if compressed is None else compressed
    out = queries.new_empty((tokens, attention.heads, dims), dtype=dtype)
    launch(
        _write_cache,
        (tokens, ceil_div(attention.heads, _PROGRAM_HEADS) + 2 * ceil_div(kv_heads, _PROGRAM_HEADS)),
        queries=queries,
        kv_source=kv_source,
        out=out,
        keys=pages.keys,
        values=pages.values,
        positions=positions,
        slots=slots,
        angles=angles,
        query_norm=query_norm,
        key_norm=key_norm,
        tokens=tokens,
        key_scales=pages.key_scales,
        value_scales=pages.value_scales,
        calibrated_scale=pages.calibrated_scale,
        key_factors=pages.key_factors,
        key_bias=pages.key_bias,
        ELEMENT=pages.element,
        QUERY_PARTS=len(queries),
        QUERY_WIDTH=queries.shape[2],
        KV_PARTS=len(kv_source),
        KV_WIDTH=kv_source.shape[2],
        MLA=compressed is not None,
        HEADS=attention.heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=attention.head_size,
        DIMS=dims,
        KEY_DIMS=key_dims,
        ROTATED=rope.dims if rope else 0,
        INTERLEAVED=bool(rope and rope.interleaved),
        EPS=norm_eps,
        HEAD_BLOCK=_PROGRAM_HEADS,
        KV_BLOCK=min(padded(kv_heads), _PROGRAM_HEADS),
        DIM_BLOCK=padded(dims),
        KEY_BLOCK=padded(key_dims),
        num_warps=4 if tokens <= 64 else 2,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _write_cache(
    queries: tl.tensor,  # [QUERY_PARTS, tokens, QUERY_WIDTH]
    kv_source: tl.tensor,  # [KV_PARTS, tokens, KV_WIDTH]: the same tensor, except under MLA
    out: tl.tensor,  # [tokens, HEADS, DIMS]
    keys: tl.tensor,  # these, the values, and the last five tensors are those of `DeviceKvPages`
    values: tl.tensor,
    positions: tl.tensor,  # [tokens]
    slots: tl.tensor,  # [tokens]
    angles: tl.tensor,  # [positions, ROTATED]: cosines, then sines; or None
    query_norm: tl.tensor,  # [DIMS], or None
    key_norm: tl.tensor,  # [KEY_DIMS], or None
    tokens: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    calibrated_scale: tl.tensor,
    key_factors: tl.tensor,
    key_bias: tl.tensor,
    ELEMENT: tl.constexpr,
    QUERY_PARTS: tl.constexpr,
    QUERY_WIDTH: tl.constexpr,
    KV_PARTS: tl.constexpr,
    KV_WIDTH: tl.constexpr,
    MLA: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,  # of a head in `out` and in `values`: the head size, or under MLA its RoPE part
    KEY_DIMS: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EPS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: (tokens, groups of heads). A token's first programs take queries, and the rest keys and values in turn.

    Each sums the projection's parts, applies the norm and RoPE in float32, and stores its heads once.
    """
    QUERY_PROGRAMS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    token = tl.program_id(0).to(tl.int64)
    program = tl.program_id(1)
    # Slots and positions were copied before the step's first kernel, so reading them need not wait.
    slot = tl.load(slots + token).to(tl.int64)
    if angles is not None:
        angles += tl.load(positions + token) * ROTATED
    await_inputs(SM)

    if program < QUERY_PROGRAMS:
        heads = program * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
        query_starts = queries + token * QUERY_WIDTH + heads * HEAD_SIZE + (HEAD_SIZE - DIMS)
        query = _read_heads(
            query_starts, heads < HEADS, tokens * QUERY_WIDTH, query_norm, angles,
            QUERY_PARTS, DIMS, DIM_BLOCK, ROTATED, INTERLEAVED, EPS,
        )  # fmt: skip
        if key_factors is not None:
            query /= _head_table(key_factors, heads // (HEADS // KV_HEADS), 1.0, KV_HEADS, DIMS, DIM_BLOCK)
        _store_heads(query, out, None, None, token * HEADS + heads, heads < HEADS, "float", DIMS)
    else:
        kv_heads = (program - QUERY_PROGRAMS) // 2 * KV_BLOCK + tl.arange(0, KV_BLOCK)
        live = kv_heads < tl.where(slot >= 0, KV_HEADS, 0)
        indices = (slot // PAGE * KV_HEADS + kv_heads) * PAGE + slot % PAGE
        row = kv_source + token * KV_WIDTH + (0 if MLA else HEADS * HEAD_SIZE)
        # Under MLA, RoPE rotates what goes to `values`, and not the compressed vector that goes to `keys`.
        KEY_ROTATED: tl.constexpr = 0 if MLA else ROTATED
        VALUE_ROTATED: tl.constexpr = ROTATED if MLA else 0

        if (program - QUERY_PROGRAMS) % 2 == 0:
            key_starts = row + kv_heads * KEY_DIMS
            key = _read_heads(
                key_starts, live, tokens * KV_WIDTH, key_norm, angles,
                KV_PARTS, KEY_DIMS, KEY_BLOCK, KEY_ROTATED, INTERLEAVED, EPS,
            )  # fmt: skip
            if key_bias is not None:
                key -= _head_table(key_bias, kv_heads, 0.0, KV_HEADS, KEY_DIMS, KEY_BLOCK)
            if key_factors is not None:
                key *= _head_table(key_factors, kv_heads, 1.0, KV_HEADS, KEY_DIMS, KEY_BLOCK)
            _store_heads(key, keys, key_scales, calibrated_scale, indices, live, ELEMENT, KEY_DIMS)
        else:
            value_starts = row + KV_HEADS * KEY_DIMS + kv_heads * DIMS
            value = _read_heads(
                value_starts, live, tokens * KV_WIDTH, None, angles,
                KV_PARTS, DIMS, DIM_BLOCK, VALUE_ROTATED, INTERLEAVED, EPS,
            )  # fmt: skip
            _store_heads(value, values, value_scales, calibrated_scale, indices, live, ELEMENT, DIMS)


@triton.jit
def _read_heads(
    starts: tl.tensor,  # a pointer to each head's first channel
    live: tl.tensor,
    part_stride: tl.tensor,
    norm: tl.tensor,
    angles: tl.tensor,
    PARTS: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    """[heads, BLOCK], after the RMS norm and RoPE."""
    channels = tl.arange(0, BLOCK)
    inside = live[:, None] & (channels < DIMS)[None, :]
    heads = load_sum(starts[:, None] + channels[None, :], inside, part_stride, PARTS)
    if norm is not None:
        inverse_rms = tl.rsqrt(tl.sum(heads * heads, 1) / DIMS + EPS)[:, None]
        heads *= inverse_rms * tl.load(norm + channels, channels < DIMS).to(tl.float32)[None, :]

    if ROTATED:
        # RoPE rotates channels in pairs. Each channel's partner comes from a second load, so threads exchange nothing.
        HALF: tl.constexpr = ROTATED // 2
        is_rotated = channels < ROTATED
        if INTERLEAVED:
            is_first = channels % 2 == 0
            pairs = channels // 2
            partners = channels ^ 1
        else:
            is_first = channels < HALF
            pairs = channels % HALF
            partners = (channels + HALF) % ROTATED
        others = load_sum(starts[:, None] + partners[None, :], inside & is_rotated[None, :], part_stride, PARTS)
        if norm is not None:
            others *= inverse_rms * tl.load(norm + partners, is_rotated, other=0.0).to(tl.float32)[None, :]
        cosines = tl.load(angles + pairs, is_rotated, other=1.0)
        sines = tl.load(angles + HALF + pairs, is_rotated, other=0.0)
        heads = heads * cosines[None, :] + others * tl.where(is_first, -sines, sines)[None, :]
    return heads


@triton.jit
def _head_table(
    table: tl.tensor,
    heads: tl.tensor,
    PADDING: tl.constexpr,
    HEADS: tl.constexpr,
    DIMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[heads, BLOCK], from a table of [HEADS, DIMS]."""
    channels = tl.arange(0, BLOCK)[None, :]
    return tl.load(table + tl.minimum(heads, HEADS - 1)[:, None] * DIMS + channels, channels < DIMS, other=PADDING)


@triton.jit
def _store_heads(
    heads: tl.tensor,
    target: tl.tensor,
    scales: tl.tensor,
    calibrated_scale: tl.tensor,
    indices: tl.tensor,
    live: tl.tensor,
    ELEMENT: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Writes the rows `indices` of `target`. For 8-bit elements, each head is quantized and its scale stored."""
    channels = tl.arange(0, heads.shape[1])[None, :]
    if ELEMENT != "float":
        if calibrated_scale is None:
            amax = tl.maximum(tl.max(tl.abs(heads), 1), 1e-30)
            scale = amax / (127.0 if ELEMENT == "int8" else 448.0)
        else:
            scale = tl.zeros(indices.shape, tl.float32) + calibrated_scale
        # Quantizing would hide a NaN. Adding zero times the head's sum makes the scale NaN instead.
        tl.store(scales + indices, scale + 0 * tl.sum(heads, 1), live)
        heads = quantize(heads / scale[:, None], ELEMENT)
    tl.store(target + indices[:, None] * DIMS + channels, heads, live[:, None] & (channels < DIMS))
