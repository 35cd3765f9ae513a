"""A checkpoint's config.json, in TensorRT-LLM's terms."""

from __future__ import annotations

from typing import Any

from trtkit.convert.exclusions import checkpoint_exclusions
from trtkit.errors import TrtkitError
from trtkit.model.families import Description
from trtkit.model.families.rope import trtllm_scaling
from trtkit.model.formats import FP8, FP8_W8A8, INT8, WeightFormat
from trtkit.model.layers import Experts
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec

# TensorRT-LLM's `quant_algo` for each format.
QUANT_ALGOS = {INT8: "W8A16", FP8: "FP8", FP8_W8A8: "FP8"}


def quant_algo(weight_format: WeightFormat) -> str:
    if weight_format not in QUANT_ALGOS:
        raise TrtkitError(f"A TensorRT-LLM checkpoint cannot hold {weight_format} weights. Choose another --quant.")
    return QUANT_ALGOS[weight_format]


def trtllm_config(model: Description, dtype: str, layout: Layout, recipe: Recipe) -> dict[str, Any]:
    """It describes the usual layer. `build` refuses a model whose layers differ in a way it cannot say."""
    family, source, spec = model
    config = {
        "architecture": family.trtllm.architecture,
        "dtype": dtype,
        "logits_dtype": "float32",
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_size": spec.head_size,
        "intermediate_size": spec.ffn_width,
        "max_position_embeddings": spec.max_positions,
        "hidden_act": _activation(spec, layout),
        "norm_epsilon": spec.norm_eps,
        "position_embedding_type": _position_type(spec),
        "use_parallel_embedding": layout.split_embedding and layout.tp > 1,
        "mapping": {
            "world_size": layout.ranks,
            "tp_size": layout.tp,
            "pp_size": layout.pp,
            "moe_tp_size": layout.tp // layout.ep,
            "moe_ep_size": layout.ep,
            "gpus_per_node": 8,
        },
        "quantization": _quantization(spec, layout, recipe),
    }
    if spec.rope:
        config |= {"rotary_base": spec.rope.base, "rotary_scaling": trtllm_scaling(source, spec.rope)}
    if spec.experts:
        config["moe"] = _moe(spec.experts, spec.mla is not None)
    return config | family.trtllm.config(spec, source)


def _activation(spec: ModelSpec, layout: Layout) -> str:
    if spec.activation == "silu" and (spec.experts or layout.fused_gate_up):
        return "swiglu"  # with "silu", a fused matrix would not be split into gate and up
    return "gelu_pytorch_tanh" if spec.activation == "gelu_tanh" else spec.activation


def _position_type(spec: ModelSpec) -> str:
    if spec.rope:
        return "rope_gptj" if spec.rope.interleaved else "rope_gpt_neox"
    return "alibi_with_scale" if spec.positions == "alibi" else "learned_absolute"


def _moe(experts: Experts, mla: bool) -> dict[str, Any]:
    moe: dict[str, Any] = {
        "num_experts": experts.count,
        "top_k": experts.top_k,
        "shared_expert_intermediate_size": experts.shared_width,
        "normalization_mode": int(experts.normalize) + (3 if experts.groups > 1 else 0),  # 3 is DEVICE_LIMITED
    }
    if mla:
        moe["device_limited_n_group"], moe["device_limited_topk_group"] = experts.groups, experts.top_groups
        moe["device_limited_routed_scaling_factor"] = experts.scale
    return moe


def _quantization(spec: ModelSpec, layout: Layout, recipe: Recipe) -> dict[str, Any]:
    kv_algorithm = recipe.kv_cache.dtype.upper() if recipe.kv_cache.quantized else None
    if recipe.format is None:
        return {"quant_algo": None, "kv_cache_quant_algo": kv_algorithm}
    return {
        "quant_algo": quant_algo(recipe.format),
        "kv_cache_quant_algo": kv_algorithm,
        "exclude_modules": checkpoint_exclusions(spec, layout, recipe),
    }
