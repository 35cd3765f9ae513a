"""Llama, which most other families vary, and its closest relatives."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.rope import read_rope
from trtkit.model.families.tensors import Spelling, experts, ffn, separate_qkv
from trtkit.model.layers import Experts
from trtkit.model.spec import ModelSpec

TENSORS: dict[str, Spelling] = {
    "embedding": "embed_tokens",
    "attention_norm": "input_layernorm",
    "qkv": separate_qkv("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **ffn("ffn", "mlp"),
    "final_norm": "norm",
    "head": "lm_head",
}


def like_llama(config: Config) -> ModelSpec:
    """Without biases or windows, which families spell in their own ways."""
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads)
    rope = read_rope(config, head_size)
    # Model cards tell users to add YaRN settings, and to leave max_position_embeddings as it is.
    stretched = int(rope.original_length * rope.factor) if rope.scaling == "yarn" else 0
    return ModelSpec(
        family=config.get("model_type"),
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=config.layers(),
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        ffn_width=config.count("intermediate_size"),
        max_positions=max(config.count("max_position_embeddings", 2048), stretched),
        attention_scale=head_size**-0.5,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        activation=config.activation("hidden_act", "silu"),
        tied_head=config.flag("tie_word_embeddings"),
        rope=rope,
    )


def with_attention_bias(config: Config) -> ModelSpec:
    bias = config.flag("attention_bias")
    return replace(like_llama(config), qkv_bias=bias, out_bias=bias)


def llama(config: Config) -> ModelSpec:
    return replace(with_attention_bias(config), ffn_bias=config.flag("mlp_bias"))


def windowed(config: Config) -> ModelSpec:
    return like_llama(config).with_windows(config.windows(config.layers(), lambda layer: True))


def local_experts(config: Config) -> Experts:
    return Experts(
        config.count("num_local_experts", 8), config.count("num_experts_per_tok", 2), config.count("intermediate_size")
    )


def trtllm_biases(spec: ModelSpec, config: Config) -> dict[str, Any]:
    return {"attn_bias": spec.qkv_bias, "mlp_bias": spec.ffn_bias}


LLAMA = Family(
    "llama",
    "Llama 1 to 3.3, SmolLM2",
    llama,
    TENSORS,
    Trtllm("LlamaForCausalLM", trtllm_biases),
)

MISTRAL = Family(
    "mistral",
    "Mistral",
    windowed,
    TENSORS,
    Trtllm("MistralForCausalLM", trtllm_biases),
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
)

MIXTRAL = Family(
    "mixtral",
    "Mixtral",
    lambda config: replace(windowed(config), experts=local_experts(config)),
    TENSORS | experts("block_sparse_moe", gate="w1", up="w3", down="w2"),
    Trtllm("MixtralForCausalLM", trtllm_biases),
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    foreign=frozenset({"layer_types"}),
)
