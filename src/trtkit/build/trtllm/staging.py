"""Turns one rank of a checkpoint into what TensorRT-LLM's model classes load. It runs inside `trtllm-build`.

How INT8 codes must be shuffled depends on the GPU, and TensorRT-LLM cannot tell whether they were. So staged tensors
exist only in that process's memory, and no file holds codes that its stock loader would take.
"""

from __future__ import annotations

import copy
import re
from typing import TYPE_CHECKING, Any

from trtkit.build.trtllm.formats import TrtllmGemm, gemm_of
from trtkit.build.trtllm.support import has_dense_ffn, padded_width, sums_biases
from trtkit.convert.exclusions import engine_exclusions
from trtkit.convert.trtllm_config import trtllm_config
from trtkit.model.families import describe
from trtkit.model.parallelism import Layout
from trtkit.storage.manifest import Manifest
from trtkit.storage.placement import HEAD_TENSOR, scale_name

if TYPE_CHECKING:
    from torch import Tensor

_FFN_TENSOR = re.compile(r"(.*\.(?:mlp|shared_expert))\.(fc|gate|proj)\.(weight|bias|weights_scaling_factor)")


def _padded_width(width: int, parts: int, gemm: TrtllmGemm) -> int:
    """The width of a whole FFN once each of its `parts` is padded."""
    return padded_width(width, parts * gemm.engine_multiple)


def staged_config(stored: dict[str, Any], manifest: Manifest, layout: Layout, stage: int) -> dict[str, Any]:
    """For the ranks of one pipeline stage. Layer numbers restart in each, so their exclusions differ."""
    config, spec, gemm = copy.deepcopy(stored), manifest.spec, gemm_of(manifest.recipe)
    if spec.rope:  # an older checkpoint spells some scalings in ways that TensorRT-LLM misreads
        described = describe(manifest.source_config, manifest.source)._replace(spec=spec)
        config["rotary_scaling"] = trtllm_config(described, manifest.dtype, layout, manifest.recipe)["rotary_scaling"]
    if has_dense_ffn(spec):
        config["intermediate_size"] = _padded_width(spec.ffn_width, layout.tp, gemm)
    if experts := spec.experts:
        key = "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
        config[key] = _padded_width(experts.width, layout.tp // layout.ep, gemm)
        shared = _padded_width(experts.shared_width, layout.tp, gemm)
        config["moe"]["shared_expert_intermediate_size"] = shared
        if "moe_shared_expert_intermediate_size" in config:
            config["moe_shared_expert_intermediate_size"] = shared
    if gemm.keeps_codes():
        config["quantization"]["exclude_modules"] = engine_exclusions(spec, layout, manifest.recipe, stage)
    elif manifest.recipe.format:
        config["quantization"] = {
            "quant_algo": None,
            "kv_cache_quant_algo": stored["quantization"]["kv_cache_quant_algo"],
        }
    return config


def stage_tensors(tensors: dict[str, Tensor], manifest: Manifest, tp_rank: int) -> dict[str, Tensor]:
    """Changes `tensors` in place, one at a time, so that memory holds little more than one rank."""
    import torch

    gemm, dtype = gemm_of(manifest.recipe), getattr(torch, manifest.dtype)
    drops_biases = tp_rank > 0 and sums_biases(manifest.spec)
    for name in tensors:
        if drops_biases and name.endswith(("dense.bias", "proj.bias")):
            tensors[name] = torch.zeros_like(tensors[name])
        if match := _FFN_TENSOR.fullmatch(name):
            # Gate and up are padded each by itself, also where one tensor holds both.
            halves = 2 if manifest.spec.gated and f"{match[1]}.gate.weight" not in tensors else 1
            tensors[name] = _padded(tensors[name], match[2], match[3], halves, gemm)
    for name in [name for name in tensors if name.endswith(".weight") and scale_name(name) in tensors]:
        if not gemm.keeps_codes(is_head=name == HEAD_TENSOR):
            tensors[name] = (tensors[name].float() * tensors.pop(scale_name(name))[..., None]).to(dtype)
        elif gemm.weight_only:
            codes = tensors[name].transpose(-1, -2).contiguous()
            tensors[name] = torch.ops.trtllm.preprocess_weights_for_mixed_gemm(codes, torch.int8, torch.float16)
            tensors[name.removesuffix("weight") + "per_channel_scale"] = tensors.pop(scale_name(name)).to(dtype)
    return tensors


def _padded(tensor: Tensor, matrix: str, kind: str, halves: int, gemm: TrtllmGemm) -> Tensor:
    """Adds hidden units whose weights are zero, which changes no output."""
    is_scale = kind == "weights_scaling_factor"
    if (matrix == "proj" and kind != "weight") or (is_scale and not gemm.weight_only):
        return tensor
    axis = tensor.ndim - (2 if kind == "weight" and matrix != "proj" else 1)
    parts = tensor.unflatten(axis, (1 if matrix == "proj" else halves, -1))
    shape, width = list(parts.shape), parts.shape[axis + 1]
    shape[axis + 1] = _padded_width(width, 1, gemm)
    if shape[axis + 1] == width:
        return tensor
    padded = tensor.new_ones(shape) if is_scale else tensor.new_zeros(shape)
    padded.narrow(axis + 1, 0, width).copy_(parts)
    return padded.flatten(axis, axis + 1)
