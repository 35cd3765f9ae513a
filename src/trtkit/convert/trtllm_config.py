"""A checkpoint's config.json, in TensorRT-LLM's terms."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtkit.convert.exclusions import checkpoint_exclusions
from trtkit.model.families import Description
from trtkit.model.families.rope import trtllm_scaling
from trtkit.model.formats import FP8_BLOCK, NVFP4, NVFP4_W4A4, WeightFormat
from trtkit.model.layers import Experts
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory
from trtkit.storage.modelopt_layout import MIXED_PRECISION, format_settings
from trtkit.storage.placement import Placement
from trtkit.storage.source import CONFIG

MIXED_CONFIG = "quant_cfg.json"


def trtllm_configs(model: Description, dtype: str, layout: Layout, recipe: Recipe) -> dict[str, dict[str, Any]]:
    """By file name. A mix of formats takes a second file."""
    config = trtllm_config(model, dtype, layout, recipe)
    if config["quantization"]["quant_algo"] != MIXED_PRECISION:
        return {CONFIG: config}
    # Layer numbers restart in each pipeline stage. Where stages disagree, a stock loader then stops at a shape or a
    # missing scale, whereas it would take the codes of a module that is not listed for floats.
    layers: dict[str, Any] = {}
    for stage in range(layout.pp):
        layers = quantized_layers(model.spec, layout, recipe, stage) | layers
    mixed = {name: config["quantization"][name] for name in ("quant_algo", "kv_cache_quant_algo")}
    return {CONFIG: config, MIXED_CONFIG: mixed | {"quantized_layers": layers}}


def quantized_layers(spec: ModelSpec, layout: Layout, recipe: Recipe, stage: int) -> dict[str, dict[str, Any]]:
    """The settings of each quantized module of one pipeline stage, by TensorRT-LLM's name."""
    placement = Placement(spec, layout)
    return {
        piece.tensor.removesuffix(".weight"): _settings(weight_format)
        for name, weight in placement.weights.items()
        if (weight_format := recipe.quantized_format_of(weight))
        for piece in placement.pieces[name]
        if piece.rank == stage * layout.tp
    }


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
    formats = set(filter(None, map(recipe.quantized_format_of, inventory(spec).values())))
    usual, *others = map(_settings, formats or [recipe.format])
    return {
        **(usual if all(other == usual for other in others) else {"quant_algo": MIXED_PRECISION}),
        "kv_cache_quant_algo": kv_algorithm,
        "exclude_modules": checkpoint_exclusions(spec, layout, recipe),
    }


def _settings(weight_format: WeightFormat) -> dict[str, Any]:
    """The nearest that TensorRT-LLM can parse, as long as its stock loader then stops at a tensor that is missing."""
    if weight_format == FP8_BLOCK:  # the engine backend accepts that algorithm's name, and takes its codes for floats
        return {"quant_algo": weight_format.name}
    if weight_format == NVFP4:
        return format_settings(NVFP4_W4A4)
    if weight_format.element == "int4" and weight_format.has_zero_points:
        return format_settings(replace(weight_format, has_zero_points=False)) | {"has_zero_point": True}
    return format_settings(weight_format)
