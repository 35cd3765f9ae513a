"""INT4 weights as TensorRT takes them: with positive scales and no zero points.

A negative scale moves its sign into the codes. Where one of them is -8, whose opposite does not fit, all of that
group's are also lowered by one. What is then missing is the same for every weight of a group, as a zero point's share
is. So it is made up exactly by a small second GEMM, of these offsets with the sums of the inputs' groups.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.model.formats import pack_nibbles
from trtkit.model.weights import Weight

LEAST_CODE = -8


class PositiveInt4(NamedTuple):
    """A weight is its code times its group's scale, plus its group's offset."""

    codes: NDArray[np.uint8]  # two neighbours in a byte
    scales: NDArray[np.float16]  # [rows, groups]
    offsets: NDArray[np.float32]  # likewise


def with_positive_scales(weight: Weight) -> PositiveInt4:
    assert weight.group_scales is not None
    scales = weight.group_scales.astype(np.float16)
    codes = ((weight.values.view(np.int8) << 4) >> 4).reshape(*scales.shape, -1)
    is_lowered = (scales < 0) & (codes.min(-1) == LEAST_CODE)
    # A group whose scale rounds to zero in FP16 gets codes of zero and a scale of one.
    codes = codes * np.sign(scales).astype(np.int8)[..., None] - is_lowered[..., None]
    offsets = np.abs(scales, dtype=np.float32) * is_lowered
    if weight.zero_points is not None:
        offsets -= weight.zero_points * scales
    positive = np.where(scales == 0, np.float16(1), np.abs(scales))
    return PositiveInt4(pack_nibbles(codes.reshape(len(codes), -1), axis=1), positive, offsets)
