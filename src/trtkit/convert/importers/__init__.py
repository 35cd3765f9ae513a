"""Reads what other tools have quantized, keeping their codes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trtkit.convert.importers.compressed_tensors import CompressedTensors
from trtkit.convert.importers.fp8 import Fp8, Mxfp4
from trtkit.convert.importers.gptq import AutoRound, Awq, Gptq
from trtkit.convert.importers.modelopt import ModelOpt
from trtkit.convert.importers.own import OwnQuantization
from trtkit.convert.importers.quantization import Quantization
from trtkit.convert.importers.quantized_tensor import AnyTensor, QuantizedTensor, is_zero_bias
from trtkit.errors import TrtkitError
from trtkit.model.families.config import Config
from trtkit.storage.files import read_json
from trtkit.storage.manifest import MANIFEST, read_manifest
from trtkit.storage.modelopt_layout import HF_QUANT_CONFIG

__all__ = ["AnyTensor", "OwnQuantization", "Quantization", "QuantizedTensor", "is_zero_bias", "read_quantization"]

_GPTQ_CONFIG = "quantize_config.json"
_METHODS: dict[str, Callable[[Config], Quantization]] = {
    "modelopt": ModelOpt,
    "compressed-tensors": CompressedTensors,
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}


def read_quantization(config: Mapping[str, Any], folder: Path, owner: str) -> Quantization | OwnQuantization | None:
    """From config.json's fields and the tools' own configs beside it, without the weights. None if it is all floats."""
    if (folder / MANIFEST).is_file() and (manifest := read_manifest(folder)).kind == "checkpoint":
        return OwnQuantization(manifest) if manifest.recipe.format else None
    outer = Config(config, owner)
    sections = (holder.section("quantization_config").fields for holder in (outer, outer.section("text_config")))
    inner = dict(next(filter(None, sections), outer.section("compression_config").fields))
    method = inner.get("quant_method", "modelopt" if "quant_algo" in inner else None)
    if method in (None, "modelopt") and (folder / HF_QUANT_CONFIG).is_file():
        beside = Config(read_json(folder / HF_QUANT_CONFIG), owner)
        method, inner = "modelopt", _merged(inner, beside.section("quantization").fields or beside.fields, owner)
    elif (method == "gptq" or not inner) and (folder / _GPTQ_CONFIG).is_file():
        # Older releases of AutoGPTQ wrote only this file. Beside floats, it is a leftover.
        quantization = Gptq(Config(_merged(inner, read_json(folder / _GPTQ_CONFIG), owner), owner))
        quantization.may_be_stale = not inner
        return quantization
    if not inner:
        return None
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise TrtkitError(
            f"{owner} is already quantized ({method or 'an unnamed method'}, in its quantization_config), and trtkit "
            f"reads only {', '.join(_METHODS)}. Give the unquantized model that it was made from."
        )
    return _METHODS[method.lower()](Config(inner, owner))


def _merged(inner: Mapping[str, Any], beside: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Some loaders read the one and some the other, so the two must agree in all that decides the arithmetic."""
    for key in ("quant_method", "quant_algo", "bits", "group_size", "sym", "desc_act", "checkpoint_format", "format"):
        if inner.get(key) is not None and beside.get(key) not in (None, inner[key]):
            raise TrtkitError(
                f"The configs of {owner} contradict each other: {key} is {inner[key]} in config.json, and "
                f"{beside[key]} in the quantizer's own file beside it. Download the model again."
            )
    return {**inner, **{key: value for key, value in beside.items() if value is not None}}
