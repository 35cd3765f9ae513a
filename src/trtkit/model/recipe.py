"""Which matrices are quantized, and to what."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from trtkit.errors import TrtkitError
from trtkit.model.formats import FLOAT_FORMATS, FP32, WeightFormat, quantized_formats
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo

DEFAULT_QUANT, DEFAULT_LAYERS = "int8", "ffn"  # for a Hugging Face model
REPORT_QUANTS = ("int8", "fp8")  # the formats in which a report measures one by default
_ROLES = {"ffn": ("ffn",), "all": ("ffn", "attention", "head")}


@dataclass(frozen=True)
class Recipe:
    """A format for each matrix, and one for the KV cache."""

    quant: str = "none"  # the name of a quantized `WeightFormat`, or "none" to keep floats
    layers: str = DEFAULT_LAYERS
    tuned: bool = False  # GPTQ chose the codes, so they are not all the nearest
    kept: tuple[str, ...] = ()  # each `WeightInfo.part` that stays in floating point
    kv_cache: KvFormat = AUTO_KV

    def __post_init__(self) -> None:
        object.__setattr__(self, "kept", tuple(self.kept))  # JSON gives a list
        if isinstance(self.kv_cache, dict):
            object.__setattr__(self, "kv_cache", KvFormat(**self.kv_cache))
        if self.quant != "none" and self.quant not in quantized_formats():
            raise TrtkitError(f"Unknown format {self.quant!r}. Choose {', '.join(quantized_formats())} or none.")
        if self.layers not in _ROLES:
            raise TrtkitError(f"Unknown choice of layers {self.layers!r}. Choose ffn or all.")

    def __str__(self) -> str:
        words = ["not quantized"]
        if self.format:
            weights = self.format.weight_only
            words = [f"{weights} weights and activations" if self.scales_inputs else f"{weights} weight-only"]
            words.append(f"{self.layers} layers")
            if self.tuned:
                words.append("tuned")
            if self.kept:
                words.append(f"{len(self.kept)} of their parts kept as floats")
        if self.kv_cache.quantized:
            words.append(str(self.kv_cache))
        return ", ".join(words)

    @property
    def format(self) -> WeightFormat | None:
        """Of the matrices that it covers."""
        return quantized_formats().get(self.quant)

    @property
    def scales_inputs(self) -> bool:
        return self.format is not None and self.format.quantizes_activations

    @property
    def is_calibrated(self) -> bool:
        return self.scales_inputs or self.kv_cache.quantized

    def covers(self, weight: WeightInfo) -> bool:
        return self.format is not None and weight.role in _ROLES[self.layers] and weight.part not in self.kept

    def quantized_format_of(self, weight: WeightInfo) -> WeightFormat | None:
        """None for a weight that stays in floating point."""
        if not (self.covers(weight) and (chosen := self.format)):
            return None
        # TensorRT-LLM computes the head in 16 bits, whatever its weights went through.
        return chosen.weight_only if weight.role == "head" else chosen

    def format_of(self, weight: WeightInfo, dtype: str) -> WeightFormat:
        """In a checkpoint whose floats are `dtype`."""
        return self.quantized_format_of(weight) or (FP32 if weight.in_float32 else FLOAT_FORMATS[dtype])

    def formats_of(self, weights: Iterable[WeightInfo], dtype: str) -> dict[str, WeightFormat]:
        return {weight.name: self.format_of(weight, dtype) for weight in weights}

    def keeps_tied_head(self, spec: ModelSpec) -> bool:
        """A quantized head no longer equals the embedding."""
        return spec.tied_head and not self.covers(WeightInfo("head", (), "head"))
