"""Widens an FFN with hidden units whose weights are zero, which changes no output."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.model.weights import Weight


def padded_width(width: int, step: int) -> int:
    return -(-width // step) * step


def with_zero_rows(weight: Weight, rows: NDArray[Any], is_new: NDArray[np.bool_]) -> Weight:
    """Those `rows` of a matrix or vector. Each new one keeps only the scales of the row that it names."""
    chosen = weight.select(rows)
    for zeroed in (chosen.values, chosen.zero_points):
        if zeroed is not None:
            zeroed[is_new] = 0
    return chosen


def with_zero_columns(weight: Weight, width: int) -> Weight:
    """New groups get the scales of the last real one."""
    columns = width - weight.values.shape[-1]
    if weight.values.ndim == 1 or not columns:
        return weight
    groups = weight.format.groups(width) - weight.format.groups(width - columns)

    def grown(array: NDArray[Any] | None, count: int, mode: Any) -> Any:
        return None if array is None else np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, count)], mode)

    return replace(
        weight,
        values=grown(weight.values, columns, "constant"),
        group_scales=grown(weight.group_scales, groups, "edge"),
        zero_points=grown(weight.zero_points, groups, "constant"),
        input_factors=grown(weight.input_factors, columns, "edge"),
    )
