"""The nodes that each weight format becomes. A format for which `nodes_for` has none is refused.

This module does not import onnx.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.model.formats import BF16, FLOAT8, FP8, FP8_CHANNEL, FP16, FP32, INT4, INT8, WeightFormat, to_float32


@dataclass(frozen=True)
class HalfConstant:
    """A constant in FP16."""


@dataclass(frozen=True)
class DequantizeLinear:
    """A constant of codes, and a node that multiplies each row by its FP16 scale."""

    code_type: str  # as `onnx.TensorProto` names it
    row_amax: Callable[[NDArray[Any]], NDArray[np.float32]]  # of the codes, without converting them all


@dataclass(frozen=True)
class BlockedInt4:
    """A constant of packed codes, and a node that multiplies each group by its FP16 scale."""


Nodes = HalfConstant | DequantizeLinear | BlockedInt4


def _int8_amax(codes: NDArray[Any]) -> NDArray[np.float32]:
    return np.maximum(to_float32(codes.max(axis=1)), -to_float32(codes.min(axis=1)))


def _fp8_amax(codes: NDArray[Any]) -> NDArray[np.float32]:
    """Without their sign bit, the bytes sort as their values do."""
    return to_float32((codes.view(np.uint8) & 0x7F).max(axis=1).view(FLOAT8))


_NODES: dict[WeightFormat, Nodes] = {
    BF16: HalfConstant(),
    FP16: HalfConstant(),
    FP32: HalfConstant(),
    INT8: DequantizeLinear("INT8", _int8_amax),
    **dict.fromkeys([FP8, FP8_CHANNEL], DequantizeLinear("FLOAT8E4M3FN", _fp8_amax)),
    **{
        replace(INT4, group_size=size, has_zero_points=asymmetric): BlockedInt4()
        for size in (32, 64, 128)
        for asymmetric in (False, True)
    },
}


def nodes_for(weight_format: WeightFormat) -> Nodes | None:
    """Block FP8 becomes FP16, as TensorRT would expand it at every step instead of fusing it with the GEMM."""
    return HalfConstant() if weight_format.is_block_fp8 else _NODES.get(weight_format)
