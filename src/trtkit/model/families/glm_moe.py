"""GLM-4.5 and later: DeepSeek V3's experts. GLM-4.7-Flash has its latent attention too."""

from __future__ import annotations

from dataclasses import replace

from trtkit.model.families.config import Config
from trtkit.model.families.deepseek import (
    INERT,
    MLA_TENSORS,
    MOE_TENSORS,
    prediction_layers,
    read_experts,
    with_experts,
    with_mla,
)
from trtkit.model.families.family import Family
from trtkit.model.families.llama import like_llama
from trtkit.model.spec import ModelSpec

_DEFAULTS = {
    "rms_norm_eps": 1e-5, "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True,
}  # fmt: skip


def _glm4_moe(config: Config) -> ModelSpec:
    spec = replace(like_llama(config), qkv_bias=config.flag("attention_bias"), qk_norm=config.flag("use_qk_norm"))
    return with_experts(spec, config, grouped=True, scoring="sigmoid")


def _glm4_moe_lite(config: Config) -> ModelSpec:
    config.require({"head_dim": config.count("qk_rope_head_dim")})  # another name for it, in transformers
    spec = replace(with_mla(config), experts=read_experts(config, grouped=True, scoring="sigmoid"))
    usual = ["dense"] + ["sparse"] * (spec.layers - 1)
    is_dense = config.choices("mlp_layer_types", {"dense": True, "sparse": False}, usual)
    return spec.overriding((layer for layer in range(spec.layers) if is_dense[layer]), experts=None)


GLM4_MOE = Family(
    "glm4_moe",
    "GLM-4.5, 4.6, 4.7",
    _glm4_moe,
    MOE_TENSORS,
    defaults=_DEFAULTS | {
        "num_key_value_heads": 8, "max_position_embeddings": 131072, "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1, "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408,
    },
    inert=INERT,
    partial_rope=True,
    ignored=prediction_layers,
)  # fmt: skip

GLM4_MOE_LITE = Family(
    "glm4_moe_lite",
    "GLM-4.7-Flash",
    _glm4_moe_lite,
    MLA_TENSORS,
    defaults=_DEFAULTS | {
        "max_position_embeddings": 202752, "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64, "v_head_dim": 256, "n_routed_experts": 64, "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536, "routed_scaling_factor": 1.8,
    },
    requires={"attention_bias": False},
    inert=INERT,
    ignored=prediction_layers,
)  # fmt: skip
