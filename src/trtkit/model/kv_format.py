"""How keys and values are stored."""

from __future__ import annotations

import math
from dataclasses import dataclass

from trtkit.errors import TrtkitError

LARGEST_CODE = {"int8": 127.0, "fp8": 448.0}


@dataclass(frozen=True)
class KvFormat:
    """The dtype "auto" is the backend's own, of 16 bits or more. "int8" and "fp8" (e4m3) hold value / scale, rounded.

    Without `scales`, each token's key and value in each head has its own scale: its amax over the largest code.
    With them, a layer has one for all, as in TensorRT-LLM. Keys are rounded after RoPE.
    `kv_plan` departs from this in the layers that it would ruin.
    """

    dtype: str = "auto"
    scales: tuple[float, ...] = ()  # calibrated, one for each layer

    def __post_init__(self) -> None:
        object.__setattr__(self, "scales", tuple(self.scales))  # JSON gives a list
        if self.dtype != "auto" and self.dtype not in LARGEST_CODE:
            raise TrtkitError(f"Unknown KV cache format {self.dtype!r}. Choose auto, int8 or fp8.")
        if not all(0 < scale < math.inf for scale in self.scales):
            raise ValueError("a KV cache scale is not a positive number")

    def __str__(self) -> str:
        return f"calibrated {self.dtype} KV cache" if self.scales else f"{self.dtype} KV cache"

    @property
    def quantized(self) -> bool:
        return self.dtype != "auto"

    def scale_of(self, layer: int) -> float | None:
        return self.scales[layer] if self.scales else None


AUTO_KV = KvFormat()
