"""What some formats do to a GEMM's input rows before they are packed: reorder, scale, round to NVFP4, and pad."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trtkit.kernels.cpu.gemm.layout import RowGroups
from trtkit.kernels.cpu.gemm.quantize import nearest_fp8
from trtkit.kernels.cpu.jit.language import (
    LANES,
    ROUNDER,
    Floats,
    Ints,
    Vector,
    full,
    kernel,
    lane_maximum,
    leading_power,
    load,
    magnitude,
    maximum,
    store,
    where_less,
)
from trtkit.kernels.groupwise import input_order, layout_of
from trtkit.model.groupwise_weight import is_groupwise
from trtkit.model.weights import Weight

LARGEST_FP4 = 6.0
LARGEST_FP8 = 448.0


class InputTransform(NamedTuple):
    order: Ints  # [matrices, width]: the input that goes to each place, or null
    factors: Floats  # [matrices, width], by place, or null
    nvfp4_scale: float  # the tensor scale to round with, or 0
    width: int
    padded_width: int  # in whole records of the weights


def transform_for(weight: Weight, width: int) -> InputTransform | None:
    """None if a packed weight multiplies its inputs as they are."""
    own, factors, padded_width = weight.format, weight.input_factors, width
    order = np.empty(0, np.int32) if weight.group_index is None else input_order(weight.group_index)
    if factors is not None and order.size:
        factors = np.take_along_axis(factors, order, axis=-1)
    if is_groupwise(own):
        padded_width = layout_of(own).records(width) * layout_of(own).group_size
    nvfp4_scale = float(weight.input_scale or 0) if own.activations == "nvfp4" else 0.0
    is_needed = order.size or factors is not None or nvfp4_scale or padded_width > width
    return InputTransform(order, factors, nvfp4_scale, width, padded_width) if is_needed else None


@kernel
def transform_input(
    place: int,
    thread: int,
    target: Floats,
    transform: InputTransform,
    groups: RowGroups,
    source: Floats,
    stride: int,
    picks: Ints,
    copies: int,
) -> None:
    """Writes the row that is at one sorted place at its unsorted one. `packing.pack_input` explains the source."""
    row, width = groups.order[place], transform.width
    source = source + (picks[row] if picks else row // copies) * stride
    target = target + row * transform.padded_width
    first = groups.matrices[groups.owners[place]] * width
    if transform.order:
        for at in range(width):
            target[at] = source[transform.order[first + at]]
        source = target
    for at in range(0, width, LANES):
        values = load(source + at, width - at)
        if transform.factors:
            values *= load(transform.factors + (first + at), width - at)
        if transform.nvfp4_scale:
            values = _nearest_nvfp4(values, full(transform.nvfp4_scale))
        store(target + at, values, width - at)
    for at in range(width, transform.padded_width, LANES):
        store(target + at, full(0.0), transform.padded_width - at)


@kernel
def _nearest_nvfp4(group: Vector, tensor_scale: Vector) -> Vector:
    """A vector is one group of 16. Its e4m3 scale takes its amax to 6, and if that rounds to zero, so does it."""
    wanted = full(lane_maximum(magnitude(group))) / (tensor_scale * LARGEST_FP4)
    scale = nearest_fp8(where_less(wanted, LARGEST_FP8, wanted, LARGEST_FP8)) * tensor_scale
    values = where_less(0.0, scale, group / scale, 0.0)
    values = maximum(-LARGEST_FP4, where_less(values, LARGEST_FP4, values, LARGEST_FP4))
    # e2m1 has one bit after the leading one, and its least exponent is 0.
    rounder = maximum(leading_power(values), 1.0) * (ROUNDER / 2)
    return ((values + rounder) - rounder) * scale + (group - group)  # the last term carries a NaN on
