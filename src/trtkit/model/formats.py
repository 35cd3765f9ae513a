"""How a weight's values are held. A new format is an entry here, and a kernel in each backend that claims it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
FLOAT8: np.dtype[Any] = np.dtype(ml_dtypes.float8_e4m3fn)
SCALE_DTYPE = np.dtype(np.float32)


@dataclass(frozen=True)
class WeightFormat:
    name: str  # as --quant or --dtype spells it
    dtype: np.dtype[Any]  # of the stored elements
    # A quantized value is its code times a float32 scale: its output channel's, or its whole matrix's.
    granularity: Literal["none", "channel", "tensor"] = "none"
    # "fp8": a GEMM first divides its input by a calibrated scale, rounds that to e4m3, and multiplies it back.
    activations: Literal["float", "fp8"] = "float"

    def __str__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return self.granularity != "none"

    @property
    def quantizes_activations(self) -> bool:
        return self.activations != "float"

    @property
    def weight_only(self) -> WeightFormat:
        """The format with the same weights, and inputs that stay floats."""
        if not self.quantizes_activations:
            return self
        plain = replace(self, activations="float")
        return next(known for known in FORMATS.values() if replace(plain, name=known.name) == known)

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of the scales that a checkpoint stores for a quantized matrix, or a stack of them."""
        return shape[:-1] if self.granularity == "channel" else (*shape[:-2], 1)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """In an engine, where every quantized row has its own copy of its scale."""
        scales = math.prod(shape[:-1]) * SCALE_DTYPE.itemsize if self.quantized else 0
        return math.prod(shape) * self.dtype.itemsize + scales

    def dequantize(self, values: NDArray[Any], scales: NDArray[np.float32] | None) -> NDArray[np.float32]:
        floats = to_float32(values)
        return floats if scales is None else floats * scales[..., None]

    def error_bound(self, rows: NDArray[np.float32], scales: NDArray[np.float32] | None) -> NDArray[np.float64]:
        """For each of a source's rows, the largest L2 error that rounding to the nearest value can leave."""
        root = math.sqrt(rows.shape[1])
        if self.dtype.kind == "i":  # not from the stored scales, which may be what is damaged
            half_steps = np.abs(rows).max(1).astype(np.float64) / (2 * np.iinfo(self.dtype).max)
            return np.asarray(root * half_steps)
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows), dtype=np.float64)
        if scales is None:
            # Floats may have passed through either 16-bit type: bfloat16 has fewer digits, and float16 less range.
            return np.asarray(norms * 2**-8 + root * 2**-24)
        limits = ml_dtypes.finfo(self.dtype)
        least_steps = np.minimum(scales, np.abs(rows).max()) * float(limits.smallest_subnormal)
        return np.asarray((norms * float(limits.eps) + root * least_steps) / 2)


BF16 = WeightFormat("bfloat16", BFLOAT16)
FP16 = WeightFormat("float16", np.dtype(np.float16))
FP32 = WeightFormat("float32", np.dtype(np.float32))
INT8 = WeightFormat("int8", np.dtype(np.int8), "channel")
FP8 = WeightFormat("fp8", FLOAT8, "tensor")
FP8_W8A8 = WeightFormat("fp8-w8a8", FLOAT8, "tensor", activations="fp8")

FORMATS = {known.name: known for known in (BF16, FP16, FP32, INT8, FP8, FP8_W8A8)}
FLOAT_FORMATS = {name: known for name, known in FORMATS.items() if not known.quantized}


def quantized_formats() -> dict[str, WeightFormat]:
    """What --quant takes, beside "none"."""
    return {name: known for name, known in FORMATS.items() if known.quantized}


def is_weight_float(dtype: np.dtype[Any]) -> bool:
    """Whether such values can be a weight as they are, without scales."""
    return any(known.dtype == dtype for known in FLOAT_FORMATS.values())


def float_format(dtype: np.dtype[Any]) -> WeightFormat:
    """Floats mean what their type says. Codes do not, so their format must come from a recipe."""
    for known in FLOAT_FORMATS.values():
        if known.dtype == dtype:
            return known
    raise ValueError(f"{dtype} values are not floats that a weight can hold")


@cache
def float8_table() -> NDArray[np.float32]:
    """The value of each e4m3 byte."""
    return np.arange(256, dtype=np.uint8).view(FLOAT8).astype(np.float32)


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == FLOAT8:  # a table is several times as fast as the cast
        return np.take(float8_table(), values.view(np.uint8))
    return values.astype(np.float32, copy=False)
