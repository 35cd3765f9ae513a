"""The nodes that each weight format becomes. A format that is not in `GRAPH_WEIGHT_FORMATS` is refused.

This module does not import onnx.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.model.formats import BF16, FLOAT8, FP8, FP16, FP32, INT8, WeightFormat, to_float32


@dataclass(frozen=True)
class HalfConstant:
    """A constant in FP16."""


@dataclass(frozen=True)
class DequantizeLinear:
    """A constant of codes, and a node that multiplies each row by its FP16 scale."""

    code_type: str  # as `onnx.TensorProto` names it
    row_amax: Callable[[NDArray[Any]], NDArray[np.float32]]  # of the codes, without converting them all


def _int8_amax(codes: NDArray[Any]) -> NDArray[np.float32]:
    return np.maximum(to_float32(codes.max(axis=1)), -to_float32(codes.min(axis=1)))


def _fp8_amax(codes: NDArray[Any]) -> NDArray[np.float32]:
    """Without their sign bit, the bytes sort as their values do."""
    return to_float32((codes.view(np.uint8) & 0x7F).max(axis=1).view(FLOAT8))


GRAPH_WEIGHT_FORMATS: dict[WeightFormat, HalfConstant | DequantizeLinear] = {
    BF16: HalfConstant(),
    FP16: HalfConstant(),
    FP32: HalfConstant(),
    INT8: DequantizeLinear("INT8", _int8_amax),
    FP8: DequantizeLinear("FLOAT8E4M3FN", _fp8_amax),
}
