"""Turns one rank of a checkpoint into what TensorRT-LLM's model classes load. It runs inside `trtllm-build`.

How INT8 codes must be shuffled depends on the GPU, and TensorRT-LLM cannot tell whether they were. So staged tensors
exist only in that process's memory, and no file holds codes that its stock loader would take.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trtkit.build.trtllm.support import multiple_for, padded_width, sums_biases
from trtkit.convert.trtllm_config import NEVER_QUANTIZED, trtllm_config
from trtkit.model.families import describe
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import CODE_DTYPES
from trtkit.storage.manifest import Manifest
from trtkit.storage.placement import scale_name
from trtkit.storage.tensorfile import TensorInfo

if TYPE_CHECKING:
    from torch import Tensor

_HEAD = "lm_head.weight"
_MATRIX = re.compile(r"(.*\.(attention|mlp|shared_expert))\.(qkv|dense|fc|gate|proj)\.weight")
_FFN_TENSOR = re.compile(r"(.*\.(?:mlp|shared_expert))\.(fc|gate|proj)\.(weight|bias|weights_scaling_factor)")


def _padded_width(width: int, parts: int, quant: str) -> int:
    """The width of a whole FFN once each of its `parts` is padded."""
    return padded_width(width, parts * multiple_for(quant))


def staged_config(
    stored: dict[str, Any], manifest: Manifest, layout: Layout, tensors: Mapping[str, TensorInfo]
) -> dict[str, Any]:
    """The config of the rank that holds `tensors`. Layer numbers restart in each stage, so exclusions differ."""
    config, spec, quant = copy.deepcopy(stored), manifest.spec, manifest.recipe.quant
    if spec.rope:  # an older checkpoint spells some scalings in ways that TensorRT-LLM misreads
        described = describe(manifest.source_config, manifest.source)._replace(spec=spec)
        config["rotary_scaling"] = trtllm_config(described, manifest.dtype, layout, manifest.recipe)["rotary_scaling"]
    if not spec.experts_of(0):
        config["intermediate_size"] = _padded_width(spec.ffn_width, layout.tp, quant)
    if experts := spec.experts:
        key = "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
        config[key] = _padded_width(experts.width, layout.tp // layout.ep, quant)
        shared = _padded_width(experts.shared_width, layout.tp, quant)
        config["moe"]["shared_expert_intermediate_size"] = shared
        if "moe_shared_expert_intermediate_size" in config:
            config["moe_shared_expert_intermediate_size"] = shared
    if quant == "fp8":
        config["quantization"] = {
            "quant_algo": None,
            "kv_cache_quant_algo": stored["quantization"]["kv_cache_quant_algo"],
        }
    elif quant != "none":
        config["quantization"]["exclude_modules"] = _exclusions(tensors)
    return config


def _exclusions(tensors: Mapping[str, TensorInfo]) -> list[str]:
    """Patterns for all that is not quantized. They must match both the module and its tensors, hence the stars."""
    matrices = [match for name in sorted(tensors) if (match := _MATRIX.fullmatch(name))]
    floats = [match for match in matrices if tensors[match[0]].dtype not in CODE_DTYPES.values()]
    patterns = ["*lm_head*", *NEVER_QUANTIZED]
    if all(match in floats for match in matrices if match[2] == "attention"):
        patterns, floats = ["*attention*", *patterns], [match for match in floats if match[2] != "attention"]
    # No star in front: the fusion of gate and up understands only prefixes.
    patterns += [f"{match[1]}.{match[3]}*" for match in floats]
    # Routed experts are switched as a block, by the block's exact name.
    return patterns + sorted({match[1] for match in floats if len(tensors[match[0]].shape) == 3})


def stage_tensors(tensors: dict[str, Tensor], manifest: Manifest, tp_rank: int) -> dict[str, Tensor]:
    """Changes `tensors` in place, one at a time, so that memory holds little more than one rank."""
    import torch

    quant, dtype = manifest.recipe.quant, getattr(torch, manifest.dtype)
    for name in tensors:
        if tp_rank and sums_biases(manifest.spec) and name.endswith(("dense.bias", "proj.bias")):
            tensors[name] = torch.zeros_like(tensors[name])
        if match := _FFN_TENSOR.fullmatch(name):
            # Gate and up are padded each by itself, also where one tensor holds both.
            halves = 2 if manifest.spec.gated and f"{match[1]}.gate.weight" not in tensors else 1
            tensors[name] = _padded(tensors[name], match[2], match[3], halves, quant)
    for name in [name for name in tensors if name.endswith(".weight") and scale_name(name) in tensors]:
        # A quantized head would bypass the INT8 plugin, and TensorRT-LLM has no weight-only FP8.
        if name == _HEAD or quant == "fp8":
            tensors[name] = (tensors[name].float() * tensors.pop(scale_name(name))[..., None]).to(dtype)
        elif quant == "int8":
            codes = tensors[name].transpose(-1, -2).contiguous()
            tensors[name] = torch.ops.trtllm.preprocess_weights_for_mixed_gemm(codes, torch.int8, torch.float16)
            tensors[name.removesuffix("weight") + "per_channel_scale"] = tensors.pop(scale_name(name)).to(dtype)
    return tensors


def _padded(tensor: Tensor, matrix: str, kind: str, halves: int, quant: str) -> Tensor:
    """Adds hidden units whose weights are zero, which changes no output."""
    is_scale = kind == "weights_scaling_factor"
    if (matrix == "proj" and kind != "weight") or (is_scale and quant != "int8"):
        return tensor
    axis = tensor.ndim - (2 if kind == "weight" and matrix != "proj" else 1)
    parts = tensor.unflatten(axis, (1 if matrix == "proj" else halves, -1))
    shape, width = list(parts.shape), parts.shape[axis + 1]
    shape[axis + 1] = _padded_width(width, 1, quant)
    if shape[axis + 1] == width:
        return tensor
    padded = tensor.new_ones(shape) if is_scale else tensor.new_zeros(shape)
    padded.narrow(axis + 1, 0, width).copy_(parts)
    return padded.flatten(axis, axis + 1)
