"""An engine's form of a matrix with 4-bit codes or group scales. `trtkit.kernels.groupwise` has the layout."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trtkit.model.formats import WeightFormat
from trtkit.model.weights import Weight


def is_groupwise(weight_format: WeightFormat) -> bool:
    return weight_format.group_size > 0 or weight_format.bits == 4


@dataclass(frozen=True)
class GroupwiseWeight(Weight):
    """`values` are bytes that hold the group scales and zero points among the codes. Every row has one of `scales`."""

    def __post_init__(self) -> None:
        if not is_groupwise(self.format) or self.values.dtype != np.uint8 or self.scales is None:
            raise ValueError(f"these {self.values.dtype} values and their scales are not a packed {self.format} weight")
