"""What a format that quantizes activations does to a GEMM's input, simulated in float32."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from trtkit.model.formats import NVFP4
from trtkit.model.kv_format import LARGEST_CODE
from trtkit.model.weights import Weight

_LARGEST_FP4 = 6


def nearest_fp8(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-LARGEST_CODE["fp8"], LARGEST_CODE["fp8"]).to(torch.float8_e4m3fn).float()


def nearest_int8(values: torch.Tensor) -> torch.Tensor:
    return values.round().clamp_(-LARGEST_CODE["int8"], LARGEST_CODE["int8"])


def nearest_nvfp4(values: torch.Tensor) -> torch.Tensor:
    groups = values.unflatten(-1, (-1, NVFP4.group_size))
    scales = nearest_fp8(groups.abs().amax(-1, keepdim=True) / _LARGEST_FP4)
    scaled = (groups / torch.where(scales > 0, scales, 1)).clamp_(-_LARGEST_FP4, _LARGEST_FP4)
    magnitudes = scaled.abs()
    steps = torch.where(magnitudes < 2, 0.5, torch.where(magnitudes < 4, 1.0, 2.0))
    return torch.flatten((scaled / steps).round_() * steps * scales, -2)


# By `WeightFormat.activations` or `KvFormat.dtype`, for values that were divided by their tensor's scale.
NEAREST: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "fp8": nearest_fp8,
    "int8": nearest_int8,
    "nvfp4": nearest_nvfp4,
}


@dataclass(frozen=True)
class Rounding:
    dtype: str
    scale: float | torch.Tensor  # a tensor has one for each column

    @classmethod
    def of_inputs(cls, weight: Weight) -> Rounding | None:
        if weight.input_scale is None:
            return None
        if weight.input_factors is None:
            return cls(weight.format.activations, weight.input_scale)
        # The factors apply before rounding, and the dequantized weight has them too.
        return cls(weight.format.activations, weight.input_scale / torch.tensor(weight.input_factors))

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return NEAREST[self.dtype](values / self.scale) * self.scale
