"""How TensorRT-LLM computes each format, and on which GPUs. A format that is not here is refused."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from trtkit import machine
from trtkit.errors import Unsupported
from trtkit.model import formats
from trtkit.model.formats import WeightFormat
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo, inventory

PYTORCH_BACKEND = "TensorRT-LLM's PyTorch backend"
FLOAT_MULTIPLE = 8
_NEWEST_SM = 1000
# ModelOpt gives q, k and v, or gate and up, a scale each. Once they are one matrix, that is a scale for each row.
FP8_OF_UNFUSED_MATRICES = replace(formats.FP8_W8A8, granularity="channel")


@dataclass(frozen=True)
class Kernel:
    gpus: Container[int]  # by SM
    multiple: int  # of the sizes of a rank's matrices
    hidden_multiple: int = 1  # of the hidden size, where that is more


@dataclass(frozen=True)
class TrtllmGemm:
    """A quantized GEMM, with its kernels for a linear layer and for routed experts on each backend."""

    title: str
    algorithm: str  # the `QuantAlgo` by which an engine declares it
    engine: Kernel | None
    engine_experts: Kernel | None
    pytorch: Kernel | None
    pytorch_experts: Kernel | None
    alternative: str  # the format to suggest where it is missing

    def kernel(self, *, engines: bool, routed: bool) -> Kernel | None:
        if engines:
            return self.engine_experts if routed else self.engine
        return self.pytorch_experts if routed else self.pytorch


def _but_datacenter_blackwell(*also: int) -> frozenset[int]:
    return frozenset([*range(machine.OLDEST_SM, 100), *also, *range(120, _NEWEST_SM)])


_FROM_ADA, _BLACKWELL, _HOPPER = range(machine.OLDEST_FP8_SM, _NEWEST_SM), (100, 103, 120, 121), (90,)
_ENGINE_INTEGERS = Kernel(_but_datacenter_blackwell(), 64)
_PYTORCH_INT8 = Kernel(_but_datacenter_blackwell(100, 103), 64)
_ENGINE_FP8, _PYTORCH_FP8 = Kernel(_FROM_ADA, 16), Kernel(_FROM_ADA, 32)

INT8_GEMM = TrtllmGemm(
    "INT8 weight-only", "W8A16", _ENGINE_INTEGERS, _ENGINE_INTEGERS, _PYTORCH_INT8, _PYTORCH_INT8, "fp8-w8a8"
)
FP8_GEMM = TrtllmGemm("FP8", "FP8", _ENGINE_FP8, _ENGINE_FP8, _PYTORCH_FP8, _PYTORCH_FP8, "int8")
# Under this name an engine's loader leaves the codes alone. Under AWQ's it would shuffle them, wrongly for SM120.
# The PyTorch backend would take INT4 experts for those of its W4A8 kernel.
INT4_GEMM = TrtllmGemm(
    "INT4 weight-only",
    "W4A16_GPTQ",
    _ENGINE_INTEGERS,
    _ENGINE_INTEGERS,
    Kernel(range(machine.OLDEST_SM, 104), 64),
    None,
    "nvfp4-w4a4",
)
# Experts' group scales are swizzled in tiles of 128 rows, which gate and up fill together.
NVFP4_GEMM = TrtllmGemm(
    "NVFP4",
    "NVFP4",
    Kernel(_BLACKWELL, 32),
    Kernel(_BLACKWELL, 64, 128),
    Kernel(_BLACKWELL, 32),
    Kernel((100, 103), 64, 128),
    "int4",
)
# These two round their inputs to FP8 by scales that they find on the fly, as their checkpoints' makers intend.
FP8_CHANNEL_GEMM = TrtllmGemm(
    "per-channel FP8", "FP8_PER_CHANNEL_PER_TOKEN", None, None, Kernel(_HOPPER, 32), None, "fp8-w8a8"
)
FP8_BLOCK_GEMM = TrtllmGemm(
    "block FP8", "FP8_BLOCK_SCALES", None, None, Kernel((90, 100, 103, 120), 128), Kernel(_HOPPER, 128), "fp8-w8a8"
)
# Only for gpt-oss's experts, which it pads by itself. Any other MXFP4 is dequantized.
MXFP4_GEMM = TrtllmGemm("MXFP4", "W4A16_MXFP4", None, None, None, Kernel((*_HOPPER, *_BLACKWELL), 32), "none")

_GEMMS = {
    formats.MXFP4: MXFP4_GEMM,
    formats.INT8: INT8_GEMM,
    formats.FP8_W8A8: FP8_GEMM,
    formats.NVFP4_W4A4: NVFP4_GEMM,
    formats.FP8_CHANNEL: FP8_CHANNEL_GEMM,
    formats.FP8_BLOCK: FP8_BLOCK_GEMM,
} | {replace(formats.INT4, group_size=size): INT4_GEMM for size in formats.INT4_GROUP_SIZES}
# Its GEMMs for these would quantize the activations too. For each, the format that says so.
_DEQUANTIZED = {formats.FP8: formats.FP8_W8A8, formats.NVFP4: formats.NVFP4_W4A4, formats.MXFP4: formats.NVFP4_W4A4}


@dataclass(frozen=True)
class TrtllmKvCache:
    alternative: str  # the format to suggest where this one is missing
    oldest_sm: int = machine.OLDEST_SM
    on_datacenter_blackwell: bool = True


KV_FORMATS = {
    "int8": TrtllmKvCache("fp8", on_datacenter_blackwell=False),
    "fp8": TrtllmKvCache("int8", oldest_sm=machine.OLDEST_FP8_SM),
}


class Use(NamedTuple):
    """A format whose codes reach the GPU, and the kind of layer that has it."""

    format: WeightFormat
    routed: bool = False
    row_parallel: bool = False

    def kernel(self, *, engines: bool) -> Kernel | None:
        own, gemm = self.format, gemm_of(self.format)
        takes_factors = not self.routed and (engines or self.row_parallel)
        if gemm is None or (own.has_zero_points and not engines) or (own.has_input_factors and not takes_factors):
            return None
        return gemm.kernel(engines=engines, routed=self.routed)

    def multiple(self, *, engines: bool) -> int:
        kernel = self.kernel(engines=engines)
        return max(kernel.multiple if kernel else FLOAT_MULTIPLE, self.format.group_size)

    def hidden_multiple(self, *, engines: bool) -> int:
        kernel = self.kernel(engines=engines)
        return max(self.multiple(engines=engines), kernel.hidden_multiple if kernel else 1)


def gemm_of(weight_format: WeightFormat) -> TrtllmGemm | None:
    if weight_format.element == "int4":
        weight_format = replace(weight_format, has_zero_points=False, has_input_factors=False)
    return _GEMMS.get(weight_format)


def coded_format(weight: WeightInfo, recipe: Recipe) -> WeightFormat | None:
    """None for a weight that is held in 16 bits. The head always is: a quantized one would bypass the plugin."""
    own = recipe.quantized_format_of(weight)
    is_odd_block = own is not None and own.group_rows > 1 and own != formats.FP8_BLOCK
    return None if own in _DEQUANTIZED or is_odd_block or weight.role == "head" else own


def held_recipe(recipe: Recipe, spec: ModelSpec, *, engines: bool) -> Recipe:
    """A family's recipe, with what a backend must change of another tool's formats."""
    if not recipe.imported_format:
        return recipe
    changed = {}
    for weight in inventory(spec).values():
        own = recipe.quantized_format_of(weight)
        in_mla = weight.role == "attention" and weight.layer is not None and spec.attention(weight.layer).mla
        if own and (in_mla or (engines and own == formats.FP8_BLOCK)):
            changed[weight] = formats.FP16
        elif own == FP8_OF_UNFUSED_MATRICES:
            changed[weight] = formats.FP8_W8A8
    return recipe.with_formats(changed)


def held_format(weight: WeightInfo, recipe: Recipe, dtype: str) -> WeightFormat:
    return coded_format(weight, recipe) or Recipe().format_of(weight, dtype)


def uses_of(recipe: Recipe, weights: Iterable[WeightInfo] | None = None) -> list[Use]:
    """Without `weights`, those of a dense model."""
    if weights is None:
        return [Use(own) for own in recipe.formats if own not in _DEQUANTIZED]
    found = (Use(own, x.routed, x.row_parallel) for x in weights if (own := coded_format(x, recipe)))
    return list(dict.fromkeys(found))


def gemms_in(uses: Iterable[Use]) -> set[TrtllmGemm | None]:
    return {gemm_of(use.format) for use in uses}


def size_multiple(uses: Iterable[Use], *, engines: bool) -> int:
    """One that suits them all, as every multiple is a power of two."""
    return max((use.multiple(engines=engines) for use in uses), default=FLOAT_MULTIPLE)


def missing_kernel(uses: Iterable[Use], *, engines: bool) -> Unsupported | None:
    for use in uses:
        if use.kernel(engines=engines) is None:
            what = f"{use.format} {'routed experts' if use.routed else 'weights'}"
            if use.kernel(engines=not engines) is None:
                return Unsupported(f"TensorRT-LLM has no kernel for {what}", "choose another --quant, such as none")
            if engines:
                return Unsupported(f"TensorRT-LLM's engines have no kernel for {what}", "use `trtkit export hf`")
            return Unsupported(
                f"{PYTORCH_BACKEND} has no kernel for {what}",
                "build an engine, export with --format compressed-tensors, or choose another --quant",
            )
    return None


def gpu_lacks(gpu: machine.Gpu, uses: Iterable[Use], kv_dtype: str, *, engines: bool) -> Unsupported | None:
    """Why this GPU lacks a kernel that others have."""
    if obstacle := machine.too_old_for_trtllm(gpu):
        return obstacle
    for use in uses:
        kernel, gemm = use.kernel(engines=engines), gemm_of(use.format)
        if kernel and gemm and gpu.sm not in kernel.gpus:
            return Unsupported(_lack(gemm, use, gpu, engines), f"use --quant {gemm.alternative}")
    if kv_cache := KV_FORMATS.get(kv_dtype):
        title = f"{kv_dtype.upper()} KV cache"
        remedy = f"use --kv-cache {kv_cache.alternative}" if engines else "leave out --kv-cache"
        if 100 <= gpu.sm < 120 and not kv_cache.on_datacenter_blackwell:
            return Unsupported(f"TensorRT-LLM has no {title} for the {gpu}", remedy)
        if gpu.sm < kv_cache.oldest_sm:
            needs = f"needs a GPU of SM{kv_cache.oldest_sm} or later"
            return Unsupported(f"TensorRT-LLM's {title} {needs}, and this is a {gpu}", remedy)
    return None


def _lack(gemm: TrtllmGemm, use: Use, gpu: machine.Gpu, engines: bool) -> str:
    if gemm is FP8_GEMM:
        return f"FP8 GEMMs need a GPU of SM{machine.OLDEST_FP8_SM} or later, and this is a {gpu}"
    if engines:
        return f"TensorRT-LLM builds no {gemm.title} engines for the {gpu}"
    return f"TensorRT-LLM has no {gemm.title} kernels for {'routed experts on ' if use.routed else ''}the {gpu}"


def dequantizing(recipe: Recipe, *, engines: bool) -> Unsupported | None:
    """Why the codes of the recipe's usual format do not reach the GPU."""
    if recipe.format and recipe.format.group_rows > 1 and (engines or recipe.format != formats.FP8_BLOCK):
        return Unsupported(
            f"TensorRT-LLM dequantizes {recipe.format} weights to 16 bits",
            "only its PyTorch backend has block FP8, for blocks of 128 x 128",
        )
    if recipe.format is None or recipe.format not in _DEQUANTIZED:
        return None
    title, with_inputs = recipe.format.name.upper(), _DEQUANTIZED[recipe.format]
    return Unsupported(
        f"TensorRT-LLM has no weight-only {title}, and dequantizes such weights to 16 bits",
        f"for {with_inputs.weight_only.name.upper()} on the GPU, quantize with --quant {with_inputs}",
    )


def dequantizing_note(recipe: Recipe, *, engines: bool) -> str | None:
    if not (obstacle := dequantizing(recipe, engines=engines)):
        return None
    return f"{obstacle.cause}. That keeps the measured accuracy and saves no GPU memory; {obstacle.remedy}."
