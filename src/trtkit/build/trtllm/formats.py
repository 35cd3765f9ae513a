"""How TensorRT-LLM computes each format, with engines and on PyTorch alike. A format that is not here is refused."""

from __future__ import annotations

from dataclasses import dataclass

from trtkit import machine
from trtkit.errors import Unsupported
from trtkit.model.formats import BF16, FP8, FP8_W8A8, FP16, INT8, WeightFormat
from trtkit.model.recipe import Recipe
from trtkit.model.weights import WeightInfo


@dataclass(frozen=True)
class TrtllmGemm:
    """Without either flag it is a 16-bit GEMM, for which quantized weights are dequantized beforehand."""

    weight_only: bool = False  # the mixed-input GEMM, which wants the codes interleaved for the GPU
    fp8: bool = False  # FP8 tensor cores, for weights and activations both
    # What the sizes of a rank's matrices must be multiples of.
    engine_multiple: int = 8
    pytorch_multiple: int = 8

    def keeps_codes(self, *, is_head: bool = False) -> bool:
        """The head is always in 16 bits: a quantized one would bypass the plugin."""
        return (self.weight_only or self.fp8) and not is_head


@dataclass(frozen=True)
class TrtllmKvCache:
    alternative: str  # the format to suggest where this one is missing
    oldest_sm: int = machine.OLDEST_SM
    on_datacenter_blackwell: bool = True


_FLOAT_GEMM = TrtllmGemm()
GEMMS: dict[WeightFormat, TrtllmGemm] = {
    BF16: _FLOAT_GEMM,
    FP16: _FLOAT_GEMM,
    INT8: TrtllmGemm(weight_only=True, engine_multiple=64, pytorch_multiple=64),
    FP8: _FLOAT_GEMM,  # its FP8 GEMM would quantize the activations too
    FP8_W8A8: TrtllmGemm(fp8=True, engine_multiple=16, pytorch_multiple=32),
}
KV_FORMATS = {
    "int8": TrtllmKvCache("fp8", on_datacenter_blackwell=False),
    "fp8": TrtllmKvCache("int8", oldest_sm=machine.OLDEST_FP8_SM),
}


def gemm_of(recipe: Recipe) -> TrtllmGemm:
    """For the matrices that the recipe covers."""
    return GEMMS[recipe.format] if recipe.format else _FLOAT_GEMM


def held_format(weight: WeightInfo, recipe: Recipe, dtype: str) -> WeightFormat:
    keeps_codes = gemm_of(recipe).keeps_codes(is_head=weight.role == "head")
    return (recipe if keeps_codes else Recipe()).format_of(weight, dtype)


def dequantizing(recipe: Recipe) -> Unsupported | None:
    """Why none of the recipe's codes reach the GPU."""
    if recipe.format is None or gemm_of(recipe).keeps_codes():
        return None
    return Unsupported(
        f"TensorRT-LLM has no weight-only {recipe.quant.upper()}, and dequantizes such weights to 16 bits",
        f"for FP8 on the GPU, quantize with --quant {FP8_W8A8}",
    )


def dequantizing_note(recipe: Recipe) -> str | None:
    if not (obstacle := dequantizing(recipe)):
        return None
    return f"{obstacle.cause}. That keeps the measured accuracy and saves no GPU memory; {obstacle.remedy}."
