"""One pass from the QKV product to attention: head norms, RoPE, and the write to the KV cache."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.launch import await_inputs, ceil_div, launch, padded
from trtkit.kernels.cuda.numerics import load_sum, quantize
from trtkit.model.layers import Rope
from trtkit.model.limits import BLOCK_SIZE
from trtkit.model.spec import ModelSpec

PAGE = tl.constexpr(BLOCK_SIZE)


@dataclass(frozen=True)
class DeviceKvPages:
    """One layer's cache, each half [blocks, heads, BLOCK_SIZE, channels].

    Under latent attention `keys` holds the compressed vector, which is also the value, and `values` the rotated key.
    """

    keys: torch.Tensor
    values: torch.Tensor
    # An 8-bit cache has a scale for each token and head, [blocks, heads, BLOCK_SIZE].
    key_scales: torch.Tensor | None = None
    value_scales: torch.Tensor | None = None
    calibrated_scale: float | None = None  # which every token then gets
    # [heads, channels], as `LayerCache` explains. The bias is only in channels that RoPE does not turn.
    key_factors: torch.Tensor | None = None
    key_bias: torch.Tensor | None = None


def write_cache(
    queries: torch.Tensor,
    compressed: torch.Tensor | None,
    pages: DeviceKvPages,
    positions: torch.Tensor,
    slots: torch.Tensor,
    spec: ModelSpec,
    rope: Rope | None,
    angles: torch.Tensor | None,
    query_norm: torch.Tensor | None,
    key_norm: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Returns the queries [tokens, heads, channels]; under latent attention, only their rotated channels.

    Keys and values follow the queries in their rows, or are in `compressed`. Rows with a negative slot are padding.
    """
    tokens = queries.shape[1]
    _, kv_heads, _, key_dims = pages.keys.shape
    dims = pages.values.shape[3]
    source = queries if compressed is None else compressed
    out = queries.new_empty((tokens, spec.heads, dims), dtype=dtype)
    heads = 8
    launch(
        _write_cache, (tokens, ceil_div(spec.heads, heads) + 2 * ceil_div(kv_heads, heads)),
        queries, source, out, pages.keys, pages.values, positions, slots, angles, query_norm, key_norm, tokens,
        pages.key_scales, pages.value_scales, pages.calibrated_scale, pages.key_factors, pages.key_bias,
        QUERY_PARTS=len(queries), QUERY_WIDTH=queries.shape[2], KV_PARTS=len(source), KV_WIDTH=source.shape[2],
        MLA=compressed is not None, HEADS=spec.heads, KV_HEADS=kv_heads, HEAD_SIZE=spec.head_size,
        DIMS=dims, KEY_DIMS=key_dims, ROTATED=rope.dims if rope else 0, INTERLEAVED=bool(rope and rope.interleaved),
        EPS=spec.mla.norm_eps if spec.mla else spec.norm_eps,
        HEAD_BLOCK=heads, KV_BLOCK=min(padded(kv_heads), heads), DIM_BLOCK=padded(dims), KEY_BLOCK=padded(key_dims),
        num_warps=4 if tokens <= 64 else 2,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _write_cache(
    queries: tl.tensor, source: tl.tensor, out: tl.tensor, keys: tl.tensor, values: tl.tensor, positions: tl.tensor,
    slots: tl.tensor, angles: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor, tokens: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor, calibrated_scale: tl.tensor,
    key_factors: tl.tensor, key_bias: tl.tensor,
    QUERY_PARTS: tl.constexpr, QUERY_WIDTH: tl.constexpr, KV_PARTS: tl.constexpr, KV_WIDTH: tl.constexpr,
    MLA: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr, KEY_DIMS: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr, EPS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, KV_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:  # fmt: skip
    QUERY_PROGRAMS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    token, program = tl.program_id(0).to(tl.int64), tl.program_id(1)
    # The batch's description was in place before the step's first kernel.
    slot = tl.load(slots + token).to(tl.int64)
    if angles is not None:
        angles += tl.load(positions + token) * ROTATED
    await_inputs(SM)

    if program < QUERY_PROGRAMS:
        heads = program * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
        query = _read_heads(
            queries + token * QUERY_WIDTH + heads * HEAD_SIZE + (HEAD_SIZE - DIMS), heads < HEADS, tokens * QUERY_WIDTH,
            query_norm, angles, QUERY_PARTS, DIMS, DIM_BLOCK, ROTATED, INTERLEAVED, EPS,
        )  # fmt: skip
        if key_factors is not None:
            query /= _of_heads(key_factors, heads // (HEADS // KV_HEADS), 1.0, KV_HEADS, DIMS, DIM_BLOCK)
        _store_heads(query, out, None, None, token * HEADS + heads, heads < HEADS, DIMS)
    else:
        kv_heads = (program - QUERY_PROGRAMS) // 2 * KV_BLOCK + tl.arange(0, KV_BLOCK)
        live = kv_heads < tl.where(slot >= 0, KV_HEADS, 0)
        places = (slot // PAGE * KV_HEADS + kv_heads) * PAGE + slot % PAGE
        row = source + token * KV_WIDTH + (0 if MLA else HEADS * HEAD_SIZE)
        if (program - QUERY_PROGRAMS) % 2 == 0:
            key = _read_heads(
                row + kv_heads * KEY_DIMS, live, tokens * KV_WIDTH, key_norm, angles,
                KV_PARTS, KEY_DIMS, KEY_BLOCK, 0 if MLA else ROTATED, INTERLEAVED, EPS,
            )  # fmt: skip
            if key_bias is not None:
                key -= _of_heads(key_bias, kv_heads, 0.0, KV_HEADS, KEY_DIMS, KEY_BLOCK)
            if key_factors is not None:
                key *= _of_heads(key_factors, kv_heads, 1.0, KV_HEADS, KEY_DIMS, KEY_BLOCK)
            _store_heads(key, keys, key_scales, calibrated_scale, places, live, KEY_DIMS)
        else:
            value = _read_heads(
                row + KV_HEADS * KEY_DIMS + kv_heads * DIMS, live, tokens * KV_WIDTH, None, angles,
                KV_PARTS, DIMS, DIM_BLOCK, ROTATED if MLA else 0, INTERLEAVED, EPS,
            )  # fmt: skip
            _store_heads(value, values, value_scales, calibrated_scale, places, live, DIMS)


@triton.jit
def _read_heads(
    sources: tl.tensor, live: tl.tensor, part_stride: tl.tensor, norm: tl.tensor, angles: tl.tensor,
    PARTS: tl.constexpr, DIMS: tl.constexpr, BLOCK: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[heads, BLOCK], normed and rotated."""
    channels = tl.arange(0, BLOCK)
    inside = live[:, None] & (channels < DIMS)[None, :]
    heads = load_sum(sources[:, None] + channels[None, :], inside, part_stride, PARTS)
    if norm is not None:
        factors = tl.rsqrt(tl.sum(heads * heads, 1) / DIMS + EPS)[:, None]
        heads *= factors * tl.load(norm + channels, channels < DIMS).to(tl.float32)[None, :]
    if ROTATED:
        HALF: tl.constexpr = ROTATED // 2
        turned = channels < ROTATED
        if INTERLEAVED:
            leads, pairs, partners = channels % 2 == 0, channels // 2, channels ^ 1
        else:
            leads, pairs, partners = channels < HALF, channels % HALF, (channels + HALF) % ROTATED
        others = load_sum(sources[:, None] + partners[None, :], inside & turned[None, :], part_stride, PARTS)
        if norm is not None:
            others *= factors * tl.load(norm + partners, turned, other=0.0).to(tl.float32)[None, :]
        cosines = tl.load(angles + pairs, turned, other=1.0)
        sines = tl.load(angles + HALF + pairs, turned, other=0.0)
        heads = heads * cosines[None, :] + others * tl.where(leads, -sines, sines)[None, :]
    return heads


@triton.jit
def _of_heads(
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
    heads: tl.tensor, target: tl.tensor, scales: tl.tensor, calibrated_scale: tl.tensor, places: tl.tensor,
    live: tl.tensor, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    channels = tl.arange(0, heads.shape[1])[None, :]
    if scales is not None:
        CODE: tl.constexpr = target.dtype.element_ty
        if calibrated_scale is None:
            scale = tl.maximum(tl.max(tl.abs(heads), 1), 1e-30) / (127.0 if tl.int8 == CODE else 448.0)
        else:
            scale = tl.zeros(places.shape, tl.float32) + calibrated_scale
        # Codes hold no NaN, so the scale passes it on.
        tl.store(scales + places, scale + 0 * tl.sum(heads, 1), live)
        heads = quantize(heads / scale[:, None], CODE)
    tl.store(target + places[:, None] * DIMS + channels, heads, live[:, None] & (channels < DIMS))
