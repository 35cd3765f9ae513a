"""Chooses how a model's products and KV cache are held and rounded.

A tile multiplies 16-bit integers at twice the rate of float32 or more, but its sums have 32 bits. Each choice here
pairs a bound on the weights with a bound on the inputs, so that no values can overflow a sum.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from trtkit.kernels.cpu.jit import routines
from trtkit.kernels.cpu.jit.routines import Tile
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.cpu.jit.threads import Call
from trtkit.kernels.cpu.records import (
    LARGEST_WEIGHT,
    SMALLEST_PEAK,
    STRETCH,
    WEIGHT_NORM,
    Cache,
    Coding,
    Floats,
    Rotation,
    TurningBias,
    rounded_up,
)
from trtkit.kernels.panels import PANEL, pack
from trtkit.model.formats import FLOAT8, float8_table
from trtkit.model.kv_format import LARGEST_CODE
from trtkit.model.kv_plan import LayerCache
from trtkit.model.limits import BLOCK_SIZE
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight

LARGEST_SHORT = 2**15 - 1
LARGEST_SUM = 0.995 * 2**31  # the rest is room for what rounding adds to either side
KEY_NORM = 2.0**16
LARGEST_FP8_CODE = 480 * 32  # the byte for NaN, which a tile takes for 480
FP8_STEP = Tile("float8_e4m3fn", takes_codes=True).unit
LEAST_FP8_PEAK = 16  # in a channel that reaches this, steps of 1/32 err far less than FP8 itself
LEAD_BYTES = 4096  # pages lie scattered, and prefetching further ahead than this reads them slower
AS_FLOATS = Coding(float(np.finfo(np.float32).max), scale=1.0)


class Arithmetic(NamedTuple):
    """How inputs meet one kind of panel."""

    tile: Tile
    coding: Coding  # of the inputs

    @property
    def input_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int16 if self.tile.takes_codes else np.float32)


def needs_float32(spec: ModelSpec) -> bool:
    """Rounding to 16 bits tips a router's near ties, and another expert moves the logits far more than the rounding.

    Latent attention comes with experts in every trained model, so its products are not judged apart.
    """
    return spec.experts is not None or spec.mla is not None


def float_arithmetic(weight: Weight) -> Arithmetic:
    return Arithmetic(Tile(weight.values.dtype.name), AS_FLOATS)


def product_arithmetic(spec: ModelSpec, *weights: Weight) -> Arithmetic:
    """For matrices that share their inputs. The tile is the first one's."""
    dtype, input_scale = weights[0].values.dtype, weights[0].input_scale
    if input_scale:
        return Arithmetic(Tile(dtype.name), Coding(LARGEST_CODE["fp8"], scale=float(input_scale), to_fp8=True))
    suited = all(weight.values.dtype == dtype and (dtype != FLOAT8 or _fills_fp8(weight)) for weight in weights)
    if needs_float32(spec) or not _has_integer_tile(dtype) or not suited:
        return float_arithmetic(weights[0])
    tile = Tile(dtype.name, takes_codes=True, widens_once=True)
    largest = _largest_code(dtype)
    # A tile that crosses adds an input to a weight in 16 bits.
    peak = float(LARGEST_SHORT - largest)
    if dtype == np.int8:
        return Arithmetic(tile, Coding(peak, LARGEST_SUM / largest))
    norm = max(map(_fp8_code_norm, weights)) if dtype == FLOAT8 else WEIGHT_NORM
    return Arithmetic(tile, Coding(peak, LARGEST_SUM / norm, by_norm=True))


def weight_steps(sample: Weight, squares: Floats) -> Floats | None:
    """The step in which a tile of integers reads each of some unpacked rows, or None if it reads them exactly."""
    if sample.scales is not None:
        return sample.scales[:, None] * FP8_STEP if sample.values.dtype == FLOAT8 else None
    # As `coding.survey` finds them.
    stretches = np.add.reduceat(squares, np.arange(0, squares.shape[1], STRETCH), axis=1)
    peaks = np.maximum(squares.max(1), SMALLEST_PEAK**2)
    least = np.maximum(peaks / LARGEST_WEIGHT**2, stretches.max(1) / WEIGHT_NORM**2)
    return np.exp2(np.ceil(np.log2(least) / 2))[:, None]


def _fp8_code_norm(weight: Weight) -> float:
    """Measured, since the worst that FP8 allows would cost the inputs two or three bits."""
    values, result = weight.values, np.zeros(1, np.float32)
    call = Call("gemm.quantize.largest_norm", result=result, weights=values, pairs=values.shape[-3])
    routines.load(call.routines())
    call.bind()
    call(math.prod(values.shape[:-3]), 0)
    rounding = math.sqrt(STRETCH) / 2
    return float(result[0]) * Tile("float8_e4m3fn").unit / FP8_STEP + rounding


def _has_integer_tile(dtype: np.dtype[Any]) -> bool:
    return host().lanes == 16 if dtype == FLOAT8 else host().multiplies_pairs and dtype != np.float32


def _largest_code(dtype: np.dtype[Any]) -> int:
    return {"int8": 128, "float8_e4m3fn": LARGEST_FP8_CODE}.get(dtype.name, LARGEST_WEIGHT)


def _fills_fp8(weight: Weight) -> bool:
    """Whether steps of 1/32 are fine enough. One scale for a whole matrix can leave most channels' values small."""
    panels = weight.values.reshape(-1, *weight.values.shape[-3:])
    peaks = (panels[:: -(-len(panels) // 4), :STRETCH].view(np.uint8) & 127).max(axis=1).max(axis=-1)
    return bool(np.mean(float8_table()[peaks] >= LEAST_FP8_PEAK) >= 0.5)


class CacheFormat:
    """How a layer's keys and values are stored, and how queries and shares meet them."""

    def __init__(self, spec: ModelSpec, held: LayerCache) -> None:
        self.spec, self.held = spec, held
        self.dtype: np.dtype[Any] = FLOAT8 if held.dtype == "fp8" else np.dtype(held.dtype)

    @property
    def block_bytes(self) -> int:
        return self.dtype.itemsize * self.layout(1).block_stride

    @property
    def is_unusual(self) -> bool:
        """Whether the layer's channels differ so much that they needed care."""
        return self.held.key_factors is not None or self.dtype == np.float32

    def layout(self, layers: int) -> Cache:
        """Of a pool that holds so many layers."""
        spec = self.spec
        heads, key_dims, value_dims = spec.kv_heads, spec.head_size, spec.head_size
        stored_key_dims, stored_value_dims = rounded_up(key_dims, 2), rounded_up(value_dims, PANEL)
        if spec.mla:
            heads, key_dims, value_dims = 1, spec.kv_values_per_token, spec.mla.kv_lora_rank
            stored_key_dims, stored_value_dims = rounded_up(key_dims, 2), 0
        values_at, scales_at = stored_key_dims * BLOCK_SIZE, (stored_key_dims + stored_value_dims) * BLOCK_SIZE
        page = scales_at + 2 * BLOCK_SIZE * 4 // self.dtype.itemsize
        lead = BLOCK_SIZE * max(1, min(2, LEAD_BYTES // (values_at * self.dtype.itemsize)))
        block, mla = layers * heads * page, bool(spec.mla)
        return Cache(None, block, page, values_at, scales_at, heads, key_dims, value_dims, mla, lead)

    def codings(self) -> tuple[Coding, Coding]:
        """Of keys and of values. Latent attention's compressed channels are both, and are coded as its values."""
        if peak := LARGEST_CODE.get(self.held.dtype):
            coding = Coding(peak, scale=float(self.held.scale or 0), to_fp8=self.dtype == FLOAT8)
            return coding, coding
        if self.dtype == np.float32:
            return AS_FLOATS, AS_FLOATS
        keys = Coding(float(LARGEST_SHORT), KEY_NORM, by_norm=True)
        return keys, keys._replace(peak=float(LARGEST_WEIGHT), size=KEY_NORM if self.spec.mla else math.inf)

    def turning_bias(self, rotation: Rotation) -> TurningBias:
        bias, factors, half = self.held.key_bias, self.held.key_factors, rotation.dims // 2
        if bias is None or factors is None or not half:
            return TurningBias(0, np.empty(0, np.int32), 0, None, None, 0)
        turned = (bias * factors)[:, : rotation.dims]
        by_pair = turned.reshape(-1, half, 2) if rotation.interleaved else turned.reshape(-1, 2, half).swapaxes(1, 2)
        pairs = np.flatnonzero(by_pair.any(axis=(0, 2))).astype(np.int32)
        angles = pack(rotation.table[:, np.stack([pairs, half + pairs], axis=1).ravel()])
        return TurningBias(len(pairs), pairs, half, np.ascontiguousarray(by_pair[:, pairs]), angles, Tile("float32"))

    def arithmetic(self) -> tuple[Arithmetic, Arithmetic]:
        """Of queries with keys, and of shares with values. The tile is the same."""
        # A calibrated scale serves keys and values alike, so it can leave the values too small for steps of 1/32.
        if not _has_integer_tile(self.dtype) or (self.dtype == FLOAT8 and self.held.scale):
            return (Arithmetic(Tile(self.dtype.name), AS_FLOATS),) * 2
        tile = Tile(self.dtype.name, takes_codes=True)
        shares = Coding(float(LARGEST_SHORT), LARGEST_SUM / _largest_code(self.dtype))
        queries = shares._replace(size=LARGEST_SUM / KEY_NORM, by_norm=True) if self.dtype == np.int16 else shares
        return Arithmetic(tile, queries), Arithmetic(tile, shares)
