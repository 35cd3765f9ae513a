"""How a layer's keys and values are stored, and how queries and probabilities are quantized to meet them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from trtkit.kernels.cpu.attention.layout import PagedKv, RopeParams, RotatedKeyBias
from trtkit.kernels.cpu.gemm.formats import (
    MAX_FP8_CODE,
    MAX_INT8_CODE,
    MAX_INT16,
    MAX_SUM,
    UNQUANTIZED,
    GemmMode,
)
from trtkit.kernels.cpu.gemm.layout import MAX_WEIGHT_CODE, QuantParams
from trtkit.kernels.cpu.jit.routines import Microkernel
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.cpu.memory import rounded_up
from trtkit.kernels.panels import PANEL, pack
from trtkit.model.cache_spec import CacheSpec
from trtkit.model.formats import FLOAT8
from trtkit.model.kv_format import LARGEST_CODE
from trtkit.model.kv_plan import LayerCache
from trtkit.model.limits import BLOCK_SIZE

MAX_KEY_NORM = 2.0**16  # the L2 norm of a key's int16 codes
PREFETCH_BYTES = 4096  # pages lie scattered, and prefetching further ahead than this reads them slower
# For each type of cache that can be multiplied in int16: the largest code of a value, as the microkernel reads it.
_MAX_VALUE_CODES = {"int8": MAX_INT8_CODE, "fp8": MAX_FP8_CODE, "int16": MAX_WEIGHT_CODE}


class PageFormat:
    def __init__(self, cache: CacheSpec, held: LayerCache) -> None:
        self.cache, self.held = cache, held
        self.dtype: np.dtype[Any] = FLOAT8 if held.dtype == "fp8" else np.dtype(held.dtype)
        # The microkernel reads whole pairs of key channels, and whole panels of value channels.
        self._padded = replace(
            cache, key_size=rounded_up(cache.key_size, 2), value_size=rounded_up(cache.value_size, PANEL)
        )

    @property
    def block_bytes(self) -> int:
        return BLOCK_SIZE * self._padded.bytes_per_token(self.dtype.itemsize, token_scales=True)

    @property
    def is_unusual(self) -> bool:
        """Whether the layer's channels differ so much that they needed care."""
        return self.held.key_factors is not None or self.dtype == np.float32

    def view(self, pages: np.ndarray[Any, Any], block_stride: int) -> PagedKv:
        """`pages` begins at the layer's first page in a pool."""
        cache, item_size = self.cache, self.dtype.itemsize
        values_at = self._padded.key_size * BLOCK_SIZE
        return PagedKv(
            pages=pages,
            block_stride=block_stride,
            page_stride=self.block_bytes // item_size // cache.heads,
            values_at=values_at,
            scales_at=self._padded.elements_per_token // cache.heads * BLOCK_SIZE,
            heads=cache.heads,
            key_size=cache.key_size,
            value_size=cache.value_size,
            values_in_keys=cache.values_in_keys,
            prefetch_distance=BLOCK_SIZE * max(1, min(2, PREFETCH_BYTES // (values_at * item_size))),
        )

    def key_and_value_quant(self) -> tuple[QuantParams, QuantParams]:
        """MLA's compressed channels are both keys and values, and are quantized as its values."""
        if max_code := LARGEST_CODE.get(self.held.dtype):
            both = QuantParams(max_code, static_scale=float(self.held.scale or 0), to_fp8=self.dtype == FLOAT8)
            return both, both
        if self.dtype == np.float32:
            return UNQUANTIZED, UNQUANTIZED
        value_norm = MAX_KEY_NORM if self.cache.values_in_keys else math.inf
        keys = QuantParams(float(MAX_INT16), MAX_KEY_NORM, is_l2=True)
        return keys, QuantParams(float(MAX_WEIGHT_CODE), value_norm, is_l2=True)

    def gemm_modes(self) -> tuple[GemmMode, GemmMode]:
        """Of queries with keys, and of probabilities with values. The microkernel is the same."""
        in_int16 = Microkernel(self.dtype.name, takes_codes=True)
        # A calibrated scale serves keys and values alike, so it can leave FP8 values too small for steps of 1/32.
        too_coarse = self.dtype == FLOAT8 and self.held.scale
        if self.held.dtype not in _MAX_VALUE_CODES or too_coarse or not host().multiplies_pairs:
            in_float32 = GemmMode(Microkernel(self.dtype.name), UNQUANTIZED)
            return in_float32, in_float32
        queries = probabilities = QuantParams(float(MAX_INT16), MAX_SUM / _MAX_VALUE_CODES[self.held.dtype])
        if self.dtype == np.int16:
            queries = QuantParams(float(MAX_INT16), MAX_SUM / MAX_KEY_NORM, is_l2=True)
        return GemmMode(in_int16, queries), GemmMode(in_int16, probabilities)

    def rotated_bias(self, rope: RopeParams) -> RotatedKeyBias:
        bias, factors, half = self.held.key_bias, self.held.key_factors, rope.dims // 2
        if bias is None or factors is None or not half:
            return RotatedKeyBias(0, np.empty(0, np.int32), 0, None, None, 0)
        rotated = (bias * factors)[:, : rope.dims]
        by_pair = rotated.reshape(-1, half, 2) if rope.interleaved else rotated.reshape(-1, 2, half).swapaxes(1, 2)
        pairs = np.flatnonzero(by_pair.any(axis=(0, 2))).astype(np.int32)
        return RotatedKeyBias(
            pair_count=len(pairs),
            pairs=pairs,
            half=half,
            values=np.ascontiguousarray(by_pair[:, pairs]),
            angles=pack(rope.table[:, np.stack([pairs, half + pairs], axis=1).ravel()]),
            microkernel=Microkernel("float32"),
        )
