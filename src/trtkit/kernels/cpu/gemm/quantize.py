"""Symmetric quantization of one row, for a GEMM's inputs and for the KV cache.

A first pass finds the row's amax and norm, which give its scale. A second divides by that and rounds to nearest even.
The codes have the type that the target points to. Where that is float32, the scale is 1 and the row is only copied.
"""

from __future__ import annotations

import math

from trtkit.kernels.cpu.gemm.layout import MIN_AMAX, QuantParams
from trtkit.kernels.cpu.jit.language import (
    LANES,
    ROUNDER,
    Codes,
    Floats,
    Vector,
    fma,
    full,
    kernel,
    lane_maximum,
    lane_sum,
    leading_power,
    load,
    magnitude,
    maximum,
    store_codes,
    where_less,
)


@kernel
def quantize(target: Codes, source: Floats, count: int, quant: QuantParams) -> float:
    """Writes codes, with zeros up to a multiple of LANES, and returns their scale."""
    amax, sums = full(MIN_AMAX), full(0.0)
    for at in range(0, count, LANES):
        magnitudes = magnitude(load(source + at, count - at))
        amax = maximum(amax, magnitudes)
        sums = fma(magnitudes, magnitudes if quant.is_l2 else full(1.0), sums)
    total = lane_sum(sums)
    scale = scale_for(lane_maximum(amax), math.sqrt(total) if quant.is_l2 else total, quant)
    _write_codes(target, source, count, scale, quant)
    return scale


@kernel
def scale_for(amax: float, norm: float, quant: QuantParams) -> float:
    """NaN if `norm` is NaN. No code can hold a NaN, so the scale carries it on to the logits."""
    if quant.static_scale:
        return quant.static_scale + (norm - norm)
    by_amax, by_norm = amax / quant.max_code, norm / quant.max_norm
    return by_amax if by_amax > by_norm else by_norm


@kernel
def _write_codes(target: Codes, source: Floats, count: int, scale: float, quant: QuantParams) -> None:
    inverse_scale = 1.0 / full(scale)
    for at in range(0, count, LANES):
        values = load(source + at, count - at) * inverse_scale
        if quant.static_scale:  # saturate
            values = maximum(-quant.max_code, where_less(values, quant.max_code, values, quant.max_code))
        store_codes(target + at, nearest_fp8(values) if quant.to_fp8 else values)


@kernel
def nearest_fp8(x: Vector) -> Vector:
    # e4m3 has three bits after the leading one, and its least exponent is -6.
    rounder = maximum(leading_power(x), 2.0**-6) * (ROUNDER / 8)
    return (x + rounder) - rounder
