"""Which matrices are quantized, and to what."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import BFLOAT16, FLOAT8, WeightInfo

FLOAT_DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": BFLOAT16,
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
CODE_DTYPES: dict[str, np.dtype[Any]] = {"int8": np.dtype(np.int8), "fp8": FLOAT8, "fp8-w8a8": FLOAT8}
_ROLES = {"ffn": ("ffn",), "all": ("ffn", "attention", "head")}


def part_of(weight: WeightInfo) -> str | None:
    """The least that every backend can keep as floats by itself: gate and up, down, or a layer's routed experts."""
    if weight.role != "ffn":
        return None
    block, _, matrix = weight.name.rpartition(".")
    return block if len(weight.shape) == 3 else f"{block}.{'down' if matrix == 'down' else 'gate_up'}"


@dataclass(frozen=True)
class Recipe:
    """Weight-only "int8" has a scale for each row, and "fp8" one for each matrix. "none" keeps floats.

    "fp8-w8a8" has the weights of "fp8", and also rounds each product's input to FP8, by a calibrated scale.
    """

    quant: str = "none"
    layers: str = "ffn"
    tuned: bool = False  # GPTQ chose the codes, so they are not all the nearest
    kept: tuple[str, ...] = ()  # parts that stay in floating point, as `part_of` names them
    kv_cache: KvFormat = AUTO_KV

    def __post_init__(self) -> None:
        object.__setattr__(self, "kept", tuple(self.kept))  # JSON gives a list
        if isinstance(self.kv_cache, dict):
            object.__setattr__(self, "kv_cache", KvFormat(**self.kv_cache))
        if self.quant != "none" and self.quant not in CODE_DTYPES:
            raise TrtkitError(f"Unknown format {self.quant!r}. Choose int8, fp8, fp8-w8a8 or none.")
        if self.layers not in _ROLES:
            raise TrtkitError(f"Unknown choice of layers {self.layers!r}. Choose ffn or all.")

    def __str__(self) -> str:
        what = "fp8 weights and activations" if self.scales_inputs else f"{self.quant} weight-only"
        extras = ", tuned" * self.tuned + f", {len(self.kept)} of their parts kept as floats" * bool(self.kept)
        weights = "not quantized" if self.quant == "none" else f"{what}, {self.layers} layers{extras}"
        return f"{weights}, {self.kv_cache}" if self.kv_cache.quantized else weights

    @property
    def scales_inputs(self) -> bool:
        return self.quant == "fp8-w8a8"

    @property
    def is_calibrated(self) -> bool:
        return self.scales_inputs or self.kv_cache.quantized

    @property
    def scales_each_row(self) -> bool:
        return self.quant == "int8"

    def covers(self, weight: WeightInfo) -> bool:
        return self.quant != "none" and weight.role in _ROLES[self.layers] and part_of(weight) not in self.kept

    def scales_input_of(self, weight: WeightInfo) -> bool:
        """TensorRT-LLM computes the head in 16 bits, whatever its weights went through."""
        return self.scales_inputs and self.covers(weight) and weight.role != "head"

    def dtype_of(self, weight: WeightInfo, floats: str) -> np.dtype[Any]:
        """The type that a weight is stored in, in a checkpoint whose dtype is `floats`."""
        if self.covers(weight):
            return CODE_DTYPES[self.quant]
        return FLOAT_DTYPES["float32" if ".router" in weight.name else floats]

    def keeps_tied_head(self, spec: ModelSpec) -> bool:
        """A quantized head no longer equals the embedding."""
        return spec.tied_head and not self.covers(WeightInfo("head", (), "head"))
