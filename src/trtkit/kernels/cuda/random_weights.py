"""Weights of the right shapes and formats made on the device, to measure speed without a model."""

from collections.abc import Collection

import torch

from trtkit.kernels.cuda.weights import DeviceWeights, arrange
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo


def random_weights(spec: ModelSpec, quant: str, roles: Collection[str], device: str = "cuda") -> DeviceWeights:
    """In bfloat16, with the matrices of `roles` as "int8" or "fp8" codes. Activations stay near unit size."""
    generator = None if device == "meta" else torch.Generator(device).manual_seed(0)

    def fetch(info: WeightInfo) -> tuple[torch.Tensor, torch.Tensor | None]:
        values = torch.randn(info.shape, generator=generator, device=device, dtype=torch.bfloat16)
        size = info.shape[-1] ** -0.5
        if info.role == "norm":
            return 1 + values / 8, None
        if quant == "none" or info.role not in roles:
            return values.mul_(size), None
        spread = 30.0
        values.mul_(spread).clamp_(-127, 127)
        codes = values.round_().to(torch.int8) if quant == "int8" else values.to(torch.float8_e4m3fn).view(torch.uint8)
        return codes, torch.full(info.shape[:-1], size / spread, device=device)

    return arrange(spec, fetch, shares_head=spec.tied_head and (quant == "none" or "head" not in roles))
