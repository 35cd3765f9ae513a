"""Gives the matrices of one part the one format that they need, without changing a value."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.importers.quantization import note_once
from trtkit.convert.importers.quantized_tensor import AnyTensor, QuantizedTensor
from trtkit.model.formats import WeightFormat

# Its matrices, in lists of those that are fused at run time, such as one expert's gate and up.
Part = Sequence[Sequence[AnyTensor]]


def keep_codes(parts: Mapping[str, Part], downs: Container[str], owner: str) -> dict[str, QuantizedTensor]:
    """By name, the tensors whose codes can be kept, each in its part's format. The others are to be dequantized.

    `downs` names the down projections, which among routed experts have another input than the rest of their part.
    """
    kept: dict[str, QuantizedTensor] = {}
    lost = []
    for name, part in parts.items():
        fused = [[tensor for tensor in tensors if isinstance(tensor, QuantizedTensor)] for tensors in part]
        if not any(fused):
            continue
        if list(map(len, fused)) == list(map(len, part)) and (common := _common_format(fused)):
            for is_down in False, True:
                alike = [tensor for tensors in fused for tensor in tensors if (tensor.name in downs) == is_down]
                # As in vLLM and TensorRT-LLM, the largest, which clips no input that another would have held.
                largest = max((x.input_scale or 0 for x in alike), default=0)
                input_scale = largest if common.quantizes_activations else None
                kept |= {tensor.name: _as_format(tensor, common, input_scale) for tensor in alike}
        else:
            lost.append(name)
    if lost:
        more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        note_once(
            f"In {owner}, the matrices of {lost[0]}{more} run as one, and were not quantized alike. "
            "They are dequantized, and held as floats."
        )
    return kept


def _common_format(fused: Sequence[Sequence[QuantizedTensor]]) -> WeightFormat | None:
    formats = {tensor.format for tensors in fused for tensor in tensors}
    kinds = {(x.element, x.group_scale_type, x.group_rows, x.group_size > 0, x.granularity == "none") for x in formats}
    first, sizes = next(iter(formats)), {own.group_size for own in formats}
    has_group_index = any(own.has_group_index for own in formats)
    if len(kinds) > 1 or (len(sizes) > 1 and (has_group_index or not first.is_integer)):
        return None
    common = replace(
        first,
        activations=first.activations if len({own.activations for own in formats}) == 1 else "float",
        group_size=math.gcd(*sizes),
        has_zero_points=any(own.has_zero_points for own in formats),
        has_input_factors=any(own.has_input_factors for own in formats),
        has_group_index=has_group_index,
    )
    by_row = any(own.granularity == "channel" for own in formats)
    for tensors in (tensors for tensors in fused if len(tensors) > 1):
        alike = [_as_format(tensor, replace(common, granularity=tensor.format.granularity), None) for tensor in tensors]
        for matrix in range(math.prod(tensors[0].shape[:-2])):
            factors = [x.input_factors(matrix) for x in alike if x.input_factors]
            if _differ(factors) or _differ([x.group_index(matrix) for x in alike if x.group_index]):
                return None
            by_row = by_row or _differ([x.scales(matrix, range(1)) for x in alike if x.scales])
    return replace(common, granularity="channel") if by_row else common


def _differ(arrays: Sequence[NDArray[Any]]) -> bool:
    return not all(np.array_equal(array, arrays[0]) for array in arrays[1:])


def _as_format(tensor: QuantizedTensor, common: WeightFormat, input_scale: float | None) -> QuantizedTensor:
    """What it lacks of that format is filled in with values that change nothing."""
    tensor, columns = tensor.regrouped(common.group_size), tensor.shape[-1]
    if common.has_zero_points and not tensor.zero_points:
        groups = common.groups(columns)
        tensor = replace(tensor, zero_points=lambda matrix, rows: np.zeros((len(rows), groups), np.float32))
    if common.has_input_factors and not tensor.input_factors:
        tensor = replace(tensor, input_factors=lambda matrix: np.ones(columns, np.float32))
    if common.has_group_index and not tensor.group_index:
        tensor = replace(tensor, group_index=lambda matrix: np.arange(columns, dtype=np.int32) // common.group_size)
    return replace(tensor, format=common, input_scale=input_scale)
