"""DeepSeek: fine-grained and shared experts; from V2 on, latent attention; in V3, sigmoid routing."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.llama import TENSORS, like_llama
from trtkit.model.families.rope import read_rope, rope_settings, yarn_gain
from trtkit.model.families.tensors import Spelling, experts, ffn, mla_up
from trtkit.model.layers import Experts, Mla
from trtkit.model.spec import ModelSpec

MOE_TENSORS: dict[str, Spelling] = {
    **TENSORS,
    **experts("mlp"),
    **ffn("shared", "mlp.shared_experts"),
    "router.choice_bias": "mlp.gate.e_score_correction_bias",
}
MLA_TENSORS: dict[str, Spelling] = MOE_TENSORS | {
    "query_down": "self_attn.q_a_proj",
    "query_norm": "self_attn.q_a_layernorm",
    "query": ("self_attn.q_b_proj", "self_attn.q_proj"),
    "kv_down": "self_attn.kv_a_proj_with_mqa",
    "kv_norm": "self_attn.kv_a_layernorm",
    "key_up": mla_up("self_attn.kv_b_proj", values=False),
    "value_up": mla_up("self_attn.kv_b_proj", values=True),
}
_REQUIRES = {"moe_layer_freq": 1, "attention_bias": False, "mlp_bias": False, "scoring_func": "softmax"}
# Sizes that follow from others, and the settings of experts, groups and prediction layers that a model may lack.
INERT = frozenset({
    "qk_head_dim", "moe_intermediate_size", "n_routed_experts", "n_shared_experts", "num_experts_per_tok",
    "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group", "num_nextn_predict_layers", "num_mtp_layers",
})  # fmt: skip


def read_experts(config: Config, grouped: bool = False, **routing: Any) -> Experts:
    width = config.count("moe_intermediate_size")
    return Experts(
        config.count("n_routed_experts"),
        config.count("num_experts_per_tok"),
        width,
        normalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1.0),
        groups=config.count("n_group") if grouped else 1,
        top_groups=config.count("topk_group") if grouped else 1,
        shared_width=width * config.count("n_shared_experts", 0, least=0),
        **routing,
    )


def with_experts(spec: ModelSpec, config: Config, grouped: bool = False, **routing: Any) -> ModelSpec:
    first_layer = config.count("first_k_dense_replace", 0, least=0)
    if first_layer >= spec.layers:
        return spec
    return replace(spec, experts=read_experts(config, grouped, **routing)).overriding(range(first_layer), experts=None)


def _dense_layers(spec: ModelSpec) -> int:
    return sum(layer.experts is None for layer in spec.layer_specs)


def with_mla(config: Config) -> ModelSpec:
    mla = Mla(
        config.count("q_lora_rank", 0),
        config.count("kv_lora_rank"),
        config.count("qk_nope_head_dim"),
        config.count("v_head_dim"),
    )
    rope = read_rope(config, config.count("qk_rope_head_dim"), interleaved=config.flag("rope_interleave", True))
    head_size, settings = mla.qk_nope_head_dim + rope.dims, rope_settings(config)
    gain = yarn_gain(rope.factor, settings.number("mscale_all_dim")) if settings.get("mscale_all_dim") else 1.0
    spec, scale = like_llama(config), head_size**-0.5 * gain**2
    return replace(spec, kv_heads=spec.heads, head_size=head_size, attention_scale=scale, rope=rope, mla=mla)


def _v2(config: Config) -> ModelSpec:
    grouped = config.choice("topk_method", {"greedy": False, "group_limited_greedy": True}, "greedy")
    return with_experts(with_mla(config), config, grouped)


def _trtllm(spec: ModelSpec, config: Config) -> dict[str, Any]:
    width = config.get("moe_intermediate_size")
    if not spec.mla:
        return {"moe_intermediate_size": width}
    copied = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "topk_method")
    return {key: config.get(key) for key in copied} | {
        "head_size": spec.hidden_size // spec.heads,
        "position_embedding_type": "rope_gpt_neox",
        "moe_inter_size": width,
        "first_k_dense_replace": _dense_layers(spec),
        "moe_layer_freq": 1,
        "scoring_func": spec.experts.scoring if spec.experts else None,
    }


def prediction_layers(spec: ModelSpec, config: Config, key: str = "num_nextn_predict_layers") -> list[str]:
    """The layers after the last, which draft further tokens."""
    extra = min(config.count(key, 1, least=0), spec.layers)
    return [f"layers.{spec.layers + layer}.*" for layer in range(extra)]


DEEPSEEK = Family(
    "deepseek",
    "DeepSeek-MoE",
    lambda config: with_experts(like_llama(config), config),
    MOE_TENSORS,
    Trtllm(
        "DeepseekForCausalLM",
        _trtllm,
        gaps={"other than one leading dense layer": lambda spec: not spec.experts or _dense_layers(spec) != 1},
    ),
    requires=_REQUIRES | {"routed_scaling_factor": 1.0},
)

DEEPSEEK_V2 = Family(
    "deepseek_v2",
    "DeepSeek V2",
    _v2,
    MLA_TENSORS,
    Trtllm("DeepseekV2ForCausalLM", _trtllm, never="its latent attention layer is broken"),
    defaults={"q_lora_rank": 1536, "n_shared_experts": 2},
    foreign=frozenset({"rope_interleave"}),
    inert=INERT,
    # transformers and the model's own code disagree about norm_topk_prob, and no release sets it.
    requires=_REQUIRES | {"norm_topk_prob": False},
)

DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepSeek V3, R1",
    lambda config: with_experts(with_mla(config), config, grouped=True, scoring="sigmoid"),
    MLA_TENSORS,
    Trtllm("DeepseekV3ForCausalLM", _trtllm, never="it lacks this architecture"),
    defaults={
        "q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3, "norm_topk_prob": True,
        "routed_scaling_factor": 2.5, "max_position_embeddings": 4096,
    },
    requires=_REQUIRES | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    inert=INERT,
    ignored=prediction_layers,
)  # fmt: skip
