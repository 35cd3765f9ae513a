"""ModelOpt's Hugging Face layout: a quantized module's tensors, and the configs that say which modules are which."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

from trtkit.model.formats import (
    FLOAT_FORMATS,
    FP8,
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_W8A8,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    NVFP4_W4A4,
    WeightFormat,
)
from trtkit.storage.quantized_tensors import HF_NAMING, QuantizedTensors

HF_QUANT_CONFIG = "hf_quant_config.json"
MIXED_PRECISION = "MIXED_PRECISION"
DEEPSEEK_NAMING = replace(HF_NAMING, scale="weight_scale_inv")  # of block FP8, which is a factor all the same
_QUANT_ALGOS = {
    INT8: "W8A16", FP8: "FP8", FP8_W8A8: "FP8", FP8_CHANNEL: "FP8_PER_CHANNEL_PER_TOKEN",
    FP8_BLOCK: "FP8_BLOCK_SCALES", NVFP4: "W4A16_NVFP4", NVFP4_W4A4: "NVFP4", MXFP4: "W4A16_MXFP4",
}  # fmt: skip


def hf_tensors(
    name: str, weight_format: WeightFormat, shape: tuple[int, ...], dtype: str, *, row_parallel: bool = False
) -> QuantizedTensors:
    """`name` is that of the float tensor, and `dtype` the model's.

    TensorRT-LLM's PyTorch backend wants a pre_quant_scale on every `row_parallel` INT4 matrix, if only of ones.
    """
    unit_factors = row_parallel and weight_format.element == "int4"
    return QuantizedTensors(name, weight_format, shape, HF_NAMING, FLOAT_FORMATS[dtype].dtype, unit_factors)


def quant_algo(weight_format: WeightFormat) -> str:
    """ModelOpt's and TensorRT-LLM's name. A format without one keeps trtkit's, so that their loaders refuse it."""
    size = weight_format.group_size
    if size and replace(weight_format, has_input_factors=False) == replace(INT4, group_size=size):
        return "W4A16_AWQ"
    return _QUANT_ALGOS.get(weight_format, weight_format.name)


def format_settings(weight_format: WeightFormat) -> dict[str, Any]:
    """As both layouts' configs describe a format, for the whole model or for one module."""
    settings: dict[str, Any] = {"quant_algo": quant_algo(weight_format)}
    if weight_format.group_size:
        settings["group_size"] = weight_format.group_size
    if weight_format.element == "int4":
        settings["has_zero_point"] = weight_format.has_zero_points
        settings["pre_quant_scale"] = weight_format.has_input_factors
    return settings


def hf_quant_configs(
    formats: Mapping[str, WeightFormat], excluded: Iterable[str], modelopt_version: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """hf_quant_config.json, and config.json's `quantization_config`. `formats` has every quantized module.

    The second has no `quant_method`: transformers skips one that it does not know, and takes the codes for weights.
    """
    modules: dict[WeightFormat, list[str]] = {}
    for module, weight_format in formats.items():
        modules.setdefault(weight_format, []).append(module)
    described = {own: _hf_settings(own) for own in modules}
    # In this layout, loaders look for AWQ's input factors module by module, so those alone make no mix.
    settings, *others = sorted(described.values(), key=lambda each: not each.get("pre_quant_scale"))
    ignoring_factors = {"pre_quant_scale": None}
    is_mixed = any(other | ignoring_factors != settings | ignoring_factors for other in others)
    if is_mixed:
        layers = {module: described[weight_format] for module, weight_format in formats.items()}
        settings = {"quant_algo": MIXED_PRECISION, "quantized_layers": layers}
    producer, ignored = {"name": "modelopt", "version": modelopt_version}, list(excluded)
    quantization = settings | {"kv_cache_quant_algo": None, "exclude_modules": ignored}
    in_config = settings | {"ignore": ignored, "producer": producer}
    if is_mixed or any(own.quantizes_activations or own.element == "fp4" for own in modules):  # as in ModelOpt
        in_config["config_groups"] = {
            f"group_{index}": _config_group(own) | {"targets": names if len(modules) > 1 else ["Linear"]}
            for index, (own, names) in enumerate(modules.items())
        }
    return {"producer": producer, "quantization": quantization}, in_config


def _hf_settings(weight_format: WeightFormat) -> dict[str, Any]:
    """A format that only trtkit has a name for is spelled out, so that reading it back parses no name."""
    settings = format_settings(weight_format)
    is_own_name = settings["quant_algo"] == weight_format.name
    return settings | {"weight_format": asdict(weight_format)} if is_own_name else settings


def _config_group(weight_format: WeightFormat) -> dict[str, Any]:
    weights = {"dynamic": False, "num_bits": weight_format.bits, "type": "int" if weight_format.is_integer else "float"}
    if weight_format.group_size:
        weights["group_size"] = weight_format.group_size
    inputs = {
        "fp8": {"dynamic": False, "num_bits": 8, "type": "float"},
        "nvfp4": {"dynamic": False, "num_bits": 4, "type": "float", "group_size": NVFP4.group_size},
    }.get(weight_format.activations)
    return {"input_activations": inputs, "weights": weights} if inputs else {"weights": weights}
